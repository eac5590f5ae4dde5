// The traits by which the decode GEMMs expand each format's codes in registers.
//
//   kBits      the size of a code. A unit of 32 codes takes kBits words.
//   kSpan      the consecutive codes that are known to share a scale
//   load       reads the fields that hold the scale of a row's column
//   scale_of   turns them into a Scale
//   expand     returns codes 2i and 2i + 1 of a unit as weights, times kWeightFactor
//   row_scale  a factor of the whole row, which is left for the float32 sums
#pragma once

#include "gpu/dequantize.h"
#include "gpu/packed.h"

namespace pm::gpu {

// Read as a bfloat16, a byte is its value times 2^-133, so one FMA turns it into a weight. The
// step has to stay finite, so the weights come out too small by a factor that the sums make up for.
// float16 lacks the range for this, and takes a second FMA to subtract 1024.
template <class T>
inline constexpr float kWeightFactor = kIsBFloat16<T> ? 0x1p-37f : 1;
constexpr float kBFloat16StepFactor = 0x1p96f;

struct Scale {
  Pair step, offset;
};

// The Scale of weight = (code - middle_code) * step + middle. Anchoring it at the middle code
// halves the error that rounding the step causes.
template <class T>
PM_DEVICE Scale affine_scale(float step, float middle, float middle_code) {
  if constexpr (!kIsBFloat16<T>) return {pair_of<T>(step), pair_of<T>(middle)};
  const Pair steps = pair_of<T>(step * kBFloat16StepFactor);
  const float to_weight = middle_code * (kWeightFactor<T> / kBFloat16StepFactor);
  return {steps, pair_of<T>(middle * kWeightFactor<T> - unpack(&steps, 1, kDType<T>) * to_weight)};
}

// `codes` has Codes::integer_byte in its high bytes, and `minus_middle` is the float16 that centres
// them.
template <class T>
PM_DEVICE Pair to_weights(Pair codes, Pair minus_middle, Scale scale) {
  if constexpr (!kIsBFloat16<T>) codes = fma_float16_pair(codes, kFloat16Ones, minus_middle);
  return fma_pair<T>(codes, scale.step, scale.offset);
}

// A high nibble that is masked and not shifted is 16 times its code. bfloat16 divides the step by
// 16 for it. float16 makes it 64 + code, where a low nibble is 1024 + code: this high byte has the
// bits of both, and the mask that picks the nibble also picks those.
constexpr uint32_t kNibbleByte = 0x74;

// Returns the weights of one nibble of each of the two bytes of `word` that `selector` picks. The
// middle code is 8.
template <class T>
PM_DEVICE Pair nibble_weights(uint32_t word, uint32_t selector, bool first_is_high,
                              bool second_is_high, uint32_t nibble_byte, Scale scale) {
  const auto by_nibble = [&](uint32_t low, uint32_t high) {
    return (first_is_high ? high : low) | (second_is_high ? high : low) << 16;
  };
  if (kIsBFloat16<T> && second_is_high)
    scale.step = fma_pair<T>(scale.step, by_nibble(0x3f80, 0x3d80), 0);  // 1 and 1/16
  const Pair bytes = permute_bytes(word, kIsBFloat16<T> ? 0 : nibble_byte, selector);
  return to_weights<T>(bytes & by_nibble(0x640f, 0x54f0), by_nibble(0xe408, 0xd480),
                       scale);  // -1032 and -72
}

// A shift would take nvcc one more instruction.
PM_DEVICE float second_byte(uint32_t word) { return int8_t(permute_bytes(word, 0, 1)); }

PM_DEVICE uint32_t load_word(const char* row, uint32_t offset) {
  return reinterpret_cast<const uint32_t*>(row)[offset / 4];
}

// What a format has unless it says otherwise.
struct Codes {
  static constexpr int kSpan = kUnitCodes;
  struct Fields {};

  explicit Codes(const QuantizedRow& layout) : scales(layout.scales), groups(layout.groups) {}

  PM_DEVICE Fields load(const char*, uint32_t) const { return {}; }
  template <class T>
  PM_DEVICE Scale scale_of(Fields, uint32_t) const {
    return {};
  }
  template <class T>
  PM_DEVICE float row_scale(const char*) const {
    return 1 / kWeightFactor<T>;
  }

  template <class T>
  PM_DEVICE uint32_t integer_byte() const {
    return kIsBFloat16<T> ? 0 : float16_byte;
  }

  PM_DEVICE float first_scale(const char* row) const {
    return reinterpret_bits<float>(load_word(row, scales));
  }

