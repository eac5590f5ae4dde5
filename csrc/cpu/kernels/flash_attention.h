// Flash attention over cache blocks, which all three attention ops use.
//
// A key block is [head_dim][64 tokens] and a value block is [64 tokens][head_dim]. Each is thus a
// GEMM panel, and a tile's rows are the queries that share a KV head. An MLA cache has only the
// value layout, so its blocks are transposed before the scores are computed.
#pragma once

#include "cpu/kernels/support.h"

namespace pm::cpu::PM_ISA {

// An array of [tokens, heads, head_dim], whose tokens are `stride` floats apart.
struct Rows {
  const float* data;
  int64_t stride;
};

struct Sequence {
  int64_t first_query, queries;  // rows of q and out
  int64_t first_key, new_keys;   // rows of k and v, which become the last keys in the cache
  int64_t length;
  const int32_t* blocks;
  // For sparse MLA, the positions of its `length` keys. Such a sequence is a single query.
  const int32_t* selected = nullptr;
};

struct AttentionProblem {
  int64_t heads, kv_heads;
  KvCache keys, values;  // an indexer has no values, and only writes its keys
  float scale;
  float* out;
  Rows q{}, k{}, v{};
  const float* rope = nullptr;  // a row for each row of q and k, or null
  int64_t rope_pairs = 0;
  bool causal = true;
  int64_t window = 0;            // the sliding window in keys; 0 for none
  bool read_only = false;        // the cache has the queries' own keys, so `k` and `v` are unused
  const float* sinks = nullptr;  // [heads], or null
  // For MLA, a query and a key start with latent_dim channels from q_latent and k_latent. The key's
  // latent is also the value, so `v` and values.data are unused.
  int64_t latent_dim = 0;
  Rows q_latent{}, k_latent{};
  // If set, `k` and `v` are read in place, without RoPE, and `keys` and `values` hold no data.
  bool uncached = false;
  bool sparse = false;  // whether the sequences have `selected`
};

// Checks a batch's indices, and writes one entry of `sequences` for each of its sequences.
void list_sequences(const PagedBatch& batch, Sequence* sequences);

// Writes a query or key head times `scale`: its latent, if any, then its channels after RoPE.
void prepare_head(const AttentionProblem& p, Rows latents, Rows heads, int64_t row, int64_t head,
                  float scale, float* out);

// The number of query tokens in one job, which share a single pass over the keys.
int64_t queries_per_job(const AttentionProblem& problem);

class FlashAttention {
 public:
  FlashAttention(Arena& arena, const AttentionProblem& problem, int64_t sequences,
                 int64_t query_rows, int64_t key_rows, int64_t max_length);
  FlashAttention(Arena& arena, const AttentionProblem& problem, const PagedBatch& b)
      : FlashAttention(arena, problem, b.sequences, b.tokens, b.tokens,
                       b.max_seq_blocks * kCacheBlockTokens) {}

  // The caller fills these in before run().
  Sequence* sequences() const { return sequences_; }

  // Writes the new keys and values to the cache, then the output rows of every sequence.
  void run(const AttentionProblem& problem) const;
  void write_caches(const AttentionProblem& problem) const;

  struct Job;

 private:
  int64_t sequence_count_, max_split_spans_;
  Sequence* sequences_;
  Job *writes_, *jobs_;  // the cache-write jobs and the attention jobs
  float* span_states_;
};

}  // namespace pm::cpu::PM_ISA
