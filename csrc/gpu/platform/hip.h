// Hygon's and AMD's instructions and runtime. platform/cuda.h documents the names.
#pragma once

#include <hip/hip_runtime.h>

#include <cstdint>
#include <cstdio>

#include "gpu/card.h"

#define PM_DEVICE __device__ __forceinline__
#define PM_KERNEL(threads) __global__ __launch_bounds__(threads)
#define PM_KERNEL_WITH_ALL_REGISTERS(threads) PM_KERNEL(threads)
#define PM_RUNTIME(name) hip##name

#if defined(PM_NO_MATRIX_INSTRUCTION)
#elif defined(__gfx90a__) || defined(__gfx942__)
#define PM_HAS_MFMA
#elif defined(__gfx938__) || defined(__gfx946__)
// With both of its layout options off, this is the instruction of the older chips.
#if __has_builtin(__builtin_hcu_mmac_f32_16x16x16_f16_lit_lts)
#define PM_HAS_MMAC
#define PM_MMAC_F16(...) __builtin_hcu_mmac_f32_16x16x16_f16_lit_lts(__VA_ARGS__, false, false)
#define PM_MMAC_BF16(...) __builtin_hcu_mmac_f32_16x16x16_bf16_lit_lts(__VA_ARGS__, false, false)
#endif
#elif defined(__gfx928__) || defined(__gfx936__) || defined(__gfx92a__)
// Newer releases of DTK renamed the built-ins.
#if __has_builtin(__builtin_hcu_mmac_f32_16x16x16_f16)
#define PM_HAS_MMAC
#define PM_MMAC_F16 __builtin_hcu_mmac_f32_16x16x16_f16
#define PM_MMAC_BF16 __builtin_hcu_mmac_f32_16x16x16_bf16
#elif __has_builtin(__builtin_amdgcn_mmac_f32_16x16x16f16)
#define PM_HAS_MMAC
#define PM_MMAC_F16 __builtin_amdgcn_mmac_f32_16x16x16f16
#define PM_MMAC_BF16 __builtin_amdgcn_mmac_f32_16x16x16bf16
#endif
#endif

#if defined(__HIP_DEVICE_COMPILE__) && defined(__AMDGCN_WAVEFRONT_SIZE) && \
    __AMDGCN_WAVEFRONT_SIZE != 64
#error "the HIP build is for cards with 64 lanes"
#endif

namespace pm::gpu {

constexpr int kLanes = 64;
constexpr int kMatrixSharedBytes = 64 * 1024;
constexpr bool kMatrixAsyncCopies = false;
constexpr bool kHasFmaFallback = true;

PM_DEVICE int thread_index() { return threadIdx.x; }
PM_DEVICE int block_index() { return blockIdx.x; }
PM_DEVICE void wait_for_earlier_kernels() {}
PM_DEVICE void barrier() { __syncthreads(); }

PM_DEVICE char* shared_memory() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<char*>(memory);
}

PM_DEVICE uint32_t shuffle_word(uint32_t word, int lane) { return __shfl(int(word), lane); }
PM_DEVICE uint64_t ballot(bool vote) { return __ballot(vote); }
PM_DEVICE int count_bits(uint64_t bits) { return __popcll(bits); }
PM_DEVICE uint32_t atomic_add(uint32_t* sum, uint32_t value) { return atomicAdd(sum, value); }
PM_DEVICE int64_t atomic_add(int64_t* sum, int64_t value) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(sum), value);
}
PM_DEVICE void finish_before_loads(float& value) { asm volatile("" : "+v"(value) : : "memory"); }
template <class T>
PM_DEVICE void keep_in_registers(T&) {}
PM_DEVICE float fast_exp2(float x) { return exp2f(x); }

PM_DEVICE float from_float16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

PM_DEVICE uint32_t to_float16_pair(float low, float high) {
  using Pair = _Float16 __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(uint32_t, Pair{_Float16(low), _Float16(high)});
}

