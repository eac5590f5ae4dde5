// The indexer of sparse attention: one kernel scores the keys, and another finds the best.
//
// For the scores, a tile's rows are keys and its columns are a query's heads, so the sum over heads
// is a sum along a row. A block holds its keys while the heads of several queries stream past.
//
// The best are found by a radix select, with a launch for each byte of a rank and one that writes
// the result. A query's keys are cut into segments with a block each, so one query can fill a card.
#include "gpu/key_stream.h"
#include "gpu/sparse_attention.h"

namespace pm::gpu {

// What a segment's block knows after some digits of the lowest rank that is taken.
struct KeySelection::Threshold {
  uint32_t digits;
  int32_t wanted;        // how many of the keys that start with these digits are taken
  int32_t taken_before;  // the keys in earlier segments that start with higher ones
  int32_t tied_before;   // the keys in earlier segments that start with these
};

namespace {

using Threshold = KeySelection::Threshold;

constexpr int kDigitBits = 8, kDigits = 32 / kDigitBits, kBins = 1 << kDigitBits;
static_assert(kBins == kMaxThreads, "each thread has one bin");
constexpr int kMinSegmentKeys = 2048, kMaxSegments = 32;
constexpr int kMaxBlockQueries = 16;

struct Pass {
  AttentionProblem problem;
  int32_t first_row, rows, top_k;
  int64_t stride;
  uint32_t* ranks;  // [rows, stride]
};

struct ScoreParams : Pass {
  const float* weights;
  int32_t block_queries, key_splits;
};

struct RankParams : Pass {
  int32_t segments, known_digits;
  uint32_t* histograms;   // [rows, 2, segments, kBins]; launches use the two halves in turn
  Threshold* thresholds;  // [rows, segments]
  int32_t* selected;
};

template <class Mma>
class Scorer {
  using T = typename Mma::T;
  using Tile = typename Mma::Tile;
  // With a matrix instruction, a warp keeps its keys of two cache blocks in registers.
  static constexpr bool kHoldsKeys = Mma::kHasMatrixInstruction;
  static constexpr int kM = kHoldsKeys ? 2 : 1, kN = kM, kHeads = kN * kTileSize;
  static constexpr int kDimTiles = kMaxIndexerDim / kTileSize;

 public:
  static constexpr int kThreads = kCacheBlockTokens / kTileSize * kLanes;
  static constexpr int kKeys = kM * kCacheBlockTokens;
  using Keys = KeyStream<Mma, kCacheBlockTokens, kMaxIndexerDim, kThreads, true>;
  using HeadCopy = TileCopy<Mma, kHeads, kMaxIndexerDim, kThreads>;
  static constexpr int kKeyBytes = Keys::bytes(1, true),
                       kStageBytes = HeadCopy::kElements * sizeof(T);
  static constexpr int kStages = stage_count<Mma>(kStageBytes, kKeyBytes);
  static constexpr int kSharedBytes = kKeyBytes + kStages * kStageBytes;

  PM_DEVICE void load_keys(const AttentionProblem& p, int s, const Sequence& sequence, int first) {
    Keys keys(p.k, p.qk_head_dim, 1, 0, 1);
    tile_ = keys.tile(0) + warp_index() * kTileSize * Keys::kStride;
    first_key_ = first + warp_index() * kTileSize;
    PM_UNROLL
    for (int m = 0; m < kM; ++m) {
      // A tile past the last key repeats the first, and its scores are dropped.
      const int next = first + m * kCacheBlockTokens, start = next < sequence.length ? next : first;
      if (m > 0) barrier();
      keys.fetch(0, max64(p.key_index(s, sequence, start, 0), 0), sequence.length - start);
      commit_copies();
      keys.land(0);
      wait_for_copies<0>();
      barrier();
      keys.expand(0, sequence.length - start);
      if constexpr (kHoldsKeys) {
        PM_UNROLL
        for (int d = 0; d < kDimTiles; ++d) held_[d][m] = load_a(d);
      }
    }
  }

