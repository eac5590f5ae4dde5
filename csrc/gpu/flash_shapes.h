// The tiles of the flash attention kernels, and their shared memory.
#pragma once

#include "gpu/attention_plan.h"
#include "gpu/listed_key_stream.h"

namespace pm::gpu {

// A block's warps divide the rows, the keys or the channels.
enum class WarpsDivide { kRows, kKeys, kChannels };

// Each warp has kM tiles of rows. Only MLA and heads over 256 divide the channels, as one head's
// accumulators do not fit a warp's registers. MLA's key tile is also its value tile.
template <class Mma, int kQkDim_, int kVDim, WarpsDivide kDivide, int kWarps, int kM_, int kKeys_,
          bool kLatent_ = false, bool kSparse_ = false>
struct FlashShape {
  using T = typename Mma::T;
  static constexpr bool kLatent = kLatent_, kSparse = kSparse_,
                        kWide = kDivide == WarpsDivide::kChannels;
  // Two wide float32 tiles exceed 64 KiB. Copies that wait in registers can land on one in turn.
  static constexpr bool kOneTile = kLatent || (kWide && !Mma::kAsyncCopies);
  static constexpr int kRowWarps = kDivide == WarpsDivide::kRows ? kWarps : 1,
                       kKeyWarps = kDivide == WarpsDivide::kKeys ? kWarps : 1,
                       kChannelWarps = kWide ? kWarps : 1, kThreads = kWarps * kLanes;
  static constexpr int kQkDim = kQkDim_, kWarpDim = kVDim / kChannelWarps, kKeys = kKeys_, kM = kM_,
                       kN = kKeys / kKeyWarps / kTileSize, kRows = kRowWarps * kM * kTileSize;
  static_assert(kCacheBlockTokens % kKeys == 0, "a tile of keys must lie in one cache block");

  // Caches are never bfloat16, and MLA's expanded heads are not cached.
  static constexpr bool kMayBeQuantized =
      kDType<T> != DType::kBFloat16 && (kLatent || kQkDim == kVDim);
  using Keys =
      std::conditional_t<kSparse, ListedKeyStream<Mma, kKeys, kQkDim, kThreads, kMayBeQuantized>,
                         KeyStream<Mma, kKeys, kQkDim, kThreads, kMayBeQuantized>>;
  using Values = KeyStream<Mma, kKeys, kVDim, kThreads, kMayBeQuantized>;

  // The output, the scores and the queries may take 208 of a lane's 255 registers. With 32 lanes
  // and heads of 128 they do not fit. Reading the queries again then costs less than halving kM
  // would, which doubles the reads of keys and values.
  // Without a matrix instruction, only wide queries are held, as they do not fit shared memory.
  static constexpr int kRowRegisters = kWarpDim + kN * kTileSize + kQkDim / kChannelWarps / 2;
  static constexpr bool kQueriesInRegisters =
      Mma::kHasMatrixInstruction ? kM * kTileSize * kRowRegisters <= 208 * kLanes : kWide;
  static constexpr int kQueryBytes = kRows * Keys::kStride * sizeof(T);
  static constexpr int kExchangeBytes = kWide ? kWarps * kRows * kKeys * sizeof(float) : 0;
  // The epilogue passes this many channels of one row tile from each warp through shared memory.
  static constexpr int kSlice = min64(kWarpDim, 128);
  static constexpr int kEpilogueBytes = kWarps * kTileSize * state_floats(kSlice) * sizeof(float);

  // A stage has a tile of keys and one of values, and all but one of the tiles can be in flight.
  static constexpr int kStageTiles = kLatent ? 1 : 2;
  static constexpr int kMinStages = Mma::kAsyncCopies && kLatent ? 2 : 1,
                       kMaxStages = !Mma::kAsyncCopies ? 1
                                    : kRowWarps > 1    ? 2
                                                       : 4;

  // The keys come first in shared memory.
  struct Offsets {
    int values, exchange, queries, end;
  };

  static PM_HOST_DEVICE constexpr Offsets offsets(int stages, bool quantized_keys,
                                                  bool quantized_values) {
    const int key_bytes = Keys::bytes(stages, quantized_keys), values = kOneTile ? 0 : key_bytes;
    const int exchange =
        max64(key_bytes, values + (kLatent ? 0 : Values::bytes(stages, quantized_values)));
    // Queries that move to registers pass through the tiles that the first fetches leave alone.
    const int queries = !kQueriesInRegisters ? exchange + kExchangeBytes
                        : Mma::kAsyncCopies
                            ? exchange - (kLatent ? Keys::kTileBytes : Values::kTileBytes)
                            : 0;
    return {values, exchange, queries,
            int(max64(max64(exchange + kExchangeBytes, queries + kQueryBytes), kEpilogueBytes))};
  }

  static constexpr bool kFits = offsets(kMinStages, true, true).end <= Mma::kSharedBytes;
};

template <class First, class... Others>
constexpr auto first_that_fits() {
  if constexpr (First::kFits) {
    return First{};
  } else {
    return first_that_fits<Others...>();
  }
}

template <class... Shapes>
using FirstThatFits = decltype(first_that_fits<Shapes...>());

// With a matrix instruction and heads up to 128, this is FlashAttention-2's 128 rows by 64 keys.
template <class Mma, int kQkDim, int kVDim,
          int kM = Mma::kHasMatrixInstruction && kVDim <= 128 ? 2 : 1>
using ManyRowsShape =
    FirstThatFits<FlashShape<Mma, kQkDim, kVDim, WarpsDivide::kRows, 4, kM, kVDim <= 128 ? 64 : 32>,
                  FlashShape<Mma, kQkDim, kVDim, WarpsDivide::kRows, 4, kM, 32>,
                  FlashShape<Mma, kQkDim, kVDim, WarpsDivide::kRows, 4, kM, 16>,
                  FlashShape<Mma, kQkDim, kVDim, WarpsDivide::kKeys, 1, 1, 16>>;

template <class Mma, int kDim>
using FewRowsShape = FirstThatFits<FlashShape<Mma, kDim, kDim, WarpsDivide::kKeys, 4, 1, 64>,
                                   FlashShape<Mma, kDim, kDim, WarpsDivide::kKeys, 2, 1, 32>,
                                   FlashShape<Mma, kDim, kDim, WarpsDivide::kKeys, 1, 1, 16>>;

// The registers hold two tiles of scores. Many rows take two of rows, which halves the copies of
// keys.
template <class Mma, bool kFewRows, bool kSparse>
using LatentShape =
    FlashShape<Mma, kMaxLatentKeyDim, kMaxLatentDim, WarpsDivide::kChannels, 4,
               Mma::kHasMatrixInstruction && !kFewRows ? 2 : 1,
               Mma::kHasMatrixInstruction && kFewRows ? 32 : 16, /*kLatent=*/true, kSparse>;

template <class Mma, bool kFewRows>
using WideShape = FlashShape<Mma, kMaxPagedHeadDim, kMaxPagedHeadDim, WarpsDivide::kChannels, 4,
                             Mma::kHasMatrixInstruction && !kFewRows ? 2 : 1, 16>;

}  // namespace pm::gpu
