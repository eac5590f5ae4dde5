// Flash attention. A tile's rows are (query, head) pairs that share a KV head, so grouped heads
// read their keys once.
//
// In prefill each warp has rows of its own. In decode there are few rows, so blocks and warps
// divide the keys instead, and leave softmax states that a second kernel merges.
#include "gpu/attention_problem.h"
#include "gpu/warp_attention.h"

namespace pm::gpu {
namespace {

// Decode is split until there are about this many blocks, a few for each multiprocessor.
constexpr int64_t kDecodeBlocks = 512;
constexpr int64_t kMaxSplits = 64;

// The largest tiles that leave room for two stages, or for one if the rows are very wide.
template <class T, int kHeadWidth, bool kIsDecode>
struct FlashShape {
  static constexpr bool kDecode = kIsDecode, kLatent = false;
  static constexpr int kWidth = kHeadWidth, kWarpValues = kWidth, kChannelWarps = 1;
  static constexpr int kRowBytes = kWidth * sizeof(T) + sizeof(Chunk);
  static constexpr int kRoom = kSharedBytes / kRowBytes;  // in rows
  static constexpr int kKeyWarps = !kDecode ? 1 : kRoom >= 272 ? 4 : kRoom >= 144 ? 2 : 1;
  static constexpr int kRowWarps = kDecode ? 1 : kRoom >= 128 ? 4 : kRoom >= 96 ? 2 : 1;
  // Two row tiles a warp halve the reads of shared memory, if their sums fit the registers.
  static constexpr int kM =
      !kDecode && sizeof(T) == 2 && kWidth <= 128 && kRoom >= 256 && kLanes == 32 ? 2 : 1;
  static constexpr int kRows = kRowWarps * kM * kTileSide;
  static constexpr int kN = kDecode ? 1 : kRoom >= kRows + 256 ? 4 : kRoom >= kRows + 128 ? 2 : 1;
  static constexpr int kKeys = kKeyWarps * kN * kTileSide,
                       kThreads = kRowWarps * kKeyWarps * kLanes;
  // Prefill keeps to two stages so that a second block fits beside it. A lone warp has too few
  // registers to hold a tile on its way in while it multiplies another.
  static constexpr int kUsefulStages = !kAsyncCopies && kThreads == kLanes ? 1 : kDecode ? 3 : 2;
  static constexpr int kStages =
      min64(stage_count(2 * kKeys * kRowBytes, kRows* kRowBytes), kUsefulStages);
  static constexpr int kBytes = (kRows + kStages * 2 * kKeys) * kRowBytes;
  static_assert(kCacheBlockTokens % kKeys == 0, "a tile of keys must lie in one cache block");
};

// A latent's sums do not fit one warp's registers, so the warps divide the channels. The keys' tile
// serves as the values' too.
template <class T, bool kIsDecode>
struct LatentShape {
  static constexpr bool kDecode = kIsDecode, kLatent = true;
  static constexpr int kChannelWarps = 4, kKeyWarps = 1, kRowWarps = 1,
                       kThreads = kChannelWarps * kLanes;
  static constexpr int kWidth = kMaxLatentKeyWidth, kWarpValues = kMaxLatentWidth / kChannelWarps;
  static constexpr int kM = 1, kN = 1, kRows = kTileSide, kKeys = kTileSide;
  static constexpr int kStageBytes = kKeys * (kWidth * sizeof(T) + sizeof(Chunk));
  static constexpr int kExchangeBytes = kChannelWarps * kRows * kKeys * sizeof(float);
  static constexpr int kStages = stage_count(kStageBytes, kExchangeBytes);
  static constexpr int kBytes = kStages * kStageBytes + kExchangeBytes;
};

// A partial state is a head's unnormalised output, then its peak score and its sum of weights.
constexpr int kStateExtra = 2, kMaxKeyWarps = 4;

struct Flash {
  AttentionProblem problem;
  // Decode takes each row as an item if there are few; else, each sequence that has one query.
  bool rows_are_items;
  int32_t items, splits, key_warps;
  float* states;  // [items, heads, splits, key_warps]
  int32_t prefill_tiles;
};

// The queries that a block attends for. `sequence.length` counts the keys of the last of them.
struct Work {
  int s;
  Sequence sequence;
};

// The grid is sized for the longest sequence there could be. A shorter one uses fewer of its
// splits.
PM_HOST_DEVICE int splits_for(const AttentionProblem& p, int64_t length, int64_t most) {
  return max64(min64(most, ceil_div(min64(length, p.window), 2 * kCacheBlockTokens)), 1);
}

PM_DEVICE Work decode_work(const Flash& f, int item) {
  const AttentionProblem& p = f.problem;
  const int s = f.rows_are_items ? p.sequence_of(item) : item;
  Sequence sequence = p.sequence(s);
  if (f.rows_are_items) {
    const int64_t later_queries = sequence.first_query + sequence.queries - 1 - item;
    sequence.queries = item >= sequence.first_query && later_queries >= 0;
    sequence.first_query = item;
    if (p.causal && sequence.queries) sequence.length -= later_queries;
  }
  if (sequence.queries != 1) sequence.queries = 0;
  return {s, sequence};
}

template <class Math, class Shape>
PM_KERNEL(Shape::kThreads)
void flash_kernel(const Flash f) {
  using T = typename Math::T;
  using Tile = typename Math::Tile;
  using QueryCopy = TileCopy<T, Shape::kRows, Shape::kWidth, Shape::kThreads>;
  using KeyCopy = TileCopy<T, Shape::kKeys, Shape::kWidth, Shape::kThreads>;
  constexpr int kM = Shape::kM, kN = Shape::kN;
  constexpr bool kMayBeCoded = kDType<T> != DType::kBFloat16;  // no cache is
  constexpr int kStride = KeyCopy::kStride, kSlots = Tile::kRowSlots;
  const AttentionProblem& p = f.problem;
  const int group = p.group_size(), kv_head = block_index() % p.kv_heads;
  int index = block_index() / p.kv_heads;

  Work work;
  int first_row, split = 0, item = 0;
  if constexpr (Shape::kDecode) {
    const int row_tiles = ceil_div(group, Shape::kRows);
    first_row = index % row_tiles * Shape::kRows;
    split = index / row_tiles % f.splits;
    item = index / row_tiles / f.splits;
    work = decode_work(f, item);
  } else {
    // Last tiles first: they see the most keys, and should not be left running alone.
    const Slot slot = find_slot(f.prefill_tiles - 1 - index, p.sequences, [&](int s) {
      const int64_t queries = p.sequence(s).queries;
      return queries > 1 ? ceil_div(queries * group, Shape::kRows) : 0;
    });
    if (slot.segment < 0) return;
    work = {slot.segment, p.sequence(slot.segment)};
    first_row = slot.item * Shape::kRows;
  }
  const Sequence sequence = work.sequence;
  const int splits = Shape::kDecode ? splits_for(p, sequence.length, f.splits) : 1;
  if (sequence.queries == 0 || split >= splits) return;
  const int rows = sequence.queries * group;
  const auto visible_keys = [&](int row) {
    return p.causal ? sequence.length - sequence.queries + 1 + minimum(row, rows - 1) / group
                    : sequence.length;
  };
  const auto head_index = [&](int row) {
    return (sequence.first_query + row / group) * p.heads + kv_head * group + row % group;
  };
  const int end_key = visible_keys(first_row + Shape::kRows - 1);
  const int key_tiles = ceil_div(end_key, Shape::kKeys);
  const int skipped_tiles = max64(visible_keys(first_row) - p.window, 0) / Shape::kKeys;
  const int split_tiles = ceil_div(key_tiles - skipped_tiles, splits);
  const int first_tile = skipped_tiles + split * split_tiles;

  T* const queries = reinterpret_cast<T*>(shared_memory());
  const auto key_tile = [&](int stage) {
    return queries + (Shape::kLatent ? stage * KeyCopy::kElements
                                     : QueryCopy::kElements + stage * 2 * KeyCopy::kElements);
  };
  const int first_channel = Shape::kLatent ? warp_index() * Shape::kWarpValues : 0;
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
  [[maybe_unused]] SplitScorer<Math, Shape::kChannelWarps, Shape::kWidth, kStride> scorer;
  if constexpr (Shape::kLatent) {
    commit_copies();
    wait_for_copies<0>();
    barrier();
    scorer.load(queries);
    barrier();  // the first keys take the queries' place
  }

  const int warp_row = Shape::kRowWarps > 1 ? warp_index() * kM * kTileSide : 0;
  const int key_warp = Shape::kKeyWarps > 1 ? warp_index() : 0,
            warp_key = key_warp * kN * kTileSide;
  const int width = p.v_head_dim, warp_width = width - first_channel;
  const int fewest_visible = visible_keys(first_row + warp_row);
  const int most_visible = visible_keys(first_row + warp_row + kM * kTileSide - 1);
  const auto row_of = [&](int m, int slot) {
    return first_row + warp_row + m * kTileSide + Tile::slot_row(slot);
  };

  using Attention = WarpAttention<Math, kM, kN, Shape::kWarpValues, kStride>;
  Attention attention;
  KeyCopy key_copy, value_copy;
  run_pipeline<Shape::kStages>(
      minimum(split_tiles, key_tiles - first_tile),
      [&](int step, int stage) {
        // Keys past the end arrive as zeros, whatever the cache holds there.
        const int first = (first_tile + step) * Shape::kKeys;
        const int64_t base = p.key_index(work.s, sequence, first, kv_head);
        const auto start = [&](int pass, int width) {
          const int key = KeyCopy::row(pass);
          return base >= 0 && key < end_key - first ? (base + key * p.key_step()) * width : -1;
        };
        const auto fetch = [&](KeyCopy& copy, T* tile, Source source, int width) {
          if (kMayBeCoded && source.quant_mode != KvQuantMode::kNone) {
            expand_keys<T, Shape::kKeys, Shape::kWidth, Shape::kThreads>(tile, source, width, base,
                                                                         end_key - first);
            copy = KeyCopy{};  // or its registers would count as in use for the whole loop
          } else {
            copy.start(tile, source, width, [&](int pass) { return start(pass, width); });
          }
        };
        fetch(key_copy, key_tile(stage), p.k, p.qk_head_dim);
        if constexpr (!Shape::kLatent) fetch(value_copy, value_tile(stage), p.v, width);
      },
      [&](int stage) {
        if (!kMayBeCoded || p.k.quant_mode == KvQuantMode::kNone) key_copy.finish(key_tile(stage));
        if constexpr (!Shape::kLatent) {
          if (!kMayBeCoded || p.v.quant_mode == KvQuantMode::kNone)
            value_copy.finish(value_tile(stage));
        }
      },
      [&](int step, int stage) {
        const int first = (first_tile + step) * Shape::kKeys + warp_key;
        if (first >= most_visible) return;
        typename Attention::Scores scores = {};
        if constexpr (Shape::kLatent) {
          scorer.score(scores[0], key_tile(stage),
                       reinterpret_cast<float*>(key_tile(Shape::kStages)));
        } else {
          Attention::score(scores, queries + warp_row * kStride,
                           key_tile(stage) + warp_key * kStride, p.qk_head_dim);
        }
        const bool masked =
            first + kN * kTileSide > fewest_visible || first < most_visible - p.window;
        attention.weigh(scores, p.scale * kLog2E, masked, p.window,
                        [&](int m, int slot) { return visible_keys(row_of(m, slot)) - first; });
        attention.add_values(scores, value_tile(stage) + warp_key * kStride, warp_width);
      });

  const auto has_second = [&](int channel) { return sizeof(T) == 2 || channel + 1 < warp_width; };
  PM_UNROLL
  for (int m = 0; m < kM; ++m) {
    PM_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      const float total = Tile::across_row(attention.total[m][slot], Add{});
      const int row = row_of(m, slot);
      if (row >= rows) continue;
      if constexpr (Shape::kDecode) {
        const int64_t head = int64_t{item} * p.heads + kv_head * group + row;
        float* state = f.states + ((head * f.splits + split) * Shape::kKeyWarps + key_warp) *
                                      (width + kStateExtra);
        if (Tile::column(0) == 0 && first_channel == 0) {
          state[width] = attention.peak[m][slot];
          state[width + 1] = total;
        }
        attention.for_each_pair(m, slot, warp_width, [&](int channel, float first, float second) {
          state[first_channel + channel] = first;
          if (has_second(channel)) state[first_channel + channel + 1] = second;
        });
      } else {
        const int64_t start = head_index(row) * width + first_channel;
        const float inverse = 1 / total;
        attention.for_each_pair(m, slot, warp_width, [&](int channel, float first, float second) {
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

// A block for each head of each item.
PM_KERNEL(kMaxThreads) void merge_states_kernel(const Flash f) {
  static_assert(kMaxSplits * kMaxKeyWarps <= kMaxThreads);
  const AttentionProblem& p = f.problem;
  const Sequence sequence = decode_work(f, block_index() / p.heads).sequence;
  if (sequence.queries == 0) return;
  const int width = p.v_head_dim, size = width + kStateExtra, own = thread_index();
  const float* states = f.states + int64_t{block_index()} * f.splits * f.key_warps * size;
  const int count = splits_for(p, sequence.length, f.splits) * f.key_warps;
  float* factors = reinterpret_cast<float*>(shared_memory() + kReduceBytes);
  float* sums = factors + kMaxThreads;
  const float peak = own < count ? states[own * size + width] : -kInfinity;
  factors[own] = fast_exp2(peak - block_reduce(peak, Max{}));
  const float total =
      block_reduce(own < count ? factors[own] * states[own * size + width + 1] : 0, Add{});
  // As many teams as fit each add a share of the states, a thread for each channel of a pass.
  const int pass_width = minimum(width, kMaxThreads), teams = kMaxThreads / pass_width;
  const int64_t start = (sequence.first_query * p.heads + block_index() % p.heads) * width;
  for (int first = 0; first < width; first += pass_width) {
    const int channel = first + own % pass_width;
    const bool adds = own < teams * pass_width && channel < width;
    float sum = 0;
    for (int i = own / pass_width; i < count && adds; i += teams)
      sum += factors[i] * states[i * size + channel];
    sums[own] = sum;
    barrier();
    if (own >= pass_width || !adds) continue;
    for (int team = 1; team < teams; ++team) sum += sums[team * pass_width + own];
    store_element(p.out, start + channel, p.out_dtype, sum / total);
  }
}

Flash plan(const AttentionProblem& p) {
  Flash f{};
  f.problem = p;
  f.rows_are_items = p.rows <= p.sequences;
  f.items = min64(p.rows, p.sequences);
  // A padded batch with several queries has sequences of one only if its lengths say so.
  if (!f.rows_are_items && !p.paged() && !p.lengths) f.items = 0;
  const int64_t wanted = ceil_div(kDecodeBlocks, max64(int64_t{f.items} * p.kv_heads, 1));
  f.splits = splits_for(p, p.max_length, min64(wanted, kMaxSplits));
  return f;
}

template <class Math, class Prefill, class Decode>
void launch_shapes(Flash f, void* stream) {
  const AttentionProblem& p = f.problem;
  f.key_warps = Decode::kKeyWarps;
  f.prefill_tiles =
      f.rows_are_items ? 0 : int64_t{p.rows} * p.group_size() / Prefill::kRows + p.sequences;
  launch(flash_kernel<Math, Prefill>, int64_t{f.prefill_tiles} * p.kv_heads, Prefill::kThreads,
         Prefill::kBytes, stream, f);
  launch(flash_kernel<Math, Decode>,
         ceil_div(p.group_size(), Decode::kRows) * f.items * f.splits * p.kv_heads,
         Decode::kThreads, Decode::kBytes, stream, f);
  launch(merge_states_kernel, int64_t{f.items} * p.heads, kMaxThreads,
         kReduceBytes + 2 * kMaxThreads * sizeof(float), stream, f);
}

template <class Math, int kWidth, class T = typename Math::T>
void launch_as(const Flash& f, void* stream) {
  launch_shapes<Math, FlashShape<T, kWidth, false>, FlashShape<T, kWidth, true>>(f, stream);
}

}  // namespace

int64_t partial_state_floats(const AttentionProblem& p) {
  const Flash f = plan(p);
  return int64_t{f.items} * p.heads * f.splits * kMaxKeyWarps * (p.v_head_dim + kStateExtra);
}

void launch_attention(const AttentionProblem& p, float* partial_states, void* stream) {
  Flash f = plan(p);
  f.states = partial_states;
  const int width = max64(p.qk_head_dim, p.v_head_dim);
  with_arithmetic(p.operand_dtype, [&](auto math) {
    using Math = decltype(math);
    using T = typename Math::T;
    if constexpr (kDType<T> != DType::kBFloat16) {  // no cache is
      if (p.latent)
        return launch_shapes<Math, LatentShape<T, false>, LatentShape<T, true>>(f, stream);
    }
    if constexpr (sizeof(T) == 2) {
      if (width <= 64) return launch_as<Math, 64>(f, stream);
    }
    width <= 128 ? launch_as<Math, 128>(f, stream) : launch_as<Math, kMaxHeadWidth>(f, stream);
  });
}

}  // namespace pm::gpu
