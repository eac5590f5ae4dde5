// The backward pass's kernels. Both GEMMs read their right operand as [depth][column].
#include "gpu/matmul.h"

namespace pm::gpu {
namespace {

constexpr int kThreads = 4 * kLanes, kSide = 64, kDepth = 32, kWarpTiles = 2;
constexpr int kPasses = kSide * kDepth / kVec / kThreads;

// Two stages of a left tile [kSide][kDepth] and a right one [kDepth][kSide], with padded rows.
template <class T>
struct SmemLayout {
  static constexpr int kLeftStride = kDepth + sizeof(Chunk) / sizeof(T),
                       kRightStride = kSide + sizeof(Chunk) / sizeof(T);
  static constexpr int kStageElements = kSide * kLeftStride + kDepth * kRightStride;
  static constexpr int kBytes = 2 * kStageElements * sizeof(T);
};

// Returns zeros if the row is not `wanted` or is out of range.
PM_DEVICE Vec load_gathered(const GatheredRows& from, DType dtype, bool wanted, int64_t row,
                            int64_t column, FaultFlag faults, Fault fault) {
  if (!wanted || column >= from.width) return Vec{};
  if (from.gather) row = from.gather[row];
  if (!faults.check(row >= 0 && row < from.count, fault)) return Vec{};
  return load_vec(from.data, row * from.width + column, dtype, from.width - column);
}

// Computes one block's 64x64 result, and passes each element to store(m, n, value). right(k, n)
// loads a Vec along n. left(k, m) loads one along m if kLeftTransposed, else left(m, k) along k.
template <class Mma, bool kLeftTransposed, class Left, class Right, class Store>
PM_DEVICE void gemm_tile(int depth, Left left, Right right, Store store) {
  using T = typename Mma::T;
  using Tile = typename Mma::Tile;
  using L = SmemLayout<T>;
  constexpr int kRightVecs = kSide / kVec, kLeftVecs = kDepth / kVec;
  const auto left_tile = [](int stage) {
    return reinterpret_cast<T*>(shared_memory()) + stage * L::kStageElements;
  };
  const auto right_tile = [&](int stage) { return left_tile(stage) + kSide * L::kLeftStride; };
  const int warp_row = warp_index() % 2 * kSide / 2, warp_column = warp_index() / 2 * kSide / 2;
  typename Tile::Acc acc[kWarpTiles][kWarpTiles] = {};
  Vec lefts[kPasses], rights[kPasses];
  run_pipeline<2>(
      ceil_div(depth, kDepth),
      [&](int step, int) {
        PM_UNROLL
        for (int pass = 0; pass < kPasses; ++pass) {
          const int item = thread_index() + pass * kThreads, first = step * kDepth;
          rights[pass] = right(first + item / kRightVecs, item % kRightVecs * kVec);
          lefts[pass] = kLeftTransposed ? left(first + item % kDepth, item / kDepth * kVec)
                                        : left(item / kLeftVecs, first + item % kLeftVecs * kVec);
        }
      },
      [&](int stage) {
        PM_UNROLL
        for (int pass = 0; pass < kPasses; ++pass) {
          const int item = thread_index() + pass * kThreads;
          store_aligned_vec(
              right_tile(stage) + item / kRightVecs * L::kRightStride + item % kRightVecs * kVec,
              rights[pass]);
          if constexpr (kLeftTransposed) {
            PM_UNROLL
            for (int i = 0; i < kVec; ++i) {
              store_element(left_tile(stage),
                            (item / kDepth * kVec + i) * L::kLeftStride + item % kDepth, kDType<T>,
                            lefts[pass].value[i]);
            }
          } else {
            store_aligned_vec(
                left_tile(stage) + item / kLeftVecs * L::kLeftStride + item % kLeftVecs * kVec,
                lefts[pass]);
          }
        }
      },
      [&](int, int stage) {
        PM_UNROLL
        for (int k = 0; k < kDepth; k += kTileSize) {
          typename Tile::A a[kWarpTiles];
          PM_UNROLL
          for (int m = 0; m < kWarpTiles; ++m)
            a[m] = Tile::load_a(left_tile(stage) + (warp_row + m * kTileSize) * L::kLeftStride + k,
                                L::kLeftStride);
          PM_UNROLL
          for (int n = 0; n < kWarpTiles; ++n) {
            Tile::mma_row_major_b(
                acc[n], a, right_tile(stage) + k * L::kRightStride + warp_column + n * kTileSize,
                L::kRightStride);
          }
        }
      });
  PM_UNROLL
  for (int n = 0; n < kWarpTiles; ++n) {
    PM_UNROLL
    for (int m = 0; m < kWarpTiles; ++m) {
      PM_UNROLL
      for (int i = 0; i < Tile::kValues; ++i) {
        store(warp_row + m * kTileSize + Tile::slot_row(Tile::slot(i)),
              warp_column + n * kTileSize + Tile::column(i), acc[n][m][i]);
      }
    }
  }
}

template <class Mma>
PM_KERNEL(kThreads)
void transposed_matmul_kernel(const Checked<MatmulArgs> p) {
  wait_for_earlier_kernels();
  const MatmulArgs& a = p.args;
  const Weight& w = a.weight;
  const auto rows_of = [&](int group) {
    return checked_rows(a.offsets, group, w.groups, a.rows, p.faults);
  };
  const int n_tiles = ceil_div(w.outputs, kSide), column = block_index() % n_tiles * kSide;
  const WorkItem work = find_work_item(block_index() / n_tiles, w.groups, [&](int group) {
    const RowRange range = rows_of(group);
    return ceil_div(range.end - range.begin, kSide);
  });
  if (work.segment < 0) return;
  const RowRange rows = rows_of(work.segment);
  const int64_t first = rows.begin + work.item * kSide;
  const GatheredRows x{a.x, a.gather, a.x_rows, w.inputs};
  gemm_tile<Mma, false>(
      w.inputs,
      [&](int m, int k) {
        return load_gathered(x, a.dtype, first + m < rows.end, first + m, k, p.faults,
                             Fault::kRowTokens);
      },
      [&](int k, int n) {
        const int64_t at = (work.segment * w.inputs + k) * w.outputs + column + n,
                      count = w.outputs - column - n;
        return k < w.inputs && count > 0 ? load_vec(w.data, at, float_type(w.format), count)
                                         : Vec{};
      },
      [&](int m, int n, float sum) {
        if (first + m < rows.end && column + n < w.outputs)
          store_element(a.out, (first + m) * w.outputs + column + n, a.out_dtype, sum);
      });
}

template <class Mma>
PM_KERNEL(kThreads)
void weight_gradient_kernel(const Checked<WeightGradientArgs> p) {
  wait_for_earlier_kernels();
  const WeightGradientArgs& a = p.args;
  const int m_tiles = ceil_div(a.left.width, kSide), n_tiles = ceil_div(a.right.width, kSide);
  const int group = block_index() / n_tiles / m_tiles,
            output = block_index() / n_tiles % m_tiles * kSide,
            input = block_index() % n_tiles * kSide;
  const RowRange rows = checked_rows(a.offsets, group, a.groups, a.rows, p.faults);
  const int depth = rows.end - rows.begin;
  gemm_tile<Mma, true>(
      depth,
      [&](int k, int m) {
        return load_gathered(a.left, a.dtype, k < depth, int64_t{rows.begin} + k, output + m,
                             p.faults, Fault::kLeftTokens);
      },
      [&](int k, int n) {
        return load_gathered(a.right, a.dtype, k < depth, int64_t{rows.begin} + k, input + n,
                             p.faults, Fault::kRightTokens);
      },
      [&](int m, int n, float sum) {
        if (output + m < a.left.width && input + n < a.right.width)
          a.out[(group * a.left.width + output + m) * a.right.width + input + n] = sum;
      });
}

PM_DEVICE float derivative(Nonlinearity kind, float x) {
  const auto times_sigmoid = [x](float inner, float inner_derivative) {
    const float gate = sigmoid(inner);
    return gate + x * gate * (1 - gate) * inner_derivative;
  };
  switch (kind) {
    case Nonlinearity::kSilu:
      return times_sigmoid(x, 1);
    case Nonlinearity::kGelu:
      return 0.5f * erfcf(x * -0.70710678f) + x * 0.39894228f * fast_exp2(x * x * (-0.5f * kLog2E));
    case Nonlinearity::kGeluTanh:
      return times_sigmoid(1.59576912f * (x + 0.044715f * x * x * x),
                           1.59576912f * (1 + 0.134145f * x * x));
    case Nonlinearity::kRelu:
      return x > 0;
    case Nonlinearity::kRelu2:
      return x < 0 ? 0 : 2 * x;
    default:
      return 1;
  }
}

// Each warp handles one row.
PM_KERNEL(kMaxThreads) void activation_gradient_kernel(const ActivationGradientArgs a) {
  wait_for_earlier_kernels();
  const int64_t row = int64_t{block_index()} * kMaxWarps + warp_index();
  if (row >= a.rows) return;
  const bool gated = a.activation.gated;
  const int64_t start = row * a.width, sums_start = gated ? 2 * start : start;
  const float weight = a.row_weights ? a.row_weights[row] : 1;
  float dot = 0;
  for (int64_t i = lane_index() * kVec; i < a.width; i += kLanes * kVec) {
    const int64_t count = a.width - i;
    Vec gates = load_vec(a.sums, sums_start + i, a.dtype, count),
        y = load_vec(a.y_gradient, start + i, a.dtype, count);
    Vec ups = gated ? load_vec(a.sums, sums_start + a.width + i, a.dtype, count) : Vec{};
    PM_UNROLL
    for (int j = 0; j < kVec; ++j) {
      const float gate = activate(a.activation.nonlinearity, gates.value[j]),
                  up = gated ? ups.value[j] : 1, dy = y.value[j];
      dot += dy * gate * up;
      y.value[j] = gate * up * weight;
      gates.value[j] = dy * weight * up * derivative(a.activation.nonlinearity, gates.value[j]);
      ups.value[j] = dy * weight * gate;
    }
    store_vec(a.y, start + i, a.dtype, count, y);
    store_vec(a.sums_gradient, sums_start + i, a.dtype, count, gates);
    if (gated) store_vec(a.sums_gradient, sums_start + a.width + i, a.dtype, count, ups);
  }
  dot = warp_reduce(dot, Add{});
  if (lane_index() == 0) a.weights_gradient[row] = dot;
}

}  // namespace

void launch_transposed_matmul(const MatmulArgs& a, void* stream) {
  clear_output(a, stream);
  with_mma_config(a.dtype == float_type(a.weight.format) ? a.dtype : DType::kFloat32,
                  [&](auto config) {
                    using Mma = decltype(config);
                    launch(transposed_matmul_kernel<Mma>,
                           row_tile_bound(a, kSide) * ceil_div(a.weight.outputs, kSide), kThreads,
                           SmemLayout<typename Mma::T>::kBytes, stream, {a, fault_flag()});
                  });
}

void run(const WeightGradientArgs& a, void*, void* stream) {
  with_mma_config(a.dtype, [&](auto config) {
    using Mma = decltype(config);
    launch(weight_gradient_kernel<Mma>,
           a.groups * ceil_div(a.left.width, kSide) * ceil_div(a.right.width, kSide), kThreads,
           SmemLayout<typename Mma::T>::kBytes, stream, {a, fault_flag()});
  });
}

void run(const ActivationGradientArgs& a, void*, void* stream) {
  launch(activation_gradient_kernel, ceil_div(a.rows, kMaxWarps), kMaxThreads, 0, stream, a);
}

}  // namespace pm::gpu
