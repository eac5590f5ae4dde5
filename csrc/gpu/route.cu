// MoE routing, with one warp per token. Each round of top-k finds the best candidate that ranks
// below the previous winner. Nothing is marked as taken, so experts too many for shared memory can
// have their keys computed again in each round.
#include "gpu/launch.h"

namespace pm::gpu {
namespace {

constexpr int kMaxCachedKeys = 2048;

// Keys are finite or +inf, so every candidate ranks below this and above {-inf, 0}.
PM_DEVICE Scored above_all() { return {kInfinity, -1}; }

// Returns the best of key(begin), key(begin + step), ... that ranks below `last`.
template <class Key>
PM_DEVICE Scored next_best(Scored last, int begin, int end, int step, Key key) {
  Scored best{-kInfinity, 0};
  for (int i = begin; i < end; i += step) {
    const Scored candidate{key(i), i};
    if (last.outranks(candidate) && candidate.value > best.value) best = candidate;
  }
  return best;
}

template <class Key>
PM_DEVICE Scored warp_next_best(Scored last, int count, Key key) {
  return warp_argmax(next_best(last, lane_index(), count, kLanes, key));
}

// Writes each group's key, and returns the last group that is kept. Lanes share a group in teams.
template <class Key>
PM_DEVICE Scored choose_groups(const RouteArgs& a, int group_size, float* group_keys, Key key) {
  const int groups = a.groups;
  int team_bits = 0;
  while (groups << team_bits <= kLanes / 2) ++team_bits;
  const int team = 1 << team_bits, member = lane_index() & (team - 1);
  for (int first = 0; first < groups; first += kLanes) {
    const int group = first + (lane_index() >> team_bits), begin = group * group_size;
    const int end = group < groups ? begin + group_size : 0;
    Scored last = above_all();
    float sum = 0;
    for (int i = 0; i < a.group_top; ++i) {
      last = next_best(last, begin + member, end, team, key);
      for (int bit = 1; bit < team; bit *= 2)
        last = ArgMax{}(last, shuffle(last, lane_index() ^ bit));
      sum += last.value;
    }
    if (group < groups && member == 0) group_keys[group] = fmaxf(sum, -kFloatMax);
  }
  barrier();
  Scored last = above_all();
  for (int i = 0; i < a.top_groups; ++i)
    last = warp_next_best(last, groups, [&](int group) { return group_keys[group]; });
  return last;
}

template <bool kCached>
PM_KERNEL(kLanes)
void route_kernel(const RouteArgs a) {
  wait_for_earlier_kernels();
  const int experts = a.experts, top_k = a.top_k;
  const float* logits = a.logits + block_index() * a.experts;
  const bool softmax = a.scoring == Scoring::kSoftmax;
  float max_logit = -kInfinity, exp_sum = 0;
  if (softmax) {
    for (int i = lane_index(); i < experts; i += kLanes) max_logit = fmaxf(max_logit, logits[i]);
    max_logit = from_ordinal(warp_max(to_ordinal(max_logit)));
    for (int i = lane_index(); i < experts; i += kLanes) exp_sum += expf(logits[i] - max_logit);
    exp_sum = warp_reduce(exp_sum, Add{});
  }
  const auto score = [&](int i) {
    return softmax ? expf(logits[i] - max_logit) / exp_sum : 1 / (1 + expf(-logits[i]));
  };
  const auto computed_key = [&](int i) {
    return fmaxf(ranks_by_logit(a) ? logits[i] : score(i) + (a.bias ? a.bias[i] : 0), -kFloatMax);
  };
  float *group_keys = reinterpret_cast<float*>(shared_memory()), *keys = group_keys + a.groups;
  for (int i = lane_index(); kCached && i < experts; i += kLanes) keys[i] = computed_key(i);
  const auto key = [&](int i) { return kCached ? keys[i] : computed_key(i); };

  const bool grouped = a.top_groups < a.groups;
  const int group_size = grouped ? experts / int(a.groups) : experts;
  Scored last_group{};
  const auto key_if_kept = [&](int i) {
    const int group = i / group_size;
    return grouped && last_group.outranks({group_keys[group], group}) ? -kInfinity : key(i);
  };
  if (grouped) {
    barrier();
    last_group = choose_groups(a, group_size, group_keys, key);
    for (int i = lane_index(); kCached && i < experts; i += kLanes) keys[i] = key_if_kept(i);
  }

  int32_t* ids = a.expert_ids + block_index() * a.top_k;
  float* weights = a.weights + block_index() * a.top_k;
  // Each lane takes one of every kLanes winners, and has the latest one's score in a register.
  Scored last = above_all();
  float own_score = 0, score_sum = 0;
  int own = lane_index();
  for (int first = 0; first < top_k; first += kLanes) {
    int id = -1;
    for (int k = first; k < minimum(first + kLanes, top_k); ++k) {
      last =
          warp_next_best(last, experts, [&](int i) { return kCached ? keys[i] : key_if_kept(i); });
      if (k == first + lane_index()) id = last.index;
    }
    if (id < 0) continue;
    own = first + lane_index();
    ids[own] = id;
    score_sum += own_score = score(id);
  }
  const float scale = a.renormalize ? a.scale / (warp_reduce(score_sum, Add{}) + 1e-20f) : a.scale;
  if (own < top_k) weights[own] = own_score * scale * expert_scale(a, ids[own]);
  for (int k = lane_index(); k < own; k += kLanes)
    weights[k] = score(ids[k]) * scale * expert_scale(a, ids[k]);
}

}  // namespace

void run(const RouteArgs& a, void*, void* stream) {
  const bool cached = a.experts <= kMaxCachedKeys;
  launch(cached ? route_kernel<true> : route_kernel<false>, a.tokens, kLanes,
         (a.groups + cached * a.experts) * sizeof(float), stream, a);
}

}  // namespace pm::gpu
