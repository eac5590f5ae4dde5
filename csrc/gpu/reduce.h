// Shuffles, reductions and scans over a warp or a block. Every thread of that warp or block must
// call them, and a reduction gives all of them the same bits.
#pragma once

#include "gpu/elements.h"

namespace pm::gpu {

// The maximum block size. DCUs can fail silently with more threads.
constexpr int kMaxThreads = 256;
constexpr int kMaxWarps = kMaxThreads / kLanes;

PM_DEVICE int lane_index() { return thread_index() % kLanes; }
PM_DEVICE int warp_index() { return thread_index() / kLanes; }

template <class T>
PM_DEVICE T shuffle(T value, int lane) {
  struct Parts {
    uint32_t word[sizeof(T) / 4];
  };
  Parts parts = reinterpret_bits<Parts>(value);
  PM_UNROLL
  for (uint32_t& word : parts.word) word = shuffle_word(word, lane);
  return reinterpret_bits<T>(parts);
}

struct Add {
  template <class T>
  PM_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

// This ignores NaN.
struct Max {
  PM_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// A value and its index. The larger value ranks higher, and ties go to the lower index.
struct Scored {
  float value;
  int32_t index;

  PM_DEVICE bool outranks(Scored other) const {
    return value > other.value || (value == other.value && index < other.index);
  }
};

struct ArgMax {
  PM_DEVICE Scored operator()(Scored a, Scored b) const { return b.outranks(a) ? b : a; }
};

// A butterfly reduction with the XOR masks kLow, 2 * kLow, ..., kHigh / 2.
template <int kLow = 1, int kHigh = kLanes, class T, class Combine>
PM_DEVICE T warp_reduce(T value, Combine combine) {
  PM_UNROLL
  for (int bit = kLow; bit < kHigh; bit *= 2)
    value = combine(value, shuffle(value, lane_index() ^ bit));
  return value;
}

// Returns the inclusive prefix sum over the lanes.
PM_DEVICE int64_t warp_scan(int64_t value) {
  PM_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const int64_t below = shuffle(value, maximum(lane_index() - distance, 0));
    if (lane_index() >= distance) value += below;
  }
  return value;
}

// block_reduce uses this many bytes at the start of shared memory.
constexpr int kReduceBytes = kMaxWarps * 32;

// The block must have exactly kMaxThreads threads.
template <class T, class Combine>
PM_DEVICE T block_reduce(T value, Combine combine) {
  static_assert(sizeof(T) * kMaxWarps <= kReduceBytes);
  T* results = reinterpret_cast<T*>(shared_memory());
  value = warp_reduce(value, combine);
  if (lane_index() == 0) results[warp_index()] = value;
  barrier();
  value = results[0];
  PM_UNROLL
  for (int warp = 1; warp < kMaxWarps; ++warp) value = combine(value, results[warp]);
  barrier();
  return value;
}

struct WorkItem {
  int32_t segment;  // -1 past the last item
  int32_t item;
};

// Segment s has count(s) items. Returns the segment and offset of item `index`, counting through
// all segments. Blocks find their work this way when the sizes are known only on the device.
template <class Count>
PM_DEVICE WorkItem find_work_item(int64_t index, int segments, Count count) {
  for (int first = 0; first < segments; first += kLanes) {
    const int segment = first + lane_index();
    // The counts come from unchecked input, so they are clamped to keep the scan from overflowing.
    const int64_t items = segment < segments ? min64(count(segment), INT32_MAX) : 0;
    const int64_t end = warp_scan(items);
    const int passed = count_bits(ballot(end <= index));
    if (passed < kLanes) return {first + passed, shuffle(int32_t(index - (end - items)), passed)};
    index -= shuffle(end, kLanes - 1);
  }
  return {-1, 0};
}

}  // namespace pm::gpu
