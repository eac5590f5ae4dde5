// The attention ops, and the kernels that apply RoPE and write the KV cache for the paged ones.
#include "gpu/attention_problem.h"

namespace pm::gpu {
namespace {

struct Target {
  bool cached;  // if false, `to` is a plain [rows, heads, head_dim] buffer
  KvCache to;
};

// Describes copying consecutive heads of an input, with RoPE, to a cache or to the query buffer.
struct HeadCopy {
  const void* from;
  int64_t first, row_stride;  // in elements
  int32_t heads, dim, pairs;
  Target target;
  int32_t to_channel;

  // A thread handles either two Vecs that RoPE rotates together, or one Vec without RoPE.
  PM_HOST_DEVICE int threads_per_head() const {
    return ceil_div(pairs, kVec) + ceil_div(dim - 2 * pairs, kVec);
  }
  PM_HOST_DEVICE int threads() const { return heads * threads_per_head(); }
};

struct CacheWrite {
  AttentionProblem problem;
  const float* rope;
  HeadCopy copies[4];  // unused entries have zero heads
  int32_t blocks_per_token;
};

// Overflow is stored as NaN, because an infinite key could score -inf and vanish from the softmax.
PM_DEVICE float nan_on_overflow(float value, DType dtype) {
  return dtype == DType::kFloat16 && !(fabsf(value) < kFloat16Overflow) ? kNan : value;
}

PM_KERNEL(kMaxThreads) void rope_and_cache_kernel(const CacheWrite w) {
  const AttentionProblem& p = w.problem;
  const int row = block_index() / w.blocks_per_token, s = p.sequence_of(row);
  const Sequence sequence = p.sequence(s);
  const int64_t query = row - sequence.first_query;
  int index = block_index() % w.blocks_per_token * kMaxThreads + thread_index();
  HeadCopy copy = w.copies[0];
  PM_UNROLL
  for (int next = 1; next < 4; ++next) {
    if (index < copy.threads()) continue;
    index -= copy.threads();
    copy = w.copies[next];
  }
  if (index >= copy.threads() || query < 0 || query >= sequence.queries) return;

  const int dim = copy.dim, pairs = copy.pairs;
  const int head = index / copy.threads_per_head(), vec = index % copy.threads_per_head();
  const int64_t from = copy.first + row * copy.row_stride + head * dim;
  const KvCache to = copy.target.to;
  const int64_t to_row =
      copy.target.cached
          ? p.key_index(s, sequence, sequence.length - sequence.queries + query, head)
          : int64_t{row} * copy.heads + head;
  if (to_row < 0) return;
  const auto store = [&](int channel, int count, Vec values) {
    PM_UNROLL
    for (float& value : values.value) value = nan_on_overflow(value, to.dtype);
    store_vec(to.data, to_row * to.head_dim + copy.to_channel + channel, to.dtype, count, values);
  };

  const int channel = vec * kVec, count = pairs - channel;
  if (count <= 0) {
    const int rest = 2 * pairs + channel - round_up(pairs, kVec);
    return store(rest, dim - rest, load_vec(copy.from, from + rest, p.out_dtype, dim - rest));
  }
  const int64_t angle = int64_t{row} * 2 * pairs + channel;
  const Vec cosine = load_vec(w.rope, angle, DType::kFloat32, count);
  const Vec sine = load_vec(w.rope, angle + pairs, DType::kFloat32, count);
  const Vec x = load_vec(copy.from, from + channel, p.out_dtype, count);
  const Vec y = load_vec(copy.from, from + pairs + channel, p.out_dtype, count);
  Vec low, high;
  PM_UNROLL
  for (int i = 0; i < kVec; ++i) {
    low.value[i] = x.value[i] * cosine.value[i] - y.value[i] * sine.value[i];
    high.value[i] = y.value[i] * cosine.value[i] + x.value[i] * sine.value[i];
  }
  store(channel, count, low);
  store(pairs + channel, count, high);
}

// Describes a Hadamard transform, quantisation into the cache, or both, of [rows, heads, head_dim].
// These steps need a whole head at once, so they cannot be part of rope_and_cache_kernel.
struct HeadTransform {
  Source from;
  int32_t heads, hadamard_size;
  KvCache to;  // has the layout of `from` unless it is quantised
};

struct HeadTransforms {
  AttentionProblem problem;
  HeadTransform parts[3];
  int32_t heads_per_token;
};

// Each warp handles one head.
PM_KERNEL(kLanes) void transform_heads_kernel(const HeadTransforms t) {
  const AttentionProblem& p = t.problem;
  const int row = block_index() / t.heads_per_token, s = p.sequence_of(row);
  const Sequence sequence = p.sequence(s);
  const int64_t query = row - sequence.first_query;
  if (query < 0 || query >= sequence.queries) return;
  int head = block_index() % t.heads_per_token;
  HeadTransform part = t.parts[0];
  PM_UNROLL
  for (int next = 1; next < 3; ++next) {
    if (head < part.heads) continue;
    head -= part.heads;
    part = t.parts[next];
  }
  const int dim = part.to.head_dim;
  const int64_t start = (int64_t{row} * part.heads + head) * dim;
  float* x = reinterpret_cast<float*>(shared_memory());
  const float norm = 1 / sqrtf(part.hadamard_size);
  for (int i = lane_index(); i < dim; i += kLanes)
    x[i] = load_element(part.from.data, start + i, part.from.dtype) * norm;
  for (int half = 1; half < part.hadamard_size; half *= 2) {
    barrier();
    for (int pair = lane_index(); pair < dim / 2; pair += kLanes) {
      float* low = x + 2 * pair - (pair & (half - 1));
      const float sum = low[0] + low[half];
      low[half] = low[0] - low[half];
      low[0] = sum;
    }
  }
  barrier();
  if (!is_quantized(part.to)) {
    for (int i = lane_index(); i < dim; i += kLanes)
      store_element(part.to.data, start + i, part.to.dtype, nan_on_overflow(x[i], part.to.dtype));
    return;
  }

  float abs_max = 0;
  for (int i = lane_index(); i < dim; i += kLanes) abs_max = MaxKeepNan{}(abs_max, fabsf(x[i]));
  const Fp8 e4m3(Fp8Format::kE4M3);
  const bool is_int8 = part.to.quant_mode == KvQuantMode::kInt8;
  const RowScale scale(nan_on_overflow(warp_reduce(abs_max, MaxKeepNan{}), p.operand_dtype),
                       is_int8 ? 127 : e4m3.max_value());
  const int64_t to_row = p.key_index(s, sequence, sequence.length - sequence.queries + query, head);
  if (to_row < 0) return;
  const QuantizedKey key(part.to.data, dim, to_row);
  if (lane_index() == 0) *key.scale = scale.scale;
  for (int i = lane_index(); i < dim; i += kLanes) {
    key.codes[i] = is_int8 ? to_code(x[i] * scale.inv_scale, 0xff)
                           : e4m3.encode<int32_t>(x[i] * scale.inv_scale);
  }
}

void transform_heads(HeadTransforms t, void* stream) {
  for (const HeadTransform& part : t.parts) t.heads_per_token += part.heads;
  launch(transform_heads_kernel, int64_t{t.problem.rows} * t.heads_per_token, kLanes,
         kMaxLatentKeyDim * sizeof(float), stream, t);
}

// The 16-bit kernels need keys and values of one dtype, in aligned 16-byte chunks. float32
// activations always use the float32 kernels, to keep their precision.
DType operand_type(const AttentionProblem& p, const void* q) {
  const bool whole_chunks = p.qk_head_dim % kVec == 0 && p.v_head_dim % kVec == 0 &&
                            is_aligned(q) && is_aligned(p.k.data) && is_aligned(p.v.data);
  return p.out_dtype != DType::kFloat32 && p.k.dtype == p.v.dtype && whole_chunks ? p.k.dtype
                                                                                  : DType::kFloat32;
}

template <class Args>
AttentionProblem base_problem(const Args& a, int64_t kv_heads, int64_t qk_head_dim,
                              int64_t v_head_dim) {
  AttentionProblem p{};
  p.out = a.out;
  p.out_dtype = a.dtype;
  p.heads = a.heads;
  p.kv_heads = kv_heads;
  p.qk_head_dim = qk_head_dim;
  p.v_head_dim = v_head_dim;
  p.scale = a.scale;
  p.faults = fault_flag();
  return p;
}

template <class Args>
AttentionProblem paged_problem(const Args& a, int64_t kv_heads, KvCache keys, KvCache values,
                               int64_t window) {
  AttentionProblem p = base_problem(a, kv_heads, keys.head_dim, values.head_dim);
  const PagedBatch& b = a.batch;
  p.k = {keys.data, keys.dtype, keys.quant_mode};
  p.v = {values.data, values.dtype, values.quant_mode};
  p.q.dtype = p.operand_dtype = operand_type(p, nullptr);
  p.sequences = b.sequences;
  p.rows = b.tokens;
  p.max_length = min64(b.max_seq_blocks * kCacheBlockTokens, kMaxSeqLen);
  p.window = window ? min64(window, kMaxSeqLen) : kMaxSeqLen;
  p.causal = true;
  p.lengths = b.lengths;
  p.block_tables = b.block_tables;
  p.query_starts = b.query_starts;
  p.max_seq_blocks = b.max_seq_blocks;
  p.blocks = b.blocks;
  return p;
}

AttentionProblem problem_of(const PagedAttentionArgs& a) {
  return paged_problem(a, a.kv_heads, a.keys, a.values, a.window);
}

AttentionProblem problem_of(const LatentAttentionArgs& a) {
  AttentionProblem p = paged_problem(
      a, 1, a.cache, {a.cache.data, a.cache.dtype, a.latent_dim, a.cache.quant_mode}, 0);
  p.latent = true;
  return p;
}

AttentionProblem problem_of(const AttentionArgs& a) {
  AttentionProblem p = base_problem(a, a.kv_heads, a.qk_head_dim, a.v_head_dim);
  p.lengths = a.lengths;
  p.window = kMaxSeqLen;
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
  Workspace(Arena& arena, const AttentionProblem& p)
      : queries(arena.alloc<char>(
            p.paged() ? int64_t{p.rows} * p.heads * p.qk_head_dim * element_bytes(p.q.dtype) : 0)),
        partial_states(arena.alloc<float>(partial_state_floats(p))) {
    const int64_t kv_rows = int64_t{p.rows} * p.kv_heads;
    const int64_t keys = p.k.quantized() ? kv_rows * p.qk_head_dim : 0;
    staged[0] = arena.alloc<float>(keys * p.group_size());
    staged[1] = arena.alloc<float>(keys);
    staged[2] = arena.alloc<float>(p.v.quantized() && !p.latent ? kv_rows * p.v_head_dim : 0);
  }
  char* queries;
  float* partial_states;
  float* staged[3];  // the queries, keys and values that transform_heads reads
};

void check_size(int64_t query_heads, int64_t keys) {
  if (max64(query_heads, keys) > kMaxSeqLen) fail("the input is too large for one call");
}

void check_dim(const char* what, int64_t dim, int limit) {
  if (dim > limit) fail("on a GPU %s has at most %d channels, got %" PRId64, what, limit, dim);
}

// `list_copies(w, queries, keys, values)` fills in w.copies.
template <class Args, class ListCopies>
void attend_paged(const Args& a, KvCache keys, KvCache values, void* memory, void* stream,
                  ListCopies list_copies) {
  const PagedBatch& b = a.batch;
  check_size(b.tokens * a.heads, 0);
  if (b.tokens == 0) return;
  if (b.sequences == 0) fail("query_starts must end at the %" PRId64 " rows given", b.tokens);
  CacheWrite w{problem_of(a), b.rope, {}, 0};
  AttentionProblem& p = w.problem;
  const auto workspace = lay_out<Workspace>(memory, p);
  p.q.data = workspace.queries;
  Target targets[] = {{false, {workspace.queries, p.q.dtype, p.qk_head_dim, KvQuantMode::kNone}},
                      {true, keys},
                      {true, values}};
  const int hadamard_size = key_hadamard_size(p.qk_head_dim, p.latent ? p.v_head_dim : 0);
  HeadTransforms transforms{p, {}, 0};
  for (int part = 0; part < 3; ++part) {
    if (!is_quantized(part < 2 ? keys : values)) continue;
    const KvCache to = targets[part].to;
    transforms.parts[part] = {{workspace.staged[part], DType::kFloat32},
                              part == 0 ? p.heads : p.kv_heads,
                              part < 2 ? hadamard_size : 1,
                              to};
    targets[part] = {false,
                     {workspace.staged[part], DType::kFloat32, to.head_dim, KvQuantMode::kNone}};
  }
  list_copies(w, targets[0], targets[1], targets[2]);
  int64_t threads = 0;
  for (const HeadCopy& copy : w.copies) threads += copy.threads();
  w.blocks_per_token = ceil_div(threads, kMaxThreads);
  launch(rope_and_cache_kernel, b.tokens * w.blocks_per_token, kMaxThreads, 0, stream, w);
  transform_heads(transforms, stream);
  launch_attention(p, workspace.partial_states, stream);
  if (p.latent && is_quantized(keys)) {  // undoes the Hadamard transform of the cached latents
    const KvCache out{p.out, p.out_dtype, p.v_head_dim, KvQuantMode::kNone};
    transform_heads({p, {{{p.out, p.out_dtype}, p.heads, hadamard_size, out}}, 0}, stream);
  }
}

}  // namespace

size_t workspace_bytes(const PagedAttentionArgs& a) { return bytes_of<Workspace>(problem_of(a)); }

void run(const PagedAttentionArgs& a, void* memory, void* stream) {
  check_dim("a head", max64(a.keys.head_dim, a.values.head_dim), kMaxHeadDim);
  attend_paged(a, a.keys, a.values, memory, stream,
               [&](CacheWrite& w, Target queries, Target keys, Target values) {
                 const AttentionProblem& p = w.problem;
                 const int32_t pairs = a.batch.rope_pairs;
                 const int64_t k = a.heads * p.qk_head_dim, v = k + a.kv_heads * p.qk_head_dim,
                               stride = v + a.kv_heads * p.v_head_dim;
                 w.copies[0] = {a.qkv, 0, stride, p.heads, p.qk_head_dim, pairs, queries, 0};
                 w.copies[1] = {a.qkv, k, stride, p.kv_heads, p.qk_head_dim, pairs, keys, 0};
                 w.copies[2] = {a.qkv, v, stride, p.kv_heads, p.v_head_dim, 0, values, 0};
               });
}

size_t workspace_bytes(const LatentAttentionArgs& a) { return bytes_of<Workspace>(problem_of(a)); }

void run(const LatentAttentionArgs& a, void* memory, void* stream) {
  check_dim("an MLA latent", a.latent_dim, kMaxLatentDim);
  check_dim("an MLA latent with its RoPE channels", a.cache.head_dim, kMaxLatentKeyDim);
  attend_paged(a, a.cache, KvCache{}, memory, stream,
               [&](CacheWrite& w, Target queries, Target keys, Target) {
                 const int32_t heads = a.heads, latent = a.latent_dim,
                               rest = a.cache.head_dim - latent, pairs = a.batch.rope_pairs;
                 w.copies[0] = {a.q_latent, 0, a.heads * latent, heads, latent, 0, queries, 0};
                 w.copies[1] = {a.q_rope, 0, a.heads * rest, heads, rest, pairs, queries, latent};
                 w.copies[2] = {a.latent, 0, latent, 1, latent, 0, keys, 0};
                 w.copies[3] = {a.k_rope, 0, rest, 1, rest, pairs, keys, latent};
               });
}

size_t workspace_bytes(const AttentionArgs& a) { return bytes_of<Workspace>(problem_of(a)); }

void run(const AttentionArgs& a, void* memory, void* stream) {
  check_dim("a head", max64(a.qk_head_dim, a.v_head_dim), kMaxHeadDim);
  check_size(a.batch * a.queries * a.heads, a.keys);
  if (a.batch * a.queries == 0) return;
  const AttentionProblem p = problem_of(a);
  if (a.lengths || a.keys == 0) {
    const size_t bytes = int64_t{p.rows} * a.heads * a.v_head_dim * element_bytes(a.dtype);
    check(PM_RUNTIME(MemsetAsync)(a.out, 0, bytes, static_cast<Stream>(stream)),
          "clearing the padding");
  }
  launch_attention(p, lay_out<Workspace>(memory, p).partial_states, stream);
}

}  // namespace pm::gpu
