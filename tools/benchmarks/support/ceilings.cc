// Prints this machine's ceilings as JSON: memory bandwidth, and the float32 and int8 multiply-add
// rates of the widest vectors that the kernels use. ceilings.py builds and runs it.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "cpu/kernels/vector.h"

using namespace pm::cpu::PM_ISA;

namespace {

constexpr size_t kBytes = size_t{1} << 30;
constexpr int kRuns = 3, kChains = 12;
constexpr long kRounds = 10'000'000;

// The best of a few runs of `work(thread)` on every thread, in `amount` a second.
template <class Work>
double rate(int threads, double amount, Work work) {
  double best = 0;
  for (int run = 0; run < kRuns; ++run) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> pool;
    for (int thread = 0; thread < threads; ++thread) pool.emplace_back(work, thread);
    for (std::thread& thread : pool) thread.join();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, amount / seconds.count());
  }
  return best;
}

template <class Vector>
void keep(Vector value) {
  [[maybe_unused]] volatile Vector kept = value;
}

double bandwidth(int threads, const char* memory, size_t streams, bool prefetch) {
  const size_t length = kBytes / threads / streams / 4096 * 4096;
  return rate(threads, double(length) * streams * threads, [=](int thread) {
    Ints seen{};
    for (size_t at = 0; at < length; at += kCacheLine) {
      for (size_t stream = 0; stream < streams; ++stream) {
        const char* line = memory + (thread * streams + stream) * length + at;
        if (prefetch) __builtin_prefetch(line + 8192 / streams, 0, 2);
        seen ^= load<Ints>(line);
      }
    }
    keep(seen);
  });
}

// Independent chains of `step`, enough of them to hide its latency.
template <class Vector, class Step>
double arithmetic(int threads, int operations_per_lane, Step step) {
  return rate(threads, double(threads) * kRounds * kChains * kLanes * operations_per_lane,
              [=](int) {
                volatile Vector unknown = Vector{} + 1;
                const Vector a = unknown, b = unknown;
                Vector sums[kChains];
                PM_UNROLL
                for (int chain = 0; chain < kChains; ++chain) sums[chain] = unknown;
                for (long round = 0; round < kRounds; ++round) {
                  PM_UNROLL
                  for (int chain = 0; chain < kChains; ++chain)
                    sums[chain] = step(sums[chain], a, b);
                }
                PM_UNROLL
                for (int chain = 0; chain < kChains; ++chain) keep(sums[chain]);
              });
}

}  // namespace

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  char* memory = static_cast<char*>(std::aligned_alloc(2 << 20, kBytes));
  madvise(memory, kBytes, MADV_HUGEPAGE);
  std::memset(memory, 1, kBytes);
  double bytes = 0;
  for (size_t streams : {1, 4}) {
    for (bool prefetch : {false, true})
      bytes = std::max(bytes, bandwidth(threads, memory, streams, prefetch));
  }
  const double floats = arithmetic<Floats>(
      threads, 2, [](Floats sum, Floats a, Floats b) { return pm::cpu::PM_ISA::fma(sum, a, b); });
  // Without a dot-product instruction, this is the rate of the kernels' own sequence for it.
  const double int8s = arithmetic<Ints>(threads, 8, [](Ints sum, Ints a, Ints) {
    return dot4(sum, a, kInt8ActivationOffset ? a : sum);
  });
  const double int4s = arithmetic<Ints>(threads, 8, [](Ints sum, Ints a, Ints) {
    return dot4_nibbles(sum, a, kInt8ActivationOffset ? a : sum);
  });
  std::printf("{\"bytes\": %g, \"float32\": %g, \"int8\": %g, \"int4\": %g}\n", bytes, floats,
              int8s, int4s);
}
