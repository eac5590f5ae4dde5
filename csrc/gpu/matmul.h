#pragma once

#include "kernels.h"

namespace pm::gpu {

// The type that a product of these multiplies in. 16 bits need operands that are alike and aligned.
DType operand_type(const void* x, DType dtype, const Weight& weight);

// Rows past the last offset are zeroed only if `zero_rest`.
void launch_matmul(const MatmulArgs& args, bool zero_rest, void* stream);

}  // namespace pm::gpu
