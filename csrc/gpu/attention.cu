// The attention ops, and the kernels that apply RoPE and write the KV cache for the paged ones.
#include "gpu/attention_plan.h"
#include "gpu/latent_expansion.h"
#include "gpu/sparse_attention.h"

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
  int32_t blocks_per_token = 0;
  AttentionPlan plan{};  // which the first blocks write
};

// Overflow is stored as NaN, because an infinite key could score -inf and vanish from the softmax.
PM_DEVICE float nan_on_overflow(float value, DType dtype) {
  return dtype == DType::kFloat16 && !(fabsf(value) < kFloat16Overflow) ? kNan : value;
}

PM_KERNEL(kMaxThreads) void rope_and_cache_kernel(const CacheWrite w) {
  wait_for_earlier_kernels();
  const AttentionProblem& p = w.problem;
  const int block = block_index() - w.plan.blocks();
  if (block < 0) return w.plan.write(p, block_index());
  const int row = block / w.blocks_per_token, s = p.sequence_of(row);
  const Sequence sequence = p.sequence(s);
  const int64_t query = row - sequence.first_query;
  int index = block % w.blocks_per_token * kMaxThreads + thread_index();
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
  wait_for_earlier_kernels();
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
  for (int i = lane_index(); i < dim; i += kLanes)
    x[i] = load_element(part.from.data, start + i, part.from.dtype);
  hadamard_transform(x, dim, part.hadamard_size);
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
  p.heads = p.row_heads = a.heads;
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
  p.causal = p.head_major = true;
  p.lengths = b.lengths;
  p.block_tables = b.block_tables;
  p.query_starts = b.query_starts;
  p.max_seq_blocks = b.max_seq_blocks;
  p.blocks = b.blocks;
  return p;
}

AttentionProblem problem_of(const PagedAttentionArgs& a) {
  AttentionProblem p = paged_problem(a, a.kv_heads, a.keys, a.values, a.window);
  p.sinks = a.sinks;
  return p;
}

AttentionProblem problem_of(const LatentAttentionArgs& a) {
  AttentionProblem p = paged_problem(
      a, 1, a.cache, {a.cache.data, a.cache.dtype, a.latent_dim, a.cache.quant_mode}, 0);
  p.latent = true;
  // The 16-bit kernels gather a key's codes in whole chunks.
  if (a.selected && is_quantized(a.cache) && a.cache.head_dim % sizeof(Chunk))
    p.q.dtype = p.operand_dtype = DType::kFloat32;
  return p;
}

