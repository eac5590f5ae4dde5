// Scalar helpers for the per-ISA files.
//
// Those files keep everything inside namespace PM_ISA and use no templates of the standard library,
// because the linker would merge their copies across instruction sets. A test checks the objects.
#pragma once

#include <cinttypes>
#include <cstring>

#include "cpu/runtime.h"
#include "kernels.h"

#define PM_INLINE inline __attribute__((always_inline))
#define PM_UNROLL _Pragma("GCC unroll 16")

namespace pm::cpu::PM_ISA {

constexpr float kInfinity = __builtin_inff();
constexpr float kNan = __builtin_nanf("");
constexpr int64_t kCacheLine = 64;

constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int64_t element_bytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Cuts arrays out of one buffer. On a null buffer it only adds up their sizes, so one constructor
// both sizes a workspace and lays it out.
class Carver {
 public:
  explicit Carver(void* buffer = nullptr) : buffer_(static_cast<char*>(buffer)) {}

  template <class T>
  T* take(int64_t count) {
    T* array = buffer_ ? reinterpret_cast<T*>(buffer_ + bytes_) : nullptr;
    bytes_ += round_up(count * sizeof(T), kCacheLine);
    return array;
  }

  size_t bytes() const { return bytes_; }

 private:
  char* buffer_;
  size_t bytes_ = 0;
};

// The size of a layout: a struct whose constructor takes a Carver and then `args`.
template <class Layout, class... Args>
size_t bytes_of(const Args&... args) {
  Carver carver;
  Layout{carver, args...};
  return carver.bytes();
}

template <class Layout, class... Args>
Layout lay_out(void* buffer, const Args&... args) {
  Carver carver(buffer);
  return Layout{carver, args...};
}

// Calls body(task, scratch) for each task; see run_tasks.
template <class Body>
void parallel_for(int64_t tasks, size_t scratch_bytes, const Body& body) {
  const TaskFunction call = [](const void* context, int64_t task, char* scratch) {
    (*static_cast<const Body*>(context))(task, scratch);
  };
  run_tasks(tasks, scratch_bytes, call, &body);
}

// Calls body(row, scratch) for each row, in tasks that are worth waking another thread for.
template <class Body>
void parallel_rows(int64_t rows, int64_t work_per_row, size_t scratch_bytes, const Body& body) {
  constexpr int64_t kWorkPerTask = 8192;
  const int64_t step = ceil_div(kWorkPerTask, greater(work_per_row, 1));
  parallel_for(ceil_div(rows, step), scratch_bytes, [&](int64_t task, char* scratch) {
    for (int64_t row = task * step; row < lesser(rows, (task + 1) * step); ++row)
      body(row, scratch);
  });
}

inline void check_indices(const char* name, const int32_t* values, int64_t count, int64_t lowest,
                          int64_t end) {
  for (int64_t i = 0; i < count; ++i) {
    if (values[i] < lowest || values[i] >= end) {
      fail("%s holds %d, outside [%" PRId64 ", %" PRId64 ")", name, values[i], lowest, end);
    }
  }
}

// `offsets` has segments + 1 entries, which must rise from 0 and stay within `rows`.
inline void check_offsets(const char* name, const int32_t* offsets, int64_t segments,
                          int64_t rows) {
  check_indices(name, offsets, segments + 1, 0, rows + 1);
  if (offsets[0] != 0) fail("%s must start at 0, got %d", name, offsets[0]);
  for (int64_t i = 0; i < segments; ++i) {
    if (offsets[i] > offsets[i + 1])
      fail("%s falls from %d to %d", name, offsets[i], offsets[i + 1]);
  }
}

}  // namespace pm::cpu::PM_ISA
