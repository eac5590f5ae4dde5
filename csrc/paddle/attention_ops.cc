// rope_table and the attention ops.
#include <cmath>

#include "call.h"
#include "registry.h"

namespace pm::binding {
namespace {

// Of each token in a cache of 8 bits.
constexpr int64_t kScaleBytes = sizeof(float);

// The Python face sends 0 for the usual scale.
float softmax_scale(const Call& call, float scale, int64_t qk_head_dim) {
  call.require(std::isfinite(scale), "scale must be finite, got ", scale);
  return scale == 0 ? 1 / std::sqrt(static_cast<double>(qk_head_dim)) : scale;
}

Tensors rope_table(const Tensor& positions, const Tensor& frequencies, float scale) {
  Call call("rope_table", "positions", positions);
  call.expect_shape("positions", positions, "[tokens]", {kAnySize});
  call.expect_shape("frequencies", frequencies, "[pairs]", {kAnySize});
  const int64_t tokens = positions.numel(), pairs = frequencies.numel();
  return call.launch(
      &Backend::rope_table,
      {call.indices("positions", positions), call.floats("frequencies", frequencies), tokens, pairs,
       scale, call.output<float>({tokens, 2 * pairs}, DataType::FLOAT32)});
}

Shapes rope_table_shapes(const Shapes& inputs, const Attributes&) {
  const int64_t pairs = size_of(inputs[1], 0);
  return {{size_of(inputs[0], 0), pairs < 0 ? -1 : 2 * pairs}};
}

DataTypes rope_table_types(const DataTypes&, const Attributes&) { return {DataType::FLOAT32}; }

const Registration<rope_table, rope_table_shapes, rope_table_types> rope_table_op(
    {"rope_table", {"positions", "frequencies", "scale"}, {"table"}});

KvCache cache_of(Call& call, const char* name, const Tensor& tensor, int64_t blocks,
                 int64_t kv_heads) {
  call.expect_shape(name, tensor, "[blocks, kv_heads, block tokens, width]",
                    {blocks, kv_heads, kCacheBlockTokens, kAnySize});
  call.require(tensor.numel() > 0, name, " must not be empty");
  const int64_t width = tensor.dims()[3];
  if (tensor.dtype() == DataType::INT8 || tensor.dtype() == DataType::UINT8) {
    const KvCache cache{call.in_place(name, tensor), DType::kFloat16, width - kScaleBytes,
                        tensor.dtype() == DataType::INT8 ? KvQuantMode::kInt8 : KvQuantMode::kE4M3};
    call.require(cache.head_dim > 0, name,
                 "'s last axis must be a head's width and 4 bytes for its scale");
    call.require(cache.quant_mode == KvQuantMode::kInt8 || std::string(name) == "value_cache", name,
                 " must not be uint8: E4M3 is for values only");
    call.require(reinterpret_cast<uintptr_t>(cache.data) % 16 == 0, name, " is not aligned");
    return cache;
  }
  const DType dtype = call.float_type(name, tensor);
  call.require(dtype != DType::kBFloat16, name,
               " must be float16, float32 or 8 bits, got bfloat16");
  return {call.in_place(name, tensor), dtype, width, KvQuantMode::kNone};
}

// Both tensors are contiguous.
bool overlap(const Tensor& a, const Tensor& b) {
  const auto begin = [](const Tensor& x) { return reinterpret_cast<uintptr_t>(x.data()); };
  const auto end = [&](const Tensor& x) { return begin(x) + x.numel() * phi::SizeOf(x.dtype()); };
  return begin(a) < end(b) && begin(b) < end(a);
}

PagedBatch paged_batch(Call& call, int64_t tokens, const Tensor& cache, const Tensor& block_tables,
                       const Tensor& query_starts, const Tensor& lengths, const Tensor* rope,
                       int64_t rotatable) {
  call.expect_shape("block_tables", block_tables, "[sequences, blocks]", {kAnySize, kAnySize});
  const int64_t sequences = block_tables.dims()[0];
  call.expect_shape("query_starts", query_starts, "[sequences + 1]", {sequences + 1});
  call.expect_shape("lengths", lengths, "[sequences]", {sequences});
  if (rope) {
    call.expect_shape("rope", *rope, "[tokens, rotated channels]", {tokens, kAnySize});
    call.require(rope->dims()[1] % 2 == 0 && rope->dims()[1] <= rotatable,
                 "rope must have an even width of at most ", rotatable, ", got ", rope->dims()[1]);
  }
  return {tokens,
          cache.dims()[0],
          call.indices("block_tables", block_tables),
          call.indices("query_starts", query_starts),
          call.indices("lengths", lengths),
          sequences,
          block_tables.dims()[1],
          rope ? call.floats("rope", *rope) : nullptr,
          rope ? rope->dims()[1] / 2 : 0};
}

Tensors windowed_attention(const Tensor& qkv, const Tensor& key_cache, const Tensor& value_cache,
                           const Tensor& block_tables, const Tensor& query_starts,
                           const Tensor& lengths, const OptionalTensor& rope, float scale,
                           int64_t window) {
  Call call("paged_attention", "qkv", qkv);
  PagedAttentionArgs a{};
  a.dtype = call.dtype();
  a.keys = cache_of(call, "key_cache", key_cache, kAnySize, kAnySize);
  a.kv_heads = key_cache.dims()[1];
  a.values = cache_of(call, "value_cache", value_cache, key_cache.dims()[0], a.kv_heads);
  call.require(!overlap(key_cache, value_cache), "key_cache and value_cache must not share memory");
  call.expect_shape("qkv", qkv, "[tokens, channels]", {kAnySize, kAnySize});
  const int64_t query_channels = qkv.dims()[1] - a.kv_heads * (a.keys.head_dim + a.values.head_dim);
  call.require(query_channels > 0 && query_channels % (a.kv_heads * a.keys.head_dim) == 0, "qkv's ",
               qkv.dims()[1], " channels are not a whole group of query heads, a key of ",
               a.keys.head_dim, " and a value of ", a.values.head_dim, " for each of ", a.kv_heads,
               " KV heads");
  a.heads = query_channels / a.keys.head_dim;
  a.batch = paged_batch(call, qkv.dims()[0], key_cache, block_tables, query_starts, lengths,
                        rope.get_ptr(), a.keys.head_dim);
  call.require(window >= 0, "window must be positive, got ", window);
  a.window = window;
  a.qkv = call.activations("qkv", qkv);
  a.scale = softmax_scale(call, scale, a.keys.head_dim);
  a.out = call.activation_output({a.batch.tokens, a.heads * a.values.head_dim}, qkv.dtype());
  return call.launch(&Backend::paged_attention, a);
}

// Exported programs store an op's attributes, so the one with a window has a name of its own.
Tensors paged_attention(const Tensor& qkv, const Tensor& key_cache, const Tensor& value_cache,
                        const Tensor& block_tables, const Tensor& query_starts,
                        const Tensor& lengths, const OptionalTensor& rope, float scale) {
  return windowed_attention(qkv, key_cache, value_cache, block_tables, query_starts, lengths, rope,
                            scale, 0);
}

// Shape inference is not told the caches' types, so this one's attributes say which are coded.
Tensors coded_attention(const Tensor& qkv, const Tensor& key_cache, const Tensor& value_cache,
                        const Tensor& block_tables, const Tensor& query_starts,
                        const Tensor& lengths, const OptionalTensor& rope, float scale,
                        int64_t window, bool, bool) {
  return windowed_attention(qkv, key_cache, value_cache, block_tables, query_starts, lengths, rope,
                            scale, window);
}

Shapes paged_attention_shapes(const Shapes& inputs, const Attributes& attributes) {
  const auto width = [&](size_t cache) {
    const bool coded = attributes.size() > 2 && paddle::any_cast<bool>(attributes[1 + cache]);
    return size_of(inputs[cache], 3) - (coded ? kScaleBytes : 0);
  };
  const int64_t channels = size_of(inputs[0], 1), kv_heads = size_of(inputs[1], 1);
  const int64_t qk_head_dim = width(1), v_head_dim = width(2);
  const int64_t query_channels = channels - kv_heads * (qk_head_dim + v_head_dim);
  const bool known = kv_heads > 0 && qk_head_dim > 0 && v_head_dim > 0 && query_channels > 0;
  return {{size_of(inputs[0], 0), known ? query_channels / qk_head_dim * v_head_dim : -1}};
}

const Registration<coded_attention, paged_attention_shapes> coded_attention_op(
    {"coded_attention",
     {"qkv", "key_cache", "value_cache", "block_tables", "query_starts", "lengths", "rope", "scale",
      "window", "coded_keys", "coded_values"},
     {"out"},
     {"key_cache", "value_cache"}});

const Registration<paged_attention, paged_attention_shapes> paged_attention_op(
    {"paged_attention",
     {"qkv", "key_cache", "value_cache", "block_tables", "query_starts", "lengths", "rope",
      "scale"},
     {"out"},
     {"key_cache", "value_cache"}});

const Registration<windowed_attention, paged_attention_shapes> windowed_attention_op(
    {"windowed_attention",
     {"qkv", "key_cache", "value_cache", "block_tables", "query_starts", "lengths", "rope", "scale",
      "window"},
     {"out"},
     {"key_cache", "value_cache"}});

Tensors latent_attention(const Tensor& q_latent, const Tensor& q_rope, const Tensor& latent,
                         const Tensor& k_rope, const Tensor& cache, const Tensor& block_tables,
                         const Tensor& query_starts, const Tensor& lengths, const Tensor& rope,
                         float scale) {
  Call call("latent_attention", "q_latent", q_latent);
  LatentAttentionArgs a{};
  a.dtype = call.dtype();
  a.cache = cache_of(call, "cache", cache, kAnySize, 1);
  call.expect_shape("latent", latent, "[tokens, latent width]", {kAnySize, kAnySize});
  const int64_t tokens = latent.dims()[0];
  a.latent_dim = latent.dims()[1];
  const int64_t rope_width = a.cache.head_dim - a.latent_dim;
  call.require(a.latent_dim > 0 && rope_width > 0, "latent must have 1 to ", a.cache.head_dim - 1,
               " of the cache's channels, got ", a.latent_dim);
  call.expect_shape("k_rope", k_rope, "[tokens, the rest of the cache's width]",
                    {tokens, rope_width});
  call.expect_shape("q_latent", q_latent, "[tokens, heads * latent width]", {tokens, kAnySize});
  a.heads = q_latent.dims()[1] / a.latent_dim;
  call.require(a.heads > 0 && q_latent.dims()[1] % a.latent_dim == 0, "q_latent's ",
               q_latent.dims()[1], " channels are not whole heads of ", a.latent_dim);
  call.expect_shape("q_rope", q_rope, "[tokens, heads * k_rope's width]",
                    {tokens, a.heads * rope_width});
  a.batch =
      paged_batch(call, tokens, cache, block_tables, query_starts, lengths, &rope, rope_width);
  a.q_latent = call.activations("q_latent", q_latent);
  a.q_rope = call.activations("q_rope", q_rope);
  a.latent = call.activations("latent", latent);
  a.k_rope = call.activations("k_rope", k_rope);
  a.scale = softmax_scale(call, scale, a.cache.head_dim);
  a.out = call.activation_output(q_latent.shape(), q_latent.dtype());
  return call.launch(&Backend::latent_attention, a);
}

const Registration<latent_attention, shape_of_first_input> latent_attention_op(
    {"latent_attention",
     {"q_latent", "q_rope", "latent", "k_rope", "cache", "block_tables", "query_starts", "lengths",
      "rope", "scale"},
     {"out"},
     {"cache"}});

Tensors attention(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& lengths,
                  bool causal, const std::string& padding_side, float scale) {
  Call call("attention", "q", q);
  AttentionArgs a{};
  a.dtype = call.dtype();
  call.expect_shape("q", q, "[batch, queries, heads, width]",
                    {kAnySize, kAnySize, kAnySize, kAnySize});
  a.batch = q.dims()[0];
  a.queries = q.dims()[1];
  a.heads = q.dims()[2];
  a.qk_head_dim = q.dims()[3];
  call.require(a.heads > 0 && a.qk_head_dim > 0, "q must have heads, and they must have channels");
  call.expect_shape("k", k, "[batch, keys, kv_heads, width]",
                    {a.batch, kAnySize, kAnySize, a.qk_head_dim});
  a.keys = k.dims()[1];
  a.kv_heads = k.dims()[2];
  call.require(a.kv_heads > 0 && a.heads % a.kv_heads == 0, "k's ", a.kv_heads,
               " heads must divide q's ", a.heads);
  call.require(!causal || a.keys >= a.queries, "k must have at least q's ", a.queries,
               " tokens for causal attention, got ", a.keys);
  call.expect_shape("v", v, "[batch, keys, kv_heads, value width]",
                    {a.batch, a.keys, a.kv_heads, kAnySize});
  a.v_head_dim = v.dims()[3];
  call.require(a.v_head_dim > 0, "v's heads must have channels");
  if (lengths) {
    call.expect_shape("lengths", *lengths, "[batch]", {a.batch});
    a.lengths = call.indices("lengths", *lengths);
  }
  a.q = call.activations("q", q);
  a.k = call.activations("k", k);
  a.v = call.activations("v", v);
  a.causal = causal;
  a.left_padded =
      call.choose<bool>("padding_side", padding_side, {{"right", false}, {"left", true}});
  a.scale = softmax_scale(call, scale, a.qk_head_dim);
  a.out = call.activation_output({a.batch, a.queries, a.heads, a.v_head_dim}, q.dtype());
  return call.launch(&Backend::attention, a);
}

Shapes attention_shapes(const Shapes& inputs, const Attributes&) {
  const Shape& q = inputs[0];
  return {{size_of(q, 0), size_of(q, 1), size_of(q, 2), size_of(inputs[2], 3)}};
}

const Registration<attention, attention_shapes> attention_op(
    {"attention", {"q", "k", "v", "lengths", "causal", "padding_side", "scale"}, {"out"}});

}  // namespace
}  // namespace pm::binding
