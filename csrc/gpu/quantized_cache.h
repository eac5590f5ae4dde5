// Reads the keys and values of an 8-bit cache.
#pragma once

#include "gpu/dequantize.h"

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
    const int slot = index % kCacheBlockTokens;
    char* block =
        static_cast<char*>(const_cast<void*>(cache)) + (index - slot) * (head_dim + sizeof(float));
    codes = block + slot * head_dim;
    scale = reinterpret_cast<float*>(block + kCacheBlockTokens * head_dim) + slot;
  }
  char* codes;
  float* scale;
};

// Dequantises `keys` keys of one block, from `first` on, into a tile and zeroes the rest. Unlike
// DequantizingCopy it holds nothing in registers during the GEMMs, which need them all.
template <class T, int kRows, int kColumns, int kThreads>
PM_DEVICE void dequantize_keys(T* tile, Source cache, int head_dim, int64_t first, int keys) {
  constexpr int kStride = kColumns + sizeof(Chunk) / sizeof(T);
  constexpr int kRowVecs = kColumns / kVec, kVecs = kRows * kRowVecs, kBatch = kLanes == 32 ? 4 : 2;
  const QuantizedKey start(cache.data, head_dim, maximum<int64_t>(first, 0));
  PM_NO_UNROLL
  for (int batch = thread_index(); batch < kVecs; batch += kBatch * kThreads) {
    QuantizedVec held[kBatch] = {};
    PM_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int key = (batch + i * kThreads) / kRowVecs,
                column = (batch + i * kThreads) % kRowVecs * kVec;
      if (first < 0 || key >= minimum(keys, kRows) || column >= head_dim) continue;
      const char* codes = start.codes + key * head_dim + column;
      held[i].scale = start.scale[key];
      if (sizeof(T) == 2 || head_dim % kVec == 0) {
        held[i].bits = *reinterpret_cast<const Words<2>*>(codes);
      } else {
        PM_UNROLL
        for (int j = 0; j < kVec; ++j)
          held[i].bits.word[j / 4] |=
              column + j < head_dim ? uint32_t{uint8_t(codes[j])} << j % 4 * 8 : 0;
      }
    }
    PM_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int vec = batch + i * kThreads;
      if (vec >= kVecs) continue;
      const auto format = cache.quant_mode == KvQuantMode::kInt8 ? WeightFormat::kWeightOnlyInt8
                                                                 : WeightFormat::kFp8;
      store_aligned_vec(tile + vec / kRowVecs * kStride + vec % kRowVecs * kVec,
                        dequantize(held[i], format));
    }
  }
}

}  // namespace pm::gpu
