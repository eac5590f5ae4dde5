// One warp's online softmax, for kM tiles of query rows against kN tiles of keys at a time.
#pragma once

#include "gpu/tile.h"

namespace pm::gpu {

template <class Mma, int kM, int kN, int kDim, int kStride>
struct WarpAttention {
  using T = typename Mma::T;
  using Tile = typename Mma::Tile;
  using Scores = typename Tile::Acc[kN][kM];
  static constexpr int kDimTiles = kDim / kTileSize, kSlots = Tile::kRowSlots;

  typename Tile::Acc out[kDimTiles][kM] = {};  // not yet divided by row_sum
  float row_max[kM][kSlots];
  float row_sum[kM][kSlots] = {};  // this lane's partial sum

  PM_DEVICE WarpAttention() {
    PM_UNROLL
    for (int m = 0; m < kM; ++m) {
      PM_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) row_max[m][slot] = -kInfinity;
    }
  }

  // A float32 kernel serves many values of head_dim, so it skips the tiles past the actual one.
  static PM_DEVICE bool in_head(int d, int dim) { return sizeof(T) == 2 || d * kTileSize < dim; }

  static PM_DEVICE void score(Scores& scores, const T* queries, const T* keys, int dim) {
    PM_UNROLL
    for (int d = 0; d < kDimTiles; ++d) {
      if (!in_head(d, dim)) continue;
      typename Tile::A a[kM];
      PM_UNROLL
      for (int m = 0; m < kM; ++m)
        a[m] = Tile::load_a(queries + (m * kStride + d) * kTileSize, kStride);
      PM_UNROLL
      for (int n = 0; n < kN; ++n)
        Tile::mma(scores[n], a, keys + (n * kStride + d) * kTileSize, kStride);
    }
  }

  // Turns scores into unnormalised probabilities, and rescales the output to the new row max. If
  // `masked`, a row sees only the `window` keys before key visible(m, slot).
  template <class Visible>
  PM_DEVICE void update_softmax(Scores& scores, float scale, bool masked, int window,
                                Visible visible) {
    PM_UNROLL
    for (int m = 0; m < kM; ++m) {
      PM_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        const auto for_scores = [&](auto body) {
          PM_UNROLL
          for (int n = 0; n < kN; ++n) {
            PM_UNROLL
            for (int i = 0; i < Tile::kValues; ++i) {
              if (Tile::slot(i) == slot) body(scores[n][m][i], n * kTileSize + Tile::column(i));
            }
          }
        };
        for_scores([&](float& score, int) { score *= scale; });
        if (masked) {
          const int keys = visible(m, slot);
          for_scores([&](float& score, int key) {
            score = key < keys && key >= keys - window ? score : -kInfinity;
          });
        }
        float new_max = row_max[m][slot];
        for_scores([&](float score, int) { new_max = fmaxf(new_max, score); });
        new_max = Tile::reduce_row(new_max, Max{});
        const float shift = new_max == -kInfinity ? 0 : new_max;
        const float rescale = fast_exp2(row_max[m][slot] - shift);
        row_max[m][slot] = new_max;
        row_sum[m][slot] *= rescale;
        for_scores(
            [&](float& score, int) { row_sum[m][slot] += score = fast_exp2(score - shift); });
        PM_UNROLL
        for (int d = 0; d < kDimTiles; ++d) {
          PM_UNROLL
          for (int i = 0; i < Tile::kValues; ++i) {
            if (Tile::slot(i) == slot) out[d][m][i] *= rescale;
          }
        }
      }
    }
  }

  PM_DEVICE void add_values(const Scores& probabilities, const T* values, int dim) {
    PM_UNROLL
    for (int n = 0; n < kN; ++n) {
      typename Tile::A a[kM];
      PM_UNROLL
      for (int m = 0; m < kM; ++m) a[m] = Tile::acc_to_a(probabilities[n][m]);
      PM_UNROLL
      for (int d = 0; d < kDimTiles; ++d) {
        if (in_head(d, dim))
          Tile::mma_row_major_b(out[d], a, values + (n * kStride + d) * kTileSize, kStride);
      }
    }
  }

  // Calls visit(channel, first, second) for each pair of a row's channels that this lane holds. In
  // every tile layout, elements 2i and 2i + 1 are adjacent channels.
  template <class Visit>
  PM_DEVICE void for_each_pair(int m, int slot, int dim, Visit visit) const {
    PM_UNROLL
    for (int d = 0; d < kDimTiles; ++d) {
      PM_UNROLL
      for (int i = 0; i < Tile::kValues; i += 2) {
        const int channel = d * kTileSize + Tile::column(i);
        if (Tile::slot(i) == slot && channel < dim) visit(channel, out[d][m][i], out[d][m][i + 1]);
      }
    }
  }
};

// Computes one tile of scores with the channels split among a block's warps. Each warp keeps its
// part of the queries in registers, as MLA's queries and keys do not fit shared memory together.
template <class Mma, int kWarps, int kDim, int kStride>
struct SplitKScorer {
  using T = typename Mma::T;
  using Tile = typename Mma::Tile;
  static constexpr int kDimTiles = kDim / kWarps / kTileSize;
  static_assert(kDimTiles * kWarps * kTileSize == kDim);

  typename Tile::A queries[kDimTiles][1];

  static PM_DEVICE int channel(int d) { return (warp_index() * kDimTiles + d) * kTileSize; }

  PM_DEVICE void load(const T* tile) {
    PM_UNROLL
    for (int d = 0; d < kDimTiles; ++d) queries[d][0] = Tile::load_a(tile + channel(d), kStride);
  }

  // All warps must call this, and all get the full scores. `exchange` holds one tile per warp.
  PM_DEVICE void score(typename Tile::Acc (&scores)[1], const T* keys, float* exchange) {
    PM_UNROLL
    for (int d = 0; d < kDimTiles; ++d) {
      // Stops the compiler from hoisting the conversion to float, which would double the registers.
      PM_UNROLL
      for (uint32_t& word : queries[d][0].word) {
        float bits = reinterpret_bits<float>(word);
        finish_before_loads(bits);
        word = reinterpret_bits<uint32_t>(bits);
      }
      Tile::mma(scores, queries[d], keys + channel(d), kStride);
    }
    const auto place = [&](int warp, int i) {
      return (warp * Tile::kValues + i) * kLanes + lane_index();
    };
    PM_UNROLL
    for (int i = 0; i < Tile::kValues; ++i) exchange[place(warp_index(), i)] = scores[0][i];
    barrier();
    PM_UNROLL
    for (int i = 0; i < Tile::kValues; ++i) {
      scores[0][i] = 0;
      PM_UNROLL
      for (int warp = 0; warp < kWarps; ++warp) scores[0][i] += exchange[place(warp, i)];
    }
  }
};

}  // namespace pm::gpu
