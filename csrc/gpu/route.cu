// One warp routes one token. Nothing is marked as taken: each round looks for the best candidate
// that ranks below the last winner, so any number of experts needs no memory.
#include "common/entry_points.h"
#include "gpu/launch.h"

namespace pm::gpu {
namespace {

// Keys are finite or +inf, so every candidate ranks between these two.
PM_DEVICE Ranked above_all() { return {kInfinity, -1}; }
PM_DEVICE Ranked below_all() { return {-kInfinity, 0}; }

// The best of key(begin), key(begin + step), ... that ranks below `last`.
template <class Key>
PM_DEVICE Ranked next_best(Ranked last, int begin, int end, int step, Key key) {
  Ranked best = below_all();
  for (int i = begin; i < end; i += step) {
    const Ranked candidate{key(i), i};
    if (last.outranks(candidate) && candidate.outranks(best)) best = candidate;
  }
  return best;
}

template <class Key>
PM_DEVICE Ranked warp_next_best(Ranked last, int count, Key key) {
  return warp_reduce(next_best(last, lane_index(), count, kLanes, key), Best{});
}

PM_KERNEL(kLanes) void route_kernel(const RouteArgs a) {
  const int experts = a.experts, group_size = experts / a.groups;
  const float* logits = a.logits + block_index() * a.experts;
  const bool softmax = a.scoring == Scoring::kSoftmax;
  float peak = -kInfinity, total = 0;
  if (softmax) {
    for (int i = lane_index(); i < experts; i += kLanes) peak = fmaxf(peak, logits[i]);
    peak = warp_reduce(peak, Max{});
    for (int i = lane_index(); i < experts; i += kLanes) total += expf(logits[i] - peak);
    total = warp_reduce(total, Add{});
  }
  const auto score = [&](int i) {
    return softmax ? expf(logits[i] - peak) / total : 1 / (1 + expf(-logits[i]));
  };
  const auto key = [&](int i) {
    return fmaxf(ranks_by_logit(a) ? logits[i] : score(i) + (a.bias ? a.bias[i] : 0), -kFloatMax);
  };

  float* group_keys = reinterpret_cast<float*>(shared_memory());
  const bool grouped = a.top_groups < a.groups;
  Ranked last_group = above_all();
  if (grouped) {
    for (int group = lane_index(); group < a.groups; group += kLanes) {
      Ranked last = above_all();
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
  Ranked last = above_all();
  float chosen = 0;
  for (int k = 0; k < a.top_k; ++k) {
    last = warp_next_best(last, experts, [&](int i) {
      const bool dropped =
          grouped && last_group.outranks({group_keys[i / group_size], i / group_size});
      return dropped ? -kInfinity : key(i);
    });
    chosen += score(last.index);
    if (k % kLanes == lane_index()) ids[k] = last.index;
  }
  const float scale = a.renormalize ? a.scale / (chosen + 1e-20f) : a.scale;
  for (int k = lane_index(); k < a.top_k; k += kLanes) weights[k] = score(ids[k]) * scale;
}

}  // namespace

void run(const RouteArgs& a, void*, void* stream) {
  launch(route_kernel, a.tokens, kLanes, a.groups * sizeof(float), stream, a);
}

}  // namespace pm::gpu
