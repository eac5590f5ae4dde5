// Arm's NEON with the dot-product extension. simd/portable.h documents the interface.
#pragma once

#include <arm_neon.h>

#include <cstdint>
#include <cstring>

namespace pm::cpu::PM_ISA {

constexpr int kLanes = 4;
constexpr int kRegisters = 32;
constexpr int kInt8TileRows = 6;
constexpr int kInt8ActivationOffset = 0;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Floats fma(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

inline Ints dot4(Ints sums, Ints x, Ints w) {
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(x), int8x16_t(w)));
}
constexpr int kNibbleSumBits = 32;
inline Ints dot4_nibbles(Ints sums, Ints x, Ints w) { return dot4(sums, x, w); }
inline Ints finish_nibbles(Ints sums) { return sums; }

inline Ints dot8_six_bits(Ints sums, Ints x0, Ints w0, Ints x1, Ints w1) {
  return dot4(dot4(sums, x0, w0), x1, w1);
}

inline Ints lookup_bytes(uint64_t low, uint64_t high, Ints indices) {
  return Ints(vqtbl1q_u8(vcombine_u8(vcreate_u8(low), vcreate_u8(high)), uint8x16_t(indices)));
}

inline bool any(Ints mask) { return vmaxvq_u32(uint32x4_t(mask)); }

inline Ints zip_low(Ints a, Ints b) { return Ints(vzip1q_s32(int32x4_t(a), int32x4_t(b))); }
inline Ints zip_high(Ints a, Ints b) { return Ints(vzip2q_s32(int32x4_t(a), int32x4_t(b))); }

inline uint16x4_t load_halves(const void* from) {
  return uint16x4_t(vld1_u8(static_cast<const uint8_t*>(from)));
}

inline int16x4_t load_bytes(const void* from) {
  uint32_t word;
  std::memcpy(&word, from, sizeof word);
  return vget_low_s16(vmovl_s8(vcreate_s8(word)));
}

inline Floats load_float16(const void* from) {
  return Floats(vcvt_f32_f16(float16x4_t(load_halves(from))));
}
inline Floats load_bfloat16(const void* from) { return Floats(vshll_n_u16(load_halves(from), 16)); }
inline Ints load_int8(const void* from) { return Ints(vmovl_s16(load_bytes(from))); }

inline Floats load_e4m3_div256(const void* from) {
  return Floats(
      vcvt_f32_f16(float16x4_t(vbic_s16(vshl_n_s16(load_bytes(from), 7), vdup_n_s16(0x4000)))));
}

inline void store_float16(void* to, Floats v) {
  vst1_u8(static_cast<uint8_t*>(to), uint8x8_t(vcvt_f16_f32(float32x4_t(v))));
}
inline void store_low_16_bits(void* to, Ints v) {
  vst1_u8(static_cast<uint8_t*>(to), uint8x8_t(vmovn_s32(int32x4_t(v))));
}

inline void store_low_8_bits(void* to, Ints v) {
  const int16x4_t halves = vmovn_s32(int32x4_t(v));
  const uint32_t word = vget_lane_u32(uint32x2_t(vmovn_s16(vcombine_s16(halves, halves))), 0);
  std::memcpy(to, &word, sizeof word);
}

}  // namespace pm::cpu::PM_ISA
