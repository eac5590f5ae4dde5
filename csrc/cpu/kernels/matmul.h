// The parts of a grouped product that the fused MoE kernel shares.
#pragma once

#include "cpu/kernels/panels.h"

namespace pm::cpu::PM_ISA {

// The most rows that meet a panel while it is in the second-level cache.
constexpr int64_t kMaxBlockRows = 192;

// Consecutive output rows that use one group's weights.
struct RowBlock {
  int64_t group, first, rows;
};

// Activation rows in the form that a weight's tile reads: float32, or int8 with scales.
class Operand {
 public:
  Operand(Arena& arena, const Weight& weight, int64_t max_rows);

  // Output row r will read x[gather[r]], or x[r] if `gather` is null.
  void prepare(const float* x, int64_t rows, const int32_t* gather);

  const char* row(int64_t r) const { return data_ + source(r) * stride_; }
  float scale(int64_t r) const { return scales_[source(r)]; }
  // See Product::x_sums.
  const float* group_sums(int64_t r) const { return group_sums_ + source(r) * groups_; }
  int64_t source(int64_t r) const { return gather_ ? gather_[r] : r; }

 private:
  // For 4-bit weights: adds up each group, and divides float32 by nibble_worth.
  void prepare_groups(const float* x, int64_t row) const;

  WeightFormat format_;
  int64_t width_, groups_, stride_;
  char* codes_;
  float *scales_, *group_sums_;
  const char* data_ = nullptr;
  const int32_t* gather_ = nullptr;
};

class RowBlocks {
 public:
  RowBlocks(Arena& arena, int64_t groups, int64_t max_rows);

  // `offsets` has groups + 1 entries. Empty groups get no block.
  void cut(const int32_t* offsets, const Weight& weight);

  int64_t count() const { return count_; }
  const RowBlock& operator[](int64_t index) const { return blocks_[index]; }

 private:
  RowBlock* blocks_;
  int64_t count_ = 0;
};

// Room to pack a part of a plain weight's panel.
char* take_panel_scratch(Arena& arena, const Weight& weight);

// Writes the block's product with the panel that holds `output` to out[block.rows][out_stride].
// `next` is the panel_start that this thread expects to need next, or null.
void multiply_panel(const Operand& x, const RowBlock& block, const Weight& weight, int64_t output,
                    const char* next, char* panel_scratch, float* out, int64_t out_stride);

// out[r] = activation(x[r] * weight[group of r]^T + bias) for the rows of every block. If
// `per_head`, each row goes back to the place that it was gathered from.
void multiply_blocks(const Operand& x, const RowBlocks& blocks, const Weight& weight,
                     const float* bias, Activation activation, float* out, bool per_head = false);

}  // namespace pm::cpu::PM_ISA
