// Kernels that make each row of their output from one row of input.
#include <math.h>

#include "common/entry_points.h"
#include "cpu/kernels/panels.h"

namespace pm::cpu::PM_ISA {
namespace {

// Copies one output's weights out of its panel, padded to a whole word.
void unpack_row(const Weight& table, int64_t id, char* row) {
  const char* slab = panel_start(table, 0, id);
  const int64_t column = id % kPanelColumns, slabs = slab_count(table.format, table.inputs);
  for (int64_t s = 0; s < slabs; ++s, slab += kSlabBytes) {
    if (table.format == WeightFormat::kFloat16) {
      std::memcpy(row + s * 4, slab + column * 2, 2);
      std::memcpy(row + s * 4 + 2, slab + kSlabBytes / 2 + column * 2, 2);
    } else {
      std::memcpy(row + s * 4, slab + column * 4, 4);
    }
  }
}

}  // namespace

void run(const RmsNormArgs& a, void*, void*) {
  parallel_rows(a.rows, a.width, 0, [a](int64_t row, char*) {
    const int64_t width = a.width, start = row * width;
    const float* x = static_cast<const float*>(a.x) + start;
    if (a.residual) {
      const float* residual = static_cast<const float*>(a.residual) + start;
      float* sum = static_cast<float*>(a.sum) + start;
      for (int64_t i = 0; i < width; i += kLanes) {
        const Floats v = fma(load_first(x + i, width - i), splat(a.x_scale),
                             load_first(residual + i, width - i));
        store_first(sum + i, v, width - i);
      }
      x = sum;
    }
    Floats squares{};
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats v = load_first(x + i, width - i);
      squares = fma(v, v, squares);
    }
    const float scale = 1 / sqrtf(sum_lanes(squares) / width + a.epsilon);
    float* out = static_cast<float*>(a.out) + start;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats v = load_first(x + i, width - i) * scale * load_first(a.weight + i, width - i);
      store_first(out + i, v, width - i);
    }
  });
}

void run(const EmbeddingArgs& a, void*, void*) {
  const Weight& table = a.table;
  check_indices("ids", a.ids, a.tokens, 0, table.outputs);
  const DType dtype = float_type(table.format);
  const int64_t width = table.inputs, bytes = row_bytes(table.format, width);
  parallel_rows(a.tokens, width, round_up(bytes, 4), [&](int64_t token, char* scratch) {
    if (table.packed) unpack_row(table, a.ids[token], scratch);
    const char* row =
        table.packed ? scratch : static_cast<const char*>(table.data) + a.ids[token] * bytes;
    float* out = static_cast<float*>(a.out) + token * width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats v = widen_first(row + i * element_bytes(dtype), dtype, width - i);
      store_first(out + i, v * a.scale, width - i);
    }
  });
}

void run(const RopeTableArgs& a, void*, void*) {
  constexpr int64_t kWorkPerAngle = 32;
  check_indices("positions", a.positions, a.tokens, 0, INT32_MAX);
  parallel_rows(a.tokens, a.pairs * kWorkPerAngle, 0, [&](int64_t token, char*) {
    float* row = a.table + token * 2 * a.pairs;
    for (int64_t i = 0; i < a.pairs; ++i) {
      const float angle = a.positions[token] * a.frequencies[i];
      const float cosine = cosf(angle), sine = sinf(angle);
      row[i] = cosine * a.scale;
      row[a.pairs + i] = sine * a.scale;
    }
  });
}

}  // namespace pm::cpu::PM_ISA