  // Scores the loaded keys for rows [first, end) of q, which belong to their sequence.
  PM_DEVICE void score(const ScoreParams& a, const Sequence& sequence, int first, int end) {
    const AttentionProblem& p = a.problem;
    const int head_tiles = ceil_div(p.heads, kHeads);
    const auto heads = [&](int stage) {
      return reinterpret_cast<T*>(shared_memory() + kKeyBytes + stage * kStageBytes);
    };
    HeadCopy copy;
    const auto start = [&](int step, int stage) {
      const int64_t row = first + step / head_tiles;
      copy.start(heads(stage), p.q, p.qk_head_dim, [&](int pass) {
        const int head = step % head_tiles * kHeads + HeadCopy::row(pass);
        return head < p.heads ? (row * p.heads + head) * p.qk_head_dim : -1;
      });
    };
    float sums[kM][Tile::kRowSlots] = {};
    const auto compute = [&](int step, int stage) {
      const int row = first + step / head_tiles, first_head = step % head_tiles * kHeads;
      add_heads(sums, heads(stage), a.weights + int64_t{row} * p.heads + first_head,
                p.heads - first_head, p.qk_head_dim);
      if (first_head + kHeads < p.heads) return;
      write_ranks(sums, a.ranks + (row - a.first_row) * a.stride, p.visible_keys(sequence, row));
    };
    run_pipeline<kStages>((end - first) * head_tiles, start,
                          [&](int stage) { copy.finish(heads(stage)); }, compute);
  }

 private:
  PM_DEVICE typename Tile::A load_a(int d) const {
    return Tile::load_a(tile_ + d * kTileSize, Keys::kStride);
  }

  PM_DEVICE void add_heads(float (&sums)[kM][Tile::kRowSlots], const T* heads, const float* weights,
                           int count, int dim) {
    typename Tile::Acc products[kN][kM] = {};
    if constexpr (kHoldsKeys) {
      PM_UNROLL
      for (int d = 0; d < kDimTiles; ++d) {
        PM_UNROLL
        for (int n = 0; n < kN; ++n)
          Tile::mma(products[n], held_[d], heads + (n * HeadCopy::kStride + d) * kTileSize,
                    HeadCopy::kStride);
      }
    } else {
      PM_NO_UNROLL
      for (int d = 0; d * kTileSize < dim; ++d) {
        held_[0][0] = load_a(d);
        Tile::mma(products[0], held_[0], heads + d * kTileSize, HeadCopy::kStride);
      }
    }
    PM_UNROLL
    for (int n = 0; n < kN; ++n) {
      PM_UNROLL
      for (int i = 0; i < Tile::kValues; ++i) {
        const int head = n * kTileSize + Tile::column(i);
        const float weight = head < count ? weights[head] : 0;
        PM_UNROLL
        for (int m = 0; m < kM; ++m)
          sums[m][Tile::slot(i)] += weight * (products[n][m][i] < 0 ? 0 : products[n][m][i]);
      }
    }
  }

  // Also clears the sums.
  PM_DEVICE void write_ranks(float (&sums)[kM][Tile::kRowSlots], uint32_t* ranks,
                             int visible) const {
    PM_UNROLL
    for (int m = 0; m < kM; ++m) {
      PM_UNROLL
      for (int slot = 0; slot < Tile::kRowSlots; ++slot) {
        const float score = Tile::reduce_row(sums[m][slot], Add{});
        const int key = first_key_ + m * kCacheBlockTokens + Tile::slot_row(slot);
        if (Tile::column(0) == 0 && key < visible)
          ranks[key] = score != score ? UINT32_MAX : to_ordinal(score);
        sums[m][slot] = 0;
      }
    }
  }

