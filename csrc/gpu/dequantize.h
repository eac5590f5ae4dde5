// Weights and caches of 8 and 4 bits, expanded on their way into shared memory.
#pragma once

#include "gpu/pipeline.h"

namespace pm::gpu {

// A row of a quantised weight is its codes, then its float32 scales, then for 4 bits each group's
// root and zero. Channel i of a word of nibbles is its i-th lowest.
struct CodedRow {
  PM_HOST_DEVICE constexpr CodedRow(WeightFormat weight_format, int64_t inputs)
      : format(weight_format),
        scales(round_up(inputs, kInt4GroupSize) / (is_int4(format) ? 2 : 1)),
        groups(scales + 4 * (is_fp8(format) ? ceil_div(inputs, fp8_group_size(format)) : 1)),
        bytes(round_up(groups + (is_int4(format) ? 2 * ceil_div(inputs, kInt4GroupSize) : 0), 16)) {
  }

  WeightFormat format;
  int32_t scales, groups, bytes;  // offsets
};

// What kRun values are made from. All zeros gives zeros.
struct Codes {
  Words<2> bits;  // for 4 bits: the nibbles, and then the root and the zero
  float scale;
};

PM_DEVICE Codes fetch_codes(const char* row, CodedRow layout, int column) {
  const int scale = layout.format == WeightFormat::kFp8 ? column / 128
                    : is_fp8(layout.format)             ? column / 64
                                                        : 0;
  Codes codes;
  codes.scale = reinterpret_cast<const float*>(row + layout.scales)[scale];
  if (is_int4(layout.format)) {
    codes.bits.word[0] = reinterpret_cast<const uint32_t*>(row)[column / kRun];
    codes.bits.word[1] =
        reinterpret_cast<const uint16_t*>(row + layout.groups)[column / kInt4GroupSize];
  } else {
    codes.bits = reinterpret_cast<const Words<2>*>(row)[column / kRun];
  }
  return codes;
}

// Integers are put into the mantissa of a constant, as converting them is several times slower.
PM_DEVICE Run expand(Codes codes, WeightFormat format) {
  const uint32_t* words = codes.bits.word;
  Run run;
  if (is_int4(format)) {
    const float root = int8_t(words[1]), step = root * root * codes.scale;
    const float zero = 128 + int8_t(words[1] >> 8) / kInt4ZeroSteps;
    PM_UNROLL
    for (int i = 0; i < kRun; ++i) {
      run.value[i] =
          (reinterpret_bits<float>(0x43000000 | (words[0] >> 4 * i & 15) << 16) - zero) * step;
    }
  } else if (is_fp8(format)) {
    // float16 reads these bits as 1/256 of their value. No NaN code is stored with a finite scale.
    PM_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const uint32_t code = words[i / 4] >> i % 4 * 8;
      run.value[i] = from_float16((code & 0x80) << 8 | (code & 0x7f) << 7) * (256 * codes.scale);
    }
  } else {
    PM_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const uint32_t biased = (words[i / 4] ^ 0x80808080) >> i % 4 * 8 & 0xff;
      run.value[i] = (reinterpret_bits<float>(0x4b000000 | biased) - (0x1p23f + 128)) * codes.scale;
    }
  }
  return run;
}

PM_DEVICE uint32_t low_bits(float integer, uint32_t mask) {
  return reinterpret_bits<uint32_t>(integer + kRoundingShift) & mask;
}

// Like Max, but NaN is the largest.
struct Peak {
  PM_DEVICE float operator()(float a, float b) const { return a > b || a != a ? a : b; }
};

// TileCopy for a quantised weight. The codes wait in registers while the last tile is multiplied.
template <class T, int kRows, int kColumns, int kThreads>
class CodedTileCopy {
 public:
  static constexpr int kStride = TileCopy<T, kRows, kColumns, kThreads>::kStride,
                       kElements = kRows * kStride;
  static constexpr int kRowRuns = kColumns / kRun, kPasses = kRows * kRowRuns / kThreads;
  static_assert(kPasses * kThreads == kRows * kRowRuns && kThreads % kRowRuns == 0);

