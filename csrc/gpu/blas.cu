// Calls cuBLASLt or rocBLAS, which are loaded at run time. The few names that are needed are
// declared here, as both have kept them the same since CUDA 11 and ROCm 4.
//
// Both are column-major, so they see each matrix transposed and compute out^T = weight * x^T.
#include <dlfcn.h>

#include <map>
#include <mutex>

#include "gpu/launch.h"
#include "gpu/vendor_gemms.h"

namespace pm::gpu {
namespace {

using Status = int;  // 0 is success
using Opaque = void*;
constexpr float kOne = 1, kZero = 0;

// A function of a shared library, which is null if the library lacks it.
template <class... Parameters>
struct Function {
  Function(void* library, const char* name)
      : address(reinterpret_cast<Status (*)(Parameters...)>(dlsym(library, name))) {}
  bool operator()(Parameters... arguments) const { return address && address(arguments...) == 0; }

  Status (*address)(Parameters...);
};

// Prefers a library that the process uses already, which is known to suit the driver.
void* open_library(const char* symbol, std::initializer_list<const char*> names) {
  if (dlsym(RTLD_DEFAULT, symbol)) return RTLD_DEFAULT;
  for (int flags : {RTLD_NOLOAD, 0}) {
    for (const char* name : names) {
      if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL | flags)) return library;
    }
  }
  return RTLD_DEFAULT;
}

struct CublasLt {
  enum : int { kFloat32 = 0, kFloat16 = 2, kBFloat16 = 14, kCompute32F = 68, kTransposed = 1 };
  enum : int {
    kTransposeA = 3,
    kMaxWorkspace = 1,
    kReductions = 3,
    kAlignmentA = 5,
    kAlignmentD = 8
  };
  struct Heuristic {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    int32_t rest[6];
  };
  struct Owned {
    ~Owned() {
      if (object) destroy(object);
    }
    const Function<Opaque>& destroy;
    Opaque object = nullptr;
  };

  static int type_of(DType dtype) {
    return dtype == DType::kFloat32 ? kFloat32 : dtype == DType::kFloat16 ? kFloat16 : kBFloat16;
  }

  bool limit(Opaque preference) const {
    const uint64_t bytes = kVendorScratchBytes;
    // The other schemes would round the partial sums of a split depth to the output's type.
    const uint32_t in_float32 = 2, alignment = sizeof(Chunk);
    bool ok = set_preference(preference, kMaxWorkspace, &bytes, sizeof bytes) &&
              set_preference(preference, kReductions, &in_float32, sizeof in_float32);
    for (int matrix = kAlignmentA; matrix <= kAlignmentD; ++matrix)
      ok = ok && set_preference(preference, matrix, &alignment, sizeof alignment);
    return ok;
  }

  bool gemm(Opaque handle, const BlasGemm& g, void* stream) const {
    Owned operation{destroy_operation}, preference{destroy_preference};
    Owned weight{destroy_layout}, x{destroy_layout}, out{destroy_layout};
    const int32_t transposed = kTransposed;
    Heuristic best{};
    int found = 0;
    return create_operation(&operation.object, kCompute32F, kFloat32) &&
           set_operation(operation.object, kTransposeA, &transposed, sizeof transposed) &&
           create_layout(&weight.object, type_of(g.dtype), g.depth, g.outputs, g.depth) &&
           create_layout(&x.object, type_of(g.dtype), g.depth, g.rows, g.depth) &&
           create_layout(&out.object, type_of(g.out_dtype), g.outputs, g.rows, g.outputs) &&
           create_preference(&preference.object) && limit(preference.object) &&
           heuristic(handle, operation.object, weight.object, x.object, out.object, out.object,
                     preference.object, 1, &best, &found) &&
           found > 0 &&
           matmul(handle, operation.object, &kOne, g.weight, weight.object, g.x, x.object, &kZero,
                  g.out, out.object, g.out, out.object, best.algorithm, g.scratch,
                  kVendorScratchBytes, stream);
  }

