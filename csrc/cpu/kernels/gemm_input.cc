// Converts a GEMM's activations to the form that its weight's format needs.
#include "cpu/kernels/groupwise.h"

namespace pm::cpu::PM_ISA {

GemmInput::GemmInput(Arena& arena, const Weight& weight, int64_t max_x_rows, int64_t max_rows)
    : weight_(weight),
      is_int8_(has_int8_activations(weight)),
      is_copied_(is_int8_ || is_int4(weight.format) || is_reordered(weight)) {
  const int64_t padded = round_up(code_count(weight), kUnitCodes);
  const int64_t rows = !is_copied_ ? 0 : is_reordered(weight) ? max_rows : max_x_rows;
  stride_ = is_int8_ ? padded : sizeof(float) * (is_copied_ ? padded : weight.inputs);
  row_values_ = is_int4(weight.format)              ? padded / kInt4GroupSize
                : weight.groupwise.int8_activations ? 2 * padded / step_codes(weight.groupwise)
                                                    : 0;
  buffer_ = arena.alloc<char>(rows * stride_);
  scales_ = arena.alloc<float>(uses_hadamard(weight.format) ? rows : 0);
  values_ = arena.alloc<float>(rows * row_values_);
}

void GemmInput::prepare_int4(const float* x, int64_t row) const {
  char* codes = buffer_ + row * stride_;
  const int64_t width = weight_.inputs;
  float factors[kInt4GroupSize];
  for (int i = 0; i < kInt4GroupSize; ++i) factors[i] = 1.f / nibble_place_value(i % 8);
  for (int64_t group = 0; group < row_values_; ++group) {
    Floats sum{};
    for (int64_t i = group * kInt4GroupSize; i < (group + 1) * kInt4GroupSize; i += kLanes) {
      if (is_int8_) {
        sum += to_floats(load_int8(codes + i));
      } else {
        const Floats values = i < width ? load_n(x + i, width - i) : Floats{};
        store(codes + 4 * i, values * load(factors + i % kInt4GroupSize));
        sum += values;
      }
    }
    values_[row * row_values_ + group] = sum_lanes(sum) / kInt4ZeroSteps;
  }
}

void GemmInput::prepare_row(const float* x, int64_t row, char* scratch) const {
  char* codes = buffer_ + row * stride_;
  if (uses_hadamard(weight_.format)) {
    const int offset = is_int4(weight_.format) ? 0 : kInt8ActivationOffset;
    scales_[row] = quantize_row(reinterpret_cast<const char*>(x), DType::kFloat32, weight_.inputs,
                                offset, reinterpret_cast<float*>(scratch), codes);
  }
  if (is_int4(weight_.format)) prepare_int4(x, row);
  if (weight_.groupwise.int8_activations)
    quantize_steps(weight_, x, codes, values_ + row * row_values_);
}

void GemmInput::prepare_reordered(const float* x, const RowBlocks& blocks) const {
  const int64_t slots = weight_.groupwise.slots, width = weight_.inputs;
  parallel_for(blocks.count(), slots * sizeof(float), [&](int64_t index, char* scratch) {
    const RowBlock& block = blocks[index];
    const char* order = panel_start(weight_, block.group, 0) + order_offset(weight_);
    for (int64_t r = block.first; r < block.first + block.rows; ++r) {
      const float* from = x + source_row(r) * width;
      float* to = reinterpret_cast<float*>(is_int8_ ? scratch : buffer_ + r * stride_);
      for (int64_t slot = 0; slot < slots; ++slot) {
        const uint32_t input = load<uint32_t>(order + 4 * slot);
        to[slot] = input < width ? from[input] : 0;
      }
      prepare_row(to, r, nullptr);
    }
  });
}

void GemmInput::prepare(const float* x, int64_t x_rows, const int32_t* gather,
                        const RowBlocks& blocks) {
  gather_ = gather;
  data_ = is_copied_ ? buffer_ : reinterpret_cast<const char*>(x);
  if (is_reordered(weight_)) return prepare_reordered(x, blocks);
  if (!is_copied_) return;
  const int64_t width = weight_.inputs;
  parallel_rows(x_rows, width, uses_hadamard(weight_.format) ? stride_ * sizeof(float) : 0,
                [&](int64_t r, char* scratch) { prepare_row(x + r * width, r, scratch); });
}

}  // namespace pm::cpu::PM_ISA
