// Hopper's warpgroup instructions.
#pragma once

namespace pm::gpu {

// A build also compiles each kernel for its other architectures, which must not reach these.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kCompilingWgmma = true;
#else
constexpr bool kCompilingWgmma = false;
#endif

PM_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Every thread of a warpgroup calls these, to move registers between the block's warpgroups.
template <int kCount>
PM_DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
PM_DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Lets wgmma see this thread's writes to shared memory, after the next barrier.
PM_DEVICE void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Barriers 1 to 15, which `threads` threads reach. Those that only arrive do not wait.
PM_DEVICE void wait_at_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
PM_DEVICE void arrive_at_barrier(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

PM_DEVICE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
PM_DEVICE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kStillInFlight>
PM_DEVICE void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillInFlight) : "memory");
}

// Keeps the compiler from moving a use of an accumulator across the calls above.
PM_DEVICE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }

#define PM_SUMS_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define PM_SUMS_16(i) PM_SUMS_4(i), PM_SUMS_4(i + 4), PM_SUMS_4(i + 8), PM_SUMS_4(i + 12)
#define PM_SUMS_32(i) PM_SUMS_16(i), PM_SUMS_16(i + 16)
#define PM_FIRST_32                                                    \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18," \
  "%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define PM_FIRST_64                                               \
  PM_FIRST_32                                                     \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46," \
  "%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define PM_WGMMA(shape, type, sums, a_and_b, adds, row_major_b, ...)                            \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " adds ", 0; wgmma.mma_async.sync.aligned." shape \
               ".f32." type "." type " {" sums "}, " a_and_b ", p, 1, 1, " row_major_b ";}"     \
               : __VA_ARGS__                                                                    \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)),      \
                 "n"(int(kRowMajorB)))
#define PM_WGMMA_OF(type)                                                             \
  if constexpr (kColumns == 64) {                                                     \
    PM_WGMMA("m64n64k16", type, PM_FIRST_32, "{%32,%33,%34,%35}, %36", "%37", "%38",  \
             PM_SUMS_32(0));                                                          \
  } else {                                                                            \
    PM_WGMMA("m64n128k16", type, PM_FIRST_64, "{%64,%65,%66,%67}, %68", "%69", "%70", \
             PM_SUMS_32(0), PM_SUMS_32(32));                                          \
  }

// Starts c = a * b, or c += a * b, for 64 rows and a depth of 16. Each warp has 16 rows of `a` and
// `c`, in the layouts of mma.sync. `b` is a descriptor of a tile in shared memory.
template <bool kBFloat16, int kColumns, bool kRowMajorB>
PM_DEVICE void wgmma(float* c, const uint32_t (&a)[4], uint64_t b, bool accumulate) {
  static_assert(kColumns == 64 || kColumns == 128);
  if constexpr (kBFloat16) {
    PM_WGMMA_OF("bf16")
  } else {
    PM_WGMMA_OF("f16")
  }
}

}  // namespace pm::gpu
