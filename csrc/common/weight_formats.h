// The traits of each weight format, and what all back ends share of the groupwise format.
#pragma once

#include "common/support.h"

namespace PM_SCOPE {

constexpr int kHadamardSize = 64;
constexpr int kInt4GroupSize = 32;

struct FormatTraits {
  const char* name;
  int code_bits;  // 0 for floats; the groupwise format has its own number
  // Both weights and activations go through a Hadamard transform, and activations become int8.
  bool hadamard;
  int fp8_group;  // the inputs that share a scale, if the codes are E4M3
};

constexpr int kFormatCount = int(WeightFormat::kGroupwise) + 1;

PM_HOST_DEVICE constexpr FormatTraits traits_of(WeightFormat format) {
  // clang-format off
  switch (format) {
    case WeightFormat::kFloat32:        return {"float32",          0, false, 0};
    case WeightFormat::kFloat16:        return {"float16",          0, false, 0};
    case WeightFormat::kBFloat16:       return {"bfloat16",         0, false, 0};
    case WeightFormat::kA8W8:           return {"a8w8",             8, true,  0};
    case WeightFormat::kA8W4:           return {"a8w4",             4, true,  0};
    case WeightFormat::kWeightOnlyInt8: return {"weight_only_int8", 8, false, 0};
    case WeightFormat::kWeightOnlyInt4: return {"weight_only_int4", 4, false, 0};
    case WeightFormat::kFp8:            return {"fp8",              8, false, 128};
    case WeightFormat::kFp8By64:        return {"fp8_by_64",        8, false, 64};
    default:                            return {"groupwise",       -1, false, 0};
  }
  // clang-format on
}

PM_HOST_DEVICE constexpr bool is_quantized(WeightFormat f) { return traits_of(f).code_bits != 0; }
PM_HOST_DEVICE constexpr bool is_int4(WeightFormat f) { return traits_of(f).code_bits == 4; }
PM_HOST_DEVICE constexpr bool uses_hadamard(WeightFormat f) { return traits_of(f).hadamard; }
PM_HOST_DEVICE constexpr int fp8_group_size(WeightFormat f) { return traits_of(f).fp8_group; }
PM_HOST_DEVICE constexpr bool is_fp8(WeightFormat f) { return fp8_group_size(f) > 0; }
PM_HOST_DEVICE constexpr bool is_groupwise(WeightFormat f) { return f == WeightFormat::kGroupwise; }

PM_HOST_DEVICE constexpr DType float_type(WeightFormat format) {
  return format == WeightFormat::kFloat16    ? DType::kFloat16
         : format == WeightFormat::kBFloat16 ? DType::kBFloat16
                                             : DType::kFloat32;
}

PM_HOST_DEVICE constexpr bool is_reordered(const Weight& w) { return w.groupwise.slots > 0; }

PM_HOST_DEVICE constexpr bool has_int8_activations(const Weight& w) {
  return uses_hadamard(w.format) || w.groupwise.int8_activations;
}

// The number of codes in a row.
PM_HOST_DEVICE constexpr int64_t code_count(const Weight& w) {
  return uses_hadamard(w.format) ? round_up(w.inputs, kHadamardSize)
         : is_reordered(w)       ? w.groupwise.slots
                                 : w.inputs;
}

// A quantised row has `block_floats` values for each block, and `group_bytes` for each group.
struct ScaleCounts {
  int64_t blocks, block_floats, groups, group_bytes;
};

PM_HOST_DEVICE constexpr ScaleCounts scale_counts(const Groupwise& g, int64_t codes) {
  return {ceil_div(codes, g.block), g.offsets == GroupOffsets::kMinimums ? 2 : 1,
          ceil_div(codes, g.group),
          (g.multipliers != GroupMultipliers::kNone) + (g.offsets != GroupOffsets::kNone)};
}

PM_HOST_DEVICE constexpr ScaleCounts scale_counts(const Weight& w) {
  if (is_groupwise(w.format)) return scale_counts(w.groupwise, code_count(w));
  return {is_fp8(w.format) ? ceil_div(w.inputs, fp8_group_size(w.format)) : 1, 1,
          ceil_div(code_count(w), kInt4GroupSize), is_int4(w.format) ? 2 : 0};
}

// One source row of a PackArgs that has scales.
struct CodedRow {
  PM_HOST_DEVICE CodedRow(const PackArgs& a, int64_t row)
      : counts(scale_counts(a.weight)),
        codes(static_cast<const uint8_t*>(a.source) + row * code_count(a.weight)),
        scales(a.scales + row * counts.blocks * counts.block_floats),
        group_bytes(a.group_bytes + row * counts.groups * counts.group_bytes) {}
  ScaleCounts counts;
  const uint8_t* codes;
  const float* scales;
  const uint8_t* group_bytes;
};

// Groupwise codes are stored in units of 32. A unit of b-bit codes takes b words. With fewer than
// 8 bits, word i < 4 has the low nibbles of codes 8i to 8i + 3 and, above those, of the next four.
// The remaining words have the codes' higher bits.
constexpr int kUnitCodes = 32, kUnitQuads = kUnitCodes / 4;

PM_HOST_DEVICE constexpr int code_bits(CodeType type) {
  return type == CodeType::kUint5   ? 5
         : type == CodeType::kUint6 ? 6
         : type == CodeType::kUint8 ? 8
                                    : 4;
}

// A quad is four consecutive codes. These are the two words of a unit that hold its bits.
PM_HOST_DEVICE constexpr int low_word(int bits, int quad) { return bits == 8 ? quad : quad / 2; }
PM_HOST_DEVICE constexpr int high_word(int bits, int quad) {
  return 4 + (bits == 6 ? quad / 4 : 0);
}
PM_HOST_DEVICE constexpr int high_shift(int bits, int quad) { return quad * (bits - 4) % 8; }

// Returns a quad with one code in each byte. U is uint32_t, or a vector of them.
template <class U>
PM_HOST_DEVICE inline __attribute__((always_inline)) U unpack_quad(int bits, int quad, U low,
                                                                   U high) {
  if (bits == 8) return low;
  const U nibbles = low >> quad % 2 * 4 & 0x0f0f0f0f;
  const int shift = high_shift(bits, quad) - 4;
  const uint32_t mask = ((1 << bits) - 16) * 0x01010101;
  return bits == 4 ? nibbles : nibbles | ((shift < 0 ? high << -shift : high >> shift) & mask);
}

// Packs min(count, kUnitCodes) codes, and zeros for the rest, into `bits` words.
PM_HOST_DEVICE inline __attribute__((always_inline)) void pack_unit(const uint8_t* codes,
                                                                    int64_t count, int bits,
                                                                    uint32_t (&words)[8]) {
  uint32_t quads[kUnitQuads] = {};
  if (count >= kUnitCodes) {
    __builtin_memcpy(quads, codes, kUnitCodes);
  } else {
    for (int i = 0; i < count; ++i) quads[i / 4] |= uint32_t{codes[i]} << i % 4 * 8;
  }
  for (int i = 0; i < 8; ++i) words[i] = bits == 8 ? quads[i] : 0;
  if (bits == 8) return;
  PM_UNROLL
  for (int quad = 0; quad < kUnitQuads; ++quad) {
    words[quad / 2] |= (quads[quad] & 0x0f0f0f0f) << quad % 2 * 4;
    const uint32_t high = quads[quad] >> 4 & ((1 << (bits - 4)) - 1) * 0x01010101;
    words[high_word(bits, quad)] |= high << high_shift(bits, quad);
  }
}

// The 16 levels of a 4-bit type with a table, as bytes with the table's bias added.
struct LevelTable {
  constexpr LevelTable(int bias, const int (&levels)[16]) : bias(bias) {
    for (int i = 0; i < 16; ++i) (i < 8 ? low : high) |= uint64_t(levels[i] + bias) << i % 8 * 8;
  }
  int bias;
  uint64_t low = 0, high = 0;
};
constexpr LevelTable kE2M1Levels(12, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12});
constexpr LevelTable kIq4NlLevels(128, {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53,
                                        69, 89, 113});

// Returns a code's level plus Groupwise::bias.
PM_HOST_DEVICE constexpr uint32_t biased_level(CodeType type, uint32_t code) {
  const uint64_t half = type == CodeType::kE2M1 ? (code < 8 ? kE2M1Levels.low : kE2M1Levels.high)
                                                : (code < 8 ? kIq4NlLevels.low : kIq4NlLevels.high);
  return type == CodeType::kE2M1 || type == CodeType::kIq4Nl ? half >> code % 8 * 8 & 0xff : code;
}

}  // namespace PM_SCOPE
