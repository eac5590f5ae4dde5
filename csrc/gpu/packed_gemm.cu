// The GEMM of quantised weights for decode. Codes are copied to shared memory as they are, and
// expanded in registers straight into the fragments of the matrix instruction.
//
// A fragment has four consecutive inputs of each of four lanes. A dot product may take its inputs
// in any order, so each of those lanes takes a whole quarter of a step instead, for both operands.
// It then reads its codes 16 bytes at a time, and needs only that quarter's scales.
#include "gpu/gemm_block.h"
#include "gpu/weight_codes.h"

namespace pm::gpu {
namespace {

using Shape = PackedRows;
constexpr int kQuarters = 4, kMaxQuarterCodes = 64;
constexpr int kWarpTiles = Shape::kColumns / Shape::kColumnWarps / kTileSize;

// A stage has a row of codes for each column of the tile, and then x. Rows of codes and quarters of
// x are padded by 16 bytes, so that consecutive lanes read different banks.
template <class Mma, class Codes>
struct Stage {
  static constexpr int kQuarterCodes = Codes::kBits == 4 ? kMaxQuarterCodes : kUnitCodes;
  static constexpr int kDepth = kQuarters * kQuarterCodes, kRowBytes = kDepth * Codes::kBits / 8;
  static constexpr int kRowStride = kRowBytes + sizeof(Chunk);
  static constexpr int kQuarterStride = kQuarterCodes * sizeof(typename Mma::T) + sizeof(Chunk);
  static constexpr int kCodeBytes = Shape::kColumns * kRowStride;
  static constexpr int kBytes = kCodeBytes + Shape::kRows * kQuarters * kQuarterStride;
  // Three stages leave room for a second block on most cards.
  static constexpr int kCount = min64(stage_count<Mma>(kBytes), 3);
  static_assert(kCount >= 2 && Shape::kSumBytes <= kCount * kBytes);

  static PM_DEVICE char* start(int stage) { return shared_memory() + stage * kBytes; }
  static PM_DEVICE int x_offset(int row, int quarter) {
    const int lane_order = kLanes == 32 ? row * kQuarters + quarter : quarter * kTileSize + row;
    return kCodeBytes + lane_order * kQuarterStride;
  }
};

// Columns past the last output read the first row, and their sums are never written.
PM_DEVICE const char* row_of(const GemmParams& p, const GemmBlock<Shape>& block, int column) {
  const char* row =
      block.matrix() + int64_t{maximum(block.weight_row(column), 0)} * p.quantized_row.bytes;
  keep_in_registers(row);
  return row;
}

// One thread's share of filling a stage.
template <class Mma, class Codes>
class StageCopy {
  using S = Stage<Mma, Codes>;
  static constexpr int kRowThreads = 8,
                       kCodePasses = Shape::kColumns * kRowThreads / Shape::kThreads;
  static constexpr int kXThreads = Shape::kThreads / Shape::kRows,
                       kXPasses = S::kDepth / kVec / kXThreads;

 public:
  PM_DEVICE StageCopy(const GemmParams& p, const GemmBlock<Shape>& block)
      : depth_(p.depth), last_chunk_(p.quantized_row.bytes / sizeof(Chunk) - 1) {
    PM_UNROLL
    for (int pass = 0; pass < kCodePasses; ++pass) rows_[pass] = row_of(p, block, column(pass));
    const int32_t row = block.x_row(thread_index() / kXThreads);
    x_ = static_cast<const char*>(p.args.x) +
         int64_t{maximum(row, 0)} * p.depth * sizeof(typename Mma::T);
    keep_in_registers(x_);
    keep_in_registers(code_offset_);
    keep_in_registers(x_offset_);
    if (row < 0) depth_ = 0;
  }

  // Past the depth, x is zero and the codes are whatever ends the row.
  PM_DEVICE void start(int step, int stage) {
    const int64_t offset =
        sizeof(Chunk) *
        minimum<uint32_t>((step * S::kRowBytes + chunk_offset()) / sizeof(Chunk), last_chunk_);
    PM_UNROLL
    for (int pass = 0; pass < kCodePasses; ++pass) {
      if (has_codes()) copies_[pass].start(code_place(stage, pass), rows_[pass], offset, true);
    }
    PM_UNROLL
    for (int pass = 0; pass < kXPasses; ++pass) {
      const uint32_t first = step * S::kDepth + first_input(), later = pass * kXThreads * kVec;
      copies_[kCodePasses + pass].start(x_place(stage, pass), x_,
                                        (int64_t{first} + later) * sizeof(typename Mma::T),
                                        first + later < depth_);
    }
  }

