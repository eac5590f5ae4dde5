// Checked reads of a RecurrentBatch. A bad sequence has no rows, and a bad slot counts as -1.
#pragma once

#include "gpu/launch.h"

namespace pm::gpu {

PM_DEVICE RowRange checked_rows(const RecurrentBatch& b, int sequence, FaultFlag faults) {
  const int32_t first = b.query_starts[sequence], end = b.query_starts[sequence + 1];
  const bool starts_well = sequence == 0 ? first == 0 : first >= 0;
  const bool ends_well = sequence == b.sequences - 1 ? end == b.tokens : end <= b.tokens;
  const bool valid = faults.check(starts_well && first <= end && ends_well, Fault::kQueryStarts);
  return valid ? RowRange{first, end} : RowRange{};
}

PM_DEVICE int32_t checked_slot(const RecurrentBatch& b, int32_t slot, FaultFlag faults,
                               Fault fault) {
  return faults.check(slot >= -1 && slot < b.slots, fault) ? slot : -1;
}

}  // namespace pm::gpu
