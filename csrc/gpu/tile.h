// A warp's 16x16x16 matrix multiply-add (MMA), with one interface for every matrix instruction.
//
//   Acc              a lane's fragment of the 16x16 float accumulator, of kValues elements
//   A                a lane's fragment of the left operand, from load_a or acc_to_a
//   mma              acc[m] += a[m] * b^T, where b is [column][depth] in shared memory
//   mma_row_major_b  acc[m] += a[m] * b, where b is [depth][column]
//   reduce_row       reduces a value over the lanes that hold parts of the same row
//   mma_fragments    acc += left * right^T, from registers; only a matrix instruction has it. A
//   lane
//                    gives quarter() of the depth of rows slot_row(slot) and right_row(slot).
//
// A lane holds parts of kRowSlots rows. Its element i is at slot_row(slot(i)), column(i).
#pragma once

#include "gpu/reduce.h"

namespace pm::gpu {

constexpr int kTileSize = 16;

// An accumulator layout in which each lane holds consecutive columns of one row.
struct RowLayout {
  static constexpr int kValues = kTileSize * kTileSize / kLanes, kRowSlots = 1;
  using Acc = float[kValues];

  static PM_DEVICE int slot(int) { return 0; }
  static PM_DEVICE int slot_row(int) { return lane_index() % kTileSize; }
  static PM_DEVICE int column(int i) { return lane_index() / kTileSize * kValues + i; }

  template <class Combine>
  static PM_DEVICE float reduce_row(float value, Combine combine) {
    return warp_reduce<kTileSize, kLanes>(value, combine);
  }
};

template <class T>
struct FmaTile : RowLayout {
  static constexpr int kInstruction = 0;
  static constexpr int kWordsPerLane = kValues * sizeof(T) / 4;
  using A = Words<kTileSize * sizeof(T) / 4>;  // the lane's whole row

  static PM_DEVICE A load_a(const T* tile, int stride) {
    return *reinterpret_cast<const A*>(tile + slot_row(0) * stride);
  }

  static PM_DEVICE A acc_to_a(const Acc& acc) {
    A a;
    PM_UNROLL
    for (int w = 0; w < kWordsPerLane; ++w) {
      const uint32_t word = pack_word<T>(acc, w);
      PM_UNROLL
      for (int part = 0; part < kLanes / kTileSize; ++part) {
        a.word[part * kWordsPerLane + w] = shuffle(word, part * kTileSize + slot_row(0));
      }
    }
    return a;
  }

  template <int kM>
  static PM_DEVICE void mma(Acc (&acc)[kM], const A (&a)[kM], const T* b, int stride) {
    PM_UNROLL
    for (int i = 0; i < kValues; ++i) {
      const A row = *reinterpret_cast<const A*>(b + column(i) * stride);
      PM_UNROLL
      for (int k = 0; k < kTileSize; ++k) {
        PM_UNROLL
        for (int m = 0; m < kM; ++m) {
          acc[m][i] += unpack(a[m].word, k, kDType<T>) * unpack(row.word, k, kDType<T>);
        }
      }
      PM_UNROLL
      for (int m = 0; m < kM; ++m) finish_before_loads(acc[m][i]);
    }
  }

  template <int kM>
  static PM_DEVICE void mma_row_major_b(Acc (&acc)[kM], const A (&a)[kM], const T* b, int stride) {
    PM_UNROLL
    for (int k = 0; k < kTileSize; ++k) {
      const auto part = *reinterpret_cast<const Words<kWordsPerLane>*>(b + k * stride + column(0));
      PM_UNROLL
      for (int i = 0; i < kValues; ++i) {
        PM_UNROLL
        for (int m = 0; m < kM; ++m) {
          acc[m][i] += unpack(a[m].word, k, kDType<T>) * unpack(part.word, i, kDType<T>);
          if (k % 8 == 7) finish_before_loads(acc[m][i]);
        }
      }
    }
  }
};

#if defined(PM_HAS_MMA_SYNC)

// Two m16n8k16 instructions side by side; the layouts are those of the PTX manual.
template <class T>
struct MmaTile {
  static constexpr int kInstruction = 1;
  static constexpr int kValues = 8, kRowSlots = 2;
  static constexpr bool kBFloat16 = kDType<T> == DType::kBFloat16;
  using Acc = float[kValues];
  using A = Words<4>;

