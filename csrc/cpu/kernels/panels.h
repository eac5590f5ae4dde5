// The packed layout of a weight, the same on every ISA.
//
// A matrix is a list of panels of 64 outputs. A panel is a list of units, each of which covers a
// few consecutive inputs. In the units below, the dimension of 64 is the outputs:
//
//   float32     [64][1]        bfloat16          [64][2]        float16   [2][64]
//   a8w8        [64][4]        weight_only_int8  [4][64]
//   FP8         64 scales, then [group][64]
//
// A 4-bit unit is an Int4Header and four slabs of [64][8]. The panel stores all the headers, then
// every unit's first slab, and so on, which gives four memory streams as in FourStreams.
//
// A panel in an integer format ends with a Trailer. All padding is zero.
//
// GroupwisePanel describes the groupwise format.
#pragma once

#include "cpu/kernels/quantize.h"
#include "cpu/kernels/tile.h"

namespace pm::cpu::PM_ISA {

// A slab holds four bytes for each of a panel's outputs.
constexpr int64_t kSlabBytes = kPanelColumns * 4;

struct Trailer {
  float scales[kPanelColumns];
  int32_t code_sums[kPanelColumns];  // only in a8w8, to undo kInt8ActivationOffset
};

// The size of one row of an unpacked weight.
constexpr int64_t row_bytes(WeightFormat format, int64_t inputs) {
  return inputs * element_bytes(float_type(format));
}

constexpr int64_t unit_inputs(WeightFormat format) {
  return is_fp8(format)         ? fp8_group_size(format)
         : is_int4(format)      ? kInt4GroupSize
         : is_quantized(format) ? 4
                                : 4 / row_bytes(format, 1);
}

constexpr int64_t unit_bytes(WeightFormat format) {
  return kPanelColumns * (is_fp8(format)    ? 4 + fp8_group_size(format)
                          : is_int4(format) ? 2 + kInt4GroupSize / 2
                                            : 4);
}

constexpr int64_t unit_count(WeightFormat format, int64_t inputs) {
  return ceil_div(uses_hadamard(format) ? quantized_width(inputs) : inputs, unit_inputs(format));
}

constexpr int64_t trailer_bytes(WeightFormat format) {
  return format == WeightFormat::kA8W8             ? sizeof(Trailer)
         : is_quantized(format) && !is_fp8(format) ? sizeof(Trailer::scales)
                                                   : 0;
}

constexpr int64_t panel_bytes(WeightFormat format, int64_t inputs) {
  return unit_count(format, inputs) * unit_bytes(format) + trailer_bytes(format);
}

constexpr int64_t panel_count(int64_t outputs) { return ceil_div(outputs, kPanelColumns); }

// A groupwise panel holds the floats of every block, then the bytes of every group, then every unit
// of codes. A block's scales come before its minimums, and a group's multipliers before its
// offsets, 64 of each. A unit has one slab for each of its words.
struct GroupwisePanel {
  explicit GroupwisePanel(const Weight& w) : codes(round_up(code_count(w), kUnitCodes)) {
    const ScaleCounts counts = scale_counts(w.groupwise, codes);
    block_bytes = kPanelColumns * counts.block_floats * element_bytes(w.groupwise.scale_dtype);
    group_bytes = kPanelColumns * counts.group_bytes;
    unit_bytes = kSlabBytes * code_bits(w.groupwise.codes);
    groups_at = counts.blocks * block_bytes;
    units_at = round_up(groups_at + counts.groups * group_bytes, 128);
    bytes = units_at + codes / kUnitCodes * unit_bytes;
  }
  int64_t codes, block_bytes, group_bytes, unit_bytes, groups_at, units_at, bytes;
};

inline int64_t panel_bytes(const Weight& w) {
  return is_groupwise(w.format) ? GroupwisePanel(w).bytes : panel_bytes(w.format, w.inputs);
}

// A reordered matrix ends with its input order.
inline int64_t order_offset(const Weight& w) { return panel_count(w.outputs) * panel_bytes(w); }
inline int64_t matrix_bytes(const Weight& w) {
  return order_offset(w) + round_up(w.groupwise.slots * sizeof(int32_t), 128);
}

// Returns the start of the panel that holds `output`, or its first row if the weight is unpacked.
inline const char* panel_start(const Weight& w, int64_t group, int64_t output) {
  const int64_t panel = output / kPanelColumns;
  return static_cast<const char*>(w.data) +
         (w.packed ? group * matrix_bytes(w) + panel * panel_bytes(w)
                   : (group * w.outputs + panel * kPanelColumns) * row_bytes(w.format, w.inputs));
}

// Converts at most 64 values into one step of a float32 panel, zero-padded to whole vectors.
PM_INLINE void write_panel_step(const char* values, DType dtype, int64_t count, float* step) {
  for (int64_t c = 0; c < count; c += kLanes)
    store(step + c, widen_n(values + c * element_bytes(dtype), dtype, count - c));
}

// Transposes `rows` rows of `bytes` bytes into columns [column, column + rows) of `slabs`.
void transpose_to_slabs(const char* source, int64_t stride, int64_t rows, int64_t bytes,
                        WeightFormat format, int64_t column, char* slabs);

}  // namespace pm::cpu::PM_ISA
