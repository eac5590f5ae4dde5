// Runs a block's threads as fibers.
//
// A warp runs alone until it reaches a barrier or ends, and warps and lanes are scheduled in random
// order, so a missing barrier makes some thread read too early or too late. Shared memory starts as
// NaN, and an asynchronous copy's destination holds NaN until the copy is waited for. A wgmma
// too runs only when it is waited for.
#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "platform.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#define ASAN_UNPOISON_MEMORY_REGION(...)
#endif

// Saves the callee-saved registers, stores the stack pointer in *from, and resumes `to`.
// swapcontext would make a system call each time, and a kernel switches millions of times.
extern "C" void emulated_switch(void** from, void* to);
asm(R"(
  .pushsection .text
  .hidden emulated_switch
  .globl emulated_switch
emulated_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rcx
  jmp *%rcx
  .popsection
)");

namespace pm::gpu {
namespace emulated {
namespace {

// Only a third warpgroup, which copies for the other two, may end while they are at a barrier.
constexpr int kUsualThreads = 256;
#ifdef PM_HAS_WGMMA
constexpr int kMaxBlockThreads = 384;
#else
constexpr int kMaxBlockThreads = kUsualThreads;
#endif
constexpr int kNamedBarriers = 16;
// The extra 320 bytes keep the tops of the stacks in different cache sets.
constexpr size_t kStackBytes = 256 * 1024 + 320;

enum class State { kReady, kAtWarpInstruction, kAtBarrier, kAtNamedBarrier, kDone };

struct Copy {
  void* to;
  const void* from;
};

struct Fiber {
  void* stack_pointer;
  State state;
  void* operands;
  void (*execute)(void* const*);
  std::deque<std::vector<Copy>> copy_groups;  // the last group is not yet committed
  std::deque<std::vector<std::function<void()>>> wgmma_groups;
  int named_barrier;
  bool has_waited;  // for earlier kernels
};

struct Machine {
  std::mutex mutex;
  std::unique_ptr<char[]> stacks{new char[kMaxBlockThreads * kStackBytes]};
  Fiber fibers[kMaxBlockThreads];
  std::minstd_rand random;
  const std::function<void()>* body;
  void* scheduler_pointer;
  const void* scheduler_stack;
  size_t scheduler_stack_bytes;
  int block, thread;
  int arrivals[kNamedBarriers];
  char* shared;
  size_t shared_bytes;
  Error_t error;
} machine;

Fiber& current() { return machine.fibers[machine.thread]; }

void pause(State state) {
  current().state = state;
  [[maybe_unused]] void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(state == State::kDone ? nullptr : &fake_stack,
                                 machine.scheduler_stack, machine.scheduler_stack_bytes);
  emulated_switch(&current().stack_pointer, machine.scheduler_pointer);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void resume(int thread) {
  machine.thread = thread;
  [[maybe_unused]] void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, &machine.stacks[thread * kStackBytes], kStackBytes);
  emulated_switch(&machine.scheduler_pointer, current().stack_pointer);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void thread_main() {
  __sanitizer_finish_switch_fiber(nullptr, &machine.scheduler_stack,
                                  &machine.scheduler_stack_bytes);
  (*machine.body)();
  for (const auto& group : current().copy_groups) {
    if (!group.empty()) trap("a thread ended with copies in flight");
  }
  pause(State::kDone);
}

void start_thread(int thread) {
  char* top = &machine.stacks[(thread + 1) * kStackBytes];
  Fiber& fiber = machine.fibers[thread];
  if (fiber.stack_pointer) {  // its last frames never returned
    ASAN_UNPOISON_MEMORY_REGION(fiber.stack_pointer, top - static_cast<char*>(fiber.stack_pointer));
  }
  // The first frame holds six registers, the entry point and a slot for the return address.
  void** frame = reinterpret_cast<void**>(top) - 8;
  std::fill_n(frame, 8, nullptr);
  frame[6] = reinterpret_cast<void*>(thread_main);
  fiber.stack_pointer = frame;
  fiber.state = State::kReady;
  fiber.copy_groups.assign(1, {});
  fiber.wgmma_groups.assign(1, {});
  fiber.has_waited = false;
}

// Runs a warp until all its lanes are at a barrier or done.
void run_warp(int warp) {
  Fiber* lanes = machine.fibers + warp * kLanes;
  while (!machine.error) {
    const int order = machine.random() % kLanes;
    int waiting = 0;
    for (int i = 0; i < kLanes && !machine.error; ++i) {
      if (lanes[i ^ order].state == State::kReady) resume(warp * kLanes + (i ^ order));
      waiting += lanes[i ^ order].state == State::kAtWarpInstruction;
    }
    if (waiting == 0 || machine.error) return;
    void* operands[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      if (waiting < kLanes || lanes[i].execute != lanes[0].execute) {
        machine.error = "only part of a warp reached a warp-wide instruction";
        return;
      }
      operands[i] = lanes[i].operands;
      lanes[i].state = State::kReady;
    }
    lanes[0].execute(operands);
  }
}

void run_block(int threads) {
  const std::unique_ptr<char[]> shared(new char[machine.shared_bytes]);
  machine.shared = static_cast<char*>(std::memset(shared.get(), 0xff, machine.shared_bytes));
  for (int thread = 0; thread < threads; ++thread) start_thread(thread);
  std::vector<int> warps(threads / kLanes);
  std::iota(warps.begin(), warps.end(), 0);
  std::fill_n(machine.arrivals, kNamedBarriers, 0);
  const auto count = [](int first_threads, State state) {
    return std::count_if(machine.fibers, machine.fibers + first_threads,
                         [&](const Fiber& fiber) { return fiber.state == state; });
  };
  for (int barriers = 0; !machine.error; ++barriers) {
    emulated_counts.busy_blocks += barriers == 1;
    do {
      std::shuffle(warps.begin(), warps.end(), machine.random);
      for (int warp : warps) run_warp(warp);
    } while (!machine.error && count(threads, State::kReady) > 0);
    if (machine.error) return;
    if (count(threads, State::kDone) == threads) {
      if (*std::max_element(machine.arrivals, machine.arrivals + kNamedBarriers) > 0)
        machine.error = "a block ended with a named barrier half reached";
      return;
    }
    if (count(threads, State::kAtNamedBarrier) > 0 ||
        count(std::min(threads, kUsualThreads), State::kDone) > 0) {
      machine.error = "only part of a block reached a barrier";
    }
    for (int thread = 0; thread < threads; ++thread) {
      State& state = machine.fibers[thread].state;
      if (state == State::kAtBarrier) state = State::kReady;
    }
  }
}

}  // namespace

Error_t run_grid(int blocks, int threads, int shared_bytes, const std::function<void()>& thread) {
  if (blocks < 1 || threads < 1 || threads > kMaxBlockThreads || threads % kLanes)
    return "invalid grid or block size";
  if (shared_bytes > EMULATED_SHARED_KIB * 1024) return "too much shared memory";
  const std::lock_guard<std::mutex> lock(machine.mutex);
  machine.body = &thread;
  machine.shared_bytes = shared_bytes;
  machine.error = Success;
  const bool backwards = machine.random() % 2;
  for (int i = 0; i < blocks && !machine.error; ++i) {
    machine.block = backwards ? blocks - 1 - i : i;
    run_block(threads);
  }
  return machine.error;
}

void warp_instruction(void* operands, void (*execute)(void* const*)) {
  current().operands = operands;
  current().execute = execute;
  pause(State::kAtWarpInstruction);
}

void trap(const char* message) {
  machine.error = message;
  pause(State::kDone);
  __builtin_unreachable();
}

bool is_shared(const void* address, size_t bytes) {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(machine.shared);
  return offset <= machine.shared_bytes && offset + bytes <= machine.shared_bytes &&
         offset % bytes == 0;
}

void expect_to_have_waited() {
  if (!current().has_waited) trap("a kernel does not wait for earlier kernels");
}

}  // namespace emulated

using namespace emulated;

int thread_index() { return machine.thread; }
int block_index() { return machine.block; }
void wait_for_earlier_kernels() { current().has_waited = true; }
void barrier() { pause(State::kAtBarrier); }
char* shared_memory() { return machine.shared; }

#ifdef PM_HAS_ASYNC_COPIES
constexpr size_t kCopyBytes = 16;

void copy_async(void* shared, const void* global, bool read) {
  if (!is_shared(shared, kCopyBytes) || reinterpret_cast<uintptr_t>(global) % kCopyBytes) {
    trap("an asynchronous copy is misaligned or outside shared memory");
  }
  std::memset(shared, 0xff, kCopyBytes);
  current().copy_groups.back().push_back({shared, read ? global : nullptr});
}

void commit_copies() { current().copy_groups.emplace_back(); }

void complete_copies(int still_in_flight) {
  for (auto& groups = current().copy_groups; int(groups.size()) > still_in_flight + 1;
       groups.pop_front()) {
    for (const Copy& copy : groups.front()) {
      copy.from ? std::memcpy(copy.to, copy.from, kCopyBytes) : std::memset(copy.to, 0, kCopyBytes);
    }
  }
}
#endif

#ifdef PM_HAS_WGMMA
uint32_t shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - machine.shared;
}

// Whole warps arrive. The last one releases those that wait, and does not have to wait itself.
static void reach_barrier(int id, int threads, bool waits) {
  if (id < 1 || id >= kNamedBarriers) trap("there is no such barrier");
  struct Arrival {
    Fiber* fiber;
    int id, threads;
    bool waits;
  } own{&current(), id, threads, waits};
  warp_instruction(&own, [](void* const* lanes) {
    const Arrival& first = *static_cast<Arrival*>(lanes[0]);
    for (int lane = 0; first.waits && lane < kLanes; ++lane) {
      first.fiber[lane].state = State::kAtNamedBarrier;
      first.fiber[lane].named_barrier = first.id;
    }
    if ((machine.arrivals[first.id] += kLanes) < first.threads) return;
    machine.arrivals[first.id] = 0;
    for (Fiber& fiber : machine.fibers) {
      if (fiber.state == State::kAtNamedBarrier && fiber.named_barrier == first.id)
        fiber.state = State::kReady;
    }
  });
}

void wait_at_barrier(int id, int threads) { reach_barrier(id, threads, true); }
void arrive_at_barrier(int id, int threads) { reach_barrier(id, threads, false); }

void start_wgmma(std::function<void()> multiply) {
  current().wgmma_groups.back().push_back(std::move(multiply));
}

void commit_wgmmas() { current().wgmma_groups.emplace_back(); }

void complete_wgmmas(int still_in_flight) {
  for (auto& groups = current().wgmma_groups; int(groups.size()) > still_in_flight + 1;
       groups.pop_front()) {
    for (const auto& multiply : groups.front()) multiply();
  }
}
#endif

}  // namespace pm::gpu
