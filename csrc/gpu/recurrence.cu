// The recurrence of a gated delta net or Mamba-2. A block keeps kBlockColumns value columns of one
// head's state in registers, and takes them through all of a sequence's tokens. In memory a head's
// state is [value_dim, key_dim].
//
// A team of kTeam lanes divides the key channels. It computes kTeamColumns columns, and it stages
// one token of each tile in shared memory, which it has fetched during the tile before.
#include "common/recurrence.h"
#include "gpu/recurrent_batch.h"

namespace pm::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kTeam = 8;
constexpr int kTeamColumns = 2;
constexpr int kTileTokens = kThreads / kTeam;
constexpr int kBlockColumns = kTileTokens * kTeamColumns;

struct Problem {
  RecurrenceArgs args;
  FaultFlag faults;
  bool aligned;  // every Vec of x is whole, and starts at a multiple of 16 bytes
};

PM_DEVICE int member_index() { return thread_index() % kTeam; }
PM_DEVICE int team_index() { return thread_index() / kTeam; }
PM_DEVICE float team_sum(float value) { return warp_reduce<1, kTeam>(value, Add{}); }
// The first key channel of this thread's Vec number i.
PM_DEVICE int key_channel(int i) { return (i * kTeam + member_index()) * kVec; }

template <int kVecs>
PM_DEVICE float team_dot(const Vec (&x)[kVecs], const Vec (&y)[kVecs]) {
  float sum = 0;
  PM_UNROLL
  for (int i = 0; i < kVecs; ++i) {
    PM_UNROLL
    for (int j = 0; j < kVec; ++j) sum += x[i].value[j] * y[i].value[j];
  }
  return team_sum(sum);
}

// A Vec of x that is not converted yet, as converting it would wait for the load.
struct FetchedVec {
  PM_DEVICE void fetch(const Problem& p, int64_t index, int64_t count) {
    const DType dtype = p.args.dtype;
    if (count <= 0) return;
    if (!p.aligned) {
      const Vec vec = load_vec(p.args.x, index, dtype, count);
      PM_UNROLL
      for (int i = 0; i < kVec; ++i) bits.word[i] = reinterpret_bits<uint32_t>(vec.value[i]);
      return;
    }
    const Chunk* from = reinterpret_cast<const Chunk*>(static_cast<const char*>(p.args.x) +
                                                       index * element_bytes(dtype));
    PM_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (half == 1 && dtype != DType::kFloat32) break;
      const Chunk chunk = from[half];
      PM_UNROLL
      for (int i = 0; i < 4; ++i) bits.word[4 * half + i] = chunk.word[i];
    }
  }

  PM_DEVICE Vec convert(const Problem& p) const {
    Vec vec;
    PM_UNROLL
    for (int i = 0; i < kVec; ++i)
      vec.value[i] = unpack(bits.word, i, p.aligned ? p.args.dtype : DType::kFloat32);
    return vec;
  }

  Words<kVec> bits;
};

// A query or a key in shared memory, ordered so that a team reads consecutive chunks.
template <int kVecs>
struct StagedKey {
  PM_DEVICE void write(const Vec (&vecs)[kVecs]) {
    PM_UNROLL
    for (int i = 0; i < 2 * kVecs; ++i) {
      Chunk chunk;
      PM_UNROLL
      for (int j = 0; j < 4; ++j)
        chunk.word[j] = pack_word<float>(vecs[i / 2].value, i % 2 * 4 + j);
      chunks[i][member_index()] = chunk;
    }
  }

  PM_DEVICE void read(Vec (&vecs)[kVecs]) const {
    PM_UNROLL
    for (int i = 0; i < 2 * kVecs; ++i) {
      const Chunk chunk = chunks[i][member_index()];
      PM_UNROLL
      for (int j = 0; j < 4; ++j)
        vecs[i / 2].value[i % 2 * 4 + j] = reinterpret_bits<float>(chunk.word[j]);
    }
  }

  Chunk chunks[2 * kVecs][kTeam];
};