  PM_DEVICE void finish(int stage) const {
    PM_UNROLL
    for (int pass = 0; pass < kCodePasses; ++pass) {
      if (has_codes()) copies_[pass].finish(code_place(stage, pass));
    }
    PM_UNROLL
    for (int pass = 0; pass < kXPasses; ++pass)
      copies_[kCodePasses + pass].finish(x_place(stage, pass));
  }

 private:
  static PM_DEVICE uint32_t thread() { return thread_index(); }
  static PM_DEVICE int chunk_offset() { return thread() % kRowThreads * sizeof(Chunk); }
  static PM_DEVICE bool has_codes() { return chunk_offset() < S::kRowBytes; }
  static PM_DEVICE int column(int pass) {
    return thread() / kRowThreads + pass * (Shape::kThreads / kRowThreads);
  }
  static PM_DEVICE uint32_t first_input() { return thread() % kXThreads * kVec; }

  PM_DEVICE char* code_place(int stage, int pass) const {
    return S::start(stage) + code_offset_ + pass * (Shape::kThreads / kRowThreads) * S::kRowStride;
  }
  PM_DEVICE char* x_place(int stage, int pass) const {
    return S::start(stage) + x_offset_ +
           S::x_offset(0, pass * kXThreads * kVec / S::kQuarterCodes) - S::x_offset(0, 0);
  }

  uint32_t code_offset_ = column(0) * S::kRowStride + chunk_offset();
  uint32_t x_offset_ = S::x_offset(thread() / kXThreads, first_input() / S::kQuarterCodes) +
                       first_input() % S::kQuarterCodes * sizeof(typename Mma::T);
  uint32_t depth_, last_chunk_;
  const char *rows_[kCodePasses], *x_;
  ChunkCopy<Mma::kAsyncCopies> copies_[kCodePasses + kXPasses];
};

// One warp's sums, with the weight as the left operand, so a row of `acc` is a column of the tile.
template <class Mma, class Codes>
class WarpProduct {
  using T = typename Mma::T;
  using Tile = typename Mma::Tile;
  using S = Stage<Mma, Codes>;
  static constexpr int kSlots = Tile::kRowSlots, kRows = kWarpTiles * kSlots;
  static constexpr int kSpans = S::kQuarterCodes / Codes::kSpan;

 public:
  PM_DEVICE WarpProduct(const GemmParams& p, const GemmBlock<Shape>& block, const Codes& codes)
      : codes_(codes), last_input_(p.depth - 1) {
    PM_UNROLL
    for (int r = 0; r < kRows; ++r) rows_[r] = row_of(p, block, column(r));
  }

  // Scales come straight from memory, a step before they are needed.
  PM_DEVICE void load_scales(int step) {
    PM_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      inputs_[span] = minimum<uint32_t>(
          step * S::kDepth + Tile::quarter() * S::kQuarterCodes + span * Codes::kSpan, last_input_);
      PM_UNROLL
      for (int r = 0; r < kRows; ++r) fields_[r][span] = codes_.load(rows_[r], inputs_[span]);
    }
  }

  PM_DEVICE void multiply(int step, int stage) {
    Scale scales[kRows][kSpans];
    PM_UNROLL
    for (int i = 0; i < kRows * kSpans; ++i) {
      scales[i / kSpans][i % kSpans] =
          codes_.template scale_of<T>(fields_[i / kSpans][i % kSpans], inputs_[i % kSpans]);
    }
    load_scales(step + 1);
    const char* start = S::start(stage);
    PM_UNROLL
    for (int first = 0; first < S::kQuarterCodes; first += kUnitCodes) {
      uint32_t units[kRows][Codes::kBits];
      PM_UNROLL
      for (int r = 0; r < kRows; ++r) {
        load_words(units[r], start + column(r) * S::kRowStride +
                                 Tile::quarter() * (S::kRowBytes / kQuarters) +
                                 first * Codes::kBits / 8);
      }
      PM_UNROLL
      for (int input = 0; input < kUnitCodes; input += kVec) {
        Chunk x[kSlots];
        PM_UNROLL
        for (int slot = 0; slot < kSlots; ++slot) {
          x[slot] = *reinterpret_cast<const Chunk*>(
              start + S::x_offset(Tile::right_row(slot), Tile::quarter()) +
              (first + input) * sizeof(T));
        }
        multiply_vec(x, [&](int r, int pair) {
          return codes_.template expand<T>(units[r], input / 2 + pair,
                                           scales[r][(first + input) / Codes::kSpan]);
        });
      }
    }
  }

