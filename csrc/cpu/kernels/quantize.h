// a8w8's number format, for weights and activations alike: every 64 channels are multiplied by a
// Hadamard matrix, which spreads outliers so that one int8 scale serves a whole row. The rotations
// of the two factors cancel in their product.
#pragma once

#include "cpu/kernels/vector.h"

namespace pm::cpu::PM_ISA {

constexpr int64_t kRotatedChannels = 64;

constexpr int64_t quantized_width(int64_t width) { return round_up(width, kRotatedChannels); }

// Writes quantized_width(width) codes plus `offset`, using as many floats of `scratch`, and returns
// their scale, which is NaN if the row is not finite.
float quantize_row(const char* row, DType dtype, int64_t width, int offset, float* scratch,
                   char* codes);

}  // namespace pm::cpu::PM_ISA
