// Quantisation to 8 and 4 bits. F is a float or a vector of floats, and I is the matching int32_t
// type, so that all back ends share this code and round identically.
#pragma once

#include "common/weight_formats.h"

namespace PM_SCOPE {

// Adding this to a small float rounds it to an integer, which ends up in the low bits of the sum.
constexpr float kRoundingShift = 0x1.8p23f;
// An abs max below this counts as zero, because its inverse scale could overflow.
constexpr float kMinAbsMax = 1e-30f;

template <class F>
PM_HOST_DEVICE inline F clamped(F x, float lowest, float highest) {
  x = x > lowest ? x : lowest - F{};
  return x < highest ? x : highest - F{};
}

template <class F>
PM_HOST_DEVICE inline F rounded(F x) {
  return (x + kRoundingShift) - kRoundingShift;
}

// The scale and inverse scale that map a row's abs max to `max_value`, the largest quantised value.
// A row that is not finite gets a NaN scale.
struct RowScale {
  PM_HOST_DEVICE RowScale(float abs_max, float max_value)
      : inv_scale(abs_max > kMinAbsMax ? max_value / abs_max : 0),
        scale(abs_max < kInfinity ? abs_max / max_value : kNan) {}
  float inv_scale, scale;
};

class Fp8 {
 public:
  PM_HOST_DEVICE constexpr explicit Fp8(Fp8Format format)
      : e4m3_(format == Fp8Format::kE4M3),
        dropped_bits_(e4m3_ ? 20 : 21),
        exponent_gap_((e4m3_ ? 120 : 112) << 23) {}

  PM_HOST_DEVICE constexpr float max_value() const { return e4m3_ ? 448 : 57344; }

  // The scale that to_fp8 chooses, given the abs max of a row's finite values.
  PM_HOST_DEVICE constexpr float scale_for(float abs_max) const {
    return abs_max > kMinAbsMax ? abs_max / max_value() : 1;
  }

  template <class I, class F>
  PM_HOST_DEVICE I encode(F x) const {
    const I bits = reinterpret_bits<I>(x), abs_bits = bits & INT32_MAX;
    const I max_bits = I{} + reinterpret_bits<int32_t>(max_value()),
            magnitude = abs_bits < max_bits ? abs_bits : max_bits;
    const I half = (magnitude >> dropped_bits_ & 1) + ((1 << (dropped_bits_ - 1)) - 1);
    const I normal = (magnitude - exponent_gap_ + half) >> dropped_bits_;
    // One ulp of this float equals the smallest FP8 subnormal, so adding it does the rounding.
    const int32_t anchor = exponent_gap_ + ((dropped_bits_ + 1) << 23);
    const I subnormal =
        reinterpret_bits<I>(reinterpret_bits<F>(magnitude) + reinterpret_bits<float>(anchor)) -
        anchor;
    const I code = magnitude < exponent_gap_ + (1 << 23) ? subnormal : normal;
    return (abs_bits > 0x7f800000 ? I{} + (e4m3_ ? 0x7f : 0x7e) : code) | (bits >> 24 & 0x80);
  }

  template <class F, class I>
  PM_HOST_DEVICE F decode(I code) const {
    const I magnitude = (code & 0x7f) << dropped_bits_;
    const int32_t smallest_normal = exponent_gap_ + (1 << 23);
    const I subnormal = reinterpret_bits<I>(reinterpret_bits<F>(magnitude + smallest_normal) -
                                            reinterpret_bits<float>(smallest_normal));
    const I finite = magnitude < (1 << 23) ? subnormal : magnitude + exponent_gap_;
    const I bits = (code & 0x7f) >= (e4m3_ ? 0x7f : 0x7c) ? magnitude | 0x7f800000 : finite;
    return reinterpret_bits<F>(bits | ((code & 0x80) > 0 ? I{} + INT32_MIN : I{}));
  }

 private:
  bool e4m3_;
  int32_t dropped_bits_, exponent_gap_;
};

// In the 4-bit formats, each group of 32 weights has two signed bytes, and a weight is
//   (code - zero_point / 8) * sqrt_step^2 * its row's scale.
// Storing the step's square root lets one byte span four orders of magnitude, for outliers.
constexpr float kInt4ZeroSteps = 8;
constexpr float kInt4RowMax = 7.5f * 127 * 127;

template <class F>
struct Int4Group {
  F sqrt_step, zero_point, codes[kInt4GroupSize];

