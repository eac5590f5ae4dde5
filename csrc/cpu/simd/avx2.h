// AVX2 with FMA and F16C. simd/portable.h documents the interface.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace pm::cpu::PM_ISA {

constexpr int kLanes = 8;
constexpr int kRegisters = 16;
constexpr int kInt8TileRows = 4;
constexpr int kInt8ActivationOffset = 0;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// vpmaddubsw would saturate on activations offset by 128. Moving x's sign to w instead keeps each
// sum of two products within 2 * 127 * 127, which fits int16.
inline Ints dot4(Ints sums, Ints x, Ints w) {
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(x)), _mm256_sign_epi8(__m256i(w), __m256i(x)));
  sums += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  asm("" : "+x"(sums));  // stops GCC from regrouping the sums of an unrolled loop, which spills
  return sums;
}

// Accumulating in int16 halves the multiplications. Eight calls fit: 8 * 2 * 15 * 127 < 2^15.
constexpr int kNibbleSumBits = 16;
inline Ints dot4_nibbles(Ints sums, Ints x, Ints w) {
  sums = Ints(_mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(__m256i(w), __m256i(x))));
  asm("" : "+x"(sums));
  return sums;
}
inline Ints finish_nibbles(Ints sums) {
  return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
}

inline Ints dot8_six_bits(Ints sums, Ints x0, Ints w0, Ints x1, Ints w1) {
  sums +=
      finish_nibbles(dot4_nibbles(Ints(_mm256_maddubs_epi16(__m256i(w0), __m256i(x0))), x1, w1));
  asm("" : "+x"(sums));
  return sums;
}

inline Ints lookup_bytes(uint64_t low, uint64_t high, Ints indices) {
  return Ints(_mm256_shuffle_epi8(_mm256_set_epi64x(high, low, high, low), __m256i(indices)));
}

inline bool any(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }

template <int kHalves>
inline Ints zip(Ints a, Ints b) {
  return Ints(_mm256_permute2x128_si256(_mm256_unpacklo_epi32(__m256i(a), __m256i(b)),
                                        _mm256_unpackhi_epi32(__m256i(a), __m256i(b)), kHalves));
}
inline Ints zip_low(Ints a, Ints b) { return zip<0x20>(a, b); }
inline Ints zip_high(Ints a, Ints b) { return zip<0x31>(a, b); }

inline Floats load_float16(const void* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}

inline Floats load_bfloat16(const void* from) {
  const __m128i bits = _mm_loadu_si128(static_cast<const __m128i*>(from));
  return Floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

inline Ints load_int8(const void* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
}

inline Floats load_e4m3_div256(const void* from) {
  const __m128i codes = _mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(from)));
  return _mm256_cvtph_ps(_mm_and_si128(_mm_slli_epi16(codes, 7), _mm_set1_epi16(~0x4000)));
}

inline void store_float16(void* to, Floats v) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

inline __m128i narrow(Ints unsigned_16_bits) {
  const __m256i v = __m256i(unsigned_16_bits);
  return _mm_packus_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
}

inline void store_low_16_bits(void* to, Ints v) {
  _mm_storeu_si128(static_cast<__m128i*>(to), narrow(v & 0xffff));
}

inline void store_low_8_bits(void* to, Ints v) {
  const __m128i halves = narrow(v & 0xff);
  _mm_storel_epi64(static_cast<__m128i*>(to), _mm_packus_epi16(halves, halves));
}

}  // namespace pm::cpu::PM_ISA
