// Activation functions and their derivatives.
#pragma once

#include "cpu/kernels/vector.h"

namespace pm::cpu::PM_ISA {

// The standard normal CDF, from formula 7.1.26 of Abramowitz and Stegun (error 1.5e-7).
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

// The clamps let NaN through.
PM_INLINE Floats clamped_swiglu(Floats gate, Floats up, float alpha, float limit) {
  const auto capped = [&](Floats x) { return x > limit ? splat(limit) : x; };
  gate = capped(gate);
  return gate * sigmoid(gate * alpha) * (max(splat(-limit), capped(up)) + 1.f);
}

// The forward pass ignores `derivative`, and the compiler then drops the code for it.
PM_INLINE Floats activate(Nonlinearity kind, Floats x, Floats* derivative) {
  const auto times_sigmoid = [&](Floats inner, Floats inner_derivative) {
    const Floats gate = sigmoid(inner);
    *derivative = gate + x * gate * (1.f - gate) * inner_derivative;
    return x * gate;
  };
  switch (kind) {
    case Nonlinearity::kSilu:
      return times_sigmoid(x, splat(1));
    case Nonlinearity::kGelu:
      *derivative = normal_cdf(x) + x * 0.39894228f * exp2(x * x * (-0.5f * kLog2E));
      return x * normal_cdf(x);
    case Nonlinearity::kGeluTanh:
      return times_sigmoid(1.59576912f * fma(0.044715f * x * x, x, x),
                           1.59576912f * (1.f + 0.134145f * x * x));
    case Nonlinearity::kRelu:
      *derivative = x > 0.f ? splat(1) : Floats{};
      return max(Floats{}, x);
    case Nonlinearity::kRelu2:
      *derivative = 2.f * max(Floats{}, x);
      return max(Floats{}, x) * max(Floats{}, x);
    default:
      *derivative = splat(1);
      return x;
  }
}

}  // namespace pm::cpu::PM_ISA
