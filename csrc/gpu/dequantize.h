// Dequantises 8-bit and 4-bit weights and KV caches as they are copied to shared memory.
#pragma once

#include "gpu/pipeline.h"

namespace pm::gpu {

// A quantised weight row holds its codes, then its float32 scales, then for 4 bits each group's
// sqrt_step and zero_point. A word of 4-bit codes has channel i in its i-th lowest nibble.
struct QuantizedRow {
  PM_HOST_DEVICE constexpr QuantizedRow(WeightFormat weight_format, int64_t inputs)
      : format(weight_format),
        scales(round_up(inputs, kInt4GroupSize) / (is_int4(format) ? 2 : 1)),
        groups(scales + 4 * (is_fp8(format) ? ceil_div(inputs, fp8_group_size(format)) : 1)),
        bytes(round_up(groups + (is_int4(format) ? 2 * ceil_div(inputs, kInt4GroupSize) : 0), 16)) {
  }

  WeightFormat format;
  int32_t scales, groups, bytes;  // byte offsets of the scales, the group headers and the next row
};

// kVec quantised values and their scale. A zeroed struct dequantises to zeros.
struct QuantizedVec {
  Words<2> bits;  // for 4 bits: the nibbles, then sqrt_step and zero_point
  float scale;
};

PM_DEVICE QuantizedVec load_quantized(const char* row, QuantizedRow layout, int column) {
  const int scale = layout.format == WeightFormat::kFp8 ? column / 128
                    : is_fp8(layout.format)             ? column / 64
                                                        : 0;
  QuantizedVec codes;
  codes.scale = reinterpret_cast<const float*>(row + layout.scales)[scale];
  if (is_int4(layout.format)) {
    codes.bits.word[0] = reinterpret_cast<const uint32_t*>(row)[column / kVec];
    codes.bits.word[1] =
        reinterpret_cast<const uint16_t*>(row + layout.groups)[column / kInt4GroupSize];
  } else {
    codes.bits = reinterpret_cast<const Words<2>*>(row)[column / kVec];
  }
  return codes;
}

// Integers are ORed into a constant's mantissa, which is several times faster than converting them.
PM_DEVICE Vec dequantize(QuantizedVec codes, WeightFormat format) {
  const uint32_t* words = codes.bits.word;
  Vec vec;
  if (is_int4(format)) {
    const float sqrt_step = int8_t(words[1]), step = sqrt_step * sqrt_step * codes.scale;
    const float zero_point = 128 + int8_t(words[1] >> 8) / kInt4ZeroSteps;
    PM_UNROLL
    for (int i = 0; i < kVec; ++i) {
      vec.value[i] =
          (reinterpret_bits<float>(0x43000000 | (words[0] >> 4 * i & 15) << 16) - zero_point) *
          step;
    }
  } else if (is_fp8(format)) {
    // Moving the bits into a float16 divides by 256. A NaN code always comes with a NaN scale.
    PM_UNROLL
    for (int i = 0; i < kVec; ++i) {
      const uint32_t code = words[i / 4] >> i % 4 * 8;
      vec.value[i] = from_float16((code & 0x80) << 8 | (code & 0x7f) << 7) * (256 * codes.scale);
    }
  } else {
    PM_UNROLL
    for (int i = 0; i < kVec; ++i) {
      const uint32_t biased = (words[i / 4] ^ 0x80808080) >> i % 4 * 8 & 0xff;
      vec.value[i] = (reinterpret_bits<float>(0x4b000000 | biased) - (0x1p23f + 128)) * codes.scale;
    }
  }
  return vec;
}

PM_DEVICE uint32_t to_code(float integer, uint32_t mask) {
  return reinterpret_bits<uint32_t>(integer + kRoundingShift) & mask;
}

// Like Max, but returns NaN if either input is NaN.
struct MaxKeepNan {
  PM_DEVICE float operator()(float a, float b) const { return a > b || a != a ? a : b; }
};

// TileCopy for a quantised weight. Codes wait in registers while the previous tile is multiplied.
template <class T, int kRows, int kColumns, int kThreads>
class DequantizingCopy {
 public:
  static constexpr int kStride = TileCopy<T, kRows, kColumns, kThreads>::kStride,
                       kElements = kRows * kStride;
  static constexpr int kRowVecs = kColumns / kVec, kPasses = kRows * kRowVecs / kThreads;
  static_assert(kPasses * kThreads == kRows * kRowVecs && kThreads % kRowVecs == 0);

  static PM_DEVICE int row(int pass) { return (thread_index() + pass * kThreads) / kRowVecs; }

  // A row index of -1 gives zeros, and so do the columns from `inputs` on.
  PM_DEVICE void start(const char* weight, QuantizedRow layout, const int32_t (&rows)[kPasses],
                       int depth, int inputs) {
    format_ = layout.format;
    valid_mask_ = 0;
    const bool inside = depth + column() < inputs;
    PM_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      // Masked rows are loaded too, because a branch would delay the next load.
      staged_[pass] = load_quantized(weight + int64_t{maximum(rows[pass], 0)} * layout.bytes,
                                     layout, inside ? depth + column() : 0);
      valid_mask_ |= (inside && rows[pass] >= 0) << pass;
    }
  }

  PM_DEVICE void finish(T* tile) const {
    PM_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const QuantizedVec codes{staged_[pass].bits,
                               valid_mask_ >> pass & 1 ? staged_[pass].scale : 0};
      store_aligned_vec(tile + row(pass) * kStride + column(), dequantize(codes, format_));
    }
  }

 private:
  static PM_DEVICE int column() { return thread_index() % kRowVecs * kVec; }

  WeightFormat format_;
  uint32_t valid_mask_ = 0;
  QuantizedVec staged_[kPasses];
};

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
  constexpr int kStride = TileCopy<T, kRows, kColumns, kThreads>::kStride;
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