// The indexer has no values, and no output of the activations' type.
AttentionProblem problem_of(const SelectKeysArgs& a) {
  const LatentAttentionArgs keys{a.dtype, {}, {}, {}, {}, a.heads, 0, a.cache, a.batch};
  return paged_problem(keys, 1, a.cache, {nullptr, a.cache.dtype, 0, KvQuantMode::kNone}, 0);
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

// The problem of a group of heads, whose keys and values are expanded in the workspace.
AttentionProblem problem_of(const ExpandedAttentionArgs& a) {
  const KvCache cache = a.attention.cache;
  const int64_t key_dim = a.key_up.inputs + cache.head_dim - a.attention.latent_dim;
  AttentionProblem p = paged_problem(
      a.attention, a.attention.heads, {nullptr, cache.dtype, key_dim, KvQuantMode::kNone},
      {nullptr, cache.dtype, a.value_up.outputs, KvQuantMode::kNone}, 0);
  p.k.dtype = p.v.dtype = p.operand_dtype;
  p.head_major = false;
  p.blocks = a.max_blocks;
  return p;
}

// Where rope_and_cache_kernel writes the queries, keys and values. Those that need transform_heads
// are staged in float32.
struct Targets {
  // `p` has the caches, and `attention` reads the queries.
  Targets(Arena& arena, const AttentionProblem& p, const AttentionProblem& attention) {
    const int64_t query_heads = int64_t{p.rows} * p.heads;
    queries =
        arena.alloc<char>(query_heads * attention.qk_head_dim * element_bytes(attention.q.dtype));
    const Source sources[] = {{queries, attention.q.dtype}, p.k, p.v};
    const int dims[] = {attention.qk_head_dim, p.qk_head_dim, p.v_head_dim};
    const bool staged[] = {attention.k.quantized(), p.k.quantized(), p.v.quantized() && !p.latent};
    const int hadamard_size = key_hadamard_size(p.qk_head_dim, p.latent ? p.v_head_dim : 0);
    for (int part = 0; part < 3; ++part) {
      const Source source = sources[part];
      const KvCache to{const_cast<void*>(source.data), source.dtype, dims[part], source.quant_mode};
      targets[part] = {part > 0, to};
      if (!staged[part]) continue;
      const int heads = part == 0 ? p.heads : p.kv_heads;
      float* buffer = arena.alloc<float>(int64_t{p.rows} * heads * dims[part]);
      transforms[part] = {{buffer, DType::kFloat32}, heads, part < 2 ? hadamard_size : 1, to};
      targets[part] = {false, {buffer, DType::kFloat32, dims[part], KvQuantMode::kNone}};
    }
  }

  AttentionProblem reading_queries(AttentionProblem p) const {
    p.q.data = queries;
    return p;
  }

  char* queries;
  Target targets[3];
  HeadTransform transforms[3] = {};
};

struct Workspace : Targets {
  Workspace(Arena& arena, const AttentionProblem& p) : Targets(arena, p, p), plan(arena, p) {}
  AttentionPlan plan;
};

struct SparseWorkspace : Targets {
  SparseWorkspace(Arena& arena, const LatentAttentionArgs& a)
      : Targets(arena, problem_of(a), problem_of(a)),
        attention(arena, a, reading_queries(problem_of(a))) {}
  SelectedAttention attention;
};

struct IndexerWorkspace : Targets {
  IndexerWorkspace(Arena& arena, const SelectKeysArgs& a)
      : Targets(arena, problem_of(a), problem_of(a)), selection(arena, a) {}
  KeySelection selection;
};

struct ExpandedWorkspace : Targets {
  ExpandedWorkspace(Arena& arena, const ExpandedAttentionArgs& a)
      : Targets(arena, problem_of(a.attention), problem_of(a)),
        expansion(arena, a, problem_of(a)) {}
  LatentExpansion expansion;
};

void check_size(int64_t query_heads, int64_t keys) {
  if (max64(query_heads, keys) > kMaxSeqLen) fail("the input is too large for one call");
}

void check_dim(const char* what, int64_t dim, int limit) {
  if (dim > limit) fail("on a GPU %s has at most %d channels, got %" PRId64, what, limit, dim);
}

bool has_tokens(const PagedBatch& b, int64_t heads) {
  check_size(b.tokens * heads, 0);
  if (b.tokens > 0 && b.sequences == 0)
    fail("query_starts must end at the %" PRId64 " rows given", b.tokens);
  return b.tokens > 0;
}

void write_cache(CacheWrite w, const Targets& t, void* stream) {
  int64_t threads = 0;
  for (const HeadCopy& copy : w.copies) threads += copy.threads();
  w.blocks_per_token = ceil_div(threads, kMaxThreads);
  launch(rope_and_cache_kernel, w.plan.blocks() + int64_t{w.problem.rows} * w.blocks_per_token,
         kMaxThreads, AttentionPlan::kSharedBytes, stream, w);
  transform_heads({w.problem, {t.transforms[0], t.transforms[1], t.transforms[2]}, 0}, stream);
}

void check_latent_dims(const LatentAttentionArgs& a) {
  check_dim("an MLA latent", a.latent_dim, kMaxLatentDim);
  check_dim("an MLA latent with its RoPE channels", a.cache.head_dim, kMaxLatentKeyDim);
}

// A head of q_latent has `q_dim` channels.
CacheWrite latent_write(const LatentAttentionArgs& a, int32_t q_dim, const Targets& t) {
  const int32_t heads = a.heads, latent = a.latent_dim, rest = a.cache.head_dim - latent,
                pairs = a.batch.rope_pairs;
  const Target queries = t.targets[0], keys = t.targets[1];
  return {problem_of(a),
          a.batch.rope,
          {{a.q_latent, 0, a.heads * q_dim, heads, q_dim, 0, queries, 0},
           {a.q_rope, 0, a.heads * rest, heads, rest, pairs, queries, q_dim},
           {a.latent, 0, latent, 1, latent, 0, keys, 0},
           {a.k_rope, 0, rest, 1, rest, pairs, keys, latent}}};
}

void attend_paged(CacheWrite w, const Workspace& workspace, void* stream) {
  w.problem.q.data = workspace.queries;
  w.plan = workspace.plan;
  write_cache(w, workspace, stream);
  w.plan.launch_attention(w.problem, stream);
}

}  // namespace

