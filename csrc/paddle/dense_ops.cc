// The dense products, the norms and embedding.
#include "call.h"
#include "registry.h"

namespace pm::binding {
namespace {

Shape with_last(Shape shape, int64_t size) {
  if (!shape.empty()) shape.back() = size;
  return shape;
}

Tensors linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
               const std::string& format, int64_t outputs, int64_t inputs,
               const std::string& activation, bool gated, bool float32_output) {
  Call call("linear", "x", x);
  MatmulArgs a{};
  a.dtype = call.dtype();
  a.weight = call.weight({"weight", weight, format, outputs, inputs}, 2);
  const Shape shape = x.shape();
  if (size_of(shape, -1) != a.weight.inputs) {
    call.require(false, "x must end in the weight's ", a.weight.inputs, " inputs, got shape ",
                 describe(shape));
  }
  a.x = call.activations("x", x);
  a.rows = a.x_rows = x.numel() / a.weight.inputs;
  call.require(a.rows < INT32_MAX, "x must have fewer than 2^31 rows");
  if (bias) {
    call.expect_shape("bias", *bias, "[outputs]", {a.weight.outputs});
    a.bias = call.floats("bias", *bias);
  }
  a.activation = call.activation(activation, gated, "weight", a.weight);
  a.out_dtype = float32_output ? DType::kFloat32 : a.dtype;
  a.out = call.activation_output(with_last(shape, a.weight.outputs / (gated ? 2 : 1)),
                                 float32_output ? DataType::FLOAT32 : x.dtype());
  return call.launch(&Backend::matmul, a);
}

Shapes linear_shapes(const Shapes& inputs, const Attributes& attributes) {
  const int64_t outputs = weight_outputs(inputs[1], attributes, 0);
  return {with_last(inputs[0],
                    outputs > 0 && paddle::any_cast<bool>(attributes[4]) ? outputs / 2 : outputs)};
}

DataTypes linear_types(const DataTypes& inputs, const Attributes& attributes) {
  return {paddle::any_cast<bool>(attributes[5]) ? DataType::FLOAT32 : inputs[0]};
}

const Registration<linear, linear_shapes, linear_types> linear_op(
    {"linear",
     {"x", "weight", "bias", "format", "outputs", "inputs", "activation", "gated",
      "float32_output"},
     {"out"}});

// An op of its own, as Paddle gives no gradient to an optional input.
Tensors biased_linear(const Tensor& x, const Tensor& weight, const Tensor& bias,
                      const std::string& format, int64_t outputs, int64_t inputs,
                      const std::string& activation, bool gated, bool float32_output) {
  return linear(x, weight, bias, format, outputs, inputs, activation, gated, float32_output);
}

const Registration<biased_linear, linear_shapes, linear_types> biased_linear_op(
    {"biased_linear",
     {"x", "weight", "bias", "format", "outputs", "inputs", "activation", "gated",
      "float32_output"},
     {"out"}});

Tensors head_linear(const Tensor& x, const Tensor& weight, const std::string& format,
                    int64_t outputs, int64_t inputs) {
  Call call("head_linear", "x", x);
  MatmulArgs a{};
  a.dtype = a.out_dtype = call.dtype();
  a.weight = call.weight({"weight", weight, format, outputs, inputs}, 3);
  call.require(a.weight.groups > 0, "weight must have a head");
  call.expect_shape("x", x, "[tokens, heads * inputs]",
                    {kAnySize, a.weight.groups * a.weight.inputs});
  a.x = call.activations("x", x);
  a.rows = a.x_rows = x.dims()[0] * a.weight.groups;
  call.require(a.rows < INT32_MAX, "x must have fewer than 2^31 heads in all");
  a.per_head = true;
  a.out = call.activation_output({x.dims()[0], a.weight.groups * a.weight.outputs}, x.dtype());
  return call.launch(&Backend::matmul, a);
}

Shapes head_linear_shapes(const Shapes& inputs, const Attributes& attributes) {
  const int64_t heads = size_of(inputs[1], 0), outputs = weight_outputs(inputs[1], attributes, 0);
  return {{size_of(inputs[0], 0), heads < 0 || outputs < 0 ? -1 : heads * outputs}};
}

const Registration<head_linear, head_linear_shapes> head_linear_op(
    {"head_linear", {"x", "weight", "format", "outputs", "inputs"}, {"out"}});

Tensors normalize(const Tensor& x, const Tensor& weight, const Tensor* residual, float epsilon,
                  float x_scale) {
  Call call("rms_norm", "x", x);
  RmsNormArgs a{};
  a.dtype = call.dtype();
  const Shape shape = x.shape();
  a.width = size_of(shape, -1);
  call.require(a.width > 0, "x must have a last axis that is not empty");
  call.require(epsilon >= 0, "epsilon must not be negative, got ", epsilon);
  call.expect_shape("weight", weight, "[x's last axis]", {a.width});
  a.rows = x.numel() / a.width;
  a.x = call.activations("x", x);
  a.weight = call.floats("weight", weight);
  a.epsilon = epsilon;
  a.x_scale = x_scale;
  a.out = call.activation_output(shape, x.dtype());
  if (residual) {
    a.residual = call.activations("residual", *residual);
    if (residual->dims() != x.dims()) {
      call.require(false, "residual must have x's shape ", describe(shape), ", got ",
                   describe(residual->shape()));
    }
    a.sum = call.activation_output(shape, x.dtype());
  }
  return call.launch(&Backend::rms_norm, a);
}

Tensors rms_norm(const Tensor& x, const Tensor& weight, float epsilon) {
  return normalize(x, weight, nullptr, epsilon, 1);
}

Tensors add_rms_norm(const Tensor& x, const Tensor& weight, const Tensor& residual, float epsilon,
                     float x_scale) {
  return normalize(x, weight, &residual, epsilon, x_scale);
}

Shapes norm_shapes(const Shapes& inputs, const Attributes&) {
  return Shapes(inputs.size() - 1, inputs[0]);
}
DataTypes norm_types(const DataTypes& inputs, const Attributes&) {
  return DataTypes(inputs.size() - 1, inputs[0]);
}

const Registration<rms_norm, norm_shapes, norm_types> rms_norm_op({"rms_norm",
                                                                   {"x", "weight", "epsilon"},
                                                                   {"out"}});
const Registration<add_rms_norm, norm_shapes, norm_types> add_rms_norm_op(
    {"add_rms_norm", {"x", "weight", "residual", "epsilon", "x_scale"}, {"out", "sum"}});

Tensors qk_norm(const Tensor& qkv, const Tensor& q_weight, const Tensor& k_weight, int64_t heads,
                int64_t kv_heads, float epsilon) {
  Call call("qk_norm", "qkv", qkv);
  call.expect_shape("qkv", qkv, "[tokens, channels]", {kAnySize, kAnySize});
  call.require(epsilon >= 0, "epsilon must not be negative, got ", epsilon);
  int64_t left = qkv.dims()[1];
  const auto take = [&](const char* name, const Tensor& weight, const char* count_name,
                        int64_t count) {
    call.expect_shape(name, weight, "[head width]", {kAnySize});
    const int64_t width = weight.numel();
    call.require(width > 0, name, " must not be empty");
    call.require(count >= 1 && count <= left / width, count_name, " must be 1 to ", left / width,
                 " for qkv to hold them, got ", count);
    left -= count * width;
    return HeadNorm{call.floats(name, weight), count, width};
  };
  return call.launch(
      &Backend::qk_norm,
      {call.dtype(), call.activations("qkv", qkv), take("q_weight", q_weight, "heads", heads),
       take("k_weight", k_weight, "kv_heads", kv_heads), epsilon, qkv.dims()[0], qkv.dims()[1],
       call.activation_output(qkv.shape(), qkv.dtype())});
}

const Registration<qk_norm, shape_of_first_input> qk_norm_op(
    {"qk_norm", {"qkv", "q_weight", "k_weight", "heads", "kv_heads", "epsilon"}, {"out"}});

// A `vocabulary` of 0 ends with the table.
Tensors embedding_shard(const Tensor& ids, const Tensor& table, const std::string& format,
                        int64_t outputs, int64_t inputs, float scale, const std::string& dtype,
                        int64_t first_id, int64_t vocabulary) {
  Call call("embedding", "ids", ids);
  EmbeddingArgs a{};
  a.dtype = call.output_type(dtype);
  a.table = call.weight({"table", table, format, outputs, inputs}, 2);
  call.require(
      a.table.format <= WeightFormat::kA8W8 || a.table.format == WeightFormat::kWeightOnlyInt8,
      "table must be floats, a8w8 or weight_only_int8, got ", format);
  call.require(first_id >= 0 && first_id <= INT32_MAX, "first_id must be 0 to ", INT32_MAX,
               ", got ", first_id);
  call.require(vocabulary >= 0 && vocabulary <= INT32_MAX, "vocabulary must be 1 to ", INT32_MAX,
               ", got ", vocabulary);
  a.first_id = first_id;
  a.vocab_size = vocabulary ? vocabulary : first_id + a.table.outputs;
  a.ids = call.indices("ids", ids);
  a.tokens = ids.numel();
  a.scale = scale;
  Shape shape = ids.shape();
  shape.push_back(a.table.inputs);
  a.out = call.activation_output(shape, type_named(dtype));
  return call.launch(&Backend::embedding, a);
}

Tensors embedding(const Tensor& ids, const Tensor& table, const std::string& format,
                  int64_t outputs, int64_t inputs, float scale, const std::string& dtype) {
  return embedding_shard(ids, table, format, outputs, inputs, scale, dtype, 0, 0);
}

Shapes embedding_shapes(const Shapes& inputs, const Attributes& attributes) {
  const bool plain = paddle::any_cast<std::string>(attributes[0]) == "plain";
  Shape shape = inputs[0];
  shape.push_back(plain ? size_of(inputs[1], 1) : paddle::any_cast<int64_t>(attributes[2]));
  return {shape};
}

DataTypes embedding_types(const DataTypes&, const Attributes& attributes) {
  return {type_named(paddle::any_cast<std::string>(attributes[4]))};
}

const Registration<embedding, embedding_shapes, embedding_types> embedding_op(
    {"embedding", {"ids", "table", "format", "outputs", "inputs", "scale", "dtype"}, {"out"}});

// An op of its own, as exported programs store each op's list of attributes.
const Registration<embedding_shard, embedding_shapes, embedding_types> embedding_shard_op(
    {"embedding_shard",
     {"ids", "table", "format", "outputs", "inputs", "scale", "dtype", "first_id", "vocabulary"},
     {"out"}});

}  // namespace
}  // namespace pm::binding