  const T* tile_;
  int first_key_;
  typename Tile::A held_[kHoldsKeys ? kDimTiles : 1][kM];
};

// A block takes consecutive rows of q, which may be of several sequences, and every key_splits-th
// tile of their keys.
template <class Mma>
PM_KERNEL(Scorer<Mma>::kThreads)
void score_keys_kernel(const ScoreParams a) {
  wait_for_earlier_kernels();
  if constexpr (!Mma::kHasMatrixInstruction || Mma::Tile::kInstruction != 0) {
    constexpr int kKeys = Scorer<Mma>::kKeys;
    const AttentionProblem& p = a.problem;
    const int begin = a.first_row + block_index() / a.key_splits * a.block_queries;
    const int end = minimum(begin + a.block_queries, a.first_row + a.rows);
    Scorer<Mma> scorer;
    for (int first = begin, next; first < end; first = next) {
      const int s = p.sequence_of(first);
      const Sequence sequence = p.sequence(s);
      if (p.visible_keys(sequence, first) == 0) return;  // a bad batch, which has been reported
      next = min64(sequence.first_query + sequence.queries, end);
      const int keys = p.visible_keys(sequence, next - 1);
      if (keys <= a.top_k) continue;
      for (int key = block_index() % a.key_splits * kKeys; key < keys;
           key += a.key_splits * kKeys) {
        scorer.load_keys(p, s, sequence, key);
        scorer.score(a, sequence, first, next);
      }
    }
  }
}

// One block's segment of one query's ranks.
class Segment {
 public:
  PM_DEVICE Segment(const RankParams& a, int visible)
      : a_(a), query_(block_index() / a.segments), index_(block_index() % a.segments) {
    const int keys = max64(round_up(ceil_div(visible, a.segments), kMaxThreads), kMinSegmentKeys);
    count_ = ceil_div(visible, keys);
    begin_ = index_ * keys;
    end_ = minimum(begin_ + keys, visible);
  }

  PM_DEVICE bool empty() const { return index_ >= count_; }

  // Adds the last launch's digit to the threshold, from all the segments' histograms.
  PM_DEVICE Threshold narrow(Threshold old) const {
    const uint32_t bin = kBins - 1 - thread_index();
    int64_t all = 0, earlier = 0;
    for (int i = 0; i < count_; ++i) {
      const uint32_t keys = histogram(a_.known_digits - 1, i)[bin];
      all += keys;
      earlier += i < index_ ? keys : 0;
    }
    const int64_t higher = block_scan(all << 32 | earlier).before;
    const int32_t wanted = old.wanted - (higher >> 32);
    Threshold* found = reinterpret_cast<Threshold*>(shared_memory());
    if (wanted > 0 && wanted <= all) {
      *found = {old.digits << kDigitBits | bin, wanted, old.taken_before + int32_t(higher),
                int32_t(earlier)};
    }
    barrier();
    const Threshold result = *found;
    barrier();
    return result;
  }

  PM_DEVICE void count_next_digit(uint32_t digits) const {
    uint32_t* bins = reinterpret_cast<uint32_t*>(shared_memory());
    bins[thread_index()] = 0;
    barrier();
    const int shift = (kDigits - 1 - a_.known_digits) * kDigitBits;
    for (int key = begin_ + thread_index(); key < end_; key += kMaxThreads) {
      const uint32_t start = rank(key) >> shift;
      if (start >> kDigitBits == digits) atomic_add(bins + start % kBins, 1);
    }
    barrier();
    histogram(a_.known_digits, index_)[thread_index()] = bins[thread_index()];
  }

  // Each thread takes a run of keys, so one scan gives them all their places.
  PM_DEVICE void write(const Threshold& threshold, int32_t* selected) const {
    const int run = ceil_div(end_ - begin_, kMaxThreads);
    const int first = begin_ + thread_index() * run, end = minimum(first + run, end_);
    int64_t above = 0, equal = 0;
    for (int key = first; key < end; ++key) {
      above += rank(key) > threshold.digits;
      equal += rank(key) == threshold.digits;
    }
    const int64_t before = block_scan(above << 32 | equal).before;
    int tied = threshold.tied_before + int32_t(before);
    int place = threshold.taken_before + (before >> 32) + minimum(tied, threshold.wanted);
    for (int key = first; key < end; ++key) {
      const uint32_t own = rank(key);
      if (own > threshold.digits || (own == threshold.digits && tied++ < threshold.wanted))
        selected[place++] = key;
    }
  }

