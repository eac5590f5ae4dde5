// What every back end implements. Plain structs, pointers, sizes and a stream: nothing of Paddle.
//
// The caller has checked shapes and types, and all arrays are dense and row-major. Values that live
// in device memory (ids, offsets, lengths) are the back end's to check. A workspace size depends on
// the argument struct alone, never on what it points to, so a recorded launch can be replayed on
// new data.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pm {

// Tokens in one block of the paged KV cache.
constexpr int64_t kCacheBlockTokens = 64;
// Keeps an int8 dot product inside int32: 127 * 127 * 2^17 < 2^31.
constexpr int64_t kMaxQuantizedInputs = int64_t{1} << 17;
constexpr int64_t kMaxExperts = int64_t{1} << 16;
constexpr int64_t kMaxExpertGroups = 1024;
// Of either side of a weight matrix.
constexpr int64_t kMaxWidth = int64_t{1} << 24;

enum class DType : int32_t { kFloat32, kFloat16, kBFloat16 };
// kFp8 is E4M3 with a scale for every 128 inputs of a row, and kFp8By64 with one for every 64.
enum class WeightFormat : int32_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kA8W8,
  kA8W4,
  kWeightOnlyInt8,
  kWeightOnlyInt4,
  kFp8,
  kFp8By64,
};
enum class Fp8Format : int32_t { kE4M3, kE5M2 };
// Of a cache that has one byte a channel.
enum class Coding : int32_t { kNone, kInt8, kE4M3 };
enum class Nonlinearity : int32_t { kNone, kSilu, kGelu, kGeluTanh, kRelu, kRelu2 };
enum class Scoring : int32_t { kSoftmax, kSigmoid };

// When gated, the first half of a product's outputs goes through the nonlinearity and multiplies
// the second half.
struct Activation {
  Nonlinearity nonlinearity;
  bool gated;
};

// `groups` matrices of [outputs, inputs]: row-major, or in the layout of the back end's `pack`.
struct Weight {
  const void* data;
  WeightFormat format;
  bool packed;
  int64_t groups, outputs, inputs;
  bool transposed;  // a plain weight stored as [inputs, outputs], for a product with no activation
};

// Writes rows [first_row, first_row + rows) of a packed weight, counted through all its groups, so
// that a checkpoint can arrive in pieces. The packed memory starts out as zeros.
struct PackArgs {
  const void* source;  // [rows, inputs]; of the weight's own type unless that is quantised
  DType source_dtype;
  const float* scales;  // for an FP8 format, whose source is codes: [rows, groups of inputs]
  int64_t first_row, rows;
  void* packed;
  WeightFormat format;
  int64_t groups, outputs, inputs;
};

// codes = x / scale, rounded to nearest even and saturated.
struct ToFp8Args {
  DType dtype;
  const void* x;
  const float* given_scales;  // [rows], or null to bring each row's peak to the largest code
  int64_t rows, width;
  Fp8Format format;
  uint8_t* codes;
  float* scales;  // [rows]
};

struct FromFp8Args {
  const uint8_t* codes;
  const float* scales;  // [rows]
  int64_t rows, width;
  Fp8Format format;
  DType dtype;
  void* out;
};

// out[r] = activation(x[gather[r]] * weight[g]^T + bias) for offsets[g] <= r < offsets[g + 1].
// Rows past the last offset are zero.
struct MatmulArgs {
  DType dtype;
  const void* x;  // [x_rows, inputs]
  int64_t x_rows;
  Weight weight;
  const float* bias;       // [outputs], or null
  const int32_t* offsets;  // [groups + 1], or null for a dense product
  const int32_t* gather;   // [rows], or null for r itself
  Activation activation;
  DType out_dtype;
  void* out;  // [rows, gated ? outputs / 2 : outputs]
  int64_t rows;
  bool per_head;  // row r uses weight[r % groups]; there are no offsets and no gather
};

// Row r of a product is data[gather[r]], or data[r] if `gather` is null.
struct GatheredRows {
  const void* data;  // [count, width]
  const int32_t* gather;
  int64_t count, width;
};

// out[g] is the sum of left[r]^T * right[r] for offsets[g] <= r < offsets[g + 1].
struct WeightGradientArgs {
  DType dtype;
  GatheredRows left, right;
  const int32_t* offsets;  // [groups + 1]
  int64_t groups, rows;
  float* out;  // [groups, left.width, right.width]
};

// The backward pass of y = activation(sums) * row_weights, which also gives y again.
struct ActivationGradientArgs {
  DType dtype;
  const void* sums;          // [rows, gated ? 2 * width : width]
  const void* y_gradient;    // [rows, width]
  const float* row_weights;  // [rows], or null for ones
  Activation activation;
  int64_t rows, width;
  void* sums_gradient;
  void* y;
  float* weights_gradient;  // [rows]
};

