// The narrow number formats. F is a float or a vector of them, and I is int32_t likewise, so that
// every back end rounds alike.
#pragma once

#include "common/support.h"

namespace PM_SCOPE {

// Adding this rounds a small float to an integer, left in the low bits of the sum.
constexpr float kRoundingShift = 0x1.8p23f;
// Below this a peak counts as zero, as the factor that scales it up could overflow.
constexpr float kSmallestPeak = 1e-30f;

PM_ANYWHERE constexpr bool is_quantized(WeightFormat format) {
  return format >= WeightFormat::kA8W8;
}
// Whether the activations are int8 too, and both factors rotated.
PM_ANYWHERE constexpr bool is_rotated(WeightFormat format) {
  return format == WeightFormat::kA8W8 || format == WeightFormat::kA8W4;
}
PM_ANYWHERE constexpr bool is_int4(WeightFormat format) {
  return format == WeightFormat::kA8W4 || format == WeightFormat::kWeightOnlyInt4;
}
PM_ANYWHERE constexpr bool is_fp8(WeightFormat format) { return format >= WeightFormat::kFp8; }
PM_ANYWHERE constexpr int fp8_group(WeightFormat format) {
  return format == WeightFormat::kFp8 ? 128 : 64;
}

template <class F>
PM_ANYWHERE inline F clamped(F x, float lowest, float highest) {
  x = x > lowest ? x : lowest - F{};
  return x < highest ? x : highest - F{};
}

template <class F>
PM_ANYWHERE inline F rounded(F x) {
  return (x + kRoundingShift) - kRoundingShift;
}

// What to multiply a row by so that its peak becomes `largest`, and what its codes then stand for.
// The scale of a row that is not finite is NaN.
struct RowScale {
  PM_ANYWHERE RowScale(float peak, float largest)
      : to_code(peak > kSmallestPeak ? largest / peak : 0),
        scale(peak < kInfinity ? peak / largest : kNan) {}
  float to_code, scale;
};

class Fp8 {
 public:
  PM_ANYWHERE constexpr explicit Fp8(Fp8Format format)
      : e4m3_(format == Fp8Format::kE4M3),
        dropped_bits_(e4m3_ ? 20 : 21),
        exponent_gap_((e4m3_ ? 120 : 112) << 23) {}

  PM_ANYWHERE constexpr float largest() const { return e4m3_ ? 448 : 57344; }

  // The scale that ToFp8Args chooses, from the largest of a row's finite magnitudes.
  PM_ANYWHERE constexpr float scale_for(float peak) const {
    return peak > kSmallestPeak ? peak / largest() : 1;
  }

  template <class I, class F>
  PM_ANYWHERE I encode(F x) const {
    const I bits = reinterpret_bits<I>(x), given = bits & INT32_MAX;
    const I most = I{} + reinterpret_bits<int32_t>(largest()), size = given < most ? given : most;
    const I half = (size >> dropped_bits_ & 1) + ((1 << (dropped_bits_ - 1)) - 1);
    const I normal = (size - exponent_gap_ + half) >> dropped_bits_;
    // The last place of this number is worth as much as the smallest code.
    const int32_t anchor = exponent_gap_ + ((dropped_bits_ + 1) << 23);
    const I subnormal =
        reinterpret_bits<I>(reinterpret_bits<F>(size) + reinterpret_bits<float>(anchor)) - anchor;
    const I code = size < exponent_gap_ + (1 << 23) ? subnormal : normal;
    return (given > 0x7f800000 ? I{} + (e4m3_ ? 0x7f : 0x7e) : code) | (bits >> 24 & 0x80);
  }

  template <class F, class I>
  PM_ANYWHERE F decode(I code) const {
    const I size = (code & 0x7f) << dropped_bits_;
    const int32_t smallest_normal = exponent_gap_ + (1 << 23);
    const I subnormal = reinterpret_bits<I>(reinterpret_bits<F>(size + smallest_normal) -
                                            reinterpret_bits<float>(smallest_normal));
    const I finite = size < (1 << 23) ? subnormal : size + exponent_gap_;
    const I bits = (code & 0x7f) >= (e4m3_ ? 0x7f : 0x7c) ? size | 0x7f800000 : finite;
    return reinterpret_bits<F>(bits | ((code & 0x80) > 0 ? I{} + INT32_MIN : I{}));
  }

