// Packs weights into the layout of panels.h, quantising them if the format requires it.
#include "cpu/kernels/panels.h"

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
      : rows(arena.alloc<float>(kLanes * quantized_width(a.inputs))),
        codes(arena.alloc<char>(kLanes * quantized_width(a.inputs))) {}
  float* rows;
  char* codes;
};

// At most kLanes source rows, and the panel and column where they are packed.
struct RowBatch {
  const char* source;
  const float* scales;
  int64_t stride, rows, column;
  char* panel;
};

void pack_a8w8(const PackArgs& a, const RowBatch& batch, const QuantizeScratch& scratch) {
  const int64_t width = quantized_width(a.inputs);
  auto* trailer = reinterpret_cast<Trailer*>(batch.panel + width / 4 * kSlabBytes);
  for (int64_t i = 0; i < batch.rows; ++i) {
    char* codes = scratch.codes + i * width;
    trailer->scales[batch.column + i] = quantize_row(
        batch.source + i * batch.stride, a.source_dtype, a.inputs, 0, scratch.rows, codes);
    int32_t sum = 0;
    for (int64_t j = 0; j < width; ++j) sum += static_cast<int8_t>(codes[j]);
    trailer->code_sums[batch.column + i] = sum;
  }
  transpose_to_slabs(scratch.codes, width, batch.rows, width, a.format, batch.column, batch.panel);
}

