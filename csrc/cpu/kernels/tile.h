// The GEMM microkernel that linear layers, experts and attention all use. It multiplies a tile of a
// few activation rows by a panel of at most 64 weight columns.
//
// Each lane accumulates one output, in an order that depends only on the depth (K). There are no
// horizontal sums, so a row's result does not depend on which other rows share its tile.
#pragma once

#include "cpu/kernels/vector.h"

namespace pm::cpu::PM_ISA {

constexpr int kPanelColumns = 64;
constexpr int kMaxTileRows = 6;
// The number of panel steps between two bursts of prefetches.
constexpr int kTileUnroll = 4;

struct TileGemm {
  const char* x[kMaxTileRows];
  const float* x_sums[kMaxTileRows];  // for 4-bit weights: each group's sum of x / kInt4ZeroSteps
  int rows;
  const char *panel, *headers;
  int64_t step_bytes;
  int64_t words;    // the depth, in four-byte words of an activation row
  int64_t columns;  // rounded up to whole vectors by the microkernel
  float* out;       // holds int32 sums for A8W8Traits
  int64_t out_stride;
  bool accumulate;
};

// Traits describe a weight format. A panel is read in steps along the depth. A step has
// kColumnBytes per column, and multiplies kStepWords four-byte words of each row of x. If
// kGroupWords > 0, the steps form quantisation groups, and each group has a header of scales.
struct Float32Traits {
  using Sums = Floats;
  static constexpr int kRows = kMaxTileRows, kColumnBytes = 4, kStepWords = 1, kGroupWords = 0;
  static constexpr int kWordStride = 4;
  static constexpr bool kFourStreams = false;
  static PM_INLINE Floats load_w(const char* at, int) { return load(at); }
  static PM_INLINE Floats load_x(const char* at) { return splat(load<float>(at)); }
  static PM_INLINE Floats madd(Floats sums, Floats x, Floats w) { return fma(x, w, sums); }
};

// Interleaves the four quarters of the depth, because a core reads four streams from memory up to
// 50% faster than one. Attention cannot: the order of its sums would depend on the key count.
template <class Traits>
struct FourStreams : Traits {
  static constexpr bool kFourStreams = true;
};

// Reads x transposed: its rows are the columns of another float32 panel.
struct TransposedXTraits : Float32Traits {
  static constexpr int kWordStride = 4 * kPanelColumns;
};

struct Float16Traits : Float32Traits {
  static constexpr int kColumnBytes = 2;
  static PM_INLINE Floats load_w(const char* at, int) { return load_float16(at); }
};

// Each lane holds two consecutive inputs, so that widening is one shift or one mask.
struct BFloat16Traits : Float32Traits {
  static constexpr int kStepWords = 2;
  static PM_INLINE Floats load_w(const char* at, int part) {
    return Floats(part == 0 ? load<Bits>(at) << 16 : load<Bits>(at) & 0xffff0000);
  }
};

struct A8W8Traits : Float32Traits {
  using Sums = Ints;
  static constexpr int kRows = kInt8TileRows;
  static PM_INLINE Ints load_w(const char* at, int) { return load<Ints>(at); }
  static PM_INLINE Ints load_x(const char* at) { return load<int32_t>(at) - Ints{}; }
  static PM_INLINE Ints madd(Ints sums, Ints x, Ints w) { return dot4(sums, x, w); }
};

struct Int8Traits : Float32Traits {
  static constexpr int kColumnBytes = 1;
  static PM_INLINE Floats load_w(const char* at, int) { return to_floats(load_int8(at)); }
};

// E4M3Traits loads each weight divided by this, so the stored scales are multiplied by it.
constexpr float kE4M3Divisor = 256;
struct E4M3Traits : Int8Traits {
  static PM_INLINE Floats load_w(const char* at, int) { return load_e4m3_div256(at); }
};

// Each group's header holds one float32 scale per column.
template <int kInputs>
struct Fp8Traits : E4M3Traits {
  static constexpr int kGroupWords = kInputs, kHeaderStride = (4 + kInputs) * kPanelColumns,
                       kGroupStride = kHeaderStride;
  struct Header {
    PM_INLINE Header(const char* header, int64_t column) : scale(load(header + 4 * column)) {}
    PM_INLINE Floats add(Floats total, Floats sums, const TileGemm&, int, int64_t) const {
      return fma(sums, scale, total);
    }
    Floats scale;
  };
};

// The header of a 4-bit group holds the sqrt_step of every column, then every zero_point.
struct Int4Header {
  PM_INLINE Int4Header(const char* header, int64_t column)
      : step(to_floats(load_int8(header + column))),
        zero_point(to_floats(load_int8(header + kPanelColumns + column))) {
    step *= step;
  }
  PM_INLINE Floats add(Floats total, Floats sums, const TileGemm& p, int row, int64_t group) const {
    return fma(fma(-zero_point, splat(p.x_sums[row][group]), sums), step, total);
  }
  PM_INLINE Floats add(Floats total, Ints sums, const TileGemm& p, int row, int64_t group) const {
    return add(total, to_floats(finish_nibbles(sums)), p, row, group);
  }
  Floats step, zero_point;
};

// A lane packs eight weights: four in the low nibbles of its bytes, then four in the high nibbles.
constexpr int nibble_shift(int input) { return input % 4 * 8 + input / 4 * 4; }

// To save a shift, a nibble is masked in place and its activation is divided by this beforehand.
// Only the top nibble is shifted down, because its high bit would be read as the sign.
constexpr uint32_t nibble_place_value(int input) {
  return input == 7 ? 1 : 1u << nibble_shift(input);
}

struct Int4Traits : Float32Traits {
  using Header = Int4Header;
  static constexpr int kStepWords = 8, kGroupWords = kInt4GroupSize,
                       kHeaderStride = 2 * kPanelColumns, kGroupStride = 4 * kPanelColumns;
  static PM_INLINE Floats load_w(const char* at, int part) {
    const Bits word = load<Bits>(at);
    return to_floats(Ints(part == 7 ? word >> 28 : word & 15 * nibble_place_value(part)));
  }
};

struct A8W4Traits : A8W8Traits {
  using Header = Int4Header;
  static constexpr int kStepWords = 2, kGroupWords = kInt4GroupSize / 4,
                       kHeaderStride = 2 * kPanelColumns, kGroupStride = 4 * kPanelColumns;
  static PM_INLINE Ints load_w(const char* at, int part) {
    return Ints(load<Bits>(at) >> 4 * part & 0x0f0f0f0f);
  }
  static PM_INLINE Ints madd(Ints sums, Ints x, Ints w) { return dot4_nibbles(sums, x, w); }
};

// Prefetches bytes [at, end) of four streams, in bursts spread over a tile's computation.
struct Prefetcher {
  static constexpr int kStreams = 4;
  const char* const* streams = nullptr;
  int64_t at = 0, burst_end = 0, end = 0, burst_bytes = 0;

