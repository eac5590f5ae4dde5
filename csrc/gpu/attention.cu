// The two attention ops, with the paged one's rotation and cache write.
#include "common/entry_points.h"
#include "gpu/attention_problem.h"

namespace pm::gpu {
namespace {

struct CacheWrite {
  PagedAttentionArgs args;
  AttentionProblem problem;
  void* queries;  // rotated, in the operands' type
};

// A head is cut into runs: first those that turn, each with its partners, and then the rest.
PM_ANYWHERE int head_runs(int width, int pairs) {
  return ceil_div(pairs, kRun) + ceil_div(width - 2 * pairs, kRun);
}

PM_ANYWHERE int token_runs(const PagedAttentionArgs& a) {
  return (a.heads + a.kv_heads) * head_runs(a.keys.width, a.rope_pairs) +
         a.kv_heads * head_runs(a.values.width, 0);
}

// A thread for each run.
PM_KERNEL(kMaxThreads) void rotate_and_cache_kernel(const CacheWrite w) {
  const PagedAttentionArgs& a = w.args;
  const AttentionProblem& p = w.problem;
  const int token_blocks = ceil_div(token_runs(a), kMaxThreads), row = block_index() / token_blocks;
  int index = block_index() % token_blocks * kMaxThreads + thread_index();
  const int s = p.sequence_of(row);
  const Sequence sequence = p.sequence(s);
  const int64_t query = row - sequence.first_query;
  if (index >= token_runs(a) || query < 0 || query >= sequence.queries) return;

  const int turned_heads = p.heads + p.kv_heads,
            turned_runs = turned_heads * head_runs(p.key_width, a.rope_pairs);
  const bool is_value = index >= turned_runs;
  if (is_value) index -= turned_runs;
  const int width = is_value ? p.value_width : p.key_width, pairs = is_value ? 0 : a.rope_pairs;
  const int head = index / head_runs(width, pairs), run = index % head_runs(width, pairs);
  const int64_t turned_channels = turned_heads * p.key_width;
  const int64_t from = row * (turned_channels + p.kv_heads * p.value_width) +
                       (is_value ? turned_channels : 0) + head * width;

  Cache to{w.queries, p.q.dtype, width};
  int64_t place = int64_t{row} * p.heads + head;
  if (is_value || head >= p.heads) {
    to = is_value ? a.values : a.keys;
    place = p.key_index(s, sequence, sequence.length - sequence.queries + query,
                        is_value ? head : head - p.heads);
    if (place < 0) return;
  }
  const auto store = [&](int channel, int count, Run values) {
    // As infinity, an overflowing key could score -inf and drop out of the softmax unnoticed.
  PM_UNROLL for (float& value : values.value) {
      if (to.dtype == DType::kFloat16 && !(fabsf(value) < kFloat16Overflow)) value = kNan;
    }
    store_run(to.data, place * width + channel, to.dtype, count, values);
  };

  const int channel = run * kRun, count = pairs - channel;
  if (count <= 0) {
    const int rest = 2 * pairs + channel - round_up(pairs, kRun);
    return store(rest, width - rest, load_run(a.qkv, from + rest, a.dtype, width - rest));
  }
  const int64_t angle = int64_t{row} * 2 * pairs + channel;
  const Run cosine = load_run(a.rope, angle, DType::kFloat32, count);
  const Run sine = load_run(a.rope, angle + pairs, DType::kFloat32, count);
  const Run x = load_run(a.qkv, from + channel, a.dtype, count);
  const Run y = load_run(a.qkv, from + pairs + channel, a.dtype, count);
  Run low, high;
  PM_UNROLL for (int i = 0; i < kRun; ++i) {
    low.value[i] = x.value[i] * cosine.value[i] - y.value[i] * sine.value[i];
    high.value[i] = y.value[i] * cosine.value[i] + x.value[i] * sine.value[i];
  }
  store(channel, count, low);
  store(pairs + channel, count, high);
}

// The 16-bit kernels need keys and values that are alike and come in aligned chunks. float32
// activations keep their precision.
DType operand_type(const AttentionProblem& p, const void* q) {
  const bool whole_chunks = p.key_width % kRun == 0 && p.value_width % kRun == 0 && is_aligned(q) &&
                            is_aligned(p.k.data) && is_aligned(p.v.data);
  return p.out_dtype != DType::kFloat32 && p.k.dtype == p.v.dtype && whole_chunks ? p.k.dtype : DType::kFloat32;
}

template <class Args>
AttentionProblem common_fields(const Args& a, int64_t key_width, int64_t value_width) {
  AttentionProblem p{};
  p.out = a.out;
  p.out_dtype = a.dtype;
  p.heads = a.heads;
  p.kv_heads = a.kv_heads;
  p.key_width = key_width;
  p.value_width = value_width;
  p.scale = a.scale;
  p.lengths = a.lengths;
  p.faults = fault_flag();
  return p;
}

AttentionProblem describe(const PagedAttentionArgs& a) {
  AttentionProblem p = common_fields(a, a.keys.width, a.values.width);
  p.k = {a.keys.data, a.keys.dtype};
  p.v = {a.values.data, a.values.dtype};
  p.q.dtype = p.operand_dtype = operand_type(p, nullptr);
  p.sequences = a.sequences;
  p.rows = a.tokens;
  p.max_length = lesser(a.table_width * kCacheBlockTokens, INT32_MAX / 2);
  p.causal = true;
  p.block_tables = a.block_tables;
  p.query_starts = a.query_starts;
  p.table_width = a.table_width;
  p.blocks = a.blocks;
  return p;
}

AttentionProblem describe(const AttentionArgs& a) {
  AttentionProblem p = common_fields(a, a.key_width, a.value_width);
  p.q = {a.q, a.dtype};
  p.k = {a.k, a.dtype};
  p.v = {a.v, a.dtype};
  p.operand_dtype = operand_type(p, a.q);
  p.sequences = a.batch;
  p.rows = a.batch * a.queries;
  p.max_length = a.keys;
  p.causal = a.causal;
  p.batch_queries = a.queries;
  p.left_padded = a.left_padded;
  return p;
}

struct Workspace {
  Workspace(Carver& carver, const AttentionProblem& p)
      : queries(carver.take<char>(p.paged() ? int64_t{p.rows} * p.heads * p.key_width * element_bytes(p.q.dtype) : 0)),
        partial_states(carver.take<float>(partial_state_floats(p))) {}
  char* queries;
  float* partial_states;
};

void check_limits(int64_t key_width, int64_t value_width, int64_t query_heads, int64_t keys) {
  if (greater(key_width, value_width) > kMaxHeadWidth) {
    fail("on a GPU a head has at most %d channels, got %" PRId64, kMaxHeadWidth, greater(key_width, value_width));
  }
  if (greater(query_heads, keys) > INT32_MAX / 2) fail("the input is too large for one call");
}

}  // namespace

size_t workspace_bytes(const PagedAttentionArgs& a) { return bytes_of<Workspace>(describe(a)); }

void run(const PagedAttentionArgs& a, void* memory, void* stream) {
  check_limits(a.keys.width, a.values.width, a.tokens * a.heads, 0);
  if (a.tokens == 0) return;
  if (a.sequences == 0) fail("query_starts must end at qkv's %" PRId64 " rows", a.tokens);
  AttentionProblem p = describe(a);
  const auto w = lay_out<Workspace>(memory, p);
  p.q.data = w.queries;
  launch(rotate_and_cache_kernel, a.tokens * ceil_div(token_runs(a), kMaxThreads), kMaxThreads, 0, stream, CacheWrite{a, p, w.queries});
  launch_attention(p, w.partial_states, stream);
}

size_t workspace_bytes(const AttentionArgs& a) { return bytes_of<Workspace>(describe(a)); }

void run(const AttentionArgs& a, void* memory, void* stream) {
  check_limits(a.key_width, a.value_width, a.batch * a.queries * a.heads, a.keys);
  if (a.batch * a.queries == 0) return;
  const AttentionProblem p = describe(a);
  if (a.lengths || a.keys == 0) {
    const size_t bytes = int64_t{p.rows} * a.heads * a.value_width * element_bytes(a.dtype);
    check(PM_RUNTIME(MemsetAsync)(a.out, 0, bytes, static_cast<Stream>(stream)), "clearing the padding");
  }
  launch_attention(p, lay_out<Workspace>(memory, p).partial_states, stream);
}

}  // namespace pm::gpu
