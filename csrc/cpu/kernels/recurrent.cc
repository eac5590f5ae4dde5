// The causal convolution and the recurrence. Both go through a sequence token by token, with the
// same arithmetic for each, so its results do not depend on how it is cut into steps.
#include "common/recurrence.h"
#include "cpu/kernels/subnormals.h"
#include "cpu/kernels/vector.h"

namespace pm::cpu::PM_ISA {
namespace {

void check_batch(const RecurrentBatch& b) {
  check_query_starts(b.query_starts, b.sequences, b.tokens);
  check_indices("read_slots", b.read_slots, b.sequences, -1, b.slots);
  check_indices("write_slots", b.write_slots, b.tokens, -1, b.slots);
}

void copy_rows(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
               int64_t width) {
  for (int64_t row = 0; row < rows; ++row)
    std::memcpy(to + row * to_stride, from + row * from_stride, width * sizeof(float));
}

constexpr int64_t kConvChannels = 256;

// Convolves `width` of a sequence's channels. `history` gets a copy of their state, as the sequence
// may overwrite its slot while later tokens still need it.
PM_INLINE void convolve(const CausalConvArgs& a, int64_t sequence, int64_t channel, int64_t width,
                        int64_t taps, float* history) {
  const int64_t first = a.batch.query_starts[sequence], end = a.batch.query_starts[sequence + 1];
  const int64_t channels = a.channels;
  const auto slot_state = [&](int64_t slot) {
    return a.state + slot * (taps - 1) * channels + channel;
  };
  if (const int32_t slot = a.batch.read_slots[sequence]; slot >= 0) {
    copy_rows(slot_state(slot), channels, history, width, taps - 1, width);
  } else {
    std::memset(history, 0, (taps - 1) * width * sizeof(float));
  }
  const float *weight = a.weight + channel, *bias = a.bias ? a.bias + channel : nullptr;
  const float* window[kMaxTaps];
  for (int64_t tap = 1; tap < taps; ++tap) window[tap] = history + (tap - 1) * width;
  for (int64_t token = first; token < end; ++token) {
    for (int64_t tap = 1; tap < taps; ++tap) window[tap - 1] = window[tap];
    const float* x = window[taps - 1] =
        static_cast<const float*>(a.x) + token * a.x_width + channel;
    float* out = static_cast<float*>(a.out) + token * channels + channel;
    const bool has_next = token + 1 < end;
    for (int64_t i = 0; i < width; i += kLanes) {
      if (has_next) {
        __builtin_prefetch(x + a.x_width + i, 0, 2);
        __builtin_prefetch(out + channels + i, 1, 2);
      }
      Floats sum = bias ? load_n(bias + i, width - i) : Floats{};
      for (int64_t tap = 0; tap < taps; ++tap) {
        sum = fma(load_n(window[tap] + i, width - i),
                  load_n(weight + tap * channels + i, width - i), sum);
      }
      store_n(out + i, silu(sum), width - i);
    }
    const int32_t slot = a.batch.write_slots[token];
    for (int64_t tap = 1; slot >= 0 && tap < taps; ++tap)
      std::memcpy(slot_state(slot) + (tap - 1) * channels, window[tap], width * sizeof(float));
  }
}

// A head's state is stored as strips [key_dim, kStripColumns], of which the last may be narrower.
// Columns do not interact, so a strip goes through all of a sequence's tokens in the L1 cache.
constexpr int64_t kStripColumns = 32;
constexpr int kStripVectors = kStripColumns / kLanes;

struct StripRow {
  Floats part[kStripVectors];
};

PM_INLINE StripRow load_strip_row(const float* from, int64_t width) {
  if (width == kStripColumns) return load<StripRow>(from);
  StripRow row{};
  std::memcpy(&row, from, width * sizeof(float));
  return row;
}

// Returns S^T k, with the bits that `advance` gives for the next key. It prefetches half of the
// next task's strip and leaves the rest to `advance`, so that memory is busy during both.
PM_INLINE StripRow recall(const float* strip, int64_t rows, const float* k) {
  StripRow sums{};
  const uintptr_t upcoming = uintptr_t(strip) + rows * sizeof(StripRow) * 3 / 2;
  for (int64_t row = 0; row < rows; ++row, strip += kStripColumns) {
    prefetch<2>(upcoming + row * sizeof(StripRow) / 2, sizeof(StripRow) / 2);
    PM_UNROLL
    for (int i = 0; i < kStripVectors; ++i)
      sums.part[i] = fma(load(strip + i * kLanes), splat(k[row]), sums.part[i]);
  }
  return sums;
}

struct StripPass {
  const float* from;
  float* to;  // may be `from`
  int64_t rows;
  const float *q, *k, *next_k;
  bool prefetches;  // the strip that follows `from`
  float decay;
  StripRow u;
};

// Writes S = decay * S + k u^T and returns S^T q. If kRecalls, `recalled` gets S^T next_k.
template <bool kRecalls>
PM_INLINE StripRow advance(const StripPass& pass, StripRow& recalled) {
  StripRow out{}, next{};
  const Floats decay = splat(pass.decay);
  for (int64_t row = 0; row < pass.rows; ++row) {
    if (!kRecalls && pass.prefetches)
      prefetch<2>(uintptr_t(pass.from) + (pass.rows + row) * sizeof(StripRow), sizeof(StripRow));
    const Floats k = splat(pass.k[row]), q = splat(pass.q[row]);
    const Floats next_k = kRecalls ? splat(pass.next_k[row]) : Floats{};
    PM_UNROLL
    for (int i = 0; i < kStripVectors; ++i) {
      const int64_t at = row * kStripColumns + i * kLanes;
      const Floats state = fma(k, pass.u.part[i], load(pass.from + at) * decay);
      store(pass.to + at, state);
      out.part[i] = fma(state, q, out.part[i]);
      if (kRecalls) next.part[i] = fma(state, next_k, next.part[i]);
    }
  }
  if (kRecalls) recalled = next;
  return out;
}

// Takes one strip through a sequence. A full strip moves straight from slot to slot, and is in
// `scratch` only after tokens that write no slot. `steps` is [heads, tokens].
__attribute__((noinline)) void run_strip(const RecurrenceArgs& a, const StepFactors* steps,
                                         int64_t sequence, int64_t head, int64_t column,
                                         float* scratch) {
  const int64_t first = a.batch.query_starts[sequence], end = a.batch.query_starts[sequence + 1];
  if (first == end) return;
  const int64_t rows = a.key_dim, width = min64(kStripColumns, a.value_dim - column);
  const int64_t out_width = a.heads * a.value_dim;
  const bool delta = a.rule == RecurrenceRule::kDelta, full = width == kStripColumns;
  const auto slot_strip = [&](int64_t slot) {
    return a.state + ((slot * a.heads + head) * a.value_dim + column) * rows;
  };
  const float* strip = scratch;
  if (const int32_t slot = a.batch.read_slots[sequence]; slot >= 0 && full) {
    strip = slot_strip(slot);
  } else {
    std::memset(scratch, 0, rows * kStripColumns * sizeof(float));
    if (slot >= 0) copy_rows(slot_strip(slot), width, scratch, kStripColumns, rows, width);
  }
  const HeadColumns columns(a, head);
  const float* x = static_cast<const float*>(a.x) + first * columns.x_width;
  float* out = static_cast<float*>(a.out) + first * out_width + head * a.value_dim + column;
  StripRow recalled = delta ? recall(strip, rows, x + columns.k) : StripRow{};
  for (int64_t token = first; token < end; ++token, x += columns.x_width, out += out_width) {
    if (token + 2 < end) {
      const float* ahead = x + 2 * columns.x_width;
      prefetch<2>(uintptr_t(ahead + columns.q), rows * sizeof(float));
      prefetch<2>(uintptr_t(ahead + columns.k), rows * sizeof(float));
      prefetch<2>(uintptr_t(ahead + columns.v + column), width * sizeof(float));
      prefetch<2>(uintptr_t(out + 2 * out_width), width * sizeof(float));
    }
    const StepFactors step = steps[head * a.batch.tokens + token];
    const int32_t slot = a.batch.write_slots[token];
    const bool recalls = delta && token + 1 < end;
    StripPass pass;
    pass.from = strip;
    pass.to = slot >= 0 && full ? slot_strip(slot) : scratch;
    pass.rows = rows;
    pass.q = x + columns.q;
    pass.k = x + columns.k;
    pass.next_k = recalls ? pass.k + columns.x_width : nullptr;
    pass.prefetches = token == first && strip != scratch;
    pass.decay = step.decay;
    const StripRow v = load_strip_row(x + columns.v + column, width);
    PM_UNROLL
    for (int i = 0; i < kStripVectors; ++i)
      pass.u.part[i] = fma(recalled.part[i], splat(-step.erase), v.part[i] * step.gain);
    StripRow result = recalls ? advance<true>(pass, recalled) : advance<false>(pass, recalled);
    PM_UNROLL
    for (int i = 0; i < kStripVectors; ++i) {
      Floats sum = result.part[i] * step.out_scale;
      if (a.skip) sum = fma(v.part[i], splat(a.skip[head]), sum);
      if (i * kLanes < width) store_n(out + i * kLanes, sum, width - i * kLanes);
    }
    strip = pass.to;
    if (slot >= 0 && !full) copy_rows(scratch, kStripColumns, slot_strip(slot), width, rows, width);
  }
}

void write_steps(const RecurrenceArgs& a, int64_t token, StepFactors* steps) {
  const float* gates = static_cast<const float*>(a.gates) + token * a.gates_width;
  float q_squares = 0, k_squares = 0;
  for (int64_t head = 0; head < a.heads; ++head) {
    const HeadColumns columns(a, head);
    if (a.rule == RecurrenceRule::kDelta && head % (a.heads / a.key_heads) == 0) {
      const float* x = static_cast<const float*>(a.x) + token * columns.x_width;
      q_squares = sum_of_squares(x + columns.q, a.key_dim);
      k_squares = sum_of_squares(x + columns.k, a.key_dim);
    }
    steps[head * a.batch.tokens + token] =
        HeadGates(a, head).step(a, gates[columns.a], gates[columns.b], q_squares, k_squares);
  }
}

}  // namespace

void run(const CausalConvArgs& a, void*, void*) {
  check_batch(a.batch);
  const int64_t parts = ceil_div(a.channels, kConvChannels);
  const auto convolve_part = [&](int64_t task, char* scratch) {
    const int64_t sequence = task / parts, channel = task % parts * kConvChannels;
    const int64_t width = min64(kConvChannels, a.channels - channel);
    float* history = reinterpret_cast<float*>(scratch);
    // The usual sizes get a copy of the code in which they are constants.
    if (width == kConvChannels && a.taps == 4)
      return convolve(a, sequence, channel, kConvChannels, 4, history);
    convolve(a, sequence, channel, width, a.taps, history);
  };
  parallel_for(a.batch.sequences * parts, a.taps * kConvChannels * sizeof(float), convolve_part);
}

size_t workspace_bytes(const RecurrenceArgs& a) {
  return a.heads * a.batch.tokens * sizeof(StepFactors);
}

void run(const RecurrenceArgs& a, void* workspace, void*) {
  constexpr int64_t kWorkPerHead = 64;
  check_batch(a.batch);
  StepFactors* steps = static_cast<StepFactors*>(workspace);
  parallel_rows(a.batch.tokens, a.heads * kWorkPerHead, 0,
                [&](int64_t token, char*) { write_steps(a, token, steps); });
  const int64_t strips = ceil_div(a.value_dim, kStripColumns);
  parallel_for(a.batch.sequences * a.heads * strips, a.key_dim * sizeof(StripRow),
               [&](int64_t task, char* scratch) {
                 const SubnormalsAsZero while_states_decay;
                 run_strip(a, steps, task / strips / a.heads, task / strips % a.heads,
                           task % strips * kStripColumns, reinterpret_cast<float*>(scratch));
               });
}

}  // namespace pm::cpu::PM_ISA
