// The parts of `recurrence` that every back end shares: its inputs' layout, and its gates.
#pragma once

#include <math.h>

#include "common/support.h"

namespace PM_SCOPE {

// Where one head's inputs are in a row of x, and in a row of gates. Only the delta rule has b.
struct HeadColumns {
  PM_HOST_DEVICE HeadColumns(const RecurrenceArgs& args, int64_t head) {
    const int64_t keys = args.key_heads * args.key_dim, values = args.heads * args.value_dim;
    const int64_t own_key = head / (args.heads / args.key_heads) * args.key_dim;
    const bool delta = args.rule == RecurrenceRule::kDelta;
    x_width = 2 * keys + values;
    q = (delta ? 0 : values + keys) + own_key;
    k = (delta ? keys : values) + own_key;
    v = (delta ? 2 * keys : 0) + head * args.value_dim;
    a = args.gates_width - args.heads + head;
    b = delta ? a - args.heads : a;
  }

  int64_t x_width, q, k, v, a, b;
};

// One head's step for one token, in terms of the q and k that x holds, which are not normalised:
//   u = gain * v - erase * S^T k;  S = decay * S + k u^T;  out = out_scale * S^T q + skip * v
struct StepFactors {
  float decay, gain, erase, out_scale;
};

// What a head's StepFactors take from its weights.
struct HeadGates {
  PM_HOST_DEVICE HeadGates(const RecurrenceArgs& args, int64_t head)
      : rate(expf(args.a_log[head])), dt_bias(args.dt_bias[head]) {}

  // Only the delta rule reads b, and the sums of the squares of q and k.
  PM_HOST_DEVICE StepFactors step(const RecurrenceArgs& args, float a, float b, float q_squares,
                                  float k_squares) const {
    constexpr float kNormEpsilon = 1e-6f;
    // Past 20, softplus is the identity in float32. The comparisons let NaN through.
    const float biased = a + dt_bias, softplus = biased > 20 ? biased : log1pf(expf(biased));
    const float dt = softplus < args.dt_min   ? args.dt_min
                     : softplus > args.dt_max ? args.dt_max
                                              : softplus;
    const float decay = expf(-rate * dt);
    if (args.rule == RecurrenceRule::kMamba2) return {decay, dt, 0, 1};
    const float k_scale = 1 / sqrtf(k_squares + kNormEpsilon), gain = k_scale / (1 + expf(-b));
    return {decay, gain, gain * k_scale * decay,
            1 / sqrtf((q_squares + kNormEpsilon) * args.key_dim)};
  }

  float rate, dt_bias;
};

}  // namespace PM_SCOPE