  // `w` is in units of the row's scale. This tries a few grids and refits each by least squares,
  // which cuts the squared error by about a quarter compared with a min-max grid.
  template <class SquareRoot>
  PM_HOST_DEVICE Int4Group(const F (&w)[kInt4GroupSize], SquareRoot square_root) {
    F low{}, high = F{} + 15, mean{};
    for (int i = 0; i < kInt4GroupSize; ++i) {
      low = w[i] < low ? w[i] : low;
      high = w[i] > high ? w[i] : high;
      mean += w[i] * (1.f / kInt4GroupSize);
    }
    F step = (high - low) * (1.f / 15), mean_code = (mean - low) / step, best{};
    for (int trial = 0; trial < 12; ++trial) {
      const F inv_scale = (14.7f + 0.5f * (trial / 3)) / (high - low);
      const F origin = (7.2f + 0.3f * (trial % 3)) - (high + low) * 0.5f * inv_scale;
      F sum{}, squares{}, cross_sum{};
      PM_UNROLL
      for (int i = 0; i < kInt4GroupSize; ++i) {
        const F code = rounded(clamped(w[i] * inv_scale + origin, 0, 15));
        sum += code;
        squares += code * code;
        cross_sum += code * w[i];
      }
      const F average = sum * (1.f / kInt4GroupSize), covariance = cross_sum - sum * mean;
      const F spread = squares - sum * average, slope = covariance / spread;
      // Codes that hardly differ would give a line whose zero point no byte can hold.
      const F explained = spread > 32.f ? covariance * slope : F{};
      step = explained > best ? slope : step;
      mean_code = explained > best ? average : mean_code;
      best = explained > best ? explained : best;
    }
    // Rounds the step's square root both down and up, and keeps the one with the smaller error.
    sqrt_step = zero_point = F{};
    F min_error = F{} + kInfinity;
    for (int side = 0; side < 2; ++side) {
      const F r = rounded(clamped(square_root(step) + (side - 0.5f), 1, 127));
      const F z = rounded(clamped((mean_code - mean / (r * r)) * kInt4ZeroSteps, -127, 127));
      const F error = round_to(w, r, z);
      sqrt_step = error < min_error ? r : sqrt_step;
      zero_point = error < min_error ? z : zero_point;
      min_error = error < min_error ? error : min_error;
    }
    round_to(w, sqrt_step, zero_point);
  }

  // Sets the codes, and returns their squared error.
  PM_HOST_DEVICE F round_to(const F (&w)[kInt4GroupSize], F r, F z) {
    const F inv_scale = 1.f / (r * r);
    F error{};
    PM_UNROLL
    for (int i = 0; i < kInt4GroupSize; ++i) {
      const F exact = w[i] * inv_scale + z * (1 / kInt4ZeroSteps);
      codes[i] = rounded(clamped(exact, 0, 15));
      error += (codes[i] - exact) * (codes[i] - exact);
    }
    return error / (inv_scale * inv_scale);
  }
};

// The size of the Hadamard matrix for int8 keys. It must divide the latent as well as the whole
// key, so that it never mixes latent channels with RoPE channels.
PM_HOST_DEVICE constexpr int key_hadamard_size(int64_t width, int64_t latent_dim) {
  const int64_t bits = width | latent_dim | 64;
  return bits & -bits;
}

PM_HOST_DEVICE constexpr bool is_quantized(const KvCache& cache) {
  return cache.quant_mode != KvQuantMode::kNone;
}
// The bytes that one KV head takes for one token (without its scale), and for one cache block.
PM_HOST_DEVICE constexpr int64_t token_bytes(const KvCache& cache) {
  return cache.head_dim * (is_quantized(cache) ? 1 : element_bytes(cache.dtype));
}
PM_HOST_DEVICE constexpr int64_t block_bytes(const KvCache& cache) {
  return kCacheBlockTokens * (token_bytes(cache) + (is_quantized(cache) ? sizeof(float) : 0));
}

}  // namespace PM_SCOPE
