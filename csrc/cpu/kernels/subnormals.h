// Turns off subnormal floats, on which some processors take a hundred times as long.
#pragma once

#include <cstdint>

namespace pm::cpu::PM_ISA {

// While this lives, its thread reads and writes subnormals as zero. The compiler may move
// arithmetic past it, so keep that in a function that is not inlined.
class SubnormalsAsZero {
 public:
  SubnormalsAsZero() : saved_(read_mode()) { write_mode(saved_ | kFlushBits); }
  ~SubnormalsAsZero() { write_mode(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlushBits = 0x8040;  // MXCSR's FTZ and DAZ
  static uint64_t read_mode() { return __builtin_ia32_stmxcsr(); }
  static void write_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushBits = 1 << 24;  // FPCR's FZ
  static uint64_t read_mode() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kFlushBits = 0;
  static uint64_t read_mode() { return 0; }
  static void write_mode(uint64_t) {}
#endif

  uint64_t saved_;
};

}  // namespace pm::cpu::PM_ISA
