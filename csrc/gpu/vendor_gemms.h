// The GEMMs that the vendors' libraries do better than ours. In each, out = x * weight^T, all three
// are row-major and aligned to 16 bytes, and the sums are float32.
#pragma once

#include "kernels.h"

namespace pm::gpu {

// The scratch memory that a library gets for one call.
constexpr size_t kVendorScratchBytes = 8 << 20;

struct BlasGemm {
  DType dtype, out_dtype;
  const void *x, *weight;
  void* out;
  int32_t rows, outputs, depth;
  void* scratch;  // aligned to 256 bytes
};

// Whether cuBLASLt or rocBLAS can be loaded. Neither is needed to build.
bool has_blas();
// Returns false, having launched nothing, if the library has no kernel for this GEMM.
bool launch_blas(const BlasGemm& gemm, void* stream);

// bfloat16 GEMMs, each of which has an entry in every array. The arrays are in device memory.
struct GroupedGemms {
  struct Shape {
    int32_t rows, outputs, depth;
  };
  int32_t count;
  Shape* shapes;
  const void **x, **weights;
  void** outs;
  int64_t *operand_strides, *out_strides;
  void* scratch;
};

#ifdef PM_HAS_CUTLASS
constexpr bool kHasCutlass = true;
void launch_cutlass(const GroupedGemms& gemms, void* stream);
#else
constexpr bool kHasCutlass = false;
inline void launch_cutlass(const GroupedGemms&, void*) {}
#endif

}  // namespace pm::gpu
