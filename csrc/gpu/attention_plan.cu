// Sizes an attention plan, runs its jobs, and merges the softmax states of the splits.
#include "gpu/attention_plan.h"

namespace pm::gpu {
namespace {

struct Planned {
  AttentionProblem problem;
  AttentionPlan plan;
};

PM_KERNEL(kMaxThreads) void plan_kernel(const Planned params) {
  wait_for_earlier_kernels();
  params.plan.write(params.problem, block_index());
}

// Each split's block merges an equal share of its tile, and so reads about one tile of states.
PM_KERNEL(kMaxThreads) void merge_states_kernel(const Planned params) {
  wait_for_earlier_kernels();
  const AttentionProblem& p = params.problem;
  const int kv_head = block_index() % p.kv_heads;
  int slot = block_index() / p.kv_heads;
  JobList list = params.plan.few;
  if (slot >= list.slots) {
    slot -= list.slots;
    list = params.plan.many;
  }
  const Job job = list.split_jobs[slot];
  if (job.splits == 0) return;
  const int row_vecs = ceil_div(p.v_head_dim, kVec);
  const int vecs =
      minimum(job.sequence.queries * p.group_size() - job.first_row, list.tile_rows) * row_vecs;
  const int share = (vecs + job.splits - 1) / job.splits;
  const int end = minimum(share * (job.split + 1), vecs);
  // A warp takes `width` Vecs at a time, and the lanes that have the same one divide the splits.
  int width = 1;
  while (width < kLanes && width * kMaxWarps < share) width *= 2;
  for (int first = share * job.split + warp_index() * width; first < end;
       first += kMaxWarps * width) {
    const int vec = minimum(first + lane_index() % width, end - 1);
    const int row = vec / row_vecs, channel = vec % row_vecs * kVec;
    SoftmaxPart part{{}, -kFloatMax, 0};
    for (int split = lane_index() / width; split < job.splits; split += kLanes / width) {
      part.merge(SoftmaxPart::load(list.state(p, job.first_slot + split, kv_head, row),
                                   p.v_head_dim, channel));
    }
    for (int bit = width; bit < kLanes; bit *= 2) part.merge(shuffle(part, lane_index() ^ bit));
    if (lane_index() < minimum(width, end - first))
      part.write_output(p, job.head_index(p, kv_head, job.first_row + row), channel);
  }
}

JobList size_list(Arena& arena, const AttentionProblem& p, bool few_rows, int32_t min_rows,
                  int32_t max_rows) {
  const FlashKernel kernel = choose_flash_kernel(p, few_rows);
  const int64_t group = p.group_size(), tile_rows = kernel.tile_rows;
  const int64_t sequences = min64(p.sequences, p.rows * group / min_rows);
  const int64_t tiles = max64(
      min64(min64(p.rows * group / tile_rows + sequences, p.rows * ceil_div(group, tile_rows)),
            sequences * ceil_div(max_rows, tile_rows)),
      0);
  JobList list{};
  list.min_rows = min_rows;
  list.max_rows = max_rows;
  list.tile_rows = tile_rows;
  list.min_keys = max64(2 * tile_rows, 2 * kCacheBlockTokens);
  list.wave = card().multiprocessors * kernel.resident_blocks / p.kv_heads;
  const int64_t max_keys = min64(p.max_length, p.window), max_splits = max_keys / list.min_keys;
  if (max_splits > 1 && (few_rows || uses(Variant::kSplitKeys))) {
    list.slots = fminf(list.useful_jobs(float(tiles) * max_keys),
                       min64(list.wave * kernel.max_waves, tiles * max_splits));
  }
  list.count = tiles + list.slots;
  list.jobs = arena.alloc<Job>(list.count);
  list.split_jobs = arena.alloc<Job>(list.slots);
  list.states =
      arena.alloc<float>(list.slots * tile_rows * p.kv_heads * state_floats(p.v_head_dim));
  return list;
}

}  // namespace

AttentionPlan::AttentionPlan(Arena& arena, const AttentionProblem& p) {
  // Either kernel can take any sequence, so a batch gets both only if its sequences may differ.
  const int32_t few_rows = p.latent ? kTileSize : max64(p.group_size(), kTileSize);
  if (int64_t{p.rows} * p.group_size() <= int64_t{few_rows} * p.sequences) {
    few = size_list(arena, p, true, 1, INT32_MAX);
  } else if (!p.paged() || p.sequences == 1 || p.group_size() > few_rows) {
    many = size_list(arena, p, false, 1, INT32_MAX);
  } else {
    few = size_list(arena, p, true, 1, few_rows);
    many = size_list(arena, p, false, few_rows + 1, INT32_MAX);
  }
}

void AttentionPlan::launch_planning(const AttentionProblem& p, void* stream) const {
  launch(plan_kernel, blocks(), kMaxThreads, kSharedBytes, stream, {p, *this});
}

void AttentionPlan::launch_attention(const AttentionProblem& p, void* stream) const {
  for (const JobList* list : {&many, &few}) {
    const FlashKernel kernel = choose_flash_kernel(p, list == &few);
    launch(kernel.function, list->count * p.kv_heads, kernel.threads, kernel.shared_bytes, stream,
           {p, *list, kernel.stages});
  }
  launch(merge_states_kernel, (few.slots + many.slots) * p.kv_heads, kMaxThreads, 0, stream,
         {p, *this});
}

}  // namespace pm::gpu
