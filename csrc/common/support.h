// Scalar helpers for every back end. The build sets PM_SCOPE to the back end's own namespace, so
// that the linker cannot merge copies that were compiled for different processors.
#pragma once

#include <cinttypes>
#include <cstring>

#include "common/errors.h"
#include "kernels.h"

#if defined(__CUDACC__) || defined(__HIPCC__)
#define PM_HOST_DEVICE __host__ __device__
#define PM_UNROLL _Pragma("unroll")
#define PM_NO_UNROLL _Pragma("unroll 1")
#else
#define PM_HOST_DEVICE
#define PM_NO_UNROLL
#if !defined(PM_UNROLL) && (defined(__clang__) || __GNUC__ >= 8)
#define PM_UNROLL _Pragma("GCC unroll 16")
#elif !defined(PM_UNROLL)
#define PM_UNROLL
#endif
#endif

namespace PM_SCOPE {

constexpr float kInfinity = __builtin_huge_valf();
constexpr float kNan = __builtin_nanf("");
constexpr float kFloatMax = 0x1.fffffep127f;
constexpr float kLog2E = 1.44269504088896341f;
// The smallest magnitude that rounds to infinity in float16.
constexpr float kFloat16Overflow = 65520.f;
constexpr int64_t kCacheLine = 64;

// These are not named min and max, which would hide CUDA's float overloads and silently truncate.
PM_HOST_DEVICE constexpr int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
PM_HOST_DEVICE constexpr int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
PM_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
PM_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
PM_HOST_DEVICE constexpr int64_t element_bytes(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : 2;
}

template <class To, class From>
PM_HOST_DEVICE inline __attribute__((always_inline)) To reinterpret_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// One query, key or value head, or the rest of the row, which has no weight and is only copied.
struct QkNormSegment {
  PM_HOST_DEVICE QkNormSegment(const QkNormArgs& a, int64_t index) {
    const auto is_among = [&](const HeadNorm& norm) {
      start += min64(index, norm.heads) * norm.head_dim;
      width = norm.head_dim;
      whole_width = norm.whole_dim;
      weight = norm.weight;
      index -= norm.heads;
      return index < 0;
    };
    if (is_among(a.queries) || is_among(a.keys) || is_among(a.values)) return;
    width = whole_width = a.channels - start;
    weight = nullptr;
  }
  PM_HOST_DEVICE static int64_t count(const QkNormArgs& a) {
    return a.queries.heads + a.keys.heads + a.values.heads + 1;
  }

  int64_t start = 0, width, whole_width;
  const float* weight;
};

PM_HOST_DEVICE constexpr float expert_scale(const RouteArgs& a, int32_t expert) {
  return a.expert_scales ? a.expert_scales[expert] : 1;
}

// Without a bias, logits give the same order as scores, and also separate experts whose scores
// round to the same float.
PM_HOST_DEVICE constexpr bool ranks_by_logit(const RouteArgs& a) {
  return !a.bias && (a.groups == 1 || a.group_top == 1);
}

// SplitMix64's finaliser.
PM_HOST_DEVICE constexpr uint64_t mix_bits(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// The uniform random number in [0, 1) for a row, computed from its seed and its draw number.
PM_HOST_DEVICE constexpr double uniform_draw(const SampleArgs& a, int64_t row) {
  const uint64_t seed = a.seeds[2 * row], draw = a.seeds[2 * row + 1];
  return (mix_bits(mix_bits(seed) + (draw + 1) * 0x9e3779b97f4a7c15) >> 11) * 0x1p-53;
}

PM_HOST_DEVICE constexpr float penalized_logit(float logit, float penalty) {
  const float changed = logit > 0 ? logit / penalty : logit * penalty;
  return logit == -kInfinity    ? logit
         : changed > kFloatMax  ? kFloatMax
         : changed < -kFloatMax ? -kFloatMax
                                : changed;
}

// One row's sampling parameters. A token's weight is 2^((logit - max logit) * exp2_scale).
struct SamplingParams {
  PM_HOST_DEVICE SamplingParams(const SampleArgs& a, int64_t row)
      : temperature(a.temperature ? a.temperature[row] : 0),
        exp2_scale(temperature == 0 ? kInfinity : kLog2E / temperature),
        top_p(a.top_p ? a.top_p[row] : 1),
        penalty(a.repetition_penalty ? a.repetition_penalty[row] : 1),
        top_k(a.top_k ? a.top_k[row] : 0) {}

  PM_HOST_DEVICE bool greedy() const { return exp2_scale == kInfinity || top_k == 1 || top_p == 0; }

  float temperature, exp2_scale, top_p, penalty;
  int32_t top_k;
};

// The number of experts, which is where the last range ends.
PM_HOST_DEVICE inline int32_t expert_count(const TokenRanksArgs& a) {
  int32_t count = 0;
  for (int64_t rank = 0; rank < a.ranks; ++rank) {
    if (a.expert_ranges[2 * rank + 1] > count) count = a.expert_ranges[2 * rank + 1];
  }
  return count;
}

// Computes out[token, rank] of TokenRanksArgs.
PM_HOST_DEVICE inline int32_t token_rank(const TokenRanksArgs& a, int64_t token, int64_t rank) {
  const int32_t first = a.expert_ranges[2 * rank], end = a.expert_ranges[2 * rank + 1];
  bool holds = false;
  for (int64_t pair = token * a.top_k; pair < (token + 1) * a.top_k; ++pair) {
    holds |= a.expert_ids[pair] >= first && a.expert_ids[pair] < end;
  }
  return holds ? rank : a.ranks;
}

// One rank's shard in JoinColumnsArgs.
struct ColumnShard {
  PM_HOST_DEVICE ColumnShard(const JoinColumnsArgs& a, int64_t rank)
      : first(ceil_div(a.columns * rank, a.ranks)),
        width(ceil_div(a.columns * (rank + 1), a.ranks) - first),
        room(a.rows * ceil_div(a.columns, a.ranks)) {}

  int64_t first, width, room;
};

// A bump allocator over one buffer. With a null buffer it only adds up the sizes, so the same
// constructor can both size a workspace and lay it out.
class Arena {
 public:
  explicit Arena(void* buffer = nullptr) : buffer_(static_cast<char*>(buffer)) {}

  template <class T>
  T* alloc(int64_t count) {
    T* array = buffer_ ? reinterpret_cast<T*>(buffer_ + bytes_) : nullptr;
    bytes_ += round_up(count * sizeof(T), kCacheLine);
    return array;
  }

  size_t bytes() const { return bytes_; }

 private:
  char* buffer_;
  size_t bytes_ = 0;
};

// The bytes needed by a Layout, which is a struct whose constructor takes an Arena and `args`.
template <class Layout, class... Args>
size_t bytes_of(const Args&... args) {
  Arena arena;
  Layout{arena, args...};
  return arena.bytes();
}

template <class Layout, class... Args>
Layout lay_out(void* buffer, const Args&... args) {
  Arena arena(buffer);
  return Layout{arena, args...};
}

}  // namespace PM_SCOPE
