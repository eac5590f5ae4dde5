// Sampling. A row is cut into slices, and all but the last of these launches have a block for each:
//   1. summarize applies the penalty, and finds the slice's best token and its softmax sums.
//   2. histogram counts the row's tokens in bins, by their distance from its best logit.
//   3. filter finds the bins where top-k and top-p may cut, and lists their tokens as candidates.
//   4. draw, with a block for each row, finds the cut among the candidates. It then picks a slice,
//      and reads only that slice to pick a token.
// Only top-k and top-p need 2 and 3. Atomic sums are of integers, so none depends on the order in
// which threads run, and a seed always gives the same token.
#include "gpu/cdf.h"
#include "gpu/launch.h"

namespace pm::gpu {
namespace {

constexpr int kShare = 2 * kVec;  // a thread's consecutive tokens
constexpr int kSliceTokens = kShare * kMaxThreads;
constexpr int kMaxSlices = kMaxDim / kSliceTokens;

// A token's weight in fixed point. The best token has 2^38, so kMaxDim of them cannot overflow.
using Mass = int64_t;
constexpr float kUnitMass = 0x1p38f;

// A token's depth is its distance below the best logit, in steps. The bins span 40 halvings of the
// weight, so the tokens past them have no mass.
constexpr int kBins = 4 * kMaxThreads, kBinSteps = 128;
constexpr float kStepsPerHalving = kBins * kBinSteps / 40.f;
// A bin's mass is estimated from its mean depth, to within 0.02%. This is several times that.
constexpr double kEstimateSlack = 0x1p-10;

// A token's logit and then its id in one integer, which is larger for a token that ranks higher.
using Key = int64_t;

PM_DEVICE Key key_of(float logit, int token) {
  return Key{to_ordinal(logit)} * kMaxDim + (kMaxDim - 1 - token);
}
PM_DEVICE float logit_of(Key key) { return from_ordinal(uint64_t(key) / kMaxDim); }
PM_DEVICE int token_of(Key key) { return kMaxDim - 1 - uint64_t(key) % kMaxDim; }

struct Summary {
  float raw_max, raw_sum;  // of the unmodified logits, for the log-probability
  Scored best;             // after the penalty
  float weight_sum;        // relative to `best`
};

// What `filter` found on either side of the candidates.
struct Sides {
  Mass kept, tail;  // the tail is never drawn, but counts towards the total of top-p
  int64_t kept_count;

  PM_DEVICE Sides operator+(Sides other) const {
    return {kept + other.kept, tail + other.tail, kept_count + other.kept_count};
  }
};

PM_HOST_DEVICE inline bool may_truncate(const SampleArgs& a) { return a.top_k || a.top_p; }

struct Workspace {
  Workspace(Arena& arena, const SampleArgs& a)
      : slices(ceil_div(a.vocab_size, kSliceTokens)),
        summaries(arena.alloc<Summary>(a.rows * slices)),
        penalized(arena.alloc<float>(a.history ? a.rows * a.vocab_size : 0)),
        bins(arena.alloc<int64_t>(may_truncate(a) * a.rows * kBins)),
        sides(arena.alloc<Sides>(may_truncate(a) * a.rows * slices)),
        candidate_counts(arena.alloc<uint32_t>(may_truncate(a) * a.rows)),
        candidates(arena.alloc<Key>(may_truncate(a) * a.rows * a.vocab_size)) {}
  int slices;
  Summary* summaries;
  float* penalized;
  int64_t* bins;  // a count in the high half, and the sum of the steps into the bin in the low half
  Sides* sides;
  uint32_t* candidate_counts;
  Key* candidates;  // in no order
};

struct SampleLaunch {
  SampleArgs args;
  Workspace workspace;
  FaultFlag faults;
};

// This thread's logits of a slice. Those past the end of the row are -inf.
struct Share {
  PM_DEVICE Share(const float* row, int vocab_size, int slice)
      : first(slice * kSliceTokens + thread_index() * kShare) {
    Vec vecs[kShare / kVec];
    PM_UNROLL
    for (int i = 0; i < kShare; i += kVec)
      vecs[i / kVec] = load_vec(row, first + i, DType::kFloat32, vocab_size - first - i);
    PM_UNROLL
    for (int i = 0; i < kShare; ++i)
      logits[i] = first + i < vocab_size ? vecs[i / kVec].value[i % kVec] : -kInfinity;
  }

