// What the lanes of a warp, or the threads of a block, compute together. All of them must call, and
// all get the same bits.
#pragma once

#include "gpu/elements.h"

namespace pm::gpu {

// The most threads in a block: DCUs can fail silently above it.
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

// Skips NaN.
struct Max {
  PM_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// A value and where it came from. The greater value ranks higher, and then the lower index.
struct Ranked {
  float value;
  int32_t index;

  PM_DEVICE bool outranks(Ranked other) const {
    return value > other.value || (value == other.value && index < other.index);
  }
};

struct Best {
  PM_DEVICE Ranked operator()(Ranked a, Ranked b) const { return b.outranks(a) ? b : a; }
};

// Over the lanes whose indices differ only in bits [kLow, kHigh).
template <int kLow = 1, int kHigh = kLanes, class T, class Combine>
PM_DEVICE T warp_reduce(T value, Combine combine) {
  PM_UNROLL
  for (int bit = kLow; bit < kHigh; bit *= 2)
    value = combine(value, shuffle(value, lane_index() ^ bit));
  return value;
}

// The sum over this lane and those below it.
template <class T>
PM_DEVICE T warp_scan(T value) {
  PM_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const T below = shuffle(value, maximum(lane_index() - distance, 0));
    if (lane_index() >= distance) value += below;
  }
  return value;
}

// The shared memory that block_reduce needs, from its start.
constexpr int kReduceBytes = kMaxWarps * 32;

// For a block of kMaxThreads.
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

struct Slot {
  int32_t segment;  // -1 past the last item
  int32_t item;
};

// Segment s has count(s) items. Finds which segment holds item number `index` of them all. This is
// how a block finds its work when the sizes are known only on the device.
template <class Count>
PM_DEVICE Slot find_slot(int64_t index, int segments, Count count) {
  for (int first = 0; first < segments; first += kLanes) {
    const int segment = first + lane_index();
    // Clamped, so that sizes which are not to be trusted cannot overflow the scan.
    const int64_t items = segment < segments ? min64(count(segment), INT32_MAX) : 0;
    const int64_t end = warp_scan(items);
    const int passed = count_bits(ballot(end <= index));
    if (passed < kLanes) return {first + passed, shuffle(int32_t(index - (end - items)), passed)};
    index -= shuffle(end, kLanes - 1);
  }
  return {-1, 0};
}

}  // namespace pm::gpu