  uint32_t scales, groups;
  // These are not constants because an instruction has room for only one, and nvcc would then load
  // the selector into a register for every pair.
  uint32_t nibble_byte = kNibbleByte, float16_byte = kFloat16IntegerByte;
};

// A weight that has the operands' type already.
struct FloatCodes : Codes {
  static constexpr int kBits = 16;
  using Codes::Codes;

  template <class T>
  PM_DEVICE Pair expand(const uint32_t* unit, int i, Scale) const {
    return unit[i];
  }
  template <class T>
  PM_DEVICE float row_scale(const char*) const {
    return 1;
  }
};

struct Int8Codes : Codes {
  static constexpr int kBits = 8;
  using Codes::Codes;

  template <class T>
  PM_DEVICE Pair expand(const uint32_t* unit, int i, Scale) const {
    if constexpr (!kIsBFloat16<T>) return int8_to_float16_pair(unit[i / 2], i % 2);
    constexpr Scale kCentre{0x6f806f80, 0xb080b080};  // 2^96, and -128 * 2^-37
    return to_weights<T>(spread_bytes(unit[i / 2] ^ 0x80808080, i % 2, 0), 0, kCentre);
  }
  template <class T>
  PM_DEVICE float row_scale(const char* row) const {
    return first_scale(row) / kWeightFactor<T>;
  }
};

// A byte holds two consecutive codes.
struct Int4Codes : Codes {
  static constexpr int kBits = 4;
  // A step of up to 127^2 times a code would overflow float16.
  static constexpr float kStepDivisor = 8;
  using Fields = uint32_t;
  using Codes::Codes;

  PM_DEVICE Fields load(const char* row, uint32_t column) const {
    Fields header = reinterpret_cast<const uint16_t*>(row + groups)[column / kInt4GroupSize];
    keep_in_registers(header);  // as 32 bits, which the load gives anyway
    return header;
  }

  template <class T>
  PM_DEVICE Scale scale_of(Fields header, uint32_t) const {
    const float sqrt_step = int8_t(header), step = sqrt_step * (1 / kStepDivisor) * sqrt_step;
    return affine_scale<T>(step, (8 - second_byte(header) * (1 / kInt4ZeroSteps)) * step, 8);
  }

  template <class T>
  PM_DEVICE Pair expand(const uint32_t* unit, int i, Scale scale) const {
    return nibble_weights<T>(unit[i / 4], 0x4040 + i % 4 * 0x101, false, true, nibble_byte, scale);
  }

  template <class T>
  PM_DEVICE float row_scale(const char* row) const {
    return first_scale(row) * (kStepDivisor / kWeightFactor<T>);
  }
};

struct Fp8Codes : Codes {
  static constexpr int kBits = 8;
  using Fields = uint32_t;

  explicit Fp8Codes(const QuantizedRow& layout)
      : Codes(layout), group_shift(__builtin_ctz(fp8_group_size(layout.format))) {}

  PM_DEVICE Fields load(const char* row, uint32_t column) const {
    return reinterpret_cast<const uint32_t*>(row)[scales / 4 + (column >> group_shift)];
  }
  template <class T>
  PM_DEVICE Scale scale_of(Fields bits, uint32_t) const {
    return {pair_of<T>(reinterpret_bits<float>(bits) * (kE4M3Factor<T> * kWeightFactor<T>)), 0};
  }
  template <class T>
  PM_DEVICE Pair expand(const uint32_t* unit, int i, Scale scale) const {
    return fma_pair<T>(e4m3_pair<T>(unit[i / 2], i % 2), scale.step, 0);
  }

