// The indexer of sparse attention. A cache block is a GEMM panel, as for attention's keys, and a
// query's heads are the rows. Heads are added in order, so a score has the same bits in any batch.
#include "common/key_selection.h"
#include "cpu/kernels/cache_blocks.h"
#include "cpu/kernels/flash_attention.h"

namespace pm::cpu::PM_ISA {
namespace {

AttentionProblem problem_of(const SelectKeysArgs& a) {
  AttentionProblem p{a.heads, /*kv_heads=*/1, a.cache, /*values=*/{}, /*scale=*/1, nullptr};
  p.q = {static_cast<const float*>(a.q), a.heads * a.cache.head_dim};
  p.k = {static_cast<const float*>(a.k), a.cache.head_dim};
  p.rope = a.batch.rope;
  p.rope_pairs = a.batch.rope_pairs;
  return p;
}

struct Query {
  int64_t row, visible;
  const int32_t* blocks;
};

struct Workspace {
  Workspace(Arena& arena, const SelectKeysArgs& a)
      : passes(a),
        writer(arena, problem_of(a), a.batch.sequences, 0, a.batch.tokens, 0),
        queries(arena.alloc<Query>(a.batch.tokens)),
        ranks(arena.alloc<int32_t>(passes.rows * passes.stride)) {}

