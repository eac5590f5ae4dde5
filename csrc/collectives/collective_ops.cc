// The ops among ranks, which paddle_moe.parallel calls. All but all_to_all can be recorded.
#include <numeric>

#include "collectives/registry.h"
#include "common/support.h"
#include "ops/recurrent_ops.h"

namespace pm::binding {
namespace {

constexpr bool kEagerOnly = true;

Parameter communicator_option() { return option("communicator", -1); }

int64_t ranks_of(const Arguments& in) { return communicator_size(in.integer("communicator")); }

CollectiveArgs collective(const Call& call, Collective kind) {
  CollectiveArgs a{};
  a.communicator = find_communicator(call.integer("communicator"), call.backend().runtime);
  a.kind = kind;
  return a;
}

int64_t element_size(const Call& call, const char* name) {
  constexpr int64_t kBytes[] = {4, 2, 2, 8, 1, 1, 4, 8};
  require(call[name].dtype != kOther, name, " must hold floats or integers");
  return kBytes[call[name].dtype];
}

const void* bytes_of_input(Call& call, const char* name) {
  return call.exact(name, call[name].dtype);
}

void launch_sum(Call& call, Collective kind, DType dtype, const void* in, void* out,
                int64_t elements) {
  CollectiveArgs a = collective(call, kind);
  a.dtype = dtype;
  a.transfers[a.count++] = {in, out, elements * element_bytes(dtype), 0};
  if (elements > 0) call.launch(a);
}

void all_reduce(Call& call) {
  const void* x = call.activations("x");
  launch_sum(call, Collective::kAllReduce, call.dtype(), x, call.output(), call["x"].numel());
}

const Op all_reduce_op("all_reduce", {"x", communicator_option()}, like_first_input, all_reduce,
                       kEagerOnly);

OutputSpecs reduce_scatter_outputs(const Arguments& in) {
  return {{{in["x"].size(0) / ranks_of(in), in["x"].size(1)}, in["x"].dtype}};
}

void reduce_scatter(Call& call) {
  const auto& x = call.expect_shape("x", "[rows, width]", {kAnySize, kAnySize});
  const int64_t ranks = ranks_of(call);
  require(x.size(0) % ranks == 0, "x must have as many rows for each of the ", ranks, " ranks");
  const void* data = call.activations("x");
  launch_sum(call, Collective::kReduceScatter, call.dtype(), data, call.output(),
             x.numel() / ranks);
}

const Op reduce_scatter_op("reduce_scatter", {"x", communicator_option()}, reduce_scatter_outputs,
                           reduce_scatter, kEagerOnly);

constexpr const char* kGathered[kMaxTransfers] = {"first", "second", "third"};

OutputSpecs all_gather_outputs(const Arguments& in) {
  OutputSpecs outputs;
  for (const char* name : kGathered) {
    if (!in[name]) continue;
    outputs.push_back({in[name].shape(), in[name].dtype});
    require(in[name].rank > 0, name, " must have an axis to gather along");
    outputs.back().shape[0] *= ranks_of(in);
  }
  return outputs;
}

void all_gather(Call& call) {
  CollectiveArgs a = collective(call, Collective::kAllGather);
  for (const char* name : kGathered) {
    if (!call[name]) continue;
    const int64_t bytes = call[name].numel() * element_size(call, name);
    const Transfer transfer{bytes_of_input(call, name), call.exact_output(), bytes, bytes};
    if (bytes > 0) a.transfers[a.count++] = transfer;
  }
  if (a.count > 0) call.launch(a);
}

const Op all_gather_op("all_gather",
                       {"first", optional("second"), optional("third"), communicator_option()},
                       all_gather_outputs, all_gather, kEagerOnly);

OutputSpecs gather_columns_outputs(const Arguments& in) {
  Shape shape = in["x"].shape();
  shape.back() = in.integer("columns");
  return {{std::move(shape), in["x"].dtype}};
}

void gather_columns(Call& call) {
  CollectiveArgs a = collective(call, Collective::kAllGather);
  const TensorView& x = call["x"];
  const int64_t ranks = a.communicator->size, bytes = element_size(call, "x");
  require(x.size(-1) > 0 && bytes > 1, "x must have a last axis, and elements of 16 bits or more");
  JoinColumnsArgs join{
      nullptr, ranks, x.numel() / x.size(-1), call.integer_in("columns", 1, INT32_MAX), bytes, {}};
  const ColumnShard own(join, a.communicator->rank);
  // A rank whose shard is empty holds one column, which is left out.
  require(x.size(-1) == max64(own.width, 1), "x must end in this rank's ", own.width,
          " columns, got shape ", x);
  join.out = call.exact_output();
  if (join.rows == 0) return;
  const bool arrives_joined = join.rows == 1 && join.columns % ranks == 0;
  void* shards = arrives_joined ? join.out : call.aligned_workspace(ranks * own.room * bytes);
  a.transfers[a.count++] = {bytes_of_input(call, "x"), shards, own.room * bytes,
                            join.rows * own.width * bytes};
  call.launch(a);
  join.shards = shards;
  if (!arrives_joined) call.launch(&Backend::join_columns, join);
}

const Op gather_columns_op("gather_columns", {"x", option("columns", 0), communicator_option()},
                           gather_columns_outputs, gather_columns, kEagerOnly);

// Reads an option that has a number of rows for each rank, with spaces between them.
Shape row_counts(const Arguments& in, const char* name) {
  std::istringstream text{std::string(in.text(name))};
  Shape counts;
  for (int32_t count; text >> count && count >= 0;) counts.push_back(count);
  require(int64_t(counts.size()) == ranks_of(in), name, " must have a count for each of the ",
          ranks_of(in), " ranks, got '", in.text(name), "'");
  return counts;
}

int64_t total(const Shape& counts) {
  return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

OutputSpecs all_to_all_outputs(const Arguments& in) {
  return {{{total(row_counts(in, "received")), in["rows"].size(1)}, in["rows"].dtype}};
}

void all_to_all(Call& call) {
  CollectiveArgs a = collective(call, Collective::kAllToAll);
  Shape sent = row_counts(call, "sent"), received = row_counts(call, "received");
  const auto& rows = call.expect_shape("rows", "[rows sent, width]", {total(sent), kAnySize});
  a.transfers[a.count++] = {bytes_of_input(call, "rows"), call.exact_output(), 0, 0};
  for (Shape* counts : {&sent, &received}) {
    for (int64_t& count : *counts) count *= rows.size(1) * element_size(call, "rows");
  }
  a.sent = sent.data();
  a.received = received.data();
  call.launch(a);
}

// `on_device` gives the device, even if there are no `rows`.
const Op all_to_all_op("all_to_all",
                       {"on_device", "rows", option("sent", ""), option("received", ""),
                        communicator_option()},
                       all_to_all_outputs, all_to_all, kEagerOnly);

// Launches a norm twice: for this rank's part of `count` mean squares, and then with their sums.
template <class Args>
void launch_sharded_norm(Call& call, Kernel<Args> Backend::* norm, Args a, int64_t count) {
  void* out = call.output();
  if (count == 0) return;
  a.squares = static_cast<float*>(call.aligned_workspace(count * sizeof(float)));
  call.launch(norm, a);
  launch_sum(call, Collective::kAllReduce, DType::kFloat32, a.squares, a.squares, count);
  a.out = out;
  call.launch(norm, a);
}

// RMSNorm of all the queries together, and of all the keys, when each rank has a shard of them.
void sharded_qk_norm(Call& call) {
  const auto& qkv = call.expect_shape("qkv", "[tokens, channels]", {kAnySize, kAnySize});
  const auto shard = [&](const char* weight, const char* whole) {
    const int64_t width = call.expect_shape(weight, "[channels]", {kAnySize}).size(0);
    require(width > 0, weight, " must not be empty");
    return HeadNorm{call.floats(weight), 1, width, call.integer_in(whole, width, INT32_MAX)};
  };
  const int64_t tokens = qkv.size(0);
  QkNormArgs a{call.dtype(),
               call.activations("qkv"),
               shard("q_weight", "q_channels"),
               shard("k_weight", "k_channels"),
               /*values=*/{},
               call.number("epsilon"),
               tokens,
               qkv.size(1),
               nullptr,
               nullptr};
  require(a.queries.head_dim + a.keys.head_dim <= a.channels, "qkv is narrower than the weights");
  launch_sharded_norm(call, &Backend::qk_norm, a, 2 * tokens);
}

const Op sharded_qk_norm_op("sharded_qk_norm",
                            {"qkv", "q_weight", "k_weight", option("q_channels", 0),
                             option("k_channels", 0), option("epsilon", 0.f),
                             communicator_option()},
                            like_first_input, sharded_qk_norm, kEagerOnly);

// gated_norm when each rank has a part of every group, whose size on all ranks is `whole_dim`.
void sharded_gated_norm(Call& call) {
  GatedNormArgs a = gated_norm_args(call);
  a.whole_dim = call.integer_in("whole_dim", a.group_dim, INT32_MAX);
  launch_sharded_norm(call, &Backend::gated_norm, a, a.tokens * a.groups);
}

const Op sharded_gated_norm_op("sharded_gated_norm",
                               {"x", "gate", "weight", option("epsilon", 1e-6f),
                                option("groups", 1), option("gate_first", false),
                                option("gate_start", 0), option("whole_dim", 0),
                                communicator_option()},
                               like_first_input, sharded_gated_norm, kEagerOnly);

void drop_padding(Call& call) {
  const auto& ids = call.expect_shape("expert_ids", "[tokens, top_k]", {kAnySize, kAnySize});
  call.expect_shape("real_tokens", "[1]", {1});
  call.launch(&Backend::drop_padding,
              {static_cast<const int32_t*>(call.exact("expert_ids", kInt32)),
               call.indices("real_tokens"), ids.size(0), ids.size(1),
               int32_t(call.integer_in("no_expert", 0, kMaxExperts)), call.output<int32_t>()});
}

const Op drop_padding_op("drop_padding", {"expert_ids", "real_tokens", option("no_expert", 0)},
                         like_first_input, drop_padding, kEagerOnly);

}  // namespace
}  // namespace pm::binding
