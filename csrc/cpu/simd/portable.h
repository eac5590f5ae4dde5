// 128-bit vectors in the compiler's vector extensions, for any little-endian processor. Every
// header in this folder defines these names, and all other vector code is written against them.
#pragma once

#include <cstdint>
#include <cstring>

namespace pm::cpu::PM_ISA {

constexpr int kLanes = 4;
constexpr int kRegisters = 16;
// The height of an int8 tile. It is lower on ISAs where dot4 needs temporary registers.
constexpr int kInt8TileRows = 3;
// This is added to int8 activations on ISAs where dot4 takes them unsigned.
constexpr int kInt8ActivationOffset = 0;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

// Adds to each lane the dot product of its four bytes in x and in w. No byte of w may be -128.
inline Ints dot4(Ints sums, Ints x, Ints w) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  using UnsignedShorts = uint16_t __attribute__((vector_size(16)));
  using UnsignedInts = uint32_t __attribute__((vector_size(16)));
  const auto even = [](Ints v) { return Shorts(UnsignedShorts(v) << 8) >> 8; };
  const auto odd = [](Ints v) { return Shorts(v) >> 8; };
  const Ints pairs = Ints(even(x) * even(w) + odd(x) * odd(w));
  return sums + (Ints(UnsignedInts(pairs) << 16) >> 16) + (pairs >> 16);
}

// dot4 for w in [0, 15] and signed x, with `sums` in a format of the ISA's choosing. Call it at
// most eight times, and then finish_nibbles to get each lane's sum as an int32. w may be up to
// 31 for four calls, or for all eight if the sums have 32 bits.
constexpr int kNibbleSumBits = 32;
inline Ints dot4_nibbles(Ints sums, Ints x, Ints w) { return dot4(sums, x, w); }
inline Ints finish_nibbles(Ints sums) { return sums; }

// Two calls of dot4, for w in [0, 63] and signed x.
inline Ints dot8_six_bits(Ints sums, Ints x0, Ints w0, Ints x1, Ints w1) {
  return dot4(dot4(sums, x0, w0), x1, w1);
}

// Replaces each byte, which must be below 16, with that byte of the table. Inlining this would
// double the time to compile its callers.
__attribute__((noinline)) inline Ints lookup_bytes(uint64_t table_low, uint64_t table_high,
                                                   Ints indices) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  using Halves = uint64_t __attribute__((vector_size(16)));
  const Bytes table = Bytes(Halves{table_low, table_high});
  Bytes result = Bytes(indices);
  for (int i = 0; i < 16; ++i) result[i] = table[result[i]];
  return Ints(result);
}

// Whether a comparison held in any lane.
inline bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

// These interleave a and b (a0 b0 a1 b1 ...) and return the first or the second half.
inline Ints zip_low(Ints a, Ints b) { return Ints{a[0], b[0], a[1], b[1]}; }
inline Ints zip_high(Ints a, Ints b) { return Ints{a[2], b[2], a[3], b[3]}; }

inline Floats load_bfloat16(const void* from) {
  using Shorts = uint16_t __attribute__((vector_size(16)));
  uint16_t bits[kLanes];
  std::memcpy(bits, from, sizeof bits);
  return Floats(Shorts{0, bits[0], 0, bits[1], 0, bits[2], 0, bits[3]});
}

inline Floats load_float16(const void* from) {
  const Ints bits = Ints(load_bfloat16(from));
  const Ints magnitude = (bits & INT32_MAX) >> 3;
  // Subnormals use a subtraction, because multiplying would involve slow float32 subnormals.
  const Ints subnormal = Ints(Floats(magnitude + (113 << 23)) - 0x1p-14f);
  const Ints normal = magnitude + (112 << 23) + ((magnitude >= (31 << 23)) & (112 << 23));
  return Floats((magnitude < (1 << 23) ? subnormal : normal) | (bits & INT32_MIN));
}

inline Ints load_int8(const void* from) {
  using Bytes = int8_t __attribute__((vector_size(16)));
  int32_t word;
  std::memcpy(&word, from, sizeof word);
  const Bytes b = Bytes(Ints{word});
  return Ints(Bytes{b[0], b[0], b[0], b[0], b[1], b[1], b[1], b[1], b[2], b[2], b[2], b[2], b[3],
                    b[3], b[3], b[3]}) >>
         24;
}

// Loads E4M3 values by moving their bits into float16, which divides them by 256. None may be NaN.
inline Floats load_e4m3_div256(const void* from) {
  const Ints codes = load_int8(from), magnitude = (codes & 0x7f) << 20;
  const Ints subnormal = Ints(Floats(magnitude + (113 << 23)) - 0x1p-14f);
  return Floats((magnitude < (1 << 23) ? subnormal : magnitude + (112 << 23)) |
                (codes & INT32_MIN));
}

inline void store_low_16_bits(void* to, Ints v) {
  const uint16_t bits[kLanes] = {uint16_t(v[0]), uint16_t(v[1]), uint16_t(v[2]), uint16_t(v[3])};
  std::memcpy(to, bits, sizeof bits);
}

inline void store_low_8_bits(void* to, Ints v) {
  const uint8_t bits[kLanes] = {uint8_t(v[0]), uint8_t(v[1]), uint8_t(v[2]), uint8_t(v[3])};
  std::memcpy(to, bits, sizeof bits);
}

// Rounds to nearest, ties to even.
inline void store_float16(void* to, Floats v) {
  const Ints magnitude = Ints(v) & INT32_MAX;
  // Adding 0.5 leaves a tiny value's float16 bits, rounded, at the bottom of the mantissa.
  const Ints subnormal = Ints(Floats(magnitude) + 0.5f) - (126 << 23);
  const Ints normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Ints not_finite = 0x7c00 | ((magnitude > (255 << 23)) & 0x200);
  const Ints finite = magnitude < (113 << 23) ? subnormal : normal;
  store_low_16_bits(to,
                    (magnitude >= (143 << 23) ? not_finite : finite) | (Ints(v) >> 16 & 0x8000));
}

}  // namespace pm::cpu::PM_ISA
