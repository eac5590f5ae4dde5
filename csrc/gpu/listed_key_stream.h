// A KeyStream for sparse MLA, whose tiles gather their keys from all over the cache.
#pragma once

#include "gpu/attention_problem.h"
#include "gpu/key_stream.h"

namespace pm::gpu {

// Each lane holds the index of one key, which it reads a tile ahead so that no copy waits for it.
// With 16-bit tiles, a row of codes must be whole chunks.
template <class Mma, int kKeys, int kDim, int kThreads, bool kMayBeQuantized>
class ListedKeyStream : public KeyStream<Mma, kKeys, kDim, kThreads, kMayBeQuantized> {
  using Base = KeyStream<Mma, kKeys, kDim, kThreads, kMayBeQuantized>;
  static constexpr bool kFloats = sizeof(typename Mma::T) == 4;
  static_assert(kKeys <= kLanes && Base::kCodeBytes % (kLanes * sizeof(Chunk)) == 0,
                "whole warps must take part in the shuffles");

 public:
  using Base::Base;

  // The tiles that are fetched must follow each other in the list, from `entry` on.
  PM_DEVICE void start(const KeyList& list, int64_t entry) {
    next_index_ = list.indices[entry + lane_index() % kKeys];
  }

  PM_DEVICE void fetch(int stage, const KeyList& list, int64_t entry) {
    const int32_t own_index = next_index_, dim = this->dim_;
    start(list, entry + kKeys);
    const auto index_of = [&](int key) { return shuffle(own_index, key); };
    const char* const cache = static_cast<const char*>(this->source_.data);
    if constexpr (kFloats) {
      fetched_ = {list.indices + entry, list.scales + (this->quantized() ? entry : 0)};
      if (this->quantized()) return;
      this->floats_.start(this->tile(stage), this->source_, dim, [&](int pass) {
        return int64_t{fetched_.indices[Base::FloatCopy::row(pass)]} * dim;
      });
    } else if (this->quantized()) {
      const auto copy = [&](int i, char* to, const char* start, uint32_t offset, bool wanted) {
        if (i == Base::kCodePasses) return this->start_copy(i, to, start, offset, wanted);
        const uint32_t key = offset / dim;
        this->start_copy(i, to, QuantizedKey(cache, dim, index_of(key % kKeys)).codes,
                         offset - key * dim, wanted);
      };
      this->for_each_code_chunk(stage, cache, reinterpret_cast<char*>(list.scales + entry), copy);
    } else {
      this->for_each_chunk(stage, cache, index_of,
                           [&](auto... chunk) { this->start_copy(chunk...); });
    }
  }

  // The float kernels take rows of any width, so they copy codes one at a time.
  PM_DEVICE void land(int stage) {
    if (!kFloats || !this->quantized()) return Base::land(stage);
    char* const codes = this->memory() + stage * Base::kStageCodeBytes;
    const int dim = this->dim_;
    PM_NO_UNROLL
    for (int i = thread_index(); i < kKeys * dim; i += kThreads)
      codes[i] = QuantizedKey(this->source_.data, dim, fetched_.indices[i / dim]).codes[i % dim];
    if (thread_index() < kKeys)
      reinterpret_cast<float*>(codes + Base::kCodeBytes)[thread_index()] =
          fetched_.scales[thread_index()];
  }

 private:
  int32_t next_index_ = 0;
  KeyList fetched_{};
};

}  // namespace pm::gpu
