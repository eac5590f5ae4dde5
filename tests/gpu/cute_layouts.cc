// Runs the emulator's mma.sync, ldmatrix and wgmma on operands that CuTe's traits lay out,
// and prints how many elements of each result differ from what the traits predict.
#include <cstdio>
#include <cstring>
#include <cute/arch/util.hpp>
#include <random>

#include "platform.h"

// CuTe's own conversion to an address in shared memory works only on a card.
alignas(1024) char wgmma_tile[128 * 64 * 2];
#define cast_smem_ptr_to_uint(pointer) uint32_t(reinterpret_cast<const char*>(pointer) - wgmma_tile)
#include <cute/tensor.hpp>

namespace {

namespace gpu = pm::gpu;

template <class Lane>
void report(const char* name, int shared_bytes, const Lane& wrong_in_lane, int threads = 32) {
  int wrong = 0;
  const char* error = gpu::emulated::run_grid(1, threads, shared_bytes, [&] {
    const int found = wrong_in_lane(gpu::thread_index());
    wrong += found;
  });
  std::printf("%s: %d wrong%s\n", name, wrong, error ? error : "");
}

// A layout maps a lane and its value's index to an index in a column-major matrix. A is 16 x 16,
// B is 8 x 16 and C is 16 x 8. Their integers are so small that every sum is exact.
template <class Instruction, bool kBFloat16>
void check_mma(const char* name) {
  using Traits = cute::MMA_Traits<Instruction>;
  std::minstd_rand random;
  float a[256], b[128], c[128];
  for (float& x : a) x = int(random() % 63) - 31;
  for (float& x : b) x = int(random() % 63) - 31;
  for (float& x : c) x = int(random() % 63) - 31;
  report(name, 0, [&](int lane) {
    const auto pair = [&](const float* matrix, auto layout, int i) -> uint32_t {
      using T = typename Traits::ValTypeA;
      return T(matrix[layout(lane, 2 * i)]).raw() |
             uint32_t{T(matrix[layout(lane, 2 * i + 1)]).raw()} << 16;
    };
    const typename Traits::BLayout b_layout;
    const typename Traits::CLayout c_layout;
    uint32_t left[4];
    float sums[4];
    for (int i = 0; i < 4; ++i) {
      left[i] = pair(a, typename Traits::ALayout{}, i);
      sums[i] = c[c_layout(lane, i)];
    }
    gpu::mma_sync<kBFloat16>(sums, left, pair(b, b_layout, 0), pair(b, b_layout, 1));
    int wrong = 0;
    for (int i = 0; i < 4; ++i) {
      const int index = c_layout(lane, i);
      float expected = c[index];
      for (int k = 0; k < 16; ++k) expected += a[index % 16 + 16 * k] * b[index / 16 + 8 * k];
      wrong += sums[i] != expected;
    }
    return wrong;
  });
}

// Both layouts map a lane and one of its 128 bits to the same numbering of all the bits. Each
// element in shared memory holds the number of its first bit.
template <class Instruction, bool kTransposed>
void check_ldmatrix(const char* name) {
  using Traits = cute::Copy_Traits<Instruction>;
  report(name, 1024, [](int lane) {
    // The rows are scattered, as the instruction must follow each lane's own address.
    uint16_t* row = reinterpret_cast<uint16_t*>(gpu::shared_memory()) + lane * 11 % 64 * 8;
    for (int i = 0; i < 8; ++i) row[i] = typename Traits::SrcLayout{}(lane, 16 * i);
    uint32_t loaded[4];
    gpu::ldmatrix<kTransposed>(loaded, row);
    int wrong = 0;
    for (int i = 0; i < 8; ++i)
      wrong += uint16_t(loaded[i / 2] >> i % 2 * 16) != typename Traits::DstLayout{}(lane, 16 * i);
    return wrong;
  });
}

// A is 64 x 16 and C is 64 x 128. B is the second quarter of a tile of 128 x 64, which CuTe lays
// out and describes.
template <cute::GMMA::Major kMajor, bool kRowMajorB>
void check_wgmma(const char* name) {
  using namespace cute;
  using Traits = MMA_Traits<SM90_64x128x16_F32F16F16_RS<GMMA::Major::K, kMajor>>;
  using Atom = conditional_t<kMajor == GMMA::Major::K, GMMA::Layout_K_SW128_Atom<half_t>,
                             GMMA::Layout_MN_SW128_Atom<half_t>>;
  const auto tile =
      make_tensor(make_smem_ptr<half_t>(wgmma_tile), tile_to_shape(Atom{}, Shape<_128, _64>{}));
  auto b = local_tile(tile, Shape<_128, _16>{}, make_coord(0, 1));
  std::minstd_rand random;
  float a[64 * 16];
  for (float& x : a) x = int(random() % 63) - 31;
  for (int i = 0; i < size(b); ++i) b(i) = half_t(int(random() % 63) - 31);
  report(
      name, sizeof wgmma_tile,
      [&](int thread) {
        std::memcpy(gpu::shared_memory(), wgmma_tile, sizeof wgmma_tile);
        uint32_t left[4] = {};
        for (int i = 0; i < 8; ++i)
          left[i / 2] |= uint32_t{half_t(a[typename Traits::ALayout{}(thread, i)]).raw()}
                         << i % 2 * 16;
        float sums[64];
        gpu::wgmma<false, 128, kRowMajorB>(sums, left, GMMA::make_gmma_desc<kMajor>(b), false);
        gpu::commit_wgmmas();
        gpu::wait_for_wgmmas<0>();
        int wrong = 0;
        for (int i = 0; i < 64; ++i) {
          const int index = typename Traits::CLayout{}(thread, i);
          float expected = 0;
          for (int k = 0; k < 16; ++k) expected += a[index % 64 + 64 * k] * b(index / 64, k);
          wrong += sums[i] != expected;
        }
        return wrong;
      },
      128);
}

}  // namespace

int main() {
  check_mma<cute::SM80_16x8x16_F32F16F16F32_TN, false>("mma.sync f16");
  check_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN, true>("mma.sync bf16");
  check_ldmatrix<cute::SM75_U32x4_LDSM_N, false>("ldmatrix");
  check_ldmatrix<cute::SM75_U16x8_LDSM_T, true>("ldmatrix.trans");
  check_wgmma<cute::GMMA::Major::K, false>("wgmma");
  check_wgmma<cute::GMMA::Major::MN, true>("wgmma, row-major b");
  check_ldmatrix<cute::SM75_U16x8_LDSM_T, false>("mismatched");
}
