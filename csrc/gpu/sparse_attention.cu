// MLA over selected keys. Each query becomes a sequence of its own, whose keys are a list of rows
// of the cache, so the plan and the flash attention kernels treat it as they treat decoding.
#include "gpu/sparse_attention.h"

namespace pm::gpu {
namespace {

struct Listing {
  AttentionProblem paged, per_query;
  const int32_t* selected;
  int64_t top_k;
};

// Each block handles one query. A key that is out of range is reported, and row 0 takes its place.
PM_KERNEL(kMaxThreads) void list_keys_kernel(const Listing l) {
  wait_for_earlier_kernels();
  const AttentionProblem& p = l.paged;
  const int row = block_index(), s = p.sequence_of(row);
  const Sequence sequence = p.sequence(s);
  const int visible = p.visible_keys(sequence, row), keys = max64(min64(visible, l.top_k), 1);
  if (thread_index() == 0) {
    int32_t* starts = const_cast<int32_t*>(l.per_query.query_starts);
    if (row == 0) starts[0] = 0;
    starts[row + 1] = row + 1;
    const_cast<int32_t*>(l.per_query.lengths)[row] = keys;
  }
  // The last tile is filled up with a selected key, as any other might not be finite.
  for (int i = thread_index(); i < round_up(keys, kCacheBlockTokens); i += kMaxThreads) {
    const int32_t position = l.selected[row * l.top_k + minimum(i, keys - 1)];
    const bool valid =
        visible > 0 && p.faults.check(position >= 0 && position < visible, Fault::kSelected);
    const int64_t index = valid ? max64(p.key_index(s, sequence, position, 0), 0) : 0;
    const int64_t entry = int64_t{row} * l.per_query.max_length + i;
    l.per_query.listed.indices[entry] = index;
    if (p.k.quantized())
      l.per_query.listed.scales[entry] = *QuantizedKey(p.k.data, p.qk_head_dim, index).scale;
  }
}

AttentionProblem per_query_problem(Arena& arena, const LatentAttentionArgs& a, AttentionProblem p) {
  p.sparse = true;
  p.sequences = p.rows;
  p.max_length = round_up(max64(min64(a.top_k, p.max_length), 1), kCacheBlockTokens);
  p.lengths = arena.alloc<int32_t>(p.rows);
  p.query_starts = arena.alloc<int32_t>(p.rows + 1);
  const int64_t entries = int64_t{p.rows} * p.max_length;
  // The kernels read indices a tile ahead.
  p.listed = {arena.alloc<int32_t>(entries + kCacheBlockTokens),
              arena.alloc<float>(p.k.quantized() ? entries : 0)};
  return p;
}

}  // namespace

SelectedAttention::SelectedAttention(Arena& arena, const LatentAttentionArgs& a,
                                     const AttentionProblem& p)
    : per_query_(per_query_problem(arena, a, p)), plan_(arena, per_query_) {}

void SelectedAttention::attend(const LatentAttentionArgs& a, const AttentionProblem& p,
                               void* stream) const {
  launch(list_keys_kernel, p.rows, kMaxThreads, 0, stream, {p, per_query_, a.selected, a.top_k});
  plan_.launch_planning(per_query_, stream);
  plan_.launch_attention(per_query_, stream);
}

}  // namespace pm::gpu
