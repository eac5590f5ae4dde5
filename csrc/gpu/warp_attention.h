// One warp's online softmax, for kM tiles of query rows against kN tiles of keys at a time.
#pragma once

#include "gpu/attention_plan.h"
#include "gpu/tile.h"

namespace pm::gpu {

// A float32 kernel serves many values of head_dim, so it skips the channels past the actual one.
template <class T>
PM_DEVICE bool in_head(int channel, int dim) {
  return sizeof(T) == 2 || channel < dim;
}

// A warp's queries. If kWarps warps divide the channels, each holds and multiplies its own part.
template <class Mma, int kM, int kDim, int kWarps, int kStride, bool kInRegisters>
class WarpQueries {
 public:
  using T = typename Mma::T;
  using Tile = typename Mma::Tile;

  PM_DEVICE explicit WarpQueries(const T* tile) : tile_(tile) {
    if constexpr (kInRegisters) {
      PM_UNROLL
      for (int d = 0; d < kDimTiles; ++d) load(held_[d], d);
    }
  }

  // Warps that divide the channels must all call this. `exchange` has room for all their scores.
  template <int kN>
  PM_DEVICE void score(typename Tile::Acc (&scores)[kN][kM], const T* keys, int dim,
                       float* exchange) {
    PM_UNROLL
    for (int i = 0; i < kN * kM * Tile::kValues; ++i)
      scores[i / Tile::kValues / kM][i / Tile::kValues % kM][i % Tile::kValues] = 0;
    const auto multiply = [&](int d) {
      if (!in_head<T>(channel(d), dim)) return;
      auto& a = held_[kInRegisters ? d : 0];
      if constexpr (!kInRegisters) {
        load(a, d);
      } else if constexpr (Tile::kInstruction == 0) {
        // Stops the compiler from hoisting the conversion to float, which would double the
        // registers.
        PM_UNROLL
        for (uint32_t& word : a[0].word) word = opaque(word);
      }
      PM_UNROLL
      for (int n = 0; n < kN; ++n)
        Tile::mma(scores[n], a, keys + n * kTileSize * kStride + channel(d), kStride);
    };
    if constexpr (kInRegisters || Tile::kInstruction != 0) {
      PM_UNROLL
      for (int d = 0; d < kDimTiles; ++d) multiply(d);
    } else {  // one pass is hundreds of multiply-adds already
      PM_NO_UNROLL
      for (int d = 0; d < kDimTiles; ++d) multiply(d);
    }
    if constexpr (kWarps > 1) add_parts<kN>(scores, reinterpret_cast<Chunk*>(exchange));
  }

 private:
  static constexpr int kDimTiles = kDim / kWarps / kTileSize;
  static_assert(kDimTiles * kWarps * kTileSize == kDim);

  static PM_DEVICE int channel(int d) {
    return ((kWarps > 1 ? warp_index() * kDimTiles : 0) + d) * kTileSize;
  }

  PM_DEVICE void load(typename Tile::A (&a)[kM], int d) const {
    PM_UNROLL
    for (int m = 0; m < kM; ++m)
      a[m] = Tile::load_a(tile_ + m * kTileSize * kStride + channel(d), kStride);
  }

  // Every warp adds the parts in the same order, and so gets the same bits.
  template <int kN>
  static PM_DEVICE void add_parts(typename Tile::Acc (&scores)[kN][kM], Chunk* exchange) {
    constexpr int kTileChunks = Tile::kValues / 4, kChunks = kN * kM * kTileChunks;
    const auto score = [&](int chunk, int i) -> float& {
      return scores[chunk / kTileChunks / kM][chunk / kTileChunks % kM]
                   [chunk % kTileChunks * 4 + i];
    };
    exchange += lane_index();
    PM_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Chunk part;
      PM_UNROLL
      for (int i = 0; i < 4; ++i) part.word[i] = reinterpret_bits<uint32_t>(score(chunk, i));
      exchange[(warp_index() * kChunks + chunk) * kLanes] = part;
    }
    barrier();
    PM_UNROLL
    for (int item = 0; item < kWarps * kChunks; ++item) {
      const Chunk part = exchange[item * kLanes];
      PM_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float value = reinterpret_bits<float>(part.word[i]);
        score(item % kChunks, i) = item < kChunks ? value : score(item % kChunks, i) + value;
      }
    }
  }

  const T* tile_;
  typename Tile::A held_[kInRegisters ? kDimTiles : 1][kM];
};

template <class Mma, int kM, int kN, int kDim, int kStride>
class WarpAttention {
 public:
  using T = typename Mma::T;
  using Tile = typename Mma::Tile;
  using Scores = typename Tile::Acc[kN][kM];

  PM_DEVICE WarpAttention() {
    for_each_row([&](int m, int slot) { row_max_[m][slot] = -kFloatMax; });
  }

  // A row sees only the `window` keys before key visible(m, slot).
  template <class Visible>
  static PM_DEVICE void mask(Scores& scores, uint32_t window, Visible visible) {
    for_each_row([&](int m, int slot) {
      const int last = visible(m, slot) - 1;
      for_each_value(scores, m, slot, [&](float& score, int key) {
        score = uint32_t(last - key) < window ? score : -kInfinity;
      });
    });
  }