  Prefetcher() = default;
  Prefetcher(const char* const (&starts)[kStreams], int64_t at, int64_t end, int64_t bursts)
      : streams(starts),
        at(at),
        burst_end(at),
        end(end),
        burst_bytes(max64(ceil_div(end - at, max64(bursts, 1)), kCacheLine)) {}

  PM_INLINE void burst() {
    if (at >= end) return;
    for (burst_end = min64(burst_end + burst_bytes, end); at < burst_end; at += kCacheLine) {
      PM_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) {
        __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(streams[stream]) + at), 0, 2);
      }
    }
  }
};

// Returns the widest tile, in vectors, whose sums, weights and two temporaries fit in registers.
constexpr int tile_vectors(int rows) {
  int vectors = min64(kPanelColumns / kLanes, 8);
  while (rows > 1 && (rows + 1) * vectors + 2 > kRegisters) vectors /= 2;
  return vectors;
}

// The number of prefetch bursts that a tile GEMM of this size issues.
template <class Traits>
constexpr int64_t tile_bursts(int rows, int64_t columns, int64_t words) {
  return ceil_div(columns, tile_vectors(rows) * kLanes) *
         (words / (kTileUnroll * Traits::kStepWords));
}

// Hides a value from the optimiser, which would otherwise keep addresses and earlier loads in
// registers that the accumulators need.
template <class T>
PM_INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class Traits, int kRows, int kVectors>
PM_INLINE void madd_word(typename Traits::Sums (&sums)[kRows][kVectors],
                         const char* const (&x)[kRows], int64_t word, const char* step, int part) {
  step = opaque(step);
  typename Traits::Sums weights[kVectors];
  PM_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    weights[v] = Traits::load_w(step + v * kLanes * Traits::kColumnBytes, part);
  }
  PM_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const auto activation = Traits::load_x(x[r] + word * Traits::kWordStride);
    PM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = Traits::madd(sums[r][v], activation, weights[v]);
    }
  }
}

template <class Traits, int kRows, int kVectors>
PM_INLINE void madd_words(typename Traits::Sums (&sums)[kRows][kVectors],
                          const char* const (&x)[kRows], int64_t word, int64_t end,
                          const char* step, int64_t step_bytes, Prefetcher& prefetcher) {
  constexpr int kBurstWords = kTileUnroll * Traits::kStepWords;
  if constexpr (Traits::kFourStreams) {
    const int64_t steps = end / kBurstWords, quarter_words = steps * Traits::kStepWords,
                  quarter_bytes = steps * step_bytes;
    for (; word < quarter_words; word += Traits::kStepWords, step += step_bytes) {
      prefetcher.burst();
      int64_t at = word;
      const char* from = step;
      PM_UNROLL
      for (int quarter = 0; quarter < kTileUnroll; ++quarter) {
        PM_UNROLL
        for (int part = 0; part < Traits::kStepWords; ++part)
          madd_word<Traits>(sums, x, at + part, from, part);
        at = opaque(at + quarter_words);
        from = opaque(from + quarter_bytes);
      }
    }
    word *= kTileUnroll;
    step += (kTileUnroll - 1) * quarter_bytes;
  }
  for (; !Traits::kFourStreams && word + kBurstWords <= end; word += kBurstWords) {
    prefetcher.burst();
    PM_UNROLL
    for (int i = 0; i < kBurstWords; i += Traits::kStepWords, step += step_bytes) {
      PM_UNROLL
      for (int part = 0; part < Traits::kStepWords; ++part)
        madd_word<Traits>(sums, x, word + i + part, step, part);
    }
  }
  for (; word < end; ++word) {
    madd_word<Traits>(sums, x, word, step, word % Traits::kStepWords);
    if ((word + 1) % Traits::kStepWords == 0) step += step_bytes;
  }
}

