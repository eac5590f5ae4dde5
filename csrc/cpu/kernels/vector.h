// Vector code that is the same on every ISA. Builds use -ffp-contract=off, so the arithmetic is
// exactly what is written, whichever way a template is instantiated.
#pragma once

#include PM_SIMD_HEADER
#include "cpu/kernels/support.h"

namespace pm::cpu::PM_ISA {

using Bits = uint32_t __attribute__((vector_size(sizeof(Ints))));

template <class T = Floats>
PM_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
PM_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

PM_INLINE Floats splat(float value) { return value - Floats{}; }

// Loads min(count, kLanes) floats and sets the other lanes to `fill`.
PM_INLINE Floats load_n(const float* from, int64_t count, float fill = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  Floats v = splat(fill);
  std::memcpy(&v, from, count * sizeof(float));
  return v;
}

PM_INLINE void store_n(float* to, Floats v, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, v);
  const Floats spilled = v;
  std::memcpy(to, &spilled, count * sizeof(float));
}

PM_INLINE Floats widen_n(const char* from, DType dtype, int64_t count) {
  if (dtype == DType::kFloat32) return load_n(reinterpret_cast<const float*>(from), count);
  char padded[kLanes * 2];
  if (__builtin_expect(count < kLanes, 0)) {
    std::memset(padded, 0, sizeof padded);
    from = static_cast<const char*>(std::memcpy(padded, from, count * 2));
  }
  return dtype == DType::kFloat16 ? load_float16(from) : load_bfloat16(from);
}

PM_INLINE Floats to_floats(Ints v) {
  Floats result;
  PM_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = v[lane];
  return result;
}

PM_INLINE Floats square_root(Floats v) {
  Floats result;
  PM_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = __builtin_sqrtf(v[lane]);
  return result;
}

PM_INLINE Ints load_int8_n(const void* from, int64_t count) {
  char padded[kLanes] = {};
  return load_int8(count >= kLanes ? from : std::memcpy(padded, from, count));
}

PM_INLINE void store_low_8_bits_n(void* to, Ints v, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store_low_8_bits(to, v);
  char bytes[kLanes];
  store_low_8_bits(bytes, v);
  std::memcpy(to, bytes, count);
}

// Returns b in lanes where either input is NaN.
template <class Vector>
PM_INLINE Vector max(Vector a, Vector b) {
  return a > b ? a : b;
}

PM_INLINE Floats abs(Floats v) { return Floats(Ints(v) & INT32_MAX); }

template <class Vector, class Combine>
PM_INLINE auto reduce(Vector v, Combine combine) {
  PM_UNROLL
  for (int lanes = kLanes; lanes > 1; lanes /= 2) {
    v = combine(Vector(zip_low(Ints(v), Ints(v))), Vector(zip_high(Ints(v), Ints(v))));
  }
  return +v[0];
}

PM_INLINE float sum_lanes(Floats v) {
  return reduce(v, [](Floats a, Floats b) { return a + b; });
}

template <class Vector>
PM_INLINE auto max_lanes(Vector v) {
  return reduce(v, [](Vector a, Vector b) { return max(a, b); });
}

// Computes 2^x to within 2e-7. It gives exactly 1 at 0, 0 below -120, at most 2^126, NaN for NaN.
PM_INLINE Floats exp2(Floats x) {
  const Floats clamped = x > 126.f ? splat(126.f) : x;
  const Floats shifted = clamped + kRoundingShift;
  const Floats fraction = clamped - (shifted - kRoundingShift);
  Floats series = splat(1.5403530e-4f);  // ln(2)^n / n!
  series = fma(series, fraction, splat(1.3333558e-3f));
  series = fma(series, fraction, splat(9.6181291e-3f));
  series = fma(series, fraction, splat(5.5504109e-2f));
  series = fma(series, fraction, splat(2.4022651e-1f));
  series = fma(series, fraction, splat(6.9314718e-1f));
  series = fma(series, fraction, splat(1.f));
  const Floats power = Floats((Bits(shifted) + 127) << 23);
  return x < -120.f ? Floats{} : series * power;
}

PM_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp2(x * -kLog2E)); }
PM_INLINE Floats silu(Floats x) { return x * sigmoid(x); }

inline void add_scaled(const float* base, const float* x, Floats scale, int64_t width, float* out) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats v = fma(load_n(x + i, width - i), scale, load_n(base + i, width - i));
    store_n(out + i, v, width - i);
  }
}

inline float sum_of_squares(const float* x, int64_t width) {
  Floats squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats v = load_n(x + i, width - i);
    squares = fma(v, v, squares);
  }
  return sum_lanes(squares);
}

// Returns the largest value, ignoring NaN.
inline float max_of(const float* values, int64_t count) {
  Floats best = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) {
    best = max(load_n(values + i, count - i, -kInfinity), best);
  }
  return max_lanes(best);
}

// Returns the largest magnitude, or NaN if there is one, as NaN has the largest bit pattern.
inline float abs_max_of(const float* values, int64_t count) {
  Ints abs_max{};
  for (int64_t i = 0; i < count; i += kLanes)
    abs_max = max(abs_max, Ints(abs(load_n(values + i, count - i))));
  return reinterpret_bits<float>(max_lanes(abs_max));
}

// Returns the first index of `value`, which must be present.
inline int64_t index_of(const float* values, int64_t count, float value) {
  int64_t i = 0;
  while (i + kLanes < count && !any(load(values + i) == value)) i += kLanes;
  while (values[i] != value) ++i;
  return i;
}

// Writes 2^((value - max_value) * scale), zero-padded to whole vectors, and returns the sum.
inline float exp2_and_sum(const float* values, int64_t count, float max_value, float scale,
                          float* out) {
  Floats sum{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats weights = exp2((load_n(values + i, count - i, -kInfinity) - max_value) * scale);
    store(out + i, weights);
    sum += weights;
  }
  return sum_lanes(sum);
}

}  // namespace pm::cpu::PM_ISA
