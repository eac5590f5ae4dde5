// The kernels that only the backward pass needs. The gradient of a GEMM's input is a GEMM with the
// transposed weight, which is in matmul.cc.
#include "cpu/kernels/activation.h"
#include "cpu/kernels/panels.h"

namespace pm::cpu::PM_ISA {
namespace {

// A task computes a kLeftColumns x kRightColumns block, kDepth rows at a time, within 512 KiB.
constexpr int64_t kLeftColumns = 2 * kPanelColumns, kRightColumns = 4 * kPanelColumns, kDepth = 128;
constexpr int64_t kPanelFloats = kDepth * kPanelColumns;

struct Scratch {
  explicit Scratch(Arena& arena)
      : left(arena.alloc<float>(kDepth * kLeftColumns)),
        right(arena.alloc<float>(kDepth * kRightColumns)),
        sums(arena.alloc<float>(kLeftColumns * kRightColumns)) {}
  float *left, *right, *sums;
};

void gather_panels(const GatheredRows& from, int64_t first_row, int64_t rows, int64_t first_column,
                   int64_t columns, float* panels) {
  const auto start = [&](int64_t r) {
    return static_cast<const float*>(from.data) +
           (from.gather ? from.gather[first_row + r] : first_row + r) * from.width + first_column;
  };
  for (int64_t r = 0; r < rows; ++r) {
    const float *row = start(r), *ahead = start(min64(r + 4, rows - 1));
    for (int64_t c = 0; c < columns; c += kCacheLine / 4) __builtin_prefetch(ahead + c);
    for (int64_t c = 0; c < columns; c += kPanelColumns) {
      write_panel_step(reinterpret_cast<const char*>(row + c), DType::kFloat32,
                       min64(kPanelColumns, columns - c), panels + c * kDepth + r * kPanelColumns);
    }
  }
}

void accumulate_gemm(const Scratch& s, int64_t outputs, int64_t inputs, int64_t depth,
                     bool accumulate) {
  TileGemm p;
  p.step_bytes = kSlabBytes;
  p.words = depth;
  p.out_stride = kRightColumns;
  p.accumulate = accumulate;
  Prefetcher none;
  for (int64_t input = 0; input < inputs; input += kPanelColumns) {
    p.panel = reinterpret_cast<const char*>(s.right + input * kDepth);
    p.columns = min64(kPanelColumns, inputs - input);
    for (int64_t first = 0; first < outputs; first += p.rows) {
      p.rows = ceil_div(outputs - first, ceil_div(outputs - first, kMaxTileRows));
      for (int64_t r = 0, output = first; r < p.rows; ++r, ++output) {
        p.x[r] = reinterpret_cast<const char*>(s.left + output / kPanelColumns * kPanelFloats +
                                               output % kPanelColumns);
      }
      p.out = s.sums + first * kRightColumns + input;
      gemm_tile<TransposedXTraits>(p, none);
    }
  }
}

}  // namespace

void run(const WeightGradientArgs& a, void*, void*) {
  const int32_t* offsets = a.offsets;
  check_offsets("offsets", offsets, a.groups, a.rows);
  if (a.left.gather)
    check_indices("left_tokens", a.left.gather, offsets[a.groups], 0, a.left.count);
  if (a.right.gather)
    check_indices("right_tokens", a.right.gather, offsets[a.groups], 0, a.right.count);
  const int64_t m_tiles = ceil_div(a.left.width, kLeftColumns),
                n_tiles = ceil_div(a.right.width, kRightColumns);
  parallel_for(a.groups * m_tiles * n_tiles, bytes_of<Scratch>(), [&](int64_t task, char* memory) {
    const auto s = lay_out<Scratch>(memory);
    const int64_t group = task / n_tiles / m_tiles, begin = offsets[group],
                  end = offsets[group + 1];
    const int64_t output = task / n_tiles % m_tiles * kLeftColumns,
                  input = task % n_tiles * kRightColumns;
    const int64_t outputs = min64(kLeftColumns, a.left.width - output),
                  inputs = min64(kRightColumns, a.right.width - input);
    int64_t first = begin;
    do {  // an empty group runs one GEMM of depth 0, which writes zeros
      const int64_t depth = first < end ? ceil_div(end - first, ceil_div(end - first, kDepth)) : 0;
      gather_panels(a.left, first, depth, output, outputs, s.left);
      gather_panels(a.right, first, depth, input, inputs, s.right);
      accumulate_gemm(s, outputs, inputs, depth, first > begin);
      first += depth;
    } while (first < end);
    for (int64_t r = 0; r < outputs; ++r) {
      std::memcpy(a.out + (group * a.left.width + output + r) * a.right.width + input,
                  s.sums + r * kRightColumns, inputs * sizeof(float));
    }
  });
}

void run(const ActivationGradientArgs& a, void*, void*) {
  parallel_rows(a.rows, 4 * a.width, 0, [a](int64_t row, char*) {
    const bool gated = a.activation.gated;
    const int64_t start = row * a.width, sums_start = gated ? 2 * start : start;
    const float* sums = static_cast<const float*>(a.sums) + sums_start;
    float* sums_gradient = static_cast<float*>(a.sums_gradient) + sums_start;
    const float weight = a.row_weights ? a.row_weights[row] : 1;
    Floats dot{};
    for (int64_t i = 0; i < a.width; i += kLanes) {
      const int64_t count = a.width - i;
      Floats derivative;
      const Floats gate = activate(a.activation.nonlinearity, load_n(sums + i, count), &derivative);
      const Floats up = gated ? load_n(sums + a.width + i, count) : splat(1);
      const Floats dy = load_n(static_cast<const float*>(a.y_gradient) + start + i, count);
      dot = fma(dy, gate * up, dot);
      store_n(static_cast<float*>(a.y) + start + i, gate * up * weight, count);
      store_n(sums_gradient + i, dy * weight * up * derivative, count);
      if (gated) store_n(sums_gradient + a.width + i, dy * weight * gate, count);
    }
    a.weights_gradient[row] = sum_lanes(dot);
  });
}

}  // namespace pm::cpu::PM_ISA
