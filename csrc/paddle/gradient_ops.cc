// The ops that backward passes are made of. Paddle takes any op with "_grad" in its name for the
// backward op of another, so none is named so.
#include "call.h"
#include "registry.h"

namespace pm::binding {
namespace {

// `count` gets the rows that the product sees.
GatheredRows gathered_rows(Call& call, const char* name, const Tensor& rows,
                           const char* tokens_name, const OptionalTensor& tokens, int64_t* count) {
  call.expect_shape(name, rows, "[rows, width]", {kAnySize, kAnySize});
  call.require(rows.dims()[0] < INT32_MAX, name, " must have fewer than 2^31 rows");
  call.require(rows.dims()[1] > 0 && rows.dims()[1] <= kMaxDim, name, " must be 1 to ", kMaxDim,
               " wide");
  if (tokens) call.expect_shape(tokens_name, *tokens, "[rows]", {kAnySize});
  *count = tokens ? tokens->numel() : rows.dims()[0];
  return {call.activations(name, rows), tokens ? call.indices(tokens_name, *tokens) : nullptr,
          rows.dims()[0], rows.dims()[1]};
}

Tensors transposed_matmul(const Tensor& x, const Tensor& weight, const Tensor& offsets,
                          const OptionalTensor& row_tokens) {
  Call call("transposed_matmul", "x", x);
  MatmulArgs a{};
  a.dtype = a.out_dtype = call.dtype();
  a.weight = call.weight({"weight", weight, "plain", 0, 0}, 3);
  std::swap(a.weight.outputs, a.weight.inputs);
  a.weight.transposed = true;
  const GatheredRows rows = gathered_rows(call, "x", x, "row_tokens", row_tokens, &a.rows);
  call.expect_shape("x", x, "[rows, the weight's outputs]", {kAnySize, a.weight.inputs});
  call.expect_shape("offsets", offsets, "[experts + 1]", {a.weight.groups + 1});
  a.x = rows.data;
  a.x_rows = rows.count;
  a.gather = rows.gather;
  a.offsets = call.indices("offsets", offsets);
  a.out = call.activation_output({a.rows, a.weight.outputs}, x.dtype());
  return call.launch(&Backend::matmul, a);
}

Shapes transposed_matmul_shapes(const Shapes& inputs, const Attributes&) {
  return {{size_of(inputs[inputs[3].empty() ? 0 : 3], 0), size_of(inputs[1], 2)}};
}

const Registration<transposed_matmul, transposed_matmul_shapes> transposed_matmul_op(
    {"transposed_matmul", {"x", "weight", "offsets", "row_tokens"}, {"out"}});

Tensors weight_gradient(const Tensor& left, const Tensor& right, const Tensor& offsets,
                        const OptionalTensor& left_tokens, const OptionalTensor& right_tokens) {
  Call call("grouped_outer", "left", left);
  WeightGradientArgs a{};
  int64_t right_rows;
  a.dtype = call.dtype();
  a.left = gathered_rows(call, "left", left, "left_tokens", left_tokens, &a.rows);
  a.right = gathered_rows(call, "right", right, "right_tokens", right_tokens, &right_rows);
  call.require(a.rows == right_rows, "left gives ", a.rows, " rows and right gives ", right_rows);
  call.expect_shape("offsets", offsets, "[experts + 1]", {kAnySize});
  a.groups = offsets.numel() - 1;
  call.require(a.groups >= 0 && a.groups <= kMaxExperts, "offsets must be for 0 to ", kMaxExperts,
               " experts");
  a.offsets = call.indices("offsets", offsets);
  a.out = call.output<float>({a.groups, a.left.width, a.right.width}, DataType::FLOAT32);
  return call.launch(&Backend::weight_gradient, a);
}

Shapes weight_gradient_shapes(const Shapes& inputs, const Attributes&) {
  return {{std::max<int64_t>(size_of(inputs[2], 0) - 1, -1), size_of(inputs[0], 1),
           size_of(inputs[1], 1)}};
}

DataTypes weight_gradient_types(const DataTypes&, const Attributes&) { return {DataType::FLOAT32}; }

const Registration<weight_gradient, weight_gradient_shapes, weight_gradient_types>
    weight_gradient_op({"grouped_outer",
                        {"left", "right", "offsets", "left_tokens", "right_tokens"},
                        {"out"}});

Tensors activation_gradient(const Tensor& sums, const Tensor& y_gradient,
                            const OptionalTensor& row_weights, const std::string& activation,
                            bool gated) {
  Call call("activation_backward", "sums", sums);
  call.expect_shape("sums", sums, "[rows, outputs]", {kAnySize, kAnySize});
  Weight product{};
  product.outputs = sums.dims()[1];
  const Activation kind = call.activation(activation, gated, "sums", product);
  const int64_t rows = sums.dims()[0], width = product.outputs / (gated ? 2 : 1);
  call.expect_shape("y_gradient", y_gradient, "[rows, width]", {rows, width});
  if (row_weights) call.expect_shape("row_weights", *row_weights, "[rows]", {rows});
  return call.launch(
      &Backend::activation_gradient,
      {call.dtype(), call.activations("sums", sums), call.activations("y_gradient", y_gradient),
       row_weights ? call.floats("row_weights", *row_weights) : nullptr, kind, rows, width,
       call.activation_output(sums.shape(), sums.dtype()),
       call.activation_output({rows, width}, sums.dtype()),
       call.output<float>({rows}, DataType::FLOAT32)});
}

Shapes activation_gradient_shapes(const Shapes& inputs, const Attributes&) {
  return {inputs[0], inputs[1], {size_of(inputs[0], 0)}};
}
DataTypes activation_gradient_types(const DataTypes& inputs, const Attributes&) {
  return {inputs[0], inputs[0], DataType::FLOAT32};
}

const Registration<activation_gradient, activation_gradient_shapes, activation_gradient_types>
    activation_gradient_op({"activation_backward",
                            {"sums", "y_gradient", "row_weights", "activation", "gated"},
                            {"sums_gradient", "y", "weights_gradient"}});

}  // namespace
}  // namespace pm::binding
