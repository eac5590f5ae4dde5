// The two halves of sparse attention. attention.cu runs each once it has written the cache.
#pragma once

#include "common/key_selection.h"
#include "gpu/attention_plan.h"

namespace pm::gpu {

constexpr int kMaxIndexerDim = 128;

// Scores the keys of `p`, and ranks them, for the queries of one pass at a time.
class KeySelection {
 public:
  KeySelection(Arena& arena, const SelectKeysArgs& a);
  void select(const SelectKeysArgs& a, const AttentionProblem& p, void* stream) const;

  struct Threshold;

 private:
  ScorePasses passes_;
  int32_t segments_;
  uint32_t *ranks_, *histograms_;
  Threshold* thresholds_;
};

// Lists where each query's selected keys are in the cache of `p`, and attends to them.
class SelectedAttention {
 public:
  SelectedAttention(Arena& arena, const LatentAttentionArgs& a, const AttentionProblem& p);
  void attend(const LatentAttentionArgs& a, const AttentionProblem& p, void* stream) const;

 private:
  AttentionProblem per_query_;
  AttentionPlan plan_;
};

}  // namespace pm::gpu
