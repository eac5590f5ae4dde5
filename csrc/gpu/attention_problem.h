// The common description of all three attention ops, which the flash attention kernels read.
#pragma once

#include "gpu/launch.h"
#include "gpu/quantized_cache.h"

namespace pm::gpu {

constexpr int kMaxHeadDim = 256, kMaxPagedHeadDim = 512;
constexpr int kMaxLatentDim = 512, kMaxLatentKeyDim = 576;
constexpr int32_t kMaxSeqLen = INT32_MAX / 2;

struct Sequence {
  int64_t first_query;  // a row of q and of the output
  int64_t first_key;    // a row of k and v, if they are not paged
  int32_t queries, length;
};

// Sparse MLA's keys. Each query is a sequence of its own, with max_length entries in both arrays.
struct KeyList {
  int32_t* indices;  // each key's AttentionProblem::key_index
  float* scales;     // if the cache is quantised
};

struct AttentionProblem {
  Source q;  // [rows, row_heads, qk_head_dim]
  // [blocks, kv_heads, kCacheBlockTokens, head_dim] if head_major, else [rows, kv_heads, head_dim].
  Source k, v;
  bool head_major;
  DType operand_dtype, out_dtype;
  void* out;
  int32_t sequences, rows, max_length;
  int32_t heads, kv_heads, qk_head_dim, v_head_dim;
  int32_t
      row_heads;   // the heads in a row of q and of the output, of which the first `heads` attend
  int32_t window;  // the sliding window in keys; kMaxSeqLen for none
  bool causal;
  bool latent;  // MLA: a value is the first v_head_dim channels of its key
  bool sparse;  // MLA over `listed`
  float scale;
  const float* sinks;  // [heads], or null
  const int32_t* lengths;
  // These are set only for paged attention.
  const int32_t *block_tables, *query_starts;
  int64_t max_seq_blocks, blocks;
  KeyList listed;  // replaces block_tables if `sparse`
  // These are set only for a padded batch.
  int32_t batch_queries;
  bool left_padded;
  FaultFlag faults;

  PM_HOST_DEVICE int group_size() const { return heads / kv_heads; }
  PM_HOST_DEVICE bool paged() const { return query_starts; }

  // A sequence with a bad length or bad query_starts is reported, and returned with no queries.
  PM_DEVICE Sequence sequence(int s) const {
    // The length is derived from the padding because clang turns a select between the two lengths
    // into a select between their addresses, which puts max_length on the stack.
    const int64_t padding = lengths ? int64_t{max_length} - lengths[s] : 0;
    const int32_t length = max_length - padding;
    bool valid = faults.check(length >= 0 && length <= max_length, Fault::kLengths);
    int64_t first_query, first_key = 0, queries;
    if (paged()) {
      const int64_t begin = first_query = query_starts[s], end = query_starts[s + 1];
      const bool ordered = 0 <= begin && begin <= end && end <= rows && (s > 0 || begin == 0) &&
                           (s + 1 < sequences || end == rows);
      queries = end - begin;
      valid = valid && faults.check(ordered, Fault::kQueryStarts) &&
              faults.check(queries <= length, Fault::kLengths);
    } else {
      queries = causal || length == 0 ? minimum(batch_queries, length) : batch_queries;
      first_query = int64_t{s} * batch_queries + (left_padded ? batch_queries - queries : 0);
      first_key = int64_t{s} * max_length + (left_padded ? int64_t{max_length} - length : 0);
    }
    return {first_query, first_key, valid ? int32_t(queries) : 0, length};
  }

  // Finds the sequence for a row of q. The caller must check that the row is among its queries.
  PM_DEVICE int sequence_of(int row) const {
    if (!paged()) return row / batch_queries;
    int low = 0, high = sequences - 1;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (query_starts[middle] <= row) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  // The number of keys that a row of q sees, or 0 if it is none of the sequence's queries.
  PM_DEVICE int visible_keys(const Sequence& sequence, int row) const {
    const int64_t query = row - sequence.first_query;
    return query < 0 || query >= sequence.queries ? 0
                                                  : sequence.length - sequence.queries + query + 1;
  }

  // Returns a key's row in k and v, in units of head_dim, or -1 if its block is out of range.
  // Within a cache block, the following keys are key_step() rows apart.
  PM_DEVICE int64_t key_index(int s, const Sequence& sequence, uint32_t position,
                              int kv_head) const {
    if (!paged()) return (sequence.first_key + position) * kv_heads + kv_head;
    const int64_t block = block_tables[s * max_seq_blocks + position / kCacheBlockTokens];
    if (!faults.check(block >= 0 && block < blocks, Fault::kBlockTables)) return -1;
    return block * kv_heads * kCacheBlockTokens + kv_head * (head_major ? kCacheBlockTokens : 1) +
           position % kCacheBlockTokens * key_step();
  }
  PM_DEVICE int key_step() const { return head_major ? 1 : kv_heads; }
};

}  // namespace pm::gpu