// Converts the rows to padded floats in `out` and writes their scales to the panel. Returns the
// inverse scales, one per lane, which map each row's abs max to `max_value`.
Floats stage_rows(const PackArgs& a, const RowBatch& batch, float max_value, float* out) {
  const int64_t width = quantized_width(a.inputs);
  std::memset(out + batch.rows * width, 0, (kLanes - batch.rows) * width * sizeof(float));
  Floats inv_scale{};
  for (int64_t r = 0; r < batch.rows; ++r, out += width) {
    const char* row = batch.source + r * batch.stride;
    const bool hadamard = uses_hadamard(a.format);
    for (int64_t i = 0; i < width && !hadamard; i += kLanes) {
      store(out + i, i < a.inputs ? widen_n(row + i * element_bytes(a.source_dtype), a.source_dtype,
                                            a.inputs - i)
                                  : Floats{});
    }
    const RowScale scale(
        hadamard ? hadamard_row(row, a.source_dtype, a.inputs, out) : abs_max_of(out, width),
        max_value);
    char* trailer = batch.panel + unit_count(a.format, a.inputs) * unit_bytes(a.format);
    float* scales = reinterpret_cast<float*>(trailer) + batch.column;
    scales[r] = scale.scale / (hadamard ? kHadamardNorm : 1);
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
  for (int64_t first = 0; first < a.inputs; first += kLanes) {
    Floats w[kLanes];
    load_inputs(scratch.rows + first, quantized_width(a.inputs), inv_scale, w);
    for (int64_t i = 0; i < min64(kLanes, a.inputs - first); ++i) {
      store_low_8_bits_n(batch.panel + (first + i) * kPanelColumns + batch.column,
                         Ints(w[i] + kRoundingShift), batch.rows);
    }
  }
}

void pack_int4(const PackArgs& a, const RowBatch& batch, const QuantizeScratch& scratch) {
  const Floats inv_scale = stage_rows(a, batch, kInt4RowMax, scratch.rows);
  const int64_t units = unit_count(a.format, a.inputs);
  for (int64_t unit = 0; unit < units; ++unit) {
    Floats w[kInt4GroupSize];
    for (int i = 0; i < kInt4GroupSize; i += kLanes) {
      load_inputs(scratch.rows + unit * kInt4GroupSize + i, quantized_width(a.inputs), inv_scale,
                  w + i);
    }
    const Int4Group<Floats> group(w, [](Floats v) { return square_root(v); });
    char* header = batch.panel + unit * Int4Traits::kHeaderStride;
    store_low_8_bits_n(header + batch.column, Ints(group.sqrt_step + kRoundingShift), batch.rows);
    store_low_8_bits_n(header + kPanelColumns + batch.column,
                       Ints(group.zero_point + kRoundingShift), batch.rows);
    for (int slab = 0; slab < kInt4GroupSize / 8; ++slab) {
      Bits word{};
      PM_UNROLL
      for (int i = 0; i < 8; ++i)
        word |= (Bits(group.codes[8 * slab + i] + kRoundingShift) & 15) << nibble_shift(i);
      char* to = batch.panel + units * Int4Traits::kHeaderStride +
                 (slab * units + unit) * kSlabBytes + 4 * batch.column;
      store_n(reinterpret_cast<float*>(to), Floats(word), batch.rows);
    }
  }
}

void pack_fp8(const PackArgs& a, const RowBatch& batch, const QuantizeScratch&) {
  const int64_t group = fp8_group_size(a.format), units = unit_count(a.format, a.inputs);
  for (int64_t unit = 0; unit < units; ++unit) {
    char* header = batch.panel + unit * unit_bytes(a.format);
    for (int64_t r = 0; r < batch.rows; ++r) {
      const char* codes = batch.source + r * batch.stride + unit * group;
      char* to = header + kSlabBytes + batch.column + r;
      bool has_nan = false;  // the microkernel would read NaN as a number
      for (int64_t i = 0, count = min64(group, a.inputs - unit * group); i < count; ++i) {
        has_nan |= (codes[i] & 0x7f) == 0x7f;
        to[i * kPanelColumns] = codes[i];
      }
      store(header + 4 * (batch.column + r),
            has_nan ? kNan : batch.scales[r * units + unit] * kE4M3Divisor);
    }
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

size_t packed_bytes(WeightFormat format, int64_t outputs, int64_t inputs) {
  return panel_count(outputs) * panel_bytes(format, inputs);
}

void run(const PackArgs& a, void*, void*) {
  if (a.rows == 0) return;
  const int64_t panels = panel_count(a.outputs), end_row = a.first_row + a.rows;
  const auto panel_of = [&](int64_t row) {
    return row / a.outputs * panels + row % a.outputs / kPanelColumns;
  };
  const int64_t first_panel = panel_of(a.first_row);
  const int64_t stride = a.inputs * (is_fp8(a.format) ? 1 : element_bytes(a.source_dtype));
  const auto pack_batch = is_fp8(a.format)          ? pack_fp8
                          : is_int4(a.format)       ? pack_int4
                          : uses_hadamard(a.format) ? pack_a8w8
                                                    : pack_int8;
  const size_t scratch_bytes = is_quantized(a.format) ? bytes_of<QuantizeScratch>(a) : 0;
  parallel_for(
      panel_of(end_row - 1) - first_panel + 1, scratch_bytes, [&](int64_t task, char* scratch) {
        const int64_t index = first_panel + task, first_output = index % panels * kPanelColumns;
        const int64_t panel_row = index / panels * a.outputs + first_output;
        const int64_t columns = min64(kPanelColumns, a.outputs - first_output);
        const int64_t begin = max64(panel_row, a.first_row),
                      end = min64(panel_row + columns, end_row);
        const char* source = static_cast<const char*>(a.source) + (begin - a.first_row) * stride;
        char* panel = static_cast<char*>(a.packed) + index * panel_bytes(a.format, a.inputs);
        if (!is_quantized(a.format)) {
          return transpose_to_slabs(source, stride, end - begin, stride, a.format,
                                    begin - panel_row, panel);
        }
        for (int64_t row = begin; row < end; row += kLanes, source += kLanes * stride) {
          const float* scales =
              a.scales ? a.scales + (row - a.first_row) * unit_count(a.format, a.inputs) : nullptr;
          pack_batch(a, {source, scales, stride, min64(kLanes, end - row), row - panel_row, panel},
                     lay_out<QuantizeScratch>(scratch, a));
        }
      });
}

}  // namespace pm::cpu::PM_ISA
