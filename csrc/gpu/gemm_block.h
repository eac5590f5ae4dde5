// What the GEMM kernels share: how a block finds its tile, and how it writes the result.
#pragma once

#include "gpu/matmul.h"

namespace pm::gpu {

// A block's tile, and how its four warps divide the rows, the columns and the depth.
template <int kR, int kC, int kRW, int kCW>
struct BlockShape {
  static constexpr int kRows = kR, kColumns = kC, kThreads = 4 * kLanes;
  static constexpr int kRowWarps = kRW, kColumnWarps = kCW, kDepthWarps = 4 / (kRW * kCW);
  // The epilogue holds one slice (a 16-row tile from each warp) in shared memory at a time.
  static constexpr int kSliceRows = min64(kRows, kRowWarps* kTileSize), kSumStride = kColumns + 4;
  static constexpr int kSumBytes = kDepthWarps * kSliceRows * kSumStride * sizeof(float);
};

// With few rows, reading the weights is the bottleneck, and narrow tiles give more blocks.
using FewRows = BlockShape<16, 32, 1, 1>;
using SomeRows = BlockShape<64, 64, 2, 2>;
// Each warp accumulates 64x64, in 128 registers at 32 lanes, and does 16 MMAs per 8 fragment loads.
using ManyRows = BlockShape<128, 128, 2, 2>;
// A narrower tile would read more bytes of activations than of 4-bit codes.
using PackedRows = BlockShape<16, 128, 1, 4>;

struct GemmParams {
  GemmParams(const MatmulArgs& a, int splits, bool zero_tail)
      : args(a),
        quantized_row(a.weight),
        weight_stride(matrix_bytes(a.weight)),
        depth(code_count(a.weight)),
        width(output_width(a)),
        group_rows(a.rows / max64(a.weight.groups, 1)),
        splits(splits),
        zero_tail(zero_tail && a.offsets),
        faults(fault_flag()) {
    if (a.x_rows == 0) args.x = a.weight.data;  // masked copies still load from x's start
  }

  // Sets the order of the blocks, and returns their number.
  template <class Shape>
  int64_t lay_out_grid() {
    // Consecutive blocks cover this many row tiles per column, so that they share operands in L2.
    constexpr int kSwizzleTiles = 8;
    const int64_t row_tiles = row_tile_bound(args, Shape::kRows);
    swizzle_tiles = min64(row_tiles, kSwizzleTiles);
    column_tiles = ceil_div(args.weight.outputs, Shape::kColumns);
    return round_up(row_tiles, swizzle_tiles) * column_tiles * splits;
  }

  MatmulArgs args;
  QuantizedRow quantized_row;
  int64_t weight_stride;  // between groups, in bytes
  int32_t depth;
  int32_t width;       // columns of the output
  int32_t group_rows;  // average rows per group
  int32_t splits;      // blocks that divide the depth; each has an output [rows, width] of its own
  int32_t swizzle_tiles = 0, column_tiles = 0;
  bool zero_tail;
  FaultFlag faults;
};

// These two need 16-bit operands, and a quantised weight must be one for which has_codes is true.
void launch_packed_gemm(const GemmParams& params, void* stream);
void launch_one_row_gemm(const GemmParams& params, void* stream);
// `tile_rows` picks FewRows, SomeRows or, for a 16-bit type, ManyRows.
void launch_tiled_gemm(const GemmParams& params, int tile_rows, void* stream);

// Returns a group's bias, or null. The tail, whose group is past the last, has none.
PM_DEVICE const float* group_bias(const MatmulArgs& a, int group) {
  return a.bias && group < a.weight.groups ? a.bias + group * a.weight.outputs : nullptr;
}

// Applies the bias and the activation to the Vec of outputs from `output` on. sums(false) returns
// their sums, and sums(true) those of the `up` columns that a gated activation multiplies them by.
template <class Sums>
PM_DEVICE Vec finish_outputs(const MatmulArgs& a, const float* biases, int width, int output,
                             Sums sums) {
  const auto biased = [&](bool is_up) {
    Vec vec = sums(is_up);
    if (!biases) return vec;
    const Vec bias = load_vec(biases, output + is_up * width, DType::kFloat32, width - output);
    PM_UNROLL
    for (int i = 0; i < kVec; ++i) vec.value[i] += bias.value[i];
    return vec;
  };
  Vec vec = biased(false);
  if (a.activation.nonlinearity == Nonlinearity::kClampedSwiglu) {
    const Vec up = biased(true);
    PM_UNROLL
    for (int i = 0; i < kVec; ++i)
      vec.value[i] =
          clamped_swiglu(vec.value[i], up.value[i], a.activation.alpha, a.activation.limit);
    return vec;
  }
  if (a.activation.nonlinearity != Nonlinearity::kNone) {
    PM_UNROLL
    for (float& value : vec.value) value = activate(a.activation.nonlinearity, value);
  }
  if (a.activation.gated) {
    const Vec up = biased(true);
    PM_UNROLL
    for (int i = 0; i < kVec; ++i) vec.value[i] *= up.value[i];
  }
  return vec;
}

// The part of the GEMM that this block computes. When the activation is gated, the second half of
// the tile's columns are the `up` columns that belong to the first half.
template <class Shape>
class GemmBlock {
 public:
  PM_DEVICE explicit GemmBlock(const GemmParams& p) : p_(p) {
    const int tile = block_index() / p.splits, band = tile / (p.swizzle_tiles * p.column_tiles);
    const WorkItem work = find_work_item(band * p.swizzle_tiles + tile % p.swizzle_tiles,
                                         p.args.weight.groups + p.zero_tail, [&](int group) {
                                           const RowRange range = rows_of(group);
                                           return ceil_div(range.end - range.begin, Shape::kRows);
                                         });
    group_ = work.segment;
    if (is_idle()) return;
    rows_ = rows_of(group_);
    rows_.begin += work.item * Shape::kRows;
    first_output_ = tile / p.swizzle_tiles % p.column_tiles * tile_outputs();
  }

