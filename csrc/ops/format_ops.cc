// Packing, and conversion to and from FP8.
#include "common/number_formats.h"
#include "ops/call.h"

namespace pm::binding {
namespace {

// Checks the tensors that go with rows of codes.
void read_scales(Call& call, PackArgs* a) {
  const Weight& w = a->weight;
  const ScaleCounts counts = scale_counts(w);
  require(is_quantized(w.format), "scales must be given for a quantised weight only");
  call.expect_shape("scales", "[rows, groups of inputs]",
                    {a->rows, counts.blocks * counts.block_floats});
  require(bool(call["group_bytes"]) == (counts.group_bytes > 0), "this format has ",
          counts.group_bytes, " group_bytes for each group");
  call.expect_shape("group_bytes", "[rows, groups * bytes]",
                    {a->rows, counts.groups * counts.group_bytes});
  require(bool(call["order"]) == is_reordered(w), "order must be given if the format has slots");
  call.expect_shape("order", "[slots]", {w.groupwise.slots});
  a->scales = call.floats("scales");
  a->group_bytes = static_cast<const uint8_t*>(call.exact("group_bytes", kUint8));
  a->order = call.indices("order");
}

// Writes the rows in `weight` into `packed`, from `first_row` on.
void pack(Call& call) {
  const std::string_view format = call.text("packed_format");
  require(format != "plain", "the target must be a packed weight");
  PackArgs a{};
  const Weight& w = a.weight = call.weight("packed", 3);
  const bool has_codes = bool(call["scales"]);
  const TensorView& source = call.expect_shape("weight", "[rows, inputs]",
                                               {kAnySize, has_codes ? code_count(w) : w.inputs});
  a.rows = source.size(0);
  a.first_row = call.integer("first_row");
  require(a.first_row >= 0 && a.first_row <= w.groups * w.outputs - a.rows, a.rows,
          " rows from row ", a.first_row, " do not fit a weight of ", w.groups * w.outputs,
          " rows");
  if (has_codes) {
    read_scales(call, &a);
  } else {
    require(!is_fp8(w.format) && !is_groupwise(w.format),
            "scales must be given for an FP8 or groupwise weight");
    require(!call["group_bytes"] && !call["order"], "group_bytes and order need scales");
    a.source_dtype = DType(call.float_type("weight"));
    require(is_quantized(w.format) || scalar_type(format) == source.dtype, "the rows of a ", format,
            " weight must be ", format);
  }
  require(!call["feedback"] || (is_int4(w.format) && !has_codes),
          "feedback is for rounding floats to 4 bits");
  const int64_t padded = round_up(w.inputs, kHadamardSize);
  call.expect_shape("feedback", "[inputs, inputs], padded to multiples of 64", {padded, padded});
  a.feedback = call.floats("feedback");
  a.source = call.exact("weight", has_codes ? kUint8 : source.dtype);
  a.packed = call.in_place("packed");
  call.launch(&Backend::pack, a);
}

const Op pack_op("pack",
                 {"weight", in_place(weight("packed")), optional("scales"), optional("group_bytes"),
                  optional("order"), optional("feedback"), option("first_row", 0)},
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
