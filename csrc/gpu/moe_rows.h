// The part of combine that the fused MoE kernel also uses.
#pragma once

#include "kernels.h"

namespace pm::gpu {

// Combine, for rows that may be of another type than the result.
void launch_combine(const CombineArgs& args, DType rows_dtype, void* stream);

}  // namespace pm::gpu
