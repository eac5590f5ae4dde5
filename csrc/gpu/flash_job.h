// What the flash attention kernels share: which keys a job reads, and how it writes its results.
#pragma once

#include "gpu/attention_plan.h"

namespace pm::gpu {

// The heads of DeepSeek's expanded MLA.
constexpr int kExpandedQkDim = 192, kExpandedVDim = 128;

struct KeyRange {
  int begin, end;
};

template <class Shape>
PM_DEVICE KeyRange keys_of(const AttentionProblem& p, const Job& job) {
  constexpr int kKeys = Shape::kKeys, kAlignment = min64(kKeys, kCacheBlockTokens);
  const int tile_end = job.visible_keys(p, job.first_row + Shape::kRows - 1);
  // Cache blocks before the window are not read: they may have been freed and reused.
  const int tile_begin =
      maximum(job.visible_keys(p, job.first_row) - p.window, 0) / kAlignment * kAlignment;
  const int split_keys = (tile_end - tile_begin - 1) / (kKeys * job.splits) * kKeys + kKeys;
  const int begin = tile_begin + job.split * split_keys;
  return {begin, minimum(begin + split_keys, tile_end)};
}

// Merges the warps that divided the keys, and writes the output or the split's state in whole Vecs.
template <class Shape, class Attention>
PM_DEVICE void write_results(const FlashKernel::Params& f, const Attention& attention) {
  constexpr int kSlice = Shape::kSlice, kStride = state_floats(kSlice), kRowVecs = kSlice / kVec;
  constexpr bool kWide = Shape::kChannelWarps > 1;
  constexpr int kWarpFloats = kTileSize * kStride, kWarpVecs = kTileSize * kRowVecs;
  const AttentionProblem& p = f.problem;
  const Job job = f.list.jobs[block_index() / p.kv_heads];
  const int kv_head = block_index() % p.kv_heads;
  const int rows = job.sequence.queries * p.group_size() - job.first_row;
  float* const states = reinterpret_cast<float*>(shared_memory());
  PM_UNROLL
  for (int pass = 0; pass < Shape::kM * Shape::kWarpDim / kSlice; ++pass) {
    const int m = pass % Shape::kM, first_channel = pass / Shape::kM * kSlice;
    barrier();
    attention.template store<kSlice>(states + warp_index() * kWarpFloats, m, first_channel);
    barrier();
    PM_NO_UNROLL
    for (uint32_t vec = thread_index(); vec < Shape::kRowWarps * Shape::kChannelWarps * kWarpVecs;
         vec += Shape::kThreads) {
      const int warp = vec / kWarpVecs, column = vec % kRowVecs * kVec;
      const int row = ((kWide ? 0 : warp * Shape::kM) + m) * kTileSize + vec / kRowVecs % kTileSize;
      const int channel = (kWide ? warp * Shape::kWarpDim : 0) + first_channel + column;
      if (row >= rows || channel >= p.v_head_dim) continue;
      const float* state = states + vec / kRowVecs * kStride;
      SoftmaxPart part = SoftmaxPart::load(state, kSlice, column);
      PM_UNROLL
      for (int other = 1; other < Shape::kKeyWarps; ++other)
        part.merge(SoftmaxPart::load(state + other * kWarpFloats, kSlice, column));
      if (job.splits == 1) {
        part.write_output(p, job.head_index(p, kv_head, job.first_row + row), channel);
      } else {
        part.store(f.list.state(p, job.first_slot + job.split, kv_head, row), p.v_head_dim,
                   channel);
      }
    }
  }
}

bool suits_wgmma(const AttentionProblem& p);
FlashKernel wgmma_flash_kernel(const AttentionProblem& p);

}  // namespace pm::gpu
