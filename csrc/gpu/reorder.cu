// Gathers a GEMM's activations: into the input order of an act-order weight, or for a library.
#include "gpu/matmul.h"

namespace pm::gpu {
namespace {

constexpr int kThreads = 256;

struct ReorderParams {
  MatmulArgs args;
  int64_t weight_stride, order_offset;
  void* out;
  FaultFlag faults;
};

// Returns weight.groups for a row past the last offset. The GEMM checks the offsets.
PM_DEVICE int64_t group_of_row(const MatmulArgs& a, int64_t row) {
  if (!a.offsets) return a.per_head ? row % a.weight.groups : 0;
  int64_t low = 0, high = a.weight.groups;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (a.offsets[middle + 1] <= row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

PM_KERNEL(kThreads) void reorder_kernel(const ReorderParams p) {
  wait_for_earlier_kernels();
  const MatmulArgs& a = p.args;
  const int64_t row = block_index(), group = group_of_row(a, row), slots = a.weight.groupwise.slots;
  if (group == a.weight.groups) return;
  const int64_t source = a.gather ? a.gather[row] : row;
  const bool valid = p.faults.check(source >= 0 && source < a.x_rows, Fault::kRowTokens);
  if (slots == 0) {
    const int64_t width = a.weight.inputs;
    for (int64_t i = thread_index() * kVec; i < width; i += kThreads * kVec) {
      store_vec(p.out, row * width + i, a.dtype, width - i,
                valid ? load_vec(a.x, source * width + i, a.dtype, width - i) : Vec{});
    }
  }
  const auto* order = reinterpret_cast<const uint32_t*>(static_cast<const char*>(a.weight.data) +
                                                        group * p.weight_stride + p.order_offset);
  for (int64_t slot = thread_index(); slot < slots; slot += kThreads) {
    const int64_t input = order[slot];
    const float value = valid && input < a.weight.inputs
                            ? load_element(a.x, source * a.weight.inputs + input, a.dtype)
                            : 0;
    store_element(p.out, row * slots + slot, a.dtype, value);
  }
}

}  // namespace

MatmulArgs gather_rows(const MatmulArgs& a, void* workspace, void* stream) {
  launch(reorder_kernel, a.rows, kThreads, 0, stream,
         {a, matrix_bytes(a.weight), order_offset(a.weight), workspace, fault_flag()});
  return reading_from(workspace, a);
}

}  // namespace pm::gpu