  PM_DEVICE void store_sums() const {
    float* sums = reinterpret_cast<float*>(shared_memory());
    PM_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float scale = codes_.template row_scale<T>(rows_[r]);
      PM_UNROLL
      for (int i = 0; i < Tile::kValues; ++i) {
        if (Tile::slot(i) == r % kSlots)
          sums[Tile::column(i) * Shape::kSumStride + column(r)] = acc_[r / kSlots][i] * scale;
      }
    }
  }

 private:
  static PM_DEVICE int column(int r) {
    return (warp_index() * kWarpTiles + r / kSlots) * kTileSize + Tile::slot_row(r % kSlots);
  }

  // weights(r, i) returns pair i of the kVec weights of row r that multiply `x`.
  template <class Weights>
  PM_DEVICE void multiply_vec(const Chunk (&x)[kSlots], Weights weights) {
    PM_UNROLL
    for (int pair = 0; pair < kVec / 2; pair += 2) {
      PM_UNROLL
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        Words<2> left[kSlots], right[kSlots];
        PM_UNROLL
        for (int slot = 0; slot < kSlots; ++slot) {
          const int r = tile * kSlots + slot;
          left[slot] = {{weights(r, pair), weights(r, pair + 1)}};
          right[slot] = {{x[slot].word[pair], x[slot].word[pair + 1]}};
        }
        Tile::mma_fragments(acc_[tile], left, right);
      }
    }
  }

  const Codes& codes_;
  uint32_t last_input_, inputs_[kSpans];
  const char* rows_[kRows];
  typename Codes::Fields fields_[kRows][kSpans];
  typename Tile::Acc acc_[kWarpTiles] = {};
};

template <class Codes>
struct PackedParams {
  GemmParams gemm;
  Codes codes;
};

template <class Mma, class Codes>
PM_KERNEL_WITH_ALL_REGISTERS(Shape::kThreads)
void packed_gemm_kernel(const PackedParams<Codes> p) {
  wait_for_earlier_kernels();
  // A build also compiles this for its architectures that have no matrix instruction.
  if constexpr (Mma::Tile::kInstruction != 0) {
    using S = Stage<Mma, Codes>;
    const GemmBlock<Shape> block(p.gemm);
    if (block.is_idle()) return;
    const RowRange steps = block.steps(S::kDepth);
    StageCopy<Mma, Codes> copy(p.gemm, block);
    WarpProduct<Mma, Codes> product(p.gemm, block, p.codes);
    product.load_scales(steps.begin);
    run_pipeline<S::kCount>(
        steps.end - steps.begin,
        [&](int step, int stage) { copy.start(steps.begin + step, stage); },
        [&](int stage) { copy.finish(stage); },
        [&](int step, int stage) { product.multiply(steps.begin + step, stage); });
    product.store_sums();
    barrier();
    block.write_slice(0);
  }
}

template <class T>
void launch_as(GemmParams p, void* stream) {
  using Mma = MmaConfig<T, true>;
  const int64_t blocks = p.lay_out_grid<Shape>();
  with_codes<kMaxQuarterCodes>(p.args.weight, [&](auto codes) {
    using S = Stage<Mma, decltype(codes)>;
    launch(packed_gemm_kernel<Mma, decltype(codes)>, blocks, Shape::kThreads, S::kCount * S::kBytes,
           stream, {p, codes});
  });
}

}  // namespace

void launch_packed_gemm(const GemmParams& p, void* stream) {
  p.args.dtype == DType::kFloat16 ? launch_as<Float16>(p, stream) : launch_as<BFloat16>(p, stream);
}

}  // namespace pm::gpu
