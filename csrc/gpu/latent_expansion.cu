// Gathers the latents, and then expands and attends a group of heads at a time. Groups bound the
// memory as chunks of keys would, and need no merge of softmax states.
#include "gpu/latent_expansion.h"

namespace pm::gpu {
namespace {

// A group's keys and values take at most this much, unless one head's take more.
constexpr int64_t kGroupBytes = 256 << 20;
// This many heads fill any card, so more would only take memory.
constexpr int kGroupHeads = 32;

struct GatherParams {
  AttentionProblem cached;
  int32_t max_blocks;
  int32_t* block_tables;  // as the cache's, but of the gathered blocks
  void* out;              // [max_blocks * kCacheBlockTokens, cached.qk_head_dim]
  DType dtype;
};

// Each warp copies one cached key, and undoes its quantisation. Rows without a key are zeros.
PM_KERNEL(kLanes) void gather_latents_kernel(const GatherParams g) {
  wait_for_earlier_kernels();
  const AttentionProblem& p = g.cached;
  const auto find_block = [&](int block) {
    return find_work_item(block, p.sequences, [&](int s) {
      const Sequence sequence = p.sequence(s);
      return sequence.queries ? ceil_div(sequence.length, kCacheBlockTokens) : 0;
    });
  };
  if (block_index() == 0) p.faults.check(find_block(g.max_blocks).segment < 0, Fault::kLengths);
  const int block = block_index() / kCacheBlockTokens, slot = block_index() % kCacheBlockTokens;
  const auto [s, entry] = find_block(block);
  int64_t index = -1;
  if (s >= 0) {
    if (slot == 0 && lane_index() == 0) g.block_tables[s * p.max_seq_blocks + entry] = block;
    const Sequence sequence = p.sequence(s);
    const int position = entry * kCacheBlockTokens + slot;
    if (position < sequence.length) index = p.key_index(s, sequence, position, 0);
  }
  const int dim = p.qk_head_dim;
  const int64_t start = int64_t{block_index()} * dim;
  if (index < 0 || !p.k.quantized()) {
    for (int i = lane_index() * kVec; i < dim; i += kLanes * kVec) {
      store_vec(g.out, start + i, g.dtype, dim - i,
                index < 0 ? Vec{} : load_vec(p.k.data, index * dim + i, p.k.dtype, dim - i));
    }
    return;
  }
  const QuantizedKey key(p.k.data, dim, index);
  float* x = reinterpret_cast<float*>(shared_memory());
  for (int i = lane_index(); i < dim; i += kLanes) x[i] = int8_t(key.codes[i]) * *key.scale;
  hadamard_transform(x, dim, key_hadamard_size(dim, p.v_head_dim));
  for (int i = lane_index(); i < dim; i += kLanes) store_element(g.out, start + i, g.dtype, x[i]);
}

// Writes an up-projection, in any format, into a zeroed matrix [heads, head_dim, width] that takes
// a whole cached key. key_up is stored transposed, and its matrix also copies the RoPE channels.
struct WeightParams {
  Weight weight;
  bool is_key_up;
  int32_t head_dim, width;
  void* out;
  DType dtype;

