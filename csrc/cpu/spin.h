// Waiting without sleeping, for another thread or process that is about to finish.
#pragma once

#include <chrono>
#include <thread>

namespace pm::cpu {

// Spins until `ready()`, or returns false after `limit`. It yields now and then, because the one
// that it waits for may need this core.
template <class Ready>
bool spin_until(const Ready& ready, std::chrono::microseconds limit) {
  constexpr int kSpinsBetweenYields = 256;
  const auto deadline = std::chrono::steady_clock::now() + limit;
  do {
    for (int spin = 0; spin < kSpinsBetweenYields; ++spin) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace pm::cpu