  int group_shift;
};

// The doubled magnitudes of E2M1 as bytes, and then as the high bytes of float16.
constexpr Chunk kE2M1Magnitudes{{0x03020100, 0x0c080604, 0x42403c00, 0x4a484644}};
constexpr Chunk kIq4NlBytes{{uint32_t(kIq4NlLevels.low), uint32_t(kIq4NlLevels.low >> 32),
                             uint32_t(kIq4NlLevels.high), uint32_t(kIq4NlLevels.high >> 32)}};

// Returns the doubled E2M1 values of the low or the high nibbles of bytes 2i and 2i + 1.
template <class T>
PM_DEVICE Pair e2m1_pair(uint32_t word, bool is_high, int i, const uint32_t* table) {
  const uint32_t indices = word & 0x77777777, signs = (is_high ? word : word << 4) & 0x80808080;
  if constexpr (kIsBFloat16<T>) {
    const uint32_t magnitudes = permute_bytes(table[0], table[1], indices >> 16 * i);
    return permute_bytes(magnitudes, signs, 0x5240 + is_high * 0x0101 + i * 0x2020);
  } else {
    const auto look_up = [&](uint32_t nibbles) {
      return permute_bytes(table[2], table[3], nibbles);
    };
    const uint32_t magnitudes =
        permute_bytes(look_up(indices), look_up(indices >> 16), is_high ? 0x7531 : 0x6420);
    return permute_bytes(magnitudes | signs, 0, i ? 0x3424 : 0x1404);
  }
}

// Returns the shift that divides a column by `size`, or -1 if none does.
inline int shift_for(int64_t size, int64_t depth) {
  return size >= depth ? 31 : size & (size - 1) ? -1 : __builtin_ctzll(size);
}

// The parameters that differ between groupwise formats are byte selectors and not branches, so a
// few kernels serve them all. Each field is picked out of the aligned word that holds it.
template <CodeType kType, int kCodeSpan, bool kHasGroupBytes = true>
struct GroupwiseCodes : Codes {
  static constexpr int kBits = code_bits(kType), kSpan = kCodeSpan;
  struct Fields {
    uint32_t floats, bytes;
  };

  GroupwiseCodes(const QuantizedRow& layout, int64_t depth)
      : Codes(layout),
        format(layout.groupwise),
        block_shift(shift_for(format.block, depth)),
        group_shift(shift_for(format.group, depth)),
        block_bytes(layout.block_bytes),
        group_bytes(layout.group_bytes),
        scale_selector(format.scale_dtype == DType::kFloat32 ? 0x3210 : 0x1044) {
    const bool multipliers = format.multipliers != GroupMultipliers::kNone,
               offsets = format.offsets != GroupOffsets::kNone;
    // Bytes 4 and 5 are the 1 and the 0 that stand in for a missing multiplier and offset.
    bytes_selector = (multipliers ? 0 : 4) | (offsets ? multipliers : 5) << 4;
    bytes_selector_step = multipliers | offsets << 4;
    if (group_bytes == 0) groups = scales;
    const int middle = 1 << (kType == CodeType::kIq4Nl ? 7 : kBits - 1);
    middle_code = middle;
    middle_level = middle - format.bias;
    minus_middle = (0xe400 + middle) * 0x10001u;
  }

  PM_DEVICE uint32_t block_at(uint32_t column) const {
    return scales + (column >> block_shift) * block_bytes;
  }
  PM_DEVICE uint32_t group_at(uint32_t column) const {
    return groups + (column >> group_shift) * group_bytes;
  }

  PM_DEVICE Fields load(const char* row, uint32_t column) const {
    return {load_word(row, block_at(column)),
            kHasGroupBytes ? load_word(row, group_at(column)) : 0};
  }

  template <class T>
  PM_DEVICE Scale scale_of(Fields fields, uint32_t column) const {
    const auto widen = [&](uint32_t bits) {
      return format.scale_dtype == DType::kFloat16 ? from_float16(bits >> 16)
                                                   : reinterpret_bits<float>(bits);
    };
    float step =
        widen(permute_bytes(fields.floats, 0, scale_selector + block_at(column) % 4 * 0x1100));
    const uint32_t bytes =
        permute_bytes(fields.bytes, 1, bytes_selector + group_at(column) % 4 * bytes_selector_step);
    if constexpr (kType == CodeType::kE2M1) {
      if (kHasGroupBytes)
        step *= format.multipliers == GroupMultipliers::kE4M3 ? 256 * e4m3_div256(bytes)
                                                              : int8_t(bytes);
      return {pair_of<T>(kIsBFloat16<T> ? step * kBFloat16StepFactor : step), 0};
    }
    step *= int8_t(bytes);
    const bool has_minimums = kSpan < 64 && format.offsets == GroupOffsets::kMinimums;
    const float offset_unit = has_minimums ? widen(fields.floats & 0xffff0000) : step;
    return affine_scale<T>(step, middle_level * step - second_byte(bytes) * offset_unit,
                           middle_code);
  }

