// Divides attention into jobs. Only the device knows the lengths, so the host sizes the grids and
// the workspace for the worst case, and a few blocks then list the jobs.
//
// A sequence's rows are its (query, head) pairs of one KV head. A job is a tile of rows against a
// split of their keys, and has a block for each KV head. A tile gets as many splits as its share of
// all the work earns it of the card, so one long sequence is spread out among many short ones too.
#pragma once

#include "gpu/attention_problem.h"

namespace pm::gpu {

struct Job {
  Sequence sequence;
  int32_t s, first_row;
  int32_t split, splits;  // no splits if the job is unused
  int32_t first_slot;     // where the first split writes its softmax states, if there are several

  // A row's index in q and in the output, in units of head_dim.
  PM_DEVICE int64_t head_index(const AttentionProblem& p, int kv_head, int row) const {
    const uint32_t group = p.group_size(), query = row / group;
    return (sequence.first_query + query) * p.row_heads + kv_head * group + (row - query * group);
  }

  // A row sees the keys before this one. Rows past the last see what the last does.
  PM_DEVICE int visible_keys(const AttentionProblem& p, int row) const {
    const int query =
        uint32_t(minimum(row, sequence.queries * p.group_size() - 1)) / p.group_size();
    return p.causal ? sequence.length - sequence.queries + 1 + query : sequence.length;
  }
};

// A row's softmax state is its unnormalised output in whole Vecs, and then its max and its sum.
PM_HOST_DEVICE constexpr int state_floats(int dim) { return round_up(dim, kVec) + kVec; }

// A Vec of one state. The max is finite even without keys, so that merging needs no special case.
struct SoftmaxPart {
  Vec out;
  float max, sum;

  static PM_DEVICE SoftmaxPart load(const float* state, int dim, int channel) {
    const float* stats = state + state_floats(dim) - kVec;
    return {reinterpret_bits<Vec>(*reinterpret_cast<const Words<kVec>*>(state + channel)), stats[0],
            stats[1]};
  }

  PM_DEVICE void store(float* state, int dim, int channel) const {
    store_aligned_vec(state + channel, out);
    if (channel > 0) return;
    state[state_floats(dim) - kVec] = max;
    state[state_floats(dim) - kVec + 1] = sum;
  }

  PM_DEVICE void merge(const SoftmaxPart& other) {
    const float both = fmaxf(max, other.max);
    const float own_factor = fast_exp2(max - both), factor = fast_exp2(other.max - both);
    PM_UNROLL
    for (int i = 0; i < kVec; ++i)
      out.value[i] = out.value[i] * own_factor + other.out.value[i] * factor;
    sum = sum * own_factor + other.sum * factor;
    max = both;
  }

  // A sink joins the softmax only here, so it counts once however the keys were split.
  PM_DEVICE void write_output(const AttentionProblem& p, int64_t head_index, int channel) {
    if (p.sinks) sum += fast_exp2(p.sinks[uint32_t(head_index) % p.row_heads] * kLog2E - max);
    const float inverse = 1 / sum;
    PM_UNROLL
    for (float& value : out.value) value *= inverse;
    store_vec(p.out, head_index * p.v_head_dim + channel, p.out_dtype, p.v_head_dim - channel, out);
  }
};

// The jobs of one kernel, which takes the sequences that have min_rows to max_rows rows.
struct JobList {
  int32_t min_rows, max_rows, tile_rows;
  int32_t min_keys;  // of a split, whose state must be small beside the keys that it reads
  int32_t wave;      // the jobs that fill the card
  int32_t slots;     // the most jobs that tiles with several splits have in all
  int64_t count;
  Job* jobs;        // [count]
  Job* split_jobs;  // [slots]
  float* states;    // [slots, kv_heads, tile_rows, state_floats]

  // Further waves of smaller jobs leave less of the card idle at the end, but only long jobs repay
  // the splitting. `work` is the sum of all tiles' keys.
  PM_HOST_DEVICE float useful_jobs(float work) const {
    return wave * fmaxf(floorf(work / (8.f * min_keys * wave + 1)), 1);
  }

  PM_HOST_DEVICE int planning_blocks() const { return ceil_div(count, kMaxThreads); }

  PM_DEVICE float* state(const AttentionProblem& p, int slot, int kv_head, int row) const {
    return states +
           ((int64_t{slot} * p.kv_heads + kv_head) * tile_rows + row) * state_floats(p.v_head_dim);
  }

