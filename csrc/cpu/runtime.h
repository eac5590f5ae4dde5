// The thread pool's interface for the kernels.
//
// Per-ISA files include this header, so it holds only declarations. The linker keeps one copy of an
// inline function, and could give baseline code the copy that was compiled for AVX-512.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pm::cpu {

int thread_count();

// Whether a memory-bound loop is faster without prefetch instructions. On AMD Zen they cost a
// one-row GEMM up to a third of its speed, whereas Intel's server cores need them.
bool hardware_prefetch_is_faster();

using TaskFunction = void (*)(const void* context, int64_t task, char* scratch);

// Runs tasks [0, count), giving each `scratch_bytes` of its thread's own 64-byte-aligned memory. A
// thread takes consecutive tasks where it can, so a task may prefetch for the one after it. Tasks
// must not throw or call run_tasks.
void run_tasks(int64_t count, size_t scratch_bytes, TaskFunction function, const void* context);

}  // namespace pm::cpu
