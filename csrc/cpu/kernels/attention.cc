// The attention ops, each described to the Attender as a list of sequences.
#include "common/entry_points.h"
#include "cpu/kernels/flash_attention.h"

namespace pm::cpu::PM_ISA {
namespace {

Rows rows(const void* data, int64_t stride) { return {static_cast<const float*>(data), stride}; }

AttentionProblem describe(const PagedAttentionArgs& a) {
  const float* q = static_cast<const float*>(a.qkv);
  const int64_t k = a.heads * a.keys.head_dim, v = k + a.kv_heads * a.keys.head_dim;
  const int64_t stride = v + a.kv_heads * a.values.head_dim;
  return {{q, stride}, {q + k, stride}, {q + v, stride},
          a.heads,     a.kv_heads,      a.keys,
          a.values,    a.batch.rope,    a.batch.rope_pairs,
          a.scale,     /*causal=*/true, static_cast<float*>(a.out),
          a.window};
}

AttentionProblem describe(const LatentAttentionArgs& a) {
  const int64_t rope_width = a.cache.head_dim - a.latent_dim;
  return {rows(a.q_rope, a.heads * rope_width),
          rows(a.k_rope, rope_width),
          /*v=*/{},
          a.heads,
          /*kv_heads=*/1,
          a.cache,
          {nullptr, a.cache.dtype, a.latent_dim, a.cache.quant_mode},
          a.batch.rope,
          a.batch.rope_pairs,
          a.scale,
          /*causal=*/true,
          static_cast<float*>(a.out),
          /*window=*/0,
          a.latent_dim,
          rows(a.q_latent, a.heads * a.latent_dim),
          rows(a.latent, a.latent_dim)};
}

struct PagedWorkspace {
  PagedWorkspace(Arena& arena, const AttentionProblem& problem, const PagedBatch& b)
      : attender(arena, problem, b.sequences, b.tokens, b.tokens,
                 b.max_seq_blocks * kCacheBlockTokens) {}
  Attender attender;
};

void attend_paged(const AttentionProblem& problem, const PagedBatch& b, void* memory) {
  check_offsets("query_starts", b.query_starts, b.sequences, b.tokens);
  if (b.query_starts[b.sequences] != b.tokens) {
    fail("query_starts must end at the %" PRId64 " rows given, got %d", b.tokens,
         b.query_starts[b.sequences]);
  }
  if (b.tokens == 0) return;
  const Attender attender = lay_out<PagedWorkspace>(memory, problem, b).attender;
  for (int64_t s = 0; s < b.sequences; ++s) {
    const int64_t first = b.query_starts[s], count = b.query_starts[s + 1] - first;
    const int32_t* blocks = b.block_tables + s * b.max_seq_blocks;
    check_indices("lengths", b.lengths + s, 1, count, b.max_seq_blocks * kCacheBlockTokens + 1);
    check_indices("block_tables", blocks, ceil_div(b.lengths[s], kCacheBlockTokens), 0, b.blocks);
    attender.sequences()[s] = {first, count, first, count, b.lengths[s], blocks};
  }
  attender.run(problem);
}

// The plain form fills a float32 cache of its own, unless each key would be read from it only once.
struct PlainWorkspace {
  PlainWorkspace(Arena& arena, const AttentionArgs& a)
      : max_seq_blocks(ceil_div(a.keys, kCacheBlockTokens)),
        block_tables(arena.alloc<int32_t>(a.batch * max_seq_blocks)),
        problem{rows(a.q, a.heads * a.qk_head_dim),
                rows(a.k, a.kv_heads * a.qk_head_dim),
                rows(a.v, a.kv_heads * a.v_head_dim),
                a.heads,
                a.kv_heads,
                {nullptr, DType::kFloat32, a.qk_head_dim, KvQuantMode::kNone},
                {nullptr, DType::kFloat32, a.v_head_dim, KvQuantMode::kNone},
                /*rope=*/nullptr,
                /*rope_pairs=*/0,
                a.scale,
                a.causal,
                static_cast<float*>(a.out)},
        attender(arena, problem, a.batch, a.batch * a.queries, a.batch * a.keys, a.keys) {
    problem.uncached = a.queries <= job_queries(problem);
    const int64_t heads =
        problem.uncached ? 0 : a.batch * round_up(a.keys, kCacheBlockTokens) * a.kv_heads;
    problem.keys.data = arena.alloc<float>(heads * a.qk_head_dim);
    problem.values.data = arena.alloc<float>(heads * a.v_head_dim);
  }

  int64_t max_seq_blocks;
  int32_t* block_tables;
  AttentionProblem problem;
  Attender attender;
};

}  // namespace

size_t workspace_bytes(const PagedAttentionArgs& a) {
  return bytes_of<PagedWorkspace>(describe(a), a.batch);
}

void run(const PagedAttentionArgs& a, void* memory, void*) {
  attend_paged(describe(a), a.batch, memory);
}

size_t workspace_bytes(const LatentAttentionArgs& a) {
  return bytes_of<PagedWorkspace>(describe(a), a.batch);
}

void run(const LatentAttentionArgs& a, void* memory, void*) {
  attend_paged(describe(a), a.batch, memory);
}

size_t workspace_bytes(const AttentionArgs& a) { return bytes_of<PlainWorkspace>(a); }

void run(const AttentionArgs& a, void* memory, void*) {
  if (a.lengths) check_indices("lengths", a.lengths, a.batch, 0, a.keys + 1);
  if (a.batch * a.queries == 0) return;
  const auto w = lay_out<PlainWorkspace>(memory, a);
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
    w.attender.sequences()[b] = {first_query, queries,
                                 first_key,   w.problem.uncached ? 0 : length,
                                 length,      w.block_tables + b * w.max_seq_blocks};
  }
  w.attender.run(w.problem);
}

}  // namespace pm::cpu::PM_ISA
