// The gradients of weights and of activations. The names avoid "_grad", because Paddle assumes that
// an op with it in its name is another op's backward op.
#include "ops/call.h"

namespace pm::binding {
namespace {

GatheredRows gathered_rows(Call& call, const char* name, const char* tokens_name) {
  const TensorView& rows = call.expect_shape(name, "[rows, width]", {kAnySize, kAnySize});
  require(rows.size(0) < INT32_MAX, name, " must have fewer than 2^31 rows");
  require(rows.size(1) > 0 && rows.size(1) <= kMaxDim, name, " must be 1 to ", kMaxDim, " wide");
  call.expect_shape(tokens_name, "[rows]", {kAnySize});
  return {call.activations(name), call.indices(tokens_name), rows.size(0), rows.size(1)};
}

OutputSpecs grouped_outer_outputs(const Arguments& in) {
  const int64_t groups = std::max(in["offsets"].size(0) - 1, kAnySize);
  return {{{groups, in["left"].size(1), in["right"].size(1)}, kFloat32}};
}

void grouped_outer(Call& call) {
  const GatheredRows left = gathered_rows(call, "left", "left_tokens"),
                     right = gathered_rows(call, "right", "right_tokens");
  const int64_t rows = gathered_count(call, "left", "left_tokens"),
                right_rows = gathered_count(call, "right", "right_tokens");
  require(rows == right_rows, "left gives ", rows, " rows and right gives ", right_rows);
  const int64_t groups = call.expect_shape("offsets", "[experts + 1]", {kAnySize}).size(0) - 1;
  require(groups >= 0 && groups <= kMaxExperts, "offsets must be for 0 to ", kMaxExperts,
          " experts");
  call.launch(&Backend::weight_gradient, {call.dtype(), left, right, call.indices("offsets"),
                                          groups, rows, call.output<float>()});
}

const Op grouped_outer_op("grouped_outer",
                          {"left", "right", "offsets", optional("left_tokens"),
                           optional("right_tokens")},
                          grouped_outer_outputs, grouped_outer);

OutputSpecs activation_backward_outputs(const Arguments& in) {
  const TensorView& sums = in["sums"];
  return {{sums.shape(), sums.dtype},
          {in["y_gradient"].shape(), sums.dtype},
          {{sums.size(0)}, kFloat32}};
}

void activation_backward(Call& call) {
  const TensorView& sums = call.expect_shape("sums", "[rows, outputs]", {kAnySize, kAnySize});
  const Activation activation = call.activation("sums", sums.size(1));
  const int64_t rows = sums.size(0), width = activated_size(call, sums.size(1));
  call.expect_shape("y_gradient", "[rows, width]", {rows, width});
  call.expect_shape("row_weights", "[rows]", {rows});
  call.launch(&Backend::activation_gradient,
              {call.dtype(), call.activations("sums"), call.activations("y_gradient"),
               call.floats("row_weights"), activation, rows, width, call.output(), call.output(),
               call.output<float>()});
}

const Op activation_backward_op("activation_backward",
                                {"sums", "y_gradient", optional("row_weights"),
                                 option("activation", "none"), option("gated", false)},
                                activation_backward_outputs, activation_backward);

}  // namespace
}  // namespace pm::binding
