// Packs weights into the layout of panels.h, quantising them if the format requires it.
#include "cpu/kernels/groupwise.h"

namespace pm::cpu::PM_ISA {
namespace {

constexpr int64_t kVectorBytes = sizeof(Ints);

PM_INLINE void transpose(Ints (&square)[kLanes]) {
  PM_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Ints next[kLanes];
    PM_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zip_low(square[i], square[i + kLanes / 2]);
      next[2 * i + 1] = zip_high(square[i], square[i + kLanes / 2]);
    }
    PM_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// Transposes kLanes rows into slabs. `bytes` must be a multiple of the vector size.
template <bool kSplitHalves>
void transpose_squares(const char* source, int64_t stride, int64_t bytes, int64_t column,
                       char* slab) {
  for (int64_t at = 0; at < bytes; at += kVectorBytes) {
    Ints square[kLanes];
    PM_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      square[i] = load<Ints>(source + i * stride + at);
      __builtin_prefetch(source + (i + kLanes) * stride + at, 0, 2);
    }
    transpose(square);
    PM_UNROLL
    for (int i = 0; i < kLanes; ++i, slab += kSlabBytes) {
      if (kSplitHalves) {
        store_low_16_bits(slab + column * 2, square[i]);
        store_low_16_bits(slab + kSlabBytes / 2 + column * 2, square[i] >> 16);
      } else {
        store(slab + column * 4, square[i]);
      }
    }
  }
}

void transpose_words(const char* row, int64_t first_byte, int64_t bytes, bool split_halves,
                     int64_t column, char* slabs) {
  for (int64_t at = first_byte; at < bytes; at += 4) {
    const uint32_t word = at + 4 <= bytes ? load<uint32_t>(row + at) : load<uint16_t>(row + at);
    char* slab = slabs + at / 4 * kSlabBytes;
    if (split_halves) {
      store(slab + column * 2, uint16_t(word));
      if (at + 4 <= bytes) store(slab + kSlabBytes / 2 + column * 2, uint16_t(word >> 16));
    } else {
      store(slab + column * 4, word);
    }
  }
}

struct QuantizeScratch {
  QuantizeScratch(Arena& arena, const PackArgs& a)
      : width(quantized_width(a.weight.inputs)),
        rows(arena.alloc<float>(kLanes * width)),
        codes(arena.alloc<char>(kLanes * width)),
        errors(arena.alloc<Floats>(a.feedback ? width : 0)) {}
  int64_t width;
  float* rows;
  char* codes;
  Floats* errors;
};

// At most kLanes source rows, and the panel and column where they are packed.
struct RowBatch {
  const char* source;
  int64_t stride, rows, column;
  char* panel;
};

Trailer* trailer_of(const Weight& w, char* panel) {
  return reinterpret_cast<Trailer*>(panel + panel_bytes(w) - trailer_bytes(w.format));
}

void write_a8w8_codes(const Weight& w, const char* codes, int64_t rows, int64_t column,
                      char* panel) {
  const int64_t width = code_count(w);
  for (int64_t i = 0; i < rows; ++i) {
    int32_t sum = 0;
    for (int64_t j = 0; j < width; ++j) sum += static_cast<int8_t>(codes[i * width + j]);
    trailer_of(w, panel)->code_sums[column + i] = sum;
  }
  transpose_to_slabs(codes, width, rows, width, w.format, column, panel);
}

void pack_a8w8(const PackArgs& a, const RowBatch& batch, const QuantizeScratch& scratch) {
  for (int64_t i = 0; i < batch.rows; ++i) {
    trailer_of(a.weight, batch.panel)->scales[batch.column + i] =
        quantize_row(batch.source + i * batch.stride, a.source_dtype, a.weight.inputs, 0,
                     scratch.rows, scratch.codes + i * scratch.width);
  }
  write_a8w8_codes(a.weight, scratch.codes, batch.rows, batch.column, batch.panel);
}

// Converts the rows to padded floats in `out` and writes their scales to the panel. Returns the
// inverse scales, one per lane, which map each row's abs max to `max_value`.
Floats stage_rows(const PackArgs& a, const RowBatch& batch, float max_value, float* out) {
  const int64_t width = quantized_width(a.weight.inputs);
  std::memset(out + batch.rows * width, 0, (kLanes - batch.rows) * width * sizeof(float));
  Floats inv_scale{};
  for (int64_t r = 0; r < batch.rows; ++r, out += width) {
    const char* row = batch.source + r * batch.stride;
    const bool hadamard = uses_hadamard(a.weight.format);
    for (int64_t i = 0; i < width && !hadamard; i += kLanes) {
      store(out + i, i < a.weight.inputs ? widen_n(row + i * element_bytes(a.source_dtype),
                                                   a.source_dtype, a.weight.inputs - i)
                                         : Floats{});
    }
    const RowScale scale(
        hadamard ? hadamard_row(row, a.source_dtype, a.weight.inputs, out) : abs_max_of(out, width),
        max_value);
    trailer_of(a.weight, batch.panel)->scales[batch.column + r] =
        scale.scale / (hadamard ? kHadamardNorm : 1);
    inv_scale[r] = scale.inv_scale;
  }
  return inv_scale;
}

// Loads kLanes inputs of the staged rows, transposed so that each lane holds one row.
PM_INLINE void load_inputs(const float* rows, int64_t width, Floats inv_scale, Floats* out) {
  Ints square[kLanes];
  PM_UNROLL
  for (int r = 0; r < kLanes; ++r) square[r] = load<Ints>(rows + r * width);
  transpose(square);
  PM_UNROLL
  for (int i = 0; i < kLanes; ++i) out[i] = Floats(square[i]) * inv_scale;
}

void pack_int8(const PackArgs& a, const RowBatch& batch, const QuantizeScratch& scratch) {
  const Floats inv_scale = stage_rows(a, batch, 127, scratch.rows);
  for (int64_t first = 0; first < a.weight.inputs; first += kLanes) {
    Floats w[kLanes];
    load_inputs(scratch.rows + first, quantized_width(a.weight.inputs), inv_scale, w);
    for (int64_t i = 0; i < min64(kLanes, a.weight.inputs - first); ++i) {
      store_low_8_bits_n(batch.panel + (first + i) * kPanelColumns + batch.column,
                         Ints(w[i] + kRoundingShift), batch.rows);
    }
  }
}

// Error feedback, as in GPTQ: each weight makes up for the errors of the inputs before it, as far
// as they are correlated with its own. `errors` has those errors, and gets this group's.
Int4Group<Floats> round_with_feedback(const Floats (&w)[kInt4GroupSize], const float* feedback,
                                      int64_t width, int64_t first, Floats* errors) {
  constexpr int kAtOnce = 8;
  const auto factor = [&](int i, int64_t input) {
    return splat(feedback[(first + i) * width + input]);
  };
  Floats corrected[kInt4GroupSize];
  for (int i = 0; i < kInt4GroupSize; i += kAtOnce) {
    Floats sums[kAtOnce] = {};
    for (int64_t input = 0; input < first; ++input) {
      PM_UNROLL
      for (int k = 0; k < kAtOnce; ++k) sums[k] = fma(errors[input], factor(i + k, input), sums[k]);
    }
    for (int k = 0; k < kAtOnce; ++k) corrected[i + k] = w[i + k] + sums[k];
  }
  const auto round_in_turn = [&](const auto& round) {
    for (int i = 0; i < kInt4GroupSize; ++i) {
      Floats target = corrected[i];
      for (int64_t j = first; j < first + i; ++j) target = fma(errors[j], factor(i, j), target);
      errors[first + i] = w[i] - round(i, target);
    }
  };
  // The grid is fitted to the values that would be best if this group were not rounded at all.
  Floats ideal[kInt4GroupSize];
  round_in_turn([&](int i, Floats target) { return ideal[i] = target; });
  Int4Group<Floats> group(ideal, square_root);
  const Floats step = group.sqrt_step * group.sqrt_step, zero = group.zero_point / kInt4ZeroSteps;
  round_in_turn([&](int i, Floats target) {
    group.codes[i] = rounded(clamped(target / step + zero, 0, 15));
    return (group.codes[i] - zero) * step;
  });
  return group;
}

char* int4_slab(char* panel, int64_t units, int64_t unit, int slab) {
  return panel + units * Int4Traits::kHeaderStride + (slab * units + unit) * kSlabBytes;
}

void pack_int4(const PackArgs& a, const RowBatch& batch, const QuantizeScratch& scratch) {
  const Floats inv_scale = stage_rows(a, batch, kInt4RowMax, scratch.rows);
  const int64_t units = unit_count(a.weight.format, a.weight.inputs);
  for (int64_t unit = 0, first = 0; unit < units; ++unit, first += kInt4GroupSize) {
    Floats w[kInt4GroupSize];
    for (int i = 0; i < kInt4GroupSize; i += kLanes)
      load_inputs(scratch.rows + first + i, scratch.width, inv_scale, w + i);
    const auto group =
        a.feedback ? round_with_feedback(w, a.feedback, scratch.width, first, scratch.errors)
                   : Int4Group<Floats>(w, square_root);
    char* header = batch.panel + unit * Int4Traits::kHeaderStride;
    store_low_8_bits_n(header + batch.column, Ints(group.sqrt_step + kRoundingShift), batch.rows);
    store_low_8_bits_n(header + kPanelColumns + batch.column,
                       Ints(group.zero_point + kRoundingShift), batch.rows);
    for (int slab = 0; slab < kInt4GroupSize / 8; ++slab) {
      Bits word{};
      PM_UNROLL
      for (int i = 0; i < 8; ++i)
        word |= (Bits(group.codes[8 * slab + i] + kRoundingShift) & 15) << nibble_shift(i);
      char* to = int4_slab(batch.panel, units, unit, slab) + 4 * batch.column;
      store_n(reinterpret_cast<float*>(to), Floats(word), batch.rows);
    }
  }
}

void copy_fp8_row(const Weight& w, const CodedRow& row, int64_t column, char* panel) {
  const int64_t group = fp8_group_size(w.format);
  for (int64_t unit = 0; unit < unit_count(w.format, w.inputs); ++unit) {
    char* header = panel + unit * unit_bytes(w.format);
    const uint8_t* codes = row.codes + unit * group;
    bool has_nan = false;  // the microkernel would read NaN as a number
    for (int64_t i = 0, count = min64(group, w.inputs - unit * group); i < count; ++i) {
      has_nan |= (codes[i] & 0x7f) == 0x7f;
      header[kSlabBytes + i * kPanelColumns + column] = codes[i];
    }
    store(header + 4 * column, has_nan ? kNan : row.scales[unit] * kE4M3Divisor);
  }
}

void copy_int4_row(const Weight& w, const CodedRow& row, int64_t column, char* panel) {
  const int64_t units = unit_count(w.format, w.inputs);
  for (int64_t unit = 0; unit < units; ++unit) {
    char* header = panel + unit * Int4Traits::kHeaderStride + column;
    header[0] = row.group_bytes[2 * unit];
    header[kPanelColumns] = row.group_bytes[2 * unit + 1];
    uint32_t words[8];
    pack_unit(row.codes + unit * kUnitCodes, code_count(w) - unit * kUnitCodes, 4, words);
    for (int slab = 0; slab < 4; ++slab)
      store(int4_slab(panel, units, unit, slab) + 4 * column, words[slab]);
  }
}

// Packs a row that is quantised already.
void copy_row(const Weight& w, const CodedRow& row, int64_t column, char* panel) {
  if (is_groupwise(w.format)) return copy_groupwise_row(w, row, column, panel);
  if (is_fp8(w.format)) return copy_fp8_row(w, row, column, panel);
  trailer_of(w, panel)->scales[column] = row.scales[0];
  if (is_int4(w.format)) return copy_int4_row(w, row, column, panel);
  const char* codes = reinterpret_cast<const char*>(row.codes);
  if (uses_hadamard(w.format)) return write_a8w8_codes(w, codes, 1, column, panel);
  for (int64_t i = 0; i < w.inputs; ++i) panel[i * kPanelColumns + column] = codes[i];
}

// Packs source rows [first, first + rows) into one panel, from `column` on.
void pack_into_panel(const PackArgs& a, int64_t first, int64_t rows, int64_t column, char* panel,
                     char* scratch) {
  const Weight& w = a.weight;
  if (a.scales) {
    for (int64_t r = 0; r < rows; ++r) copy_row(w, CodedRow(a, first + r), column + r, panel);
    return;
  }
  const int64_t stride = w.inputs * element_bytes(a.source_dtype);
  const char* source = static_cast<const char*>(a.source) + first * stride;
  if (!is_quantized(w.format))
    return transpose_to_slabs(source, stride, rows, stride, w.format, column, panel);
  const auto quantize = is_int4(w.format)         ? pack_int4
                        : uses_hadamard(w.format) ? pack_a8w8
                                                  : pack_int8;
  for (int64_t r = 0; r < rows; r += kLanes) {
    quantize(a, {source + r * stride, stride, min64(kLanes, rows - r), column + r, panel},
             lay_out<QuantizeScratch>(scratch, a));
  }
}

}  // namespace

