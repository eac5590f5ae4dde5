// The interface that every back end implements. It uses only plain structs, pointers, sizes and a
// stream, and nothing from Paddle.
//
// The caller has checked shapes and types, and all arrays are dense and row-major. The back end
// must check values that live in device memory (ids, offsets, lengths). A workspace size depends
// only on the argument struct, never on what it points to, so a recorded launch can be replayed on
// new data.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pm {

// The block size of the paged KV cache, in tokens.
constexpr int64_t kCacheBlockTokens = 64;
// Keeps an int8 dot product inside int32: 127 * 127 * 2^17 < 2^31.
constexpr int64_t kMaxQuantizedInputs = int64_t{1} << 17;
constexpr int64_t kMaxExperts = int64_t{1} << 16;
constexpr int64_t kMaxExpertGroups = 1024;
// The limit on each dimension of a weight matrix, and on the vocabulary size.
constexpr int64_t kMaxDim = int64_t{1} << 24;
// The limits on a causal convolution's length, and on a recurrent head's key size.
constexpr int64_t kMaxTaps = 8;
constexpr int64_t kMaxRecurrentKeyDim = 256;

enum class DType : int32_t { kFloat32, kFloat16, kBFloat16 };
// kFp8 is E4M3 with one scale per 128 inputs of a row; kFp8By64 has one per 64 inputs.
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
  kGroupwise,
};
enum class Fp8Format : int32_t { kE4M3, kE5M2 };
// How a KV cache is quantised. Both quantised modes store one byte per channel.
enum class KvQuantMode : int32_t { kNone, kInt8, kE4M3 };
enum class Nonlinearity : int32_t { kNone, kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kClampedSwiglu };
enum class Scoring : int32_t { kSoftmax, kSigmoid };

// A gated activation (as in SwiGLU) applies the nonlinearity to the first half of a GEMM's outputs,
// and multiplies the result by the second half.
struct Activation {
  Nonlinearity nonlinearity;
  bool gated;
  // kClampedSwiglu is always gated. It gives g * sigmoid(alpha * g) * (u + 1), where g is the first
  // half capped at `limit`, and u is the second half clamped to [-limit, limit].
  float alpha = 0, limit = 0;
};

// The first four are integers. kE2M1 (FP4, doubled to be integers) and kIq4Nl index 16 levels.
enum class CodeType : int8_t { kUint4, kUint5, kUint6, kUint8, kE2M1, kIq4Nl };
enum class GroupMultipliers : int8_t { kNone, kInt8, kE4M3 };
enum class GroupOffsets : int8_t { kNone, kZeroPoints, kMinimums };

// The parameters of kGroupwise, which holds other tools' quantised weights exactly:
//   weight = scale * multiplier * (level - zero_point) - minimum * minimum_multiplier
// Scales and minimums are floats, for each `block` codes. The other three are bytes, for each
// `group` codes. Both sizes are multiples of 16.
struct Groupwise {
  CodeType codes;
  GroupMultipliers multipliers;
  GroupOffsets offsets;
  bool int8_activations;  // on the CPU
  DType scale_dtype;      // 16 bits if there are minimums
  int32_t bias;           // an integer code's level is code - bias
  int32_t group, block;
  // If positive, a row has this many codes, and each matrix stores the input that each one
  // multiplies (act-order). A slot that only pads a group has -1.
  int32_t slots;
};

// `groups` matrices of [outputs, inputs]: row-major, or in the layout of the back end's `pack`.
struct Weight {
  const void* data;
  WeightFormat format;
  bool packed;
  int64_t groups, outputs, inputs;
  bool transposed;  // unpacked and stored as [inputs, outputs]; allows no activation
  Groupwise groupwise;
};

