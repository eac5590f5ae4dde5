// Stand-ins for cuBLASLt, rocBLAS and CUTLASS. The first two follow BLAS's column-major definition,
// so they check the transposes, leading dimensions and types that the kernels pass.
#include "gpu/vendor_gemms.h"

#include <cstdlib>
#include <cstring>
#include <vector>

#include "platform.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace pm::gpu {
namespace {

int library_calls = 0;

struct Matrix {
  const void* data;
  DType dtype;
  int64_t leading;
  bool transposed = false;

  // Returns op(matrix), or its transpose, as rows of floats.
  std::vector<float> read(int64_t rows, int64_t columns, bool flipped) const {
    std::vector<float> values(rows * columns);
    for (int64_t i = 0; i < rows * columns; ++i) {
      const int64_t row = i / columns, column = i % columns;
      const uint32_t bits = static_cast<const uint16_t*>(
          data)[transposed != flipped ? column + row * leading : row + column * leading];
      const uint32_t widened = bits << 16;
      std::memcpy(&values[i], &widened, sizeof(float));
      if (dtype == DType::kFloat16) values[i] = from_float16(bits);
    }
    return values;
  }

  void write(int64_t row, int64_t column, float value) const {
    void* to = const_cast<void*>(data);
    const int64_t index = row + column * leading;
    if (dtype == DType::kFloat32) return void(static_cast<float*>(to)[index] = value);
    static_cast<uint16_t*>(to)[index] =
        dtype == DType::kFloat16 ? to_float16_pair(value, 0) : to_bfloat16_pair(value, 0);
  }
};

// d[m, n] = op(a)[m, k] * op(b)[k, n]
void multiply(int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, Matrix d) {
  const std::vector<float> left = a.read(m, k, false), right = b.read(n, k, true);
  for (int64_t i = 0; i < m * n; ++i) {
    float sum = 0;
    for (int64_t j = 0; j < k; ++j) sum += left[i % m * k + j] * right[i / m * k + j];
    d.write(i % m, i / m, sum);
  }
}

// Runs `work` as a kernel of one thread, since only a kernel may touch device memory.
emulated::Error_t run_on_device(void* stream, std::function<void()> work) {
  ++library_calls;
  return emulated::submit(static_cast<emulated::Stream_t>(stream), [work] {
    return emulated::run_grid(1, kLanes, 0, [&] {
      if (thread_index() == 0) work();
    });
  });
}

// EMULATED_BLAS makes the library misbehave in one of the ways that a real one could.
int blas(void* stream, int64_t m, int64_t n, int64_t k, const float* alpha, Matrix a, Matrix b,
         const float* beta, Matrix d) {
  const char* setting = std::getenv("EMULATED_BLAS");
  const auto is = [&](const char* name) { return setting && std::strcmp(setting, name) == 0; };
  if (is("crashes")) std::abort();
  if (is("refuses") || *alpha != 1 || *beta != 0) return 1;
  const int64_t depth = is("is wrong") ? k - 1 : k;
  return run_on_device(stream, [=] { multiply(m, n, depth, a, b, d); }) != emulated::Success;
}

// One type serves for all of cuBLASLt's descriptors.
struct Descriptor {
  int type;
  int64_t rows, columns, leading;
  int32_t transposes[2];
};

int create(Descriptor** result, Descriptor value = {}) {
  return *result = new Descriptor(value), 0;
}

Matrix cuda_matrix(const void* data, const Descriptor* layout, bool transposed = false) {
  const DType dtype = layout->type == 0   ? DType::kFloat32
                      : layout->type == 2 ? DType::kFloat16
                                          : DType::kBFloat16;
  return {data, dtype, layout->leading, transposed};
}

Matrix roc_matrix(const void* data, int type, int leading, int operation = 111) {
  const DType dtype = type == 151   ? DType::kFloat32
                      : type == 150 ? DType::kFloat16
                                    : DType::kBFloat16;
  return {data, dtype, leading, operation == 112};
}

void* roc_stream = nullptr;

}  // namespace

EXPORTED int emulated_library_calls() { return library_calls; }

