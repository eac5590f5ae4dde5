// Dequantises 8-bit and 4-bit weights as they are copied to shared memory.
#pragma once

#include "gpu/pipeline.h"

namespace pm::gpu {

// A quantised weight row holds its codes, then the floats of each block, then the bytes of each
// group. Groupwise codes are in the units of common/weight_formats.h. In the other 4-bit format,
// a word has channel i in its i-th lowest nibble.
struct QuantizedRow {
  QuantizedRow() = default;
  PM_HOST_DEVICE explicit QuantizedRow(const Weight& w) : format(w.format), groupwise(w.groupwise) {
    const ScaleCounts counts = scale_counts(w);
    const int bits =
        is_groupwise(format) ? code_bits(groupwise.codes) : traits_of(format).code_bits;
    block_bytes = counts.block_floats * element_bytes(groupwise.scale_dtype);
    group_bytes = counts.group_bytes;
    scales = ceil_div(code_count(w), kUnitCodes) * bits * 4;
    groups = scales + counts.blocks * block_bytes;
    bytes = round_up(groups + counts.groups * group_bytes, 16);
  }

  WeightFormat format;
  Groupwise groupwise;
  int32_t block_bytes, group_bytes;
  int32_t scales, groups, bytes;  // byte offsets of the blocks, the groups and the next row
};

// kVec quantised values and their scale. With a zero scale, they dequantise to zeros.
struct QuantizedVec {
  Words<2> bits;  // for weight_only_int4: the nibbles, then sqrt_step and zero_point
  float scale;    // for a groupwise weight: the bits of the block's scale and minimum
  uint32_t group_bytes;
};

// Reads a value of 4, 2 or 1 bytes.
PM_DEVICE uint32_t load_field(const char* at, int bytes) {
  return bytes == 4   ? *reinterpret_cast<const uint32_t*>(at)
         : bytes == 2 ? *reinterpret_cast<const uint16_t*>(at)
                      : uint8_t(*at);
}

PM_DEVICE QuantizedVec load_groupwise(const char* row, const QuantizedRow& layout,
                                      uint32_t column) {
  const Groupwise& g = layout.groupwise;
  const int bits = code_bits(g.codes), quad = column % kUnitCodes / 4;
  const uint32_t* unit = reinterpret_cast<const uint32_t*>(row) + column / kUnitCodes * bits;
  QuantizedVec codes;
  codes.bits.word[0] = unit[low_word(bits, quad)];
  codes.bits.word[1] =
      unit[bits == 5 || bits == 6 ? high_word(bits, quad) : low_word(bits, quad + 1)];
  codes.scale = reinterpret_bits<float>(
      load_field(row + layout.scales + column / g.block * layout.block_bytes, layout.block_bytes));
  codes.group_bytes = !layout.group_bytes
                          ? 0
                          : load_field(row + layout.groups + column / g.group * layout.group_bytes,
                                       layout.group_bytes);
  return codes;
}

PM_DEVICE QuantizedVec load_quantized(const char* row, const QuantizedRow& layout, int column) {
  if (is_groupwise(layout.format)) return load_groupwise(row, layout, column);
  const int scale = layout.format == WeightFormat::kFp8 ? column / 128
                    : is_fp8(layout.format)             ? column / 64
                                                        : 0;
  QuantizedVec codes{};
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

// Moving the bits into a float16 divides by 256.
PM_DEVICE float e4m3_div256(uint32_t code) {
  return from_float16((code & 0x80) << 8 | (code & 0x7f) << 7);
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
    // A NaN code always comes with a NaN scale.
    PM_UNROLL
    for (int i = 0; i < kVec; ++i)
      vec.value[i] = e4m3_div256(words[i / 4] >> i % 4 * 8) * (256 * codes.scale);
  } else {
    PM_UNROLL
    for (int i = 0; i < kVec; ++i) {
      const uint32_t biased = (words[i / 4] ^ 0x80808080) >> i % 4 * 8 & 0xff;
      vec.value[i] = (reinterpret_bits<float>(0x4b000000 | biased) - (0x1p23f + 128)) * codes.scale;
    }
  }
  return vec;
}

PM_DEVICE Vec dequantize_groupwise(QuantizedVec codes, const QuantizedRow& layout, int column) {
  const Groupwise& g = layout.groupwise;
  const uint32_t floats = reinterpret_bits<uint32_t>(codes.scale);
  float scale = unpack(&floats, 0, g.scale_dtype);
  if (g.multipliers == GroupMultipliers::kInt8) scale *= int8_t(codes.group_bytes);
  if (g.multipliers == GroupMultipliers::kE4M3) scale *= 256 * e4m3_div256(codes.group_bytes);
  const float offset_code = int8_t(codes.group_bytes >> (layout.group_bytes == 2 ? 8 : 0));
  const float origin =
      0x1p23f + g.bias + (g.offsets == GroupOffsets::kZeroPoints ? offset_code : 0);
  const uint32_t high_half = floats >> 16;
  const float minimum =
      g.offsets == GroupOffsets::kMinimums ? unpack(&high_half, 0, g.scale_dtype) * offset_code : 0;
  const int bits = code_bits(g.codes), first_quad = column % kUnitCodes / 4;
  // Choosing between the array's elements themselves makes hipcc copy it to scratch memory.
  const uint32_t first = codes.bits.word[0], second = codes.bits.word[1];
  Vec vec;
  PM_UNROLL
  for (int half = 0; half < 2; ++half) {
    const uint32_t quad =
        unpack_quad(bits, first_quad + half, bits == 8 && half ? second : first, second);
    PM_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t level = biased_level(g.codes, quad >> 8 * i & 0xff);
      vec.value[4 * half + i] =
          (reinterpret_bits<float>(0x4b000000 | level) - origin) * scale - minimum;
    }
  }
  return vec;
}