template <int kVecs>
struct StagedToken {
  StagedKey<kVecs> q, k;
  StepFactors step;
  float v[kBlockColumns], out[kBlockColumns];
  float q_dot_k;
  int32_t slot;
};

// A thread's share of its team's token. Whatever is never fetched stays zero.
template <int kVecs>
struct FetchedToken {
  PM_DEVICE void fetch(const Problem& p, const HeadColumns& columns, int64_t token,
                       int64_t first_column) {
    const RecurrenceArgs& args = p.args;
    const int64_t row = token * columns.x_width;
    PM_UNROLL
    for (int i = 0; i < kVecs; ++i) {
      q[i].fetch(p, row + columns.q + key_channel(i), args.key_dim - key_channel(i));
      k[i].fetch(p, row + columns.k + key_channel(i), args.key_dim - key_channel(i));
    }
    const int64_t column = first_column + member_index() * kVec;
    if (holds_values()) v.fetch(p, row + columns.v + column, args.value_dim - column);
    a = load_bits(args.gates, token * args.gates_width + columns.a, args.dtype);
    b = load_bits(args.gates, token * args.gates_width + columns.b, args.dtype);
    slot = args.batch.write_slots[token];
  }

  template <bool kDelta>
  PM_DEVICE void stage(const Problem& p, const HeadGates& gates, StagedToken<kVecs>& to) const {
    Vec query[kVecs], key[kVecs];
    PM_UNROLL
    for (int i = 0; i < kVecs; ++i) query[i] = q[i].convert(p), key[i] = k[i].convert(p);
    to.q.write(query);
    to.k.write(key);
    if (holds_values()) reinterpret_cast<Vec*>(to.v)[member_index()] = v.convert(p);
    const float q_dot_k = team_dot(query, key);
    const float q_squares = kDelta ? team_dot(query, query) : 0;
    const float k_squares = kDelta ? team_dot(key, key) : 0;
    if (member_index() > 0) return;
    const DType dtype = p.args.dtype;
    to.step = gates.step(p.args, unpack(&a, 0, dtype), unpack(&b, 0, dtype), q_squares, k_squares);
    to.q_dot_k = q_dot_k;
    to.slot = checked_slot(p.args.batch, slot, p.faults, Fault::kWriteSlots);
  }

  static PM_DEVICE bool holds_values() { return member_index() < kBlockColumns / kVec; }

  FetchedVec q[kVecs], k[kVecs], v;
  uint32_t a, b;
  int32_t slot;
};

// The output comes from the old state and q . k, so that its shuffles overlap those of S^T k.
template <bool kDelta, int kVecs>
PM_DEVICE void advance(Vec (&state)[kTeamColumns][kVecs], StagedToken<kVecs>& token, float skip) {
  Vec q[kVecs], k[kVecs];
  token.q.read(q);
  token.k.read(k);
  const StepFactors step = token.step;
  float out[kTeamColumns];
  PM_UNROLL
  for (int c = 0; c < kTeamColumns; ++c) {
    const float v = token.v[team_index() * kTeamColumns + c];
    const float u = kDelta ? step.gain * v - step.erase * team_dot(state[c], k) : step.gain * v;
    out[c] = (step.decay * team_dot(state[c], q) + token.q_dot_k * u) * step.out_scale + skip * v;
    PM_UNROLL
    for (int i = 0; i < kVecs; ++i) {
      PM_UNROLL
      for (int j = 0; j < kVec; ++j)
        state[c][i].value[j] = k[i].value[j] * u + state[c][i].value[j] * step.decay;
    }
  }
  PM_UNROLL
  for (int c = 0; c < kTeamColumns; ++c) {
    if (member_index() == 0) token.out[team_index() * kTeamColumns + c] = out[c];
  }
}