  PM_HOST_DEVICE int64_t threads() const {
    return weight.groups * weight.outputs * ceil_div(code_count(weight), kVec);
  }
};

PM_KERNEL(kMaxThreads) void write_expansion_kernel(const WeightParams p) {
  wait_for_earlier_kernels();
  const int64_t thread = int64_t{block_index()} * kMaxThreads + thread_index();
  if (thread >= p.threads()) return;
  Weight w = p.weight;
  const int outputs = w.outputs, slots = code_count(w), vecs = ceil_div(slots, kVec);
  const int head = thread / (outputs * vecs), item = thread % (outputs * vecs);
  // Adjacent threads write adjacent columns.
  const int output = p.is_key_up ? item % outputs : item / vecs;
  const int first_slot = (p.is_key_up ? item / outputs : item % vecs) * kVec;
  const char* matrix = static_cast<const char*>(w.data) + head * matrix_bytes(w);
  w.data = matrix;
  const auto store = [&](int row, int column, float value) {
    store_element(p.out, (int64_t{head} * p.head_dim + row) * p.width + column, p.dtype, value);
  };
  const Vec vec = load_weights(w, output, first_slot);
  PM_UNROLL
  for (int i = 0; i < kVec; ++i) {
    uint32_t input = first_slot + i;
    if (first_slot + i >= slots) continue;
    if (w.groupwise.slots)
      input = reinterpret_cast<const uint32_t*>(matrix + order_offset(w))[input];
    if (input < w.inputs)
      store(p.is_key_up ? input : output, p.is_key_up ? output : input, vec.value[i]);
  }
  for (int i = item; p.is_key_up && i < p.width - outputs; i += outputs * vecs)
    store(w.inputs + i, outputs + i, 1);
}

void clear(void* memory, int64_t bytes, void* stream) {
  check(PM_RUNTIME(MemsetAsync)(memory, 0, bytes, static_cast<Stream>(stream)),
        "clearing a workspace");
}

}  // namespace

LatentExpansion::LatentExpansion(Arena& arena, const ExpandedAttentionArgs& a,
                                 const AttentionProblem& expanded)
    : key_up_(a.key_up), value_up_(a.value_up), group_(expanded) {
  AttentionProblem& p = group_;
  const DType dtype = p.operand_dtype;
  const int64_t keys = a.max_blocks * kCacheBlockTokens, width = a.attention.cache.head_dim,
                size = element_bytes(dtype),
                head_bytes = keys * (p.qk_head_dim + p.v_head_dim) * size;
  p.heads = max64(min64(kGroupBytes / max64(head_bytes, 1), kGroupHeads), 1);
  while (p.row_heads % p.heads) --p.heads;
  p.kv_heads = p.heads;
  p.block_tables = block_tables_ = arena.alloc<int32_t>(p.sequences * p.max_seq_blocks);
  latents_ = arena.alloc<char>(keys * width * size);
  for (int part = 0; part < 2; ++part) {
    const int64_t dim = part == 0 ? p.qk_head_dim : p.v_head_dim;
    weights_[part] = arena.alloc<char>(p.row_heads * dim * width * size);
    MatmulArgs& gemm = gemms_[part] = {};
    gemm.dtype = gemm.out_dtype = dtype;
    gemm.x = latents_;
    gemm.rows = gemm.x_rows = keys;
    const auto format = dtype == DType::kFloat16 ? WeightFormat::kFloat16 : WeightFormat::kFloat32;
    gemm.weight = {weights_[part], format, false, 1, p.heads * dim, width, false, {}};
    (part == 0 ? p.k : p.v).data = gemm.out = arena.alloc<char>(keys * p.heads * dim * size);
  }
  gemm_workspace_ =
      arena.alloc<char>(max64(workspace_bytes(gemms_[0]), workspace_bytes(gemms_[1])));
  plan_ = AttentionPlan(arena, p);
}

void LatentExpansion::attend(const AttentionProblem& cached, const char* queries,
                             void* stream) const {
  AttentionProblem p = group_;
  const DType dtype = p.operand_dtype;
  const int32_t width = cached.qk_head_dim, dims[] = {p.qk_head_dim, p.v_head_dim};
  const int64_t size = element_bytes(dtype);
  // Entries past max_blocks stay zero, so that attention adds no second fault to the gather's.
  clear(block_tables_, p.sequences * p.max_seq_blocks * sizeof(int32_t), stream);
  launch(gather_latents_kernel, p.blocks * kCacheBlockTokens, kLanes, width * sizeof(float), stream,
         {cached, int32_t(p.blocks), block_tables_, latents_, dtype});
  for (int part = 0; part < 2; ++part) {
    const WeightParams w{
        part == 0 ? key_up_ : value_up_, part == 0, dims[part], width, weights_[part], dtype};
    clear(w.out, size * p.row_heads * w.head_dim * width, stream);
    launch(write_expansion_kernel, ceil_div(w.threads(), kMaxThreads), kMaxThreads, 0, stream, w);
  }
  plan_.launch_planning(p, stream);
  for (int64_t head = 0; head < p.row_heads; head += p.heads) {
    for (int part = 0; part < 2; ++part) {
      MatmulArgs gemm = gemms_[part];
      gemm.weight.data = weights_[part] + head * dims[part] * width * size;
      run(gemm, gemm_workspace_, stream);
    }
    p.q.data = queries + head * p.qk_head_dim * size;
    p.out = static_cast<char*>(group_.out) + head * p.v_head_dim * element_bytes(p.out_dtype);
    plan_.launch_attention(p, stream);
  }
}

}  // namespace pm::gpu