  PM_DEVICE Scored best() const {
    Scored best{-kInfinity, first};
    PM_UNROLL
    for (int i = 0; i < kShare; ++i) {
      if (logits[i] > best.value) best = {logits[i], first + i};
    }
    return best;
  }

  PM_DEVICE float exp2_sum(float max_logit, float scale) const {
    const float base = fmaxf(max_logit, -kFloatMax);  // a slice may be all -inf
    float sum = 0;
    PM_UNROLL
    for (float logit : logits) sum += fast_exp2((logit - base) * scale);
    return sum;
  }

  int first;
  float logits[kShare];
};

// A row after `summarize`.
struct Row {
  PM_DEVICE Row(const SampleLaunch& p, int64_t index)
      : index(index),
        vocab_size(p.args.vocab_size),
        params(p.args, index),
        logits((p.args.history ? p.workspace.penalized : p.args.logits) + index * vocab_size),
        summaries(p.workspace.summaries + index * p.workspace.slices) {
    for (int slice = lane_index(); slice < p.workspace.slices; slice += kLanes)
      best = ArgMax{}(best, summaries[slice].best);
    best = warp_argmax(best);
    const SamplingParams& s = params;
    valid = p.faults.check(s.temperature >= 0 && s.temperature <= kFloatMax, Fault::kTemperature) &&
            p.faults.check(s.top_k >= 0, Fault::kTopK) &&
            p.faults.check(s.top_p >= 0 && s.top_p <= 1, Fault::kTopP) &&
            p.faults.check(s.penalty > 0 && s.penalty <= kFloatMax, Fault::kRepetitionPenalty) &&
            fabsf(best.value) <= kFloatMax;
  }

  PM_DEVICE bool has_top_k() const { return params.top_k > 0 && params.top_k < vocab_size; }
  PM_DEVICE bool truncates() const {
    return valid && !params.greedy() && (has_top_k() || params.top_p < 1);
  }
  PM_DEVICE Share share(int slice) const { return {logits, vocab_size, slice}; }

  PM_DEVICE float halvings(float logit) const { return (best.value - logit) * params.exp2_scale; }
  // This and `mass` treat NaN as -inf.
  PM_DEVICE int depth(float logit) const {
    return fminf(halvings(logit) * kStepsPerHalving, kBins * kBinSteps);
  }
  PM_DEVICE Mass mass(float logit) const {
    return fmaxf(fast_exp2(-halvings(logit)) * kUnitMass, 0);
  }

