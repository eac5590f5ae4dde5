// The attention ops. Each checks its indices and passes a list of sequences to FlashAttention.
#include "cpu/kernels/flash_attention.h"

namespace pm::cpu::PM_ISA {
namespace {

Rows rows(const void* data, int64_t stride) { return {static_cast<const float*>(data), stride}; }

template <class Args>
AttentionProblem paged_problem(const Args& a, int64_t kv_heads, KvCache keys, KvCache values) {
  AttentionProblem p{a.heads, kv_heads, keys, values, a.scale, static_cast<float*>(a.out)};
  p.rope = a.batch.rope;
  p.rope_pairs = a.batch.rope_pairs;
  return p;
}

AttentionProblem problem_of(const PagedAttentionArgs& a) {
  AttentionProblem p = paged_problem(a, a.kv_heads, a.keys, a.values);
  const int64_t new_heads = a.read_only ? 0 : a.kv_heads;
  p.q = rows(a.qkv, (a.heads + new_heads) * a.keys.head_dim + new_heads * a.values.head_dim);
  p.k = {p.q.data + a.heads * a.keys.head_dim, p.q.stride};
  p.v = {p.k.data + new_heads * a.keys.head_dim, p.q.stride};
  p.window = a.window;
  p.sinks = a.sinks;
  p.read_only = a.read_only;
  return p;
}

AttentionProblem problem_of(const LatentAttentionArgs& a) {
  const KvCache values{nullptr, a.cache.dtype, a.latent_dim, a.cache.quant_mode};
  AttentionProblem p = paged_problem(a, /*kv_heads=*/1, a.cache, values);
  p.k = rows(a.k_rope, a.cache.head_dim - a.latent_dim);
  p.q = rows(a.q_rope, a.heads * p.k.stride);
  p.latent_dim = a.latent_dim;
  p.q_latent = rows(a.q_latent, a.heads * a.latent_dim);
  p.k_latent = rows(a.latent, a.latent_dim);
  p.sparse = a.selected;
  return p;
}

void attend_paged(const AttentionProblem& problem, const PagedBatch& b, void* memory) {
  const auto attention = lay_out<FlashAttention>(memory, problem, b);
  list_sequences(b, attention.sequences());
  if (b.tokens > 0) attention.run(problem);
}

// The batch's sequences only write the cache. Each query follows as a sequence of its own.
struct SparseAttention : FlashAttention {
  // More queries than this keep the threads busy unsplit, and need no room for spans' states.
  static constexpr int64_t kMaxSplitQueries = 64;

  SparseAttention(Arena& arena, const LatentAttentionArgs& a)
      : FlashAttention(arena, problem_of(a), a.batch.sequences + a.batch.tokens, a.batch.tokens,
                       a.batch.tokens, a.batch.tokens > kMaxSplitQueries ? 0 : a.top_k) {}
};

void attend_selected(const LatentAttentionArgs& a, void* memory) {
  const auto attention = lay_out<SparseAttention>(memory, a);
  Sequence *sequences = attention.sequences(), *queries = sequences + a.batch.sequences;
  list_sequences(a.batch, sequences);
  if (a.batch.tokens == 0) return;
  for (Sequence* s = sequences; s < queries; ++s) {
    for (int64_t i = 0; i < s->queries; ++i) {
      const int64_t row = s->first_query + i, visible = s->length - s->queries + i + 1;
      queries[row] = {row, 1, 0, 0, min64(visible, a.top_k), s->blocks, a.selected + row * a.top_k};
      check_indices("selected", queries[row].selected, queries[row].length, 0, visible);
    }
    s->queries = 0;
  }
  attention.run(problem_of(a));
}

// Padded attention first builds a temporary float32 cache, unless each key would be read only once.
struct PaddedWorkspace {
  PaddedWorkspace(Arena& arena, const AttentionArgs& a)
      : max_seq_blocks(ceil_div(a.keys, kCacheBlockTokens)),
        block_tables(arena.alloc<int32_t>(a.batch * max_seq_blocks)),
        problem{a.heads,
                a.kv_heads,
                {nullptr, DType::kFloat32, a.qk_head_dim, KvQuantMode::kNone},
                {nullptr, DType::kFloat32, a.v_head_dim, KvQuantMode::kNone},
                a.scale,
                static_cast<float*>(a.out),
                rows(a.q, a.heads * a.qk_head_dim),
                rows(a.k, a.kv_heads * a.qk_head_dim),
                rows(a.v, a.kv_heads * a.v_head_dim)},
        attention(arena, problem, a.batch, a.batch * a.queries, a.batch * a.keys, a.keys) {
    problem.causal = a.causal;
    problem.uncached = a.queries <= queries_per_job(problem);
    const int64_t slots =
        problem.uncached ? 0 : a.batch * round_up(a.keys, kCacheBlockTokens) * a.kv_heads;
    problem.keys.data = arena.alloc<float>(slots * a.qk_head_dim);
    problem.values.data = arena.alloc<float>(slots * a.v_head_dim);
  }

