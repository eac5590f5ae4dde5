// The ops of a recurrent layer.
#include "ops/recurrent_ops.h"

#include "common/support.h"

namespace pm::binding {

GatedNormArgs gated_norm_args(Call& call) {
  const auto& x = call.expect_shape("x", "[tokens, width]", {kAnySize, kAnySize});
  const int64_t width = x.size(1);
  require(width > 0, "x must have a last axis that is not empty");
  GatedNormArgs a{};
  a.dtype = call.dtype();
  a.tokens = x.size(0);
  a.groups = call.integer_in("groups", 1, width);
  require(width % a.groups == 0, "groups must divide x's ", width, " columns, got ", a.groups);
  a.group_dim = a.whole_dim = width / a.groups;
  a.gate_width = call.expect_shape("gate", "[tokens, columns]", {a.tokens, kAnySize}).size(1);
  require(a.gate_width >= width, "gate must have x's ", width, " columns or more");
  a.gate_start = call.integer_in("gate_start", 0, a.gate_width - width);
  a.weight_stride = call["weight"].size(0) == a.group_dim ? 0 : a.group_dim;
  if (a.weight_stride) call.expect_shape("weight", "[width / groups] or [width]", {width});
  call.expect_shape("weight", "[channels]", {kAnySize});
  a.x = call.activations("x");
  a.gate = call.activations("gate");
  a.weight = call.floats("weight");
  a.gate_first = call.flag("gate_first");
  a.epsilon = call.non_negative("epsilon");
  return a;
}

namespace {

void gated_norm(Call& call) {
  GatedNormArgs a = gated_norm_args(call);
  a.out = call.output();
  call.launch(&Backend::gated_norm, a);
}

const Op gated_norm_op("gated_norm",
                       {"x", "gate", "weight", option("epsilon", 1e-6f), option("groups", 1),
                        option("gate_first", false), option("gate_start", 0)},
                       like_first_input, gated_norm);

float* state_data(Call& call) {
  const TensorView& state = call["state"];
  require(state.dtype == kFloat32, "state must be float32, got ", state.dtype);
  require(state.numel() > 0, "state must not be empty");
  return static_cast<float*>(call.in_place("state"));
}

RecurrentBatch recurrent_batch(Call& call) {
  const int64_t tokens = call["x"].size(0);
  const int64_t sequences = call.expect_shape("read_slots", "[sequences]", {kAnySize}).size(0);
  call.expect_shape("query_starts", "[sequences + 1]", {sequences + 1});
  call.expect_shape("write_slots", "[tokens]", {tokens});
  require(sequences > 0 || tokens == 0, "read_slots must have a sequence for x's rows");
  return {tokens,
          sequences,
          call["state"].size(0),
          call.indices("query_starts"),
          call.indices("read_slots"),
          call.indices("write_slots")};
}

OutputSpecs causal_conv_outputs(const Arguments& in) {
  return {{{in["x"].size(0), in["weight"].size(1)}, in["x"].dtype}};
}

void causal_conv(Call& call) {
  CausalConvArgs a{};
  a.dtype = call.dtype();
  a.x_width = call.expect_shape("x", "[tokens, width]", {kAnySize, kAnySize}).size(1);
  const auto& weight = call.expect_shape("weight", "[taps, channels]", {kAnySize, kAnySize});
  a.taps = weight.size(0);
  a.channels = weight.size(1);
  require(a.taps >= 2 && a.taps <= kMaxTaps, "weight must have 2 to ", kMaxTaps, " taps, got ",
          a.taps);
  require(a.x_width >= a.channels, "x must have weight's ", a.channels, " channels or more");
  call.expect_shape("bias", "[channels]", {a.channels});
  call.expect_shape("state", "[slots, taps - 1, channels]", {kAnySize, a.taps - 1, a.channels});
  a.state = state_data(call);
  a.batch = recurrent_batch(call);
  a.x = call.activations("x");
  a.weight = call.floats("weight");
  a.bias = call.floats("bias");
  a.out = call.output();
  call.launch(&Backend::causal_conv, a);
}

const Op causal_conv_op("causal_conv",
                        {"x", "weight", optional("bias"), in_place("state"), "query_starts",
                         "read_slots", "write_slots"},
                        causal_conv_outputs, causal_conv);

OutputSpecs recurrence_outputs(const Arguments& in) {
  const TensorView& state = in["state"];
  return {{{in["x"].size(0), size_product(state.size(1), state.size(3))}, in["x"].dtype}};
}

void recurrence(Call& call) {
  RecurrenceArgs a{};
  a.dtype = call.dtype();
  a.rule = choose<RecurrenceRule>(
      "rule", call.text("rule"),
      {{"delta", RecurrenceRule::kDelta}, {"mamba2", RecurrenceRule::kMamba2}});
  const auto& state = call.expect_shape("state", "[slots, heads, key_dim, value_dim]",
                                        {kAnySize, kAnySize, kAnySize, kAnySize});
  a.state = state_data(call);
  a.heads = state.size(1);
  a.key_dim = state.size(2);
  a.value_dim = state.size(3);
  require(a.key_dim <= kMaxRecurrentKeyDim, "state's key_dim must be at most ", kMaxRecurrentKeyDim,
          ", got ", a.key_dim);
  const auto& x = call.expect_shape("x", "[tokens, channels]", {kAnySize, kAnySize});
  const int64_t qk_channels = x.size(1) - a.heads * a.value_dim;
  a.key_heads = qk_channels / (2 * a.key_dim);
  require(a.key_heads > 0 && qk_channels % (2 * a.key_dim) == 0 && a.heads % a.key_heads == 0,
          "x's ", x.size(1), " channels are not a value of ", a.value_dim, " for each of state's ",
          a.heads, " heads, and a query and a key of ", a.key_dim, " for each group of them");
  a.gates_width = call.expect_shape("gates", "[tokens, width]", {x.size(0), kAnySize}).size(1);
  const int64_t gates = a.rule == RecurrenceRule::kDelta ? 2 * a.heads : a.heads;
  require(a.gates_width >= gates, "gates must have ", gates, " columns or more");
  for (const char* name : {"a_log", "dt_bias", "skip"})
    call.expect_shape(name, "[heads]", {a.heads});
  a.dt_min = call.non_negative("dt_min");
  a.dt_max = call.number("dt_max");
  require(a.dt_max >= a.dt_min, "dt_max must be at least dt_min, got ", a.dt_max);
  a.batch = recurrent_batch(call);
  a.x = call.activations("x");
  a.gates = call.activations("gates");
  a.a_log = call.floats("a_log");
  a.dt_bias = call.floats("dt_bias");
  a.skip = call.floats("skip");
  a.out = call.output();
  call.launch(&Backend::recurrence, a);
}

const Op recurrence_op("recurrence",
                       {"x", "gates", "a_log", "dt_bias", optional("skip"), in_place("state"),
                        "query_starts", "read_slots", "write_slots", option("rule", ""),
                        option("dt_min", 0.f), option("dt_max", kInfinity)},
                       recurrence_outputs, recurrence);

}  // namespace
}  // namespace pm::binding
