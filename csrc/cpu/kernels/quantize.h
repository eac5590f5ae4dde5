// Hadamard transform and int8 quantisation for a8w8 and a8w4. Every 64 channels of both weights and
// activations are multiplied by a Hadamard matrix, which spreads outliers so that one int8 scale
// can serve a whole row. The two transforms cancel in the GEMM.
#pragma once

#include "cpu/kernels/vector.h"

namespace pm::cpu::PM_ISA {

constexpr int64_t quantized_width(int64_t width) { return round_up(width, kHadamardSize); }

// hadamard_row writes quantized_width(width) floats and returns their abs max. It does not
// normalise, so they are kHadamardNorm times too large.
constexpr float kHadamardNorm = 8;
float hadamard_row(const char* row, DType dtype, int64_t width, float* out);

// Applies the orthonormal Hadamard matrix, which is its own inverse, to every `block` channels.
// `block` is a power of two up to 64.
void hadamard_in_place(float* x, int64_t width, int block);

// Writes quantized_width(width) int8 values plus `offset`, and returns their scale, which is NaN if
// the row is not finite. `scratch` needs quantized_width(width) floats.
float quantize_row(const char* row, DType dtype, int64_t width, int offset, float* scratch,
                   char* codes);

}  // namespace pm::cpu::PM_ISA
