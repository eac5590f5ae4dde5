// The ops of a mixture-of-experts layer.
#include "ops/call.h"

namespace pm::binding {
namespace {

OutputSpecs route_outputs(const Arguments& in) {
  const Shape shape{in["logits"].size(0), in.integer("top_k")};
  return {{shape, kFloat32}, {shape, kInt32}};
}

void route(Call& call) {
  const auto& logits = call.expect_shape("logits", "[tokens, experts]", {kAnySize, kAnySize});
  const int64_t experts = logits.size(1), groups = call.integer("groups");
  require(experts >= 1 && experts <= kMaxExperts, "logits must have 1 to ", kMaxExperts,
          " experts, got ", experts);
  require(groups >= 1 && experts % groups == 0, "groups must divide the ", experts,
          " experts, got ", groups);
  require(groups <= kMaxExpertGroups, "groups must be at most ", kMaxExpertGroups);
  const int64_t top_groups = call.integer_in("top_groups", 1, groups),
                group_size = experts / groups;
  call.expect_shape("bias", "[experts]", {experts});
  call.expect_shape("expert_scales", "[experts]", {experts});
  call.launch(
      &Backend::route,
      {call.floats("logits"), call.floats("bias"), call.floats("expert_scales"), logits.size(0),
       experts, call.integer_in("top_k", 1, top_groups * group_size),
       choose<Scoring>("scoring", call.text("scoring"),
                       {{"softmax", Scoring::kSoftmax}, {"sigmoid", Scoring::kSigmoid}}),
       call.flag("renormalize"), call.number("scale"), groups, top_groups,
       call.integer_in("group_top", 1, group_size), call.output<float>(), call.output<int32_t>()});
}

const Op route_op("route",
                  {"logits", optional("bias"), optional("expert_scales"), option("top_k", 0),
                   option("scoring", "softmax"), option("renormalize", true), option("scale", 1.f),
                   option("groups", 1), option("top_groups", 1), option("group_top", 1)},
                  route_outputs, route);

// Reads `expert_ids` alone. mapped_experts also reads `expert_map`.
SelectedExperts unmapped_experts(Call& call, int64_t tokens) {
  const auto& ids = call.expect_shape("expert_ids", "[tokens, top_k]", {tokens, kAnySize});
  require(ids.size(1) > 0, "expert_ids must name at least one expert for each token");
  return {call.indices("expert_ids"), ids.size(0), ids.size(1), nullptr, 0};
}

SelectedExperts mapped_experts(Call& call, int64_t tokens) {
  SelectedExperts selected = unmapped_experts(call, tokens);
  if (const auto& map = call.expect_shape("expert_map", "[all experts]", {kAnySize})) {
    require(map.numel() > 0, "expert_map must not be empty");
    selected.expert_map = call.indices("expert_map");
    selected.mapped_experts = map.numel();
  }
  return selected;
}

OutputSpecs dispatch_outputs(const Arguments& in) {
  const TensorView& ids = in["expert_ids"];
  return {{{in.integer("num_experts") + 1}, kInt32},
          {{size_product(ids.size(0), ids.size(1))}, kInt32},
          {ids.shape(), kInt32}};
}

void dispatch(Call& call) {
  const int64_t experts = call.integer_in("num_experts", 0, kMaxExperts);
  call.launch(&Backend::dispatch, {mapped_experts(call, kAnySize), experts, call.output<int32_t>(),
                                   call.output<int32_t>(), call.output<int32_t>()});
}

const Op dispatch_op("dispatch", {"expert_ids", optional("expert_map"), option("num_experts", 0)},
                     dispatch_outputs, dispatch);

OutputSpecs token_ranks_outputs(const Arguments& in) {
  return {{{in["expert_ids"].size(0), in["expert_ranges"].size(0)}, kInt32}};
}

void token_ranks(Call& call) {
  const SelectedExperts selected = unmapped_experts(call, kAnySize);
  const int64_t ranks = call.expect_shape("expert_ranges", "[ranks, 2]", {kAnySize, 2}).size(0);
  require(ranks >= 1 && ranks <= kMaxExperts, "expert_ranges must have 1 to ", kMaxExperts,
          " ranks, got ", ranks);
  call.launch(&Backend::token_ranks,
              {selected.expert_ids, call.indices("expert_ranges"), selected.tokens, selected.top_k,
               ranks, call.output<int32_t>()});
}

const Op token_ranks_op("token_ranks", {"expert_ids", "expert_ranges"}, token_ranks_outputs,
                        token_ranks);

void tally(Call& call) {
  const TensorView& counts = call.expect_shape("counts", "[experts]", {kAnySize});
  require(counts.dtype == kInt64, "counts must be int64");
  call.launch(&Backend::tally, {call.indices("expert_ids"), call["expert_ids"].numel(),
                                counts.numel(), static_cast<int64_t*>(call.in_place("counts"))});
}

const Op tally_op("tally", {"expert_ids", in_place("counts")}, no_outputs, tally);

const float* expert_bias(Call& call, const char* name, const Weight& weight) {
  call.expect_shape(name, "[experts, outputs]", {weight.groups, weight.outputs});
  return call.floats(name);
}

void launch_grouped_gemm(Call& call, const Weight& weight, const float* bias,
                         Activation activation) {
  MatmulArgs a{};
  a.dtype = a.out_dtype = call.dtype();
  a.weight = weight;
  a.bias = bias;
  a.x_rows = call.expect_shape("x", "[rows, the GEMM's inputs]", {kAnySize, weight.inputs}).size(0);
  require(a.x_rows < INT32_MAX, "x must have fewer than 2^31 rows");
  call.expect_shape("offsets", "[experts + 1]", {weight.groups + 1});
  call.expect_shape("row_tokens", "[rows]", {kAnySize});
  a.rows = gathered_count(call, "x", "row_tokens");
  a.x = call.activations("x");
  a.offsets = call.indices("offsets");
  a.gather = call.indices("row_tokens");
  a.activation = activation;
  a.out = call.output();
  call.launch(&Backend::matmul, a);
}

OutputSpecs grouped_matmul_outputs(const Arguments& in) {
  const int64_t width = activated_size(in, in.weight_layout("weight").outputs);
  return {{{gathered_count(in, "x", "row_tokens"), width}, in["x"].dtype}};
}

void grouped_matmul(Call& call) {
  const Weight weight = call.weight("weight", 3);
  launch_grouped_gemm(call, weight, expert_bias(call, "bias", weight),
                      call.activation("weight", weight.outputs, /*allows_clamped=*/true));
}

const Op grouped_matmul_op("grouped_matmul",
                           {"x", weight("weight"), "offsets", optional("row_tokens"),
                            optional("bias"), option("activation", "none"), option("gated", false),
                            option("swiglu_alpha", 1.702f), option("swiglu_limit", 7.f)},
                           grouped_matmul_outputs, grouped_matmul);

OutputSpecs transposed_matmul_outputs(const Arguments& in) {
  return {{{gathered_count(in, "x", "row_tokens"), in["weight"].size(2)}, in["x"].dtype}};
}

void transposed_matmul(Call& call) {
  Weight weight = call.weight("weight", 3);
  std::swap(weight.outputs, weight.inputs);
  weight.transposed = true;
  launch_grouped_gemm(call, weight, nullptr, {});
}

const Op transposed_matmul_op("transposed_matmul",
                              {"x", "weight", "offsets", optional("row_tokens")},
                              transposed_matmul_outputs, transposed_matmul);

OutputSpecs combine_outputs(const Arguments& in) {
  return {{{in["weights"].size(0), in["rows"].size(1)}, in["rows"].dtype}};
}

void combine(Call& call) {
  const auto& rows = call.expect_shape("rows", "[rows, hidden_size]", {kAnySize, kAnySize});
  const auto& map = call.expect_shape("token_rows", "[tokens, top_k]", {kAnySize, kAnySize});
  call.expect_shape("weights", "[tokens, top_k]", {map.size(0), map.size(1)});
  call.launch(&Backend::combine, {call.dtype(), call.activations("rows"), call.floats("weights"),
                                  call.indices("token_rows"), rows.size(0), map.size(0),
                                  map.size(1), rows.size(1), call.output()});
}

const Op combine_op("combine", {"rows", "weights", "token_rows"}, combine_outputs, combine);

OutputSpecs fused_moe_outputs(const Arguments& in) {
  return {{{in["x"].size(0), in.weight_layout("down").outputs}, in["x"].dtype}};
}

void fused_moe(Call& call) {
  FusedMoeArgs a{};
  a.dtype = call.dtype();
  a.gate_up = call.weight("gate_up", 3);
  a.down = call.weight("down", 3);
  a.activation = call.activation("gate_up", a.gate_up.outputs, /*allows_clamped=*/true);
  const int64_t intermediate_size = activated_size(call, a.gate_up.outputs);
  require(a.down.groups == a.gate_up.groups && a.down.inputs == intermediate_size,
          "down must have shape [", a.gate_up.groups, ", outputs, ", intermediate_size,
          "] to follow gate_up, got [", a.down.groups, ", ", a.down.outputs, ", ", a.down.inputs,
          "]");
  const auto& x =
      call.expect_shape("x", "[tokens, gate_up's inputs]", {kAnySize, a.gate_up.inputs});
  a.selected = mapped_experts(call, x.size(0));
  call.expect_shape("weights", "[tokens, top_k]", {a.selected.tokens, a.selected.top_k});
  a.x = call.activations("x");
  a.weights = call.floats("weights");
  a.gate_up_bias = expert_bias(call, "gate_up_bias", a.gate_up);
  a.down_bias = expert_bias(call, "down_bias", a.down);
  a.out = call.output();
  call.launch(&Backend::fused_moe, a);
}

const Op fused_moe_op("fused_moe",
                      {"x", "weights", "expert_ids", weight("gate_up"), weight("down"),
                       optional("expert_map"), optional("gate_up_bias"), optional("down_bias"),
                       option("activation", "none"), option("gated", true),
                       option("swiglu_alpha", 1.702f), option("swiglu_limit", 7.f)},
                      fused_moe_outputs, fused_moe);

void add_shared(Call& call) {
  const auto& routed = call.expect_shape("routed", "[tokens, hidden_size]", {kAnySize, kAnySize});
  const int64_t tokens = routed.size(0), hidden_size = routed.size(1);
  call.expect_shape("shared", "[tokens, hidden_size]", {tokens, hidden_size});
  call.expect_shape("gate", "[tokens, 1]", {tokens, 1});
  call.launch(&Backend::add_shared,
              {call.dtype(), call.activations("routed"), call.activations("shared"),
               call.floats("gate"), tokens, hidden_size, call.output()});
}

const Op add_shared_op("add_shared", {"routed", "shared", optional("gate")}, like_first_input,
                       add_shared);

}  // namespace
}  // namespace pm::binding
