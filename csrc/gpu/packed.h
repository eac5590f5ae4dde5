// Packed arithmetic: expands codes to pairs of 16-bit floats with a few bit operations, where
// converting each code through float32 would take ten instructions.
#pragma once

#include "gpu/elements.h"

namespace pm::gpu {

// Two values of a 16-bit type, with the first in the low half.
using Pair = uint32_t;

template <class T>
inline constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;

// Returns a * b + c, rounded once. Subnormal inputs keep their values.
template <class T>
PM_DEVICE Pair fma_pair(Pair a, Pair b, Pair c) {
  return kIsBFloat16<T> ? fma_bfloat16_pair(a, b, c) : fma_float16_pair(a, b, c);
}

template <class T>
PM_DEVICE Pair pair_of(float value) {
  return pack_pair(value, value, kDType<T>);
}

// Returns bytes 2i and 2i + 1 of `quad` as the low bytes of a pair whose high bytes are `high`.
PM_DEVICE Pair spread_bytes(uint32_t quad, int i, uint32_t high) {
  return permute_bytes(quad, high, i ? 0x4342 : 0x4140);
}

// With this high byte, a float16 is 1024 plus its low byte.
constexpr uint32_t kFloat16IntegerByte = 0x64;
constexpr Pair kFloat16Ones = 0x3c003c00;

// Returns the signed bytes 2i and 2i + 1 of `quad` as float16, exactly.
PM_DEVICE Pair int8_to_float16_pair(uint32_t quad, int i) {
  constexpr Pair kMinus1152 = 0xe480e480;
  return fma_float16_pair(spread_bytes(quad ^ 0x80808080, i, kFloat16IntegerByte), kFloat16Ones,
                          kMinus1152);
}

// e4m3_pair's results are too small by this factor, as the exponent keeps E4M3's bias.
template <class T>
inline constexpr float kE4M3Factor = kIsBFloat16<T> ? 0x1p120f : 0x1p8f;

// Returns the E4M3 bytes 2i and 2i + 1 of `quad`. NaN becomes 480, so its scale must be NaN too.
template <class T>
PM_DEVICE Pair e4m3_pair(uint32_t quad, int i) {
  const Pair extended = sign_extend_bytes(quad, i);
  return kIsBFloat16<T> ? extended << 4 & 0x87f087f0 : extended << 7 & 0xbf80bf80;
}

}  // namespace pm::gpu
