// MoE dispatch and combine, and the kernels that count tokens per expert and find their ranks.
#include "cpu/kernels/vector.h"

namespace pm::cpu::PM_ISA {

void run(const DispatchArgs& a, void*, void*) {
  const SelectedExperts& s = a.selected;
  const int64_t pairs = s.tokens * s.top_k;
  check_indices("expert_ids", s.expert_ids, pairs, 0, s.expert_map ? s.mapped_experts : a.experts);
  if (s.expert_map) check_indices("expert_map", s.expert_map, s.mapped_experts, -1, a.experts);
  const auto local_expert = [&](int64_t pair) {
    return s.expert_map ? s.expert_map[s.expert_ids[pair]] : s.expert_ids[pair];
  };

  // A counting sort. Each offset starts at its expert's end and is walked back to its start.
  std::memset(a.offsets, 0, (a.experts + 1) * sizeof(int32_t));
  for (int64_t pair = 0; pair < pairs; ++pair) {
    if (local_expert(pair) >= 0) ++a.offsets[local_expert(pair)];
  }
  for (int64_t expert = 0; expert < a.experts; ++expert) a.offsets[expert + 1] += a.offsets[expert];
  for (int64_t token = s.tokens - 1; token >= 0; --token) {
    for (int64_t pair = (token + 1) * s.top_k - 1; pair >= token * s.top_k; --pair) {
      const int32_t expert = local_expert(pair);
      a.token_rows[pair] = expert < 0 ? -1 : --a.offsets[expert];
      if (expert >= 0) a.row_tokens[a.token_rows[pair]] = token;
    }
  }
  for (int64_t row = a.offsets[a.experts]; row < pairs; ++row) a.row_tokens[row] = -1;
}

void run(const TokenRanksArgs& a, void*, void*) {
  check_indices("expert_ids", a.expert_ids, a.tokens * a.top_k, 0, expert_count(a));
  parallel_rows(a.tokens, a.ranks * a.top_k, 0, [a](int64_t token, char*) {
    for (int64_t rank = 0; rank < a.ranks; ++rank) {
      a.out[token * a.ranks + rank] = token_rank(a, token, rank);
    }
  });
}

void run(const TallyArgs& a, void*, void*) {
  check_indices("expert_ids", a.expert_ids, a.pairs, 0, a.experts);
  for (int64_t pair = 0; pair < a.pairs; ++pair) ++a.counts[a.expert_ids[pair]];
}

void run(const CombineArgs& a, void*, void*) {
  check_indices("token_rows", a.token_rows, a.tokens * a.top_k, -1, a.row_count);
  const float* rows = static_cast<const float*>(a.rows);
  parallel_rows(a.tokens, a.top_k * a.width, 0, [&](int64_t token, char*) {
    const int32_t* token_rows = a.token_rows + token * a.top_k;
    const float* weights = a.weights + token * a.top_k;
    for (int64_t i = 0; i < a.width; i += kLanes) {
      Floats sum{};
      for (int64_t k = 0; k < a.top_k; ++k) {
        if (token_rows[k] < 0) continue;
        sum = fma(splat(weights[k]), load_n(rows + token_rows[k] * a.width + i, a.width - i), sum);
      }
      store_n(static_cast<float*>(a.out) + token * a.width + i, sum, a.width - i);
    }
  });
}

}  // namespace pm::cpu::PM_ISA