  ScorePasses passes;
  FlashAttention writer;
  Query* queries;
  int32_t* ranks;
};

struct Scratch {
  Scratch(Arena& arena, const SelectKeysArgs& a)
      : heads(arena.alloc<float>(a.heads * a.cache.head_dim)),
        products(arena.alloc<float>(kMaxTileRows * kCacheBlockTokens)) {}
  float *heads, *products;
};

// Maps scores to integers in the same order, with -0 equal to 0 and NaN above all.
PM_INLINE Ints to_ranks(Floats scores) {
  const Ints magnitudes = Ints(abs(scores));
  return scores != scores ? INT32_MAX - Ints{} : scores < 0 ? -magnitudes : magnitudes;
}

// Writes the ranks of a block's keys. Those past `keys` get the lowest.
void score_block(const SelectKeysArgs& a, const float* weights, const char* block, int64_t keys,
                 const char* next_block, const Scratch& s, int32_t* ranks) {
  constexpr int kVectors = kCacheBlockTokens / kLanes;
  const KvCache& cache = a.cache;
  TileGemm gemm{};
  gemm.panel = block;
  gemm.step_bytes = kCacheBlockTokens * token_bytes(cache) / cache.head_dim;
  gemm.words = cache.head_dim;
  gemm.columns = gemm.out_stride = kCacheBlockTokens;
  gemm.out = s.products;
  const int64_t quarter = block_bytes(cache) / Prefetcher::kStreams;
  const char* const next[] = {next_block, next_block + quarter, next_block + 2 * quarter,
                              next_block + 3 * quarter};
  Floats scores[kVectors] = {};
  for (int64_t first = 0; first < a.heads; first += kMaxTileRows) {
    gemm.rows = min64(kMaxTileRows, a.heads - first);
    for (int r = 0; r < gemm.rows; ++r)
      gemm.x[r] = reinterpret_cast<const char*>(s.heads + (first + r) * cache.head_dim);
    const int64_t bursts = tile_bursts<Float32Traits>(gemm.rows, gemm.columns, gemm.words);
    gemm_cache_block(cache.quant_mode, cache.dtype, gemm, {next, 0, first ? 0 : quarter, bursts});
    for (int r = 0; r < gemm.rows; ++r) {
      PM_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats relu = max(Floats{}, load(s.products + r * kCacheBlockTokens + v * kLanes));
        scores[v] = fma(relu, splat(weights[first + r]), scores[v]);
      }
    }
  }
  for (int v = 0; v < kVectors; ++v) {
    // A scale is never negative, so it may follow the ReLU.
    if (is_quantized(cache)) scores[v] *= load(scales_of(cache, block) + v * kLanes);
    store(ranks + v * kLanes, to_ranks(scores[v]));
  }
  for (int64_t key = keys; key < kCacheBlockTokens; ++key) ranks[key] = INT32_MIN;
}

void score_blocks(const SelectKeysArgs& a, const Query& query, int64_t begin, int64_t end,
                  const Scratch& s, int32_t* ranks) {
  const AttentionProblem p = problem_of(a);
  for (int64_t head = 0; head < a.heads; ++head)
    prepare_head(p, {}, p.q, query.row, head, 1, s.heads + head * a.cache.head_dim);
  const auto block = [&](int64_t index) {
    return static_cast<const char*>(a.cache.data) + query.blocks[index] * block_bytes(a.cache);
  };
  for (int64_t i = begin; i < end; ++i) {
    const int64_t first_key = i * kCacheBlockTokens;
    score_block(a, a.weights + query.row * a.heads, block(i), query.visible - first_key,
                block(min64(i + 1, end - 1)), s, ranks + first_key);
  }
}

// `ranks` must be padded to whole vectors.
int64_t count_above(const int32_t* ranks, int64_t count, int32_t bound) {
  Ints above{};
  for (int64_t i = 0; i < count; i += kLanes) above -= load<Ints>(ranks + i) > bound;
  return reduce(above, [](Ints a, Ints b) { return a + b; });
}

// Bisects for the lowest rank that is taken, as a count is a pass of whole vectors.
void select_best(const int32_t* ranks, int64_t count, int64_t top_k, int32_t* selected) {
  // More than top_k ranks are above `low`, and `taken`, which is at most top_k, are above `high`.
  int64_t low = INT32_MIN, high = INT32_MAX, taken = 0;
  while (high - low > 1 && taken < top_k) {
    const int64_t middle = low + (high - low) / 2, above = count_above(ranks, count, middle);
    if (above > top_k) {
      low = middle;
    } else {
      high = middle;
      taken = above;
    }
  }
  for (int64_t key = 0, found = 0, ties = top_k - taken; found < top_k; ++key) {
    selected[found] = key;
    found += (ranks[key] > high) | (ranks[key] == high && ties-- > 0);
  }
}

void run_pass(const SelectKeysArgs& a, const Query* queries, int64_t count, int32_t* ranks) {
  constexpr int64_t kTasksPerThread = 8, kMinTaskBlocks = 4;
  int64_t blocks = 0;
  for (int64_t i = 0; i < count; ++i)
    blocks = max64(blocks, ceil_div(queries[i].visible, kCacheBlockTokens));
  const int64_t stride = blocks * kCacheBlockTokens;
  const int64_t task_blocks =
      max64(ceil_div(blocks, ceil_div(kTasksPerThread * thread_count(), count)), kMinTaskBlocks);
  const int64_t splits = ceil_div(blocks, task_blocks);
  parallel_for(count * splits, bytes_of<Scratch>(a), [&](int64_t task, char* scratch) {
    const Query& query = queries[task / splits];
    const int64_t begin = task % splits * task_blocks;
    const int64_t end = min64(begin + task_blocks, ceil_div(query.visible, kCacheBlockTokens));
    if (begin >= end) return;
    score_blocks(a, query, begin, end, lay_out<Scratch>(scratch, a),
                 ranks + task / splits * stride);
  });
  parallel_for(count, 0, [&](int64_t i, char*) {
    select_best(ranks + i * stride, queries[i].visible, a.top_k,
                a.selected + queries[i].row * a.top_k);
  });
}

}  // namespace

size_t workspace_bytes(const SelectKeysArgs& a) { return bytes_of<Workspace>(a); }

void run(const SelectKeysArgs& a, void* memory, void*) {
  const auto w = lay_out<Workspace>(memory, a);
  list_sequences(a.batch, w.writer.sequences());
  if (a.batch.tokens == 0) return;
  w.writer.write_caches(problem_of(a));
  int64_t scored = 0;
  for (int64_t s = 0; s < a.batch.sequences; ++s) {
    const Sequence& sequence = w.writer.sequences()[s];
    for (int64_t i = 0; i < sequence.queries; ++i) {
      const int64_t row = sequence.first_query + i;
      const int64_t visible = sequence.length - sequence.queries + i + 1;
      if (visible > a.top_k) {
        w.queries[scored++] = {row, visible, sequence.blocks};
        continue;
      }
      int32_t* selected = a.selected + row * a.top_k;
      for (int32_t key = 0; key < a.top_k; ++key) selected[key] = key < visible ? key : -1;
    }
  }
  for (int64_t first = 0; first < scored; first += w.passes.rows)
    run_pass(a, w.queries + first, min64(w.passes.rows, scored - first), w.ranks);
}

}  // namespace pm::cpu::PM_ISA