  PM_DEVICE bool is_idle() const { return group_ < 0; }
  PM_DEVICE const char* matrix() const {
    return static_cast<const char*>(p_.args.weight.data) +
           (in_tail() ? 0 : group_) * p_.weight_stride;
  }

  // This block's share of the steps of `step_depth` inputs.
  PM_DEVICE RowRange steps(int step_depth) const {
    const int count = in_tail() ? 0 : (p_.depth + step_depth - 1) / step_depth;
    return {split() * count / p_.splits, (split() + 1) * count / p_.splits};
  }

  // Returns the row of x for a row of the tile, or -1 if there is none.
  PM_DEVICE int32_t x_row(int tile_row) const {
    if (tile_row >= rows_.end - rows_.begin || in_tail()) return -1;
    const MatmulArgs& a = p_.args;
    if (!a.gather) return row_in_memory(tile_row);
    const int32_t row = a.gather[rows_.begin + tile_row];
    return p_.faults.check(row >= 0 && row < a.x_rows, Fault::kRowTokens) ? row : -1;
  }

  // Returns the row of the weight for a column of the tile, or -1 if there is none.
  PM_DEVICE int32_t weight_row(int tile_column) const {
    const int is_up = tile_column >= tile_outputs();
    const int output = first_output_ + tile_column - is_up * tile_outputs();
    return output < p_.width ? output + is_up * p_.width : -1;
  }

  // Adds the depth warps' sums of one slice, which are in shared memory, and writes the outputs.
  PM_DEVICE void write_slice(int slice) const {
    const MatmulArgs& a = p_.args;
    const float* sums = reinterpret_cast<const float*>(shared_memory());
    const int vecs = tile_outputs() / kVec;
    for (int item = thread_index(); item < Shape::kSliceRows * vecs; item += Shape::kThreads) {
      const int slice_row = item / vecs, column = item % vecs * kVec;
      const int output = first_output_ + column;
      const int tile_row = slice_row / kTileSize * (Shape::kRows / Shape::kRowWarps) +
                           slice * kTileSize + slice_row % kTileSize;
      if (tile_row >= rows_.end - rows_.begin || output >= p_.width) continue;
      const Vec vec = finish_outputs(a, group_bias(a, group_), p_.width, output, [&](bool is_up) {
        Vec total{};
        PM_UNROLL
        for (int warp = 0; warp < Shape::kDepthWarps; ++warp) {
          const auto part = *reinterpret_cast<const Words<kVec>*>(
              sums + (warp * Shape::kSliceRows + slice_row) * Shape::kSumStride + column +
              is_up * Shape::kColumns / 2);
          PM_UNROLL
          for (int i = 0; i < kVec; ++i) total.value[i] += reinterpret_bits<float>(part.word[i]);
        }
        return total;
      });
      store_vec(a.out, (split() * a.rows + row_in_memory(tile_row)) * p_.width + output,
                a.out_dtype, p_.width - output, in_tail() ? Vec{} : vec);
    }
  }

 private:
  PM_DEVICE int split() const { return block_index() % p_.splits; }
  PM_DEVICE bool in_tail() const { return group_ == p_.args.weight.groups; }
  PM_DEVICE int tile_outputs() const { return Shape::kColumns >> p_.args.activation.gated; }

  PM_DEVICE RowRange rows_of(int group) const {
    const MatmulArgs& a = p_.args;
    if (!a.offsets) return {group * p_.group_rows, (group + 1) * p_.group_rows};
    return checked_rows(a.offsets, group, a.weight.groups, a.rows, p_.faults);
  }

  // A per-head GEMM runs as a grouped one over rows sorted by head. This returns the unsorted row.
  PM_DEVICE int32_t row_in_memory(int tile_row) const {
    const int32_t row = rows_.begin + tile_row, heads = p_.args.weight.groups;
    return p_.args.per_head ? (row - group_ * p_.group_rows) * heads + group_ : row;
  }

  const GemmParams& p_;
  int32_t group_, first_output_ = 0;
  RowRange rows_{};
};

}  // namespace pm::gpu
