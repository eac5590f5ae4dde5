// Sampling with repetition penalty, temperature, top-k and top-p.
#include <math.h>

#include "cpu/kernels/vector.h"

namespace pm::cpu::PM_ISA {
namespace {

// Rows are padded to whole chunks, with -inf logits and zero weights.
constexpr int64_t kChunk = 256;

struct Scratch {
  Scratch(Arena& arena, int64_t padded)
      : logits(arena.alloc<float>(padded)),
        weights(arena.alloc<float>(padded)),
        chunk_sums(arena.alloc<float>(padded / kChunk)) {}
  float *logits, *weights, *chunk_sums;
};

// A float's ordinal is its position among all floats in increasing order, starting at 0 for -inf.
constexpr int64_t kZeroOrdinal = 0x7f800000, kInfinityOrdinal = 2 * kZeroOrdinal;
float float_at(int64_t ordinal) {
  const uint32_t bits =
      ordinal >= kZeroOrdinal ? ordinal - kZeroOrdinal : 0x80000000 + (kZeroOrdinal - ordinal);
  return reinterpret_bits<float>(bits);
}

// Returns the total weight of the logits above `threshold` if kWeighted, and otherwise their count.
template <bool kWeighted>
double mass_above(const Scratch& s, int64_t padded, float threshold) {
  constexpr int kChains = 4;
  double total = 0;
  for (int64_t chunk = 0; chunk < padded; chunk += kChunk) {
    Floats sums[kChains] = {};
    PM_UNROLL
    for (int64_t v = 0; v < kChunk / kLanes; ++v) {
      const int64_t i = chunk + v * kLanes;
      const Floats mass = kWeighted ? load(s.weights + i) : splat(1);
      sums[v % kChains] += load(s.logits + i) > threshold ? mass : Floats{};
    }
    total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return total;
}

// Keeps the fewest top logits whose mass reaches `target`, with ties going to the lower index.
// Bisecting on the cutoff takes 32 vector passes, whereas a sort is far slower on flat rows.
template <bool kWeighted>
void keep_top(const Scratch& s, int64_t padded, double target) {
  int64_t low = 0, high = kInfinityOrdinal;  // finds the lowest cutoff with mass_above < target
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (mass_above<kWeighted>(s, padded, float_at(middle)) < target) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  const float cutoff = float_at(low);
  double kept = mass_above<kWeighted>(s, padded, cutoff);
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Floats logits = load(s.logits + i);
    store(s.weights + i, logits >= cutoff ? load(s.weights + i) : Floats{});
    if (!any(logits == cutoff)) continue;
    for (int64_t tie = i; tie < i + kLanes; ++tie) {
      if (s.logits[tie] != cutoff) continue;
      if (kept >= target) s.weights[tie] = 0;
      kept += kWeighted ? s.weights[tie] : 1;
    }
  }
}

double sum_chunks(const Scratch& s, int64_t padded) {
  double total = 0;
  for (int64_t chunk = 0; chunk < padded / kChunk; ++chunk) {
    Floats sum{};
    for (int64_t i = 0; i < kChunk; i += kLanes) sum += load(s.weights + chunk * kChunk + i);
    total += s.chunk_sums[chunk] = sum_lanes(sum);
  }
  return total;
}

// Returns the entry at which the running sum passes *position, and subtracts the earlier entries
// from *position. If rounding carries it past the end, the last nonzero entry is returned.
int64_t search_cdf(const float* weights, int64_t count, double* position) {
  int64_t found = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (!(weights[i] > 0)) continue;
    found = i;
    if (*position < weights[i]) return found;
    *position -= weights[i];
  }
  *position = kInfinity;
  return found;
}

int32_t sample_row(const SampleArgs& a, int64_t row, const Scratch& s, int64_t padded) {
  const SamplingParams params(a, row);
  for (int64_t i = 0; i < a.history_width; ++i) {
    const int32_t id = a.history[row * a.history_width + i];
    if (id >= 0) s.logits[id] = penalized_logit(a.logits[row * a.vocab_size + id], params.penalty);
  }
  const float max_logit = max_of(s.logits, padded);
  if (params.greedy()) return index_of(s.logits, padded, max_logit);
  exp2_and_sum(s.logits, padded, max_logit, params.exp2_scale, s.weights);
  if (params.top_k > 0 && params.top_k < a.vocab_size) keep_top<false>(s, padded, params.top_k);
  if (params.top_p < 1) keep_top<true>(s, padded, params.top_p * sum_chunks(s, padded));
  double position = sum_chunks(s, padded) * uniform_draw(a, row);
  const int64_t start = search_cdf(s.chunk_sums, padded / kChunk, &position) * kChunk;
  return start + search_cdf(s.weights + start, kChunk, &position);
}

void check_params(const SampleArgs& a) {
  const auto check = [&](const char* name, const float* values, float lowest, float highest) {
    for (int64_t row = 0; values && row < a.rows; ++row) {
      if (values[row] >= lowest && values[row] <= highest) continue;
      fail("%s holds %g, outside [%g, %g]", name, values[row], lowest, highest);
    }
  };
  check("temperature", a.temperature, 0, kFloatMax);
  check("top_p", a.top_p, 0, 1);
  check("repetition_penalty", a.repetition_penalty, __FLT_MIN__, kFloatMax);
  if (a.top_k) check_indices("top_k", a.top_k, a.rows, 0, int64_t{INT32_MAX} + 1);
  check_indices("history", a.history, a.rows * a.history_width, -1, a.vocab_size);
}

}  // namespace

size_t workspace_bytes(const SampleArgs&) { return 0; }

void run(const SampleArgs& a, void*, void*) {
  check_params(a);
  const int64_t padded = round_up(a.vocab_size, kChunk);
  parallel_rows(a.rows, padded, bytes_of<Scratch>(padded), [&](int64_t row, char* memory) {
    const auto s = lay_out<Scratch>(memory, padded);
    const float* raw = a.logits + row * a.vocab_size;
    const float max_logit = max_of(raw, a.vocab_size);
    const float log_sum = logf(exp2_and_sum(raw, a.vocab_size, max_logit, kLog2E, s.weights));
    a.ids[row] = -1;
    a.logprobs[row] = kNan;
    if (log_sum != log_sum) return;
    std::memcpy(s.logits, raw, a.vocab_size * sizeof(float));
    for (int64_t i = a.vocab_size; i < padded; ++i) s.logits[i] = -kInfinity;
    a.ids[row] = sample_row(a, row, s, padded);
    a.logprobs[row] = raw[a.ids[row]] - max_logit - log_sum;
  });
}

}  // namespace pm::cpu::PM_ISA
