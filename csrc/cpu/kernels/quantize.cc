// The Hadamard transform, and int8 quantisation of one row.
#include "cpu/kernels/quantize.h"

namespace pm::cpu::PM_ISA {
namespace {

constexpr int kBlockVectors = kHadamardSize / kLanes;

// Six identical rounds of y[2j] = x[j] + x[j + 32], y[2j + 1] = x[j] - x[j + 32].
PM_INLINE void hadamard(Floats (&block)[kBlockVectors]) {
  PM_UNROLL
  for (int round = 0; round < 6; ++round) {
    Floats next[kBlockVectors];
    PM_UNROLL
    for (int v = 0; v < kBlockVectors / 2; ++v) {
      const Ints sum = Ints(block[v] + block[v + kBlockVectors / 2]);
      const Ints difference = Ints(block[v] - block[v + kBlockVectors / 2]);
      next[2 * v] = Floats(zip_low(sum, difference));
      next[2 * v + 1] = Floats(zip_high(sum, difference));
    }
    PM_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) block[v] = next[v];
  }
}

template <DType kDtype>
float transform_row(const char* row, int64_t width, float* out) {
  Ints abs_max{};
  for (int64_t first = 0; first < width; first += kHadamardSize) {
    Floats block[kBlockVectors];
    PM_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      const int64_t i = first + v * kLanes;
      block[v] = i < width ? widen_n(row + i * element_bytes(kDtype), kDtype, width - i) : Floats{};
    }
    hadamard(block);
    PM_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      store(out + first + v * kLanes, block[v]);
      abs_max = max(abs_max, Ints(abs(block[v])));
    }
  }
  return reinterpret_bits<float>(max_lanes(abs_max));
}

}  // namespace

float hadamard_row(const char* row, DType dtype, int64_t width, float* out) {
  return dtype == DType::kFloat32   ? transform_row<DType::kFloat32>(row, width, out)
         : dtype == DType::kFloat16 ? transform_row<DType::kFloat16>(row, width, out)
                                    : transform_row<DType::kBFloat16>(row, width, out);
}

void hadamard_in_place(float* x, int64_t width, int block) {
  if (block == kHadamardSize) {
    transform_row<DType::kFloat32>(reinterpret_cast<const char*>(x), width, x);
  } else {
    for (int64_t half = 1; half < block; half *= 2) {
      for (int64_t pair = 0; pair < width / 2; ++pair) {
        float* low = x + 2 * pair - (pair & (half - 1));
        const float sum = low[0] + low[half];
        low[half] = low[0] - low[half];
        low[0] = sum;
      }
    }
  }
  const float norm = 1 / __builtin_sqrtf(block);
  for (int64_t i = 0; i < width; ++i) x[i] *= norm;
}

float quantize_row(const char* row, DType dtype, int64_t width, int offset, float* scratch,
                   char* codes) {
  const float abs_max = hadamard_row(row, dtype, width, scratch);
  const Floats inv_scale = splat(abs_max > 1e-36f ? 127 / abs_max : 0);
  const Floats shift = splat(kRoundingShift + offset);
  for (int64_t i = 0; i < quantized_width(width); i += kLanes) {
    store_low_8_bits(codes + i, Ints(load(scratch + i) * inv_scale + shift));
  }
  return abs_max < kInfinity ? abs_max / (127 * kHadamardNorm) : kNan;
}

}  // namespace pm::cpu::PM_ISA
