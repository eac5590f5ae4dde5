// Row-wise FP8 quantisation and dequantisation.
#include "gpu/launch.h"

namespace pm::gpu {
namespace {

PM_DEVICE bool is_whole_vec(const uint8_t* codes, int64_t count) {
  return count >= kVec && reinterpret_cast<uintptr_t>(codes) % kVec == 0;
}

// Each warp handles one row.
PM_KERNEL(kMaxThreads) void to_fp8_kernel(const ToFp8Args a) {
  wait_for_earlier_kernels();
  const Fp8 fp8(a.format);
  const int64_t row = int64_t{block_index()} * kMaxWarps + warp_index(), start = row * a.width;
  if (row >= a.rows) return;
  float abs_max = 0;
  for (int64_t i = lane_index() * kVec; i < a.width && !a.given_scales; i += kLanes * kVec) {
    const Vec vec = load_vec(a.x, start + i, a.dtype, a.width - i);
    PM_UNROLL
    for (float value : vec.value)
      abs_max = fabsf(value) < kInfinity ? fmaxf(abs_max, fabsf(value)) : abs_max;
  }
  const float scale =
      a.given_scales ? a.given_scales[row] : fp8.scale_for(warp_reduce(abs_max, Max{}));
  if (lane_index() == 0) a.scales[row] = scale;
  for (int64_t i = lane_index() * kVec; i < a.width; i += kLanes * kVec) {
    const Vec vec = load_vec(a.x, start + i, a.dtype, a.width - i);
    uint64_t codes = 0;
    PM_UNROLL
    for (int j = 0; j < kVec; ++j)
      codes |= uint64_t(fp8.encode<int32_t>(vec.value[j] / scale)) << 8 * j;
    uint8_t* to = a.codes + start + i;
    if (is_whole_vec(to, a.width - i)) {
      *reinterpret_cast<uint64_t*>(to) = codes;
    } else {
      for (int j = 0; j < min64(kVec, a.width - i); ++j) to[j] = codes >> 8 * j;
    }
  }
}

// Each thread handles one Vec.
PM_KERNEL(kMaxThreads) void from_fp8_kernel(const FromFp8Args a) {
  wait_for_earlier_kernels();
  const Fp8 fp8(a.format);
  const int64_t item = int64_t{block_index()} * kMaxThreads + thread_index();
  const int64_t vecs = ceil_div(a.width, kVec), row = item / vecs, column = item % vecs * kVec;
  if (row >= a.rows) return;
  const uint8_t* from = a.codes + row * a.width + column;
  uint64_t codes = 0;
  if (is_whole_vec(from, a.width - column)) {
    codes = *reinterpret_cast<const uint64_t*>(from);
  } else {
    for (int j = 0; j < min64(kVec, a.width - column); ++j) codes |= uint64_t{from[j]} << 8 * j;
  }
  Vec vec;
  PM_UNROLL
  for (int j = 0; j < kVec; ++j)
    vec.value[j] = fp8.decode<float>(int32_t(codes >> 8 * j & 0xff)) * a.scales[row];
  store_vec(a.out, row * a.width + column, a.dtype, a.width - column, vec);
}

}  // namespace

void run(const ToFp8Args& a, void*, void* stream) {
  launch(to_fp8_kernel, ceil_div(a.rows, kMaxWarps), kMaxThreads, 0, stream, a);
}

void run(const FromFp8Args& a, void*, void* stream) {
  launch(from_fp8_kernel, ceil_div(a.rows * ceil_div(a.width, kVec), kMaxThreads), kMaxThreads, 0,
         stream, a);
}

}  // namespace pm::gpu
