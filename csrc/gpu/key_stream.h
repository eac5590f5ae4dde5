// Brings tiles of keys, or of values, to shared memory ahead of their use.
#pragma once

#include "gpu/pipeline.h"
#include "gpu/quantized_cache.h"

namespace pm::gpu {

// One thread's share of the copies. `fetch` starts one: asynchronously where the card can, and
// otherwise into registers, which `land` stores. After a barrier the tile is ready, unless the
// cache has 8 bits. Then the stages hold codes, which `expand` turns into a single tile that
// follows them.
template <class Mma, int kKeys, int kDim, int kThreads, bool kMayBeQuantized>
class KeyStream {
 public:
  using T = typename Mma::T;
  using FloatCopy = TileCopy<Mma, kKeys, kDim, kThreads>;
  static constexpr int kStride = FloatCopy::kStride, kTileBytes = kKeys * kStride * sizeof(T);
  // The codes, as they lie in the cache, and then the scales.
  static constexpr int kCodeBytes = kKeys * kDim, kStageCodeBytes = kCodeBytes + 4 * kKeys;

  static PM_HOST_DEVICE constexpr int bytes(int stages, bool quantized) {
    return kMayBeQuantized && quantized ? stages * kStageCodeBytes + kTileBytes
                                        : stages * kTileBytes;
  }

  PM_DEVICE KeyStream(Source source, int dim, int key_step, int offset, int stages)
      : source_(source), dim_(dim), key_step_(key_step), offset_(offset), stages_(stages) {}

  PM_DEVICE bool quantized() const { return kMayBeQuantized && source_.quantized(); }

  PM_DEVICE T* tile(int stage) const {
    // With one stage, hipcc would otherwise keep the address of every read in a register.
    return reinterpret_cast<T*>(
        shared_memory() +
        opaque(offset_ + (quantized() ? stages_ * kStageCodeBytes : stage * kTileBytes)));
  }

  // Fetches `keys` keys from AttentionProblem::key_index `index` on. What follows them in memory
  // may be NaN, so the rest of the tile gets finite values, which attention multiplies by zero.
  PM_DEVICE void fetch(int stage, int64_t index, int keys) {
    const auto copy = [&](auto... chunk) { start_copy(chunk...); };
    if (quantized()) {
      const QuantizedKey first(source_.data, dim_, index);
      for_each_code_chunk(stage, first.codes, reinterpret_cast<const char*>(first.scale), copy);
    } else if constexpr (sizeof(T) == 2) {
      for_each_chunk(
          stage, static_cast<const char*>(source_.data) + index * (2 * dim_),
          [&](int row) { return minimum(row, keys - 1); }, copy);
    } else {
      floats_.start(tile(stage), source_, dim_, [&](int pass) {
        const int key = FloatCopy::row(pass);
        return key < keys ? (index + key * key_step_) * dim_ : -1;
      });
    }
  }

  PM_DEVICE void land(int stage) {
    if constexpr (!kAsync) {
      const auto store = [&](int i, char* to, const char*, uint32_t, bool) {
        assign(*reinterpret_cast<Chunk*>(to), staged_[i]);
      };
      if (quantized()) {
        for_each_code_chunk(stage, memory(), memory(), store);
      } else if constexpr (sizeof(T) == 2) {
        for_each_chunk(stage, memory(), [](int) { return 0; }, store);
      } else {
        floats_.finish(tile(stage));
      }
      // Tells the compiler that the registers are free until the next fetch.
      PM_UNROLL
      for (Chunk& chunk : staged_) assign(chunk, {});
      if constexpr (sizeof(T) == 4) floats_ = {};
    }
  }

  // The whole block calls this, and it ends with a barrier if there was work to do.
  PM_DEVICE void expand(int stage, int keys) const {
    if (!quantized()) return;
    const char* codes = memory() + stage * kStageCodeBytes;
    expand_codes<kKeys, kDim, kStride, kThreads>(tile(stage), codes,
                                                 reinterpret_cast<const float*>(codes + kCodeBytes),
                                                 source_.quant_mode, dim_, keys);
    barrier();
  }