  static PM_DEVICE int row(int pass) { return (thread_index() + pass * kThreads) / kRowRuns; }

  // A row of -1 gives zeros, as do the runs from `inputs` on.
  PM_DEVICE void start(const char* weight, CodedRow layout, const int32_t (&rows)[kPasses],
                       int depth, int inputs) {
    format_ = layout.format;
    wanted_ = 0;
    const bool inside = depth + column() < inputs;
    PM_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      // Read in any case: a branch would hold up the next load.
      held_[pass] = fetch_codes(weight + int64_t{maximum(rows[pass], 0)} * layout.bytes, layout,
                                inside ? depth + column() : 0);
      wanted_ |= (inside && rows[pass] >= 0) << pass;
    }
  }

  PM_DEVICE void finish(T* tile) const {
    PM_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const Codes codes{held_[pass].bits, wanted_ >> pass & 1 ? held_[pass].scale : 0};
      store_aligned_run(tile + row(pass) * kStride + column(), expand(codes, format_));
    }
  }

 private:
  static PM_DEVICE int column() { return thread_index() % kRowRuns * kRun; }

  WeightFormat format_;
  uint32_t wanted_ = 0;
  Codes held_[kPasses];
};

// Where a key of a coded cache is, given its AttentionProblem::key_index.
struct CodedKey {
  PM_DEVICE CodedKey(const void* cache, int width, int64_t index) {
    const int slot = index % kCacheBlockTokens;
    char* block =
        static_cast<char*>(const_cast<void*>(cache)) + (index - slot) * (width + sizeof(float));
    codes = block + slot * width;
    scale = reinterpret_cast<float*>(block + kCacheBlockTokens * width) + slot;
  }
  char* codes;
  float* scale;
};

// Fills a tile with `keys` keys from `first` on, which lie in one block, and with zeros. Nothing is
// held across the products, which need the registers.
template <class T, int kRows, int kColumns, int kThreads>
PM_DEVICE void expand_keys(T* tile, Source cache, int width, int64_t first, int keys) {
  constexpr int kStride = TileCopy<T, kRows, kColumns, kThreads>::kStride;
  constexpr int kRowRuns = kColumns / kRun, kRuns = kRows * kRowRuns, kBatch = kLanes == 32 ? 4 : 2;
  const CodedKey start(cache.data, width, maximum<int64_t>(first, 0));
  PM_NO_UNROLL
  for (int batch = thread_index(); batch < kRuns; batch += kBatch * kThreads) {
    Codes held[kBatch] = {};
    PM_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int key = (batch + i * kThreads) / kRowRuns,
                column = (batch + i * kThreads) % kRowRuns * kRun;
      if (first < 0 || key >= minimum(keys, kRows) || column >= width) continue;
      const char* codes = start.codes + key * width + column;
      held[i].scale = start.scale[key];
      if (sizeof(T) == 2 || width % kRun == 0) {
        held[i].bits = *reinterpret_cast<const Words<2>*>(codes);
      } else {
        PM_UNROLL
        for (int j = 0; j < kRun; ++j)
          held[i].bits.word[j / 4] |=
              column + j < width ? uint32_t{uint8_t(codes[j])} << j % 4 * 8 : 0;
      }
    }
    PM_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int run = batch + i * kThreads;
      if (run >= kRuns) continue;
      const auto format = cache.quant_mode == KvQuantMode::kInt8 ? WeightFormat::kWeightOnlyInt8
                                                                 : WeightFormat::kFp8;
      store_aligned_run(tile + run / kRowRuns * kStride + run % kRowRuns * kRun,
                        expand(held[i], format));
    }
  }
}

}  // namespace pm::gpu
