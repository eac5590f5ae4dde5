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

// These two take one instruction on sm_80 and newer.
PM_DEVICE uint32_t warp_max(uint32_t value) {
#ifdef PM_HAS_REDUX
  return redux_max(value);
#else
  return warp_reduce(value, [](uint32_t a, uint32_t b) { return maximum(a, b); });
#endif
}

PM_DEVICE uint32_t warp_sum(uint32_t value) {
#ifdef PM_HAS_REDUX
  return redux_add(value);
#else
  return warp_reduce(value, Add{});
#endif
}

// Maps floats other than NaN to integers in the same order, with -0 equal to 0.
PM_DEVICE uint32_t to_ordinal(float value) {
  const uint32_t bits = reinterpret_bits<uint32_t>(value);
  return bits >> 31 ? -bits : bits | 1u << 31;
}

PM_DEVICE float from_ordinal(uint32_t ordinal) {
  return reinterpret_bits<float>(ordinal >> 31 ? ordinal ^ 1u << 31 : -ordinal);
}

// No value may be NaN.
PM_DEVICE Scored warp_argmax(Scored own) {
  const uint32_t ordinal = to_ordinal(own.value), best = warp_max(ordinal);
  return {from_ordinal(best), int32_t(~warp_max(ordinal == best ? ~own.index : 0))};
}

// Returns the inclusive prefix sum over the lanes.
template <class T, class Combine = Add>
PM_DEVICE T warp_scan(T value, Combine combine = {}) {
  PM_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const T below = shuffle(value, maximum(lane_index() - distance, 0));
    if (lane_index() >= distance) value = combine(value, below);
  }
  return value;
}

// block_reduce and block_scan use this many bytes at the start of shared memory.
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

template <class T>
struct Prefix {
  T before, total;  // the sums over the lower threads, and over all
};

// The block must have exactly kMaxThreads threads.
template <class T>
PM_DEVICE Prefix<T> block_scan(T value) {
  T* warp_totals = reinterpret_cast<T*>(shared_memory());
  const T through = warp_scan(value);
  if (lane_index() == kLanes - 1) warp_totals[warp_index()] = through;
  barrier();
  Prefix<T> prefix{through - value, 0};
  PM_UNROLL
  for (int warp = 0; warp < kMaxWarps; ++warp) {
    if (warp < warp_index()) prefix.before += warp_totals[warp];
    prefix.total += warp_totals[warp];
  }
  barrier();
  return prefix;
}

struct WorkItem {
  int32_t segment;  // -1 past the last item
  int32_t item;
};

// Segment s has count(s) items. Returns the segment and offset of item `index`, counting through
// all segments. Blocks find their work this way when the sizes are known only on the device.
// Each lane takes a run of segments, so 128 experts need one trip to memory and one scan.
template <class Count>
PM_DEVICE WorkItem find_work_item(int64_t index, int segments, Count count) {
  constexpr int kRun = 128 / kLanes;
  // The counts come from unchecked input, so sums saturate, just past the item that is sought.
  uint32_t item = min64(index, INT32_MAX - 1);
  const auto add = [limit = item + 1](uint32_t a, uint32_t b) { return minimum(a + b, limit); };
  for (int first = 0; first < segments; first += kRun * kLanes) {
    const int run = first + lane_index() * kRun;
    uint32_t starts[kRun + 1] = {};
    PM_UNROLL
    for (int i = 0; i < kRun; ++i) {
      starts[i + 1] = add(starts[i], run + i < segments ? min64(count(run + i), INT32_MAX) : 0);
    }
    const uint32_t end = warp_scan(starts[kRun], add);
    const int passed = count_bits(ballot(end <= item));
    if (passed > 0) item -= shuffle(end, passed - 1);
    if (passed == kLanes) continue;
    WorkItem found{run, int32_t(item)};
    PM_UNROLL
    for (int i = 1; i < kRun; ++i) {
      if (starts[i] <= item) found = {run + i, int32_t(item - starts[i])};
    }
    return shuffle(found, passed);
  }
  return {-1, 0};
}

}  // namespace pm::gpu
