// NVIDIA's instructions and runtime, under the names that the kernels use. Every platform header
// defines the same ones, and nothing else in csrc/gpu knows which vendor it is built for.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstdio>

#include "gpu/card.h"

#define PM_DEVICE __device__ __forceinline__
#define PM_KERNEL(threads) __global__ __launch_bounds__(threads)
// For a kernel whose shared memory limits its occupancy, so that saving registers gains nothing.
#define PM_KERNEL_WITH_ALL_REGISTERS(threads) __global__ __launch_bounds__(threads, 1)
#define PM_RUNTIME(name) cuda##name

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define PM_HAS_MMA_SYNC
#define PM_HAS_ASYNC_COPIES
#define PM_HAS_REDUX
#endif

// A kernel for an older card cannot wait, and an older CUDA cannot capture such a launch in a
// graph.
#if PM_CUDA_NEWEST_ARCH >= 90 && CUDART_VERSION >= 12030
#define PM_HAS_DEPENDENT_LAUNCH
#endif

#ifdef PM_HAS_WGMMA
#include "gpu/platform/hopper.h"
#endif

namespace pm::gpu {

constexpr int kLanes = 32;  // the warp size
// Every card with a matrix instruction has this much shared memory per block, and these copies.
constexpr int kMatrixSharedBytes = 99 * 1024;
constexpr bool kMatrixAsyncCopies = true;
// Whether 16-bit FMA kernels are built too, for a card without a working matrix instruction.
constexpr bool kHasFmaFallback = PM_CUDA_OLDEST_ARCH < 80;

PM_DEVICE int thread_index() { return threadIdx.x; }
PM_DEVICE int block_index() { return blockIdx.x; }

// Every kernel starts with this, as it may be launched before the one before it has fully ended.
// None signals launch_dependents, which would start a vendor's next kernel early, variant or not.
PM_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

PM_DEVICE void barrier() { __syncthreads(); }

PM_DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

// Every lane of the warp must call these two together.
PM_DEVICE uint32_t shuffle_word(uint32_t word, int lane) { return __shfl_sync(~0u, word, lane); }
PM_DEVICE uint64_t ballot(bool vote) { return __ballot_sync(~0u, vote); }

#ifdef PM_HAS_REDUX
PM_DEVICE uint32_t redux_max(uint32_t value) { return __reduce_max_sync(~0u, value); }
PM_DEVICE uint32_t redux_add(uint32_t value) { return __reduce_add_sync(~0u, value); }
#endif

PM_DEVICE int count_bits(uint64_t bits) { return __popcll(bits); }

// These return the old value. They are only for integers, whose sums are the same in any order.
PM_DEVICE uint32_t atomic_add(uint32_t* sum, uint32_t value) { return atomicAdd(sum, value); }
PM_DEVICE int64_t atomic_add(int64_t* sum, int64_t value) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(sum), value);
}

// Forces `value` to be computed before any later load. Some compilers would otherwise hoist all the
// loads of an unrolled loop, and spill.
PM_DEVICE void finish_before_loads(float&) {}

// These stop the compiler from computing a value again in every iteration of a later loop.
PM_DEVICE void keep_in_registers(uint32_t& value) { asm volatile("" : "+r"(value)); }
PM_DEVICE void keep_in_registers(const char*& pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
}

PM_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

PM_DEVICE float from_float16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

PM_DEVICE uint32_t to_float16_pair(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

PM_DEVICE uint32_t to_bfloat16_pair(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

// Each nibble of `selector`, from 0 to 7, picks a byte of the result from `low` and `high`.
PM_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// Returns bytes 2i and 2i + 1 as 16-bit integers. A selector's top bit asks for the byte's sign.
PM_DEVICE uint32_t sign_extend_bytes(uint32_t quad, int i) {
  return permute_bytes(quad, 0, i ? 0xb3a2 : 0x9180);
}

PM_DEVICE uint32_t fma_float16_pair(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

PM_DEVICE uint32_t fma_bfloat16_pair(uint32_t a, uint32_t b, uint32_t c) {
#ifdef PM_HAS_MMA_SYNC
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
#else
  const auto low = [](uint32_t pair) { return __uint_as_float(pair << 16); };
  const auto high = [](uint32_t pair) { return __uint_as_float(pair & 0xffff0000); };
  return to_bfloat16_pair(fmaf(low(a), low(b), low(c)), fmaf(high(a), high(b), high(c)));
#endif
}

#ifdef PM_HAS_ASYNC_COPIES
// Copies 16 bytes, or writes 16 zeros without reading.
PM_DEVICE void copy_async(void* shared, const void* global, bool read) {
  const uint32_t to = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(global),
               "r"(read ? 16 : 0)
               : "memory");
}

PM_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillInFlight>
PM_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillInFlight) : "memory");
}
#endif

#ifdef PM_HAS_MMA_SYNC
template <bool kTransposed>
PM_DEVICE void ldmatrix(uint32_t (&r)[4], const void* shared_row) {
  const uint32_t from = __cvta_generic_to_shared(shared_row);
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(from)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(from)
                 : "memory");
  }
}

#define PM_MMA_SYNC(type)                                                   \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <bool kBFloat16>
PM_DEVICE void mma_sync(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kBFloat16) {
    PM_MMA_SYNC("bf16");
  } else {
    PM_MMA_SYNC("f16");
  }
}
#endif

template <class Args>
cudaError_t launch_kernel(void (*kernel)(Args), int blocks, int threads, int shared_bytes,
                          cudaStream_t stream, Args args) {
  if (shared_bytes > 48 * 1024) {
    // The limit is the card's, so that no launch lowers it under another thread's or a graph's.
    const cudaError_t error = cudaFuncSetAttribute(
        kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, card().shared_bytes);
    if (error != cudaSuccess) return error;
  }
  void* arguments[] = {&args};
  // Up to CUDA 12.4, the overload for a typed pointer does not accept a function.
  const void* function = reinterpret_cast<const void*>(kernel);
#ifdef PM_HAS_DEPENDENT_LAUNCH
  if (uses(Variant::kDependentLaunch)) {
    cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), size_t(shared_bytes),
                                    stream,       &overlap,      1};
    return cudaLaunchKernelExC(&config, function, arguments);
  }
#endif
  return cudaLaunchKernel(function, blocks, threads, arguments, shared_bytes, stream);
}

// Allocates host memory that kernels on any device can write to.
inline cudaError_t allocate_mapped(void** memory, size_t bytes) {
  return cudaHostAlloc(memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable);
}

inline cudaError_t instantiate(cudaGraphExec_t* executable, cudaGraph_t graph) {
  return cudaGraphInstantiateWithFlags(executable, graph, 0);
}

// Fills in the card's size and architecture, and writes its name.
inline cudaError_t read_card(int device, Card* card, char* name, size_t size) {
  cudaDeviceProp p{};
  const cudaError_t error = cudaGetDeviceProperties(&p, device);
  card->multiprocessors = p.multiProcessorCount;
  card->shared_bytes = p.sharedMemPerBlockOptin;
  card->architecture = 10 * p.major + p.minor;
#ifdef PM_HAS_DEPENDENT_LAUNCH
  card->has_dependent_launch = p.major >= 9;
#endif
  std::snprintf(name, size, "CUDA, %.100s, sm_%d", p.name, card->architecture);
  return error;
}

}  // namespace pm::gpu
