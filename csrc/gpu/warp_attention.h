// One warp's running softmax, for kM tiles of query rows that meet kN tiles of keys at a time.
#pragma once

#include "gpu/tile.h"

namespace pm::gpu {

template <class Math, int kM, int kN, int kWidth, int kStride>
struct WarpAttention {
  using T = typename Math::T;
  using Tile = typename Math::Tile;
  using Scores = typename Tile::Sums[kN][kM];
  static constexpr int kDepths = kWidth / kTileSide, kSlots = Tile::kRowSlots;

  typename Tile::Sums out[kDepths][kM] = {};  // not yet divided by the total
  float peak[kM][kSlots];
  float total[kM][kSlots] = {};  // this lane's share

  PM_DEVICE WarpAttention() {
    PM_UNROLL
    for (int m = 0; m < kM; ++m) {
      PM_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) peak[m][slot] = -kInfinity;
    }
  }

  // The float kernels serve many widths, and skip what lies past the real one.
  static PM_DEVICE bool within(int depth, int width) {
    return sizeof(T) == 2 || depth * kTileSide < width;
  }

  static PM_DEVICE void score(Scores& scores, const T* queries, const T* keys, int width) {
    PM_UNROLL
    for (int d = 0; d < kDepths; ++d) {
      if (!within(d, width)) continue;
      typename Tile::A left[kM];
      PM_UNROLL
      for (int m = 0; m < kM; ++m)
        left[m] = Tile::load_a(queries + (m * kStride + d) * kTileSide, kStride);
      PM_UNROLL
      for (int n = 0; n < kN; ++n)
        Tile::multiply(scores[n], left, keys + (n * kStride + d) * kTileSide, kStride);
    }
  }

  // Turns scores into weights under the new peak, and shrinks what is there to match. If `masked`,
  // a row sees only the `window` keys before key visible(m, slot).
  template <class Visible>
  PM_DEVICE void weigh(Scores& scores, float scale, bool masked, int window, Visible visible) {
    PM_UNROLL
    for (int m = 0; m < kM; ++m) {
      PM_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        const auto for_scores = [&](auto body) {
          PM_UNROLL
          for (int n = 0; n < kN; ++n) {
            PM_UNROLL
            for (int i = 0; i < Tile::kValues; ++i) {
              if (Tile::slot(i) == slot) body(scores[n][m][i], n * kTileSide + Tile::column(i));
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
        float new_peak = peak[m][slot];
        for_scores([&](float score, int) { new_peak = fmaxf(new_peak, score); });
        new_peak = Tile::across_row(new_peak, Max{});
        const float origin = new_peak == -kInfinity ? 0 : new_peak;
        const float shrink = fast_exp2(peak[m][slot] - origin);
        peak[m][slot] = new_peak;
        total[m][slot] *= shrink;
        for_scores([&](float& score, int) { total[m][slot] += score = fast_exp2(score - origin); });
        PM_UNROLL
        for (int d = 0; d < kDepths; ++d) {
          PM_UNROLL
          for (int i = 0; i < Tile::kValues; ++i) {
            if (Tile::slot(i) == slot) out[d][m][i] *= shrink;
          }
        }
      }
    }
  }

  PM_DEVICE void add_values(const Scores& weights, const T* values, int width) {
    PM_UNROLL
    for (int n = 0; n < kN; ++n) {
      typename Tile::A left[kM];
      PM_UNROLL
      for (int m = 0; m < kM; ++m) left[m] = Tile::from_sums(weights[n][m]);
      PM_UNROLL
      for (int d = 0; d < kDepths; ++d) {
        if (within(d, width))
          Tile::multiply_by_rows(out[d], left, values + (n * kStride + d) * kTileSide, kStride);
      }
    }
  }

  // Calls visit(channel, first, second) for this lane's pairs of a row's channels. Neighbouring
  // values are neighbouring channels, in every layout.
  template <class Visit>
  PM_DEVICE void for_each_pair(int m, int slot, int width, Visit visit) const {
    PM_UNROLL
    for (int d = 0; d < kDepths; ++d) {
      PM_UNROLL
      for (int i = 0; i < Tile::kValues; i += 2) {
        const int channel = d * kTileSide + Tile::column(i);
        if (Tile::slot(i) == slot && channel < width)
          visit(channel, out[d][m][i], out[d][m][i + 1]);
      }
    }
  }
};

// Scores of one tile whose depth the warps of a block divide, each holding its part of the queries
// in registers. A latent's queries and keys would not fit shared memory together.
template <class Math, int kWarps, int kWidth, int kStride>
struct SplitScorer {
  using T = typename Math::T;
  using Tile = typename Math::Tile;
  static constexpr int kDepths = kWidth / kWarps / kTileSide;
  static_assert(kDepths * kWarps * kTileSide == kWidth);

  typename Tile::A queries[kDepths][1];

  static PM_DEVICE int channel(int d) { return (warp_index() * kDepths + d) * kTileSide; }

  PM_DEVICE void load(const T* tile) {
    PM_UNROLL
    for (int d = 0; d < kDepths; ++d) queries[d][0] = Tile::load_a(tile + channel(d), kStride);
  }

  // Every warp calls this, and gets the same whole scores. `exchange` has room for a tile a warp.
  PM_DEVICE void score(typename Tile::Sums (&scores)[1], const T* keys, float* exchange) {
    PM_UNROLL
    for (int d = 0; d < kDepths; ++d) {
      // As if they changed, or the compiler would keep them widened, in twice the registers.
      PM_UNROLL
      for (uint32_t& word : queries[d][0].word) {
        float bits = reinterpret_bits<float>(word);
        finish_before_loads(bits);
        word = reinterpret_bits<uint32_t>(bits);
      }
      Tile::multiply(scores, queries[d], keys + channel(d), kStride);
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
