// Parallel loops and index checks for the per-ISA files.
//
// Those files keep everything inside namespace PM_ISA and use no templates of the standard library,
// because the linker would merge their copies across instruction sets. A test checks the objects.
#pragma once

#include "common/entry_points.h"
#include "common/number_formats.h"
#include "cpu/runtime.h"

#define PM_INLINE inline __attribute__((always_inline))

namespace pm::cpu::PM_ISA {

// Calls body(task, scratch) for each task; see run_tasks.
template <class Body>
void parallel_for(int64_t tasks, size_t scratch_bytes, const Body& body) {
  const TaskFunction call = [](const void* context, int64_t task, char* scratch) {
    (*static_cast<const Body*>(context))(task, scratch);
  };
  run_tasks(tasks, scratch_bytes, call, &body);
}

// Calls body(row, scratch) for each row, in tasks large enough to be worth scheduling.
template <class Body>
void parallel_rows(int64_t rows, int64_t work_per_row, size_t scratch_bytes, const Body& body) {
  constexpr int64_t kWorkPerTask = 8192;
  const int64_t step = ceil_div(kWorkPerTask, max64(work_per_row, 1));
  parallel_for(ceil_div(rows, step), scratch_bytes, [&](int64_t task, char* scratch) {
    for (int64_t row = task * step; row < min64(rows, (task + 1) * step); ++row) body(row, scratch);
  });
}

// Prefetches `bytes` from `start` on, which may be out of bounds. Locality 3 is L1, and 2 is L2.
template <int kLocality = 3>
PM_INLINE void prefetch(uintptr_t start, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine)
    __builtin_prefetch(reinterpret_cast<const void*>(start + at), 0, kLocality);
}

inline void check_indices(const char* name, const int32_t* values, int64_t count, int64_t lowest,
                          int64_t end) {
  for (int64_t i = 0; i < count; ++i) {
    if (values[i] < lowest || values[i] >= end) {
      fail("%s holds %d, outside [%" PRId64 ", %" PRId64 ")", name, values[i], lowest, end);
    }
  }
}

// `offsets` has segments + 1 entries, which must start at 0, never decrease and not exceed `rows`.
inline void check_offsets(const char* name, const int32_t* offsets, int64_t segments,
                          int64_t rows) {
  check_indices(name, offsets, segments + 1, 0, rows + 1);
  if (offsets[0] != 0) fail("%s must start at 0, got %d", name, offsets[0]);
  for (int64_t i = 0; i < segments; ++i) {
    if (offsets[i] > offsets[i + 1])
      fail("%s falls from %d to %d", name, offsets[i], offsets[i + 1]);
  }
}

inline void check_query_starts(const int32_t* starts, int64_t sequences, int64_t tokens) {
  check_offsets("query_starts", starts, sequences, tokens);
  if (starts[sequences] != tokens)
    fail("query_starts must end at the %" PRId64 " rows given, got %d", tokens, starts[sequences]);
}

}  // namespace pm::cpu::PM_ISA
