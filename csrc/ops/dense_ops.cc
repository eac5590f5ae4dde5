// The dense GEMMs, the norms, the element-wise ops and embedding.
#include <cmath>

#include "common/weight_formats.h"
#include "ops/call.h"

namespace pm::binding {
namespace {

OutputSpecs linear_outputs(const Arguments& in) {
  Shape shape = in["x"].shape();
  if (!shape.empty()) shape.back() = activated_size(in, in.weight_layout("weight").outputs);
  return {{std::move(shape), in.flag("float32_output") ? kFloat32 : in["x"].dtype}};
}

void linear(Call& call) {
  const TensorView& x = call["x"];
  MatmulArgs a{};
  a.dtype = call.dtype();
  a.weight = call.weight("weight", 2);
  require(x.size(-1) == a.weight.inputs, "x must end in the weight's ", a.weight.inputs,
          " inputs, got shape ", x);
  a.x = call.activations("x");
  a.rows = a.x_rows = x.numel() / a.weight.inputs;
  require(a.rows < INT32_MAX, "x must have fewer than 2^31 rows");
  call.expect_shape("bias", "[outputs]", {a.weight.outputs});
  a.bias = call.floats("bias");
  a.activation = call.activation("weight", a.weight.outputs);
  a.out_dtype = call.flag("float32_output") ? DType::kFloat32 : a.dtype;
  a.out = call.output();
  call.launch(&Backend::matmul, a);
}

const Op linear_op("linear",
                   {"x", weight("weight"), optional("bias"), option("activation", "none"),
                    option("gated", false), option("float32_output", false)},
                   linear_outputs, linear);

OutputSpecs head_linear_outputs(const Arguments& in) {
  const int64_t channels = size_product(in["weight"].size(0), in.weight_layout("weight").outputs);
  return {{{in["x"].size(0), channels}, in["x"].dtype}};
}

void head_linear(Call& call) {
  MatmulArgs a{};
  a.dtype = a.out_dtype = call.dtype();
  a.weight = call.weight("weight", 3);
  require(a.weight.groups > 0, "weight must have a head");
  call.expect_shape("x", "[tokens, heads * inputs]", {kAnySize, a.weight.groups * a.weight.inputs});
  a.x = call.activations("x");
  a.rows = a.x_rows = call["x"].size(0) * a.weight.groups;
  require(a.rows < INT32_MAX, "x must have fewer than 2^31 heads in all");
  a.per_head = true;
  a.out = call.output();
  call.launch(&Backend::matmul, a);
}

const Op head_linear_op("head_linear", {"x", weight("weight")}, head_linear_outputs, head_linear);

OutputSpecs rms_norm_outputs(const Arguments& in) {
  return OutputSpecs(in["residual"] ? 2 : 1, {in["x"].shape(), in["x"].dtype});
}

void rms_norm(Call& call) {
  const TensorView &x = call["x"], &residual = call["residual"];
  const int64_t width = x.size(-1);
  require(width > 0, "x must have a last axis that is not empty");
  call.expect_shape("weight", "[x's last axis]", {width});
  require(!residual || residual.shape() == x.shape(), "residual must have x's shape ", x, ", got ",
          residual);
  for (const char* scale : {"x_scale", "sum_scale"})
    require(residual || call.number(scale) == 1, scale, " needs a residual");
  call.launch(
      &Backend::rms_norm,
      {call.dtype(), call.activations("x"), call.activations("residual"), call.floats("weight"),
       call.non_negative("epsilon"), call.number("x_scale"), call.number("sum_scale"),
       x.numel() / width, width, call.output(), residual ? call.output() : nullptr});
}

const Op rms_norm_op("rms_norm",
                     {"x", "weight", optional("residual"), option("epsilon", 1e-6f),
                      option("x_scale", 1.f), option("sum_scale", 1.f)},
                     rms_norm_outputs, rms_norm);

void layer_norm(Call& call) {
  const int64_t width = call["x"].size(-1);
  require(width > 0, "x must have a last axis that is not empty");
  call.expect_shape("weight", "[x's last axis]", {width});
  call.expect_shape("bias", "[x's last axis]", {width});
  call.launch(&Backend::layer_norm,
              {call.dtype(), call.activations("x"), call.floats("weight"), call.floats("bias"),
               call.non_negative("epsilon"), call["x"].numel() / width, width, call.output()});
}

const Op layer_norm_op("layer_norm", {"x", "weight", "bias", option("epsilon", 1e-6f)},
                       like_first_input, layer_norm);

void qk_norm(Call& call) {
  const auto& qkv = call.expect_shape("qkv", "[tokens, channels]", {kAnySize, kAnySize});
  int64_t channels_left = qkv.size(1);
  const auto next_heads = [&](const char* weight_name, const char* count_name, int minimum) {
    if (!call[weight_name]) return HeadNorm{};
    const int64_t head_dim = call.expect_shape(weight_name, "[head_dim]", {kAnySize}).size(0);
    require(head_dim > 0, weight_name, " must not be empty");
    const int64_t heads = call.integer_in(count_name, minimum, channels_left / head_dim);
    channels_left -= heads * head_dim;
    return HeadNorm{call.floats(weight_name), heads, head_dim, head_dim};
  };
  call.launch(&Backend::qk_norm,
              {call.dtype(), call.activations("qkv"), next_heads("q_weight", "heads", 1),
               next_heads("k_weight", "kv_heads", 0), next_heads("v_weight", "kv_heads", 0),
               call.non_negative("epsilon"), qkv.size(0), qkv.size(1), call.output(), nullptr});
}

const Op qk_norm_op("qk_norm",
                    {"qkv", "q_weight", "k_weight", optional("v_weight"), option("heads", 0),
                     option("kv_heads", 0), option("epsilon", 1e-6f)},
                    like_first_input, qk_norm);

void multiply(Call& call) {
  const auto& x = call.expect_shape("x", "[rows, width]", {kAnySize, kAnySize});
  const int64_t rows = x.size(0), width = x.size(1);
  const int64_t columns = call.expect_shape("factors", "[rows, any]", {rows, kAnySize}).size(1);
  require(columns >= width, "factors must have at least x's ", width, " columns, got ", columns);
  call.launch(
      &Backend::multiply,
      {call.dtype(), call.activations("x"), call.activations("factors"), rows, width, columns,
       call.integer_in("first_column", 0, columns - width), call.flag("sigmoid"), call.output()});
}

const Op multiply_op("multiply",
                     {"x", "factors", option("first_column", 0), option("sigmoid", false)},
                     like_first_input, multiply);

void soft_cap(Call& call) {
  const float cap = call.number("cap");
  require(cap > 0 && std::isfinite(cap), "cap must be positive and finite, got ", cap);
  call.launch(&Backend::soft_cap,
              {call.dtype(), call.activations("x"), call["x"].numel(), cap, call.output()});
}

const Op soft_cap_op("soft_cap", {"x", option("cap", 0.f)}, like_first_input, soft_cap);

OutputSpecs embedding_outputs(const Arguments& in) {
  Shape shape = in["ids"].shape();
  shape.push_back(in.weight_layout("table").inputs);
  return {{std::move(shape), scalar_type(in.text("dtype"))}};
}

void embedding(Call& call) {
  const Weight table = call.weight("table", 2);
  require(!is_int4(table.format) && !is_fp8(table.format) && !is_reordered(table),
          "table must be floats, a8w8, weight_only_int8 or groupwise without an order, got ",
          call.text("table_format"));
  const int64_t first_id = call.integer_in("first_id", 0, INT32_MAX),
                vocab_size = call.integer_in("vocabulary", 0, INT32_MAX);
  // A size of 0 means that the vocabulary ends where this shard does.
  call.launch(
      &Backend::embedding,
      {call.named_dtype(), call.indices("ids"), call["ids"].numel(), table, first_id,
       vocab_size ? vocab_size : first_id + table.outputs, call.number("scale"), call.output()});
}

const Op embedding_op("embedding",
                      {"ids", weight("table"), option("scale", 1.f), option("dtype", "float32"),
                       option("first_id", 0), option("vocabulary", 0)},
                      embedding_outputs, embedding);

}  // namespace
}  // namespace pm::binding