 protected:
  static constexpr bool kAsync = Mma::kAsyncCopies;
  static constexpr int kChunkBytes = sizeof(Chunk), kRowChunks = kDim / kVec;
  // Eight threads copy 128 bytes of a row, so that most addresses differ only by a constant.
  static constexpr int kRowThreads = max64(8, kThreads / kKeys), kPassRows = kThreads / kRowThreads;
  static constexpr int kRowPasses = kKeys / kPassRows,
                       kColumnPasses = ceil_div(kRowChunks, kRowThreads),
                       kCodePasses = ceil_div(kCodeBytes, kThreads* kChunkBytes);

  PM_DEVICE char* memory() const { return shared_memory() + offset_; }

  // hipcc keeps an array in scratch memory if whole structs are copied to it.
  static PM_DEVICE void assign(Chunk& to, const Chunk& from) {
    PM_UNROLL
    for (int i = 0; i < 4; ++i) to.word[i] = from.word[i];
  }

  PM_DEVICE void start_copy(int i, char* to, const char* start, uint32_t offset, bool wanted) {
    if constexpr (kAsync) {
      copy_async(to, start + offset, wanted);
    } else {
      // A branch would delay the next load, so an unwanted chunk repeats the first.
      assign(staged_[i], *reinterpret_cast<const Chunk*>(start + (wanted ? offset : 0)));
    }
  }

  // These two call visit(i, to, start, offset, wanted) for the thread's i-th chunk.
  template <class SourceRow, class Visit>
  PM_DEVICE void for_each_chunk(int stage, const char* source, SourceRow source_row,
                                Visit visit) const {
    const uint32_t thread = thread_index(), first_row = thread / kRowThreads,
                   first_column = thread % kRowThreads * kChunkBytes;
    char* to = memory() + stage * kTileBytes + first_row * (2 * kStride) + first_column;
    const bool inside = int(first_column) < 2 * dim_;
    source += inside ? first_column : 0;
    PM_UNROLL
    for (int r = 0; r < kRowPasses; ++r) {
      const uint32_t row = source_row(first_row + r * kPassRows);
      const char* start = source + uint64_t{row} * uint32_t(2 * dim_ * key_step_);
      PM_UNROLL
      for (int c = 0; c < kColumnPasses; ++c) {
        const int offset = c * kRowThreads * kChunkBytes;
        if (kRowChunks % kRowThreads && first_column + offset >= 2 * kDim) continue;
        visit(r * kColumnPasses + c, to + r * kPassRows * 2 * kStride + offset, start, offset,
              int(first_column) + offset < 2 * dim_);
      }
    }
  }

  template <class Visit>
  PM_DEVICE void for_each_code_chunk(int stage, const char* codes, const char* scales,
                                     Visit visit) const {
    char* to = memory() + stage * kStageCodeBytes;
    const int first = thread_index() * kChunkBytes;
    PM_UNROLL
    for (int pass = 0; pass < kCodePasses; ++pass) {
      const int offset = first + pass * kThreads * kChunkBytes;
      if (kCodeBytes % (kThreads * kChunkBytes) == 0 || offset < kCodeBytes)
        visit(pass, to + offset, codes, offset, offset < kKeys * dim_);
    }
    if (first < 4 * kKeys) visit(kCodePasses, to + kCodeBytes + first, scales, first, true);
  }

  struct Nothing {};

  Source source_;
  int dim_, key_step_;
  int offset_, stages_;
  Chunk staged_[kAsync ? 1
                       : max64(sizeof(T) == 2 ? kRowPasses * kColumnPasses : 0, kCodePasses + 1)] =
      {};
  std::conditional_t<sizeof(T) == 4, FloatCopy, Nothing> floats_{};
};

}  // namespace pm::gpu
