// rope_table and the attention ops.
#include <cmath>

#include "common/support.h"
#include "ops/call.h"

namespace pm::binding {
namespace {

// A quantised cache stores a float32 scale for each token and head.
constexpr int64_t kScaleBytes = sizeof(float);

// A scale of 0 stands for 1 / sqrt(head_dim).
float softmax_scale(const Call& call, int64_t head_dim) {
  const float scale = call.number("scale");
  require(std::isfinite(scale), "scale must be finite, got ", scale);
  return scale == 0 ? 1 / std::sqrt(static_cast<double>(head_dim)) : scale;
}

OutputSpecs rope_table_outputs(const Arguments& in) {
  return {{{in["positions"].size(0), size_product(2, in["frequencies"].size(0))}, kFloat32}};
}

void rope_table(Call& call) {
  const int64_t tokens = call.expect_shape("positions", "[tokens]", {kAnySize}).size(0);
  const int64_t pairs = call.expect_shape("frequencies", "[pairs]", {kAnySize}).size(0);
  call.launch(&Backend::rope_table, {call.indices("positions"), call.floats("frequencies"), tokens,
                                     pairs, call.number("scale"), call.output<float>()});
}

const Op rope_table_op("rope_table", {"positions", "frequencies", option("scale", 1.f)},
                       rope_table_outputs, rope_table);

bool is_8_bit(const TensorView& cache) { return cache.dtype == kInt8 || cache.dtype == kUint8; }

KvCache kv_cache(Call& call, std::string_view name, int64_t blocks, int64_t kv_heads) {
  const TensorView& tensor = call.expect_shape(name, "[blocks, kv_heads, block size, head_dim]",
                                               {blocks, kv_heads, kCacheBlockTokens, kAnySize});
  require(tensor.numel() > 0, name, " must not be empty");
  if (is_8_bit(tensor)) {
    const KvCache cache{call.in_place(name), DType::kFloat16, tensor.size(3) - kScaleBytes,
                        tensor.dtype == kInt8 ? KvQuantMode::kInt8 : KvQuantMode::kE4M3};
    require(cache.head_dim > 0, name, "'s last axis must be head_dim plus 4 bytes for a scale");
    require(tensor.dtype == kInt8 || name == "value_cache", name,
            " must not be uint8: E4M3 is for values only");
    require(reinterpret_cast<uintptr_t>(cache.data) % 16 == 0, name, " is not aligned");
    return cache;
  }
  const DType dtype = DType(call.float_type(name));
  require(dtype != DType::kBFloat16, name, " must be float16, float32 or 8 bits, got bfloat16");
  return {call.in_place(name), dtype, tensor.size(3), KvQuantMode::kNone};
}

bool caches_overlap(const TensorView& a, const TensorView& b) {
  const auto begin = [](const TensorView& x) { return reinterpret_cast<uintptr_t>(x.data); };
  const auto end = [&](const TensorView& x) {
    return begin(x) + x.numel() * (is_8_bit(x) ? 1 : element_bytes(DType(x.dtype)));
  };
  return begin(a) < end(b) && begin(b) < end(a);
}

PagedBatch paged_batch(Call& call, int64_t tokens, int64_t blocks, int64_t max_rope_dim) {
  const auto& tables =
      call.expect_shape("block_tables", "[sequences, blocks]", {kAnySize, kAnySize});
  const int64_t sequences = tables.size(0);
  call.expect_shape("query_starts", "[sequences + 1]", {sequences + 1});
  call.expect_shape("lengths", "[sequences]", {sequences});
  const auto& rope = call.expect_shape("rope", "[tokens, rotated channels]", {tokens, kAnySize});
  const int64_t rope_dim = rope ? rope.size(1) : 0;
  require(rope_dim % 2 == 0 && rope_dim <= max_rope_dim, "rope must have an even width of at most ",
          max_rope_dim, ", got ", rope_dim);
  return {tokens,
          blocks,
          call.indices("block_tables"),
          call.indices("query_starts"),
          call.indices("lengths"),
          sequences,
          tables.size(1),
          call.floats("rope"),
          rope_dim / 2};
}

OutputSpecs paged_attention_outputs(const Arguments& in) {
  // A graph infers shapes without types, so two options tell it which caches are quantised.
  const auto head_dim = [&](const TensorView& cache, const char* option) {
    const bool quantized = cache.dtype == kOther ? in.flag(option) : is_8_bit(cache);
    return cache.size(3) - (quantized ? kScaleBytes : 0);
  };
  const TensorView &qkv = in["qkv"], &keys = in["key_cache"];
  const int64_t qk_dim = head_dim(keys, "quantized_keys"),
                v_dim = head_dim(in["value_cache"], "quantized_values");
  const int64_t new_heads = in.flag("read_only") ? 0 : keys.size(1);
  const int64_t query_channels = qkv.size(1) - new_heads * (qk_dim + v_dim);
  const bool known = keys.size(1) > 0 && qk_dim > 0 && v_dim > 0 && query_channels > 0;
  return {{{qkv.size(0), known ? query_channels / qk_dim * v_dim : kAnySize}, qkv.dtype}};
}

void paged_attention(Call& call) {
  const TensorView& key_cache = call["key_cache"];
  PagedAttentionArgs a{};
  a.dtype = call.dtype();
  a.keys = kv_cache(call, "key_cache", kAnySize, kAnySize);
  a.kv_heads = key_cache.size(1);
  a.values = kv_cache(call, "value_cache", key_cache.size(0), a.kv_heads);
  require(!caches_overlap(key_cache, call["value_cache"]),
          "key_cache and value_cache must not share memory");
  const auto& qkv = call.expect_shape("qkv", "[tokens, channels]", {kAnySize, kAnySize});
  a.read_only = call.flag("read_only");
  const int64_t new_heads = a.read_only ? 0 : a.kv_heads;
  const int64_t query_channels = qkv.size(1) - new_heads * (a.keys.head_dim + a.values.head_dim);
  require(query_channels > 0 && query_channels % (a.kv_heads * a.keys.head_dim) == 0, "qkv's ",
          qkv.size(1), " channels are not a whole group of query heads for each of ", a.kv_heads,
          " KV heads, with ", new_heads, " keys of ", a.keys.head_dim, " and values of ",
          a.values.head_dim);
  a.heads = query_channels / a.keys.head_dim;
  a.batch = paged_batch(call, qkv.size(0), key_cache.size(0), a.keys.head_dim);
  a.window = call.integer("window");
  require(a.window >= 0, "window must be positive, got ", a.window);
  call.expect_shape("sinks", "[query heads]", {a.heads});
  a.sinks = call.floats("sinks");
  a.qkv = call.activations("qkv");
  a.scale = softmax_scale(call, a.keys.head_dim);
  a.out = call.output();
  call.launch(&Backend::paged_attention, a);
}

const Op paged_attention_op("paged_attention",
                            {"qkv", in_place("key_cache"), in_place("value_cache"), "block_tables",
                             "query_starts", "lengths", optional("rope"), optional("sinks"),
                             option("scale", 0.f), option("window", 0), option("read_only", false),
                             option("quantized_keys", false), option("quantized_values", false)},
                            paged_attention_outputs, paged_attention);

// Reads the arguments that both MLA ops share. The caller sets q_latent, scale and out.
template <class CountHeads>
LatentAttentionArgs latent_args(Call& call, CountHeads count_heads) {
  LatentAttentionArgs a{};
  a.dtype = call.dtype();
  a.cache = kv_cache(call, "cache", kAnySize, 1);
  const auto& latent = call.expect_shape("latent", "[tokens, latent_dim]", {kAnySize, kAnySize});
  a.latent_dim = latent.size(1);
  const int64_t tokens = latent.size(0), rope_dim = a.cache.head_dim - a.latent_dim;
  require(a.latent_dim > 0 && rope_dim > 0, "latent must have 1 to ", a.cache.head_dim - 1,
          " of the cache's channels, got ", a.latent_dim);
  call.expect_shape("k_rope", "[tokens, head_dim - latent_dim]", {tokens, rope_dim});
  a.heads = count_heads(tokens, a.latent_dim);
  call.expect_shape("q_rope", "[tokens, heads * k_rope's width]", {tokens, a.heads * rope_dim});
  a.batch = paged_batch(call, tokens, call["cache"].size(0), rope_dim);
  a.q_rope = call.activations("q_rope");
  a.latent = call.activations("latent");
  a.k_rope = call.activations("k_rope");
  return a;
}

void latent_attention(Call& call) {
  LatentAttentionArgs a = latent_args(call, [&](int64_t tokens, int64_t latent_dim) {
    const int64_t channels =
        call.expect_shape("q_latent", "[tokens, heads * latent_dim]", {tokens, kAnySize}).size(1);
    require(channels > 0 && channels % latent_dim == 0, "q_latent's ", channels,
            " channels are not whole heads of ", latent_dim);
    return channels / latent_dim;
  });
  a.q_latent = call.activations("q_latent");
  if (call["selected"]) {
    a.top_k = call.expect_shape("selected", "[tokens, top_k]", {a.batch.tokens, kAnySize}).size(1);
    require(a.top_k > 0, "selected must have at least one column");
    a.selected = call.indices("selected");
  }
  a.scale = softmax_scale(call, a.cache.head_dim);
  a.out = call.output();
  call.launch(&Backend::latent_attention, a);
}

const Op latent_attention_op("latent_attention",
                             {"q_latent", "q_rope", "latent", "k_rope", in_place("cache"),
                              "block_tables", "query_starts", "lengths", "rope",
                              option("scale", 0.f), optional("selected")},
                             like_first_input, latent_attention);

OutputSpecs select_keys_outputs(const Arguments& in) {
  return {{{in["q"].size(0), in.integer("top_k")}, kInt32}};
}

void select_keys(Call& call) {
  SelectKeysArgs a{};
  a.dtype = call.dtype();
  a.cache = kv_cache(call, "cache", kAnySize, 1);
  const auto& weights = call.expect_shape("weights", "[tokens, heads]", {kAnySize, kAnySize});
  const int64_t tokens = weights.size(0);
  a.heads = weights.size(1);
  require(a.heads > 0, "weights must have at least one head");
  call.expect_shape("q", "[tokens, heads * head_dim]", {tokens, a.heads * a.cache.head_dim});
  call.expect_shape("k", "[tokens, head_dim]", {tokens, a.cache.head_dim});
  a.batch = paged_batch(call, tokens, call["cache"].size(0), a.cache.head_dim);
  a.top_k = call.integer_in("top_k", 1, kMaxDim);
  require(tokens * a.top_k < INT32_MAX, "top_k times the tokens must be below 2^31");
  a.q = call.activations("q");
  a.k = call.activations("k");
  a.weights = call.floats("weights");
  a.selected = call.output<int32_t>();
  call.launch(&Backend::select_keys, a);
}

const Op select_keys_op("select_keys",
                        {"q", "k", "weights", in_place("cache"), "block_tables", "query_starts",
                         "lengths", optional("rope"), option("top_k", 1)},
                        select_keys_outputs, select_keys);

OutputSpecs expanded_attention_outputs(const Arguments& in) {
  const int64_t channels =
      size_product(in["value_up"].size(0), in.weight_layout("value_up").outputs);
  return {{{in["q_nope"].size(0), channels}, in["q_nope"].dtype}};
}

void expanded_attention(Call& call) {
  const Weight key_up = call.weight("key_up", 3), value_up = call.weight("value_up", 3);
  LatentAttentionArgs a = latent_args(call, [&](int64_t tokens, int64_t latent_dim) {
    require(key_up.groups > 0 && key_up.outputs == latent_dim, "key_up must be [heads, ",
            latent_dim, ", nope_dim]");
    require(value_up.groups == key_up.groups && value_up.inputs == latent_dim, "value_up must be [",
            key_up.groups, ", v_head_dim, ", latent_dim, "]");
    call.expect_shape("q_nope", "[tokens, heads * nope_dim]",
                      {tokens, key_up.groups * key_up.inputs});
    require(tokens * key_up.groups < INT32_MAX, "q_nope must have fewer than 2^31 heads in all");
    return key_up.groups;
  });
  a.q_latent = call.activations("q_nope");
  a.scale = softmax_scale(call, key_up.inputs + a.cache.head_dim - a.latent_dim);
  const int64_t table_size = call["block_tables"].numel(),
                max_blocks = call.integer_in("max_blocks", 0, table_size);
  a.out = call.output();
  call.launch(&Backend::expanded_attention,
              {a, key_up, value_up, max_blocks ? max_blocks : table_size});
}

const Op expanded_attention_op("expanded_attention",
                               {"q_nope", "q_rope", "latent", "k_rope", weight("key_up"),
                                weight("value_up"), in_place("cache"), "block_tables",
                                "query_starts", "lengths", "rope", option("scale", 0.f),
                                option("max_blocks", 0)},
                               expanded_attention_outputs, expanded_attention);

OutputSpecs attention_outputs(const Arguments& in) {
  const TensorView& q = in["q"];
  return {{{q.size(0), q.size(1), q.size(2), in["v"].size(3)}, q.dtype}};
}

void attention(Call& call) {
  AttentionArgs a{};
  a.dtype = call.dtype();
  const auto& q = call.expect_shape("q", "[batch, queries, heads, head_dim]",
                                    {kAnySize, kAnySize, kAnySize, kAnySize});
  a.batch = q.size(0);
  a.queries = q.size(1);
  a.heads = q.size(2);
  a.qk_head_dim = q.size(3);
  require(a.heads > 0 && a.qk_head_dim > 0, "q must have heads, and they must have channels");
  const auto& k = call.expect_shape("k", "[batch, keys, kv_heads, head_dim]",
                                    {a.batch, kAnySize, kAnySize, a.qk_head_dim});
  a.keys = k.size(1);
  a.kv_heads = k.size(2);
  require(a.kv_heads > 0 && a.heads % a.kv_heads == 0, "k's ", a.kv_heads,
          " heads must divide q's ", a.heads);
  a.causal = call.flag("causal");
  require(!a.causal || a.keys >= a.queries, "k must have at least q's ", a.queries,
          " tokens for causal attention, got ", a.keys);
  call.expect_shape("v", "[batch, keys, kv_heads, v_head_dim]",
                    {a.batch, a.keys, a.kv_heads, kAnySize});
  a.v_head_dim = call["v"].size(3);
  require(a.v_head_dim > 0, "v's heads must have channels");
  call.expect_shape("lengths", "[batch]", {a.batch});
  a.lengths = call.indices("lengths");
  a.q = call.activations("q");
  a.k = call.activations("k");
  a.v = call.activations("v");
  a.left_padded =
      choose<bool>("padding_side", call.text("padding_side"), {{"right", false}, {"left", true}});
  a.scale = softmax_scale(call, a.qk_head_dim);
  a.out = call.output();
  call.launch(&Backend::attention, a);
}

const Op attention_op("attention",
                      {"q", "k", "v", optional("lengths"), option("causal", true),
                       option("padding_side", "right"), option("scale", 0.f)},
                      attention_outputs, attention);

}  // namespace
}  // namespace pm::binding
