// The one matrix product under linear layers, experts and attention: a few rows of activations
// times a panel of at most 64 columns.
//
// Each lane owns one output and adds its terms in an order that the depth fixes. There are no
// horizontal sums, and a result cannot depend on which rows share the tile.
#pragma once

#include "cpu/kernels/vector.h"

namespace pm::cpu::PM_ISA {

constexpr int kPanelColumns = 64;
constexpr int kMaxTileRows = 6;
// Steps between two bursts of prefetches.
constexpr int kTileUnroll = 4;

struct Product {
  const char* x[kMaxTileRows];
  const float* x_sums[kMaxTileRows];  // for 4 bits: each group's sum, over kInt4ZeroSteps
  int rows;
  const char *panel, *headers;
  int64_t step_bytes;
  int64_t words;    // the depth, in four-byte words of an activation row
  int64_t columns;  // computed in whole vectors
  float* out;       // holds int32 sums for Int8Steps
  int64_t out_stride;
  bool accumulate;
};

// A panel is read in steps, each holding kColumnBytes for every column and consuming kParts
// four-byte words of each activation row. With kGroupWords, the steps come in groups, each with a
// header that says what its sums are worth.
struct Float32Steps {
  using Sums = Floats;
  static constexpr int kRows = kMaxTileRows, kColumnBytes = 4, kParts = 1, kGroupWords = 0;
  static constexpr int kWordStride = 4;
  static constexpr bool kInQuarters = false;
  static PM_INLINE Floats weights(const char* at, int) { return load(at); }
  static PM_INLINE Floats activation(const char* at) { return splat(load<float>(at)); }
  static PM_INLINE Floats add(Floats sums, Floats x, Floats w) { return fma(x, w, sums); }
};

// Takes a step from each quarter of the depth in turn. A core reads four streams from memory up to
// half as fast again as one. Not for attention, where the depth differs between tiles.
template <class Steps>
struct InQuarters : Steps {
  static constexpr bool kInQuarters = true;
};

// The activation rows are the columns of another float32 panel.
struct PanelByPanelSteps : Float32Steps {
  static constexpr int kWordStride = 4 * kPanelColumns;
};

struct Float16Steps : Float32Steps {
  static constexpr int kColumnBytes = 2;
  static PM_INLINE Floats weights(const char* at, int) { return load_float16(at); }
};

// Two depths share a lane, so that widening is one shift or one mask.
struct BFloat16Steps : Float32Steps {
  static constexpr int kParts = 2;
  static PM_INLINE Floats weights(const char* at, int part) {
    return Floats(part == 0 ? load<Bits>(at) << 16 : load<Bits>(at) & 0xffff0000);
  }
};

struct Int8Steps {
  using Sums = Ints;
  static constexpr int kRows = kInt8TileRows, kColumnBytes = 4, kParts = 1, kGroupWords = 0;
  static constexpr int kWordStride = 4;
  static constexpr bool kInQuarters = false;
  static PM_INLINE Ints weights(const char* at, int) { return load<Ints>(at); }
  static PM_INLINE Ints activation(const char* at) { return splat_int(load<int32_t>(at)); }
  static PM_INLINE Ints add(Ints sums, Ints x, Ints w) { return dot4(sums, x, w); }
};

struct ByteSteps : Float32Steps {
  static constexpr int kColumnBytes = 1;
  static PM_INLINE Floats weights(const char* at, int) { return to_floats(load_int8(at)); }
};

// Its sums are kSmallE4M3 times too small.
constexpr float kSmallE4M3 = 256;
struct E4M3Steps : ByteSteps {
  static PM_INLINE Floats weights(const char* at, int) { return load_small_e4m3(at); }
};

// The header is a float32 factor for each column.
template <int kInputs>
struct Fp8Steps : E4M3Steps {
  static constexpr int kGroupWords = kInputs, kHeaderStride = (4 + kInputs) * kPanelColumns,
                       kGroupStride = kHeaderStride;
  struct Header {
    PM_INLINE Header(const char* header, int64_t column) : scale(load(header + 4 * column)) {}
    PM_INLINE Floats add(Floats total, Floats sums, const Product&, int, int64_t) const {
      return fma(sums, scale, total);
    }
    Floats scale;
  };
};

// Every column's root, and then every column's zero.
struct Int4Header {
  PM_INLINE Int4Header(const char* header, int64_t column)
      : step(to_floats(load_int8(header + column))),
        zero(to_floats(load_int8(header + kPanelColumns + column))) {
    step *= step;
  }
  PM_INLINE Floats add(Floats total, Floats sums, const Product& p, int row, int64_t group) const {
    return fma(fma(-zero, splat(p.x_sums[row][group]), sums), step, total);
  }
  PM_INLINE Floats add(Floats total, Ints sums, const Product& p, int row, int64_t group) const {
    return add(total, to_floats(finish_nibbles(sums)), p, row, group);
  }
  Floats step, zero;
};

// Of a lane's eight inputs, the first four are the low halves of its bytes.
constexpr int nibble_shift(int input) { return input % 4 * 8 + input / 4 * 4; }

// A nibble is masked where it lies, and its activation divided beforehand by this. Only the top one
// is shifted down, as it would be taken for the sign.
constexpr uint32_t nibble_worth(int input) { return input == 7 ? 1 : 1u << nibble_shift(input); }

struct Int4Steps : Float32Steps {
  using Header = Int4Header;
  static constexpr int kParts = 8, kGroupWords = kInt4GroupSize, kHeaderStride = 2 * kPanelColumns,
                       kGroupStride = 4 * kPanelColumns;
  static PM_INLINE Floats weights(const char* at, int part) {
    const Bits word = load<Bits>(at);
    return to_floats(Ints(part == 7 ? word >> 28 : word & 15 * nibble_worth(part)));
  }
};

struct A8W4Steps : Int8Steps {
  using Header = Int4Header;
  static constexpr int kParts = 2, kGroupWords = kInt4GroupSize / 4,
                       kHeaderStride = 2 * kPanelColumns, kGroupStride = 4 * kPanelColumns;
  static PM_INLINE Ints weights(const char* at, int part) {
    return Ints(load<Bits>(at) >> 4 * part & 0x0f0f0f0f);
  }
  static PM_INLINE Ints add(Ints sums, Ints x, Ints w) { return dot4_nibbles(sums, x, w); }
};

// Walks bytes [at, end) of four streams while a tile computes, `pace` bytes of each in a burst.
struct Prefetcher {
  static constexpr int kStreams = 4;
  const char* const* streams = nullptr;
  int64_t at = 0, due = 0, end = 0, pace = 0;

