// Packing, and conversion to and from FP8.
#include "common/number_formats.h"
#include "ops/call.h"

namespace pm::binding {
namespace {

// Writes the rows in `weight` into `packed`, from `first_row` on.
void pack(Call& call) {
  const std::string_view format = call.text("packed_format");
  require(format != "plain", "the target must be a packed weight");
  const Weight w = call.weight("packed", 3);
  const TensorView& source = call.expect_shape("weight", "[rows, inputs]", {kAnySize, w.inputs});
  const int64_t rows = source.size(0), first_row = call.integer("first_row");
  require(first_row >= 0 && first_row <= w.groups * w.outputs - rows, rows, " rows from row ",
          first_row, " do not fit a weight of ", w.groups * w.outputs, " rows");
  const bool fp8 = is_fp8(w.format);
  require(fp8 == bool(call["scales"]), "scales must be given for an FP8 weight, and for no other");
  call.expect_shape("scales", "[rows, groups of inputs]",
                    {rows, ceil_div(w.inputs, fp8_group_size(w.format))});
  const DType source_dtype = fp8 ? DType::kFloat32 : DType(call.float_type("weight"));
  require(is_quantized(w.format) || scalar_type(format) == source.dtype, "the rows of a ", format,
          " weight must be ", format);
  call.launch(&Backend::pack, {call.exact("weight", fp8 ? kUint8 : source.dtype), source_dtype,
                               call.floats("scales"), first_row, rows, call.in_place("packed"),
                               w.format, w.groups, w.outputs, w.inputs});
}

const Op pack_op("pack",
                 {"weight", in_place(weight("packed")), optional("scales"), option("first_row", 0)},
                 no_outputs, pack);

Shape without_last(Shape shape) {
  if (!shape.empty()) shape.pop_back();
  return shape;
}

Fp8Format fp8_format(const Call& call) {
  return choose<Fp8Format>("format", call.text("format"),
                           {{"e4m3", Fp8Format::kE4M3}, {"e5m2", Fp8Format::kE5M2}});
}

// Checks that `scales` has one value for each row of the tensor, and returns the rows' width.
int64_t scaled_row_width(const Call& call, const char* name) {
  const TensorView &rows = call[name], &scales = call["scales"];
  require(rows.size(-1) > 0, name, " must have a last axis that is not empty");
  require(!scales || scales.shape() == without_last(rows.shape()),
          "scales must have one value for each row of ", rows, ", got ", scales);
  return rows.size(-1);
}

OutputSpecs quantize_fp8_outputs(const Arguments& in) {
  return {{in["x"].shape(), kUint8}, {without_last(in["x"].shape()), kFloat32}};
}

void quantize_fp8(Call& call) {
  const int64_t width = scaled_row_width(call, "x");
  call.launch(&Backend::to_fp8, {call.dtype(), call.activations("x"), call.floats("scales"),
                                 call["x"].numel() / width, width, fp8_format(call),
                                 call.output<uint8_t>(), call.output<float>()});
}

const Op quantize_fp8_op("quantize_fp8", {"x", optional("scales"), option("format", "e4m3")},
                         quantize_fp8_outputs, quantize_fp8);

OutputSpecs dequantize_fp8_outputs(const Arguments& in) {
  return {{in["codes"].shape(), scalar_type(in.text("dtype"))}};
}

void dequantize_fp8(Call& call) {
  const int64_t width = scaled_row_width(call, "codes");
  call.launch(&Backend::from_fp8, {static_cast<const uint8_t*>(call.exact("codes", kUint8)),
                                   call.floats("scales"), call["codes"].numel() / width, width,
                                   fp8_format(call), call.named_dtype(), call.output()});
}

const Op dequantize_fp8_op("dequantize_fp8",
                           {"codes", "scales", option("format", "e4m3"),
                            option("dtype", "float32")},
                           dequantize_fp8_outputs, dequantize_fp8);

}  // namespace
}  // namespace pm::binding
