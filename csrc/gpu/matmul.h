// The grouped GEMM's interface to its kernels, and to the fused MoE and gradient kernels.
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

// The clamps let NaN through.
PM_DEVICE float clamped_swiglu(float gate, float up, float alpha, float limit) {
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return gate * sigmoid(gate * alpha) * (up + 1);
}

// Returns a group's rows, or none if its offsets are bad. Group number `groups` is the tail, which
// is the rows past the last offset.
PM_DEVICE RowRange checked_rows(const int32_t* offsets, int group, int64_t groups, int64_t rows,
                                FaultFlag faults) {
  const int32_t begin = offsets[group], end = group < groups ? offsets[group + 1] : rows;
  const bool ordered = 0 <= begin && begin <= end && end <= rows && (group > 0 || begin == 0);
  return faults.check(ordered, Fault::kOffsets) ? RowRange{begin, end} : RowRange{0, 0};
}

// Returns an upper bound on the number of row tiles, since any group may end in a partial tile.
int64_t row_tile_bound(const MatmulArgs& args, int64_t tile_rows);

void launch_transposed_matmul(const MatmulArgs& args, void* stream);

// Returns the GEMM's operand type, which is 16 bits only if the operands match and are aligned.
DType operand_type(const void* x, DType dtype, const Weight& weight);

PM_HOST_DEVICE inline int64_t output_width(const MatmulArgs& a) {
  return a.weight.outputs >> a.activation.gated;
}

// Returns the same GEMM on rows of x that are gathered already.
inline MatmulArgs reading_from(const void* gathered, MatmulArgs a) {
  a.x = gathered;
  a.x_rows = a.rows;
  a.gather = nullptr;
  return a;
}

// Returns the same GEMM without its bias and activation, which finish_sums then applies.
inline MatmulArgs writing_sums_to(void* sums, DType dtype, MatmulArgs a) {
  a.bias = nullptr;
  a.activation = {};
  a.out = sums;
  a.out_dtype = dtype;
  return a;
}

// Computes args.out from `sums` [splits, rows, outputs].
void finish_sums(const MatmulArgs& args, const void* sums, DType sums_dtype, int splits,
                 void* stream);

// Copies each row of x into the workspace, in its expert's input order if it has one, and returns
// the GEMM that reads it from there.
MatmulArgs gather_rows(const MatmulArgs& args, void* workspace, void* stream);

inline void clear_output(const MatmulArgs& a, void* stream) {
  const size_t bytes = a.rows * output_width(a) * element_bytes(a.out_dtype);
  check(PM_RUNTIME(MemsetAsync)(a.out, 0, bytes, static_cast<Stream>(stream)), "clearing the rows");
}

// An intermediate result of fused MoE may be rounded more than once, and its rows past the last
// offset are left as they are.
enum class GemmResult { kFinal, kIntermediate };

bool suits_blas(const MatmulArgs& args);
size_t blas_workspace_bytes(const MatmulArgs& args);
// Returns false if the library declines, and the GEMM then has to be done another way.
bool matmul_with_blas(const MatmulArgs& args, void* workspace, void* stream);

bool suits_cutlass(const MatmulArgs& args, GemmResult result);
size_t cutlass_workspace_bytes(const MatmulArgs& args);
void matmul_with_cutlass(const MatmulArgs& args, GemmResult result, void* workspace, void* stream);

size_t matmul_workspace_bytes(const MatmulArgs& args, GemmResult result);
void launch_matmul(const MatmulArgs& args, GemmResult result, void* workspace, void* stream);

}  // namespace pm::gpu