  int64_t index;
  int vocab_size;
  SamplingParams params;
  const float* logits;
  const Summary* summaries;
  Scored best{-kInfinity, 0};
  bool valid;
};

template <class T>
PM_DEVICE T* shared_array() {
  return reinterpret_cast<T*>(shared_memory() + kReduceBytes);
}

// Writes the slice with its penalties to the workspace, and returns this thread's share of that.
PM_DEVICE Share penalize(const SampleLaunch& p, int64_t row, int slice, float penalty,
                         const Share& raw) {
  const SampleArgs& a = p.args;
  const float* logits = a.logits + row * a.vocab_size;
  float* penalized = p.workspace.penalized + row * a.vocab_size;
  PM_UNROLL
  for (int i = 0; i < kShare; i += kVec) {
    Vec vec;
    PM_UNROLL
    for (int j = 0; j < kVec; ++j) vec.value[j] = raw.logits[i + j];
    store_vec(penalized, raw.first + i, DType::kFloat32, a.vocab_size - raw.first - i, vec);
  }
  barrier();
  bool in_range = true;
  for (int64_t i = thread_index(); i < a.history_width; i += kMaxThreads) {
    const int32_t id = a.history[row * a.history_width + i];
    in_range &= id >= -1 && id < a.vocab_size;
    if (id >= 0 && id < a.vocab_size && id / kSliceTokens == slice)
      penalized[id] = penalized_logit(logits[id], penalty);
  }
  p.faults.check(in_range, Fault::kHistory);
  barrier();
  return {penalized, int(a.vocab_size), slice};
}

PM_KERNEL(kMaxThreads) void summarize_kernel(const SampleLaunch p) {
  wait_for_earlier_kernels();
  const SampleArgs& a = p.args;
  const Workspace& w = p.workspace;
  const int64_t row = block_index() / w.slices;
  const int slice = block_index() % w.slices;
  const SamplingParams params(a, row);
  Share share(a.logits + row * a.vocab_size, a.vocab_size, slice);
  Scored best = block_reduce(share.best(), ArgMax{});
  const float raw_max = best.value, raw_sum = block_reduce(share.exp2_sum(raw_max, kLog2E), Add{});
  if (a.history) {
    share = penalize(p, row, slice, params.penalty, share);
    best = block_reduce(share.best(), ArgMax{});
  }
  const float weight_sum =
      params.greedy() ? 0 : block_reduce(share.exp2_sum(best.value, params.exp2_scale), Add{});
  if (thread_index() == 0) w.summaries[block_index()] = {raw_max, raw_sum, best, weight_sum};
  if (slice > 0 || !may_truncate(a)) return;
  for (int bin = thread_index(); bin < kBins; bin += kMaxThreads) w.bins[row * kBins + bin] = 0;
  if (thread_index() == 0) w.candidate_counts[row] = 0;
}

PM_KERNEL(kMaxThreads) void histogram_kernel(const SampleLaunch p) {
  wait_for_earlier_kernels();
  const Row row(p, block_index() / p.workspace.slices);
  if (!row.truncates()) return;
  const Share share = row.share(block_index() % p.workspace.slices);
  // A slice's count and steps fit in 32 bits, and shared memory has a native atomic for those.
  constexpr uint32_t kOneToken = kSliceTokens * kBinSteps;
  static_assert(uint64_t{kOneToken} * (kSliceTokens + 1) <= UINT32_MAX);
  uint32_t* bins = shared_array<uint32_t>();
  for (int bin = thread_index(); bin < kBins; bin += kMaxThreads) bins[bin] = 0;
  barrier();
  PM_UNROLL
  for (float logit : share.logits) {
    const uint32_t depth = row.depth(logit), bin = depth / kBinSteps;
    if (bin < kBins) atomic_add(bins + bin, kOneToken + depth % kBinSteps);
  }
  barrier();
  for (int bin = thread_index(); bin < kBins; bin += kMaxThreads) {
    const int64_t both = int64_t{bins[bin] / kOneToken} << 32 | bins[bin] % kOneToken;
    if (both) atomic_add(p.workspace.bins + row.index * kBins + bin, both);
  }
}

// The candidates are the tokens of these bins. All before them are kept.
struct CandidateBins {
  int first, last;
  bool ends_top_k;  // if so, the tokens past them do not count at all
};

PM_DEVICE CandidateBins find_candidate_bins(const Row& row, const int64_t* all_bins) {
  constexpr int kOwn = kBins / kMaxThreads;
  const int first_own = thread_index() * kOwn;
  int64_t bins[kOwn];
  PM_UNROLL
  for (int i = 0; i < kOwn; ++i) bins[i] = all_bins[first_own + i];
  const double top_p = row.params.top_p;
  CandidateBins found{kBins, kBins, false};
  if (row.has_top_k()) {
    const BlockCdf<kOwn> counts([&](int i) { return bins[i] >> 32; });
    found.ends_top_k = row.params.top_k < counts.total() || top_p == 1;
    if (found.ends_top_k) found.first = found.last = counts.find(row.params.top_k).index;
  }
  if (top_p == 1) return found;
  // The last bin of top-k is left out, which can only move the first candidate up.
  const BlockCdf<kOwn> masses([&](int i) -> Mass {
    const float count = int32_t(bins[i] >> 32), steps = uint32_t(bins[i]);
    if (count == 0 || first_own + i >= found.last) return 0;
    const float depth = (first_own + i) * kBinSteps + steps / count + 0.5f;
    return count * kUnitMass * fast_exp2(depth * (-1 / kStepsPerHalving));
  });
  // The error is put on the ratio of the tail to the kept mass, so that a thin tail stays cheap.
  const auto cut = [&](double error) {
    return masses.find(masses.total() * top_p / (top_p + (1 - top_p) * error)).index;
  };
  found.first = cut(1 + kEstimateSlack);
  if (!found.ends_top_k) found.last = cut(1 - kEstimateSlack);
  return found;
}

PM_KERNEL(kMaxThreads) void filter_kernel(const SampleLaunch p) {
  wait_for_earlier_kernels();
  const Workspace& w = p.workspace;
  const Row row(p, block_index() / w.slices);
  if (!row.truncates()) return;
  const Share share = row.share(block_index() % w.slices);
  const CandidateBins bins = find_candidate_bins(row, w.bins + row.index * kBins);
  Sides sides{};
  uint32_t listed = 0;  // a bit for each token
  PM_UNROLL
  for (int i = 0; i < kShare; ++i) {
    const int bin = uint32_t(row.depth(share.logits[i])) / kBinSteps;
    if (bin > bins.last && bins.ends_top_k) continue;
    const Mass mass = row.mass(share.logits[i]);
    sides =
        sides + (bin < bins.first ? Sides{mass, 0, 1} : Sides{0, bin > bins.last ? mass : 0, 0});
    listed |= (bin >= bins.first && bin <= bins.last) << i;
  }
  if (listed) {
    Key* next = w.candidates + row.index * row.vocab_size +
                atomic_add(w.candidate_counts + row.index, count_bits(listed));
    PM_UNROLL
    for (int i = 0; i < kShare; ++i) {
      if (listed >> i & 1) *next++ = key_of(share.logits[i], share.first + i);
    }
  }
  sides = block_reduce(sides, Add{});
  if (thread_index() == 0) w.sides[block_index()] = sides;
}

struct Candidates {
  // Calls visit(key) for this thread's share of the candidates from `low` to `high`.
  template <class Visit>
  PM_DEVICE void for_each(Key low, Key high, Visit visit) const {
    for (int i = thread_index(); i < count; i += kMaxThreads) {
      if (keys[i] >= low && keys[i] <= high) visit(keys[i]);
    }
  }

