// The groupwise format on the CPU: reading its panels, and the kernels that are built on that.
#pragma once

#include "cpu/kernels/matmul.h"

namespace pm::cpu::PM_ISA {

// The scratch that groupwise_gemm_panel needs. It stays in the L1 cache beside a tile of x.
constexpr int64_t kExpandedBytes = 20 << 10;

// A GEMM goes through the depth in steps of this many codes, which lie within one group.
constexpr int step_codes(const Groupwise& g) { return g.group % kUnitCodes ? 16 : kUnitCodes; }

// Reads a panel's headers. A weight is (biased level - bias) * scale plus its group's offset.
class HeaderReader {
 public:
  HeaderReader(const Weight& w, const char* panel)
      : format_(w.groupwise), layout_(w), panel_(panel) {}

  const GroupwisePanel& layout() const { return layout_; }
  const char* unit(uint32_t code) const {
    return panel_ + layout_.units_at + code / kUnitCodes * layout_.unit_bytes;
  }

  // Selects the block and the group of a code.
  PM_INLINE void seek(uint32_t code) {
    block_ = panel_ + code / uint32_t(format_.block) * layout_.block_bytes;
    group_ = panel_ + layout_.groups_at + code / uint32_t(format_.group) * layout_.group_bytes;
  }

  // Gives each column's weight as operand * scale + offset, for operand = level + operand_bias.
  template <int kVectors>
  PM_INLINE void read(int column, float operand_bias, Floats (&scale)[kVectors],
                      Floats (&offset)[kVectors]) const {
    const auto each = [](const auto& work) __attribute__((always_inline)) {
      PM_UNROLL
      for (int v = 0; v < kVectors; ++v) work(v);
    };
    const char* bytes = group_ + column;
    const auto integers = [&](int v) { return to_floats(load_int8(bytes + v * kLanes)); };
    read_floats(column, scale);
    if (format_.multipliers == GroupMultipliers::kInt8) {
      each([&](int v) { scale[v] *= integers(v); });
    } else if (format_.multipliers == GroupMultipliers::kE4M3) {
      each([&](int v) { scale[v] *= load_e4m3_div256(bytes + v * kLanes) * kE4M3Divisor; });
    }
    bytes += layout_.group_bytes - kPanelColumns;
    if (format_.offsets == GroupOffsets::kMinimums) {
      read_floats(kPanelColumns + column, offset);
      each([&](int v) { offset[v] = fma(-offset[v], integers(v), scale[v] * -operand_bias); });
    } else if (format_.offsets == GroupOffsets::kZeroPoints) {
      each([&](int v) { offset[v] = scale[v] * (-operand_bias - integers(v)); });
    } else {
      each([&](int v) { offset[v] = scale[v] * -operand_bias; });
    }
  }

 private:
  template <int kVectors>
  PM_INLINE void read_floats(int index, Floats (&out)[kVectors]) const {
    if (format_.scale_dtype == DType::kFloat16) {
      PM_UNROLL
      for (int v = 0; v < kVectors; ++v) out[v] = load_float16(block_ + 2 * (index + v * kLanes));
    } else if (format_.scale_dtype == DType::kBFloat16) {
      PM_UNROLL
      for (int v = 0; v < kVectors; ++v) out[v] = load_bfloat16(block_ + 2 * (index + v * kLanes));
    } else {
      PM_UNROLL
      for (int v = 0; v < kVectors; ++v) out[v] = load(block_ + 4 * (index + v * kLanes));
    }
  }

  Groupwise format_;
  GroupwisePanel layout_;
  const char *panel_, *block_ = nullptr, *group_ = nullptr;
};

// Rounds each step of x to int8, padded to whole units. `values` gets two floats for each step: its
// scale, and the sum of its rounded values. For E2M1, which has no offsets, the second holds the
// bits from which the step's integer sums start.
void quantize_steps(const Weight& w, const float* x, char* codes, float* values);

void copy_groupwise_row(const Weight& w, const CodedRow& row, int64_t column, char* panel);

// Writes the row's weights, padded to whole units.
void dequantize_groupwise_row(const Weight& w, int64_t row, float* out);

// gemm_panel for this format. It writes all the panel's columns.
void groupwise_gemm_panel(const GemmInput& x, const RowBlock& block, const Weight& weight,
                          int64_t output, const char* next, char* panel_scratch, float* out,
                          int64_t out_stride);

}  // namespace pm::cpu::PM_ISA
