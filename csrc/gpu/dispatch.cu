// MoE dispatch and combine, and the kernels that count tokens per expert and find their ranks.
#include "gpu/launch.h"

namespace pm::gpu {
namespace {

// A thread starts this many loads before it waits for one.
constexpr int kBatch = 4;

// Calls visit(pair, expert) for this lane's share of the pairs from `begin` to `end`, in order and
// with all the lanes together. The expert is local, or `experts` if it is not or there is no pair.
template <class Visit>
PM_DEVICE void for_each_pair(const DispatchArgs& a, int64_t begin, int64_t end, Visit visit) {
  const SelectedExperts& s = a.selected;
  for (int64_t first = begin; first < end; first += kBatch * kLanes) {
    const int64_t pair = first + lane_index();
    uint32_t ids[kBatch];
    PM_UNROLL
    for (int i = 0; i < kBatch; ++i)
      ids[i] = pair + i * kLanes < end ? s.expert_ids[pair + i * kLanes] : -1;
    if (s.expert_map) {
      PM_UNROLL
      for (uint32_t& id : ids) id = id < s.mapped_experts ? s.expert_map[id] : -1;
    }
    PM_UNROLL
    for (int i = 0; i < kBatch; ++i) visit(pair + i * kLanes, minimum<uint32_t>(ids[i], a.experts));
  }
}

// Checks a pair's id, and returns its local expert, or `experts`.
PM_DEVICE uint32_t checked_expert(const Checked<DispatchArgs>& d, int64_t pair) {
  const SelectedExperts& s = d.args.selected;
  const int32_t none = d.args.experts, id = s.expert_ids[pair];
  if (!d.faults.check(id >= 0 && id < (s.expert_map ? s.mapped_experts : none), Fault::kExpertIds))
    return none;
  return minimum<uint32_t>(s.expert_map ? s.expert_map[id] : id, none);
}

PM_DEVICE void check_map(const Checked<DispatchArgs>& d) {
  const SelectedExperts& s = d.args.selected;
  for (int64_t i = thread_index(); i < s.mapped_experts; i += kMaxThreads) {
    d.faults.check(s.expert_map[i] >= -1 && s.expert_map[i] < d.args.experts, Fault::kExpertMap);
  }
}

// The most pairs for `rank_kernel`, whose work grows with their square.
constexpr int kFewPairs = 1024;

// Dispatches a decode step with no barrier. A warp finds one pair's row or one expert's offset, by
// counting the pairs that sort before it. The last block checks the map.
PM_KERNEL(kMaxThreads) void rank_kernel(const Checked<DispatchArgs> d) {
  wait_for_earlier_kernels();
  const DispatchArgs& a = d.args;
  const int top_k = a.selected.top_k, pairs = a.selected.tokens * top_k;
  const int item = block_index() * kMaxWarps + warp_index(), items = pairs + a.experts + 1;
  if (block_index() * kMaxWarps >= items) return check_map(d);
  if (item >= items) return;
  const bool is_pair = item < pairs;
  const uint32_t expert = is_pair ? checked_expert(d, item) : item - pairs;
  const int ties_before = is_pair ? item : 0;
  uint32_t row = 0;
  for_each_pair(a, 0, pairs,
                [&](int pair, uint32_t other) { row += other < expert + (pair < ties_before); });
  row = warp_sum(row);
  if (lane_index() > 0) return;
  if (is_pair) {
    a.row_tokens[row] = expert < a.experts ? item / top_k : -1;
    a.token_rows[item] = expert < a.experts ? int32_t(row) : -1;
  } else {
    a.offsets[expert] = row;
  }
}

// More pairs take a stable counting sort in three launches. A block has a chunk of the pairs, and a
// window of kMaxThreads experts at a time. Until the last launch, `row_tokens` holds the counts
// [chunks, experts], unless there is only one chunk.
struct SortParams {
  DispatchArgs args;
  int64_t pairs, warp_pairs;
  int chunks;
};

constexpr int kSortBytes = kReduceBytes + kMaxWarps * kMaxThreads * sizeof(uint32_t);

// A warp's counters, one for each expert of the window.
PM_DEVICE uint32_t* counters_of(int warp) {
  return reinterpret_cast<uint32_t*>(shared_memory() + kReduceBytes) + warp * kMaxThreads;
}

// Calls visit(pair, slot) for this warp's pairs. `slot` is the expert's index in the window, or
// kMaxThreads.
template <class Visit>
PM_DEVICE void for_each_slot(const SortParams& p, int window, Visit visit) {
  const int64_t begin = (block_index() * kMaxWarps + warp_index()) * p.warp_pairs;
  const uint32_t slots = min64(p.args.experts - window, kMaxThreads);
  for_each_pair(p.args, begin, min64(begin + p.warp_pairs, p.pairs),
                [&](int64_t pair, uint32_t expert) {
                  visit(pair, expert - window < slots ? expert - window : kMaxThreads);
                });
}

// Fills the counters, and returns the chunk's count for this thread's expert.
PM_DEVICE uint32_t count_window(const SortParams& p, int window) {
  for (int warp = 0; warp < kMaxWarps; ++warp) counters_of(warp)[thread_index()] = 0;
  barrier();
  for_each_slot(p, window, [](int64_t, int slot) {
    if (slot < kMaxThreads) atomic_add(counters_of(warp_index()) + slot, 1);
  });
  barrier();
  uint32_t count = 0;
  for (int warp = 0; warp < kMaxWarps; ++warp) count += counters_of(warp)[thread_index()];
  return count;
}

// The first launch also clears `token_rows`, for the pairs that get no row.
PM_KERNEL(kMaxThreads) void count_kernel(const SortParams p) {
  wait_for_earlier_kernels();
  const DispatchArgs& a = p.args;
  const int64_t size = kMaxWarps * p.warp_pairs, begin = block_index() * size;
  for (int64_t i = begin + thread_index(); i < min64(begin + size, p.pairs); i += kMaxThreads)
    a.token_rows[i] = -1;
  for (int window = 0; window < a.experts && p.chunks > 1; window += kMaxThreads) {
    const int count = count_window(p, window), expert = window + thread_index();
    if (expert < a.experts) a.row_tokens[block_index() * a.experts + expert] = count;
  }
}

// Returns a bit for each lane that has the same slot.
PM_DEVICE uint64_t lanes_with(int slot) {
  uint64_t lanes = ballot(slot < kMaxThreads);
  PM_UNROLL
  for (int bit = 1; bit < kMaxThreads; bit *= 2) {
    const uint64_t set = ballot(slot & bit);
    lanes &= slot & bit ? set : ~set;
  }
  return lanes;
}

PM_KERNEL(kMaxThreads) void place_kernel(const SortParams p) {
  wait_for_earlier_kernels();
  const DispatchArgs& a = p.args;
  uint32_t rows = 0;  // of the earlier windows
  for (int window = 0; window < a.experts; window += kMaxThreads) {
    const int expert = window + thread_index();
    uint32_t earlier = 0, others = 0;
    if (expert < a.experts && p.chunks > 1) {
      for (int chunk = 0; chunk < p.chunks; ++chunk) {
        const uint32_t count = a.row_tokens[chunk * a.experts + expert];
        earlier += chunk < block_index() ? count : 0;
        others += chunk != block_index() ? count : 0;
      }
    }
    const Prefix<uint32_t> prefix = block_scan(others + count_window(p, window));
    if (block_index() == 0 && expert < a.experts) a.offsets[expert] = rows + prefix.before;
    // Each counter becomes the row of its warp's next pair.
    uint32_t next = rows + prefix.before + earlier;
    for (int warp = 0; warp < kMaxWarps; ++warp) {
      uint32_t& counter = counters_of(warp)[thread_index()];
      const uint32_t count = counter;
      counter = next;
      next += count;
    }
    barrier();
    for_each_slot(p, window, [&](int64_t pair, int slot) {
      const uint64_t peers = lanes_with(slot);
      const int rank = count_bits(peers & ((uint64_t{1} << lane_index()) - 1));
      uint32_t row = 0;
      if (slot < kMaxThreads && rank == 0)
        row = atomic_add(counters_of(warp_index()) + slot, count_bits(peers));
      row = shuffle(row, count_bits(~peers & (peers - 1)) % kLanes);  // from the lowest peer
      if (slot < kMaxThreads) a.token_rows[pair] = row + rank;
    });
    barrier();
    rows += prefix.total;
  }
  if (block_index() == 0 && thread_index() == 0) a.offsets[a.experts] = rows;
}

PM_KERNEL(kMaxThreads) void invert_kernel(const Checked<DispatchArgs> d) {
  wait_for_earlier_kernels();
  const DispatchArgs& a = d.args;
  const int64_t pair = int64_t{block_index()} * kMaxThreads + thread_index();
  if (block_index() == 0) check_map(d);
  if (pair >= a.selected.tokens * a.selected.top_k) return;
  const int32_t row = a.token_rows[pair], rows = a.offsets[a.experts];
  checked_expert(d, pair);
  if (row >= 0) a.row_tokens[row] = int32_t(pair) / int32_t(a.selected.top_k);
  if (pair >= rows) a.row_tokens[pair] = -1;
}

PM_KERNEL(kMaxThreads) void token_ranks_kernel(const Checked<TokenRanksArgs> p) {
  wait_for_earlier_kernels();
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
  wait_for_earlier_kernels();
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
  wait_for_earlier_kernels();
  const CombineArgs& a = c.args;
  const int64_t item = int64_t{block_index()} * kMaxThreads + thread_index();
  const int64_t vecs = ceil_div(a.width, kVec), token = item / vecs, column = item % vecs * kVec;
  if (token >= a.tokens) return;
  Vec sum{};
  bool in_range = true;
  const int64_t end = (token + 1) * a.top_k;
  for (int64_t first = token * a.top_k; first < end; first += kBatch) {
    int32_t rows[kBatch];
    float weights[kBatch];
    Vec terms[kBatch];
    PM_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      rows[k] = first + k < end ? a.token_rows[first + k] : -1;
      weights[k] = first + k < end ? a.weights[first + k] : 0;
    }
    PM_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      const bool used = rows[k] >= 0 && rows[k] < a.row_count;
      in_range &= used || rows[k] == -1;
      weights[k] = used ? weights[k] : 0;
      terms[k] = used ? load_vec(a.rows, rows[k] * a.width + column, c.rows_dtype, a.width - column)
                      : Vec{};
    }
    PM_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      PM_UNROLL
      for (int i = 0; i < kVec; ++i) sum.value[i] += weights[k] * terms[k].value[i];
    }
  }
  c.faults.check(in_range, Fault::kTokenRows);
  store_vec(a.out, token * a.width + column, a.dtype, a.width - column, sum);
}

}  // namespace

void run(const DispatchArgs& a, void*, void* stream) {
  const int64_t pairs = a.selected.tokens * a.selected.top_k;
  if (pairs <= kFewPairs) {
    const int64_t blocks = ceil_div(pairs + a.experts + 1, kMaxWarps) + !!a.selected.expert_map;
    return launch(rank_kernel, blocks, kMaxThreads, 0, stream, {a, fault_flag()});
  }
  // The counts must fit in `row_tokens`, and every block reads them all.
  const int chunks = min64(max64(pairs / max64(kBatch * kMaxThreads, a.experts), 1), 64);
  const SortParams p{a, pairs, round_up(ceil_div(pairs, chunks * kMaxWarps), kLanes), chunks};
  launch(count_kernel, chunks, kMaxThreads, kSortBytes, stream, p);
  launch(place_kernel, chunks, kMaxThreads, kSortBytes, stream, p);
  launch(invert_kernel, ceil_div(pairs, kMaxThreads), kMaxThreads, 0, stream, {a, fault_flag()});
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