  const Key* keys;
  int count;
};

struct KeyRange {
  Key low, high;

  PM_DEVICE KeyRange operator+(KeyRange other) const {
    return {min64(low, other.low), max64(high, other.high)};
  }
};

// Goes down through the candidates as far as `lowest`, and returns the one at which the sum of
// amount(key) reaches `target`. This is a radix select whose buckets span only the keys that are
// left, so it seldom takes more than two rounds.
template <class Amount>
PM_DEVICE Key find_cut(Candidates candidates, Key lowest, int64_t target, Amount amount) {
  int64_t* buckets = shared_array<int64_t>();
  for (KeyRange range{lowest, INT64_MAX};;) {
    KeyRange own{INT64_MAX, 0};
    candidates.for_each(range.low, range.high, [&](Key key) { own = own + KeyRange{key, key}; });
    buckets[thread_index()] = 0;
    range = block_reduce(own, Add{});
    if (range.low >= range.high) return range.low;
    // The float's exponent is the span's highest bit.
    const int span_bits = (reinterpret_bits<int32_t>(float(range.high - range.low)) >> 23) - 126;
    const int shift = maximum(span_bits - 8, 0);
    static_assert(kMaxThreads == 1 << 8);
    candidates.for_each(range.low, range.high, [&](Key key) {
      atomic_add(buckets + ((range.high - key) >> shift), amount(key));
    });
    barrier();
    const auto found = BlockCdf<1>([&](int) { return buckets[thread_index()]; }).find(target);
    target -= found.before;
    range.high -= Key{found.index} << shift;
    range.low = max64(range.low, range.high - (Key{1} << shift) + 1);
  }
}

// Returns the key of the last token that top-k and top-p keep, and writes each slice's kept mass.
PM_DEVICE Key truncate(const Workspace& w, const Row& row, Mass* slice_masses) {
  const Candidates candidates{w.candidates + row.index * row.vocab_size,
                              int(w.candidate_counts[row.index])};
  const auto mass = [&](Key key) { return row.mass(logit_of(key)); };
  Sides sides{};
  for (int slice = thread_index(); slice < w.slices; slice += kMaxThreads) {
    const Sides own = w.sides[row.index * w.slices + slice];
    slice_masses[slice] = own.kept;
    sides = sides + own;
  }
  sides = block_reduce(sides, Add{});
  Key cut = 0;
  if (row.has_top_k())
    cut = find_cut(candidates, 0, row.params.top_k - sides.kept_count, [](Key) { return 1; });
  if (row.params.top_p < 1) {
    Mass listed = 0;
    candidates.for_each(cut, INT64_MAX, [&](Key key) { listed += mass(key); });
    const Mass total = sides.kept + block_reduce(listed, Add{}) + sides.tail;
    cut =
        find_cut(candidates, cut, Mass(ceil(double(row.params.top_p) * total)) - sides.kept, mass);
  }
  candidates.for_each(cut, INT64_MAX, [&](Key key) {
    atomic_add(slice_masses + token_of(key) / kSliceTokens, mass(key));
  });
  return cut;
}

PM_DEVICE int draw_token(const SampleLaunch& p, const Row& row) {
  const int slices = p.workspace.slices;
  Mass* slice_masses = shared_array<Mass>() + kMaxThreads;  // after the buckets of find_cut
  Key cut = 0;
  if (row.truncates()) {
    cut = truncate(p.workspace, row, slice_masses);
  } else {
    for (int slice = thread_index(); slice < slices; slice += kMaxThreads) {
      const Summary& summary = row.summaries[slice];
      slice_masses[slice] = double(summary.weight_sum) * row.mass(summary.best.value);
    }
  }
  barrier();
  constexpr int kOwn = kMaxSlices / kMaxThreads;
  const BlockCdf<kOwn> by_slice([&](int i) {
    return thread_index() * kOwn + i < slices ? slice_masses[thread_index() * kOwn + i] : 0;
  });
  const Mass target = Mass(by_slice.total() * uniform_draw(p.args, row.index)) + 1;
  const auto slice = by_slice.find(target);
  const Share share = row.share(slice.index);
  const BlockCdf<kShare> by_token([&](int i) {
    return key_of(share.logits[i], share.first + i) >= cut ? row.mass(share.logits[i]) : 0;
  });
  return slice.index * kSliceTokens + by_token.find(target - slice.before).index;
}

PM_KERNEL(kMaxThreads) void draw_kernel(const SampleLaunch p) {
  wait_for_earlier_kernels();
  const SampleArgs& a = p.args;
  const Row row(p, block_index());
  float raw_max = -kInfinity, raw_sum = 0;
  for (int slice = lane_index(); slice < p.workspace.slices; slice += kLanes)
    raw_max = fmaxf(raw_max, row.summaries[slice].raw_max);
  raw_max = warp_reduce(raw_max, Max{});
  for (int slice = lane_index(); slice < p.workspace.slices; slice += kLanes) {
    const Summary& summary = row.summaries[slice];
    raw_sum += summary.raw_sum * fast_exp2((summary.raw_max - raw_max) * kLog2E);
  }
  raw_sum = warp_reduce(raw_sum, Add{});
  const bool usable = row.valid && raw_sum == raw_sum;
  const int id = !usable ? -1 : row.params.greedy() ? row.best.index : draw_token(p, row);
  if (thread_index() > 0) return;
  a.ids[row.index] = id;
  a.logprobs[row.index] =
      usable ? a.logits[row.index * a.vocab_size + id] - raw_max - logf(raw_sum) : kNan;
}

}  // namespace

size_t workspace_bytes(const SampleArgs& a) { return bytes_of<Workspace>(a); }

void run(const SampleArgs& a, void* memory, void* stream) {
  const SampleLaunch p{a, lay_out<Workspace>(memory, a), fault_flag()};
  const int64_t slices = p.workspace.slices, blocks = a.rows * slices;
  launch(summarize_kernel, blocks, kMaxThreads, kReduceBytes, stream, p);
  if (may_truncate(a)) {
    launch(histogram_kernel, blocks, kMaxThreads, kReduceBytes + kBins * sizeof(uint32_t), stream,
           p);
    launch(filter_kernel, blocks, kMaxThreads, kReduceBytes, stream, p);
  }
  // Only a row with a temperature uses more than one warp.
  launch(draw_kernel, a.rows, a.temperature ? kMaxThreads : kLanes,
         kReduceBytes + (kMaxThreads + slices) * sizeof(Mass), stream, p);
}

}  // namespace pm::gpu
