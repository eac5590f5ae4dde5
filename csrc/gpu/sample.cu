// One block samples one row. No sum depends on the order in which threads run, so a seed always
// gives the same token.
#include "common/entry_points.h"
#include "gpu/launch.h"

namespace pm::gpu {
namespace {

struct Candidate {
  float logit, amount;
};

struct Workspace {
  Workspace(Carver& carver, const SampleArgs& a)
      : logits(carver.take<float>(a.history ? a.rows * a.vocabulary : 0)),
        candidates(carver.take<Candidate>(a.top_k || a.top_p ? a.rows * a.vocabulary : 0)) {}
  float* logits;  // with the penalty applied
  Candidate* candidates;
};

struct Sampling {
  SampleArgs args;
  Workspace workspace;
  FaultFlag faults;
};

constexpr int kSharedBytesNeeded = kReduceBytes + kMaxThreads * sizeof(double);

// The index at which the running sum of amount(i) passes `position`; if rounding carries that past
// the end, the last index with any amount. Each round narrows the range to one thread's share.
template <class Amount>
PM_DEVICE int locate(int count, double position, Amount amount) {
  double* sums = reinterpret_cast<double*>(shared_memory() + kReduceBytes);
  int begin = 0, end = count;
  while (end - begin > 1) {
    const int share = ceil_div(end - begin, kMaxThreads), first = begin + thread_index() * share;
    double sum = 0;
    for (int i = first; i < minimum(first + share, end); ++i) sum += amount(i);
    sums[thread_index()] = sum;
    barrier();
    int chosen = 0;
    bool found = false;
    for (int thread = 0; thread < kMaxThreads && !found; ++thread) {
      if (!(sums[thread] > 0)) continue;
      chosen = thread;
      found = position < sums[thread];
      if (!found) position -= sums[thread];
    }
    barrier();
    if (!found) position = kInfinity;
    begin += chosen * share;
    end = minimum(begin + share, end);
  }
  return begin;
}

// The candidates on either side of a threshold.
struct Split {
  double upper_amount;
  float upper_least, lower_most;
  int32_t upper_count, lower_count;
};

struct JoinSplits {
  PM_DEVICE Split operator()(Split a, Split b) const {
    return {a.upper_amount + b.upper_amount, fminf(a.upper_least, b.upper_least),
            fmaxf(a.lower_most, b.lower_most), a.upper_count + b.upper_count,
            a.lower_count + b.lower_count};
  }
};

// The last token, in order of rank, of the fewest best whose amounts reach `target`.
//
// It halves a range of logits until one value is left. Each thread keeps a list of its candidates
// that are still in the range, so all rounds together cost a few passes over the row.
template <class Amount>
PM_DEVICE Ranked find_cut_off(const float* logits, int count, float peak, double target,
                              Candidate* lists, Amount amount) {
  Candidate* list = lists + thread_index();
  int size = 0;
  float least = peak;
  for (int i = thread_index(); i < count; i += kMaxThreads) {
    const Candidate candidate{logits[i], amount(i)};
    if (!(candidate.amount > 0)) continue;
    list[size++ * kMaxThreads] = candidate;
    least = fminf(least, candidate.logit);
  }
  float low = -block_reduce(-least, Max{}), high = peak;
  int ties = INT32_MAX;
  double above = 0;
  while (low < high) {
    const float half = low / 2 + high / 2, middle = half >= low && half < high ? half : low;
    Split split{0, high, low, 0, 0};
    int kept = 0;
    for (int i = 0; i < size; ++i) {
      const Candidate candidate = list[i * kMaxThreads];
      if (candidate.logit < low || candidate.logit > high) continue;
      list[kept++ * kMaxThreads] = candidate;
      const bool upper = candidate.logit > middle;
      split = JoinSplits{}(split, upper ? Split{candidate.amount, candidate.logit, low, 1, 0}
                                        : Split{0, high, candidate.logit, 0, 1});
    }
    size = kept;
    split = block_reduce(split, JoinSplits{});
    if (above + split.upper_amount >= target) {
      low = split.upper_least;
      ties = split.upper_count;
    } else {
      above += split.upper_amount;
      high = split.lower_most;
      ties = split.lower_count;
    }
  }
  if (ties == 1) return {low, INT32_MAX};
  // Just short of the target, so that a tie which reaches it exactly is the last.
  const double position = (target - above) * (1 - 0x1p-40);
  return {low, locate(count, position, [&](int i) { return logits[i] == low ? amount(i) : 0; })};
}

PM_DEVICE bool check_settings(const RowSettings& s, FaultFlag faults) {
  return faults.check(s.temperature >= 0 && s.temperature <= kLargestFloat, Fault::kTemperature) &&
         faults.check(s.top_k >= 0, Fault::kTopK) &&
         faults.check(s.top_p >= 0 && s.top_p <= 1, Fault::kTopP) &&
         faults.check(s.penalty > 0 && s.penalty <= kLargestFloat, Fault::kRepetitionPenalty);
}

PM_DEVICE Ranked best_of(const float* logits, int count) {
  Ranked best{-kInfinity, 0};
  for (int i = thread_index(); i < count; i += kMaxThreads) best = Best{}(best, {logits[i], i});
  return block_reduce(best, Best{});
}

template <class Amount>
PM_DEVICE double sum_of(int count, Amount amount) {
  double sum = 0;
  for (int i = thread_index(); i < count; i += kMaxThreads) sum += amount(i);
  return block_reduce(sum, Add{});
}

PM_DEVICE int choose(const Sampling& p, int64_t row, const RowSettings& settings,
                     const float* logits, Ranked best) {
  const SampleArgs& a = p.args;
  const int count = a.vocabulary;
  if (a.history) {
    float* changed = p.workspace.logits + row * count;
    for (int i = thread_index(); i < count; i += kMaxThreads) changed[i] = logits[i];
    barrier();
    for (int64_t i = thread_index(); i < a.history_width; i += kMaxThreads) {
      const int32_t id = a.history[row * a.history_width + i];
      if (id == -1 || !p.faults.check(id >= 0 && id < count, Fault::kHistory)) continue;
      changed[id] = penalized(logits[id], settings.penalty);
    }
    barrier();
    logits = changed;
    best = best_of(logits, count);
  }
  if (settings.greedy()) return best.index;

  Ranked last{-kInfinity, -1};
  const auto weight = [&](int i) {
    return last.outranks({logits[i], i}) ? 0 : exp2f((logits[i] - best.value) * settings.rate);
  };
  if (settings.top_k > 0 && settings.top_k < count) {
    last = find_cut_off(logits, count, best.value, settings.top_k,
                        p.workspace.candidates + row * count,
                        [&](int i) { return logits[i] > -kInfinity ? 1.f : 0.f; });
  }
  if (settings.top_p < 1) {
    const double target = settings.top_p * sum_of(count, weight);
    last = Best{}(last, find_cut_off(logits, count, best.value, target,
                                     p.workspace.candidates + row * count, weight));
  }
  return locate(count, sum_of(count, weight) * uniform(a, row), weight);
}

PM_KERNEL(kMaxThreads) void sample_kernel(const Sampling p) {
  const SampleArgs& a = p.args;
  const int64_t row = block_index();
  const float* logits = a.logits + row * a.vocabulary;
  const RowSettings settings(a, row);
  const Ranked best = best_of(logits, a.vocabulary);
  const float log_total = logf(
      sum_of(a.vocabulary, [&](int i) { return fast_exp2((logits[i] - best.value) * kLog2E); }));
  const bool usable = check_settings(settings, p.faults) && log_total == log_total;
  const int id = usable ? choose(p, row, settings, logits, best) : -1;
  if (thread_index() > 0) return;
  a.ids[row] = id;
  a.logprobs[row] = usable ? logits[id] - best.value - log_total : kNan;
}

}  // namespace

size_t workspace_bytes(const SampleArgs& a) { return bytes_of<Workspace>(a); }

void run(const SampleArgs& a, void* memory, void* stream) {
  launch(sample_kernel, a.rows, kMaxThreads, kSharedBytesNeeded, stream,
         Sampling{a, lay_out<Workspace>(memory, a), fault_flag()});
}

}  // namespace pm::gpu
