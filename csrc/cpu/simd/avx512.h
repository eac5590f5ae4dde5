// AVX-512 with VNNI. simd/portable.h documents the interface.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace pm::cpu::PM_ISA {

constexpr int kLanes = 16;
constexpr int kRegisters = 32;
constexpr int kInt8TileRows = 6;
constexpr int kInt8ActivationOffset = 128;

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// This is assembly because GCC copies the accumulator around the intrinsic, and a full tile spills.
inline Ints dot4(Ints sums, Ints x, Ints w) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(w));
  return sums;
}

constexpr int kNibbleSumBits = 32;
inline Ints dot4_nibbles(Ints sums, Ints x, Ints w) { return dot4(sums, w, x); }
inline Ints finish_nibbles(Ints sums) { return sums; }

inline Ints dot8_six_bits(Ints sums, Ints x0, Ints w0, Ints x1, Ints w1) {
  return dot4(dot4(sums, w0, x0), w1, x1);
}

inline Ints lookup_bytes(uint64_t low, uint64_t high, Ints indices) {
  return Ints(_mm512_shuffle_epi8(_mm512_set4_epi64(high, low, high, low), __m512i(indices)));
}

inline bool any(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }

inline Ints zip_low(Ints a, Ints b) {
  const Ints order{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  return Ints(_mm512_permutex2var_epi32(__m512i(a), __m512i(order), __m512i(b)));
}

inline Ints zip_high(Ints a, Ints b) {
  const Ints order{8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  return Ints(_mm512_permutex2var_epi32(__m512i(a), __m512i(order), __m512i(b)));
}

inline Floats load_float16(const void* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
}

inline Floats load_bfloat16(const void* from) {
  const __m256i bits = _mm256_loadu_si256(static_cast<const __m256i*>(from));
  return Floats(_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits), 16));
}

inline Ints load_int8(const void* from) {
  return Ints(_mm512_cvtepi8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
}

inline Floats load_e4m3_div256(const void* from) {
  const __m256i codes = _mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i*>(from)));
  return _mm512_cvtph_ps(_mm256_and_si256(_mm256_slli_epi16(codes, 7), _mm256_set1_epi16(~0x4000)));
}

inline void store_float16(void* to, Floats v) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

inline void store_low_16_bits(void* to, Ints v) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtepi32_epi16(__m512i(v)));
}

inline void store_low_8_bits(void* to, Ints v) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm512_cvtepi32_epi8(__m512i(v)));
}

}  // namespace pm::cpu::PM_ISA