// `column` is the one that load_quantized was given, or differs from it by whole units.
PM_DEVICE Vec dequantize(QuantizedVec codes, const QuantizedRow& layout, int column) {
  return is_groupwise(layout.format) ? dequantize_groupwise(codes, layout, column)
                                     : dequantize(codes, layout.format);
}

// Reads kVec weights of the first matrix, in the order in which they are stored.
PM_DEVICE Vec load_weights(const Weight& w, int64_t row, int64_t column) {
  if (!is_quantized(w.format))
    return load_vec(w.data, row * w.inputs + column, float_type(w.format), w.inputs - column);
  const QuantizedRow layout(w);
  return dequantize(
      load_quantized(static_cast<const char*>(w.data) + row * layout.bytes, layout, column), layout,
      column);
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
  static constexpr int kStride = kColumns + sizeof(Chunk) / sizeof(T), kElements = kRows * kStride;
  static constexpr int kRowVecs = kColumns / kVec, kPasses = kRows * kRowVecs / kThreads;
  static_assert(kPasses * kThreads == kRows * kRowVecs && kThreads % kRowVecs == 0);
  static_assert(kColumns % kUnitCodes == 0);

  static PM_DEVICE int row(int pass) { return (thread_index() + pass * kThreads) / kRowVecs; }

  // A row index of -1 gives zeros, and so do the columns from `inputs` on.
  PM_DEVICE void start(const char* weight, const QuantizedRow& layout,
                       const int32_t (&rows)[kPasses], int depth, int inputs) {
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

  PM_DEVICE void finish(T* tile, const QuantizedRow& layout) const {
    PM_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      QuantizedVec codes = staged_[pass];
      if (!(valid_mask_ >> pass & 1)) codes.scale = 0;
      store_aligned_vec(tile + row(pass) * kStride + column(), dequantize(codes, layout, column()));
    }
  }

 private:
  static PM_DEVICE int column() { return thread_index() % kRowVecs * kVec; }

  uint32_t valid_mask_ = 0;
  QuantizedVec staged_[kPasses];
};

}  // namespace pm::gpu