  Prefetcher() = default;
  Prefetcher(const char* const (&starts)[kStreams], int64_t at, int64_t end, int64_t bursts)
      : streams(starts),
        at(at),
        due(at),
        end(end),
        pace(max64(ceil_div(end - at, max64(bursts, 1)), kCacheLine)) {}

  PM_INLINE void burst() {
    if (at >= end) return;
    for (due = min64(due + pace, end); at < due; at += kCacheLine) {
      PM_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) {
        __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(streams[stream]) + at), 0, 2);
      }
    }
  }
};

// The widest tile whose sums, weights and two temporaries stay in registers.
constexpr int tile_vectors(int rows) {
  int vectors = min64(kPanelColumns / kLanes, 8);
  while (rows > 1 && (rows + 1) * vectors + 2 > kRegisters) vectors /= 2;
  return vectors;
}

// How many bursts of prefetches a product of this size issues.
template <class Steps>
constexpr int64_t tile_bursts(int rows, int64_t columns, int64_t words) {
  return ceil_div(columns, tile_vectors(rows) * kLanes) * (words / (kTileUnroll * Steps::kParts));
}

// Hides where an address came from. Otherwise the compiler keeps addresses, and loads that it has
// seen before, in registers that the sums need.
template <class T>
PM_INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class Steps, int kRows, int kVectors>
PM_INLINE void add_word(typename Steps::Sums (&sums)[kRows][kVectors],
                        const char* const (&x)[kRows], int64_t word, const char* step, int part) {
  step = opaque(step);
  typename Steps::Sums weights[kVectors];
  PM_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    weights[v] = Steps::weights(step + v * kLanes * Steps::kColumnBytes, part);
  }
  PM_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const auto activation = Steps::activation(x[r] + word * Steps::kWordStride);
    PM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = Steps::add(sums[r][v], activation, weights[v]);
    }
  }
}

