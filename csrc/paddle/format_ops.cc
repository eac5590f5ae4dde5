// Packing, and conversion to and from 8-bit floats.
#include "call.h"
#include "common/number_formats.h"
#include "registry.h"

namespace pm::binding {
namespace {

Tensors pack(const Tensor& packed, const Tensor& rows, const Tensor* scales,
             const std::string& format, int64_t outputs, int64_t inputs, int64_t first_row) {
  Call call("pack", "weight", rows);
  call.require(format != "plain", "the target must be a packed weight");
  const Weight w = call.weight({"weight", packed, format, outputs, inputs}, 3);
  call.expect_shape("weight", rows, "[rows, inputs]", {kAnySize, w.inputs});
  const int64_t count = rows.dims()[0];
  call.require(first_row >= 0 && first_row <= w.groups * w.outputs - count, count,
               " rows from row ", first_row, " do not fit a weight of ", w.groups * w.outputs,
               " rows");
  call.require(is_fp8(w.format) == bool(scales),
               "scales go with an FP8 weight, and only with that");
  PackArgs a{
      nullptr,  DType::kFloat32, nullptr,   first_row, count, call.in_place("weight", packed),
      w.format, w.groups,        w.outputs, w.inputs};
  if (scales) {
    const int64_t group = fp8_group_size(w.format);
    call.expect_shape("scales", *scales, "[rows, groups of inputs]",
                      {count, (w.inputs + group - 1) / group});
    a.scales = call.floats("scales", *scales);
  } else {
    a.source_dtype = call.float_type("weight", rows);
    call.require(is_quantized(w.format) || format == phi::DataTypeToString(rows.dtype()),
                 "the rows of a ", format, " weight must be ", format);
  }
  a.source = call.exact("weight", rows, scales ? DataType::UINT8 : rows.dtype());
  return call.launch(&Backend::pack, a);
}

Tensors pack_rows(const Tensor& packed, const Tensor& rows, const std::string& format,
                  int64_t outputs, int64_t inputs, int64_t first_row) {
  return pack(packed, rows, nullptr, format, outputs, inputs, first_row);
}

Tensors pack_fp8_rows(const Tensor& packed, const Tensor& rows, const Tensor& scales,
                      const std::string& format, int64_t outputs, int64_t inputs,
                      int64_t first_row) {
  return pack(packed, rows, &scales, format, outputs, inputs, first_row);
}

const Registration<pack_rows, no_shapes, no_types> pack_op({"pack_rows",
                                                            {"packed", "rows", "format", "outputs",
                                                             "inputs", "first_row"},
                                                            {},
                                                            {"packed"},
                                                            /*has_float_result=*/false});

const Registration<pack_fp8_rows, no_shapes, no_types> pack_fp8_op(
    {"pack_fp8_rows",
     {"packed", "rows", "scales", "format", "outputs", "inputs", "first_row"},
     {},
     {"packed"},
     /*has_float_result=*/false});

Shape without_last(Shape shape) {
  if (!shape.empty()) shape.pop_back();
  return shape;
}

Fp8Format fp8_format(const Call& call, const std::string& name) {
  return call.choose<Fp8Format>("format", name,
                                {{"e4m3", Fp8Format::kE4M3}, {"e5m2", Fp8Format::kE5M2}});
}

int64_t row_width(const Call& call, const char* name, const Tensor& tensor) {
  const int64_t width = size_of(tensor.shape(), -1);
  call.require(width > 0, name, " must have a last axis that is not empty");
  return width;
}

const float* row_scales(Call& call, const Tensor& scales, const Tensor& rows) {
  const float* values = call.floats("scales", scales);
  call.require(scales.shape() == without_last(rows.shape()),
               "scales must have one value for each row, ", describe(without_last(rows.shape())),
               ", got ", describe(scales.shape()));
  return values;
}

Tensors quantize_fp8(const Tensor& x, const OptionalTensor& scales, const std::string& format) {
  Call call("quantize_fp8", "x", x);
  const int64_t width = row_width(call, "x", x);
  return call.launch(&Backend::to_fp8,
                     {call.dtype(), call.activations("x", x),
                      scales ? row_scales(call, *scales, x) : nullptr, x.numel() / width, width,
                      fp8_format(call, format), call.output<uint8_t>(x.shape(), DataType::UINT8),
                      call.output<float>(without_last(x.shape()), DataType::FLOAT32)});
}

Shapes quantize_shapes(const Shapes& inputs, const Attributes&) {
  return {inputs[0], without_last(inputs[0])};
}
DataTypes quantize_types(const DataTypes&, const Attributes&) {
  return {DataType::UINT8, DataType::FLOAT32};
}

const Registration<quantize_fp8, quantize_shapes, quantize_types> quantize_op(
    {"quantize_fp8", {"x", "scales", "format"}, {"codes", "used_scales"}});

Tensors dequantize_fp8(const Tensor& codes, const Tensor& scales, const std::string& format,
                       const std::string& dtype) {
  Call call("dequantize_fp8", "codes", codes);
  const int64_t width = row_width(call, "codes", codes);
  return call.launch(
      &Backend::from_fp8,
      {static_cast<const uint8_t*>(call.exact("codes", codes, DataType::UINT8)),
       row_scales(call, scales, codes), codes.numel() / width, width, fp8_format(call, format),
       call.output_type(dtype), call.activation_output(codes.shape(), type_named(dtype))});
}

DataTypes dequantize_types(const DataTypes&, const Attributes& attributes) {
  return {type_named(paddle::any_cast<std::string>(attributes[1]))};
}

const Registration<dequantize_fp8, shape_of_first_input, dequantize_types> dequantize_op(
    {"dequantize_fp8", {"codes", "scales", "format", "dtype"}, {"out"}});

}  // namespace
}  // namespace pm::binding
