// Chooses the kernel for a GEMM, and adds the steps that it needs before and after.
#include "gpu/gemm_block.h"
#include "gpu/weight_codes.h"

namespace pm::gpu {
namespace {

// A split takes at least this many inputs, or filling its pipeline would be most of its work.
constexpr int64_t kMinSplitDepth = 512;
constexpr int64_t kMaxSplits = 16;
// Past this many rows in a group, expanding the codes again for every 16 costs more than it saves.
constexpr int64_t kMaxPackedRows = 64;
// Past this many, reading the weight again for each row costs more than a tile's idle rows.
constexpr int64_t kMaxSingleRows = 4;

enum class GemmKernel { kTiled, kPacked, kOneRow };

struct GemmPlan {
  GemmKernel kernel;
  int tile_rows = 0, splits = 1;
};

// Returns how many blocks should divide the depth, for the card to have `occupancy` on each
// multiprocessor. Their sums are added in a fixed order, so the result is deterministic.
template <class Shape>
int splits_for(const MatmulArgs& a, int occupancy) {
  const int64_t blocks =
      row_tile_bound(a, Shape::kRows) * ceil_div(a.weight.outputs, Shape::kColumns);
  const int64_t most = min64(code_count(a.weight) / kMinSplitDepth, kMaxSplits);
  return max64(min64(occupancy * card().multiprocessors / max64(blocks, 1), most), 1);
}

GemmPlan plan_of(const MatmulArgs& a) {
  const int64_t group_rows = a.rows / max64(a.weight.groups, 1);
  const bool is_16_bit = operand_type(a.x, a.dtype, a.weight) != DType::kFloat32;
  if (is_16_bit && uses(Variant::kPackedDequantization) && has_codes(a.weight) &&
      group_rows <= kMaxPackedRows) {
    return {GemmKernel::kPacked, 0, splits_for<PackedRows>(a, 2)};
  }
  if (is_16_bit && uses(Variant::kOneRowGemm) && group_rows <= kMaxSingleRows &&
      (has_codes(a.weight) || !is_quantized(a.weight.format))) {
    return {GemmKernel::kOneRow};
  }
  const auto fills_card = [&](int64_t side) {
    return 4 * ceil_div(a.rows, side) * ceil_div(a.weight.outputs, side) >=
           3 * card().multiprocessors;
  };
  if (group_rows <= FewRows::kRows ||
      (group_rows <= 2 * SomeRows::kRows && !fills_card(SomeRows::kRows))) {
    return {GemmKernel::kTiled, FewRows::kRows,
            uses(Variant::kSplitDepth) ? splits_for<FewRows>(a, 1) : 1};
  }
  const bool many = is_16_bit && group_rows > SomeRows::kRows && fills_card(ManyRows::kRows);
  return {GemmKernel::kTiled, many ? ManyRows::kRows : SomeRows::kRows};
}

// Returns the GEMM that is left once an act-order weight's inputs are in `reordered`.
MatmulArgs after_reordering(const MatmulArgs& a, const void* reordered) {
  return is_reordered(a.weight) ? reading_from(reordered, a) : a;
}

size_t scratch_bytes(const MatmulArgs& a, GemmResult result) {
  if (suits_cutlass(a, result)) return cutlass_workspace_bytes(a);
  const int splits = plan_of(a).splits;
  return max64(splits > 1 ? splits * a.rows * a.weight.outputs * sizeof(float) : 0,
               suits_blas(a) ? blas_workspace_bytes(a) : 0);
}

struct Workspace {
  Workspace(Arena& arena, const MatmulArgs& a, GemmResult result)
      : reordered(arena.alloc<char>(a.rows * a.weight.groupwise.slots * element_bytes(a.dtype))),
        scratch(arena.alloc<char>(scratch_bytes(after_reordering(a, reordered), result))) {}
  void *reordered, *scratch;
};

struct FinishParams {
  MatmulArgs args;
  const void* sums;  // [splits, rows, outputs]
  DType sums_dtype;
  int32_t splits;
};

// Finds the last group that starts at or before a row. Even bad offsets give 0 to `groups`.
PM_DEVICE int group_of(const MatmulArgs& a, int64_t row) {
  int low = 0, high = a.offsets ? a.weight.groups : 0;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (a.offsets[middle] <= row) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// Each thread computes one Vec of the output.
PM_KERNEL(kMaxThreads) void finish_sums_kernel(const FinishParams p) {
  wait_for_earlier_kernels();
  const MatmulArgs& a = p.args;
  const int64_t item = int64_t{block_index()} * kMaxThreads + thread_index();
  const int width = output_width(a), vecs = ceil_div(width, kVec);
  const int64_t row = item / vecs;
  const int output = (item - row * vecs) * kVec;
  if (row >= a.rows) return;
  const Vec vec = finish_outputs(
      a, a.bias ? group_bias(a, group_of(a, row)) : nullptr, width, output, [&](bool is_up) {
        Vec total{};
        for (int split = 0; split < p.splits; ++split) {
          const int64_t start = (split * a.rows + row) * a.weight.outputs + is_up * width;
          const Vec part = load_vec(p.sums, start + output, p.sums_dtype, width - output);
          PM_UNROLL
          for (int i = 0; i < kVec; ++i) total.value[i] += part.value[i];
        }
        return total;
      });
  store_vec(a.out, row * width + output, a.out_dtype, width - output, vec);
}

}  // namespace

int64_t row_tile_bound(const MatmulArgs& a, int64_t tile_rows) {
  if (!a.offsets) return a.weight.groups * ceil_div(a.rows / a.weight.groups, tile_rows);
  return min64(a.rows, a.rows / tile_rows + a.weight.groups + 1);
}

DType operand_type(const void* x, DType dtype, const Weight& weight) {
  const bool whole_chunks =
      code_count(weight) % kVec == 0 && is_aligned(x) && is_aligned(weight.data);
  const bool alike = is_quantized(weight.format) || dtype == float_type(weight.format);
  return alike && whole_chunks ? dtype : DType::kFloat32;
}

void finish_sums(const MatmulArgs& a, const void* sums, DType sums_dtype, int splits,
                 void* stream) {
  launch(finish_sums_kernel, ceil_div(a.rows * ceil_div(output_width(a), kVec), kMaxThreads),
         kMaxThreads, 0, stream, {a, sums, sums_dtype, splits});
}

size_t matmul_workspace_bytes(const MatmulArgs& a, GemmResult result) {
  return a.rows == 0 || a.weight.transposed ? 0 : bytes_of<Workspace>(a, result);
}

void launch_matmul(const MatmulArgs& given, GemmResult result, void* memory, void* stream) {
  if (given.rows == 0) return;
  if (given.weight.transposed) return launch_transposed_matmul(given, stream);
  const auto w = lay_out<Workspace>(memory, given, result);
  const MatmulArgs a = is_reordered(given.weight) ? gather_rows(given, w.reordered, stream) : given;
  if (suits_cutlass(a, result)) return matmul_with_cutlass(a, result, w.scratch, stream);
  if (suits_blas(a) && matmul_with_blas(a, w.scratch, stream)) return;
  const GemmPlan plan = plan_of(a);
  const GemmParams p(plan.splits > 1 ? writing_sums_to(w.scratch, DType::kFloat32, a) : a,
                     plan.splits, /*zero_tail=*/result == GemmResult::kFinal);
  switch (plan.kernel) {
    case GemmKernel::kTiled:
      launch_tiled_gemm(p, plan.tile_rows, stream);
      break;
    case GemmKernel::kPacked:
      launch_packed_gemm(p, stream);
      break;
    case GemmKernel::kOneRow:
      launch_one_row_gemm(p, stream);
  }
  if (plan.splits > 1) finish_sums(a, w.scratch, DType::kFloat32, plan.splits, stream);
}

size_t workspace_bytes(const MatmulArgs& a) {
  return matmul_workspace_bytes(a, GemmResult::kFinal);
}

void run(const MatmulArgs& a, void* workspace, void* stream) {
  launch_matmul(a, GemmResult::kFinal, workspace, stream);
}

}  // namespace pm::gpu
