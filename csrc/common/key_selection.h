// The size of the indexer's scores, which every back end bounds alike.
#pragma once

#include "common/support.h"

namespace PM_SCOPE {

// The queries are scored and ranked in passes, so memory does not grow with tokens times context.
struct ScorePasses {
  static constexpr int64_t kMaxScores = 1 << 24, kMaxRows = 1024;

  explicit ScorePasses(const SelectKeysArgs& a)
      : stride(a.batch.max_seq_blocks * kCacheBlockTokens),
        rows(max64(min64(min64(a.batch.tokens, kMaxRows), kMaxScores / max64(stride, 1)), 1)) {}

  int64_t stride;  // room for one query's scores
  int64_t rows;    // the queries of a pass
};

}  // namespace PM_SCOPE
