// The groupwise format's work on single rows: activations, packing and embedding.
#include "cpu/kernels/groupwise.h"

namespace pm::cpu::PM_ISA {
namespace {

// The value from which dot4_nibbles must start to cancel the bias of E2M1's levels. Its 16-bit sums
// may wrap on the way, and the result still fits them: 16 * 12 * 127 < 2^15.
template <int kStep>
uint32_t e2m1_initial_sums(const char* codes) {
  uint32_t sums[2] = {};
  for (int i = 0; i < kStep; ++i) sums[i / 2 % 2] -= kE2M1Levels.bias * int8_t(codes[i]);
  return kNibbleSumBits == 16 ? sums[1] << 16 | (sums[0] & 0xffff) : sums[0] + sums[1];
}

template <int kStep>
void quantize_steps_of(const Weight& w, const float* x, char* codes, float* values) {
  const int64_t width = code_count(w);
  constexpr int kVectors = kStep / kLanes;
  for (int64_t first = 0; first < round_up(width, kUnitCodes); first += kStep, values += 2) {
    Floats step[kVectors], sum{};
    Ints abs_max{};
    PM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t i = first + v * kLanes;
      step[v] = i < width ? load_n(x + i, width - i) : Floats{};
      abs_max = max(abs_max, Ints(abs(step[v])));
    }
    const RowScale scale(reinterpret_bits<float>(max_lanes(abs_max)), 127);
    PM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats shifted = step[v] * scale.inv_scale + kRoundingShift;
      store_low_8_bits(codes + first + v * kLanes, Ints(shifted));
      sum += shifted - kRoundingShift;
    }
    values[0] = scale.scale;
    values[1] = scale.scale * sum_lanes(sum);
    if (w.groupwise.codes == CodeType::kE2M1)
      store(values + 1, e2m1_initial_sums<kStep>(codes + first));
  }
}

void store_scale(char* array, int64_t index, DType dtype, float value) {
  if (dtype == DType::kFloat32) return store(array + 4 * index, value);
  uint16_t halves[kLanes] = {uint16_t(reinterpret_bits<uint32_t>(value) >> 16)};
  if (dtype == DType::kFloat16) store_float16(halves, splat(value));
  store(array + 2 * index, halves[0]);
}

template <int kBits>
void copy_units(const uint8_t* codes, int64_t count, char* to) {
  for (int64_t first = 0; first < count; first += kUnitCodes) {
    uint32_t words[8];
    pack_unit(codes + first, count - first, kBits, words);
    for (int word = 0; word < kBits; ++word, to += kSlabBytes) store(to, words[word]);
  }
}

}  // namespace

void quantize_steps(const Weight& w, const float* x, char* codes, float* values) {
  const auto quantize =
      step_codes(w.groupwise) == 16 ? quantize_steps_of<16> : quantize_steps_of<32>;
  quantize(w, x, codes, values);
}

void copy_groupwise_row(const Weight& w, const CodedRow& row, int64_t column, char* panel) {
  const GroupwisePanel layout(w);
  for (int64_t i = 0; i < row.counts.blocks * row.counts.block_floats; ++i)
    store_scale(panel, i * kPanelColumns + column, w.groupwise.scale_dtype, row.scales[i]);
  for (int64_t i = 0; i < row.counts.groups * row.counts.group_bytes; ++i)
    panel[layout.groups_at + i * kPanelColumns + column] = row.group_bytes[i];
  const int bits = code_bits(w.groupwise.codes);
  const auto copy = bits == 4   ? copy_units<4>
                    : bits == 5 ? copy_units<5>
                    : bits == 6 ? copy_units<6>
                                : copy_units<8>;
  copy(row.codes, code_count(w), panel + layout.units_at + 4 * column);
}

void dequantize_groupwise_row(const Weight& w, int64_t row, float* out) {
  HeaderReader headers(w, panel_start(w, 0, row));
  const int column = row % kPanelColumns, lane = column % kLanes;
  const int bits = code_bits(w.groupwise.codes);
  Floats scale[1], offset[1];
  for (int64_t code = 0; code < headers.layout().codes; code += 4) {
    if (code % 16 == 0) {
      headers.seek(code);
      headers.read(column - lane, w.groupwise.bias, scale, offset);
    }
    const auto word = [&](int index) {
      return load<uint32_t>(headers.unit(code) + index * kSlabBytes + 4 * column);
    };
    const int quad = code % kUnitCodes / 4;
    const uint32_t codes = unpack_quad(bits, quad, word(low_word(bits, quad)),
                                       bits > 4 ? word(high_word(bits, quad)) : 0);
    for (int i = 0; i < 4; ++i) {
      const uint32_t level = biased_level(w.groupwise.codes, codes >> 8 * i & 0xff);
      out[code + i] = level * scale[0][lane] + offset[0][lane];
    }
  }
}

}  // namespace pm::cpu::PM_ISA
