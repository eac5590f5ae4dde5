#pragma once

#include "cpu/kernels/vector.h"

namespace pm::cpu::PM_ISA {

// The normal distribution function, from formula 7.1.26 of Abramowitz and Stegun (error 1.5e-7).
PM_INLINE Floats normal_cdf(Floats x) {
  const Floats z = abs(x) * 0.70710678f;
  const Floats t = 1.f / fma(z, splat(0.3275911f), splat(1.f));
  Floats series = fma(t, splat(1.061405429f), splat(-1.453152027f));
  series = fma(series, t, splat(1.421413741f));
  series = fma(series, t, splat(-0.284496736f));
  series = fma(series, t, splat(0.254829592f));
  const Floats tail = 0.5f * series * t * exp2(z * z * -kLog2E);
  return x < 0.f ? tail : 1.f - tail;
}

template <Nonlinearity kKind>
PM_INLINE Floats activate(Floats x) {
  const Floats positive = max(Floats{}, x);
  switch (kKind) {
    case Nonlinearity::kSilu:
      return x * sigmoid(x);
    case Nonlinearity::kGelu:
      return x * normal_cdf(x);
    case Nonlinearity::kGeluTanh:
      return x * sigmoid(1.59576912f * fma(0.044715f * x * x, x, x));
    case Nonlinearity::kRelu:
      return positive;
    case Nonlinearity::kRelu2:
      return positive * positive;
    default:
      return x;
  }
}

}  // namespace pm::cpu::PM_ISA
