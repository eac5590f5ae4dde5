// The depthwise causal convolution. A thread slides a window of kVec channels over a tile of
// tokens.
#include "gpu/recurrent_batch.h"

namespace pm::gpu {
namespace {

constexpr int kTileTokens = 16;
constexpr int kBlockChannels = kMaxThreads * kVec;
static_assert(kTileTokens >= kMaxTaps - 1, "only a sequence's first tile may need its state");

// The inputs of the last kTaps tokens, oldest first. Those before the kernel's first tap are
// unused.
template <int kTaps>
struct Window {
  PM_DEVICE void push(const Vec& input) {
    PM_UNROLL
    for (int i = 1; i < kTaps; ++i) inputs[i - 1] = inputs[i];
    inputs[kTaps - 1] = input;
  }

  Vec inputs[kTaps];
};

// The first blocks take each sequence's first tile. The others take tiles that are aligned in x,
// less any rows of a first tile, which leaves rows of just the sequence that the tile starts in.
struct Tile {
  PM_DEVICE Tile(const RecurrentBatch& b, int index, FaultFlag faults) : sequence(index) {
    leads = index < b.sequences;
    const int64_t aligned = (index - b.sequences + 1) * kTileTokens;
    if (!leads) {
      sequence = 0;
      for (int high = b.sequences; high - sequence > 1;) {
        const int middle = sequence + (high - sequence) / 2;
        if (b.query_starts[middle] <= aligned) {
          sequence = middle;
        } else {
          high = middle;
        }
      }
    }
    whole = checked_rows(b, sequence, faults);
    const int64_t lead_end = min64(int64_t{whole.begin} + kTileTokens, whole.end);
    rows.begin = leads ? whole.begin : max64(aligned, lead_end);
    rows.end = leads ? lead_end : min64(aligned + kTileTokens, whole.end);
  }

  int sequence;
  bool leads;
  RowRange whole, rows;
};

// Only a sequence's first tile reads its slot, so that tile also does any write to that slot.
template <int kTaps>
PM_KERNEL(kMaxThreads)
void causal_conv_kernel(const Checked<CausalConvArgs> p) {
  wait_for_earlier_kernels();
  const CausalConvArgs& a = p.args;
  const RecurrentBatch& b = a.batch;
  const int parts = ceil_div(a.channels, kBlockChannels), unused_taps = kTaps - a.taps;
  const Tile tile(b, block_index() / parts, p.faults);
  const int32_t read = checked_slot(b, b.read_slots[tile.sequence], p.faults, Fault::kReadSlots);
  if (tile.rows.begin >= tile.rows.end) return;

  int32_t late_write = -1;
  if (tile.leads && read >= 0 && tile.rows.end < tile.whole.end) {
    for (int64_t token = int64_t{tile.rows.end} + thread_index(); token < tile.whole.end;
         token += kMaxThreads) {
      if (b.write_slots[token] == read) late_write = token;
    }
    late_write = block_reduce(late_write, [](int32_t x, int32_t y) { return maximum(x, y); });
  }

  const int64_t channel = int64_t{block_index() % parts} * kBlockChannels + thread_index() * kVec;
  const int64_t count = a.channels - channel;
  if (count <= 0) return;
  const auto input = [&](int64_t token) {
    return load_vec(a.x, token * a.x_width + channel, a.dtype, count);
  };
  const auto state_index = [&](int64_t slot, int tap) {
    return (slot * (a.taps - 1) + tap) * a.channels + channel;
  };
  Vec weights[kTaps] = {};
  Window<kTaps> window{};
  PM_UNROLL
  for (int i = 0; i < kTaps; ++i) {
    const int tap = i - unused_taps;
    if (tap >= 0)
      weights[i] = load_vec(a.weight, tap * a.channels + channel, DType::kFloat32, count);
    if (tap < 1) continue;
    if (!tile.leads) {
      window.inputs[i] = input(tile.rows.begin - kTaps + i);
    } else if (read >= 0) {
      window.inputs[i] = load_vec(a.state, state_index(read, tap - 1), DType::kFloat32, count);
    }
  }
  const Vec bias = a.bias ? load_vec(a.bias, channel, DType::kFloat32, count) : Vec{};

  for (int64_t token = tile.rows.begin; token < tile.rows.end; ++token) {
    const int32_t slot = b.write_slots[token];
    window.push(input(token));
    const bool writes =
        checked_slot(b, slot, p.faults, Fault::kWriteSlots) >= 0 && (tile.leads || slot != read);
    Vec sum = bias;
    PM_UNROLL
    for (int i = 0; i < kTaps; ++i) {
      const int tap = i - unused_taps;
      if (tap < 0) continue;
      PM_UNROLL
      for (int j = 0; j < kVec; ++j)
        sum.value[j] += window.inputs[i].value[j] * weights[i].value[j];
      if (writes && tap > 0)
        store_vec(a.state, state_index(slot, tap - 1), DType::kFloat32, count, window.inputs[i]);
    }
    PM_UNROLL
    for (float& value : sum.value) value *= sigmoid(value);
    store_vec(a.out, token * a.channels + channel, a.dtype, count, sum);
  }
  for (int tap = 0; late_write >= 0 && tap < a.taps - 1; ++tap) {
    store_vec(a.state, state_index(read, tap), DType::kFloat32, count,
              input(late_write - (a.taps - 2) + tap));
  }
}

}  // namespace

void run(const CausalConvArgs& a, void*, void* stream) {
  const int64_t tiles = a.batch.sequences + max64(a.batch.tokens - 1, 0) / kTileTokens;
  launch(a.taps <= 4 ? causal_conv_kernel<4> : causal_conv_kernel<kMaxTaps>,
         tiles * ceil_div(a.channels, kBlockChannels), kMaxThreads, kReduceBytes, stream,
         {a, fault_flag()});
}

}  // namespace pm::gpu
