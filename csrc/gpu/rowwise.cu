// Row-wise kernels: the norms, sums and products of rows, the cap, embedding and the RoPE table.
#include "gpu/launch.h"

namespace pm::gpu {
namespace {

PM_DEVICE void apply_norm(Vec& vec, float scale, const float* weights, int64_t channel,
                          int64_t width) {
  const Vec weight = load_vec(weights, channel, DType::kFloat32, width - channel);
  PM_UNROLL
  for (int j = 0; j < kVec; ++j) vec.value[j] = vec.value[j] * scale * weight.value[j];
}

// Each block handles one row. The second pass reloads the row, which is still in cache.
PM_KERNEL(kMaxThreads) void rms_norm_kernel(const RmsNormArgs a) {
  wait_for_earlier_kernels();
  const int64_t start = block_index() * a.width;
  const auto load_sum = [&](int64_t i) {
    Vec vec = load_vec(a.x, start + i, a.dtype, a.width - i);
    if (a.residual) {
      const Vec residual = load_vec(a.residual, start + i, a.dtype, a.width - i);
      PM_UNROLL
      for (int j = 0; j < kVec; ++j)
        vec.value[j] = (vec.value[j] * a.x_scale + residual.value[j]) * a.sum_scale;
    }
    return vec;
  };
  float squares = 0;
  for (int64_t i = thread_index() * kVec; i < a.width; i += kMaxThreads * kVec) {
    const Vec vec = load_sum(i);
    if (a.sum) store_vec(a.sum, start + i, a.dtype, a.width - i, vec);
    PM_UNROLL
    for (float value : vec.value) squares += value * value;
  }
  const float scale = 1 / sqrtf(block_reduce(squares, Add{}) / a.width + a.epsilon);
  for (int64_t i = thread_index() * kVec; i < a.width; i += kMaxThreads * kVec) {
    Vec vec = load_sum(i);
    apply_norm(vec, scale, a.weight, i, a.width);
    store_vec(a.out, start + i, a.dtype, a.width - i, vec);
  }
}

// Each warp handles one row, which is a head in practice.
PM_KERNEL(kMaxThreads) void layer_norm_kernel(const LayerNormArgs a) {
  wait_for_earlier_kernels();
  const int64_t row = int64_t{block_index()} * kMaxWarps + warp_index(), start = row * a.width;
  if (row >= a.rows) return;
  const auto x = [&](int64_t i) { return load_element(a.x, start + i, a.dtype); };
  float sum = 0, squares = 0;
  for (int64_t i = lane_index(); i < a.width; i += kLanes) sum += x(i);
  const float mean = warp_reduce(sum, Add{}) / a.width;
  for (int64_t i = lane_index(); i < a.width; i += kLanes) squares += (x(i) - mean) * (x(i) - mean);
  const float scale = 1 / sqrtf(warp_reduce(squares, Add{}) / a.width + a.epsilon);
  for (int64_t i = lane_index(); i < a.width; i += kLanes)
    store_element(a.out, start + i, a.dtype, (x(i) - mean) * scale * a.weight[i] + a.bias[i]);
}

// Each warp handles one head, and one more warp per token copies the rest of the row.
PM_KERNEL(kMaxThreads) void qk_norm_kernel(const QkNormArgs a) {
  wait_for_earlier_kernels();
  const int64_t item = int64_t{block_index()} * kMaxWarps + warp_index(),
                token = item / QkNormSegment::count(a);
  if (token >= a.tokens) return;
  const QkNormSegment part(a, item % QkNormSegment::count(a));
  const int64_t start = token * a.channels + part.start;
  // Each earlier token has one segment that is not a head.
  float* const shared_mean = a.squares && part.weight ? a.squares + (item - token) : nullptr;
  float squares = 0;
  for (int64_t i = lane_index() * kVec; part.weight && i < part.width; i += kLanes * kVec) {
    const Vec vec = load_vec(a.qkv, start + i, a.dtype, part.width - i);
    PM_UNROLL
    for (float value : vec.value) squares += value * value;
  }
  float mean = warp_reduce(squares, Add{}) / part.whole_width;
  if (!a.out) {
    if (shared_mean && lane_index() == 0) *shared_mean = mean;
    return;
  }
  if (shared_mean) mean = *shared_mean;
  const float scale = 1 / sqrtf(mean + a.epsilon);
  for (int64_t i = lane_index() * kVec; i < part.width; i += kLanes * kVec) {
    Vec vec = load_vec(a.qkv, start + i, a.dtype, part.width - i);
    if (part.weight) apply_norm(vec, scale, part.weight, i, part.width);
    store_vec(a.out, start + i, a.dtype, part.width - i, vec);
  }
}

// Each kTeam threads handle one group. They are a part of a warp, a warp or the whole block.
template <int kTeam>
PM_KERNEL(kMaxThreads)
void gated_norm_kernel(const GatedNormArgs a) {
  wait_for_earlier_kernels();
  const int64_t index = (int64_t{block_index()} * kMaxThreads + thread_index()) / kTeam;
  const int64_t token = index / a.groups, group = index % a.groups;
  // A team past the last group still takes part in its warp's shuffles.
  const int64_t width = token < a.tokens ? a.group_dim : 0, first = thread_index() % kTeam * kVec;
  const auto load_input = [&](int64_t i, bool gated) {
    Vec vec = load_vec(a.x, index * width + i, a.dtype, width - i);
    if (!gated) return vec;
    const int64_t gate_start = token * a.gate_width + a.gate_start + group * width;
    const Vec gate = load_vec(a.gate, gate_start + i, a.dtype, width - i);
    PM_UNROLL
    for (int j = 0; j < kVec; ++j) vec.value[j] *= gate.value[j] * sigmoid(gate.value[j]);
    return vec;
  };
  float mean = 0;
  if (a.out && a.squares) {
    if (width > 0) mean = a.squares[index];
  } else {
    float squares = 0;
    for (int64_t i = first; i < width; i += kTeam * kVec) {
      const Vec vec = load_input(i, a.gate_first);
      PM_UNROLL
      for (float value : vec.value) squares += value * value;
    }
    if constexpr (kTeam > kLanes) {
      mean = block_reduce(squares, Add{}) / a.whole_dim;
    } else {
      mean = warp_reduce<1, kTeam>(squares, Add{}) / a.whole_dim;
    }
  }
  if (!a.out) {
    if (width > 0 && first == 0) a.squares[index] = mean;
    return;
  }
  const float scale = 1 / sqrtf(mean + a.epsilon);
  for (int64_t i = first; i < width; i += kTeam * kVec) {
    Vec vec = load_input(i, true);
    apply_norm(vec, scale, a.weight + group * a.weight_stride, i, width);
    store_vec(a.out, index * width + i, a.dtype, width - i, vec);
  }
}

template <int kTeam>
void launch_gated_norm(const GatedNormArgs& a, void* stream) {
  launch(gated_norm_kernel<kTeam>, ceil_div(a.tokens * a.groups, kMaxThreads / kTeam), kMaxThreads,
         kReduceBytes, stream, a);
}

PM_KERNEL(kMaxThreads) void add_shared_kernel(const AddSharedArgs a) {
  wait_for_earlier_kernels();
  const int64_t start = block_index() * a.width;
  const float gate = a.gate ? sigmoid(a.gate[block_index()]) : 1;
  for (int64_t i = thread_index() * kVec; i < a.width; i += kMaxThreads * kVec) {
    Vec vec = load_vec(a.routed, start + i, a.dtype, a.width - i);
    const Vec shared = load_vec(a.shared, start + i, a.dtype, a.width - i);
    PM_UNROLL
    for (int j = 0; j < kVec; ++j) vec.value[j] += shared.value[j] * gate;
    store_vec(a.out, start + i, a.dtype, a.width - i, vec);
  }
}

PM_KERNEL(kMaxThreads) void multiply_kernel(const MultiplyArgs a) {
  wait_for_earlier_kernels();
  const int64_t start = block_index() * a.width,
                first_factor = block_index() * a.factors_width + a.first_column;
  for (int64_t i = thread_index() * kVec; i < a.width; i += kMaxThreads * kVec) {
    Vec vec = load_vec(a.x, start + i, a.dtype, a.width - i);
    const Vec factors = load_vec(a.factors, first_factor + i, a.dtype, a.width - i);
    PM_UNROLL
    for (int j = 0; j < kVec; ++j)
      vec.value[j] *= a.sigmoid ? sigmoid(factors.value[j]) : factors.value[j];
    store_vec(a.out, start + i, a.dtype, a.width - i, vec);
  }
}

PM_KERNEL(kMaxThreads) void soft_cap_kernel(const SoftCapArgs a) {
  wait_for_earlier_kernels();
  const int64_t first = (int64_t{block_index()} * kMaxThreads + thread_index()) * kVec;
  if (first >= a.count) return;
  Vec vec = load_vec(a.x, first, a.dtype, a.count - first);
  PM_UNROLL
  for (float& x : vec.value) x = fabsf(x) < kInfinity ? a.cap * tanhf(x / a.cap) : kNan;
  store_vec(a.out, first, a.dtype, a.count - first, vec);
}

PM_KERNEL(kMaxThreads) void embedding_kernel(const Checked<EmbeddingArgs> p) {
  wait_for_earlier_kernels();
  const EmbeddingArgs& a = p.args;
  const int64_t width = a.table.inputs, token_id = a.ids[block_index()], id = token_id - a.first_id;
  const bool valid = p.faults.check(token_id >= 0 && token_id < a.vocab_size, Fault::kIds) &&
                     id >= 0 && id < a.table.outputs;
  for (int64_t i = thread_index() * kVec; i < width; i += kMaxThreads * kVec) {
    Vec vec = valid ? load_weights(a.table, id, i) : Vec{};
    PM_UNROLL
    for (float& value : vec.value) value *= a.scale;
    store_vec(a.out, block_index() * width + i, a.dtype, width - i, vec);
  }
}

PM_KERNEL(kLanes) void rope_table_kernel(const Checked<RopeTableArgs> p) {
  wait_for_earlier_kernels();
  const RopeTableArgs& a = p.args;
  const int32_t position = a.positions[block_index()];
  p.faults.check(position >= 0 && position < INT32_MAX, Fault::kPositions);
  float* row = a.table + block_index() * 2 * a.pairs;
  for (int64_t i = thread_index(); i < a.pairs; i += kLanes) {
    const float angle = position * a.frequencies[i];
    row[i] = cosf(angle) * a.scale;
    row[a.pairs + i] = sinf(angle) * a.scale;
  }
}

}  // namespace

void run(const RmsNormArgs& a, void*, void* stream) {
  launch(rms_norm_kernel, a.rows, kMaxThreads, kReduceBytes, stream, a);
}

void run(const LayerNormArgs& a, void*, void* stream) {
  launch(layer_norm_kernel, ceil_div(a.rows, kMaxWarps), kMaxThreads, 0, stream, a);
}

void run(const QkNormArgs& a, void*, void* stream) {
  launch(qk_norm_kernel, ceil_div(a.tokens * QkNormSegment::count(a), kMaxWarps), kMaxThreads, 0,
         stream, a);
}

void run(const GatedNormArgs& a, void*, void* stream) {
  if (a.group_dim <= 16 * kVec) return launch_gated_norm<16>(a, stream);
  if (a.group_dim <= 2 * kLanes * kVec) return launch_gated_norm<kLanes>(a, stream);
  launch_gated_norm<kMaxThreads>(a, stream);
}

void run(const AddSharedArgs& a, void*, void* stream) {
  launch(add_shared_kernel, a.tokens, kMaxThreads, 0, stream, a);
}

void run(const MultiplyArgs& a, void*, void* stream) {
  launch(multiply_kernel, a.rows, kMaxThreads, 0, stream, a);
}

void run(const SoftCapArgs& a, void*, void* stream) {
  launch(soft_cap_kernel, ceil_div(a.count, kMaxThreads * kVec), kMaxThreads, 0, stream, a);
}

void run(const EmbeddingArgs& a, void*, void* stream) {
  launch(embedding_kernel, a.tokens, kMaxThreads, 0, stream, {a, fault_flag()});
}

void run(const RopeTableArgs& a, void*, void* stream) {
  launch(rope_table_kernel, a.tokens, kLanes, 0, stream, {a, fault_flag()});
}

}  // namespace pm::gpu
