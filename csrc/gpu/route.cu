// MoE routing, with one warp per token. Each round of top-k finds the best candidate that ranks
// below the previous winner. Nothing is marked as taken, so no memory per expert is needed.
#include "gpu/launch.h"

namespace pm::gpu {
namespace {

// Keys are finite or +inf, so every candidate ranks below this and above {-inf, 0}.
PM_DEVICE Scored above_all() { return {kInfinity, -1}; }

// Returns the best of key(begin), key(begin + step), ... that ranks below `last`.
template <class Key>
PM_DEVICE Scored next_best(Scored last, int begin, int end, int step, Key key) {
  Scored best{-kInfinity, 0};
  for (int i = begin; i < end; i += step) {
    const Scored candidate{key(i), i};
    if (last.outranks(candidate) && candidate.outranks(best)) best = candidate;
  }
  return best;
}

template <class Key>
PM_DEVICE Scored warp_next_best(Scored last, int count, Key key) {
  return warp_reduce(next_best(last, lane_index(), count, kLanes, key), ArgMax{});
}

PM_KERNEL(kLanes) void route_kernel(const RouteArgs a) {
  const int experts = a.experts, group_size = experts / a.groups;
  const float* logits = a.logits + block_index() * a.experts;
  const bool softmax = a.scoring == Scoring::kSoftmax;
  float max_logit = -kInfinity, exp_sum = 0;
  if (softmax) {
    for (int i = lane_index(); i < experts; i += kLanes) max_logit = fmaxf(max_logit, logits[i]);
    max_logit = warp_reduce(max_logit, Max{});
    for (int i = lane_index(); i < experts; i += kLanes) exp_sum += expf(logits[i] - max_logit);
    exp_sum = warp_reduce(exp_sum, Add{});
  }
  const auto score = [&](int i) {
    return softmax ? expf(logits[i] - max_logit) / exp_sum : 1 / (1 + expf(-logits[i]));
  };
  const auto key = [&](int i) {
    return fmaxf(ranks_by_logit(a) ? logits[i] : score(i) + (a.bias ? a.bias[i] : 0), -kFloatMax);
  };

  float* group_keys = reinterpret_cast<float*>(shared_memory());
  const bool grouped = a.top_groups < a.groups;
  Scored last_group = above_all();
  if (grouped) {
    for (int group = lane_index(); group < a.groups; group += kLanes) {
      Scored last = above_all();
      float sum = 0;
      for (int i = 0; i < a.group_top; ++i) {
        last = next_best(last, group * group_size, (group + 1) * group_size, 1, key);
        sum += last.value;
      }
      group_keys[group] = fmaxf(sum, -kFloatMax);
    }
    barrier();
    for (int i = 0; i < a.top_groups; ++i) {
      last_group =
          warp_next_best(last_group, a.groups, [&](int group) { return group_keys[group]; });
    }
  }

  int32_t* ids = a.expert_ids + block_index() * a.top_k;
  float* weights = a.weights + block_index() * a.top_k;
  Scored last = above_all();
  float weight_sum = 0;
  for (int k = 0; k < a.top_k; ++k) {
    last = warp_next_best(last, experts, [&](int i) {
      const bool dropped =
          grouped && last_group.outranks({group_keys[i / group_size], i / group_size});
      return dropped ? -kInfinity : key(i);
    });
    weight_sum += score(last.index);
    if (k % kLanes == lane_index()) ids[k] = last.index;
  }
  const float scale = a.renormalize ? a.scale / (weight_sum + 1e-20f) : a.scale;
  for (int k = lane_index(); k < a.top_k; k += kLanes) weights[k] = score(ids[k]) * scale;
}

}  // namespace

void run(const RouteArgs& a, void*, void* stream) {
  launch(route_kernel, a.tokens, kLanes, a.groups * sizeof(float), stream, a);
}

}  // namespace pm::gpu
