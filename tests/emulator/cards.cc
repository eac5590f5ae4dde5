#include "cards.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

pm::gpu::emulated::Counts emulated_counts;

namespace pm::gpu::emulated {
namespace {

constexpr size_t kAlignment = 256;

struct Memory {
  std::mutex mutex;
  char* const start = static_cast<char*>(
      mmap(nullptr, kCardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  std::map<char*, size_t> allocations;
  size_t allocated = 0;
  int users = 0;
};

// Never destroyed, because Paddle frees its memory after this library's destructors have run.
Memory* const memories = new Memory[kCards];

void protect(const Memory& memory, int protection) {
  // A card that was never used costs no system call, as when the emulator serves CPU tensors.
  if (memory.allocated && mprotect(memory.start, kCardBytes, protection)) std::abort();
}

}  // namespace

int& current_card() {
  thread_local int card = 0;
  return card;
}

void* allocate(int card, size_t bytes) {
  Memory& memory = memories[card];
  bytes = (bytes / kAlignment + 1) * kAlignment;
  char* found = memory.start;
  {
    const std::lock_guard<std::mutex> lock(memory.mutex);
    for (const auto& [next, size] : memory.allocations) {
      if (size_t(next - found) >= bytes) break;
      found = next + size;
    }
    if (size_t(memory.start + kCardBytes - found) < bytes) return nullptr;
    memory.allocated += memory.allocations[found] = bytes;
  }
  const Access access(card);
  return std::memset(found, 0xff, bytes);
}

void deallocate(int card, void* address) {
  Memory& memory = memories[card];
  const std::lock_guard<std::mutex> lock(memory.mutex);
  memory.allocated -= memory.allocations.extract(static_cast<char*>(address)).mapped();
}

size_t allocated_bytes(int card) { return memories[card].allocated; }

bool is_on_a_card(const void* address) {
  for (int card = 0; card < kCards; ++card) {
    if (uintptr_t(address) - uintptr_t(memories[card].start) < kCardBytes) return true;
  }
  return false;
}

Access::Access(int card) : card_(card) {
  const std::lock_guard<std::mutex> lock(memories[card].mutex);
  ++memories[card].users;
  protect(memories[card], PROT_READ | PROT_WRITE);
}

Access::~Access() {
  const std::lock_guard<std::mutex> lock(memories[card_].mutex);
  if (--memories[card_].users == 0) protect(memories[card_], PROT_NONE);
}

}  // namespace pm::gpu::emulated
