// The rotation of a8w8 and a8w4, for weights and activations alike: every 64 channels are
// multiplied by a Hadamard matrix, which spreads outliers so that one int8 scale serves a whole
// row. The rotations of the two factors cancel in their product.
#pragma once

#include "cpu/kernels/vector.h"

namespace pm::cpu::PM_ISA {

constexpr int64_t kRotatedChannels = 64;

constexpr int64_t quantized_width(int64_t width) { return round_up(width, kRotatedChannels); }

// Writes quantized_width(width) floats, which are kHadamardNorm times too large, and returns their
// peak_of.
constexpr float kHadamardNorm = 8;
float rotate_row(const char* row, DType dtype, int64_t width, float* out);

// Multiplies each `block` channels, a power of two up to 64, by the orthogonal Hadamard matrix,
// which is its own inverse.
void rotate_in_place(float* x, int64_t width, int block);

// Writes quantized_width(width) codes plus `offset`, using as many floats of `scratch`, and returns
// their scale, which is NaN if the row is not finite.
float quantize_row(const char* row, DType dtype, int64_t width, int offset, float* scratch,
                   char* codes);

}  // namespace pm::cpu::PM_ISA
