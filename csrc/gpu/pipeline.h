// The software pipeline that copies tiles to shared memory while earlier ones are multiplied.
#pragma once

#include "gpu/reduce.h"

namespace pm::gpu {

#ifndef PM_HAS_ASYNC_COPIES
PM_DEVICE void copy_async(void*, const void*, bool) {}
PM_DEVICE void commit_copies() {}
template <int>
PM_DEVICE void wait_for_copies() {}
#endif

// Returns how many stages to use. Copies through registers run only one tile ahead, so 2 suffice.
template <class Mma>
PM_HOST_DEVICE constexpr int stage_count(int stage_bytes, int other_bytes = 0) {
  return min64((Mma::kSharedBytes - other_bytes) / stage_bytes, Mma::kAsyncCopies ? 4 : 2);
}

struct Source {
  const void* data;
  DType dtype;
  KvQuantMode quant_mode = KvQuantMode::kNone;

  PM_HOST_DEVICE bool quantized() const { return quant_mode != KvQuantMode::kNone; }
};

// One thread's share of copying a [kRows][kColumns] tile to shared memory. Rows are padded by 16
// bytes there, which avoids bank conflicts when a column is read.
//
// For a 16-bit T, the source must have that type and consist of aligned 16-byte chunks. For float
// it may have any type and alignment, so the float kernels are the general fallback.
template <class Mma, int kRows, int kColumns, int kThreads>
class TileCopy {
 public:
  using T = typename Mma::T;
  static constexpr int kChunkElements = sizeof(Chunk) / sizeof(T);
  static constexpr int kStride = kColumns + kChunkElements, kElements = kRows * kStride;
  static constexpr int kRowChunks = kColumns / kChunkElements, kChunks = kRows * kRowChunks;
  static constexpr int kPasses = (kChunks + kThreads - 1) / kThreads;

  // The tile's row that this thread copies from in a pass; kRows or more if it has none.
  static PM_DEVICE int row(int pass) { return (thread_index() + pass * kThreads) / kRowChunks; }

  // `start_of(pass)` is the element at which that row starts in the source, or -1 for a row of
  // zeros. Columns from `columns` on are zeros too.
  template <class StartOf>
  PM_DEVICE void start(T* tile, Source source, int columns, StartOf start_of) {
    PM_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (!has_chunk(pass)) continue;
      const int64_t start = start_of(pass);
      const int count = start < 0 ? 0 : columns - column(pass);
      const int64_t at = count > 0 ? start + column(pass) : 0;
      const T* from = static_cast<const T*>(source.data) + (sizeof(T) == 2 ? at : 0);
      if constexpr (kAsync) {
        copy_async(destination(tile, pass), from, count > 0);
      } else if constexpr (sizeof(T) == 2) {
        // Masked chunks load from the source's start, because a branch would delay the next load.
        const Chunk chunk = *reinterpret_cast<const Chunk*>(from);
        PM_UNROLL
        for (int i = 0; i < 4; ++i) staged_[pass].word[i] = count > 0 ? chunk.word[i] : 0;
      } else if (source.dtype == DType::kFloat32 && count >= kChunkElements &&
                 is_aligned(from + at)) {
        staged_[pass] = *reinterpret_cast<const Chunk*>(from + at);
      } else {
        PM_UNROLL
        for (int i = 0; i < kChunkElements; ++i) {
          const float value = i < count ? load_element(source.data, at + i, source.dtype) : 0;
          staged_[pass].word[i] = reinterpret_bits<uint32_t>(value);
        }
      }
    }
  }

  PM_DEVICE void finish(T* tile) const {
    if constexpr (!kAsync) {
      PM_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        if (has_chunk(pass)) *destination(tile, pass) = staged_[pass];
      }
    }
  }

 private:
  static constexpr bool kAsync = Mma::kAsyncCopies;

  static PM_DEVICE bool has_chunk(int pass) { return kChunks % kThreads == 0 || row(pass) < kRows; }
  static PM_DEVICE int column(int pass) {
    return (thread_index() + pass * kThreads) % kRowChunks * kChunkElements;
  }
  static PM_DEVICE Chunk* destination(T* tile, int pass) {
    return reinterpret_cast<Chunk*>(tile + row(pass) * kStride + column(pass));
  }

  Chunk staged_[kAsync ? 1 : kPasses];
};

// Calls compute(step, stage) for each step, once the copies of start(step, stage) and finish(stage)
// are complete. Copies that were started before this call complete before the first step. On
// return, the stages' memory is free for other uses.
template <int kStages, class Start, class Finish, class Compute>
PM_DEVICE void run_pipeline(int steps, Start start, Finish finish, Compute compute) {
  static_assert(kStages >= 1);
  constexpr int kAhead = kStages > 1 ? kStages - 1 : 1;
  const auto fill = [&](int step) {
    if (step < steps) {
      start(step, step % kStages);
      finish(step % kStages);
    }
    commit_copies();
  };
  for (int step = 0; step < kAhead; ++step) fill(step);
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<kAhead - 1>();
    barrier();  // this step's tile is complete, and the previous one is no longer being read
    if constexpr (kStages == 1) {
      compute(step, 0);
      barrier();
      fill(step + 1);
    } else {
      const int next = step + kAhead;
      if (next < steps) start(next, next % kStages);
      commit_copies();
      compute(step, step % kStages);
      if (next < steps) finish(next % kStages);
    }
  }
  wait_for_copies<0>();
  barrier();
}

}  // namespace pm::gpu
