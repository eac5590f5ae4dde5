// MoE dispatch and combine, and the kernels that count tokens per expert and find their ranks.
#include "gpu/launch.h"

namespace pm::gpu {
namespace {

// Returns a (token, expert) pair's local expert, or `experts` if the expert is not local.
PM_DEVICE int32_t bucket_of(const Checked<DispatchArgs>& d, int64_t pair) {
  const SelectedExperts& s = d.args.selected;
  const int32_t none = d.args.experts, id = s.expert_ids[pair];
  if (!d.faults.check(id >= 0 && id < (s.expert_map ? s.mapped_experts : none), Fault::kExpertIds))
    return none;
  const int32_t local = s.expert_map ? s.expert_map[id] : id;
  return local >= 0 && local < none ? local : none;
}

// A stable counting sort with one block per bucket. Every block reads every id, which needs no
// atomics and costs less than the extra launches that sharing the counts would take.
PM_KERNEL(kMaxThreads) void dispatch_kernel(const Checked<DispatchArgs> d) {
  const DispatchArgs& a = d.args;
  const int32_t bucket = block_index(), top_k = a.selected.top_k;
  const bool local = bucket < a.experts;
  const int64_t pairs = a.selected.tokens * top_k,
                share = round_up(ceil_div(pairs, kMaxWarps), kLanes);
  const int64_t begin = warp_index() * share, end = min64(begin + share, pairs);
  for (int64_t i = thread_index(); !local && i < a.selected.mapped_experts; i += kMaxThreads) {
    d.faults.check(a.selected.expert_map[i] >= -1 && a.selected.expert_map[i] < a.experts,
                   Fault::kExpertMap);
  }

  int32_t earlier = 0, own = 0;
  for (int64_t pair = begin + lane_index(); pair < end; pair += kLanes) {
    const int32_t other = bucket_of(d, pair);
    earlier += other < bucket;
    own += other == bucket;
  }
  int32_t* own_counts = reinterpret_cast<int32_t*>(shared_memory() + kReduceBytes);
  own = warp_reduce(own, Add{});
  if (lane_index() == 0) own_counts[warp_index()] = own;
  int32_t row = block_reduce(earlier, Add{});
  if (thread_index() == 0) a.offsets[bucket] = row;
  for (int warp = 0; warp < warp_index(); ++warp) row += own_counts[warp];

  for (int64_t first = begin; first < end && own > 0; first += kLanes) {
    const int64_t pair = first + lane_index();
    const bool mine = pair < end && bucket_of(d, pair) == bucket;
    const uint64_t votes = ballot(mine);
    if (mine) {
      const int32_t place = row + count_bits(votes & ((uint64_t{1} << lane_index()) - 1));
      a.row_tokens[place] = local ? int32_t(pair) / top_k : -1;
      a.token_rows[pair] = local ? place : -1;
    }
    row += count_bits(votes);
  }
}

PM_KERNEL(kMaxThreads) void token_ranks_kernel(const Checked<TokenRanksArgs> p) {
  const TokenRanksArgs& a = p.args;
  const int64_t item = int64_t{block_index()} * kMaxThreads + thread_index();
  if (item >= a.tokens * a.ranks) return;
  const int64_t token = item / a.ranks, rank = item % a.ranks;
  a.out[item] = token_rank(a, token, rank);
  if (rank > 0) return;
  const int32_t experts = expert_count(a);
  for (int64_t pair = token * a.top_k; pair < (token + 1) * a.top_k; ++pair) {
    p.faults.check(a.expert_ids[pair] >= 0 && a.expert_ids[pair] < experts, Fault::kExpertIds);
  }
}

// Each block counts one expert.
PM_KERNEL(kMaxThreads) void tally_kernel(const Checked<TallyArgs> p) {
  const TallyArgs& a = p.args;
  int32_t count = 0;
  for (int64_t pair = thread_index(); pair < a.pairs; pair += kMaxThreads) {
    const int32_t id = a.expert_ids[pair];
    count += p.faults.check(id >= 0 && id < a.experts, Fault::kExpertIds) && id == block_index();
  }
  count = block_reduce(count, Add{});
  if (thread_index() == 0) a.counts[block_index()] += count;
}

struct CombineParams {
  CombineArgs args;
  DType rows_dtype;
  FaultFlag faults;
};

// Each thread computes one Vec of the output.
PM_KERNEL(kMaxThreads) void combine_kernel(const CombineParams c) {
  const CombineArgs& a = c.args;
  const int64_t item = int64_t{block_index()} * kMaxThreads + thread_index();
  const int64_t vecs = ceil_div(a.width, kVec), token = item / vecs, column = item % vecs * kVec;
  if (token >= a.tokens) return;
  Vec sum{};
  for (int64_t pair = token * a.top_k; pair < (token + 1) * a.top_k; ++pair) {
    const int32_t row = a.token_rows[pair];
    if (row == -1 || !c.faults.check(row >= 0 && row < a.row_count, Fault::kTokenRows)) continue;
    const Vec vec = load_vec(a.rows, row * a.width + column, c.rows_dtype, a.width - column);
    PM_UNROLL
    for (int i = 0; i < kVec; ++i) sum.value[i] += a.weights[pair] * vec.value[i];
  }
  store_vec(a.out, token * a.width + column, a.dtype, a.width - column, sum);
}

}  // namespace

void run(const DispatchArgs& a, void*, void* stream) {
  launch(dispatch_kernel, a.experts + 1, kMaxThreads, kReduceBytes + kMaxWarps * sizeof(int32_t),
         stream, {a, fault_flag()});
}

void run(const TokenRanksArgs& a, void*, void* stream) {
  launch(token_ranks_kernel, ceil_div(a.tokens * a.ranks, kMaxThreads), kMaxThreads, 0, stream,
         {a, fault_flag()});
}

void run(const TallyArgs& a, void*, void* stream) {
  launch(tally_kernel, a.experts, kMaxThreads, kReduceBytes, stream, {a, fault_flag()});
}

void launch_combine(const CombineArgs& a, DType rows_dtype, void* stream) {
  launch(combine_kernel, ceil_div(a.tokens * ceil_div(a.width, kVec), kMaxThreads), kMaxThreads, 0,
         stream, {a, rows_dtype, fault_flag()});
}

void run(const CombineArgs& a, void*, void* stream) { launch_combine(a, a.dtype, stream); }

}  // namespace pm::gpu
