// The packed layout of a weight, the same on every ISA.
//
// A matrix is a list of panels of 64 outputs. A panel is a list of 256-byte slabs, and slab s holds
// bytes [4s, 4s + 4) of each of its rows: [64][1] float32, [64][2] bfloat16, [2][64] float16 or
// [64][4] int8. An a8w8 panel ends with its Int8Trailer. Padding is zero.
#pragma once

#include "cpu/kernels/quantize.h"
#include "cpu/kernels/tile.h"

namespace pm::cpu::PM_ISA {

constexpr int64_t kSlabBytes = kPanelColumns * 4;

struct Int8Trailer {
  float scales[kPanelColumns];
  int32_t code_sums[kPanelColumns];  // to undo kInt8ActivationOffset
};

constexpr int64_t row_bytes(WeightFormat format, int64_t inputs) {
  return is_quantized(format) ? quantized_width(inputs)
                              : inputs * element_bytes(float_type(format));
}

constexpr int64_t slab_count(WeightFormat format, int64_t inputs) {
  return ceil_div(row_bytes(format, inputs), 4);
}

constexpr int64_t panel_bytes(WeightFormat format, int64_t inputs) {
  return slab_count(format, inputs) * kSlabBytes + (is_quantized(format) ? sizeof(Int8Trailer) : 0);
}

constexpr int64_t panel_count(int64_t outputs) { return ceil_div(outputs, kPanelColumns); }

// Where the panel that holds `output` starts: its first slab if packed, and else its first row.
inline const char* panel_start(const Weight& w, int64_t group, int64_t output) {
  const int64_t panel = output / kPanelColumns;
  return static_cast<const char*>(w.data) +
         (w.packed ? (group * panel_count(w.outputs) + panel) * panel_bytes(w.format, w.inputs)
                   : (group * w.outputs + panel * kPanelColumns) * row_bytes(w.format, w.inputs));
}

// Writes `bytes` from each of `rows` rows into columns [column, column + rows) of `slabs`.
void write_slabs(const char* source, int64_t stride, int64_t rows, int64_t bytes,
                 WeightFormat format, int64_t column, char* slabs);

}  // namespace pm::cpu::PM_ISA
