// Row-wise FP8 quantisation and dequantisation.
#include "cpu/kernels/vector.h"

namespace pm::cpu::PM_ISA {

void run(const ToFp8Args& a, void*, void*) {
  const Fp8 fp8(a.format);
  parallel_rows(a.rows, a.width, 0, [a, fp8](int64_t row, char*) {
    const float* x = static_cast<const float*>(a.x) + row * a.width;
    Floats abs_max{};
    for (int64_t i = 0; i < a.width && !a.given_scales; i += kLanes) {
      const Floats magnitude = abs(load_n(x + i, a.width - i));
      abs_max = max(magnitude < kInfinity ? magnitude : Floats{}, abs_max);
    }
    const float scale = a.scales[row] =
        a.given_scales ? a.given_scales[row] : fp8.scale_for(max_lanes(abs_max));
    for (int64_t i = 0; i < a.width; i += kLanes) {
      const Ints codes = fp8.encode<Ints>(load_n(x + i, a.width - i) / scale);
      store_low_8_bits_n(a.codes + row * a.width + i, codes, a.width - i);
    }
  });
}

void run(const FromFp8Args& a, void*, void*) {
  const Fp8 fp8(a.format);
  parallel_rows(a.rows, a.width, 0, [a, fp8](int64_t row, char*) {
    for (int64_t i = 0, start = row * a.width; i < a.width; i += kLanes) {
      const Floats values = fp8.decode<Floats>(load_int8_n(a.codes + start + i, a.width - i));
      store_n(static_cast<float*>(a.out) + start + i, values * a.scales[row], a.width - i);
    }
  });
}

}  // namespace pm::cpu::PM_ISA
