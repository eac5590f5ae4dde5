// Replaces csrc/gpu/platform/*.h, so that the unmodified kernels run on the CPU. Build flags choose
// the warp size, the shared memory size and the matrix instruction.
#pragma once

#include <cstdint>
#include <cstdio>
#include <functional>

#include "cards.h"
#include "gpu/card.h"

#define PM_DEVICE inline
#define PM_KERNEL(threads)
#define PM_KERNEL_WITH_ALL_REGISTERS(threads)
#define PM_RUNTIME(name) emulated::name

namespace pm::gpu {

constexpr int kLanes = EMULATED_LANES;
constexpr int kMatrixSharedBytes = (kLanes == 32 ? 99 : 64) * 1024;
constexpr bool kMatrixAsyncCopies = kLanes == 32;
constexpr bool kHasFmaFallback = EMULATED_ARCHITECTURE < 80;

namespace emulated {

using Error_t = const char*;
constexpr Error_t Success = nullptr;
using Stream_t = struct Queue*;
using Graph_t = Queue*;
using GraphExec_t = Queue*;
enum Flag {
  MemcpyHostToDevice,
  MemcpyDeviceToHost,
  MemcpyDeviceToDevice,
  StreamDefault,
  StreamNonBlocking
};
enum StreamCaptureMode { StreamCaptureModeGlobal, StreamCaptureModeRelaxed };

inline Error_t GetLastError() { return Success; }
inline const char* GetErrorString(Error_t error) { return error; }
#pragma GCC visibility push(default)  // for the plug-in
Error_t SetDevice(int device);
Error_t MemGetInfo(size_t* free, size_t* total);
Error_t MemcpyAsync(void* to, const void* from, size_t bytes, Flag, Stream_t stream);
Error_t MemsetAsync(void* to, int value, size_t bytes, Stream_t stream);
Error_t StreamSynchronize(Stream_t stream);
Error_t StreamCreateWithFlags(Stream_t* stream, Flag);
Error_t StreamDestroy(Stream_t stream);
Error_t ThreadExchangeStreamCaptureMode(StreamCaptureMode* mode);
Error_t StreamBeginCapture(Stream_t stream, StreamCaptureMode mode);
Error_t StreamEndCapture(Stream_t stream, Graph_t* graph);
Error_t GraphLaunch(GraphExec_t graph, Stream_t stream);
bool is_capturing(Stream_t stream);
#pragma GCC visibility pop
inline Error_t GraphDestroy(Graph_t graph) { return StreamDestroy(graph); }
inline Error_t GraphExecDestroy(GraphExec_t graph) { return StreamDestroy(graph); }

// Runs `work` now, or adds it to the graph that the stream is capturing.
Error_t submit(Stream_t stream, std::function<Error_t()> work);
// Runs `thread` as every thread of every block.
Error_t run_grid(int blocks, int threads, int shared_bytes, const std::function<void()>& thread);

// Suspends this lane until every lane of the warp has reached the same kind of instruction. The
// scheduler then calls `execute` once, with every lane's `operands`.
void warp_instruction(void* operands, void (*execute)(void* const* lanes));
// Ends the launch with an error.
[[noreturn]] void trap(const char* message);
bool is_shared(const void* address, size_t bytes);
void expect_to_have_waited();

}  // namespace emulated

int thread_index();
int block_index();
void wait_for_earlier_kernels();
void barrier();
char* shared_memory();
uint32_t shuffle_word(uint32_t word, int lane);
uint64_t ballot(bool vote);
inline int count_bits(uint64_t bits) { return __builtin_popcountll(bits); }
inline uint32_t atomic_add(uint32_t* sum, uint32_t value) { return (*sum += value) - value; }
inline int64_t atomic_add(int64_t* sum, int64_t value) { return (*sum += value) - value; }
inline void finish_before_loads(float&) {}
template <class T>
void keep_in_registers(T&) {}
inline float fast_exp2(float x) { return __builtin_exp2f(x); }

extern const float* const kFloat16Values;
inline float from_float16(uint16_t bits) { return kFloat16Values[bits]; }
uint32_t to_float16_pair(float low, float high);
uint32_t to_bfloat16_pair(float low, float high);
uint32_t fma_float16_pair(uint32_t a, uint32_t b, uint32_t c);
uint32_t fma_bfloat16_pair(uint32_t a, uint32_t b, uint32_t c);
uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector);
inline uint32_t sign_extend_bytes(uint32_t quad, int i) {
  return uint16_t(int8_t(quad >> 16 * i)) | uint32_t{uint16_t(int8_t(quad >> (16 * i + 8)))} << 16;
}

#ifdef PM_HAS_ASYNC_COPIES
void copy_async(void* shared, const void* global, bool read);
void commit_copies();
void complete_copies(int still_in_flight);
template <int kStillInFlight>
void wait_for_copies() {
  complete_copies(kStillInFlight);
}
#endif

#ifdef PM_HAS_WGMMA
constexpr bool kCompilingWgmma = true;
uint32_t shared_address(const void* pointer);
template <int>
void lower_registers() {}
template <int>
void raise_registers() {}
inline void publish_to_wgmma() {}
void wait_at_barrier(int id, int threads);
void arrive_at_barrier(int id, int threads);
inline void begin_wgmmas() {}
void start_wgmma(std::function<void()> multiply);
void commit_wgmmas();
void complete_wgmmas(int still_in_flight);
template <int kStillInFlight>
void wait_for_wgmmas() {
  complete_wgmmas(kStillInFlight);
}
inline void pin_register(float&) {}
template <bool kBFloat16, int kColumns, bool kRowMajorB>
void wgmma(float* c, const uint32_t (&a)[4], uint64_t b, bool accumulate);
#endif

template <bool kTransposed>
void ldmatrix(uint32_t (&r)[4], const void* shared_row);
template <bool kBFloat16>
void mma_sync(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
template <bool kBFloat16>
void matrix_multiply_add(float (&c)[4], uint64_t a, uint64_t b);

template <class Args>
emulated::Error_t launch_kernel(void (*kernel)(Args), int blocks, int threads, int shared_bytes,
                                emulated::Stream_t stream, Args args) {
  emulated_counts.launches += !emulated::is_capturing(stream);
  return emulated::submit(stream, [=] {
    return emulated::run_grid(blocks, threads, shared_bytes, [&] {
      kernel(args);
      emulated::expect_to_have_waited();
    });
  });
}

emulated::Error_t allocate_mapped(void** memory, size_t bytes);
emulated::Error_t instantiate(emulated::GraphExec_t* executable, emulated::Graph_t graph);
emulated::Error_t read_card(int device, Card* card, char* name, size_t size);

}  // namespace pm::gpu