  template <class T>
  PM_DEVICE Pair expand(const uint32_t* unit, int i, Scale scale) const {
    const int quad = i / 2;
    const uint32_t low = unit[low_word(kBits, quad)], *table = lookup_table.word;
    if constexpr (kType == CodeType::kE2M1) {
      return fma_pair<T>(e2m1_pair<T>(low, quad % 2, i % 2, table), scale.step, 0);
    } else if constexpr (kType == CodeType::kIq4Nl) {
      // The nibbles select levels as they are. Each half of the word gives two codes of each quad.
      const uint32_t half = low >> i % 2 * 16, index = half & 0x7777;
      const uint32_t levels =
          permute_bytes(permute_bytes(table[0], table[1], index),
                        permute_bytes(table[2], table[3], index), (half >> 1 & 0x4444) + 0x3210);
      const Pair codes = permute_bytes(levels, integer_byte<T>(), quad % 2 ? 0x4341 : 0x4240);
      return to_weights<T>(codes, minus_middle, scale);
    } else if constexpr (kBits == 4) {
      return nibble_weights<T>(low, i % 2 ? 0x4342 : 0x4140, quad % 2, quad % 2, nibble_byte,
                               scale);
    } else {
      const uint32_t high = unit[kBits == 8 ? 0 : high_word(kBits, quad)];
      const Pair codes =
          spread_bytes(unpack_quad(kBits, quad, low, high), i % 2, integer_byte<T>());
      return to_weights<T>(codes, minus_middle, scale);
    }
  }

  Groupwise format;
  int block_shift, group_shift;
  uint32_t block_bytes, group_bytes, scale_selector, bytes_selector, bytes_selector_step;
  float middle_code, middle_level;
  Pair minus_middle;
  Chunk lookup_table = kType == CodeType::kE2M1 ? kE2M1Magnitudes : kIq4NlBytes;
};

// Calls body(codes) with the traits of a quantised weight. Returns false for the rare groupwise
// formats that have none. kMaxSpan is the number of consecutive codes that a lane takes.
template <int kMaxSpan, class Body>
bool with_codes(const Weight& w, Body body) {
  const QuantizedRow layout(w);
  const auto call = [&](auto codes) { return body(codes), true; };
  if (is_fp8(w.format)) return call(Fp8Codes(layout));
  if (is_int4(w.format)) return call(Int4Codes(layout));
  if (!is_groupwise(w.format)) return call(Int8Codes(layout));
  const Groupwise& g = w.groupwise;
  const int64_t depth = code_count(w);
  const int shift = shift_for(g.group, depth);
  if (shift < 0 || shift_for(g.block, depth) < 0) return false;
  const bool is_e4m3 = g.multipliers == GroupMultipliers::kE4M3, by_16 = shift == 4;
  if (is_e4m3 && g.codes != CodeType::kE2M1) return false;
  switch (g.codes) {
    case CodeType::kUint4:
      if (shift >= 6 && g.offsets != GroupOffsets::kMinimums)
        return call(GroupwiseCodes<CodeType::kUint4, kMaxSpan>(layout, depth));
      return by_16 ? call(GroupwiseCodes<CodeType::kUint4, 16>(layout, depth))
                   : call(GroupwiseCodes<CodeType::kUint4, 32>(layout, depth));
    case CodeType::kUint5:
      return !by_16 && call(GroupwiseCodes<CodeType::kUint5, 32>(layout, depth));
    case CodeType::kUint6:
      return call(GroupwiseCodes<CodeType::kUint6, 16>(layout, depth));
    case CodeType::kUint8:
      return !by_16 && call(GroupwiseCodes<CodeType::kUint8, 32>(layout, depth));
    case CodeType::kE2M1:
      if (g.offsets != GroupOffsets::kNone) return false;
      return by_16 || layout.group_bytes
                 ? call(GroupwiseCodes<CodeType::kE2M1, 16>(layout, depth))
                 : call(GroupwiseCodes<CodeType::kE2M1, 32, false>(layout, depth));
    default:
      return !by_16 && call(GroupwiseCodes<CodeType::kIq4Nl, 32>(layout, depth));
  }
}

inline bool has_codes(const Weight& w) {
  return is_quantized(w.format) && with_codes<kUnitCodes>(w, [](auto) {});
}

// Loads kCount words from an address that is aligned to their size, or to 16 bytes.
template <int kCount>
PM_DEVICE void load_words(uint32_t (&words)[kCount], const char* from) {
  constexpr int kPiece = kCount % 4 == 0 ? 4 : kCount % 2 == 0 ? 2 : 1;
  PM_UNROLL
  for (int piece = 0; piece < kCount / kPiece; ++piece) {
    const Words<kPiece> loaded = reinterpret_cast<const Words<kPiece>*>(from)[piece];
    PM_UNROLL
    for (int i = 0; i < kPiece; ++i) words[piece * kPiece + i] = loaded.word[i];
  }
}

}  // namespace pm::gpu
