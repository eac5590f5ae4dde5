// The ops' backward passes. Each recomputes what it needs, so a forward pass saves only its inputs.
#include <cmath>
#include <map>

#include "registry.h"
#include "tensor_math.h"

namespace pm::binding {
namespace {

using Text = const std::string&;
const OptionalTensor kAbsent;

void require_plain(const char* op, Text format) {
  if (format == "plain") return;
  throw std::invalid_argument(
      std::string(op) +
      ": a packed weight has no gradient and passes none on; train with a plain one");
}

Tensor plain_product(const Tensor& x, const Tensor& weight, const Tensor& offsets,
                     const OptionalTensor& tokens) {
  return call_op("grouped_matmul", {x, weight, offsets, tokens, std::string("plain"), int64_t{0},
                                    int64_t{0}, std::string("none"), false})[0];
}

// Each row is added to row indices[r] of the result, and one whose index is negative to none.
Tensor add_into(int64_t count, const Tensor& indices, const Tensor& rows) {
  const Tensor places = api::clip(affine(api::reshape(indices, {indices.numel()}), 1, 1), 0, count);
  const Tensor sums =
      api::index_add(filled({count + 1, rows.shape()[1]}, 0, rows), places, dense(wide(rows)));
  return api::slice(sums, {0}, {1}, {count + 1}, {1}, {});
}

Tensors linear_gradients(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                         const Tensor& gradient, Text format, Text activation, bool gated) {
  require_plain("linear", format);
  if (x.numel() == 0)
    return {zeros_like(x), zeros_like(weight), bias ? zeros_like(*bias) : Tensor()};
  const Tensor rows = as_rows(dense(x));
  Tensor dy = as_type(as_rows(dense(gradient)), x.dtype());
  if (activation != "none" || gated) {
    const Tensor sums = call_op("linear", {rows, weight, bias, format, int64_t{0}, int64_t{0},
                                           std::string("none"), false, false})[0];
    dy = call_op("activation_backward", {sums, dy, kAbsent, activation, gated})[0];
  }
  const Tensor offsets = api::concat(
      {filled({1}, 0, x, DataType::INT32), filled({1}, rows.shape()[0], x, DataType::INT32)});
  const Tensor dx =
      call_op("transposed_matmul", {dy, api::unsqueeze(dense(weight), {0}), offsets, kAbsent})[0];
  const Tensor dw = call_op("grouped_outer", {dy, rows, offsets, kAbsent, kAbsent})[0];
  return {api::reshape(dx, x.shape()), as_type(api::reshape(dw, weight.shape()), weight.dtype()),
          bias ? as_type(api::sum(wide(dy), {0}), bias->dtype()) : Tensor()};
}

Tensors linear_backward(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                        const Tensor& gradient, Text format, int64_t, int64_t, Text activation,
                        bool gated, bool) {
  if (bias)
    throw std::invalid_argument("linear: this program's bias has no gradient; export it again");
  const Tensors gradients = linear_gradients(x, weight, bias, gradient, format, activation, gated);
  return {gradients[0], gradients[1]};
}

Tensors biased_linear_backward(const Tensor& x, const Tensor& weight, const Tensor& bias,
                               const Tensor& gradient, Text format, int64_t, int64_t,
                               Text activation, bool gated, bool) {
  return linear_gradients(x, weight, bias, gradient, format, activation, gated);
}

Tensors grouped_matmul_backward(const Tensor& x, const Tensor& weight, const Tensor& offsets,
                                const OptionalTensor& row_tokens, const Tensor& gradient,
                                Text format, int64_t, int64_t, Text activation, bool gated) {
  require_plain("grouped_matmul", format);
  if (gradient.numel() == 0) return {zeros_like(x), zeros_like(weight)};
  Tensor dy = gradient;
  if (activation != "none" || gated) {
    dy = call_op("activation_backward", {plain_product(x, weight, offsets, row_tokens), dy, kAbsent,
                                         activation, gated})[0];
  }
  const Tensor dx = call_op("transposed_matmul", {dy, weight, offsets, kAbsent})[0];
  const Tensor dw = call_op("grouped_outer", {dy, x, offsets, kAbsent, row_tokens})[0];
  return {row_tokens ? as_type(add_into(x.shape()[0], *row_tokens, dx), x.dtype()) : dx,
          as_type(dw, weight.dtype())};
}

Tensors combine_backward(const Tensor& rows, const Tensor& weights, const Tensor& token_rows,
                         const Tensor& gradient) {
  if (rows.numel() == 0 || weights.numel() == 0) return {zeros_like(rows), zeros_like(weights)};
  const int64_t tokens = weights.shape()[0], top_k = weights.shape()[1], width = rows.shape()[1];
  const Tensor dy = api::unsqueeze(wide(dense(gradient)), {1}),
               pairs = api::reshape(dense(token_rows), {tokens * top_k, 1});
  const Tensor picked = call_op("combine", {wide(rows), filled(pairs.shape(), 1, rows), pairs})[0];
  const Tensor dots = api::matmul(api::reshape(picked, {tokens, top_k, width}), dy, false, true);
  const Tensor spread = api::matmul(api::unsqueeze(wide(dense(weights)), {2}), dy);
  return {as_type(add_into(rows.shape()[0], pairs, as_rows(spread)), rows.dtype()),
          as_type(api::reshape(dots, weights.shape()), weights.dtype())};
}

// No expert's output is made: a routing weight's gradient is found at the hidden layer instead.
Tensors fused_moe_gradients(const Tensor& x, const Tensor& weights, const Tensor& expert_ids,
                            const Tensor& gate_up, const Tensor& down,
                            const OptionalTensor& expert_map, const Tensor& y_gradient,
                            Text activation, bool gated) {
  const Tensors maps = call_op("dispatch", {expert_ids, expert_map, size_of(gate_up.shape(), 0)});
  const Tensor &offsets = maps[0], &token_rows = maps[2];
  const OptionalTensor row_tokens = maps[1];
  if (weights.shape() != expert_ids.shape())
    throw std::invalid_argument("fused_moe: weights must have the shape of expert_ids");
  if (weights.numel() == 0)
    return {zeros_like(x), zeros_like(weights), zeros_like(gate_up), zeros_like(down)};
  const Shape column{weights.numel(), 1};
  const Tensor row_weights = add_into(column[0], token_rows, api::reshape(dense(weights), column));
  const Tensors at_hidden =
      call_op("activation_backward",
              {plain_product(x, gate_up, offsets, row_tokens),
               call_op("transposed_matmul", {y_gradient, down, offsets, row_tokens})[0],
               OptionalTensor(api::reshape(row_weights, {column[0]})), activation, gated});
  const Tensor &d_sums = at_hidden[0], &hidden = at_hidden[1], ones = filled(column, 1, x);
  const Tensor dx =
      call_op("combine", {call_op("transposed_matmul", {d_sums, gate_up, offsets, kAbsent})[0],
                          api::reshape(ones, weights.shape()), token_rows})[0];
  const Tensor d_weights = call_op(
      "combine", {api::reshape(at_hidden[2], column), ones, api::reshape(token_rows, column)})[0];
  return {dx, as_type(api::reshape(d_weights, weights.shape()), weights.dtype()),
          as_type(call_op("grouped_outer", {d_sums, x, offsets, kAbsent, row_tokens})[0],
                  gate_up.dtype()),
          as_type(call_op("grouped_outer", {y_gradient, hidden, offsets, row_tokens, kAbsent})[0],
                  down.dtype())};
}

Shapes fused_moe_gradient_shapes(const Shapes& inputs, const Attributes&) {
  return {inputs[0], inputs[1], inputs[3], inputs[4]};
}
DataTypes fused_moe_gradient_types(const DataTypes& inputs, const Attributes&) {
  return {inputs[0], inputs[1], inputs[3], inputs[4]};
}

// For the exchange between ranks, whose backward pass has this in its middle.
const Registration<fused_moe_gradients, fused_moe_gradient_shapes, fused_moe_gradient_types>
    fused_moe_gradients_op({"fused_moe_backward",
                            {"x", "weights", "expert_ids", "gate_up", "down", "expert_map",
                             "y_gradient", "activation", "gated"},
                            {"dx", "d_weights", "d_gate_up", "d_down"}});

Tensors fused_moe_backward(const Tensor& x, const Tensor& weights, const Tensor& expert_ids,
                           const Tensor& gate_up, const Tensor& down,
                           const OptionalTensor& expert_map, const Tensor& gradient,
                           Text gate_up_format, int64_t, int64_t, Text down_format, int64_t,
                           int64_t, Text activation, bool gated) {
  require_plain("fused_moe", gate_up_format);
  require_plain("fused_moe", down_format);
  return fused_moe_gradients(x, weights, expert_ids, gate_up, down, expert_map, gradient,
                             activation, gated);
}

Tensors route_backward(const Tensor& logits, const OptionalTensor& bias, const Tensor& gradient,
                       int64_t top_k, Text scoring, bool renormalize, float scale, int64_t groups,
                       int64_t top_groups, int64_t group_top) {
  if (logits.numel() == 0) return {zeros_like(logits)};
  const Tensors chosen = call_op(
      "route", {logits, bias, top_k, scoring, renormalize, 1.f, groups, top_groups, group_top});
  const Tensor &weights = chosen[0], &ids = chosen[1], scores = wide(dense(logits));
  // With respect to the logarithm of each chosen score.
  Tensor d = times(affine(gradient, scale), weights);
  const Tensor total = row_sums(d);
  if (renormalize) d = minus(d, times(weights, total));
  if (scoring == "sigmoid")
    d = times(d, api::sigmoid(affine(api::take_along_axis(scores, ids, 1), -1)));
  d = api::put_along_axis(zeros_like(scores), ids, d, 1);
  if (scoring == "softmax" && !renormalize) d = minus(d, times(api::softmax(scores, 1), total));
  return {as_type(d, logits.dtype())};
}

// The gradients of what was normalised, in float32, and of the weight.
Tensors norm_gradients(const Tensor& sum, const Tensor& weight, const Tensor& gradient,
                       float epsilon) {
  if (sum.numel() == 0) return {zeros_like(sum), zeros_like(weight)};
  const double share = 1.0 / weight.numel();
  const Tensor factor = api::rsqrt(affine(row_sums(times(sum, sum)), share, epsilon));
  const Tensor normed = times(sum, factor), dy = wide(gradient), d = times(dy, wide(weight));
  return {times(minus(d, times(normed, affine(row_sums(times(d, normed)), share))), factor),
          as_type(api::sum(as_rows(times(dy, normed)), {0}), weight.dtype())};
}

Tensors rms_norm_backward(const Tensor& x, const Tensor& weight, const Tensor& gradient,
                          float epsilon) {
  const Tensors d = norm_gradients(wide(x), weight, gradient, epsilon);
  return {as_type(d[0], x.dtype()), d[1]};
}

Tensors add_rms_norm_backward(const Tensor& x, const Tensor& weight, const Tensor& residual,
                              const Tensor& gradient, const Tensor& sum_gradient, float epsilon,
                              float x_scale) {
  const Tensor sum = plus(affine(wide(x), x_scale), wide(residual));
  const Tensors d =
      norm_gradients(sum, weight, gradient.initialized() ? gradient : zeros_like(sum), epsilon);
  const Tensor total = sum_gradient.initialized() ? plus(d[0], wide(sum_gradient)) : d[0];
  return {as_type(affine(total, x_scale), x.dtype()), d[1], as_type(total, x.dtype())};
}

// It holds every score at once, as Paddle's unfused attention does.
Tensors attention_backward(const Tensor& q, const Tensor& k, const Tensor& v,
                           const OptionalTensor& lengths, const Tensor& gradient, bool causal,
                           Text padding_side, float scale) {
  if (q.numel() == 0 || k.numel() == 0) return {zeros_like(q), zeros_like(k), zeros_like(v)};
  const int64_t batch = q.shape()[0], queries = q.shape()[1], heads = q.shape()[2],
                keys = k.shape()[1], kv_heads = k.shape()[2];
  const auto indices = [&](int64_t count, const Shape& shape) {
    return api::reshape(api::cumsum(filled({count}, 1, q), 0, false, /*exclusive=*/true), shape);
  };
  const Tensor key = indices(keys, {1, 1, 1, keys}), query = indices(queries, {1, 1, queries, 1});
  const Tensor length =
      lengths ? api::reshape(wide(*lengths), {batch, 1, 1, 1}) : filled({1, 1, 1, 1}, keys, q);
  const bool left = padding_side == "left";
  const Tensor real_key =
      left ? api::greater_equal(key, affine(length, -1, keys)) : api::less_than(key, length);
  const Tensor position = left ? affine(query, 1, keys - queries)
                               : plus(query, api::clip(affine(length, 1, -queries), 0, keys));
  Tensor seen = real_key;
  if (causal) seen = api::logical_and(real_key, api::less_equal(key, position));
  if (causal && !left) seen = api::logical_and(seen, api::less_than(position, length));
  const Tensor real_query = api::any(seen, {3}, true),
               real_row = api::transpose(real_key, {0, 1, 3, 2});

  // [batch, heads, tokens, width] with the padding as zeros, and the heads of a KV head end to end.
  const auto by_head = [&](const Tensor& x, const Tensor& real) {
    const Tensor rows = where(real, dense(api::transpose(wide(x), {0, 2, 1, 3})), 0);
    return api::reshape(rows, {batch, kv_heads, -1, x.shape()[3]});
  };
  const auto by_token = [](const Tensor& rows, const Tensor& like) {
    const Shape s = like.shape();
    return as_type(
        dense(api::transpose(api::reshape(rows, {s[0], s[2], s[1], s[3]}), {0, 2, 1, 3})),
        like.dtype());
  };
  const double factor = scale == 0 ? 1 / std::sqrt(double(q.shape()[3])) : scale;
  const Tensor qs = affine(by_head(q, real_query), factor), dy = by_head(gradient, real_query);
  const Tensor ks = by_head(k, real_row), vs = by_head(v, real_row),
               scores = api::matmul(qs, ks, false, true);
  const Tensor masked = where(seen, api::reshape(scores, {batch, heads, queries, keys}), -1e30);
  const Tensor p = api::reshape(api::softmax(masked, -1), scores.shape());
  const Tensor weighted = times(p, api::matmul(dy, vs, false, true)),
               d = minus(weighted, times(p, row_sums(weighted)));
  return {by_token(affine(api::matmul(d, ks), factor), q), by_token(api::matmul(d, qs, true), k),
          by_token(api::matmul(p, dy, true), v)};
}

template <auto kFunction>
Gradient of(std::vector<std::string> inputs, size_t outputs = 1) {
  return {GraphKernel<kFunction>::kernel(), std::move(inputs), outputs};
}

}  // namespace

const Gradient* find_gradient(const std::string& name) {
  static const std::map<std::string, Gradient> gradients{
      {"linear", of<linear_backward>({"x", "weight"})},
      {"biased_linear", of<biased_linear_backward>({"x", "weight", "bias"})},
      {"grouped_matmul", of<grouped_matmul_backward>({"x", "weight"})},
      {"combine", of<combine_backward>({"rows", "weights"})},
      {"fused_moe", of<fused_moe_backward>({"x", "weights", "gate_up", "down"})},
      {"route", of<route_backward>({"logits"})},
      {"rms_norm", of<rms_norm_backward>({"x", "weight"})},
      {"add_rms_norm", of<add_rms_norm_backward>({"x", "weight", "residual"}, 2)},
      {"attention", of<attention_backward>({"q", "k", "v"})},
  };
  const auto found = gradients.find(name);
  return found == gradients.end() ? nullptr : &found->second;
}

}  // namespace pm::binding