  // Each thread of the planning blocks writes one job.
  PM_DEVICE void write(const AttentionProblem& p, int block) const;
};

// A flash attention kernel, as it runs on the present card.
struct FlashKernel {
  struct Params {
    AttentionProblem problem;
    JobList list;
    int32_t stages;
  };
  void (*function)(Params);
  int32_t tile_rows, threads, stages, shared_bytes;
  int32_t resident_blocks;  // on one multiprocessor
  int32_t max_waves;        // of split jobs
};

FlashKernel choose_flash_kernel(const AttentionProblem& p, bool few_rows);

struct AttentionPlan {
  static constexpr int kSharedBytes = kReduceBytes + kMaxThreads * sizeof(int64_t);

  AttentionPlan() = default;
  AttentionPlan(Arena& arena, const AttentionProblem& p);

  PM_HOST_DEVICE int blocks() const { return few.planning_blocks() + many.planning_blocks(); }

  // A kernel that runs before attention can call this in blocks() blocks of kMaxThreads, which
  // saves the launch of launch_planning.
  PM_DEVICE void write(const AttentionProblem& p, int block) const {
    const bool is_few = block < few.planning_blocks();
    JobList list = many;
    if (is_few) list = few;
    list.write(p, is_few ? block : block - few.planning_blocks());
  }

  void launch_planning(const AttentionProblem& p, void* stream) const;
  void launch_attention(const AttentionProblem& p, void* stream) const;

  JobList few{}, many{};  // for sequences with few rows, and with many
};

PM_DEVICE void JobList::write(const AttentionProblem& p, int block) const {
  struct Size {
    Sequence sequence;
    int32_t tiles, keys;
  };
  const auto size_of = [&](int s) {
    if (s >= p.sequences) return Size{};
    const Sequence sequence = p.sequence(s);
    const int rows = sequence.queries * p.group_size();
    const bool listed = min_rows <= rows && rows <= max_rows;
    return Size{sequence, listed ? (rows + tile_rows - 1) / tile_rows : 0,
                minimum(sequence.length, p.window)};
  };
  float work = 0;
  for (int s = thread_index(); s < p.sequences; s += kMaxThreads) {
    const Size size = size_of(s);
    work += float(size.tiles) * size.keys;
  }
  work = fmaxf(block_reduce(work, Add{}), 1);
  // Shares are rounded down, so they add up to at most `slots`. The half is room for rounding
  // errors.
  const float splits_per_key = (fminf(useful_jobs(work), slots) + 0.5f) / work;
  const auto splits_of = [&](const Size& size) {
    return maximum(int(fminf(size.keys * splits_per_key, size.keys / min_keys)), 1);
  };

  // One scan counts the jobs in the high bits, and the slots in the low ones.
  constexpr int kSlotBits = 16, kSlotMask = (1 << kSlotBits) - 1;
  int64_t* starts = reinterpret_cast<int64_t*>(shared_memory() + kReduceBytes);
  const int64_t index = int64_t{block} * kMaxThreads + thread_index();
  int64_t passed = 0;
  Job job{};
  for (int first = 0; first < p.sequences; first += kMaxThreads) {
    const Size own = size_of(first + thread_index());
    const int64_t own_jobs = int64_t{own.tiles} * splits_of(own);
    const Prefix<int64_t> prefix =
        block_scan(own_jobs << kSlotBits | (own_jobs > own.tiles ? own_jobs : 0));
    starts[thread_index()] = passed + prefix.before;
    barrier();
    const bool is_ahead = index >= passed >> kSlotBits;
    passed += prefix.total;
    if (!is_ahead || index >= passed >> kSlotBits) continue;
    int found = 0;
    for (int step = kMaxThreads / 2; step > 0; step /= 2)
      found += starts[found + step] >> kSlotBits <= index ? step : 0;
    const Size size = size_of(first + found);
    const int item = index - (starts[found] >> kSlotBits), splits = splits_of(size);
    // The last tiles start first, because they see the most keys and would otherwise finish alone.
    const int tile = size.tiles - 1 - item % size.tiles;
    job = {size.sequence,     first + found, tile * tile_rows,
           item / size.tiles, splits,        int(starts[found] & kSlotMask) + tile * splits};
  }
  // Only bad query_starts, which have been reported, can need more jobs than there is room for.
  if (passed >> kSlotBits > count) job.splits = passed = 0;
  if (index < count) jobs[index] = job;
  if (job.splits > 1) split_jobs[job.first_slot + job.split] = job;
  if (index < slots && index >= (passed & kSlotMask)) split_jobs[index] = {};
}

}  // namespace pm::gpu