// Packs rows [first_row, first_row + rows) of a weight, so that a checkpoint can be loaded in
// pieces. Rows are numbered through all the groups. The packed memory must start out as zeros.
struct PackArgs {
  // Either floats [rows, inputs], in the weight's dtype unless the weight is quantised, or if there
  // are scales, one code in each byte. common/weight_formats.h has the sizes of such rows.
  const void* source;
  DType source_dtype;
  const float* scales;         // [rows, blocks, block_floats], or null
  const uint8_t* group_bytes;  // [rows, groups, group_bytes], or null
  const int32_t* order;        // [slots], for each matrix that the rows belong to, or null
  // [inputs, inputs] padded to multiples of 64, or null. Before input i is rounded to 4 bits,
  // feedback[i, j] times the error of each input j < i is added to it. Only the CPU has this.
  const float* feedback;
  int64_t first_row, rows;
  Weight weight;
  void* packed;  // weight.data, to write to
};

// codes = x / scale, rounded to nearest even and saturated.
struct ToFp8Args {
  DType dtype;
  const void* x;
  const float* given_scales;  // [rows], or null to compute each row's scale from its abs max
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

// A grouped GEMM: out[r] = activation(x[gather[r]] * weight[g]^T + bias[g]) for offsets[g] <= r <
// offsets[g + 1]. Rows past the last offset are zero.
struct MatmulArgs {
  DType dtype;
  const void* x;  // [x_rows, inputs]
  int64_t x_rows;
  Weight weight;
  const float* bias;       // [groups, outputs], or null
  const int32_t* offsets;  // [groups + 1], or null for a dense GEMM
  const int32_t* gather;   // [rows], or null for the identity
  Activation activation;
  DType out_dtype;
  void* out;  // [rows, gated ? outputs / 2 : outputs]
  int64_t rows;
  bool per_head;  // row r uses weight[r % groups]; there are no offsets and no gather
};

// A GEMM operand whose row r is data[gather[r]], or data[r] if `gather` is null.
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

// The backward pass of y = activation(sums) * row_weights, where `sums` is a GEMM's output before
// its activation. It also recomputes y.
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

// sum = (residual + x * x_scale) * sum_scale, or x alone without a residual.
// out = sum / rms(sum) * weight.
struct RmsNormArgs {
  DType dtype;
  const void* x;
  const void* residual;  // or null
  const float* weight;
  float epsilon, x_scale, sum_scale;
  int64_t rows, width;
  void* out;
  void* sum;  // null without a residual
};

// out = (x - mean(x)) / std(x) * weight + bias.
struct LayerNormArgs {
  DType dtype;
  const void* x;
  const float *weight, *bias;
  float epsilon;
  int64_t rows, width;
  void* out;
};

// RMSNorm over each of `heads` consecutive heads, which all share `weight`.
struct HeadNorm {
  const float* weight;
  int64_t heads, head_dim;
  int64_t whole_dim;  // divides a sum of squares; over head_dim if other ranks have a part
};

// Normalises the query, key and value heads that each row starts with, and copies the rest.
struct QkNormArgs {
  DType dtype;
  const void* qkv;
  HeadNorm queries, keys, values;  // the last two may have no heads
  float epsilon;
  int64_t tokens, channels;
  void* out;
  // Each head's mean square, [tokens, all heads], or null. If `out` is null, they are all that
  // the kernel writes. Otherwise it reads them, so they can be summed over ranks in between.
  float* squares;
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

// out = x * factors[:, first_column : first_column + width], or times their sigmoid.
struct MultiplyArgs {
  DType dtype;
  const void* x;        // [rows, width]
  const void* factors;  // [rows, factors_width]
  int64_t rows, width, factors_width, first_column;
  bool sigmoid;
  void* out;
};

// out = cap * tanh(x / cap).
struct SoftCapArgs {
  DType dtype;
  const void* x;
  int64_t count;
  float cap;
  void* out;
};

// `table` is the vocabulary shard that starts at `first_id`. Ids in other shards give zeros.
struct EmbeddingArgs {
  DType dtype;
  const int32_t* ids;
  int64_t tokens;
  Weight table;  // a single group, in floats, kA8W8, kWeightOnlyInt8 or kGroupwise in order
  int64_t first_id, vocab_size;
  float scale;
  void* out;  // [tokens, table.inputs]
};

// Top-k routing. Ties go to the lower index, and a token's expert ids are distinct even if its
// logits are not finite.
struct RouteArgs {
  const float* logits;  // [tokens, experts]
  const float* bias;    // [experts], or null; affects which experts win but not their weights
  const float* expert_scales;  // [experts], or null; multiplies the finished weights
  int64_t tokens, experts, top_k;
  Scoring scoring;
  bool renormalize;
  float scale;
  int64_t groups, top_groups;
  int64_t group_top;  // a group's score is the sum of its `group_top` best expert scores
  float* weights;     // [tokens, top_k], best first
  int32_t* expert_ids;
};

struct SelectedExperts {
  const int32_t* expert_ids;  // [tokens, top_k]
  int64_t tokens, top_k;
  const int32_t* expert_map;  // [mapped_experts]: local expert id or -1; null for the identity
  int64_t mapped_experts;
};

// Sorts the (token, expert) pairs into rows, by local expert and then by token.
struct DispatchArgs {
  SelectedExperts selected;
  int64_t experts;
  int32_t* offsets;     // [experts + 1]
  int32_t* row_tokens;  // [tokens * top_k]; -1 past the last offset
  int32_t* token_rows;  // [tokens, top_k]; -1 where the expert is not local
};

// out[t, r] is r if rank r holds any of token t's experts, and `ranks` otherwise.
struct TokenRanksArgs {
  const int32_t* expert_ids;     // [tokens, top_k]
  const int32_t* expert_ranges;  // [ranks, 2]: each rank's first expert, and one past its last
  int64_t tokens, top_k, ranks;
  int32_t* out;  // [tokens, ranks]
};

// Adds to counts[e] the number of times that e occurs in `expert_ids`.
struct TallyArgs {
  const int32_t* expert_ids;
  int64_t pairs, experts;
  int64_t* counts;
};

// out[t] is the sum over k of weights[t, k] * rows[token_rows[t, k]], skipping entries of -1.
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
  SelectedExperts selected;
  Weight gate_up, down;
  const float *gate_up_bias, *down_bias;  // [experts, the weight's outputs], or null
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

// A paged cache of [blocks, kv_heads, kCacheBlockTokens * head_dim]. Each back end chooses the
// order within a block. In a quantised cache, a head's bytes in a block are followed by one float32
// scale per token, and int8 keys go through a Hadamard transform before they are quantised.
struct KvCache {
  void* data;
  DType dtype;  // kFloat16 if quantised
  int64_t head_dim;
  KvQuantMode quant_mode;
};

// Sequence s has lengths[s] tokens in all. The last of them are this step's queries, which are rows
// [query_starts[s], query_starts[s + 1]).
struct PagedBatch {
  int64_t tokens, blocks;
  const int32_t* block_tables;  // [sequences, max_seq_blocks]
  const int32_t* query_starts;  // [sequences + 1]
  const int32_t* lengths;       // [sequences]
  int64_t sequences, max_seq_blocks;
  const float* rope;  // [tokens, 2 * rope_pairs], or null; pairs channel i with i + rope_pairs
  int64_t rope_pairs;
};

// Applies RoPE to queries and keys, appends keys and values to the cache, and attends causally. A
// value that overflows the cache's dtype is stored as NaN, so that the overflow shows in the
// output.
struct PagedAttentionArgs {
  DType dtype;
  const void* qkv;  // [tokens, all query heads | all key heads | all value heads]
  int64_t heads, kv_heads;
  KvCache keys, values;
  PagedBatch batch;
  int64_t window;  // sliding window in keys, including the query's own; 0 for none
  // [heads], or null. A sink is one more score in each of its head's softmaxes, with no value.
  const float* sinks;
  bool read_only;  // the caches have this step's keys and values, and qkv has only the queries
  float scale;
  void* out;  // [tokens, heads * values.head_dim]
};

// Paged multi-head latent attention (MLA). There is one KV head, whose key is the latent followed
// by the RoPE channels, and whose value is the latent. The cache therefore holds only keys.
struct LatentAttentionArgs {
  DType dtype;
  const void* q_latent;  // [tokens, heads, latent_dim]
  const void* q_rope;    // [tokens, heads, cache.head_dim - latent_dim]
  const void* latent;    // [tokens, latent_dim]
  const void* k_rope;    // [tokens, cache.head_dim - latent_dim]
  int64_t heads, latent_dim;
  KvCache cache;
  PagedBatch batch;
  float scale;
  void* out;  // [tokens, heads, latent_dim]
  // [tokens, top_k] positions, or null for all. A query that sees n keys attends only to those that
  // the first min(n, top_k) entries of its row name.
  const int32_t* selected;
  int64_t top_k;
};

// The indexer of sparse attention. Applies RoPE to queries and keys, appends the keys to the cache,
// and scores each key that a query sees: the sum over heads of weight * relu(query . key). Ties go
// to the lower position, and NaN ranks highest.
struct SelectKeysArgs {
  DType dtype;
  const void* q;         // [tokens, heads, cache.head_dim]
  const void* k;         // [tokens, cache.head_dim]
  const float* weights;  // [tokens, heads]
  int64_t heads;
  KvCache cache;
  PagedBatch batch;
  int64_t top_k;
  int32_t* selected;  // [tokens, top_k]: the best positions in rising order, then -1
};

// MLA between its up-projections: head_linear with key_up, latent attention, and head_linear with
// value_up. A GPU applies both to the cached latents instead, which suits many queries.
struct ExpandedAttentionArgs {
  // Here q_latent is [tokens, heads, key_up.inputs] and out is [tokens, heads, value_up.outputs].
  LatentAttentionArgs attention;
  Weight key_up, value_up;
  int64_t max_blocks;  // a bound on the cache blocks of all the sequences that have queries
};

// Attention over a padded batch, without a cache. When causal, a sequence's unpadded queries line
// up with the last min(queries, length) of its unpadded keys, and padded queries give zeros.
struct AttentionArgs {
  DType dtype;
  const void* q;           // [batch, queries, heads, qk_head_dim]
  const void* k;           // [batch, keys, kv_heads, qk_head_dim]
  const void* v;           // [batch, keys, kv_heads, v_head_dim]
  const int32_t* lengths;  // [batch]: the number of unpadded keys, or null
  int64_t batch, queries, keys, heads, kv_heads, qk_head_dim, v_head_dim;
  bool causal, left_padded;
  float scale;
  void* out;  // [batch, queries, heads, v_head_dim]
};

// Sequence s has rows [query_starts[s], query_starts[s + 1]). It may write the slot that it reads,
// at any of its rows. No slot is written twice, or written by one sequence and read by another.
struct RecurrentBatch {
  int64_t tokens, sequences, slots;
  const int32_t* query_starts;  // [sequences + 1]
  const int32_t* read_slots;    // [sequences]: the state before the first row, or -1 for zeros
  const int32_t* write_slots;   // [tokens]: where the state after this row goes, or -1
};

// SiLU of a depthwise causal convolution of the first `channels` columns of x.
struct CausalConvArgs {
  DType dtype;
  const void* x;        // [tokens, x_width]
  const float* weight;  // [taps, channels]
  const float* bias;    // [channels], or null
  int64_t x_width, taps, channels;
  RecurrentBatch batch;
  float* state;  // [slots, taps - 1, channels]: the last inputs, oldest first
  void* out;     // [tokens, channels]
};

enum class RecurrenceRule : int32_t { kDelta, kMamba2 };

// For each token and head, S = decay * S + k * u^T and out = S^T * q + skip * v.
// common/recurrence.h derives decay and u from the gates.
struct RecurrenceArgs {
  DType dtype;
  RecurrenceRule rule;
  const void* x;      // [tokens, q | k | v] for kDelta, and [tokens, v | k | q] for kMamba2
  const void* gates;  // [tokens, gates_width], ending in [b | a] for kDelta and in a for kMamba2
  const float *a_log, *dt_bias;  // [heads]
  const float* skip;             // [heads], or null
  float dt_min, dt_max;
  int64_t gates_width, heads, key_heads, key_dim, value_dim;
  RecurrentBatch batch;
  float* state;  // [slots, heads, key_dim * value_dim]; each back end chooses a head's order
  void* out;     // [tokens, heads * value_dim]
};

// RMSNorm over each of a row's groups. silu(gate) multiplies its result, or its input.
struct GatedNormArgs {
  DType dtype;
  const void* x;     // [tokens, groups * group_dim]
  const void* gate;  // [tokens, gate_width], read from column gate_start on
  const float* weight;
  int64_t weight_stride;  // between groups; 0 if they share the weight
  int64_t tokens, groups, group_dim, gate_width, gate_start;
  int64_t whole_dim;  // as in HeadNorm
  bool gate_first;
  float epsilon;
  void* out;
  float* squares;  // [tokens, groups], or null; as in QkNormArgs
};

// Any per-row array may be null, which turns that sampling parameter off. A row gets id -1 if it
// contains NaN or +inf, or if all its logits are -inf.
struct SampleArgs {
  const float* logits;  // [rows, vocab_size]
  int64_t rows, vocab_size;
  const float* temperature;  // 0 is greedy
  const int32_t* top_k;      // 0 keeps all
  const float* top_p;
  const int64_t* seeds;  // [rows, 2]: the request's seed and the number of this draw
  const float* repetition_penalty;
  const int32_t* history;  // [rows, history_width] tokens to penalise, padded with -1
  int64_t history_width;
  int32_t* ids;
  float* logprobs;  // the chosen token's log-probability under the unmodified logits
};

// Copies `expert_ids`, and gives the expert `no_expert` to the tokens that only pad the batch.
struct DropPaddingArgs {
  const int32_t* expert_ids;   // [tokens, top_k]
  const int32_t* real_tokens;  // [1]: the number of tokens before the padding
  int64_t tokens, top_k;
  int32_t no_expert;
  int32_t* out;
};

// Puts the ranks' shards of a matrix side by side. Rank r's shard starts at column
// ceil(columns * r / ranks), and is a dense matrix at the start of shards[r].
struct JoinColumnsArgs {
  const void* shards;  // [ranks, rows * ceil(columns / ranks)]
  int64_t ranks, rows, columns;
  int64_t element_bytes;  // even
  void* out;              // [rows, columns]
};

// The one list of kernels. A back end defines an overload `run(args, workspace, stream)` for each,
// and also `workspace_bytes(args)` for those listed as WITH_WORKSPACE.
#define PM_FOR_EACH_KERNEL(KERNEL, WITH_WORKSPACE)          \
  KERNEL(PackArgs, pack)                                    \
  KERNEL(ToFp8Args, to_fp8)                                 \
  KERNEL(FromFp8Args, from_fp8)                             \
  WITH_WORKSPACE(MatmulArgs, matmul)                        \
  KERNEL(WeightGradientArgs, weight_gradient)               \
  KERNEL(ActivationGradientArgs, activation_gradient)       \
  KERNEL(RmsNormArgs, rms_norm)                             \
  KERNEL(LayerNormArgs, layer_norm)                         \
  KERNEL(QkNormArgs, qk_norm)                               \
  KERNEL(AddSharedArgs, add_shared)                         \
  KERNEL(MultiplyArgs, multiply)                            \
  KERNEL(SoftCapArgs, soft_cap)                             \
  KERNEL(EmbeddingArgs, embedding)                          \
  KERNEL(RouteArgs, route)                                  \
  KERNEL(DispatchArgs, dispatch)                            \
  KERNEL(TokenRanksArgs, token_ranks)                       \
  KERNEL(TallyArgs, tally)                                  \
  KERNEL(DropPaddingArgs, drop_padding)                     \
  KERNEL(JoinColumnsArgs, join_columns)                     \
  KERNEL(CombineArgs, combine)                              \
  WITH_WORKSPACE(FusedMoeArgs, fused_moe)                   \
  KERNEL(RopeTableArgs, rope_table)                         \
  WITH_WORKSPACE(PagedAttentionArgs, paged_attention)       \
  WITH_WORKSPACE(LatentAttentionArgs, latent_attention)     \
  WITH_WORKSPACE(ExpandedAttentionArgs, expanded_attention) \
  WITH_WORKSPACE(SelectKeysArgs, select_keys)               \
  WITH_WORKSPACE(AttentionArgs, attention)                  \
  KERNEL(CausalConvArgs, causal_conv)                       \
  WITH_WORKSPACE(RecurrenceArgs, recurrence)                \
  KERNEL(GatedNormArgs, gated_norm)                         \
  WITH_WORKSPACE(SampleArgs, sample)

template <class Args>
struct Kernel {
  size_t (*workspace_bytes)(const Args* args);
  // Returns null, or an error message that is valid until this thread's next launch. The workspace
  // is aligned to 64 bytes and is not initialised.
  const char* (*run)(const Args* args, void* workspace, void* stream);
};

enum class Collective : int32_t {
  kAllReduce,      // in and out have `bytes`
  kReduceScatter,  // in has `bytes` for each rank, and out is the sum of those for this rank
  kAllGather,      // out has `bytes` from each rank, of which this rank's in fills `given_bytes`
  kAllToAll,       // in and out have each rank's part in turn, sized by `sent` and `received`
};

struct Transfer {
  const void* in;
  void* out;
  int64_t bytes, given_bytes;
};

constexpr int kMaxTransfers = 3;
constexpr size_t kUniqueIdBytes = 128;

struct Communicator;

// All the ranks of a communicator must launch the same collectives in the same order. A sum has the
// same bits on each of them.
struct CollectiveArgs {
  Communicator* communicator;
  Collective kind;
  DType dtype;    // of a sum
  int32_t count;  // only an all-gather has several transfers, which then travel together
  Transfer transfers[kMaxTransfers];
  const int64_t *sent, *received;  // [ranks] bytes, in host memory
};

// One rank's end of a group. It lasts as long as the process, so a recording may point to it.
struct Communicator {
  int32_t rank, size;
  // Returns null or an error message, as a kernel does.
  const char* (*run)(const CollectiveArgs* args, void* stream);
};

// The extra functions of a device with its own memory. Each returns null or an error message.
//
// Such a device runs kernels asynchronously, so a launch cannot report an index that is out of
// range. The kernel skips the index, and the first call after that reports the error.
struct DeviceRuntime {
  // Makes `device` this thread's current one. The first call for a device may allocate and wait.
  const char* (*open)(int32_t device);
  // Writes the device's name, its architecture and the matrix instruction in use.
  const char* (*describe)(char* text, size_t size);
  // Variants are the optional kernels and library calls, and a list of their names has commas. A
  // workspace's size may depend on them, so they must be chosen before any launch is recorded.
  const char* (*list_variants)(char* text, size_t size);
  const char* (*choose_variants)(const char* names);
  const char* (*free_bytes)(size_t* bytes);
  // `from` is host memory, and may be reused as soon as this returns.
  const char* (*upload)(void* to, const void* from, size_t bytes, void* stream);
  const char* (*synchronize)(void* stream);
  // Captures a graph of the kernels that `enqueue` launches on the stream passed to it.
  const char* (*capture)(const char* (*enqueue)(const void* context, void* stream),
                         const void* context, void** graph);
  const char* (*launch_graph)(void* graph, void* stream);
  void (*destroy_graph)(void* graph);
  // Waits for the stream, and for the copy to host memory.
  const char* (*download)(void* to, const void* from, size_t bytes, void* stream);
  // Loads NCCL or RCCL. Unless `unique_id` is null, it also writes the id of a new communicator.
  const char* (*load_nccl)(const char* path, char* unique_id);
  // Returns once all the ranks have called it with one id.
  const char* (*connect)(const char* unique_id, int32_t rank, int32_t size, Communicator** result);
};

struct Backend {
  // Null for the CPU, whose activations are always float32, so its caller converts other dtypes.
  const DeviceRuntime* runtime;
  // The size of one packed group, or 0 if the back end lacks the format. No two back ends return
  // the same size, which is how a weight packed for another back end is detected.
  size_t (*packed_bytes)(const Weight* weight);
#define PM_TABLE_ENTRY(Args, name) Kernel<Args> name;
  PM_FOR_EACH_KERNEL(PM_TABLE_ENTRY, PM_TABLE_ENTRY)
#undef PM_TABLE_ENTRY
};

}  // namespace pm

// The GPU back end, in a build that has one.
extern "C" __attribute__((visibility("default"))) const pm::Backend* paddle_moe_gpu_backend();
