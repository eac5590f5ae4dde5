// The one matrix product under linear layers, experts and attention: a few rows of activations
// times a panel of at most 64 columns.
//
// Each lane owns one output and adds its terms in order of depth. There are no horizontal sums, and
// a result cannot depend on which rows share the tile.
#pragma once

#include "cpu/kernels/vector.h"

namespace pm::cpu::PM_ISA {

constexpr int kPanelColumns = 64;
constexpr int kMaxTileRows = 6;
// Steps between two bursts of prefetches.
constexpr int kTileUnroll = 4;

// A panel is read in steps, each holding kColumnBytes for every column and consuming kParts
// four-byte words of each activation row.
struct Float32Steps {
  using Sums = Floats;
  static constexpr int kRows = kMaxTileRows, kColumnBytes = 4, kParts = 1;
  static PM_INLINE Floats weights(const char* at, int) { return load(at); }
  static PM_INLINE Floats activation(const char* at) { return splat(load<float>(at)); }
  static PM_INLINE Floats add(Floats sums, Floats x, Floats w) { return fma(x, w, sums); }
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
  static constexpr int kRows = kInt8TileRows, kColumnBytes = 4, kParts = 1;
  static PM_INLINE Ints weights(const char* at, int) { return load<Ints>(at); }
  static PM_INLINE Ints activation(const char* at) { return splat_int(load<int32_t>(at)); }
  static PM_INLINE Ints add(Ints sums, Ints x, Ints w) { return dot4(sums, x, w); }
};

// Walks [at, end) and then on from `then`, a few cache lines per burst, while a tile computes.
struct Prefetcher {
  uintptr_t at = 0, end = UINTPTR_MAX, then = 0;
  int64_t lines = 0;

  // Covers `bytes` at `start`, which may be null, in `bursts` bursts.
  static Prefetcher over(const char* start, int64_t bytes, int64_t bursts) {
    if (!start) return {};
    const uintptr_t at = reinterpret_cast<uintptr_t>(start);
    return {at, at + bytes, 0, ceil_div(bytes / kCacheLine, greater(bursts, 1))};
  }

  PM_INLINE void burst() {
    for (int64_t line = 0; line < lines; ++line, at += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    }
    if (__builtin_expect(at >= end, 0)) {
      at = then;
      end = UINTPTR_MAX;
      if (!then) lines = 0;
    }
  }
};

struct Product {
  const char* x[kMaxTileRows];
  int rows;
  const char* panel;
  int64_t step_bytes;
  int64_t words;    // the depth, in four-byte words of an activation row
  int64_t columns;  // computed in whole vectors
  float* out;       // holds int32 sums for Int8Steps
  int64_t out_stride;
  bool accumulate;
};

// The widest tile whose sums, weights and two temporaries stay in registers.
constexpr int tile_vectors(int rows) {
  int vectors = lesser(kPanelColumns / kLanes, 8);
  while (rows > 1 && (rows + 1) * vectors + 2 > kRegisters) vectors /= 2;
  return vectors;
}

// How many bursts of prefetches a product of this size issues.
template <class Steps>
constexpr int64_t tile_bursts(int rows, int64_t columns, int64_t words) {
  return ceil_div(columns, tile_vectors(rows) * kLanes) * (words / (kTileUnroll * Steps::kParts));
}

// Hides where a pointer came from. Otherwise the compiler keeps addresses, and loads that it has
// seen before, in registers that the sums need.
template <class T>
PM_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

template <class Steps, int kRows, int kVectors>
PM_INLINE void add_word(typename Steps::Sums (&sums)[kRows][kVectors],
                        const char* const (&x)[kRows], int64_t word, const char* step, int part) {
  step = opaque(step);
  typename Steps::Sums weights[kVectors];
  PM_UNROLL for (int v = 0; v < kVectors; ++v) {
    weights[v] = Steps::weights(step + v * kLanes * Steps::kColumnBytes, part);
  }
  PM_UNROLL for (int r = 0; r < kRows; ++r) {
    const auto activation = Steps::activation(x[r] + word * 4);
    PM_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = Steps::add(sums[r][v], activation, weights[v]);
    }
  }
}

template <class Steps, int kRows, int kVectors>
__attribute__((noinline)) void tile(const Product& p, int64_t column, Prefetcher& prefetcher) {
  using Sums = typename Steps::Sums;
  constexpr int kBurstWords = kTileUnroll * Steps::kParts;
  const int64_t step_bytes = p.step_bytes, words = p.words;
  const char* x[kRows];
  Sums sums[kRows][kVectors];
  PM_UNROLL for (int r = 0; r < kRows; ++r) {
    x[r] = p.x[r];
    PM_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Sums{};
  }
  if (p.accumulate) {
    PM_UNROLL for (int r = 0; r < kRows; ++r) {
      const float* out = opaque(p.out + r * p.out_stride + column);
      PM_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = load<Sums>(out + v * kLanes);
    }
  }
  Prefetcher ahead = prefetcher;
  const char* step = p.panel + column * Steps::kColumnBytes;
  int64_t word = 0;
  for (; word + kBurstWords <= words; word += kBurstWords) {
    ahead.burst();
    PM_UNROLL for (int i = 0; i < kBurstWords; ++i) {
      add_word<Steps>(sums, x, word + i, step, i % Steps::kParts);
      if ((i + 1) % Steps::kParts == 0) step += step_bytes;
    }
  }
  for (; word < words; ++word) {
    add_word<Steps>(sums, x, word, step, word % Steps::kParts);
    if ((word + 1) % Steps::kParts == 0) step += step_bytes;
  }
  prefetcher = ahead;
  PM_UNROLL for (int r = 0; r < kRows; ++r) {
    float* out = opaque(p.out + r * p.out_stride + column);
    PM_UNROLL for (int v = 0; v < kVectors; ++v) store(out + v * kLanes, sums[r][v]);
  }
}

template <class Steps, int kRows, int kVectors = tile_vectors(kRows)>
PM_INLINE void tile_columns(const Product& p, int64_t column, Prefetcher& prefetcher) {
  for (; column + (kVectors - 1) * kLanes < p.columns; column += kVectors * kLanes) {
    tile<Steps, kRows, kVectors>(p, column, prefetcher);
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
