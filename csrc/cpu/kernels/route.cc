// MoE routing: softmax or sigmoid scores, then top-k, optionally limited to the best groups.
#include "cpu/kernels/vector.h"

namespace pm::cpu::PM_ISA {
namespace {

// Sort keys are clamped to this, so that -inf can mark a candidate as taken or dropped.
constexpr float kLowestKey = -kFloatMax;

struct Scratch {
  Scratch(Arena& arena, const RouteArgs& a)
      : scores(arena.alloc<float>(a.experts)),
        keys(arena.alloc<float>(a.experts)),
        candidates(arena.alloc<float>(a.experts)),
        group_keys(arena.alloc<float>(a.groups)) {}
  float *scores, *keys, *candidates, *group_keys;
};

int64_t pop_argmax(float* keys, int64_t count) {
  const int64_t best = index_of(keys, count, max_of(keys, count));
  keys[best] = -kInfinity;
  return best;
}

void compute_scores(const RouteArgs& a, const float* logits, const Scratch& s) {
  const bool softmax = a.scoring == Scoring::kSoftmax;
  const float sum =
      softmax ? exp2_and_sum(logits, a.experts, max_of(logits, a.experts), kLog2E, s.scores) : 1;
  for (int64_t i = 0; i < a.experts; i += kLanes) {
    const Floats logit = load_n(logits + i, a.experts - i);
    const Floats scores = softmax ? load(s.scores + i) / sum : sigmoid(logit);
    const Floats bias = a.bias ? load_n(a.bias + i, a.experts - i) : Floats{};
    store(s.scores + i, scores);
    store(s.keys + i, max(ranks_by_logit(a) ? logit : scores + bias, splat(kLowestKey)));
  }
}

void mask_losing_groups(const RouteArgs& a, const Scratch& s) {
  const int64_t size = a.experts / a.groups;
  std::memcpy(s.candidates, s.keys, a.experts * sizeof(float));
  for (int64_t group = 0; group < a.groups; ++group) {
    float sum = 0;
    for (int64_t i = 0; i < a.group_top; ++i) {
      sum += s.keys[group * size + pop_argmax(s.candidates + group * size, size)];
    }
    s.group_keys[group] = sum > kLowestKey ? sum : kLowestKey;
  }
  for (int64_t i = 0; i < a.top_groups; ++i) pop_argmax(s.group_keys, a.groups);
  for (int64_t group = 0; group < a.groups; ++group) {
    if (s.group_keys[group] == -kInfinity) continue;
    for (int64_t i = 0; i < size; ++i) s.keys[group * size + i] = -kInfinity;
  }
}

}  // namespace

void run(const RouteArgs& a, void*, void*) {
  parallel_rows(
      a.tokens, a.experts * a.top_k, bytes_of<Scratch>(a), [&](int64_t token, char* memory) {
        const auto s = lay_out<Scratch>(memory, a);
        compute_scores(a, a.logits + token * a.experts, s);
        if (a.top_groups < a.groups) mask_losing_groups(a, s);
        int32_t* ids = a.expert_ids + token * a.top_k;
        float sum = 0;
        for (int64_t k = 0; k < a.top_k; ++k) {
          ids[k] = pop_argmax(s.keys, a.experts);
          sum += s.scores[ids[k]];
        }
        const float scale = a.renormalize ? a.scale / (sum + 1e-20f) : a.scale;
        for (int64_t k = 0; k < a.top_k; ++k)
          a.weights[token * a.top_k + k] = s.scores[ids[k]] * scale * expert_scale(a, ids[k]);
      });
}

}  // namespace pm::cpu::PM_ISA
