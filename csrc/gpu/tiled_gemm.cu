// The plain GEMM kernel, which takes any shape and format. The row gather is fused into its loads
// and the activation into its epilogue. A dense GEMM is the case of one group.
#include "gpu/gemm_block.h"

namespace pm::gpu {
namespace {

constexpr int kThreads = FewRows::kThreads;

template <class Mma, class Shape, bool kQuantized>
struct SmemLayout {
  using T = typename Mma::T;
  // A small tile takes deep steps, to keep enough bytes in flight.
  static constexpr int kDepth = 8192 / Shape::kRows / sizeof(T);
  using XCopy = TileCopy<Mma, Shape::kRows, kDepth, kThreads>;
  using WeightCopy =
      std::conditional_t<kQuantized, DequantizingCopy<T, Shape::kColumns, kDepth, kThreads>,
                         TileCopy<Mma, Shape::kColumns, kDepth, kThreads>>;
  static constexpr int kStageElements = XCopy::kElements + WeightCopy::kElements;
  // Quantised weights run only one tile ahead, so shared memory is better spent on more blocks. So
  // it is with FewRows, of which a fourth stage would leave an A100 one block a multiprocessor.
  static constexpr int kMaxStages = kQuantized ? 2 : Shape::kRows == FewRows::kRows ? 3 : 4;
  static constexpr int kStages = min64(stage_count<Mma>(kStageElements * sizeof(T)), kMaxStages);
  static constexpr int kBytes = kStages * kStageElements * sizeof(T);
  static_assert(Shape::kSumBytes <= kBytes);
};

template <class Mma, class Shape, bool kQuantized>
PM_KERNEL(kThreads)
void tiled_gemm_kernel(const GemmParams p) {
  wait_for_earlier_kernels();
  using T = typename Mma::T;
  using Tile = typename Mma::Tile;
  using L = SmemLayout<Mma, Shape, kQuantized>;
  using XCopy = typename L::XCopy;
  using WeightCopy = typename L::WeightCopy;
  constexpr int kM = Shape::kRows / Shape::kRowWarps / kTileSize;
  constexpr int kN = Shape::kColumns / Shape::kColumnWarps / kTileSize;
  constexpr int kWarpDepth = L::kDepth / Shape::kDepthWarps;
  const MatmulArgs& a = p.args;

  const GemmBlock<Shape> block(p);
  if (block.is_idle()) return;
  int32_t x_rows[XCopy::kPasses], weight_rows[WeightCopy::kPasses];
  PM_UNROLL
  for (int pass = 0; pass < XCopy::kPasses; ++pass) x_rows[pass] = block.x_row(XCopy::row(pass));
  PM_UNROLL
  for (int pass = 0; pass < WeightCopy::kPasses; ++pass)
    weight_rows[pass] = block.weight_row(WeightCopy::row(pass));

  const Source x{a.x, a.dtype}, weight{block.matrix(), float_type(a.weight.format)};
  const RowRange steps = block.steps(L::kDepth);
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
      steps.end - steps.begin,
      [&](int step, int stage) {
        const int depth = (steps.begin + step) * L::kDepth;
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
                     (depth_warp * Shape::kSliceRows + row_warp * kTileSize) * Shape::kSumStride +
                     column_warp * kN * kTileSize;
  PM_UNROLL
  for (int m = 0; m < kM; ++m) {
    if (m > 0) barrier();
    PM_UNROLL
    for (int n = 0; n < kN; ++n) {
      PM_UNROLL
      for (int i = 0; i < Tile::kValues; ++i) {
        warp_sums[Tile::slot_row(Tile::slot(i)) * Shape::kSumStride + n * kTileSize +
                  Tile::column(i)] = acc[n][m][i];
      }
    }
    barrier();
    block.write_slice(m);
  }
}

template <class Mma, class Shape>
void launch_as(GemmParams p, void* stream) {
  const int64_t blocks = p.lay_out_grid<Shape>();
  const bool quantized = is_quantized(p.args.weight.format);
  launch(quantized ? tiled_gemm_kernel<Mma, Shape, true> : tiled_gemm_kernel<Mma, Shape, false>,
         blocks, kThreads,
         quantized ? SmemLayout<Mma, Shape, true>::kBytes : SmemLayout<Mma, Shape, false>::kBytes,
         stream, p);
}

}  // namespace

void launch_tiled_gemm(const GemmParams& p, int tile_rows, void* stream) {
  with_mma_config(operand_type(p.args.x, p.args.dtype, p.args.weight), [&](auto config) {
    using Mma = decltype(config);
    if (tile_rows == FewRows::kRows) return launch_as<Mma, FewRows>(p, stream);
    if constexpr (sizeof(typename Mma::T) == 2) {
      if (tile_rows == ManyRows::kRows) return launch_as<Mma, ManyRows>(p, stream);
    }
    launch_as<Mma, SomeRows>(p, stream);
  });
}

}  // namespace pm::gpu