  static PM_DEVICE int slot(int i) { return i / 2 % 2; }
  static PM_DEVICE int slot_row(int slot) { return lane_index() / 4 + 8 * slot; }
  static PM_DEVICE int column(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

  template <class Combine>
  static PM_DEVICE float reduce_row(float value, Combine combine) {
    return warp_reduce<1, 4>(value, combine);
  }

  // Loads the four 8x8 quarters in the order top left, bottom left, top right, bottom right.
  template <bool kTransposed = false>
  static PM_DEVICE A load_a(const T* tile, int stride) {
    A a;
    ldmatrix<kTransposed>(a.word, tile + lane_index() % 16 * stride + lane_index() / 16 * 8);
    return a;
  }

  static PM_DEVICE A acc_to_a(const Acc& acc) {
    A a;
    PM_UNROLL
    for (int w = 0; w < 4; ++w) a.word[w] = pack_word<T>(acc, w);
    return a;
  }

  template <int kM>
  static PM_DEVICE void mma(Acc (&acc)[kM], const A (&a)[kM], const T* b, int stride) {
    // The quarters come in the order top left, top right, bottom left, bottom right, because an
    // instruction's two must be in adjacent registers.
    A quarters;
    ldmatrix<false>(quarters.word, b + (lane_index() / 16 * 8 + lane_index() % 8) * stride +
                                       lane_index() / 8 % 2 * 8);
    PM_UNROLL
    for (int m = 0; m < kM; ++m) {
      mma_sync<kBFloat16>(acc[m], a[m].word, quarters.word[0], quarters.word[1]);
      mma_sync<kBFloat16>(acc[m] + 4, a[m].word, quarters.word[2], quarters.word[3]);
    }
  }

  template <int kM>
  static PM_DEVICE void mma_row_major_b(Acc (&acc)[kM], const A (&a)[kM], const T* b, int stride) {
    const A quarters = load_a<true>(b, stride);
    PM_UNROLL
    for (int m = 0; m < kM; ++m) {
      mma_sync<kBFloat16>(acc[m], a[m].word, quarters.word[0], quarters.word[1]);
      mma_sync<kBFloat16>(acc[m] + 4, a[m].word, quarters.word[2], quarters.word[3]);
    }
  }

  static PM_DEVICE int quarter() { return lane_index() % 4; }
  static PM_DEVICE int right_row(int slot) { return slot_row(slot); }

  static PM_DEVICE void mma_fragments(Acc& acc, const Words<2> (&left)[2],
                                      const Words<2> (&right)[2]) {
    const A a{{left[0].word[0], left[1].word[0], left[0].word[1], left[1].word[1]}};
    mma_sync<kBFloat16>(acc, a.word, right[0].word[0], right[0].word[1]);
    mma_sync<kBFloat16>(acc + 4, a.word, right[1].word[0], right[1].word[1]);
  }
};

#elif defined(PM_HAS_MFMA) || defined(PM_HAS_MMAC)

// With r = lane % 16 and g = lane / 16, both instructions take elements [r][4g + i] of each
// operand. MFMA gives C[4g + i][r], so its operands are swapped; MMAC gives C[r][g + 4i], so b's
// rows are permuted. Either way a lane ends up with C[r][4g + i], the layout of an A fragment.
template <class T>
struct MmaTile : RowLayout {
  static constexpr bool kBFloat16 = kDType<T> == DType::kBFloat16;
  using A = Words<2>;

#ifdef PM_HAS_MFMA
  static constexpr int kInstruction = 2;
  static PM_DEVICE int b_column() { return slot_row(0); }
  static PM_DEVICE void mma_once(Acc& acc, A a, A b) {
    matrix_multiply_add<kBFloat16>(acc, reinterpret_bits<uint64_t>(b),
                                   reinterpret_bits<uint64_t>(a));
  }
#else
  static constexpr int kInstruction = 3;
  static PM_DEVICE int b_column() { return slot_row(0) % 4 * 4 + slot_row(0) / 4; }
  static PM_DEVICE void mma_once(Acc& acc, A a, A b) {
    matrix_multiply_add<kBFloat16>(acc, reinterpret_bits<uint64_t>(a),
                                   reinterpret_bits<uint64_t>(b));
  }
#endif

  static PM_DEVICE A load_a(const T* tile, int stride) {
    return *reinterpret_cast<const A*>(tile + slot_row(0) * stride + column(0));
  }

  static PM_DEVICE A acc_to_a(const Acc& acc) {
    return {{pack_word<T>(acc, 0), pack_word<T>(acc, 1)}};
  }

  template <int kM>
  static PM_DEVICE void mma(Acc (&acc)[kM], const A (&a)[kM], const T* b, int stride) {
    const A part = *reinterpret_cast<const A*>(b + b_column() * stride + column(0));
    PM_UNROLL
    for (int m = 0; m < kM; ++m) mma_once(acc[m], a[m], part);
  }

  template <int kM>
  static PM_DEVICE void mma_row_major_b(Acc (&acc)[kM], const A (&a)[kM], const T* b, int stride) {
    const auto at = [&](int i) { return uint32_t{b[column(i) * stride + b_column()].bits}; };
    const A part{{at(0) | at(1) << 16, at(2) | at(3) << 16}};
    PM_UNROLL
    for (int m = 0; m < kM; ++m) mma_once(acc[m], a[m], part);
  }

  static PM_DEVICE int quarter() { return lane_index() / kTileSize; }
  static PM_DEVICE int right_row(int) { return b_column(); }

  static PM_DEVICE void mma_fragments(Acc& acc, const A (&left)[1], const A (&right)[1]) {
    mma_once(acc, left[0], right[0]);
  }
};

#else

template <class T>
struct MmaTile : FmaTile<T> {};

#endif

// A tile's kInstruction is an index into this list.
constexpr const char* kInstructionNames[] = {"plain multiply-add", "mma.sync", "MFMA", "MMAC"};

// Selects a kernel's element type and tile. Kernels take this as their template argument, and not
// the tile, because the compiler's host pass does not know which tile the device pass will use.
template <class Element, bool kMatrix>
struct MmaConfig {
  using T = Element;
  using Tile = std::conditional_t<kMatrix, MmaTile<T>, FmaTile<T>>;
  static constexpr bool kHasMatrixInstruction = kMatrix;
  // What a kernel may assume of any card that it is launched on. card() has the real limit.
  static constexpr int kSharedBytes = kMatrix ? kMatrixSharedBytes : 64 * 1024;
  static constexpr bool kAsyncCopies = kMatrix && kMatrixAsyncCopies;
};

}  // namespace pm::gpu
