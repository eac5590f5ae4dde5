// Flash attention. A tile's rows are (query, head) pairs that share a KV head, so grouped-query
// heads read their keys only once.
//
// In prefill, each warp has its own rows. Decode has few rows, so blocks and warps split the keys
// instead (split-KV), and write partial softmax states that a second kernel merges.
#include "gpu/attention_problem.h"
#include "gpu/warp_attention.h"

namespace pm::gpu {
namespace {

// Decode is split until there are about this many blocks, a few for each multiprocessor.
constexpr int64_t kDecodeBlocks = 512;
constexpr int64_t kMaxSplits = 64;

// Picks the largest tiles that leave room for two stages, or for one stage if head_dim is large.
template <class Mma, int kHeadDim, bool kIsDecode>
struct FlashShape {
  using T = typename Mma::T;
  static constexpr bool kDecode = kIsDecode, kLatent = false;
  static constexpr int kDim = kHeadDim, kWarpDim = kDim, kChannelWarps = 1;
  static constexpr int kRowBytes = kDim * sizeof(T) + sizeof(Chunk);
  static constexpr int kFit = Mma::kSharedBytes / kRowBytes;  // the rows that fit in shared memory
  static constexpr int kKeyWarps = !kDecode ? 1 : kFit >= 272 ? 4 : kFit >= 144 ? 2 : 1;
  static constexpr int kRowWarps = kDecode ? 1 : kFit >= 128 ? 4 : kFit >= 96 ? 2 : 1;
  // Two row tiles per warp halve the shared memory reads, if the accumulators fit in registers.
  static constexpr int kM =
      !kDecode && sizeof(T) == 2 && kDim <= 128 && kFit >= 256 && kLanes == 32 ? 2 : 1;
  static constexpr int kRows = kRowWarps * kM * kTileSize;
  static constexpr int kN = kDecode ? 1 : kFit >= kRows + 256 ? 4 : kFit >= kRows + 128 ? 2 : 1;
  static constexpr int kKeys = kKeyWarps * kN * kTileSize,
                       kThreads = kRowWarps * kKeyWarps * kLanes;
  // Prefill uses two stages so that a second block fits on the multiprocessor. A single warp has
  // too few registers to hold an incoming tile while it multiplies another.
  static constexpr int kMaxStages = !Mma::kAsyncCopies && kThreads == kLanes ? 1 : kDecode ? 3 : 2;
  static constexpr int kStages =
      min64(stage_count<Mma>(2 * kKeys * kRowBytes, kRows* kRowBytes), kMaxStages);
  static constexpr int kBytes = (kRows + kStages * 2 * kKeys) * kRowBytes;
  static_assert(kCacheBlockTokens % kKeys == 0, "a tile of keys must lie in one cache block");
};

// An MLA head's accumulators do not fit one warp's registers, so the warps split the channels. The
// key tile is also the value tile.
template <class Mma, bool kIsDecode>
struct LatentShape {
  using T = typename Mma::T;
  static constexpr bool kDecode = kIsDecode, kLatent = true;
  static constexpr int kChannelWarps = 4, kKeyWarps = 1, kRowWarps = 1,
                       kThreads = kChannelWarps * kLanes;
  static constexpr int kDim = kMaxLatentKeyDim, kWarpDim = kMaxLatentDim / kChannelWarps;
  static constexpr int kM = 1, kN = 1, kRows = kTileSize, kKeys = kTileSize;
  static constexpr int kStageBytes = kKeys * (kDim * sizeof(T) + sizeof(Chunk));
  static constexpr int kExchangeBytes = kChannelWarps * kRows * kKeys * sizeof(float);
  static constexpr int kStages = stage_count<Mma>(kStageBytes, kExchangeBytes);
  static constexpr int kBytes = kStages * kStageBytes + kExchangeBytes;
};

// A partial state is a head's unnormalised output, followed by its softmax max and sum.
constexpr int kSoftmaxStats = 2, kMaxKeyWarps = 4;

struct FlashParams {
  AttentionProblem problem;
  // With no more queries than sequences, the decode kernel handles them all, and each is one item.
  // Otherwise each sequence is an item, which that kernel skips unless it has exactly one query.
  bool decode_only;
  int32_t items, splits, key_warps;
  float* states;  // [items, heads, splits, key_warps]
  int32_t prefill_tiles;
};

// The queries of sequence s that a block handles. The last of them sees `sequence.length` keys.
struct QueryRange {
  int s;
  Sequence sequence;
};

// The grid is sized for the longest possible sequence, so a shorter one uses only some splits.
PM_HOST_DEVICE int splits_for(const AttentionProblem& p, int64_t length, int64_t max_splits) {
  return max64(min64(max_splits, ceil_div(min64(length, p.window), 2 * kCacheBlockTokens)), 1);
}

PM_DEVICE QueryRange decode_range(const FlashParams& f, int item) {
  const AttentionProblem& p = f.problem;
  const int s = f.decode_only ? p.sequence_of(item) : item;
  Sequence sequence = p.sequence(s);
  if (f.decode_only) {
    const int64_t later_queries = sequence.first_query + sequence.queries - 1 - item;
    sequence.queries = item >= sequence.first_query && later_queries >= 0;
    sequence.first_query = item;
    if (p.causal && sequence.queries) sequence.length -= later_queries;
  }
  if (sequence.queries != 1) sequence.queries = 0;
  return {s, sequence};
}

template <class Mma, class Shape>
PM_KERNEL(Shape::kThreads)
void flash_kernel(const FlashParams f) {
  using T = typename Mma::T;
  using Tile = typename Mma::Tile;
  using QueryCopy = TileCopy<Mma, Shape::kRows, Shape::kDim, Shape::kThreads>;
  using KeyCopy = TileCopy<Mma, Shape::kKeys, Shape::kDim, Shape::kThreads>;
  constexpr int kM = Shape::kM, kN = Shape::kN;
  constexpr bool kMayBeQuantized = kDType<T> != DType::kBFloat16;  // caches are never bfloat16
  constexpr int kStride = KeyCopy::kStride, kSlots = Tile::kRowSlots;
  const AttentionProblem& p = f.problem;
  const int group = p.group_size(), kv_head = block_index() % p.kv_heads;
  int index = block_index() / p.kv_heads;

  QueryRange range;
  int first_row, split = 0, item = 0;
  if constexpr (Shape::kDecode) {
    const int row_tiles = ceil_div(group, Shape::kRows);
    first_row = index % row_tiles * Shape::kRows;
    split = index / row_tiles % f.splits;
    item = index / row_tiles / f.splits;
    range = decode_range(f, item);
  } else {
    // The last tiles start first, because they see the most keys and would otherwise finish alone.
    const WorkItem work = find_work_item(f.prefill_tiles - 1 - index, p.sequences, [&](int s) {
      const int64_t queries = p.sequence(s).queries;
      return queries > 1 ? ceil_div(queries * group, Shape::kRows) : 0;
    });
    if (work.segment < 0) return;
    range = {work.segment, p.sequence(work.segment)};
    first_row = work.item * Shape::kRows;
  }
  const Sequence sequence = range.sequence;
  const int splits = Shape::kDecode ? splits_for(p, sequence.length, f.splits) : 1;
  if (sequence.queries == 0 || split >= splits) return;
  const int rows = sequence.queries * group;
  const auto visible_keys = [&](int row) {
    return p.causal ? sequence.length - sequence.queries + 1 + minimum(row, rows - 1) / group
                    : sequence.length;
  };
  const auto head_index = [&](int row) {
    return (sequence.first_query + row / group) * p.row_heads + kv_head * group + row % group;
  };
  const int end_key = visible_keys(first_row + Shape::kRows - 1);
  const int key_tiles = ceil_div(end_key, Shape::kKeys);
  // Tiles before the window are not read: their cache blocks may have been freed and reused.
  const int skipped_tiles = max64(visible_keys(first_row) - p.window, 0) / Shape::kKeys;
  const int split_tiles = ceil_div(key_tiles - skipped_tiles, splits);
  const int first_tile = skipped_tiles + split * split_tiles;

  T* const queries = reinterpret_cast<T*>(shared_memory());
  const auto key_tile = [&](int stage) {
    return queries + (Shape::kLatent ? stage * KeyCopy::kElements
                                     : QueryCopy::kElements + stage * 2 * KeyCopy::kElements);
  };
  const int first_channel = Shape::kLatent ? warp_index() * Shape::kWarpDim : 0;
  const auto value_tile = [&](int stage) {
    return key_tile(stage) + (Shape::kLatent ? first_channel : KeyCopy::kElements);
  };
  {
    QueryCopy copy;
    copy.start(queries, p.q, p.qk_head_dim, [&](int pass) {
      const int row = first_row + QueryCopy::row(pass);
      return row < rows ? head_index(row) * p.qk_head_dim : -1;
    });
    copy.finish(queries);
  }
  [[maybe_unused]] SplitKScorer<Mma, Shape::kChannelWarps, Shape::kDim, kStride> scorer;
  if constexpr (Shape::kLatent) {
    commit_copies();
    wait_for_copies<0>();
    barrier();
    scorer.load(queries);
    barrier();  // the first key tile overwrites the queries
  }

  const int warp_row = Shape::kRowWarps > 1 ? warp_index() * kM * kTileSize : 0;
  const int key_warp = Shape::kKeyWarps > 1 ? warp_index() : 0,
            warp_key = key_warp * kN * kTileSize;
  const int dim = p.v_head_dim, warp_dim = dim - first_channel;
  const int min_visible = visible_keys(first_row + warp_row);
  const int max_visible = visible_keys(first_row + warp_row + kM * kTileSize - 1);
  const auto row_of = [&](int m, int slot) {
    return first_row + warp_row + m * kTileSize + Tile::slot_row(slot);
  };

  using Attention = WarpAttention<Mma, kM, kN, Shape::kWarpDim, kStride>;
  Attention attention;
  KeyCopy key_copy, value_copy;
  run_pipeline<Shape::kStages>(
      minimum(split_tiles, key_tiles - first_tile),
      [&](int step, int stage) {
        // Keys past the end are loaded as zeros, whatever the cache holds there.
        const int first = (first_tile + step) * Shape::kKeys;
        const int64_t base = p.key_index(range.s, sequence, first, kv_head);
        const auto start = [&](int pass, int dim) {
          const int key = KeyCopy::row(pass);
          return base >= 0 && key < end_key - first ? (base + key * p.key_step()) * dim : -1;
        };
        const auto fetch = [&](KeyCopy& copy, T* tile, Source source, int dim) {
          if (kMayBeQuantized && source.quantized()) {
            dequantize_keys<T, Shape::kKeys, Shape::kDim, Shape::kThreads>(tile, source, dim, base,
                                                                           end_key - first);
            copy = KeyCopy{};  // keeps its registers from staying live for the whole loop
          } else {
            copy.start(tile, source, dim, [&](int pass) { return start(pass, dim); });
          }
        };
        fetch(key_copy, key_tile(stage), p.k, p.qk_head_dim);
        if constexpr (!Shape::kLatent) fetch(value_copy, value_tile(stage), p.v, dim);
      },
      [&](int stage) {
        if (!kMayBeQuantized || !p.k.quantized()) key_copy.finish(key_tile(stage));
        if constexpr (!Shape::kLatent) {
          if (!kMayBeQuantized || !p.v.quantized()) value_copy.finish(value_tile(stage));
        }
      },
      [&](int step, int stage) {
        const int first = (first_tile + step) * Shape::kKeys + warp_key;
        if (first >= max_visible) return;
        typename Attention::Scores scores = {};
        if constexpr (Shape::kLatent) {
          scorer.score(scores[0], key_tile(stage),
                       reinterpret_cast<float*>(key_tile(Shape::kStages)));
        } else {
          Attention::score(scores, queries + warp_row * kStride,
                           key_tile(stage) + warp_key * kStride, p.qk_head_dim);
        }
        const bool masked = first + kN * kTileSize > min_visible || first < max_visible - p.window;
        attention.update_softmax(scores, p.scale * kLog2E, masked, p.window, [&](int m, int slot) {
          return visible_keys(row_of(m, slot)) - first;
        });
        attention.add_values(scores, value_tile(stage) + warp_key * kStride, warp_dim);
      });

  const auto has_second = [&](int channel) { return sizeof(T) == 2 || channel + 1 < warp_dim; };
  PM_UNROLL
  for (int m = 0; m < kM; ++m) {
    PM_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      const float row_sum = Tile::reduce_row(attention.row_sum[m][slot], Add{});
      const int row = row_of(m, slot);
      if (row >= rows) continue;
      if constexpr (Shape::kDecode) {
        const int64_t head = int64_t{item} * p.heads + kv_head * group + row;
        float* state = f.states + ((head * f.splits + split) * Shape::kKeyWarps + key_warp) *
                                      (dim + kSoftmaxStats);
        if (Tile::column(0) == 0 && first_channel == 0) {
          state[dim] = attention.row_max[m][slot];
          state[dim + 1] = row_sum;
        }
        attention.for_each_pair(m, slot, warp_dim, [&](int channel, float first, float second) {
          state[first_channel + channel] = first;
          if (has_second(channel)) state[first_channel + channel + 1] = second;
        });
      } else {
        const int64_t start = head_index(row) * dim + first_channel;
        const float inverse = 1 / row_sum;
        attention.for_each_pair(m, slot, warp_dim, [&](int channel, float first, float second) {
          if (sizeof(T) == 2) {
            static_cast<uint32_t*>(p.out)[(start + channel) / 2] =
                pack_pair(first * inverse, second * inverse, p.out_dtype);
          } else {
            store_element(p.out, start + channel, p.out_dtype, first * inverse);
            if (has_second(channel))
              store_element(p.out, start + channel + 1, p.out_dtype, second * inverse);
          }
        });
      }
    }
  }
}

// Each block merges the partial states of one head of one item.
PM_KERNEL(kMaxThreads) void merge_states_kernel(const FlashParams f) {
  static_assert(kMaxSplits * kMaxKeyWarps <= kMaxThreads);
  const AttentionProblem& p = f.problem;
  const Sequence sequence = decode_range(f, block_index() / p.heads).sequence;
  if (sequence.queries == 0) return;
  const int dim = p.v_head_dim, size = dim + kSoftmaxStats, thread = thread_index();
  const float* states = f.states + int64_t{block_index()} * f.splits * f.key_warps * size;
  const int count = splits_for(p, sequence.length, f.splits) * f.key_warps;
  float* factors = reinterpret_cast<float*>(shared_memory() + kReduceBytes);
  float* sums = factors + kMaxThreads;
  const float own_max = thread < count ? states[thread * size + dim] : -kInfinity;
  factors[thread] = fast_exp2(own_max - block_reduce(own_max, Max{}));
  const float row_sum =
      block_reduce(thread < count ? factors[thread] * states[thread * size + dim + 1] : 0, Add{});
  // Threads form teams with one thread per channel, and each team adds a share of the states.
  const int pass_dim = minimum(dim, kMaxThreads), teams = kMaxThreads / pass_dim;
  const int64_t start = (sequence.first_query * p.row_heads + block_index() % p.heads) * dim;
  for (int first = 0; first < dim; first += pass_dim) {
    const int channel = first + thread % pass_dim;
    const bool adds = thread < teams * pass_dim && channel < dim;
    float sum = 0;
    for (int i = thread / pass_dim; i < count && adds; i += teams)
      sum += factors[i] * states[i * size + channel];
    sums[thread] = sum;
    barrier();
    if (thread >= pass_dim || !adds) continue;
    for (int team = 1; team < teams; ++team) sum += sums[team * pass_dim + thread];
    store_element(p.out, start + channel, p.out_dtype, sum / row_sum);
  }
}

FlashParams plan(const AttentionProblem& p) {
  FlashParams f{};
  f.problem = p;
  f.decode_only = p.rows <= p.sequences;
  f.items = min64(p.rows, p.sequences);
  // A padded batch with several queries can have one-query sequences only if it has `lengths`.
  if (!f.decode_only && !p.paged() && !p.lengths) f.items = 0;
  const int64_t wanted = ceil_div(kDecodeBlocks, max64(int64_t{f.items} * p.kv_heads, 1));
  f.splits = splits_for(p, p.max_length, min64(wanted, kMaxSplits));
  return f;
}

template <class Mma, class Prefill, class Decode>
void launch_kernels(FlashParams f, void* stream) {
  const AttentionProblem& p = f.problem;
  f.key_warps = Decode::kKeyWarps;
  f.prefill_tiles =
      f.decode_only ? 0 : int64_t{p.rows} * p.group_size() / Prefill::kRows + p.sequences;
  launch(flash_kernel<Mma, Prefill>, int64_t{f.prefill_tiles} * p.kv_heads, Prefill::kThreads,
         Prefill::kBytes, stream, f);
  launch(flash_kernel<Mma, Decode>,
         ceil_div(p.group_size(), Decode::kRows) * f.items * f.splits * p.kv_heads,
         Decode::kThreads, Decode::kBytes, stream, f);
  launch(merge_states_kernel, int64_t{f.items} * p.heads, kMaxThreads,
         kReduceBytes + 2 * kMaxThreads * sizeof(float), stream, f);
}

template <class Mma, int kDim>
void launch_as(const FlashParams& f, void* stream) {
  launch_kernels<Mma, FlashShape<Mma, kDim, false>, FlashShape<Mma, kDim, true>>(f, stream);
}

}  // namespace

int64_t partial_state_floats(const AttentionProblem& p) {
  const FlashParams f = plan(p);
  return int64_t{f.items} * p.heads * f.splits * kMaxKeyWarps * (p.v_head_dim + kSoftmaxStats);
}

void launch_attention(const AttentionProblem& p, float* partial_states, void* stream) {
  FlashParams f = plan(p);
  f.states = partial_states;
  const int dim = max64(p.qk_head_dim, p.v_head_dim);
  with_mma_config(p.operand_dtype, [&](auto config) {
    using Mma = decltype(config);
    using T = typename Mma::T;
    if constexpr (kDType<T> != DType::kBFloat16) {  // caches are never bfloat16
      if (p.latent)
        return launch_kernels<Mma, LatentShape<Mma, false>, LatentShape<Mma, true>>(f, stream);
    }
    if constexpr (sizeof(T) == 2) {
      if (dim <= 64) return launch_as<Mma, 64>(f, stream);
    }
    dim <= 128 ? launch_as<Mma, 128>(f, stream) : launch_as<Mma, kMaxHeadDim>(f, stream);
  });
}

}  // namespace pm::gpu