 private:
  bool e4m3_;
  int32_t dropped_bits_, exponent_gap_;
};

// The 4-bit formats. Every 32 weights have two signed bytes, and a weight is
//   (code - zero / 8) * root^2 * its row's scale.
// Squaring lets one byte span four orders of magnitude, for rows that hold an outlier.
constexpr int kInt4Group = 32;
constexpr float kInt4ZeroSteps = 8;
constexpr float kInt4RowPeak = 7.5f * 127 * 127;

template <class F>
struct Int4Group {
  F root, zero, codes[kInt4Group];

  // `w` is in units of the row's scale. A few grids are tried, and each is refitted by least
  // squares, which takes about a quarter off the squared error of the grid that spans the group.
  template <class SquareRoot>
  PM_ANYWHERE Int4Group(const F (&w)[kInt4Group], SquareRoot square_root) {
    F low{}, high = F{} + 15, mean{};
    for (int i = 0; i < kInt4Group; ++i) {
      low = w[i] < low ? w[i] : low;
      high = w[i] > high ? w[i] : high;
      mean += w[i] * (1.f / kInt4Group);
    }
    F step = (high - low) * (1.f / 15), mean_code = (mean - low) / step, best{};
    for (int trial = 0; trial < 12; ++trial) {
      const F to_code = (14.7f + 0.5f * (trial / 3)) / (high - low);
      const F origin = (7.2f + 0.3f * (trial % 3)) - (high + low) * 0.5f * to_code;
      F sum{}, squares{}, products{};
      PM_UNROLL
      for (int i = 0; i < kInt4Group; ++i) {
        const F code = rounded(clamped(w[i] * to_code + origin, 0, 15));
        sum += code;
        squares += code * code;
        products += code * w[i];
      }
      const F average = sum * (1.f / kInt4Group), covariance = products - sum * mean;
      const F spread = squares - sum * average, slope = covariance / spread;
      // Codes that hardly differ would give a line whose zero point no byte can hold.
      const F explained = spread > 32.f ? covariance * slope : F{};
      step = explained > best ? slope : step;
      mean_code = explained > best ? average : mean_code;
      best = explained > best ? explained : best;
    }
    // Of the roots on either side of that step, the one that leaves less error.
    root = zero = F{};
    F least = F{} + kInfinity;
    for (int side = 0; side < 2; ++side) {
      const F r = rounded(clamped(square_root(step) + (side - 0.5f), 1, 127));
      const F z = rounded(clamped((mean_code - mean / (r * r)) * kInt4ZeroSteps, -127, 127));
      const F error = round_to(w, r, z);
      root = error < least ? r : root;
      zero = error < least ? z : zero;
      least = error < least ? error : least;
    }
    round_to(w, root, zero);
  }

  // Sets the codes, and returns their squared error.
  PM_ANYWHERE F round_to(const F (&w)[kInt4Group], F r, F z) {
    const F to_code = 1.f / (r * r);
    F error{};
    PM_UNROLL
    for (int i = 0; i < kInt4Group; ++i) {
      const F exact = w[i] * to_code + z * (1 / kInt4ZeroSteps);
      codes[i] = rounded(clamped(exact, 0, 15));
      error += (codes[i] - exact) * (codes[i] - exact);
    }
    return error / (to_code * to_code);
  }
};

// The channels of a key that one Hadamard matrix mixes. A latent must end on an edge of them.
PM_ANYWHERE constexpr int key_rotation(int64_t width, int64_t latent_width) {
  const int64_t bits = width | latent_width | 64;
  return bits & -bits;
}

// Of one head in one block of a cache.
PM_ANYWHERE constexpr int64_t token_bytes(const Cache& cache) {
  return cache.width * (cache.coding == Coding::kNone ? element_bytes(cache.dtype) : 1);
}
PM_ANYWHERE constexpr int64_t block_bytes(const Cache& cache) {
  return kCacheBlockTokens *
         (token_bytes(cache) + (cache.coding == Coding::kNone ? 0 : sizeof(float)));
}

}  // namespace PM_SCOPE
