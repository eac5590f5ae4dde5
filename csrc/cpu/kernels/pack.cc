#include "common/entry_points.h"
#include "cpu/kernels/panels.h"

namespace pm::cpu::PM_ISA {
namespace {

constexpr int64_t kVectorBytes = sizeof(Ints);

PM_INLINE void transpose(Ints (&square)[kLanes]) {
  PM_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Ints next[kLanes];
    PM_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zip_low(square[i], square[i + kLanes / 2]);
      next[2 * i + 1] = zip_high(square[i], square[i + kLanes / 2]);
    }
    PM_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// kLanes rows, in whole vectors.
template <bool kSplitHalves>
void write_squares(const char* source, int64_t stride, int64_t bytes, int64_t column, char* slab) {
  for (int64_t at = 0; at < bytes; at += kVectorBytes) {
    Ints square[kLanes];
    PM_UNROLL for (int i = 0; i < kLanes; ++i) {
      square[i] = load<Ints>(source + i * stride + at);
      __builtin_prefetch(source + (i + kLanes) * stride + at, 0, 2);
    }
    transpose(square);
    PM_UNROLL for (int i = 0; i < kLanes; ++i, slab += kSlabBytes) {
      if (kSplitHalves) {
        store_low_16_bits(slab + column * 2, square[i]);
        store_low_16_bits(slab + kSlabBytes / 2 + column * 2, square[i] >> 16);
      } else {
        store(slab + column * 4, square[i]);
      }
    }
  }
}

void write_words(const char* row, int64_t first_byte, int64_t bytes, bool split_halves,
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
  QuantizeScratch(Carver& carver, const PackArgs& a)
      : rotated(carver.take<float>(quantized_width(a.inputs))),
        codes(carver.take<char>(kLanes * quantized_width(a.inputs))) {}
  float* rotated;
  char* codes;
};

int32_t sum_codes(const char* codes, int64_t count) {
  int32_t sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += static_cast<int8_t>(codes[i]);
  return sum;
}

void write_quantized(const PackArgs& a, const char* source, int64_t stride, int64_t rows,
                     int64_t column, char* panel, const QuantizeScratch& scratch) {
  const int64_t width = quantized_width(a.inputs);
  auto* trailer = reinterpret_cast<Int8Trailer*>(panel + width / 4 * kSlabBytes);
  for (int64_t first = 0; first < rows; first += kLanes) {
    const int64_t count = lesser(kLanes, rows - first);
    for (int64_t i = 0; i < count; ++i) {
      char* codes = scratch.codes + i * width;
      trailer->scales[column + first + i] = quantize_row(
          source + (first + i) * stride, a.source_dtype, a.inputs, 0, scratch.rotated, codes);
      trailer->code_sums[column + first + i] = sum_codes(codes, width);
    }
    write_slabs(scratch.codes, width, count, width, a.format, column + first, panel);
  }
}

}  // namespace

void write_slabs(const char* source, int64_t stride, int64_t rows, int64_t bytes,
                 WeightFormat format, int64_t column, char* slabs) {
  const bool split_halves = format == WeightFormat::kFloat16;
  const int64_t square_rows = rows / kLanes * kLanes;
  const int64_t square_bytes = bytes / kVectorBytes * kVectorBytes;
  const auto write = split_halves ? write_squares<true> : write_squares<false>;
  for (int64_t row = 0; row < square_rows; row += kLanes) {
    write(source + row * stride, stride, square_bytes, column + row, slabs);
  }
  for (int64_t row = 0; row < rows; ++row) {
    write_words(source + row * stride, row < square_rows ? square_bytes : 0, bytes, split_halves,
                column + row, slabs);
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
  const int64_t stride = a.inputs * element_bytes(a.source_dtype);
  const size_t scratch_bytes = is_quantized(a.format) ? bytes_of<QuantizeScratch>(a) : 0;
  parallel_for(panel_of(end_row - 1) - first_panel + 1, scratch_bytes, [&](int64_t task, char* scratch) {
    const int64_t index = first_panel + task, first_output = index % panels * kPanelColumns;
    const int64_t panel_row = index / panels * a.outputs + first_output;
    const int64_t columns = lesser(kPanelColumns, a.outputs - first_output);
    const int64_t begin = greater(panel_row, a.first_row), end = lesser(panel_row + columns, end_row);
    const char* source = static_cast<const char*>(a.source) + (begin - a.first_row) * stride;
    char* panel = static_cast<char*>(a.packed) + index * panel_bytes(a.format, a.inputs);
    if (is_quantized(a.format)) {
      write_quantized(a, source, stride, end - begin, begin - panel_row, panel,
                      lay_out<QuantizeScratch>(scratch, a));
    } else {
      write_slabs(source, stride, end - begin, stride, a.format, begin - panel_row, panel);
    }
  });
}

}  // namespace pm::cpu::PM_ISA