template <class Steps, int kRows, int kVectors>
PM_INLINE void add_words(typename Steps::Sums (&sums)[kRows][kVectors],
                         const char* const (&x)[kRows], int64_t word, int64_t end, const char* step,
                         int64_t step_bytes, Prefetcher& ahead) {
  constexpr int kBurstWords = kTileUnroll * Steps::kParts;
  if constexpr (Steps::kInQuarters) {
    const int64_t steps = end / kBurstWords, quarter_words = steps * Steps::kParts,
                  quarter_bytes = steps * step_bytes;
    for (; word < quarter_words; word += Steps::kParts, step += step_bytes) {
      ahead.burst();
      int64_t at = word;
      const char* from = step;
      PM_UNROLL
      for (int quarter = 0; quarter < kTileUnroll; ++quarter) {
        PM_UNROLL
        for (int part = 0; part < Steps::kParts; ++part)
          add_word<Steps>(sums, x, at + part, from, part);
        at = opaque(at + quarter_words);
        from = opaque(from + quarter_bytes);
      }
    }
    word *= kTileUnroll;
    step += (kTileUnroll - 1) * quarter_bytes;
  }
  for (; !Steps::kInQuarters && word + kBurstWords <= end; word += kBurstWords) {
    ahead.burst();
    PM_UNROLL
    for (int i = 0; i < kBurstWords; i += Steps::kParts, step += step_bytes) {
      PM_UNROLL
      for (int part = 0; part < Steps::kParts; ++part)
        add_word<Steps>(sums, x, word + i + part, step, part);
    }
  }
  for (; word < end; ++word) {
    add_word<Steps>(sums, x, word, step, word % Steps::kParts);
    if ((word + 1) % Steps::kParts == 0) step += step_bytes;
  }
}

template <class Steps, int kRows, int kVectors>
__attribute__((noinline)) void tile(const Product& p, int64_t column, Prefetcher& prefetcher) {
  using Sums = typename Steps::Sums;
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
  add_words<Steps>(sums, x, 0, p.words, p.panel + column * Steps::kColumnBytes, p.step_bytes,
                   prefetcher);
  PM_UNROLL
  for (int r = 0; r < kRows; ++r) {
    float* out = opaque(p.out + r * p.out_stride + column);
    PM_UNROLL
    for (int v = 0; v < kVectors; ++v) store(out + v * kLanes, sums[r][v]);
  }
}

// The totals stay in memory, as a second set of sums would halve the tile.
template <class Steps, int kRows, int kVectors>
__attribute__((noinline)) void grouped_tile(const Product& p, int64_t column,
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
  Prefetcher ahead = prefetcher;
  const char *group = p.panel + column * Steps::kColumnBytes, *headers = p.headers;
  for (int64_t word = 0; word < words;
       word += Steps::kGroupWords, group += Steps::kGroupStride, headers += Steps::kHeaderStride) {
    typename Steps::Sums sums[kRows][kVectors];
    PM_UNROLL
    for (int r = 0; r < kRows; ++r) {
      PM_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = typename Steps::Sums{};
    }
    // For 4-bit weights, rows of activations are padded to whole groups.
    const int64_t count = Steps::kGroupWords <= kInt4GroupSize
                              ? Steps::kGroupWords
                              : min64(Steps::kGroupWords, words - word);
    add_words<Steps>(sums, x, word, word + count, group, step_bytes, ahead);
    auto* const total = opaque(&totals[0]);
    PM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const typename Steps::Header header(headers, column + v * kLanes);
      PM_UNROLL
      for (int r = 0; r < kRows; ++r) {
        float* at = total[r] + v * kLanes;
        store(at, header.add(load(at), sums[r][v], p, r, uint64_t(word) / Steps::kGroupWords));
      }
    }
    asm volatile("" ::: "memory");
  }
  prefetcher = ahead;
  PM_UNROLL
  for (int r = 0; r < kRows; ++r)
    std::memcpy(p.out + r * p.out_stride + column, totals[r], sizeof totals[r]);
}

template <class Steps, int kRows, int kVectors = tile_vectors(kRows)>
PM_INLINE void tile_columns(const Product& p, int64_t column, Prefetcher& prefetcher) {
  for (; column + (kVectors - 1) * kLanes < p.columns; column += kVectors * kLanes) {
    if constexpr (Steps::kGroupWords > 0) {
      grouped_tile<Steps, kRows, kVectors>(p, column, prefetcher);
    } else {
      tile<Steps, kRows, kVectors>(p, column, prefetcher);
    }
  }
  if constexpr (kVectors > 1) tile_columns<Steps, kRows, kVectors / 2>(p, column, prefetcher);
}

// p.rows is at most Steps::kRows.
template <class Steps, int kRows = Steps::kRows>
inline void multiply(const Product& p, Prefetcher& prefetcher) {
  if (p.rows == kRows) return tile_columns<Steps, kRows>(p, 0, prefetcher);
  if constexpr (kRows > 1) multiply<Steps, kRows - 1>(p, prefetcher);
}

}  // namespace pm::cpu::PM_ISA
