// The parts of the grouped GEMM that the fused MoE kernel also uses.
#pragma once

#include "cpu/kernels/panels.h"

namespace pm::cpu::PM_ISA {

// The maximum number of rows that reuse a panel while it is in the L2 cache.
constexpr int64_t kMaxBlockRows = 192;

// Consecutive output rows that use one group's weights.
struct RowBlock {
  int64_t group, first, rows;
};

class RowBlocks {
 public:
  RowBlocks(Arena& arena, int64_t groups, int64_t max_rows);

  // `offsets` has groups + 1 entries. Empty groups get no block.
  void split(const int32_t* offsets, const Weight& weight);

  int64_t count() const { return count_; }
  const RowBlock& operator[](int64_t index) const { return blocks_[index]; }

 private:
  RowBlock* blocks_;
  int64_t count_ = 0;
};

// The activations of a GEMM, in the form that the weight's format needs: float32, or scaled int8.
class GemmInput {
 public:
  GemmInput(Arena& arena, const Weight& weight, int64_t max_x_rows, int64_t max_rows);

  // Output row r of `blocks` will read x[gather[r]], or x[r] if `gather` is null.
  void prepare(const float* x, int64_t x_rows, const int32_t* gather, const RowBlocks& blocks);

  const char* row(int64_t r) const { return data_ + stored_row(r) * stride_; }
  float scale(int64_t r) const { return scales_[stored_row(r)]; }
  // See TileGemm::x_sums, or for the groupwise format, quantize_steps.
  const float* group_values(int64_t r) const { return values_ + stored_row(r) * row_values_; }
  int64_t source_row(int64_t r) const { return gather_ ? gather_[r] : r; }

 private:
  // Each expert has its own input order, so a reordered token is stored once for each of them.
  int64_t stored_row(int64_t r) const { return is_reordered(weight_) ? r : source_row(r); }
  void prepare_row(const float* x, int64_t row, char* scratch) const;
  void prepare_reordered(const float* x, const RowBlocks& blocks) const;
  // Sums each quantisation group of a row, and divides float32 activations by nibble_place_value.
  void prepare_int4(const float* x, int64_t row) const;

  Weight weight_;
  bool is_int8_, is_copied_;
  int64_t stride_, row_values_;
  char* buffer_;
  float *scales_, *values_;
  const char* data_ = nullptr;
  const int32_t* gather_ = nullptr;
};

// Allocates scratch for one pass of a panel that is unpacked, or that has to be expanded.
char* alloc_panel_scratch(Arena& arena, const Weight& weight);

// Multiplies the block's rows by the panel that holds `output`, into out[block.rows][out_stride].
// `next` is the panel_start that this thread should prefetch, or null.
void gemm_panel(const GemmInput& x, const RowBlock& block, const Weight& weight, int64_t output,
                const char* next, char* panel_scratch, float* out, int64_t out_stride);

// out[r] = activation(x[r] * weight[g]^T + bias[g]) for the rows of every block, of group g. If
// `per_head`, each result is written to the row that its input was gathered from.
void gemm_row_blocks(const GemmInput& x, const RowBlocks& blocks, const Weight& weight,
                     const float* bias, Activation activation, float* out, bool per_head = false);

}  // namespace pm::cpu::PM_ISA
