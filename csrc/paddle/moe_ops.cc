// route, dispatch, token_ranks, tally, grouped_matmul, combine, fused_moe and add_shared.
#include "call.h"
#include "registry.h"

namespace pm::binding {
namespace {

Tensors route(const Tensor& logits, const OptionalTensor& bias, int64_t top_k,
              const std::string& scoring, bool renormalize, float scale, int64_t groups,
              int64_t top_groups, int64_t group_top) {
  Call call("route", "logits", logits);
  call.expect_shape("logits", logits, "[tokens, experts]", {kAnySize, kAnySize});
  const int64_t tokens = logits.dims()[0], experts = logits.dims()[1];
  call.require(experts >= 1 && experts <= kMaxExperts, "logits must have 1 to ", kMaxExperts,
               " experts, got ", experts);
  call.require(groups >= 1 && experts % groups == 0, "groups must divide the ", experts,
               " experts, got ", groups);
  call.require(groups <= kMaxExpertGroups, "groups must be at most ", kMaxExpertGroups);
  const int64_t size = experts / groups;
  call.require(top_groups >= 1 && top_groups <= groups, "top_groups must be 1 to ", groups,
               ", got ", top_groups);
  call.require(group_top >= 1 && group_top <= size, "group_top must be 1 to ", size, ", got ",
               group_top);
  call.require(top_k >= 1 && top_k <= top_groups * size, "top_k must be 1 to ", top_groups * size,
               ", got ", top_k);
  if (bias) call.expect_shape("bias", *bias, "[experts]", {experts});
  return call.launch(
      &Backend::route,
      {call.floats("logits", logits), bias ? call.floats("bias", *bias) : nullptr, tokens, experts,
       top_k,
       call.choose<Scoring>("scoring", scoring,
                            {{"softmax", Scoring::kSoftmax}, {"sigmoid", Scoring::kSigmoid}}),
       renormalize, scale, groups, top_groups, group_top,
       call.output<float>({tokens, top_k}, DataType::FLOAT32),
       call.output<int32_t>({tokens, top_k}, DataType::INT32)});
}

Shapes route_shapes(const Shapes& inputs, const Attributes& attributes) {
  return Shapes(2, {size_of(inputs[0], 0), paddle::any_cast<int64_t>(attributes[0])});
}

DataTypes route_types(const DataTypes&, const Attributes&) {
  return {DataType::FLOAT32, DataType::INT32};
}

const Registration<route, route_shapes, route_types> route_op(
    {"route",
     {"logits", "bias", "top_k", "scoring", "renormalize", "scale", "groups", "top_groups",
      "group_top"},
     {"weights", "expert_ids"}});

SelectedExperts selected_experts(Call& call, const Tensor& expert_ids,
                                 const OptionalTensor& expert_map, int64_t tokens) {
  call.expect_shape("expert_ids", expert_ids, "[tokens, top_k]", {tokens, kAnySize});
  SelectedExperts choice{call.indices("expert_ids", expert_ids), expert_ids.dims()[0],
                         expert_ids.dims()[1], nullptr, 0};
  call.require(choice.top_k > 0, "expert_ids must name at least one expert for each token");
  if (expert_map) {
    call.expect_shape("expert_map", *expert_map, "[all experts]", {kAnySize});
    call.require(expert_map->numel() > 0, "expert_map must not be empty");
    choice.expert_map = call.indices("expert_map", *expert_map);
    choice.mapped_experts = expert_map->numel();
  }
  return choice;
}

Tensors dispatch(const Tensor& expert_ids, const OptionalTensor& expert_map, int64_t num_experts) {
  Call call("dispatch", "expert_ids", expert_ids);
  call.require(num_experts >= 0 && num_experts <= kMaxExperts, "num_experts must be 0 to ",
               kMaxExperts, ", got ", num_experts);
  const SelectedExperts choice = selected_experts(call, expert_ids, expert_map, kAnySize);
  return call.launch(&Backend::dispatch,
                     {choice, num_experts, call.output<int32_t>({num_experts + 1}, DataType::INT32),
                      call.output<int32_t>({expert_ids.numel()}, DataType::INT32),
                      call.output<int32_t>(expert_ids.shape(), DataType::INT32)});
}

Shapes dispatch_shapes(const Shapes& inputs, const Attributes& attributes) {
  const int64_t tokens = size_of(inputs[0], 0), top_k = size_of(inputs[0], 1);
  return {{paddle::any_cast<int64_t>(attributes[0]) + 1},
          {tokens < 0 || top_k < 0 ? -1 : tokens * top_k},
          inputs[0]};
}

DataTypes dispatch_types(const DataTypes&, const Attributes&) {
  return DataTypes(3, DataType::INT32);
}

const Registration<dispatch, dispatch_shapes, dispatch_types> dispatch_op(
    {"dispatch",
     {"expert_ids", "expert_map", "num_experts"},
     {"offsets", "row_tokens", "token_rows"},
     {},
     /*has_float_result=*/false});

Tensors token_ranks(const Tensor& expert_ids, const Tensor& expert_ranges) {
  Call call("token_ranks", "expert_ids", expert_ids);
  const SelectedExperts choice = selected_experts(call, expert_ids, {}, kAnySize);
  call.expect_shape("expert_ranges", expert_ranges, "[ranks, 2]", {kAnySize, 2});
  const int64_t ranks = expert_ranges.dims()[0];
  call.require(ranks >= 1 && ranks <= kMaxExperts, "expert_ranges must have 1 to ", kMaxExperts,
               " ranks, got ", ranks);
  return call.launch(
      &Backend::token_ranks,
      {choice.expert_ids, call.indices("expert_ranges", expert_ranges), choice.tokens, choice.top_k,
       ranks, call.output<int32_t>({choice.tokens, ranks}, DataType::INT32)});
}

Shapes token_ranks_shapes(const Shapes& inputs, const Attributes&) {
  return {{size_of(inputs[0], 0), size_of(inputs[1], 0)}};
}

DataTypes token_ranks_types(const DataTypes&, const Attributes&) { return {DataType::INT32}; }

const Registration<token_ranks, token_ranks_shapes, token_ranks_types> token_ranks_op(
    {"token_ranks", {"expert_ids", "expert_ranges"}, {"out"}, {}, /*has_float_result=*/false});

Tensors tally(const Tensor& expert_ids, const Tensor& counts) {
  Call call("tally", "expert_ids", expert_ids);
  call.expect_shape("counts", counts, "[experts]", {kAnySize});
  call.require(counts.dtype() == DataType::INT64, "counts must be int64");
  return call.launch(&Backend::tally,
                     {call.indices("expert_ids", expert_ids), expert_ids.numel(), counts.numel(),
                      static_cast<int64_t*>(call.in_place("counts", counts))});
}

const Registration<tally, no_shapes, no_types> tally_op(
    {"tally", {"expert_ids", "counts"}, {}, {"counts"}, /*has_float_result=*/false});

Tensors grouped_matmul(const Tensor& x, const Tensor& weight, const Tensor& offsets,
                       const OptionalTensor& row_tokens, const std::string& format, int64_t outputs,
                       int64_t inputs, const std::string& activation, bool gated) {
  Call call("grouped_matmul", "x", x);
  MatmulArgs a{};
  a.dtype = a.out_dtype = call.dtype();
  a.weight = call.weight({"weight", weight, format, outputs, inputs}, 3);
  call.expect_shape("x", x, "[rows, the weight's inputs]", {kAnySize, a.weight.inputs});
  call.expect_shape("offsets", offsets, "[experts + 1]", {a.weight.groups + 1});
  a.x = call.activations("x", x);
  a.rows = a.x_rows = x.dims()[0];
  a.offsets = call.indices("offsets", offsets);
  if (row_tokens) {
    call.expect_shape("row_tokens", *row_tokens, "[rows]", {kAnySize});
    a.gather = call.indices("row_tokens", *row_tokens);
    a.rows = row_tokens->numel();
  }
  a.activation = call.activation(activation, gated, "weight", a.weight);
  a.out = call.activation_output({a.rows, a.weight.outputs / (gated ? 2 : 1)}, x.dtype());
  return call.launch(&Backend::matmul, a);
}

Shapes grouped_matmul_shapes(const Shapes& inputs, const Attributes& attributes) {
  const int64_t outputs = weight_outputs(inputs[1], attributes, 0);
  return {{size_of(inputs[inputs[3].empty() ? 0 : 3], 0),
           outputs > 0 && paddle::any_cast<bool>(attributes[4]) ? outputs / 2 : outputs}};
}

const Registration<grouped_matmul, grouped_matmul_shapes> grouped_matmul_op(
    {"grouped_matmul",
     {"x", "weight", "offsets", "row_tokens", "format", "outputs", "inputs", "activation", "gated"},
     {"out"}});

Tensors combine(const Tensor& rows, const Tensor& weights, const Tensor& token_rows) {
  Call call("combine", "rows", rows);
  call.expect_shape("rows", rows, "[rows, width]", {kAnySize, kAnySize});
  call.expect_shape("token_rows", token_rows, "[tokens, top_k]", {kAnySize, kAnySize});
  const int64_t tokens = token_rows.dims()[0], top_k = token_rows.dims()[1], width = rows.dims()[1];
  call.expect_shape("weights", weights, "[tokens, top_k]", {tokens, top_k});
  return call.launch(&Backend::combine,
                     {call.dtype(), call.activations("rows", rows), call.floats("weights", weights),
                      call.indices("token_rows", token_rows), rows.dims()[0], tokens, top_k, width,
                      call.activation_output({tokens, width}, rows.dtype())});
}

Shapes combine_shapes(const Shapes& inputs, const Attributes&) {
  return {{size_of(inputs[1], 0), size_of(inputs[0], 1)}};
}

const Registration<combine, combine_shapes> combine_op({"combine",
                                                        {"rows", "weights", "token_rows"},
                                                        {"out"}});

Tensors fused_moe(const Tensor& x, const Tensor& weights, const Tensor& expert_ids,
                  const Tensor& gate_up, const Tensor& down, const OptionalTensor& expert_map,
                  const std::string& gate_up_format, int64_t gate_up_outputs,
                  int64_t gate_up_inputs, const std::string& down_format, int64_t down_outputs,
                  int64_t down_inputs, const std::string& activation, bool gated) {
  Call call("fused_moe", "x", x);
  FusedMoeArgs a{};
  a.dtype = call.dtype();
  a.gate_up = call.weight({"gate_up", gate_up, gate_up_format, gate_up_outputs, gate_up_inputs}, 3);
  a.down = call.weight({"down", down, down_format, down_outputs, down_inputs}, 3);
  a.activation = call.activation(activation, gated, "gate_up", a.gate_up);
  const int64_t hidden = a.gate_up.outputs / (gated ? 2 : 1);
  call.require(a.down.groups == a.gate_up.groups && a.down.inputs == hidden,
               "down must have shape [", a.gate_up.groups, ", outputs, ", hidden,
               "] to follow gate_up, got [", a.down.groups, ", ", a.down.outputs, ", ",
               a.down.inputs, "]");
  call.expect_shape("x", x, "[tokens, gate_up's inputs]", {kAnySize, a.gate_up.inputs});
  a.selected = selected_experts(call, expert_ids, expert_map, x.dims()[0]);
  call.expect_shape("weights", weights, "[tokens, top_k]", {a.selected.tokens, a.selected.top_k});
  a.x = call.activations("x", x);
  a.weights = call.floats("weights", weights);
  a.out = call.activation_output({a.selected.tokens, a.down.outputs}, x.dtype());
  return call.launch(&Backend::fused_moe, a);
}

Shapes fused_moe_shapes(const Shapes& inputs, const Attributes& attributes) {
  return {{size_of(inputs[0], 0), weight_outputs(inputs[4], attributes, 3)}};
}

const Registration<fused_moe, fused_moe_shapes> fused_moe_op(
    {"fused_moe",
     {"x", "weights", "expert_ids", "gate_up", "down", "expert_map", "gate_up_format",
      "gate_up_outputs", "gate_up_inputs", "down_format", "down_outputs", "down_inputs",
      "activation", "gated"},
     {"out"}});

Tensors add_shared(const Tensor& routed, const Tensor& shared, const OptionalTensor& gate) {
  Call call("add_shared", "routed", routed);
  call.expect_shape("routed", routed, "[tokens, width]", {kAnySize, kAnySize});
  const int64_t tokens = routed.dims()[0], width = routed.dims()[1];
  call.expect_shape("shared", shared, "[tokens, width]", {tokens, width});
  if (gate) call.expect_shape("gate", *gate, "[tokens, 1]", {tokens, 1});
  return call.launch(
      &Backend::add_shared,
      {call.dtype(), call.activations("routed", routed), call.activations("shared", shared),
       gate ? call.floats("gate", *gate) : nullptr, tokens, width,
       call.activation_output(routed.shape(), routed.dtype())});
}

const Registration<add_shared, shape_of_first_input> add_shared_op({"add_shared",
                                                                    {"routed", "shared", "gate"},
                                                                    {"out"}});

}  // namespace
}  // namespace pm::binding
