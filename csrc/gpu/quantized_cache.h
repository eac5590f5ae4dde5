// Reads the keys and values of an 8-bit cache.
#pragma once

#include "gpu/packed.h"
#include "gpu/reduce.h"

namespace pm::gpu {

// The orthonormal transform of int8 keys, which is its own inverse, on each `size` channels of x in
// shared memory. The block is one warp. A lane writes x[lane + i * kLanes] before, and reads after.
PM_DEVICE void hadamard_transform(float* x, int dim, int size) {
  const float norm = 1 / sqrtf(size);
  for (int i = lane_index(); i < dim; i += kLanes) x[i] *= norm;
  for (int half = 1; half < size; half *= 2) {
    barrier();
    for (int pair = lane_index(); pair < dim / 2; pair += kLanes) {
      float* low = x + 2 * pair - (pair & (half - 1));
      const float sum = low[0] + low[half];
      low[half] = low[0] - low[half];
      low[0] = sum;
    }
  }
  barrier();
}

// Locates a key or value of a quantised cache, given its AttentionProblem::key_index.
struct QuantizedKey {
  PM_DEVICE QuantizedKey(const void* cache, int head_dim, int64_t index) {
    const int slot = uint64_t(index) % kCacheBlockTokens;
    char* block =
        static_cast<char*>(const_cast<void*>(cache)) + (index - slot) * (head_dim + sizeof(float));
    codes = block + slot * head_dim;
    scale = reinterpret_cast<float*>(block + kCacheBlockTokens * head_dim) + slot;
  }
  char* codes;
  float* scale;
};

// Returns codes 2i and 2i + 1 of `quad`, exactly, divided by kCodeDivisor. That leaves the largest
// below 2, so that a scale times the divisor is a float16 of about its values' own size.
template <KvQuantMode kMode>
inline constexpr float kCodeDivisor = kMode == KvQuantMode::kInt8 ? 64 : kE4M3Factor<Float16>;

template <KvQuantMode kMode>
PM_DEVICE Pair code_pair(uint32_t quad, int i) {
  if (kMode == KvQuantMode::kE4M3) return e4m3_pair<Float16>(quad, i);
  constexpr Pair kOneOver64 = 0x24002400, kMinus18 = 0xcc80cc80;  // 18 is (1024 + 128) / 64
  return fma_pair<Float16>(spread_bytes(quad ^ 0x80808080, i, kFloat16IntegerByte), kOneOver64,
                           kMinus18);
}

// Expands `keys` rows of `dim` codes into a tile, and zeroes its other rows. Its columns past `dim`
// are finite unless the key's scale is NaN. All of these are in shared memory.
template <int kKeys, int kDim, int kStride, int kThreads, KvQuantMode kMode, class T>
PM_DEVICE void expand_codes(T* tile, const char* codes, const float* scales, int dim, int keys) {
  const auto scale_of = [&](int key) { return key < keys ? scales[key] * kCodeDivisor<kMode> : 0; };
  if constexpr (sizeof(T) == 4) {
    PM_NO_UNROLL
    for (uint32_t i = thread_index(); i < kKeys * kDim; i += kThreads) {
      const int key = i / kDim, column = i % kDim;
      tile[key * kStride + column] =
          from_float16(code_pair<kMode>(uint8_t(codes[key * dim + column]), 0)) * scale_of(key);
    }
  } else {
    // A batch's loads overlap, and fit the registers that attention leaves.
    constexpr int kRowVecs = kDim / kVec, kVecs = kKeys * kRowVecs;
    constexpr int kPasses = ceil_div(kVecs, kThreads),
                  kBatch = kPasses % 4 ? (kPasses % 3 ? 1 : 3) : 4;
    PM_NO_UNROLL
    for (uint32_t first = thread_index(); first < kVecs; first += kBatch * kThreads) {
      const auto key = [&](int i) {
        return kThreads % kRowVecs ? (first + i * kThreads) / kRowVecs
                                   : first / kRowVecs + i * kThreads / kRowVecs;
      };
      const auto column = [&](int i) {
        return (first + i * kThreads % kRowVecs) % kRowVecs * kVec;
      };
      Words<2> quads[kBatch];
      float scale[kBatch];
      PM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        quads[i] = *reinterpret_cast<const Words<2>*>(codes + key(i) * dim + column(i));
        scale[i] = scale_of(key(i));
      }
      PM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        Chunk pairs;
        PM_UNROLL
        for (int j = 0; j < 4; ++j)
          pairs.word[j] =
              fma_pair<T>(code_pair<kMode>(quads[i].word[j / 2], j % 2), pair_of<T>(scale[i]), 0);
        *reinterpret_cast<Chunk*>(tile + key(i) * kStride + column(i)) = pairs;
      }
    }
    static_assert(kBatch == 1 || kVecs % kThreads == 0);
  }
}

template <int kKeys, int kDim, int kStride, int kThreads, class T>
PM_DEVICE void expand_codes(T* tile, const char* codes, const float* scales, KvQuantMode mode,
                            int dim, int keys) {
  if (mode == KvQuantMode::kInt8) {
    expand_codes<kKeys, kDim, kStride, kThreads, KvQuantMode::kInt8>(tile, codes, scales, dim,
                                                                     keys);
  } else {
    expand_codes<kKeys, kDim, kStride, kThreads, KvQuantMode::kE4M3>(tile, codes, scales, dim,
                                                                     keys);
  }
}

}  // namespace pm::gpu
