// Searches the running sum of integers that are spread over a block of kMaxThreads threads.
#pragma once

#include "gpu/reduce.h"

namespace pm::gpu {

// Thread t has entries [t * kShare, (t + 1) * kShare). Every thread must make every call. It uses
// the first kReduceBytes of shared memory.
template <int kShare>
class BlockCdf {
 public:
  struct Found {
    int64_t before;  // the sum of the earlier entries
    int index;
  };

  // entry(i) is this thread's entry i, which must not be negative.
  template <class Entry>
  PM_DEVICE explicit BlockCdf(Entry entry) {
    int64_t sum = 0;
    PM_UNROLL
    for (int i = 0; i < kShare; ++i) sum += entries_[i] = entry(i);
    prefix_ = block_scan(sum);
  }

  PM_DEVICE int64_t total() const { return prefix_.total; }

  // Returns the first entry at which the running sum reaches `target`, which is clamped to
  // [1, total]. So the entry is positive, unless none is, and then it is the first.
  PM_DEVICE Found find(int64_t target) const {
    if (total() == 0) return {0, 0};
    target = min64(max64(target, 1), total());
    Found* shared = reinterpret_cast<Found*>(shared_memory());
    int64_t before = prefix_.before;
    PM_UNROLL
    for (int i = 0; i < kShare; ++i) {
      if (before < target && target <= before + entries_[i])
        *shared = {before, thread_index() * kShare + i};
      before += entries_[i];
    }
    barrier();
    const Found found = *shared;
    barrier();
    return found;
  }

 private:
  int64_t entries_[kShare];
  Prefix<int64_t> prefix_;
};

}  // namespace pm::gpu