PM_DEVICE uint32_t to_bfloat16_pair(float low, float high) {
  const auto round = [](float value) {
    const uint32_t bits = __builtin_bit_cast(uint32_t, value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

// The instruction takes a byte of the selector where NVIDIA's takes a nibble.
PM_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint32_t halves = (selector & 0xff) | (selector & 0xff00) << 8;
  return __builtin_amdgcn_perm(high, low, (halves | halves << 4) & 0x07070707);
}

PM_DEVICE uint32_t sign_extend_bytes(uint32_t quad, int i) {
  using Shorts = short __attribute__((ext_vector_type(2)));
  const Shorts in_high_bytes =
      __builtin_bit_cast(Shorts, permute_bytes(quad, 0, i ? 0x3424 : 0x1404));
  return __builtin_bit_cast(uint32_t, Shorts(in_high_bytes >> 8));
}

PM_DEVICE uint32_t fma_float16_pair(uint32_t a, uint32_t b, uint32_t c) {
#pragma clang fp contract(fast)
  using Halves = _Float16 __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(uint32_t,
                            Halves(__builtin_bit_cast(Halves, a) * __builtin_bit_cast(Halves, b) +
                                   __builtin_bit_cast(Halves, c)));
}

// These cards have no bfloat16 arithmetic. Ties round away from zero, which takes one instruction.
PM_DEVICE uint32_t fma_bfloat16_pair(uint32_t a, uint32_t b, uint32_t c) {
  const auto fma_high = [](uint32_t a, uint32_t b, uint32_t c) {
    const auto value = [](uint32_t pair) { return __builtin_bit_cast(float, pair & 0xffff0000); };
    return __builtin_bit_cast(uint32_t, __builtin_fmaf(value(a), value(b), value(c))) + 0x8000;
  };
  return permute_bytes(fma_high(a << 16, b << 16, c << 16), fma_high(a, b, c), 0x7632);
}

#if defined(PM_HAS_MFMA) || defined(PM_HAS_MMAC)
// MFMA or MMAC, 16x16x16: c += a * b^T. The two differ in which lane holds which element of c.
template <bool kBFloat16>
PM_DEVICE void matrix_multiply_add(float (&c)[4], uint64_t a, uint64_t b) {
  using Floats = float __attribute__((ext_vector_type(4)));
  using Halves = _Float16 __attribute__((ext_vector_type(4)));
  using Shorts = short __attribute__((ext_vector_type(4)));
  Floats sums{c[0], c[1], c[2], c[3]};
  const Halves half_a = __builtin_bit_cast(Halves, a), half_b = __builtin_bit_cast(Halves, b);
  const Shorts short_a = __builtin_bit_cast(Shorts, a), short_b = __builtin_bit_cast(Shorts, b);
#ifdef PM_HAS_MFMA
  sums = kBFloat16 ? __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(short_a, short_b, sums, 0, 0, 0)
                   : __builtin_amdgcn_mfma_f32_16x16x16f16(half_a, half_b, sums, 0, 0, 0);
#else
  sums = kBFloat16 ? PM_MMAC_BF16(short_a, short_b, sums) : PM_MMAC_F16(half_a, half_b, sums);
#endif
#pragma unroll
  for (int i = 0; i < 4; ++i) c[i] = sums[i];
}
#endif

template <class Args>
hipError_t launch_kernel(void (*kernel)(Args), int blocks, int threads, int shared_bytes,
                         hipStream_t stream, Args args) {
  void* arguments[] = {&args};
  return hipLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, threads, arguments,
                         shared_bytes, stream);
}

inline hipError_t allocate_mapped(void** memory, size_t bytes) {
  return hipHostMalloc(memory, bytes, hipHostMallocMapped | hipHostMallocPortable);
}

inline hipError_t instantiate(hipGraphExec_t* executable, hipGraph_t graph) {
  return hipGraphInstantiate(executable, graph, nullptr, nullptr, 0);
}

inline hipError_t read_card(int device, Card* card, char* name, size_t size) {
  hipDeviceProp_t p{};
  const hipError_t error = hipGetDeviceProperties(&p, device);
  card->multiprocessors = p.multiProcessorCount;
  card->shared_bytes = p.sharedMemPerBlock;
  std::snprintf(name, size, "HIP, %.100s, %.50s", p.name, p.gcnArchName);
  return error;
}

}  // namespace pm::gpu
