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

// The activations of a GEMM, in the form that the weight's format needs: float32, or scaled int8.
class GemmInput {
 public:
  GemmInput(Arena& arena, const Weight& weight, int64_t max_rows);

  // Output row r will read x[gather[r]], or x[r] if `gather` is null.
  void prepare(const float* x, int64_t rows, const int32_t* gather);

  const char* row(int64_t r) const { return data_ + source_row(r) * stride_; }
  float scale(int64_t r) const { return scales_[source_row(r)]; }
  // See TileGemm::x_sums.
  const float* group_sums(int64_t r) const { return group_sums_ + source_row(r) * int4_groups_; }
  int64_t source_row(int64_t r) const { return gather_ ? gather_[r] : r; }

 private:
  // Sums each quantisation group of a row, and divides float32 activations by nibble_place_value.
  void prepare_int4(const float* x, int64_t row) const;

  WeightFormat format_;
  int64_t width_, int4_groups_, stride_;
  char* buffer_;
  float *scales_, *group_sums_;
  const char* data_ = nullptr;
  const int32_t* gather_ = nullptr;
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

// Allocates scratch for packing one pass of an unpacked weight's panel.
char* alloc_panel_scratch(Arena& arena, const Weight& weight);

// Multiplies the block's rows by the panel that holds `output`, into out[block.rows][out_stride].
// `next` is the panel_start that this thread should prefetch, or null.
void gemm_panel(const GemmInput& x, const RowBlock& block, const Weight& weight, int64_t output,
                const char* next, char* panel_scratch, float* out, int64_t out_stride);

// out[r] = activation(x[r] * weight[group of r]^T + bias) for the rows of every block. If
// `per_head`, each result is written to the row that its input was gathered from.
void gemm_row_blocks(const GemmInput& x, const RowBlocks& blocks, const Weight& weight,
                     const float* bias, Activation activation, float* out, bool per_head = false);

}  // namespace pm::cpu::PM_ISA
