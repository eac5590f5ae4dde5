// The check of the matrix instruction.
#pragma once

#include <cstdint>

namespace pm::gpu {

struct MatrixCheck {
  int32_t instruction;  // an index into kInstructionNames
  int32_t wrong;
};

// Compares the current device's matrix instruction with plain multiply-add, and waits for the
// answer. `result` is host memory that the device can write to.
void check_matrix_instruction(MatrixCheck* result);

}  // namespace pm::gpu
