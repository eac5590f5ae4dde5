// The kernels that prepare a collective's input, or arrange its output.
#include "gpu/launch.h"

namespace pm::gpu {
namespace {

constexpr int kColumnsPerBlock = 8 * kMaxThreads;

PM_KERNEL(kMaxThreads) void drop_padding_kernel(const DropPaddingArgs a) {
  wait_for_earlier_kernels();
  const int64_t pair = int64_t{block_index()} * kMaxThreads + thread_index();
  if (pair < a.tokens * a.top_k)
    a.out[pair] = pair < *a.real_tokens * a.top_k ? a.expert_ids[pair] : a.no_expert;
}

PM_HOST_DEVICE int64_t blocks_per_shard_row(const JoinColumnsArgs& a) {
  return ceil_div(ceil_div(a.columns, a.ranks), kColumnsPerBlock);
}

// Each block copies a piece of one row of one shard. A shard may start at any column, so the copies
// are no wider than an element.
template <class Word>
PM_KERNEL(kMaxThreads)
void join_columns_kernel(const JoinColumnsArgs a) {
  wait_for_earlier_kernels();
  const int64_t pieces = blocks_per_shard_row(a), item = block_index() / pieces,
                row = item / a.ranks, rank = item % a.ranks, words = a.element_bytes / sizeof(Word);
  const ColumnShard shard(a, rank);
  const Word* from =
      static_cast<const Word*>(a.shards) + (rank * shard.room + row * shard.width) * words;
  Word* to = static_cast<Word*>(a.out) + (row * a.columns + shard.first) * words;
  const int64_t begin = block_index() % pieces * kColumnsPerBlock,
                end = min64(begin + kColumnsPerBlock, shard.width);
  for (int64_t i = begin * words + thread_index(); i < end * words; i += kMaxThreads)
    to[i] = from[i];
}

}  // namespace

void run(const DropPaddingArgs& a, void*, void* stream) {
  launch(drop_padding_kernel, ceil_div(a.tokens * a.top_k, kMaxThreads), kMaxThreads, 0, stream, a);
}

void run(const JoinColumnsArgs& a, void*, void* stream) {
  launch(a.element_bytes % 4 ? join_columns_kernel<uint16_t> : join_columns_kernel<uint32_t>,
         a.rows * a.ranks * blocks_per_shard_row(a), kMaxThreads, 0, stream, a);
}

}  // namespace pm::gpu
