// MLA in its expanded form: the cached latents become each head's keys and values, on which plain
// attention runs. A query then costs 320 multiply-adds a key at DeepSeek's sizes, and not 1,088.
#pragma once

#include "gpu/attention_plan.h"

namespace pm::gpu {

class LatentExpansion {
 public:
  // `expanded` is the problem of all the heads, without its data.
  LatentExpansion(Arena& arena, const ExpandedAttentionArgs& a, const AttentionProblem& expanded);

  // `cached` is the absorbed form's problem, whose cache has this step's latents.
  void attend(const AttentionProblem& cached, const char* queries, void* stream) const;

 private:
  Weight key_up_, value_up_;
  AttentionProblem group_;  // the first of the groups of heads that are expanded at a time
  MatmulArgs gemms_[2];     // that group's keys and values
  AttentionPlan plan_;
  int32_t* block_tables_;
  char *latents_, *weights_[2];
  void* gemm_workspace_;
};

}  // namespace pm::gpu
