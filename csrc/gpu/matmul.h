#pragma once

#include "gpu/launch.h"

namespace pm::gpu {

PM_DEVICE float activate(Nonlinearity kind, float x) {
  const float positive = x < 0 ? 0 : x;
  switch (kind) {
    case Nonlinearity::kSilu:
      return x * sigmoid(x);
    case Nonlinearity::kGelu:
      return x * 0.5f * erfcf(x * -0.70710678f);
    case Nonlinearity::kGeluTanh:
      return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case Nonlinearity::kRelu:
      return positive;
    case Nonlinearity::kRelu2:
      return positive * positive;
    default:
      return x;
  }
}

struct RowRange {
  int32_t begin, end;
};

// Empty if the offsets are wrong. The group after the last is the rows that belong to none.
PM_DEVICE RowRange checked_rows(const int32_t* offsets, int group, int64_t groups, int64_t rows,
                                FaultFlag faults) {
  const int32_t begin = offsets[group], end = group < groups ? offsets[group + 1] : rows;
  const bool ordered = 0 <= begin && begin <= end && end <= rows && (group > 0 || begin == 0);
  return faults.check(ordered, Fault::kOffsets) ? RowRange{begin, end} : RowRange{0, 0};
}

// The most row tiles there can be: any group may end in a partial one.
int64_t row_tile_bound(const MatmulArgs& args, int64_t tile_rows);

void launch_transposed_matmul(const MatmulArgs& args, void* stream);

// The type that a product of these multiplies in. 16 bits need operands that are alike and aligned.
DType operand_type(const void* x, DType dtype, const Weight& weight);

// Rows past the last offset are zeroed only if `zero_rest`.
void launch_matmul(const MatmulArgs& args, bool zero_rest, void* stream);

}  // namespace pm::gpu