  void* library = open_library("cublasLtCreate",
                               {"libcublasLt.so.12", "libcublasLt.so.13", "libcublasLt.so.11"});
  Function<Opaque*> create_handle{library, "cublasLtCreate"},
      create_preference{library, "cublasLtMatmulPreferenceCreate"};
  Function<Opaque*, int, int> create_operation{library, "cublasLtMatmulDescCreate"};
  Function<Opaque*, int, uint64_t, uint64_t, int64_t> create_layout{library,
                                                                    "cublasLtMatrixLayoutCreate"};
  Function<Opaque, int, const void*, size_t> set_operation{library,
                                                           "cublasLtMatmulDescSetAttribute"},
      set_preference{library, "cublasLtMatmulPreferenceSetAttribute"};
  Function<Opaque> destroy_operation{library, "cublasLtMatmulDescDestroy"},
      destroy_layout{library, "cublasLtMatrixLayoutDestroy"},
      destroy_preference{library, "cublasLtMatmulPreferenceDestroy"};
  Function<Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, int, Heuristic*, int*> heuristic{
      library, "cublasLtMatmulAlgoGetHeuristic"};
  Function<Opaque, Opaque, const void*, const void*, Opaque, const void*, Opaque, const void*,
           const void*, Opaque, void*, Opaque, const void*, void*, size_t, void*>
      matmul{library, "cublasLtMatmul"};
};

struct RocBlas {
  enum : int { kFloat16 = 150, kFloat32 = 151, kBFloat16 = 168, kAsIs = 111, kTransposed = 112 };
  enum : int { kNoAtomics = 0 };  // atomics would add partial sums in any order

  static int type_of(DType dtype) {
    return dtype == DType::kFloat32 ? kFloat32 : dtype == DType::kFloat16 ? kFloat16 : kBFloat16;
  }

  bool gemm(Opaque handle, const BlasGemm& g, void* stream) const {
    const int type = type_of(g.dtype), out_type = type_of(g.out_dtype);
    const bool launched =
        set_stream(handle, stream) && set_atomics(handle, kNoAtomics) &&
        set_workspace(handle, g.scratch, kVendorScratchBytes) &&
        gemm_ex(handle, kTransposed, kAsIs, g.outputs, g.rows, g.depth, &kOne, g.weight, type,
                g.depth, g.x, type, g.depth, &kZero, g.out, out_type, g.outputs, g.out, out_type,
                g.outputs, kFloat32, /*algorithm*/ 0, /*solution*/ 0, /*flags*/ 0);
    // The next set_stream would query this stream, which a graph's capture destroys when it ends.
    set_stream(handle, nullptr);
    return launched;
  }

  void* library = open_library("rocblas_create_handle", {"librocblas.so", "librocblas.so.4",
                                                         "librocblas.so.3", "librocblas.so.0"});
  Function<Opaque*> create_handle{library, "rocblas_create_handle"};
  Function<Opaque, void*> set_stream{library, "rocblas_set_stream"};
  Function<Opaque, int> set_atomics{library, "rocblas_set_atomics_mode"};
  Function<Opaque, void*, size_t> set_workspace{library, "rocblas_set_workspace"};
  Function<Opaque, int, int, int, int, int, const void*, const void*, int, int, const void*, int,
           int, const void*, const void*, int, int, void*, int, int, int, int, int32_t, uint32_t>
      gemm_ex{library, "rocblas_gemm_ex"};
};

const auto& blas() {
  static const std::conditional_t<kLanes == 32, CublasLt, RocBlas> loaded{};
  return loaded;
}

}  // namespace

bool has_blas() { return blas().create_handle.address; }

bool launch_blas(const BlasGemm& gemm, void* stream) {
  // A handle belongs to one card, and rocBLAS's holds the stream between calls.
  static std::mutex mutex;
  static std::map<const Card*, Opaque> handles;
  const std::lock_guard<std::mutex> lock(mutex);
  Opaque& handle = handles[&card()];
  if (!handle) {
    const RelaxedCapture relaxed;
    if (!blas().create_handle(&handle)) return handle = nullptr, false;
  }
  return blas().gemm(handle, gemm, stream);
}

}  // namespace pm::gpu