template <class Traits, int kRows, int kVectors>
__attribute__((noinline)) void microkernel(const TileGemm& p, int64_t column,
                                           Prefetcher& prefetcher) {
  using Sums = typename Traits::Sums;
  const char* x[kRows];
  Sums sums[kRows][kVectors];
  PM_UNROLL
  for (int r = 0; r < kRows; ++r) {
    x[r] = p.x[r];
    PM_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = Sums{};
  }
  if (p.accumulate) {
    PM_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float* out = opaque(p.out + r * p.out_stride + column);
      PM_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = load<Sums>(out + v * kLanes);
    }
  }
  madd_words<Traits>(sums, x, 0, p.words, p.panel + column * Traits::kColumnBytes, p.step_bytes,
                     prefetcher);
  PM_UNROLL
  for (int r = 0; r < kRows; ++r) {
    float* out = opaque(p.out + r * p.out_stride + column);
    PM_UNROLL
    for (int v = 0; v < kVectors; ++v) store(out + v * kLanes, sums[r][v]);
  }
}

// The totals over all groups stay in memory, as a second set of accumulators would halve the tile.
template <class Traits, int kRows, int kVectors>
__attribute__((noinline)) void group_scaled_microkernel(const TileGemm& p, int64_t column,
                                                        Prefetcher& prefetcher) {
  const int64_t words = p.words, step_bytes = p.step_bytes;
  const char* x[kRows];
  float totals[kRows][kVectors * kLanes];
  PM_UNROLL
  for (int r = 0; r < kRows; ++r) {
    x[r] = p.x[r];
    PM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store(totals[r] + v * kLanes,
            p.accumulate ? load(p.out + r * p.out_stride + column + v * kLanes) : Floats{});
    }
  }
  Prefetcher local = prefetcher;
  const char *group = p.panel + column * Traits::kColumnBytes, *headers = p.headers;
  for (int64_t word = 0; word < words; word += Traits::kGroupWords, group += Traits::kGroupStride,
               headers += Traits::kHeaderStride) {
    typename Traits::Sums sums[kRows][kVectors];
    PM_UNROLL
    for (int r = 0; r < kRows; ++r) {
      PM_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = typename Traits::Sums{};
    }
    // For 4-bit weights, rows of activations are padded to whole groups.
    const int64_t count = Traits::kGroupWords <= kInt4GroupSize
                              ? Traits::kGroupWords
                              : min64(Traits::kGroupWords, words - word);
    madd_words<Traits>(sums, x, word, word + count, group, step_bytes, local);
    auto* const total = opaque(&totals[0]);
    PM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const typename Traits::Header header(headers, column + v * kLanes);
      PM_UNROLL
      for (int r = 0; r < kRows; ++r) {
        float* at = total[r] + v * kLanes;
        store(at, header.add(load(at), sums[r][v], p, r, uint64_t(word) / Traits::kGroupWords));
      }
    }
    asm volatile("" ::: "memory");
  }
  prefetcher = local;
  PM_UNROLL
  for (int r = 0; r < kRows; ++r)
    std::memcpy(p.out + r * p.out_stride + column, totals[r], sizeof totals[r]);
}

template <class Traits, int kRows, int kVectors = tile_vectors(kRows)>
PM_INLINE void tile_columns(const TileGemm& p, int64_t column, Prefetcher& prefetcher) {
  for (; column + (kVectors - 1) * kLanes < p.columns; column += kVectors * kLanes) {
    if constexpr (Traits::kGroupWords > 0) {
      group_scaled_microkernel<Traits, kRows, kVectors>(p, column, prefetcher);
    } else {
      microkernel<Traits, kRows, kVectors>(p, column, prefetcher);
    }
  }
  if constexpr (kVectors > 1) tile_columns<Traits, kRows, kVectors / 2>(p, column, prefetcher);
}

// Selects the microkernel for p.rows, which must be at most Traits::kRows.
template <class Traits, int kRows = Traits::kRows>
inline void gemm_tile(const TileGemm& p, Prefetcher& prefetcher) {
  if (p.rows == kRows) return tile_columns<Traits, kRows>(p, 0, prefetcher);
  if constexpr (kRows > 1) gemm_tile<Traits, kRows - 1>(p, prefetcher);
}

}  // namespace pm::cpu::PM_ISA
