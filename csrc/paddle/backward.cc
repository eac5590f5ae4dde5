// The ops' backward passes. Each recomputes what it needs, so a forward pass saves only its inputs.
#include <cmath>
#include <map>

#include "graph_ops.h"
#include "tensor_math.h"

namespace pm::binding {
namespace {

bool has_activation(const Arguments& in) {
  return in.text("activation") != "none" || in.flag("gated");
}

// Runs activation_backward with the activation of the forward call.
Tensors through_activation(const Arguments& in, const Tensors& tensors) {
  return run_op("activation_backward", tensors,
                {{"activation", in.text("activation")}, {"gated", in.flag("gated")}});
}

// A scatter-add of each row r into row indices[r] of the result. A negative index is skipped.
Tensor scatter_add(int64_t count, const Tensor& indices, const Tensor& rows) {
  const Tensor targets =
      api::clip(affine(api::reshape(indices, {indices.numel()}), 1, 1), 0, count);
  const Tensor sums = api::index_add(filled({count + 1, rows.shape()[1]}, 0, rows), targets,
                                     dense(as_float32(rows)));
  return api::slice(sums, {0}, {1}, {count + 1}, {1}, {});
}

Tensors linear_backward(const Arguments& in, const Tensors& gradients) {
  const Tensor x = tensor_of(in["x"]), weight = tensor_of(in["weight"]),
               bias = tensor_of(in["bias"]);
  const Tensor rows = as_rows(dense(x));
  Tensor dy = as_type(as_rows(dense(gradients[0])), x.dtype());
  if (has_activation(in))
    dy = through_activation(in, {run_op("linear", {rows, weight, bias})[0], dy})[0];
  const Tensor offsets = api::concat(
      {filled({1}, 0, x, DataType::INT32), filled({1}, rows.shape()[0], x, DataType::INT32)});
  const Tensor dx =
      run_op("transposed_matmul", {dy, api::unsqueeze(dense(weight), {0}), offsets})[0];
  const Tensor dw = run_op("grouped_outer", {dy, rows, offsets})[0];
  return {api::reshape(dx, x.shape()), as_type(api::reshape(dw, weight.shape()), weight.dtype()),
          bias.defined() ? as_type(api::sum(as_float32(dy), {0}), bias.dtype()) : kAbsent};
}

Tensors grouped_matmul_backward(const Arguments& in, const Tensors& gradients) {
  const Tensor x = tensor_of(in["x"]), weight = tensor_of(in["weight"]),
               offsets = tensor_of(in["offsets"]), row_tokens = tensor_of(in["row_tokens"]);
  require(!in["bias"], "grouped_matmul has no gradient with a bias");
  Tensor dy = gradients[0];
  if (has_activation(in)) {
    dy = through_activation(in,
                            {run_op("grouped_matmul", {x, weight, offsets, row_tokens})[0], dy})[0];
  }
  const Tensor dx = run_op("transposed_matmul", {dy, weight, offsets})[0];
  const Tensor dw = run_op("grouped_outer", {dy, x, offsets, kAbsent, row_tokens})[0];
  return {row_tokens.defined() ? as_type(scatter_add(x.shape()[0], row_tokens, dx), x.dtype()) : dx,
          as_type(dw, weight.dtype())};
}

Tensors combine_backward(const Arguments& in, const Tensors& gradients) {
  const Tensor rows = tensor_of(in["rows"]), weights = tensor_of(in["weights"]),
               token_rows = tensor_of(in["token_rows"]), &gradient = gradients[0];
  const int64_t tokens = weights.shape()[0], top_k = weights.shape()[1], width = rows.shape()[1];
  const Tensor dy = api::unsqueeze(as_float32(dense(gradient)), {1}),
               pairs = api::reshape(dense(token_rows), {tokens * top_k, 1});
  const Tensor picked =
      run_op("combine", {as_float32(rows), filled(pairs.shape(), 1, rows), pairs})[0];
  const Tensor dots = api::matmul(api::reshape(picked, {tokens, top_k, width}), dy, false, true);
  const Tensor spread = api::matmul(api::unsqueeze(as_float32(dense(weights)), {2}), dy);
  return {as_type(scatter_add(rows.shape()[0], pairs, as_rows(spread)), rows.dtype()),
          as_type(api::reshape(dots, weights.shape()), weights.dtype())};
}

// The experts' outputs are not recomputed: each routing weight's gradient comes from the
// intermediate activations instead.
Tensors fused_moe_backward(const Arguments& in, const Tensors& gradients) {
  const Tensor x = tensor_of(in["x"]), weights = tensor_of(in["weights"]),
               expert_ids = tensor_of(in["expert_ids"]), gate_up = tensor_of(in["gate_up"]),
               down = tensor_of(in["down"]), &y_gradient = gradients[0];
  const int64_t experts = view_of("gate_up", gate_up).size(0);
  const Tensors maps =
      run_op("dispatch", {expert_ids, tensor_of(in["expert_map"])}, {{"num_experts", experts}});
  const Tensor &offsets = maps[0], &row_tokens = maps[1], &token_rows = maps[2];
  require(weights.shape() == expert_ids.shape(), "weights must have the shape of expert_ids");
  if (weights.numel() == 0)
    return {zeros_like(x), zeros_like(weights), zeros_like(gate_up), zeros_like(down)};
  const Shape column{weights.numel(), 1};
  const Tensor row_weights =
      scatter_add(column[0], token_rows, api::reshape(dense(weights), column));
  const Tensors activation_results = through_activation(
      in, {run_op("grouped_matmul", {x, gate_up, offsets, row_tokens})[0],
           run_op("transposed_matmul", {y_gradient, down, offsets, row_tokens})[0],
           api::reshape(row_weights, {column[0]})});
  const Tensor &d_sums = activation_results[0], &hidden = activation_results[1],
               ones = filled(column, 1, x);
  const Tensor dx = run_op("combine", {run_op("transposed_matmul", {d_sums, gate_up, offsets})[0],
                                       api::reshape(ones, weights.shape()), token_rows})[0];
  const Tensor d_weights = run_op("combine", {api::reshape(activation_results[2], column), ones,
                                              api::reshape(token_rows, column)})[0];
  return {
      dx, as_type(api::reshape(d_weights, weights.shape()), weights.dtype()),
      as_type(run_op("grouped_outer", {d_sums, x, offsets, kAbsent, row_tokens})[0],
              gate_up.dtype()),
      as_type(run_op("grouped_outer", {y_gradient, hidden, offsets, row_tokens})[0], down.dtype())};
}

Tensors unbiased_moe_backward(const Arguments& in, const Tensors& gradients) {
  require(!in["gate_up_bias"] && !in["down_bias"], "fused_moe has no gradient with a bias");
  return fused_moe_backward(in, gradients);
}

OutputSpecs fused_moe_backward_outputs(const Arguments& in) {
  OutputSpecs specs;
  for (const char* name : {"x", "weights", "gate_up", "down"})
    specs.push_back({in[name].shape(), in[name].dtype});
  return specs;
}

// Expert parallelism calls this between the backward passes of its combine and its dispatch.
const Op fused_moe_backward_op("fused_moe_backward",
                               {"x", "weights", "expert_ids", "gate_up", "down",
                                optional("expert_map"), "y_gradient", option("activation", "none"),
                                option("gated", true)},
                               fused_moe_backward_outputs, [](Call& call) {
                                 set_results(call, fused_moe_backward(
                                                       call, {tensor_of(call["y_gradient"])}));
                               });

Tensors route_backward(const Arguments& in, const Tensors& gradients) {
  const Tensor logits = tensor_of(in["logits"]);
  const bool renormalize = in.flag("renormalize");
  const std::string_view scoring = in.text("scoring");
  Arguments unscaled = in;
  unscaled.values[in.op->index_of("scale")] = 1.f;
  unscaled.values[in.op->index_of("expert_scales")] = TensorView{};
  const Tensors chosen = run_op(std::move(unscaled));
  const Tensor &weights = chosen[0], &ids = chosen[1], scores = as_float32(dense(logits));
  // This is the gradient with respect to the logarithm of each chosen score.
  Tensor d = times(affine(gradients[0], in.number("scale")), weights);
  if (in["expert_scales"]) {
    const Tensor scales = api::expand(as_float32(tensor_of(in["expert_scales"])), scores.shape());
    d = times(d, api::take_along_axis(dense(scales), ids, 1));
  }
  const Tensor total = row_sums(d);
  if (renormalize) d = minus(d, times(weights, total));
  if (scoring == "sigmoid")
    d = times(d, api::sigmoid(affine(api::take_along_axis(scores, ids, 1), -1)));
  d = api::put_along_axis(zeros_like(scores), ids, d, 1);
  if (scoring == "softmax" && !renormalize) d = minus(d, times(api::softmax(scores, 1), total));
  return {as_type(d, logits.dtype())};
}

// Returns the gradients of the norm's input, in float32, and of its weight.
Tensors norm_gradients(const Tensor& sum, const Tensor& weight, const Tensor& gradient,
                       float epsilon) {
  const double inv_width = 1.0 / weight.numel();
  const Tensor factor = api::rsqrt(affine(row_sums(times(sum, sum)), inv_width, epsilon));
  const Tensor normed = times(sum, factor), dy = as_float32(gradient),
               d = times(dy, as_float32(weight));
  return {times(minus(d, times(normed, affine(row_sums(times(d, normed)), inv_width))), factor),
          as_type(api::sum(as_rows(times(dy, normed)), {0}), weight.dtype())};
}

Tensors rms_norm_backward(const Arguments& in, const Tensors& gradients) {
  const Tensor x = tensor_of(in["x"]), weight = tensor_of(in["weight"]);
  const float epsilon = in.number("epsilon"), x_scale = in.number("x_scale"),
              sum_scale = in.number("sum_scale");
  if (!in["residual"]) {
    const Tensors d = norm_gradients(as_float32(x), weight, gradients[0], epsilon);
    return {as_type(d[0], x.dtype()), d[1], kAbsent};
  }
  const Tensor sum = affine(
      plus(affine(as_float32(x), x_scale), as_float32(tensor_of(in["residual"]))), sum_scale);
  const Tensors d = norm_gradients(
      sum, weight, gradients[0].initialized() ? gradients[0] : zeros_like(sum), epsilon);
  const Tensor d_sum =
      affine(gradients[1].initialized() ? plus(d[0], as_float32(gradients[1])) : d[0], sum_scale);
  return {as_type(affine(d_sum, x_scale), x.dtype()), d[1], as_type(d_sum, x.dtype())};
}

// This materialises the whole score matrix, as Paddle's unfused attention does.
Tensors attention_backward(const Arguments& in, const Tensors& gradients) {
  const Tensor q = tensor_of(in["q"]), k = tensor_of(in["k"]), v = tensor_of(in["v"]),
               lengths = tensor_of(in["lengths"]), &gradient = gradients[0];
  const bool causal = in.flag("causal"), left = in.text("padding_side") == "left";
  const float scale = in.number("scale");
  const int64_t batch = q.shape()[0], queries = q.shape()[1], heads = q.shape()[2],
                keys = k.shape()[1], kv_heads = k.shape()[2];
  const auto indices = [&](int64_t count, const Shape& shape) {
    return api::reshape(api::cumsum(filled({count}, 1, q), 0, false, /*exclusive=*/true), shape);
  };
  const Tensor key = indices(keys, {1, 1, 1, keys}), query = indices(queries, {1, 1, queries, 1});
  const Tensor length = lengths.defined() ? api::reshape(as_float32(lengths), {batch, 1, 1, 1})
                                          : filled({1, 1, 1, 1}, keys, q);
  const Tensor is_valid_key =
      left ? api::greater_equal(key, affine(length, -1, keys)) : api::less_than(key, length);
  const Tensor position = left ? affine(query, 1, keys - queries)
                               : plus(query, api::clip(affine(length, 1, -queries), 0, keys));
  Tensor seen = is_valid_key;
  if (causal) seen = api::logical_and(is_valid_key, api::less_equal(key, position));
  if (causal && !left) seen = api::logical_and(seen, api::less_than(position, length));
  const Tensor is_valid_query = api::any(seen, {3}, true),
               is_valid_kv_row = api::transpose(is_valid_key, {0, 1, 3, 2});

  // Gives [batch, kv_heads, group heads * tokens, head_dim], with zeros for the padding.
  const auto by_head = [&](const Tensor& x, const Tensor& is_valid) {
    const Tensor rows = where(is_valid, dense(api::transpose(as_float32(x), {0, 2, 1, 3})), 0);
    return api::reshape(rows, {batch, kv_heads, -1, x.shape()[3]});
  };
  const auto by_token = [](const Tensor& rows, const Tensor& like) {
    const Shape s = like.shape();
    return as_type(
        dense(api::transpose(api::reshape(rows, {s[0], s[2], s[1], s[3]}), {0, 2, 1, 3})),
        like.dtype());
  };
  const double factor = scale == 0 ? 1 / std::sqrt(double(q.shape()[3])) : scale;
  const Tensor qs = affine(by_head(q, is_valid_query), factor),
               dy = by_head(gradient, is_valid_query);
  const Tensor ks = by_head(k, is_valid_kv_row), vs = by_head(v, is_valid_kv_row),
               scores = api::matmul(qs, ks, false, true);
  const Tensor masked = where(seen, api::reshape(scores, {batch, heads, queries, keys}), -1e30);
  const Tensor p = api::reshape(api::softmax(masked, -1), scores.shape());
  const Tensor weighted = times(p, api::matmul(dy, vs, false, true)),
               d = minus(weighted, times(p, row_sums(weighted)));
  return {by_token(affine(api::matmul(d, ks), factor), q), by_token(api::matmul(d, qs, true), k),
          by_token(api::matmul(p, dy, true), v)};
}

}  // namespace

const Gradient* find_gradient(const Op& op) {
  static const std::map<std::string, Gradient> gradients{
      {"linear", {linear_backward, {"x", "weight", "bias"}}},
      {"grouped_matmul", {grouped_matmul_backward, {"x", "weight"}}},
      {"combine", {combine_backward, {"rows", "weights"}}},
      {"fused_moe", {unbiased_moe_backward, {"x", "weights", "gate_up", "down"}}},
      {"route", {route_backward, {"logits"}}},
      {"rms_norm", {rms_norm_backward, {"x", "weight", "residual"}, 2}},
      {"attention", {attention_backward, {"q", "k", "v"}}},
  };
  const auto found = gradients.find(op.name);
  return found == gradients.end() ? nullptr : &found->second;
}

}  // namespace pm::binding