// sum = residual + x * x_scale, or x alone without a residual; out = sum / rms(sum) * weight.
struct RmsNormArgs {
  DType dtype;
  const void* x;
  const void* residual;  // or null
  const float* weight;
  float epsilon, x_scale;
  int64_t rows, width;
  void* out;
  void* sum;  // null without a residual
};

// `count` runs of `width` channels, each normalised alone and multiplied by `weight`.
struct NormedHeads {
  const float* weight;
  int64_t count, width;
};

// A row starts with the queries' heads and then the keys'. The rest of it is copied.
struct QkNormArgs {
  DType dtype;
  const void* qkv;
  NormedHeads queries, keys;
  float epsilon;
  int64_t tokens, channels;
  void* out;
};

// out = routed + shared * sigmoid(gate).
struct AddSharedArgs {
  DType dtype;
  const void* routed;
  const void* shared;
  const float* gate;  // [tokens], or null to add all of `shared`
  int64_t tokens, width;
  void* out;
};

// The table holds the ids from `first_id` on. The other ids of the vocabulary give zeros.
struct EmbeddingArgs {
  DType dtype;
  const int32_t* ids;
  int64_t tokens;
  Weight table;  // one group of floats, kA8W8 or kWeightOnlyInt8
  int64_t first_id, vocabulary;
  float scale;
  void* out;  // [tokens, table.inputs]
};

// Among equal scores the lower index wins. The ids of a row are distinct whatever its logits hold.
struct RouteArgs {
  const float* logits;  // [tokens, experts]
  const float* bias;    // [experts], or null; steers the choice and leaves the weights alone
  int64_t tokens, experts, top_k;
  Scoring scoring;
  bool renormalize;
  float scale;
  int64_t groups, top_groups;
  int64_t group_top;  // a group's score is the sum of its `group_top` best
  float* weights;     // [tokens, top_k], best first
  int32_t* expert_ids;
};

struct ExpertChoice {
  const int32_t* expert_ids;  // [tokens, top_k]
  int64_t tokens, top_k;
  const int32_t* expert_map;  // [mapped_experts]: the local expert or -1; null for the identity
  int64_t mapped_experts;
};

// Sorts (token, choice) pairs into rows by local expert, and by token within an expert.
struct DispatchArgs {
  ExpertChoice choice;
  int64_t experts;
  int32_t* offsets;     // [experts + 1]
  int32_t* row_tokens;  // [tokens * top_k]; -1 past the last offset
  int32_t* token_rows;  // [tokens, top_k]; -1 where the expert is not local
};

// out[t, r] is r if rank r holds any of token t's experts, and else `ranks`.
struct TokenRanksArgs {
  const int32_t* expert_ids;     // [tokens, top_k]
  const int32_t* expert_ranges;  // [ranks, 2]: each rank's first expert, and one past its last
  int64_t tokens, top_k, ranks;
  int32_t* out;  // [tokens, ranks]
};

// counts[e] grows by the number of ids that are e.
struct TallyArgs {
  const int32_t* expert_ids;
  int64_t pairs, experts;
  int64_t* counts;
};

struct CombineArgs {
  DType dtype;
  const void* rows;  // [row_count, width]
  const float* weights;
  const int32_t* token_rows;
  int64_t row_count, tokens, top_k, width;
  void* out;  // [tokens, width]
};

struct FusedMoeArgs {
  DType dtype;
  const void* x;         // [tokens, gate_up.inputs]
  const float* weights;  // [tokens, top_k]
  ExpertChoice choice;
  Weight gate_up, down;
  Activation activation;
  void* out;  // [tokens, down.outputs]
};

// table[t] = scale * (cos(a), sin(a)), where a = positions[t] * frequencies, rounded to float32.
struct RopeTableArgs {
  const int32_t* positions;
  const float* frequencies;
  int64_t tokens, pairs;
  float scale;
  float* table;  // [tokens, 2 * pairs]
};

// [blocks, kv_heads, kCacheBlockTokens * width]; the order within a block is the back end's own.
// With a coding, a head's bytes in a block are followed by a float32 scale for each token. Keys in
// kInt8 are rotated first.
struct Cache {
  void* data;
  DType dtype;  // kFloat16 with a coding
  int64_t width;
  Coding coding;
};

// Sequence s owns rows [query_starts[s], query_starts[s + 1]), the last of its lengths[s] tokens.
struct PagedBatch {
  int64_t tokens, blocks;
  const int32_t* block_tables;  // [sequences, table_width]
  const int32_t* query_starts;  // [sequences + 1]
  const int32_t* lengths;       // [sequences]
  int64_t sequences, table_width;
  const float* rope;  // [tokens, 2 * rope_pairs], or null; pairs channel i with i + rope_pairs
  int64_t rope_pairs;
};

// Rotates queries and keys, appends keys and values to the cache, and attends causally. A value
// that the cache's type cannot hold is stored as NaN, so that it cannot pass for a result.
struct PagedAttentionArgs {
  DType dtype;
  const void* qkv;  // [tokens, all query heads | all key heads | all value heads]
  int64_t heads, kv_heads;
  Cache keys, values;
  PagedBatch batch;
  int64_t window;  // the most keys that a query sees, its own included; 0 for all
  float scale;
  void* out;  // [tokens, heads * values.width]
};