  struct Rescaling {
    bool is_needed;
    float factors[kM][Tile::kRowSlots];
  };

  // Turns scores into unnormalised probabilities. `scale` must be positive. The output must be
  // rescaled before their values are added.
  //
  // A row's max may lag by kSlack, which float16 probabilities have room for. After the first tiles
  // it seldom lags by more, so most steps skip both the shuffles and the rescaling of the output.
  PM_DEVICE Rescaling update_softmax(Scores& scores, float scale) {
    constexpr float kSlack = 8;
    float own_max[kM][kSlots];
    bool lags = false;
    for_each_row([&](int m, int slot) {
      float& max = own_max[m][slot] = -kInfinity;
      for_each_value(scores, m, slot, [&](float score, int) { max = fmaxf(max, score); });
      max *= scale;
      lags |= max > row_max_[m][slot] + kSlack;
    });
    Rescaling rescaling{ballot(lags) != 0, {}};
    if (rescaling.is_needed) {
      for_each_row([&](int m, int slot) {
        const float max = fmaxf(row_max_[m][slot], Tile::reduce_row(own_max[m][slot], Max{}));
        row_sum_[m][slot] *= rescaling.factors[m][slot] = fast_exp2(row_max_[m][slot] - max);
        row_max_[m][slot] = max;
      });
    }
    for_each_row([&](int m, int slot) {
      for_each_value(scores, m, slot, [&](float& score, int) {
        row_sum_[m][slot] += score = fast_exp2(score * scale - row_max_[m][slot]);
      });
    });
    return rescaling;
  }

  PM_DEVICE void rescale(const Rescaling& rescaling) {
    if (!rescaling.is_needed) return;
    for_each_row([&](int m, int slot) {
      for_each_value(out_, m, slot,
                     [&](float& value, int) { value *= rescaling.factors[m][slot]; });
    });
  }

  PM_DEVICE auto& output() { return out_; }

  PM_DEVICE void add_values(const Scores& probabilities, const T* values, int dim) {
    PM_UNROLL
    for (int n = 0; n < kN; ++n) {
      typename Tile::A a[kM];
      PM_UNROLL
      for (int m = 0; m < kM; ++m) a[m] = Tile::acc_to_a(probabilities[n][m]);
      PM_UNROLL
      for (int d = 0; d < kDim / kTileSize; ++d) {
        if (in_head<T>(d * kTileSize, dim))
          Tile::mma_row_major_b(out_[d], a, values + (n * kStride + d) * kTileSize, kStride);
      }
    }
  }

  // Writes the softmax states of row tile m, with kSlice of their channels.
  template <int kSlice>
  PM_DEVICE void store(float* states, int m, int first_channel) const {
    PM_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      float* state = states + Tile::slot_row(slot) * state_floats(kSlice);
      const float sum = Tile::reduce_row(row_sum_[m][slot], Add{});
      const auto store_pair = [&](int column, float first, float second) {
        *reinterpret_cast<Words<2>*>(state + column) = {
            {reinterpret_bits<uint32_t>(first), reinterpret_bits<uint32_t>(second)}};
      };
      if (Tile::column(0) == 0) store_pair(kSlice, row_max_[m][slot], sum);
      PM_UNROLL
      for (int d = 0; d < kSlice / kTileSize; ++d) {
        const auto& tile = out_[first_channel / kTileSize + d][m];
        // In every tile layout, elements 2i and 2i + 1 are adjacent channels.
        PM_UNROLL
        for (int i = 0; i < Tile::kValues; i += 2) {
          if (Tile::slot(i) == slot)
            store_pair(d * kTileSize + Tile::column(i), tile[i], tile[i + 1]);
        }
      }
    }
  }

 private:
  static constexpr int kSlots = Tile::kRowSlots;

  template <class Visit>
  static PM_DEVICE void for_each_row(Visit visit) {
    PM_UNROLL
    for (int row = 0; row < kM * kSlots; ++row) visit(row / kSlots, row % kSlots);
  }

  // Calls visit(value, column) for this lane's values of one row.
  template <int kTiles, class Visit>
  static PM_DEVICE void for_each_value(typename Tile::Acc (&tiles)[kTiles][kM], int m, int slot,
                                       Visit visit) {
    PM_UNROLL
    for (int n = 0; n < kTiles; ++n) {
      PM_UNROLL
      for (int i = 0; i < Tile::kValues; ++i) {
        if (Tile::slot(i) == slot) visit(tiles[n][m][i], n * kTileSize + Tile::column(i));
      }
    }
  }

  typename Tile::Acc out_[kDim / kTileSize][kM] = {};  // not yet divided by the row's sum
  float row_max_[kM][kSlots];                          // scaled, and finite even without keys
  float row_sum_[kM][kSlots] = {};                     // this lane's partial sum
};

}  // namespace pm::gpu