void transpose_to_slabs(const char* source, int64_t stride, int64_t rows, int64_t bytes,
                        WeightFormat format, int64_t column, char* slabs) {
  const bool split_halves = format == WeightFormat::kFloat16;
  const int64_t square_rows = rows / kLanes * kLanes;
  const int64_t square_bytes = bytes / kVectorBytes * kVectorBytes;
  const auto write = split_halves ? transpose_squares<true> : transpose_squares<false>;
  for (int64_t row = 0; row < square_rows; row += kLanes) {
    write(source + row * stride, stride, square_bytes, column + row, slabs);
  }
  for (int64_t row = 0; row < rows; ++row) {
    transpose_words(source + row * stride, row < square_rows ? square_bytes : 0, bytes,
                    split_halves, column + row, slabs);
  }
}

size_t packed_bytes(const Weight* weight) { return matrix_bytes(*weight); }

void run(const PackArgs& a, void*, void*) {
  if (a.rows == 0) return;
  const Weight& w = a.weight;
  const int64_t panels = panel_count(w.outputs), end_row = a.first_row + a.rows;
  const auto matrix = [&](int64_t group) {
    return static_cast<char*>(a.packed) + group * matrix_bytes(w);
  };
  for (int64_t group = a.first_row / w.outputs; a.order && group * w.outputs < end_row; ++group)
    std::memcpy(matrix(group) + order_offset(w), a.order, w.groupwise.slots * sizeof(int32_t));
  const auto panel_of = [&](int64_t row) {
    return row / w.outputs * panels + row % w.outputs / kPanelColumns;
  };
  const int64_t first_panel = panel_of(a.first_row);
  const bool quantizes = is_quantized(w.format) && !a.scales;
  parallel_for(panel_of(end_row - 1) - first_panel + 1,
               quantizes ? bytes_of<QuantizeScratch>(a) : 0, [&](int64_t task, char* scratch) {
                 const int64_t group = (first_panel + task) / panels,
                               panel = (first_panel + task) % panels;
                 const int64_t panel_row = group * w.outputs + panel * kPanelColumns;
                 const int64_t columns = min64(kPanelColumns, w.outputs - panel * kPanelColumns);
                 const int64_t begin = max64(panel_row, a.first_row),
                               end = min64(panel_row + columns, end_row);
                 pack_into_panel(a, begin - a.first_row, end - begin, begin - panel_row,
                                 matrix(group) + panel * panel_bytes(w), scratch);
               });
}

}  // namespace pm::cpu::PM_ISA