size_t workspace_bytes(const PagedAttentionArgs& a) { return bytes_of<Workspace>(problem_of(a)); }

void run(const PagedAttentionArgs& a, void* memory, void* stream) {
  check_dim("a head", max64(a.keys.head_dim, a.values.head_dim), kMaxPagedHeadDim);
  if (!has_tokens(a.batch, a.heads)) return;
  const AttentionProblem p = problem_of(a);
  auto w = lay_out<Workspace>(memory, p);
  if (a.read_only) w.transforms[1].heads = w.transforms[2].heads = 0;
  const int32_t pairs = a.batch.rope_pairs, new_heads = a.read_only ? 0 : p.kv_heads;
  const int64_t k = a.heads * p.qk_head_dim, v = k + new_heads * p.qk_head_dim,
                stride = v + new_heads * p.v_head_dim;
  attend_paged({p,
                a.batch.rope,
                {{a.qkv, 0, stride, p.heads, p.qk_head_dim, pairs, w.targets[0], 0},
                 {a.qkv, k, stride, new_heads, p.qk_head_dim, pairs, w.targets[1], 0},
                 {a.qkv, v, stride, new_heads, p.v_head_dim, 0, w.targets[2], 0}}},
               w, stream);
}

size_t workspace_bytes(const LatentAttentionArgs& a) {
  return a.selected ? bytes_of<SparseWorkspace>(a) : bytes_of<Workspace>(problem_of(a));
}

void run(const LatentAttentionArgs& a, void* memory, void* stream) {
  check_latent_dims(a);
  if (!has_tokens(a.batch, a.heads)) return;
  const AttentionProblem p = problem_of(a);
  if (a.selected) {
    check_size(0, a.batch.blocks * kCacheBlockTokens);
    const auto w = lay_out<SparseWorkspace>(memory, a);
    write_cache(latent_write(a, a.latent_dim, w), w, stream);
    w.attention.attend(a, p, stream);
  } else {
    const auto w = lay_out<Workspace>(memory, p);
    attend_paged(latent_write(a, a.latent_dim, w), w, stream);
  }
  if (is_quantized(a.cache)) {  // undoes the Hadamard transform of the cached latents
    const KvCache out{p.out, p.out_dtype, p.v_head_dim, KvQuantMode::kNone};
    transform_heads(
        {p,
         {{{p.out, p.out_dtype}, p.heads, key_hadamard_size(p.qk_head_dim, p.v_head_dim), out}},
         0},
        stream);
  }
}

size_t workspace_bytes(const SelectKeysArgs& a) { return bytes_of<IndexerWorkspace>(a); }

void run(const SelectKeysArgs& a, void* memory, void* stream) {
  check_dim("an indexer's head", a.cache.head_dim, kMaxIndexerDim);
  if (!has_tokens(a.batch, a.heads)) return;
  const auto w = lay_out<IndexerWorkspace>(memory, a);
  const AttentionProblem p = w.reading_queries(problem_of(a));
  const int32_t dim = p.qk_head_dim, pairs = a.batch.rope_pairs;
  write_cache({p,
               a.batch.rope,
               {{a.q, 0, a.heads * dim, p.heads, dim, pairs, w.targets[0], 0},
                {a.k, 0, dim, 1, dim, pairs, w.targets[1], 0}}},
              w, stream);
  w.selection.select(a, p, stream);
}

size_t workspace_bytes(const ExpandedAttentionArgs& a) { return bytes_of<ExpandedWorkspace>(a); }

void run(const ExpandedAttentionArgs& a, void* memory, void* stream) {
  const AttentionProblem p = problem_of(a);
  check_latent_dims(a.attention);
  check_dim("a head", max64(p.qk_head_dim, p.v_head_dim), kMaxHeadDim);
  check_size(0, a.max_blocks * kCacheBlockTokens);
  if (!has_tokens(a.attention.batch, p.heads)) return;
  const auto w = lay_out<ExpandedWorkspace>(memory, a);
  const CacheWrite write = latent_write(a.attention, a.key_up.inputs, w);
  write_cache(write, w, stream);
  w.expansion.attend(write.problem, w.queries, stream);
}

size_t workspace_bytes(const AttentionArgs& a) { return bytes_of<AttentionPlan>(problem_of(a)); }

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
  const auto plan = lay_out<AttentionPlan>(memory, p);
  plan.launch_planning(p, stream);
  plan.launch_attention(p, stream);
}

}  // namespace pm::gpu
