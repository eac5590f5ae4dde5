// Sampling, with one block per row. No sum depends on the order in which threads run, so a seed
// always gives the same token.
#include "gpu/launch.h"

namespace pm::gpu {
namespace {

struct Candidate {
  float logit, mass;
};

// Each thread's candidate list must have room for every Vec that the thread reads.
PM_HOST_DEVICE int64_t list_capacity(const SampleArgs& a) {
  return round_up(a.vocab_size, kMaxThreads * kVec);
}

struct Workspace {
  Workspace(Arena& arena, const SampleArgs& a)
      : logits(arena.alloc<float>(a.history ? a.rows * a.vocab_size : 0)),
        candidates(arena.alloc<Candidate>(a.top_k || a.top_p ? a.rows * list_capacity(a) : 0)) {}
  float* logits;  // with the penalty applied
  Candidate* candidates;
};

struct SampleLaunch {
  SampleArgs args;
  Workspace workspace;
  FaultFlag faults;
};

// Calls visit(token) for this thread's share of a row.
template <class Visit>
PM_DEVICE void for_each_token(const float* logits, int count, Visit visit) {
  for (int first = thread_index() * kVec; first < count; first += kMaxThreads * kVec) {
    const Vec vec = load_vec(logits, first, DType::kFloat32, count - first);
    PM_UNROLL
    for (int i = 0; i < kVec; ++i) {
      if (first + i < count) visit(Scored{vec.value[i], first + i});
    }
  }
}

// Returns the index at which the running sum of mass(token) passes `position`, or the last with any
// mass if rounding carries it past the end. Each round narrows the range to one thread's share.
template <class Mass>
PM_DEVICE int search_cdf(const float* logits, int count, double position, Mass mass) {
  double* sums = reinterpret_cast<double*>(shared_memory() + kReduceBytes);
  int begin = 0, end = count;
  while (end - begin > 1) {
    const int share = ceil_div(end - begin, kMaxThreads), first = begin + thread_index() * share;
    double sum = 0;
    for (int i = first; i < minimum(first + share, end); ++i) sum += mass(Scored{logits[i], i});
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

// Statistics of the candidates above (upper) and not above (lower) a threshold.
struct Split {
  double upper_mass;
  float upper_min, lower_max;
  int32_t upper_count, lower_count;
};

struct JoinSplits {
  PM_DEVICE Split operator()(Split a, Split b) const {
    return {a.upper_mass + b.upper_mass, fminf(a.upper_min, b.upper_min),
            fmaxf(a.lower_max, b.lower_max), a.upper_count + b.upper_count,
            a.lower_count + b.lower_count};
  }
};

// Returns the lowest-ranked token of the smallest top set whose mass reaches `target`.
//
// It bisects a range of logits until one value is left. Each thread keeps a list of its candidates
// that are still in the range, so all rounds together cost a few passes over the row.
template <class Mass>
PM_DEVICE Scored find_cutoff(const float* logits, int count, float max_logit, double target,
                             Candidate* lists, Mass mass) {
  Candidate* list = lists + thread_index();
  int size = 0;
  float min_logit = max_logit;
  for_each_token(logits, count, [&](Scored token) {
    const Candidate candidate{token.value, mass(token)};
    if (!(candidate.mass > 0)) return;
    list[size++ * kMaxThreads] = candidate;
    min_logit = fminf(min_logit, candidate.logit);
  });
  float low = -block_reduce(-min_logit, Max{}), high = max_logit;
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
      split = JoinSplits{}(split, upper ? Split{candidate.mass, candidate.logit, low, 1, 0}
                                        : Split{0, high, candidate.logit, 0, 1});
    }
    size = kept;
    split = block_reduce(split, JoinSplits{});
    if (above + split.upper_mass >= target) {
      low = split.upper_min;
      ties = split.upper_count;
    } else {
      above += split.upper_mass;
      high = split.lower_max;
      ties = split.lower_count;
    }
  }
  if (ties == 1) return {low, INT32_MAX};
  // Aims just below the target, so that the tied token which reaches it exactly is the last kept.
  const double position = (target - above) * (1 - 0x1p-40);
  return {low, search_cdf(logits, count, position,
                          [&](Scored token) { return token.value == low ? mass(token) : 0; })};
}

PM_DEVICE bool check_params(const SamplingParams& s, FaultFlag faults) {
  return faults.check(s.temperature >= 0 && s.temperature <= kFloatMax, Fault::kTemperature) &&
         faults.check(s.top_k >= 0, Fault::kTopK) &&
         faults.check(s.top_p >= 0 && s.top_p <= 1, Fault::kTopP) &&
         faults.check(s.penalty > 0 && s.penalty <= kFloatMax, Fault::kRepetitionPenalty);
}

PM_DEVICE Scored argmax_of(const float* logits, int count) {
  Scored best{-kInfinity, 0};
  for_each_token(logits, count, [&](Scored token) { best = ArgMax{}(best, token); });
  return block_reduce(best, ArgMax{});
}

template <class Mass>
PM_DEVICE double sum_of(const float* logits, int count, Mass mass) {
  double sum = 0;
  for_each_token(logits, count, [&](Scored token) { sum += mass(token); });
  return block_reduce(sum, Add{});
}

PM_DEVICE int sample_row(const SampleLaunch& p, int64_t row, const SamplingParams& params,
                         const float* logits, Scored best) {
  const SampleArgs& a = p.args;
  const int count = a.vocab_size;
  if (a.history) {
    float* penalized = p.workspace.logits + row * count;
    for (int i = thread_index(); i < count; i += kMaxThreads) penalized[i] = logits[i];
    barrier();
    for (int64_t i = thread_index(); i < a.history_width; i += kMaxThreads) {
      const int32_t id = a.history[row * a.history_width + i];
      if (id == -1 || !p.faults.check(id >= 0 && id < count, Fault::kHistory)) continue;
      penalized[id] = penalized_logit(logits[id], params.penalty);
    }
    barrier();
    logits = penalized;
    best = argmax_of(logits, count);
  }
  if (params.greedy()) return best.index;

  Scored last{-kInfinity, -1};  // the lowest-ranked token that top-k and top-p keep
  const auto weight = [&](Scored token) {
    return last.outranks(token) ? 0 : fast_exp2((token.value - best.value) * params.exp2_scale);
  };
  const auto cutoff = [&](double target, auto mass) {
    return find_cutoff(logits, count, best.value, target,
                       p.workspace.candidates + row * list_capacity(a), mass);
  };
  if (params.top_k > 0 && params.top_k < count) {
    last = cutoff(params.top_k, [](Scored token) { return token.value > -kInfinity ? 1.f : 0.f; });
  }
  if (params.top_p < 1) {
    // Tokens lighter than `negligible` are skipped, as their total share is under 1 - top_p.
    const double total = sum_of(logits, count, weight);
    const float negligible = (1 - params.top_p) * total / count / 2;
    last = ArgMax{}(last, cutoff(params.top_p * total, [&](Scored token) {
                      return weight(token) < negligible ? 0 : weight(token);
                    }));
  }
  return search_cdf(logits, count, sum_of(logits, count, weight) * uniform_draw(a, row), weight);
}

PM_KERNEL(kMaxThreads) void sample_kernel(const SampleLaunch p) {
  const SampleArgs& a = p.args;
  const int64_t row = block_index();
  const float* logits = a.logits + row * a.vocab_size;
  const SamplingParams params(a, row);
  const Scored best = argmax_of(logits, a.vocab_size);
  const float log_sum = logf(sum_of(logits, a.vocab_size, [&](Scored token) {
    return fast_exp2((token.value - best.value) * kLog2E);
  }));
  const bool usable = check_params(params, p.faults) && log_sum == log_sum;
  const int id = usable ? sample_row(p, row, params, logits, best) : -1;
  if (thread_index() > 0) return;
  a.ids[row] = id;
  a.logprobs[row] = usable ? logits[id] - best.value - log_sum : kNan;
}

}  // namespace

size_t workspace_bytes(const SampleArgs& a) { return bytes_of<Workspace>(a); }

void run(const SampleArgs& a, void* memory, void* stream) {
  launch(sample_kernel, a.rows, kMaxThreads, kReduceBytes + kMaxThreads * sizeof(double), stream,
         {a, lay_out<Workspace>(memory, a), fault_flag()});
}

}  // namespace pm::gpu
