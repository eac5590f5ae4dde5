// Flash attention over cache blocks, under every attention op.
//
// A key block is [width][64 tokens] and a value block [64 tokens][width], so that each is a panel
// for the matrix tile, whose rows are the queries that share a KV head. A latent cache has
// only the second layout, and its blocks are transposed on their way to the scores.
#pragma once

#include "cpu/kernels/support.h"

namespace pm::cpu::PM_ISA {

// Heads of one token lie side by side; tokens are `stride` floats apart.
struct Rows {
  const float* data;
  int64_t stride;
};

struct Sequence {
  int64_t first_query, queries;  // rows of q and out
  int64_t first_key, new_keys;   // rows of k and v, which become the last keys in the cache
  int64_t length;
  const int32_t* blocks;
};

struct AttentionProblem {
  Rows q, k, v;
  int64_t heads, kv_heads;
  KvCache keys, values;
  const float* rope;  // a row for each row of q and k, or null
  int64_t rope_pairs;
  float scale;
  bool causal;
  float* out;
  int64_t window = 0;  // or the most keys that a query sees
  // If not 0, a query and a key start with this many channels from these rows. They are the value
  // too, so `v` and values.data are not used.
  int64_t latent_dim = 0;
  Rows q_latent{}, k_latent{};
  // Whether keys and values are read from `k` and `v`, unrotated, and the caches give only widths.
  bool uncached = false;
};

// The queries that meet a span of keys together.
int64_t job_queries(const AttentionProblem& problem);

class Attender {
 public:
  Attender(Arena& arena, const AttentionProblem& problem, int64_t sequences, int64_t query_rows,
           int64_t key_rows, int64_t max_length);

  // To be filled in before run().
  Sequence* sequences() const { return sequences_; }

  // Writes the new keys and values to the cache, then the output rows of every sequence.
  void run(const AttentionProblem& problem) const;

  struct Job;

 private:
  int64_t sequence_count_, max_split_spans_;
  Sequence* sequences_;
  Job *writes_, *reads_;
  float* span_states_;
};

}  // namespace pm::cpu::PM_ISA
