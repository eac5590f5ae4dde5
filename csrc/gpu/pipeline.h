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

// Copies the 16 bytes at `offset` in `array` to shared memory, or zeros unless `read`.
template <bool kAsync>
struct ChunkCopy {
  PM_DEVICE void start(void* to, const char* array, int64_t offset, bool read) {
    if constexpr (kAsync) return copy_async(to, array + offset, read);
    // A masked chunk loads from the array's start, because a branch would delay the next load.
    const Chunk chunk = *reinterpret_cast<const Chunk*>(array + (read ? offset : 0));
    PM_UNROLL
    for (int i = 0; i < 4; ++i) staged.word[i] = read ? chunk.word[i] : 0;
  }

  PM_DEVICE void finish(void* to) const {
    if constexpr (!kAsync) *static_cast<Chunk*>(to) = staged;
  }

  Chunk staged;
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
      const T* from = static_cast<const T*>(source.data);
      if constexpr (sizeof(T) == 2) {
        copies_[pass].start(destination(tile, pass), reinterpret_cast<const char*>(from),
                            at * sizeof(T), count > 0);
      } else if (source.dtype == DType::kFloat32 && count >= kChunkElements &&
                 is_aligned(from + at)) {
        copies_[pass].staged = *reinterpret_cast<const Chunk*>(from + at);
      } else {
        PM_UNROLL
        for (int i = 0; i < kChunkElements; ++i) {
          const float value = i < count ? load_element(source.data, at + i, source.dtype) : 0;
          copies_[pass].staged.word[i] = reinterpret_bits<uint32_t>(value);
        }
      }
    }
  }

  PM_DEVICE void finish(T* tile) const {
    PM_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (has_chunk(pass)) copies_[pass].finish(destination(tile, pass));
    }
  }

 private:
  static PM_DEVICE bool has_chunk(int pass) { return kChunks % kThreads == 0 || row(pass) < kRows; }
  static PM_DEVICE int column(int pass) {
    return (thread_index() + pass * kThreads) % kRowChunks * kChunkElements;
  }
  static PM_DEVICE Chunk* destination(T* tile, int pass) {
    return reinterpret_cast<Chunk*>(tile + row(pass) * kStride + column(pass));
  }

  ChunkCopy<Mma::kAsyncCopies> copies_[kPasses];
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
  for (int step = 0, stage = 0, next_stage = kAhead; step < steps; ++step) {
    wait_for_copies<kAhead - 1>();
    barrier();  // this step's tile is complete, and the previous one is no longer being read
    if constexpr (kStages == 1) {
      compute(step, 0);
      barrier();
      fill(step + 1);
    } else {
      const int next = step + kAhead;
      if (next < steps) start(next, next_stage);
      commit_copies();
      compute(step, stage);
      if (next < steps) finish(next_stage);
      next_stage = stage;
      stage = stage + 1 < kStages ? stage + 1 : 0;
    }
  }
  wait_for_copies<0>();
  barrier();
}

}  // namespace pm::gpu