// The same with one KV head, whose key is a latent and then rotated channels, and whose value is
// that latent. The cache holds the key alone.
struct LatentAttentionArgs {
  DType dtype;
  const void* q_latent;  // [tokens, heads, latent_width]
  const void* q_rope;    // [tokens, heads, cache.width - latent_width]
  const void* latent;    // [tokens, latent_width]
  const void* k_rope;    // [tokens, cache.width - latent_width]
  int64_t heads, latent_width;
  Cache cache;
  PagedBatch batch;
  float scale;
  void* out;  // [tokens, heads, latent_width]
};

// When causal, a sequence's real queries are the last min(queries, length) of its real keys, and
// the others give zeros.
struct AttentionArgs {
  DType dtype;
  const void* q;           // [batch, queries, heads, key_width]
  const void* k;           // [batch, keys, kv_heads, key_width]
  const void* v;           // [batch, keys, kv_heads, value_width]
  const int32_t* lengths;  // [batch] real keys, or null
  int64_t batch, queries, keys, heads, kv_heads, key_width, value_width;
  bool causal, left_padded;
  float scale;
  void* out;  // [batch, queries, heads, value_width]
};

// Every per-row array may be null, which switches that setting off. A row with NaN, +inf or nothing
// but -inf gets id -1.
struct SampleArgs {
  const float* logits;  // [rows, vocabulary]
  int64_t rows, vocabulary;
  const float* temperature;  // 0 is greedy
  const int32_t* top_k;      // 0 keeps all
  const float* top_p;
  const int64_t* seeds;  // [rows, 2]: the request's seed and the number of this draw
  const float* repetition_penalty;
  const int32_t* history;  // [rows, history_width] tokens to penalise, padded with -1
  int64_t history_width;
  int32_t* ids;
  float* logprobs;  // of the chosen token under the unmodified logits
};

template <class Args>
struct Kernel {
  size_t (*workspace_bytes)(const Args* args);
  // Returns null, or a message that lasts until this thread's next launch. The workspace is
  // aligned to 64 bytes and may hold anything.
  const char* (*run)(const Args* args, void* workspace, void* stream);
};

// What a device with memory of its own adds. Each function returns null or a message.
//
// Its kernels cannot wait to see whether an index was in range. They skip a bad one, and the first
// call after the device has met it reports it.
struct DeviceRuntime {
  // Makes `device` this thread's current one. The first call for a device may allocate and wait.
  const char* (*open)(int32_t device);
  // The device's name and architecture, and how it multiplies matrices.
  const char* (*describe)(char* text, size_t size);
  const char* (*free_bytes)(size_t* bytes);
  // `from` is host memory, and may be reused as soon as this returns.
  const char* (*upload)(void* to, const void* from, size_t bytes, void* stream);
  const char* (*synchronize)(void* stream);
  // Makes a graph of what `enqueue` launches on the stream that it is given.
  const char* (*capture)(const char* (*enqueue)(const void* context, void* stream),
                         const void* context, void** graph);
  const char* (*launch_graph)(void* graph, void* stream);
  void (*destroy_graph)(void* graph);
};

struct Backend {
  // Null for the CPU, whose activations are always float32: its caller widens and narrows.
  const DeviceRuntime* runtime;
  // Of one group; 0 if the back end lacks the format. No two back ends give the same size, so a
  // weight that was packed for another is noticed.
  size_t (*packed_bytes)(WeightFormat format, int64_t outputs, int64_t inputs);
  Kernel<PackArgs> pack;
  Kernel<ToFp8Args> to_fp8;
  Kernel<FromFp8Args> from_fp8;
  Kernel<MatmulArgs> matmul;
  Kernel<WeightGradientArgs> weight_gradient;
  Kernel<ActivationGradientArgs> activation_gradient;
  Kernel<RmsNormArgs> rms_norm;
  Kernel<QkNormArgs> qk_norm;
  Kernel<AddSharedArgs> add_shared;
  Kernel<EmbeddingArgs> embedding;
  Kernel<RouteArgs> route;
  Kernel<DispatchArgs> dispatch;
  Kernel<TokenRanksArgs> token_ranks;
  Kernel<TallyArgs> tally;
  Kernel<CombineArgs> combine;
  Kernel<FusedMoeArgs> fused_moe;
  Kernel<RopeTableArgs> rope_table;
  Kernel<PagedAttentionArgs> paged_attention;
  Kernel<LatentAttentionArgs> latent_attention;
  Kernel<AttentionArgs> attention;
  Kernel<SampleArgs> sample;
};

}  // namespace pm

// The GPU back end, in a build that has one.
extern "C" __attribute__((visibility("default"))) const pm::Backend* paddle_moe_gpu_backend();
