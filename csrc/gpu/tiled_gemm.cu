// The grouped GEMM, with the row gather fused into its loads and the activation into its epilogue.
// A dense GEMM is the case of one group.
#include "gpu/matmul.h"

namespace pm::gpu {
namespace {

// A block's tile, and how its four warps divide the rows, the columns and the depth.
template <int kR, int kC, int kBytes, int kRW, int kCW>
struct BlockShape {
  static constexpr int kRows = kR, kColumns = kC, kDepthBytes = kBytes;
  static constexpr int kRowWarps = kRW, kColumnWarps = kCW, kDepthWarps = 4 / (kRW * kCW);
};

// With few rows, reading the weights is the bottleneck. Narrow tiles give enough blocks to fill the
// card, and deep steps keep enough bytes in flight.
using FewRows = BlockShape<16, 32, 512, 1, 1>;
using SomeRows = BlockShape<64, 64, 128, 2, 2>;
// Each warp accumulates 64x64, in 128 registers at 32 lanes, and does 16 MMAs per 8 fragment loads.
using ManyRows = BlockShape<128, 128, 64, 2, 2>;

constexpr int kThreads = 4 * kLanes;
// Consecutive blocks cover this many row tiles per column, so that they share operands in L2.
constexpr int kSwizzleTiles = 8;

struct GemmParams {
  MatmulArgs args;
  QuantizedRow quantized_row;
  int64_t weight_stride;  // between groups, in bytes
  int32_t depth;
  int32_t width;       // columns of the output
  int32_t group_rows;  // average rows per group
  int32_t swizzle_tiles, column_tiles;
  bool zero_tail;
  FaultFlag faults;
};

template <class Mma, class Shape, bool kQuantized>
struct SmemLayout {
  using T = typename Mma::T;
  static constexpr int kDepth = Shape::kDepthBytes / sizeof(T);
  using XCopy = TileCopy<Mma, Shape::kRows, kDepth, kThreads>;
  using WeightCopy =
      std::conditional_t<kQuantized, DequantizingCopy<T, Shape::kColumns, kDepth, kThreads>,
                         TileCopy<Mma, Shape::kColumns, kDepth, kThreads>>;
  static constexpr int kStageElements = XCopy::kElements + WeightCopy::kElements;
  // Quantised weights run only one tile ahead, so shared memory is better spent on more blocks.
  static constexpr int kStages =
      min64(stage_count<Mma>(kStageElements * sizeof(T)), kQuantized ? 2 : 4);
  static constexpr int kBytes = kStages * kStageElements * sizeof(T);
  // The epilogue reuses this memory, for one slice (a 16-row tile from each warp) at a time.
  static constexpr int kSliceRows = Shape::kRowWarps * kTileSize, kSumStride = Shape::kColumns + 4;
  static_assert(Shape::kDepthWarps * kSliceRows * kSumStride * sizeof(float) <= kBytes);
};

PM_DEVICE RowRange rows_of_group(const GemmParams& p, int group) {
  const MatmulArgs& a = p.args;
  if (!a.offsets) return {group * p.group_rows, (group + 1) * p.group_rows};
  return checked_rows(a.offsets, group, a.weight.groups, a.rows, p.faults);
}

// A per-head GEMM runs as a grouped one over rows sorted by head. This returns the unsorted row.
PM_DEVICE int32_t row_in_memory(const GemmParams& p, int group, int32_t row) {
  return p.args.per_head ? (row - group * p.group_rows) * int32_t(p.args.weight.groups) + group
                         : row;
}

// The epilogue adds the warps' split-K partial sums, then applies the bias and the activation. When
// gated, the tile's second half holds the `up` columns that belong to its first half.
template <class Shape, class L>
PM_DEVICE void write_slice(const GemmParams& p, int slice, int group, RowRange rows,
                           int first_output) {
  const MatmulArgs& a = p.args;
  const float* acc = reinterpret_cast<const float*>(shared_memory());
  const int vecs = Shape::kColumns / (a.activation.gated ? 2 : 1) / kVec;
  for (int item = thread_index(); item < L::kSliceRows * vecs; item += kThreads) {
    const int slice_row = item / vecs, column = item % vecs * kVec, output = first_output + column;
    const int row_offset = slice_row / kTileSize * (Shape::kRows / Shape::kRowWarps) +
                           slice * kTileSize + slice_row % kTileSize;
    if (row_offset >= rows.end - rows.begin || output >= p.width) continue;
    const auto total = [&](int tile_column, int bias_index) {
      Vec vec = a.bias ? load_vec(a.bias, bias_index, DType::kFloat32, p.width - output) : Vec{};
      PM_UNROLL
      for (int warp = 0; warp < Shape::kDepthWarps; ++warp) {
        const auto part = *reinterpret_cast<const Words<kVec>*>(
            acc + (warp * L::kSliceRows + slice_row) * L::kSumStride + tile_column);
        PM_UNROLL
        for (int i = 0; i < kVec; ++i) vec.value[i] += reinterpret_bits<float>(part.word[i]);
      }
      return vec;
    };
    Vec vec = total(column, output);
    if (a.activation.nonlinearity != Nonlinearity::kNone) {
      PM_UNROLL
      for (float& value : vec.value) value = activate(a.activation.nonlinearity, value);
    }
    if (a.activation.gated) {
      const Vec up = total(column + Shape::kColumns / 2, output + p.width);
      PM_UNROLL
      for (int i = 0; i < kVec; ++i) vec.value[i] *= up.value[i];
    }
    store_vec(a.out, int64_t{row_in_memory(p, group, rows.begin + row_offset)} * p.width + output,
              a.out_dtype, p.width - output, group == a.weight.groups ? Vec{} : vec);
  }
}

template <class Mma, class Shape, bool kQuantized>
PM_KERNEL(kThreads)
void matmul_kernel(const GemmParams p) {
  using T = typename Mma::T;
  using Tile = typename Mma::Tile;
  using L = SmemLayout<Mma, Shape, kQuantized>;
  using XCopy = typename L::XCopy;
  using WeightCopy = typename L::WeightCopy;
  constexpr int kM = Shape::kRows / Shape::kRowWarps / kTileSize;
  constexpr int kN = Shape::kColumns / Shape::kColumnWarps / kTileSize;
  constexpr int kWarpDepth = L::kDepth / Shape::kDepthWarps;
  const MatmulArgs& a = p.args;

  const int band = block_index() / (p.swizzle_tiles * p.column_tiles);
  const int row_tile = band * p.swizzle_tiles + block_index() % p.swizzle_tiles;
  const int column_tile = block_index() / p.swizzle_tiles % p.column_tiles;
  const WorkItem work = find_work_item(row_tile, a.weight.groups + p.zero_tail, [&](int group) {
    const RowRange range = rows_of_group(p, group);
    return ceil_div(range.end - range.begin, Shape::kRows);
  });
  if (work.segment < 0) return;
  RowRange rows = rows_of_group(p, work.segment);
  rows.begin += work.item * Shape::kRows;
  const bool in_tail = work.segment == a.weight.groups;
  const int tile_outputs = Shape::kColumns / (a.activation.gated ? 2 : 1);
  const int first_output = column_tile * tile_outputs;

  int32_t x_rows[XCopy::kPasses], weight_rows[WeightCopy::kPasses];
  PM_UNROLL
  for (int pass = 0; pass < XCopy::kPasses; ++pass) {
    int32_t row =
        XCopy::row(pass) < rows.end - rows.begin && !in_tail ? rows.begin + XCopy::row(pass) : -1;
    if (a.gather && row >= 0) {
      row = a.gather[row];
      if (!p.faults.check(row >= 0 && row < a.x_rows, Fault::kRowTokens)) row = -1;
    }
    x_rows[pass] = row < 0 ? -1 : row_in_memory(p, work.segment, row);
  }
  PM_UNROLL
  for (int pass = 0; pass < WeightCopy::kPasses; ++pass) {
    const int half = WeightCopy::row(pass) >= tile_outputs;
    const int output = first_output + WeightCopy::row(pass) - half * tile_outputs;
    weight_rows[pass] = output < p.width ? output + half * p.width : -1;
  }

  const Source x{a.x, a.dtype};
  const Source weight{
      static_cast<const char*>(a.weight.data) + (in_tail ? 0 : work.segment) * p.weight_stride,
      float_type(a.weight.format)};
  const int32_t inputs = p.depth;
  const int row_warp = warp_index() % Shape::kRowWarps;
  const int column_warp = warp_index() / Shape::kRowWarps % Shape::kColumnWarps;
  const int depth_warp = warp_index() / (Shape::kRowWarps * Shape::kColumnWarps);
  const auto x_tile = [](int stage) {
    return reinterpret_cast<T*>(shared_memory()) + stage * L::kStageElements;
  };
  const auto weight_tile = [&](int stage) { return x_tile(stage) + XCopy::kElements; };

  typename Tile::Acc acc[kN][kM] = {};
  XCopy x_copy;
  WeightCopy weight_copy;
  run_pipeline<L::kStages>(
      in_tail ? 0 : ceil_div(inputs, L::kDepth),
      [&](int step, int stage) {
        const int depth = step * L::kDepth;
        const auto start = [&](int32_t row) {
          return row < 0 ? -1 : int64_t{row} * inputs + depth;
        };
        if constexpr (kQuantized) {
          weight_copy.start(static_cast<const char*>(weight.data), p.quantized_row, weight_rows,
                            depth, inputs);
        } else {
          weight_copy.start(weight_tile(stage), weight, inputs - depth,
                            [&](int pass) { return start(weight_rows[pass]); });
        }
        x_copy.start(x_tile(stage), x, inputs - depth,
                     [&](int pass) { return start(x_rows[pass]); });
      },
      [&](int stage) {
        if constexpr (kQuantized) {
          weight_copy.finish(weight_tile(stage), p.quantized_row);
        } else {
          weight_copy.finish(weight_tile(stage));
        }
        x_copy.finish(x_tile(stage));
      },
      [&](int, int stage) {
        constexpr int kStride = XCopy::kStride;
        const T* xs = x_tile(stage) + row_warp * kM * kTileSize * kStride + depth_warp * kWarpDepth;
        const T* weights =
            weight_tile(stage) + column_warp * kN * kTileSize * kStride + depth_warp * kWarpDepth;
        PM_UNROLL
        for (int k = 0; k < kWarpDepth; k += kTileSize) {
          typename Tile::A left[kM];
          PM_UNROLL
          for (int m = 0; m < kM; ++m)
            left[m] = Tile::load_a(xs + m * kTileSize * kStride + k, kStride);
          PM_UNROLL
          for (int n = 0; n < kN; ++n) {
            Tile::mma(acc[n], left, weights + n * kTileSize * kStride + k, kStride);
          }
        }
      });

  float* warp_sums = reinterpret_cast<float*>(shared_memory()) +
                     (depth_warp * L::kSliceRows + row_warp * kTileSize) * L::kSumStride +
                     column_warp * kN * kTileSize;
  PM_UNROLL
  for (int m = 0; m < kM; ++m) {
    if (m > 0) barrier();
    PM_UNROLL
    for (int n = 0; n < kN; ++n) {
      PM_UNROLL
      for (int i = 0; i < Tile::kValues; ++i) {
        warp_sums[Tile::slot_row(Tile::slot(i)) * L::kSumStride + n * kTileSize + Tile::column(i)] =
            acc[n][m][i];
      }
    }
    barrier();
    write_slice<Shape, L>(p, m, work.segment, rows, first_output);
  }
}

template <class Mma, class Shape>
void launch_as(GemmParams p, void* stream) {
  const int64_t row_tiles = row_tile_bound(p.args, Shape::kRows);
  p.swizzle_tiles = min64(row_tiles, kSwizzleTiles);
  p.column_tiles = ceil_div(p.args.weight.outputs, Shape::kColumns);
  const bool quantized = is_quantized(p.args.weight.format);
  launch(quantized ? matmul_kernel<Mma, Shape, true> : matmul_kernel<Mma, Shape, false>,
         round_up(row_tiles, p.swizzle_tiles) * p.column_tiles, kThreads,
         quantized ? SmemLayout<Mma, Shape, true>::kBytes : SmemLayout<Mma, Shape, false>::kBytes,
         stream, p);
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

void launch_matmul(const MatmulArgs& given, bool zero_tail, void* workspace, void* stream) {
  if (given.rows == 0) return;
  if (given.weight.transposed) return launch_transposed_matmul(given, stream);
  const MatmulArgs a =
      is_reordered(given.weight) ? reorder_inputs(given, workspace, stream) : given;
  const int32_t width = a.weight.outputs / (a.activation.gated ? 2 : 1);
  const int32_t group_rows = a.rows / max64(a.weight.groups, 1);
  GemmParams p{a,
               QuantizedRow(a.weight),
               matrix_bytes(a.weight),
               int32_t(code_count(a.weight)),
               width,
               group_rows,
               0,
               0,
               zero_tail && a.offsets,
               fault_flag()};
  if (a.x_rows == 0) p.args.x = a.weight.data;  // masked copies still load from x's start
  const auto fills_card = [&](int64_t side) {
    return 4 * ceil_div(a.rows, side) * ceil_div(a.weight.outputs, side) >=
           3 * card().multiprocessors;
  };
  with_mma_config(operand_type(a.x, a.dtype, a.weight), [&](auto config) {
    using Mma = decltype(config);
    if (group_rows <= FewRows::kRows ||
        (group_rows <= 2 * SomeRows::kRows && !fills_card(SomeRows::kRows))) {
      return launch_as<Mma, FewRows>(p, stream);
    }
    if constexpr (sizeof(typename Mma::T) == 2) {
      if (group_rows > SomeRows::kRows && fills_card(ManyRows::kRows))
        return launch_as<Mma, ManyRows>(p, stream);
    }
    launch_as<Mma, SomeRows>(p, stream);
  });
}

size_t workspace_bytes(const MatmulArgs& a) { return reordered_bytes(a.weight, a.rows, a.dtype); }

void run(const MatmulArgs& a, void* workspace, void* stream) {
  launch_matmul(a, /*zero_tail=*/true, workspace, stream);
}

}  // namespace pm::gpu