 private:
  PM_DEVICE uint32_t rank(int key) const { return a_.ranks[query_ * a_.stride + key]; }
  PM_DEVICE uint32_t* histogram(int digit, int segment) const {
    return a_.histograms + ((query_ * 2 + digit % 2) * a_.segments + segment) * kBins;
  }

  const RankParams& a_;
  int query_, index_, count_, begin_, end_;
};

PM_KERNEL(kMaxThreads) void rank_keys_kernel(const RankParams a) {
  wait_for_earlier_kernels();
  const AttentionProblem& p = a.problem;
  const int row = a.first_row + block_index() / a.segments;
  const int visible = p.visible_keys(p.sequence(p.sequence_of(row)), row);
  int32_t* const selected = a.selected + int64_t{row} * a.top_k;
  const bool is_last = a.known_digits == kDigits;
  if (visible <= a.top_k) {
    if (!is_last || block_index() % a.segments > 0) return;
    for (int key = thread_index(); key < a.top_k; key += kMaxThreads)
      selected[key] = key < visible ? key : -1;
    return;
  }
  const Segment segment(a, visible);
  if (segment.empty()) return;
  Threshold threshold{0, a.top_k, 0, 0};
  if (a.known_digits > 0) threshold = segment.narrow(a.thresholds[block_index()]);
  if (is_last) return segment.write(threshold, selected);
  if (thread_index() == 0) a.thresholds[block_index()] = threshold;
  segment.count_next_digit(threshold.digits);
}

template <class Mma>
void score_keys(const Pass& pass, const float* weights, void* stream) {
  // Far more blocks than fit the card, since a long sequence among short ones gets only its share.
  constexpr int kBlocksPerMultiprocessor = 32;
  const AttentionProblem& p = pass.problem;
  const int block_queries = max64(min64(p.rows / p.sequences, kMaxBlockQueries), 1);
  const int64_t groups = ceil_div(pass.rows, block_queries);
  const int key_splits = min64(ceil_div(p.max_length, Scorer<Mma>::kKeys),
                               ceil_div(kBlocksPerMultiprocessor * card().multiprocessors, groups));
  launch(score_keys_kernel<Mma>, groups * key_splits, Scorer<Mma>::kThreads,
         Scorer<Mma>::kSharedBytes, stream, {pass, weights, block_queries, key_splits});
}

}  // namespace

KeySelection::KeySelection(Arena& arena, const SelectKeysArgs& a)
    : passes_(a),
      segments_(max64(min64(ceil_div(passes_.stride, kMinSegmentKeys), kMaxSegments), 1)),
      ranks_(arena.alloc<uint32_t>(passes_.rows * passes_.stride)),
      histograms_(arena.alloc<uint32_t>(passes_.rows * 2 * segments_ * kBins)),
      thresholds_(arena.alloc<Threshold>(passes_.rows * segments_)) {}

void KeySelection::select(const SelectKeysArgs& a, const AttentionProblem& p, void* stream) const {
  const bool takes_all = p.max_length <= a.top_k;
  for (int32_t first = 0; first < p.rows; first += passes_.rows) {
    const int32_t rows = min64(passes_.rows, p.rows - first);
    const Pass pass{p, first, rows, int32_t(a.top_k), passes_.stride, ranks_};
    with_mma_config(p.operand_dtype, [&](auto config) {
      using Mma = decltype(config);
      if constexpr (kDType<typename Mma::T> != DType::kBFloat16) {  // caches are never bfloat16
        if (!takes_all) score_keys<Mma>(pass, a.weights, stream);
      }
    });
    for (int32_t known = takes_all ? kDigits : 0; known <= kDigits; ++known) {
      launch(rank_keys_kernel, int64_t{rows} * segments_, kMaxThreads, kBins * sizeof(uint32_t),
             stream, {pass, segments_, known, histograms_, thresholds_, a.selected});
    }
  }
}

}  // namespace pm::gpu