EXPORTED int cublasLtCreate(Descriptor** handle) { return create(handle); }
EXPORTED int cublasLtMatmulPreferenceCreate(Descriptor** result) { return create(result); }
EXPORTED int cublasLtMatmulDescCreate(Descriptor** result, int, int) { return create(result); }
EXPORTED int cublasLtMatrixLayoutCreate(Descriptor** result, int type, int64_t rows,
                                        int64_t columns, int64_t leading) {
  return leading < rows || create(result, {type, rows, columns, leading, {}});
}
EXPORTED int cublasLtMatmulPreferenceDestroy(Descriptor* object) { return delete object, 0; }
EXPORTED int cublasLtMatmulDescDestroy(Descriptor* object) { return delete object, 0; }
EXPORTED int cublasLtMatrixLayoutDestroy(Descriptor* object) { return delete object, 0; }
EXPORTED int cublasLtMatmulPreferenceSetAttribute(void*, int attribute, const void*, size_t bytes) {
  return bytes != (attribute == 1 ? 8 : 4);
}
EXPORTED int cublasLtMatmulDescSetAttribute(Descriptor* operation, int attribute,
                                            const int32_t* value, size_t bytes) {
  if (bytes != 4 || (attribute != 3 && attribute != 4)) return 1;
  return operation->transposes[attribute - 3] = *value, 0;
}
EXPORTED int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                            void* result, int* found) {
  std::memset(result, 0, 96);
  return *found = 1, 0;
}

EXPORTED int cublasLtMatmul(void*, const Descriptor* operation, const float* alpha, const void* a,
                            const Descriptor* a_layout, const void* b, const Descriptor* b_layout,
                            const float* beta, const void*, void*, void* d,
                            const Descriptor* d_layout, void*, void* workspace, size_t,
                            void* stream) {
  const auto [flip_a, flip_b] = operation->transposes;
  const auto size = [](const Descriptor* layout, bool columns) {
    return columns ? layout->columns : layout->rows;
  };
  const int64_t m = size(a_layout, flip_a), k = size(a_layout, !flip_a),
                n = size(b_layout, !flip_b);
  if (k != size(b_layout, flip_b) || m != d_layout->rows || n != d_layout->columns ||
      reinterpret_cast<uintptr_t>(workspace) % 256) {
    return 1;
  }
  return blas(stream, m, n, k, alpha, cuda_matrix(a, a_layout, flip_a),
              cuda_matrix(b, b_layout, flip_b), beta, cuda_matrix(d, d_layout));
}

EXPORTED int rocblas_create_handle(Descriptor** handle) { return create(handle); }
EXPORTED int rocblas_set_stream(void*, void* stream) { return roc_stream = stream, 0; }
EXPORTED int rocblas_set_atomics_mode(void*, int) { return 0; }
EXPORTED int rocblas_set_workspace(void*, void*, size_t) { return 0; }

EXPORTED int rocblas_gemm_ex(void*, int a_operation, int b_operation, int m, int n, int k,
                             const float* alpha, const void* a, int a_type, int a_leading,
                             const void* b, int b_type, int b_leading, const float* beta,
                             const void*, int, int, void* d, int d_type, int d_leading,
                             int compute_type, int, int, uint32_t) {
  return compute_type != 151 ||
         blas(roc_stream, m, n, k, alpha, roc_matrix(a, a_type, a_leading, a_operation),
              roc_matrix(b, b_type, b_leading, b_operation), beta,
              roc_matrix(d, d_type, d_leading));
}

#ifdef PM_HAS_CUTLASS
void launch_cutlass(const GroupedGemms& g, void* stream) {
  run_on_device(stream, [g] {
    for (int i = 0; i < g.count; ++i) {
      multiply(g.shapes[i].outputs, g.shapes[i].rows, g.shapes[i].depth,
               {g.weights[i], DType::kBFloat16, g.operand_strides[i], true},
               {g.x[i], DType::kBFloat16, g.operand_strides[i]},
               {g.outs[i], DType::kBFloat16, g.out_strides[i]});
    }
  });
}
#endif

}  // namespace pm::gpu
