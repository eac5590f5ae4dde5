// One block samples one row. No sum depends on the order in which threads run, so a seed always
// gives the same token.
#include "common/entry_points.h"
#include "gpu/launch.h"

namespace pm::gpu {
namespace {

struct Candidate {
  float logit, amount;
};

// Every thread's list must have room for all the runs that it reads.
PM_HOST_DEVICE int64_t list_room(const SampleArgs& a) {
  return round_up(a.vocab_size, kMaxThreads * kRun);
}

struct Workspace {
  Workspace(Arena& arena, const SampleArgs& a)
      : logits(arena.alloc<float>(a.history ? a.rows * a.vocab_size : 0)),
        candidates(arena.alloc<Candidate>(a.top_k || a.top_p ? a.rows * list_room(a) : 0)) {}
  float* logits;  // with the penalty applied
  Candidate* candidates;
};

struct Sampling {
  SampleArgs args;
  Workspace workspace;
  FaultFlag faults;
};

constexpr int kSharedBytesNeeded = kReduceBytes + kMaxThreads * sizeof(double);

// Calls visit(token) for this thread's share of a row, which it reads in runs.
template <class Visit>
PM_DEVICE void for_each_token(const float* logits, int count, Visit visit) {
  for (int first = thread_index() * kRun; first < count; first += kMaxThreads * kRun) {
    const Run run = load_run(logits, first, DType::kFloat32, count - first);
    PM_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (first + i < count) visit(Ranked{run.value[i], first + i});
    }
  }
}

// The index at which the running sum of amount(token) passes `position`; if rounding carries that
// past the end, the last index with any amount. Each round narrows the range to one thread's share.
template <class Amount>
PM_DEVICE int locate(const float* logits, int count, double position, Amount amount) {
  double* sums = reinterpret_cast<double*>(shared_memory() + kReduceBytes);
  int begin = 0, end = count;
  while (end - begin > 1) {
    const int share = ceil_div(end - begin, kMaxThreads), first = begin + thread_index() * share;
    double sum = 0;
    for (int i = first; i < minimum(first + share, end); ++i) sum += amount(Ranked{logits[i], i});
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
  for_each_token(logits, count, [&](Ranked token) {
    const Candidate candidate{token.value, amount(token)};
    if (!(candidate.amount > 0)) return;
    list[size++ * kMaxThreads] = candidate;
    least = fminf(least, candidate.logit);
  });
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
  return {low, locate(logits, count, position,
                      [&](Ranked token) { return token.value == low ? amount(token) : 0; })};
}

PM_DEVICE bool check_settings(const SamplingParams& s, FaultFlag faults) {
  return faults.check(s.temperature >= 0 && s.temperature <= kFloatMax, Fault::kTemperature) &&
         faults.check(s.top_k >= 0, Fault::kTopK) &&
         faults.check(s.top_p >= 0 && s.top_p <= 1, Fault::kTopP) &&
         faults.check(s.penalty > 0 && s.penalty <= kFloatMax, Fault::kRepetitionPenalty);
}

PM_DEVICE Ranked best_of(const float* logits, int count) {
  Ranked best{-kInfinity, 0};
  for_each_token(logits, count, [&](Ranked token) { best = Best{}(best, token); });
  return block_reduce(best, Best{});
}

template <class Amount>
PM_DEVICE double sum_of(const float* logits, int count, Amount amount) {
  double sum = 0;
  for_each_token(logits, count, [&](Ranked token) { sum += amount(token); });
  return block_reduce(sum, Add{});
}

PM_DEVICE int choose(const Sampling& p, int64_t row, const SamplingParams& settings,
                     const float* logits, Ranked best) {
  const SampleArgs& a = p.args;
  const int count = a.vocab_size;
  if (a.history) {
    float* changed = p.workspace.logits + row * count;
    for (int i = thread_index(); i < count; i += kMaxThreads) changed[i] = logits[i];
    barrier();
    for (int64_t i = thread_index(); i < a.history_width; i += kMaxThreads) {
      const int32_t id = a.history[row * a.history_width + i];
      if (id == -1 || !p.faults.check(id >= 0 && id < count, Fault::kHistory)) continue;
      changed[id] = penalized_logit(logits[id], settings.penalty);
    }
    barrier();
    logits = changed;
    best = best_of(logits, count);
  }
  if (settings.greedy()) return best.index;

  Ranked last{-kInfinity, -1};
  const auto weight = [&](Ranked token) {
    return last.outranks(token) ? 0 : fast_exp2((token.value - best.value) * settings.exp2_scale);
  };
  const auto cut_off = [&](double target, auto amount) {
    return find_cut_off(logits, count, best.value, target,
                        p.workspace.candidates + row * list_room(a), amount);
  };
  if (settings.top_k > 0 && settings.top_k < count) {
    last =
        cut_off(settings.top_k, [](Ranked token) { return token.value > -kInfinity ? 1.f : 0.f; });
  }
  if (settings.top_p < 1) {
    // Tokens this light weigh less, all together, than what is cut off, and are most of a row.
    const double total = sum_of(logits, count, weight);
    const float light = (1 - settings.top_p) * total / count / 2;
    last = Best{}(last, cut_off(settings.top_p * total, [&](Ranked token) {
                    return weight(token) < light ? 0 : weight(token);
                  }));
  }
  return locate(logits, count, sum_of(logits, count, weight) * uniform_draw(a, row), weight);
}

PM_KERNEL(kMaxThreads) void sample_kernel(const Sampling p) {
  const SampleArgs& a = p.args;
  const int64_t row = block_index();
  const float* logits = a.logits + row * a.vocab_size;
  const SamplingParams settings(a, row);
  const Ranked best = best_of(logits, a.vocab_size);
  const float log_total = logf(sum_of(logits, a.vocab_size, [&](Ranked token) {
    return fast_exp2((token.value - best.value) * kLog2E);
  }));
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