template <bool kDelta, int kVecs>
PM_KERNEL(kThreads)
void recurrence_kernel(const Problem p) {
  wait_for_earlier_kernels();
  const RecurrenceArgs& a = p.args;
  const int strips = ceil_div(a.value_dim, kBlockColumns), heads = a.heads;
  const int sequence = block_index() / strips / heads, head = block_index() / strips % heads;
  const int64_t first_column = int64_t{block_index() % strips} * kBlockColumns;
  int32_t read = a.batch.read_slots[sequence];
  const RowRange rows = checked_rows(a.batch, sequence, p.faults);
  read = checked_slot(a.batch, read, p.faults, Fault::kReadSlots);
  if (rows.begin == rows.end) return;

  Vec state[kTeamColumns][kVecs] = {};
  // Calls visit(vec, its index in a.state, the channels from there on) for this thread's Vecs.
  const auto for_each_vec = [&](int64_t slot, auto visit) {
    PM_UNROLL
    for (int c = 0; c < kTeamColumns; ++c) {
      const int64_t column = first_column + team_index() * kTeamColumns + c;
      const int64_t start = ((slot * heads + head) * a.value_dim + column) * a.key_dim;
      PM_UNROLL
      for (int i = 0; i < kVecs; ++i) {
        if (column < a.value_dim && key_channel(i) < a.key_dim)
          visit(state[c][i], start + key_channel(i), a.key_dim - key_channel(i));
      }
    }
  };
  if (read >= 0) {
    for_each_vec(read, [&](Vec& vec, int64_t index, int64_t count) {
      vec = load_vec(a.state, index, DType::kFloat32, count);
    });
  }

  const HeadColumns columns(a, head);
  FetchedToken<kVecs> fetched{};
  if (team_index() < rows.end - rows.begin)
    fetched.fetch(p, columns, rows.begin + team_index(), first_column);
  const HeadGates gates(a, head);
  const float skip = a.skip ? a.skip[head] : 0;
  auto* tile = reinterpret_cast<StagedToken<kVecs>*>(shared_memory());
  for (int64_t first = rows.begin; first < rows.end; first += kTileTokens) {
    const int64_t own_token = first + team_index();
    fetched.template stage<kDelta>(p, gates, tile[team_index()]);
    if (own_token + kTileTokens < rows.end)
      fetched.fetch(p, columns, own_token + kTileTokens, first_column);
    barrier();
    const int count = min64(kTileTokens, rows.end - first);
    for (int t = 0; t < count; ++t) {
      const int32_t slot = tile[t].slot;
      advance<kDelta>(state, tile[t], skip);
      if (slot < 0) continue;
      for_each_vec(slot, [&](const Vec& vec, int64_t index, int64_t channels) {
        store_vec(a.state, index, DType::kFloat32, channels, vec);
      });
    }
    barrier();
    const int64_t column = first_column + member_index() * kVec;
    if (own_token < rows.end && fetched.holds_values() && column < a.value_dim) {
      store_vec(a.out, (own_token * heads + head) * a.value_dim + column, a.dtype,
                a.value_dim - column,
                reinterpret_cast<Vec*>(tile[team_index()].out)[member_index()]);
    }
  }
}

template <int kVecs>
void launch_recurrence(const RecurrenceArgs& a, void* stream) {
  const bool aligned = is_aligned(a.x) && a.key_dim % kVec == 0 && a.value_dim % kVec == 0;
  launch(a.rule == RecurrenceRule::kDelta ? recurrence_kernel<true, kVecs>
                                          : recurrence_kernel<false, kVecs>,
         a.batch.sequences * a.heads * ceil_div(a.value_dim, kBlockColumns), kThreads,
         kTileTokens * sizeof(StagedToken<kVecs>), stream, {a, fault_flag(), aligned});
}

}  // namespace

size_t workspace_bytes(const RecurrenceArgs&) { return 0; }

void run(const RecurrenceArgs& a, void*, void* stream) {
  constexpr int kMaxVecs = kMaxRecurrentKeyDim / (kTeam * kVec);
  if (a.key_dim <= kMaxRecurrentKeyDim / 2) return launch_recurrence<kMaxVecs / 2>(a, stream);
  launch_recurrence<kMaxVecs>(a, stream);
}

}  // namespace pm::gpu