  int64_t max_seq_blocks;
  int32_t* block_tables;
  AttentionProblem problem;
  FlashAttention attention;
};

// The CPU keeps the absorbed form, so that a token's bits do not depend on which op computed it.
struct AbsorbedWorkspace {
  AbsorbedWorkspace(Arena& arena, const ExpandedAttentionArgs& a) : attention(a.attention) {
    const int64_t rows = attention.batch.tokens * attention.heads;
    const auto head_linear = [&](const void* x, const Weight& weight, void* out) {
      return MatmulArgs{attention.dtype, x,   rows, weight,           nullptr, nullptr, nullptr, {},
                        attention.dtype, out, rows, /*per_head=*/true};
    };
    queries =
        head_linear(attention.q_latent, a.key_up, arena.alloc<float>(rows * attention.latent_dim));
    attention.q_latent = queries.out;
    attention.out = arena.alloc<float>(rows * attention.latent_dim);
    values = head_linear(attention.out, a.value_up, a.attention.out);
    memory = arena.alloc<char>(max64(workspace_bytes(attention),
                                     max64(workspace_bytes(queries), workspace_bytes(values))));
  }

  LatentAttentionArgs attention;
  MatmulArgs queries, values;
  void* memory;
};

}  // namespace

void list_sequences(const PagedBatch& b, Sequence* sequences) {
  check_query_starts(b.query_starts, b.sequences, b.tokens);
  for (int64_t s = 0; s < b.sequences && b.tokens > 0; ++s) {
    const int64_t first = b.query_starts[s], count = b.query_starts[s + 1] - first;
    const int32_t* blocks = b.block_tables + s * b.max_seq_blocks;
    check_indices("lengths", b.lengths + s, 1, count, b.max_seq_blocks * kCacheBlockTokens + 1);
    check_indices("block_tables", blocks, ceil_div(b.lengths[s], kCacheBlockTokens), 0, b.blocks);
    sequences[s] = {first, count, first, count, b.lengths[s], blocks};
  }
}

size_t workspace_bytes(const PagedAttentionArgs& a) {
  return bytes_of<FlashAttention>(problem_of(a), a.batch);
}

void run(const PagedAttentionArgs& a, void* memory, void*) {
  attend_paged(problem_of(a), a.batch, memory);
}

size_t workspace_bytes(const LatentAttentionArgs& a) {
  if (a.selected) return bytes_of<SparseAttention>(a);
  return bytes_of<FlashAttention>(problem_of(a), a.batch);
}

void run(const LatentAttentionArgs& a, void* memory, void*) {
  if (a.selected) return attend_selected(a, memory);
  attend_paged(problem_of(a), a.batch, memory);
}

size_t workspace_bytes(const ExpandedAttentionArgs& a) { return bytes_of<AbsorbedWorkspace>(a); }

void run(const ExpandedAttentionArgs& a, void* memory, void*) {
  const auto w = lay_out<AbsorbedWorkspace>(memory, a);
  const PagedBatch& b = a.attention.batch;
  int64_t blocks = 0;
  for (int64_t s = 0; s < b.sequences; ++s) {
    if (b.query_starts[s] < b.query_starts[s + 1])
      blocks += ceil_div(b.lengths[s], kCacheBlockTokens);
  }
  if (blocks > a.max_blocks)
    fail("lengths need %" PRId64 " blocks, but max_blocks is %" PRId64, blocks, a.max_blocks);
  run(w.queries, w.memory, nullptr);
  run(w.attention, w.memory, nullptr);
  run(w.values, w.memory, nullptr);
}

size_t workspace_bytes(const AttentionArgs& a) { return bytes_of<PaddedWorkspace>(a); }

void run(const AttentionArgs& a, void* memory, void*) {
  if (a.lengths) check_indices("lengths", a.lengths, a.batch, 0, a.keys + 1);
  if (a.batch * a.queries == 0) return;
  const auto w = lay_out<PaddedWorkspace>(memory, a);
  for (int64_t block = 0; block < a.batch * w.max_seq_blocks; ++block)
    w.block_tables[block] = block;
  const int64_t out_stride = a.heads * a.v_head_dim;
  for (int64_t b = 0; b < a.batch; ++b) {
    const int64_t length = a.lengths ? a.lengths[b] : a.keys;
    const int64_t queries = a.causal || length == 0 ? min64(a.queries, length) : a.queries;
    const int64_t first_query = b * a.queries + (a.left_padded ? a.queries - queries : 0);
    const int64_t first_key = b * a.keys + (a.left_padded ? a.keys - length : 0);
    const int64_t first_padding = b * a.queries + (a.left_padded ? 0 : queries);
    std::memset(w.problem.out + first_padding * out_stride, 0,
                (a.queries - queries) * out_stride * sizeof(float));
    w.attention.sequences()[b] = {first_query, queries,
                                  first_key,   w.problem.uncached ? 0 : length,
                                  length,      w.block_tables + b * w.max_seq_blocks};
  }
  w.attention.run(w.problem);
}

}  // namespace pm::cpu::PM_ISA
