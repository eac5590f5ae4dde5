// A collective is a series of rounds. In each, every rank fills a slot of its own, waits until all
// have, and reads the others' slots. A rank has two slots and uses them in turn: nobody can finish
// a round's wait before everybody has read the round before, so no second wait is needed.
#include "collectives/shared_memory.h"

#include <algorithm>
#include <atomic>

#include "common/backend_table.h"
#include "common/support.h"
#include "cpu/spin.h"

namespace pm::binding {
namespace {

// A slot fits in a core's L2 cache, beside the data that is copied to it.
constexpr int64_t kSlotBytes = 256 << 10;
// Beyond this, more than two ranks each sum a part and then share it, instead of all summing all.
constexpr int64_t kOneRoundSumBytes = 16 << 10;
constexpr auto kSpinTime = std::chrono::milliseconds(100);

struct alignas(128) Slot {
  std::atomic<uint64_t> round;  // the latest round whose data this slot holds
  uint64_t call;                // identifies the kind of collective and its size
  bool has_more;                // in an all-to-all, whether this rank needs another round
  // Set in the first slot once a wait has been given up, which leaves the ranks out of step.
  std::atomic<bool> is_broken;
  alignas(128) char data[kSlotBytes];
};
static_assert(std::atomic<uint64_t>::is_always_lock_free);

class SharedMemory : public Communicator {
 public:
  SharedMemory(void* memory, int32_t rank, int32_t size, SlowWait slow_wait)
      : Communicator{rank, size, run_collective},
        slots_(static_cast<Slot*>(memory)),
        share_(kSlotBytes / size / kCacheLine * kCacheLine),
        slow_wait_(std::move(slow_wait)) {
    if (share_ == 0) fail("%d ranks are too many for shared memory", size);
  }

 private:
  static const char* run_collective(const CollectiveArgs* a, void*) {
    return catch_errors([&] {
      auto& self = static_cast<SharedMemory&>(*a->communicator);
      for (int i = 0; i < a->count; ++i) self.run_transfer(*a, a->transfers[i]);
    });
  }

  void run_transfer(const CollectiveArgs& a, const Transfer& t) {
    const char* in = static_cast<const char*>(t.in);
    char* out = static_cast<char*>(t.out);
    call_ = t.bytes << 8 | int(a.kind);
    switch (a.kind) {
      case Collective::kAllReduce:
        return all_reduce(in, out, t.bytes);
      case Collective::kReduceScatter:
        return reduce_scatter(in, out, t.bytes);
      case Collective::kAllGather:
        return all_gather(in, out, t.bytes, t.given_bytes);
      case Collective::kAllToAll:
        return all_to_all(in, a.sent, out, a.received);
    }
  }

  void all_reduce(const char* in, char* out, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += kSlotBytes) {
      const int64_t piece = min64(kSlotBytes, bytes - at);
      copy(outgoing().data, in + at, piece);
      exchange();
      if (size == 2 || piece <= kOneRoundSumBytes) {
        sum(0, piece, out + at);
        continue;
      }
      const int64_t part = round_up(ceil_div(piece, size), kCacheLine);
      sum(rank * part, min64(part, piece - rank * part), outgoing().data);
      exchange();
      for (int peer = 0; peer * part < piece; ++peer)
        copy(out + at + peer * part, incoming(peer).data, min64(part, piece - peer * part));
    }
  }

  void reduce_scatter(const char* in, char* out, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += share_) {
      const int64_t piece = min64(share_, bytes - at);
      for (int peer = 0; peer < size; ++peer)
        copy(outgoing().data + peer * share_, in + peer * bytes + at, piece);
      exchange();
      sum(rank * share_, piece, out + at);
    }
  }

  void all_gather(const char* in, char* out, int64_t bytes, int64_t given_bytes) {
    for (int64_t at = 0; at < bytes; at += kSlotBytes) {
      const int64_t piece = min64(kSlotBytes, bytes - at);
      copy(outgoing().data, in + at, min64(piece, given_bytes - at));
      exchange();
      for (int peer = 0; peer < size; ++peer)
        copy(out + peer * bytes + at, incoming(peer).data, piece);
    }
  }

  void all_to_all(const char* in, const int64_t* sent, char* out, const int64_t* received) {
    const int64_t longest = *std::max_element(sent, sent + size);
    bool has_more = true;
    for (int64_t at = 0; has_more; at += share_) {
      for (int64_t peer = 0, start = 0; peer < size; start += sent[peer++])
        copy(outgoing().data + peer * share_, in + start + at, min64(share_, sent[peer] - at));
      outgoing().has_more = at + share_ < longest;
      exchange();
      has_more = false;
      for (int64_t peer = 0, start = 0; peer < size; start += received[peer++]) {
        copy(out + start + at, incoming(peer).data + rank * share_,
             min64(share_, received[peer] - at));
        has_more |= incoming(peer).has_more;
      }
    }
  }

  // The slot that this rank fills for the next round, and those that were filled for the last one.
  Slot& outgoing() const { return slots_[2 * rank + (round_ + 1) % 2]; }
  const Slot& incoming(int peer) const { return slots_[2 * peer + round_ % 2]; }

  void exchange() {
    const auto check_in_step = [&] {
      if (slots_[0].is_broken)
        fail("the group is unusable, as a rank's collective was interrupted");
    };
    check_in_step();
    Slot& own = outgoing();
    own.call = call_;
    own.round.store(++round_, std::memory_order_release);
    for (int peer = 0; peer < size; ++peer) {
      const Slot& slot = incoming(peer);
      const auto is_ready = [&] { return slot.round.load(std::memory_order_acquire) >= round_; };
      if (is_ready() || cpu::spin_until(is_ready, kSpinTime)) continue;
      try {
        slow_wait_([&] { return is_ready() || slots_[0].is_broken; });
      } catch (...) {
        slots_[0].is_broken = true;
        throw;
      }
    }
    check_in_step();
    for (int peer = 0; peer < size; ++peer) {
      if (incoming(peer).call != call_)
        fail("rank %d of the group called another collective, or gave it another size", peer);
    }
  }

  // Adds the slots' floats from `offset` on in rank order, so that every rank gets the same bits.
  void sum(int64_t offset, int64_t bytes, char* out) const {
    using Line = float __attribute__((vector_size(kCacheLine), may_alias));
    for (int64_t at = 0; at < bytes; at += kCacheLine) {
      Line total = *reinterpret_cast<const Line*>(incoming(0).data + offset + at);
      for (int peer = 1; peer < size; ++peer)
        total += *reinterpret_cast<const Line*>(incoming(peer).data + offset + at);
      if (at + kCacheLine <= bytes) {
        std::memcpy(out + at, &total, kCacheLine);
      } else {
        std::memcpy(out + at, &total, bytes - at);
      }
    }
  }

  static void copy(char* to, const char* from, int64_t bytes) {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

  Slot* slots_;
  int64_t share_;  // a slot's bytes for each rank, where each gets its own data
  SlowWait slow_wait_;
  uint64_t round_ = 0, call_ = 0;
};

}  // namespace

size_t shared_memory_bytes(int32_t size) { return 2 * size * sizeof(Slot); }

Communicator* new_shared_memory_communicator(void* memory, int32_t rank, int32_t size,
                                             SlowWait slow_wait) {
  return new SharedMemory(memory, rank, size, std::move(slow_wait));
}

}  // namespace pm::binding
