// Fits a prefill GEMM to a vendor's library, which takes only 16-bit operands in plain rows and
// applies no activation.
#include "gpu/matmul.h"
#include "gpu/vendor_gemms.h"

namespace pm::gpu {
namespace {

// With fewer rows in a group, the weight's bytes are the limit and our kernels do as well.
constexpr int64_t kMinLibraryRows = 64;
// Writing a quantised weight out in 16 bits pays from about this many rows.
constexpr int64_t kMinDequantizedRows = 512;
constexpr int64_t kMaxDequantizedBytes = 512 << 20;
// A dense GEMM with a bias or an activation runs in chunks of rows whose sums take at most this.
constexpr int64_t kMaxSumBytes = 128 << 20;

bool has_epilogue(const MatmulArgs& a) {
  return a.bias || a.activation.gated || a.activation.nonlinearity != Nonlinearity::kNone;
}

bool fits_library(const MatmulArgs& a) {
  return a.rows >= kMinLibraryRows * a.weight.groups && !a.per_head && a.x_rows > 0 &&
         a.weight.outputs % kVec == 0 && is_aligned(a.out) &&
         operand_type(a.x, a.dtype, a.weight) != DType::kFloat32;
}

int64_t dequantized_bytes(const Weight& w) {
  return is_quantized(w.format) ? w.outputs * code_count(w) * sizeof(Float16) : 0;
}

void* allocate_scratch(Arena& arena) {
  constexpr int kAlignment = 256;
  const auto address =
      reinterpret_cast<intptr_t>(arena.alloc<char>(kVendorScratchBytes + kAlignment));
  return reinterpret_cast<void*>(round_up(address, kAlignment));
}

struct DenseWorkspace {
  DenseWorkspace(Arena& arena, const MatmulArgs& a)
      : chunks(has_epilogue(a) ? ceil_div(a.rows * a.weight.outputs * sizeof(float), kMaxSumBytes)
                               : 1),
        chunk_rows(min64(round_up(ceil_div(a.rows, chunks), 128), a.rows)),
        weight(arena.alloc<char>(dequantized_bytes(a.weight))),
        sums(arena.alloc<float>(has_epilogue(a) ? chunk_rows * a.weight.outputs : 0)),
        scratch(allocate_scratch(arena)) {}
  int64_t chunks, chunk_rows;
  void *weight, *sums, *scratch;
};

struct DequantizeParams {
  const char* codes;
  QuantizedRow layout;
  int32_t depth;
  DType dtype;
  void* out;
};

// Each block handles one row.
PM_KERNEL(kMaxThreads) void dequantize_kernel(const DequantizeParams p) {
  wait_for_earlier_kernels();
  const int64_t row = block_index();
  for (int column = thread_index() * kVec; column < p.depth; column += kMaxThreads * kVec) {
    const QuantizedVec codes = load_quantized(p.codes + row * p.layout.bytes, p.layout, column);
    store_vec(p.out, row * p.depth + column, p.dtype, kVec, dequantize(codes, p.layout, column));
  }
}

struct GroupedWorkspace {
  GroupedWorkspace(Arena& arena, const MatmulArgs& a)
      : gemms{int32_t(a.weight.groups),
              arena.alloc<GroupedGemms::Shape>(a.weight.groups),
              arena.alloc<const void*>(a.weight.groups),
              arena.alloc<const void*>(a.weight.groups),
              arena.alloc<void*>(a.weight.groups),
              arena.alloc<int64_t>(a.weight.groups),
              arena.alloc<int64_t>(a.weight.groups),
              allocate_scratch(arena)},
        gathered(arena.alloc<BFloat16>(a.gather ? a.rows * a.weight.inputs : 0)),
        sums(arena.alloc<BFloat16>(has_epilogue(a) ? a.rows * a.weight.outputs : 0)) {}
  GroupedGemms gemms;
  void *gathered, *sums;
};

struct DescribeParams {
  MatmulArgs args;
  int64_t weight_stride;
  GroupedGemms gemms;
  FaultFlag faults;
};

// Each thread describes one group, so that the host never needs the offsets.
PM_KERNEL(kMaxThreads) void describe_groups_kernel(const DescribeParams p) {
  wait_for_earlier_kernels();
  const MatmulArgs& a = p.args;
  const Weight& w = a.weight;
  const int group = block_index() * kMaxThreads + thread_index();
  if (group >= w.groups) return;
  const RowRange rows = checked_rows(a.offsets, group, w.groups, a.rows, p.faults);
  p.gemms.shapes[group] = {rows.end - rows.begin, int32_t(w.outputs), int32_t(w.inputs)};
  p.gemms.x[group] = static_cast<const BFloat16*>(a.x) + rows.begin * w.inputs;
  p.gemms.weights[group] = static_cast<const char*>(w.data) + group * p.weight_stride;
  p.gemms.outs[group] = static_cast<BFloat16*>(a.out) + rows.begin * w.outputs;
  p.gemms.operand_strides[group] = w.inputs;
  p.gemms.out_strides[group] = w.outputs;
}

}  // namespace

bool suits_blas(const MatmulArgs& a) {
  const bool pays =
      !is_quantized(a.weight.format) ||
      (a.rows >= kMinDequantizedRows && dequantized_bytes(a.weight) <= kMaxDequantizedBytes);
  return uses(Variant::kBlas) && !a.offsets && pays && fits_library(a);
}

size_t blas_workspace_bytes(const MatmulArgs& a) { return bytes_of<DenseWorkspace>(a); }

bool matmul_with_blas(const MatmulArgs& a, void* memory, void* stream) {
  const auto w = lay_out<DenseWorkspace>(memory, a);
  const int32_t depth = code_count(a.weight), outputs = a.weight.outputs;
  const void* weight = a.weight.data;
  if (is_quantized(a.weight.format)) {
    launch(dequantize_kernel, outputs, kMaxThreads, 0, stream,
           {static_cast<const char*>(weight), QuantizedRow(a.weight), depth, a.dtype, w.weight});
    weight = w.weight;
  }
  for (int64_t first = 0; first < a.rows; first += w.chunk_rows) {
    MatmulArgs chunk = a;
    chunk.rows = min64(w.chunk_rows, a.rows - first);
    chunk.x = static_cast<const char*>(a.x) + first * depth * element_bytes(a.dtype);
    chunk.out = static_cast<char*>(a.out) + first * output_width(a) * element_bytes(a.out_dtype);
    const MatmulArgs gemm =
        has_epilogue(a) ? writing_sums_to(w.sums, DType::kFloat32, chunk) : chunk;
    if (!launch_blas({a.dtype, gemm.out_dtype, gemm.x, weight, gemm.out, int32_t(gemm.rows),
                      outputs, depth, w.scratch},
                     stream)) {
      return false;
    }
    if (has_epilogue(a)) finish_sums(chunk, w.sums, DType::kFloat32, 1, stream);
  }
  return true;
}

// Its sums are bfloat16, so an activation after them would round a final result twice.
bool suits_cutlass(const MatmulArgs& a, GemmResult result) {
  return uses(Variant::kCutlass) && a.offsets && a.weight.groups > 0 &&
         a.weight.format == WeightFormat::kBFloat16 && a.out_dtype == DType::kBFloat16 &&
         (result == GemmResult::kIntermediate || !has_epilogue(a)) && fits_library(a);
}

size_t cutlass_workspace_bytes(const MatmulArgs& a) { return bytes_of<GroupedWorkspace>(a); }

void matmul_with_cutlass(const MatmulArgs& given, GemmResult result, void* memory, void* stream) {
  const auto w = lay_out<GroupedWorkspace>(memory, given);
  MatmulArgs a = given.gather ? gather_rows(given, w.gathered, stream) : given;
  if (has_epilogue(given)) a = writing_sums_to(w.sums, DType::kBFloat16, a);
  if (result == GemmResult::kFinal) clear_output(a, stream);
  launch(describe_groups_kernel, ceil_div(a.weight.groups, kMaxThreads), kMaxThreads, 0, stream,
         {a, matrix_bytes(a.weight), w.gemms, fault_flag()});
  launch_cutlass(w.gemms, stream);
  if (has_epilogue(given)) finish_sums(given, w.sums, DType::kBFloat16, 1, stream);
}

}  // namespace pm::gpu
