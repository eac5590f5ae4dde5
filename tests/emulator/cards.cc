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
constexpr int kOpen = PROT_READ | PROT_WRITE;

// A protection key opens memory to one thread without a system call. Where the processor has none,
// the pages' protection is changed instead, which is slower and opens them to every thread.
struct Memory {
  Memory() {
    if (key >= 0 && pkey_mprotect(start, kCardBytes, kOpen, key)) std::abort();
  }

  char* const start = static_cast<char*>(
      mmap(nullptr, kCardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  const int key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
  std::mutex mutex;
  std::map<char*, size_t> allocations;
  size_t allocated = 0;
  int users = 0;
};

// Never destroyed, because Paddle frees its memory after this library's destructors have run.
Memory* const memories = new Memory[kCards];

void set_access(Memory& memory, bool open) {
  if (memory.key >= 0) {
    pkey_set(memory.key, open ? 0 : PKEY_DISABLE_ACCESS);
    return;
  }
  const std::lock_guard<std::mutex> lock(memory.mutex);
  memory.users += open ? 1 : -1;
  if (memory.allocated && mprotect(memory.start, kCardBytes, memory.users ? kOpen : PROT_NONE))
    std::abort();
}

thread_local int accesses[kCards];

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
  if (accesses[card]++ == 0) set_access(memories[card], true);
}

Access::~Access() {
  if (--accesses[card_] == 0) set_access(memories[card_], false);
}

}  // namespace pm::gpu::emulated
