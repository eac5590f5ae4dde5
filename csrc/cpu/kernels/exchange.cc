// The kernels that prepare a collective's input, or arrange its output.
#include "cpu/kernels/support.h"

namespace pm::cpu::PM_ISA {

void run(const DropPaddingArgs& a, void*, void*) {
  for (int64_t pair = 0; pair < a.tokens * a.top_k; ++pair)
    a.out[pair] = pair / a.top_k < *a.real_tokens ? a.expert_ids[pair] : a.no_expert;
}

void run(const JoinColumnsArgs& a, void*, void*) {
  parallel_rows(a.rows * a.ranks, a.columns / a.ranks, 0, [a](int64_t item, char*) {
    const int64_t row = item / a.ranks, rank = item % a.ranks, bytes = a.element_bytes;
    const ColumnShard shard(a, rank);
    std::memcpy(
        static_cast<char*>(a.out) + (row * a.columns + shard.first) * bytes,
        static_cast<const char*>(a.shards) + (rank * shard.room + row * shard.width) * bytes,
        shard.width * bytes);
  });
}

}  // namespace pm::cpu::PM_ISA
