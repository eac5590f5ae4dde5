// Warp-wide instructions, each with the lane layout that its vendor documents: the PTX manual's
// fragment figures, AMD's CDNA 2 manual, and the traits in Hygon's hytlass.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

#define PM_ISA portable
#include "cpu/simd/portable.h"
#include "platform.h"

namespace pm::gpu {
namespace {

template <class Operands>
Operands& operands_of(void* const* lanes, int lane) {
  return *static_cast<Operands*>(lanes[lane]);
}

// Returns element i of the 16-bit floats that are packed in `bits`.
template <bool kBFloat16>
float element(uint64_t bits, int i) {
  const uint32_t half = bits >> 16 * i & 0xffff, widened = half << 16;
  float value;
  std::memcpy(&value, &widened, sizeof value);
  return kBFloat16 ? value : from_float16(half);
}

template <bool kBFloat16>
float fma_element(uint32_t a, uint32_t b, uint32_t c, int i) {
  return double{element<kBFloat16>(a, i)} * element<kBFloat16>(b, i) + element<kBFloat16>(c, i);
}

float dot16(const float* a, const float* b) {
  float sum = 0;
  for (int k = 0; k < 16; ++k) sum += a[k] * b[k];
  return sum;
}

}  // namespace

const float* const kFloat16Values = [] {
  static std::vector<float> values(1 << 16);
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const uint16_t lanes[4] = {uint16_t(bits)};
    values[bits] = cpu::portable::load_float16(lanes)[0];
  }
  return values.data();
}();

uint32_t to_float16_pair(float low, float high) {
  uint32_t pairs[2];
  cpu::portable::store_float16(pairs, cpu::portable::Floats{low, high});
  return pairs[0];
}

uint32_t to_bfloat16_pair(float low, float high) {
  const auto nearest = [](float value) -> uint32_t {
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    const uint32_t kept = bits >> 16, dropped = bits & 0xffff;
    return value != value ? 0x7fff : kept + (dropped > 0x8000 || (dropped == 0x8000 && kept % 2));
  };
  return nearest(low) | nearest(high) << 16;
}

uint32_t fma_float16_pair(uint32_t a, uint32_t b, uint32_t c) {
  return to_float16_pair(fma_element<false>(a, b, c, 0), fma_element<false>(a, b, c, 1));
}

uint32_t fma_bfloat16_pair(uint32_t a, uint32_t b, uint32_t c) {
  return to_bfloat16_pair(fma_element<true>(a, b, c, 0), fma_element<true>(a, b, c, 1));
}

uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  if (selector & 0x8888) emulated::trap("the vendors differ on a byte selector above 7");
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

uint32_t shuffle_word(uint32_t word, int lane) {
  if (lane < 0 || lane >= kLanes) emulated::trap("a shuffle from outside the warp");
  struct Shuffle {
    uint32_t word;
    int source;
    uint32_t result;
  } own{word, lane, 0};
  emulated::warp_instruction(&own, [](void* const* lanes) {
    for (int i = 0; i < kLanes; ++i)
      operands_of<Shuffle>(lanes, i).result =
          operands_of<Shuffle>(lanes, operands_of<Shuffle>(lanes, i).source).word;
  });
  return own.result;
}

uint64_t ballot(bool vote) {
  uint64_t own = vote;
  emulated::warp_instruction(&own, [](void* const* lanes) {
    uint64_t votes = 0;
    for (int i = 0; i < kLanes; ++i) votes |= operands_of<uint64_t>(lanes, i) << i;
    for (int i = 0; i < kLanes; ++i) operands_of<uint64_t>(lanes, i) = votes;
  });
  return own;
}

#ifdef PM_HAS_MMA_SYNC

// Lanes 8m to 8m + 7 give the row addresses of matrix m. Lane l receives row l / 4, columns 2 (l %
// 4) and 2 (l % 4) + 1, of each matrix or of its transpose.
template <bool kTransposed>
void ldmatrix(uint32_t (&r)[4], const void* shared_row) {
  if (!emulated::is_shared(shared_row, 16))
    emulated::trap("ldmatrix is misaligned or outside shared memory");
  struct Load {
    const uint16_t* row;
    uint32_t* result;
  } own{static_cast<const uint16_t*>(shared_row), r};
  emulated::warp_instruction(&own, [](void* const* lanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int m = 0; m < 4; ++m) {
        const auto at = [&](int row, int column) -> uint32_t {
          return operands_of<Load>(lanes, 8 * m + (kTransposed ? column : row))
              .row[kTransposed ? row : column];
        };
        operands_of<Load>(lanes, lane).result[m] =
            at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
      }
    }
  });
}

// In m16n8k16, with g = lane / 4 and t = lane % 4, a lane's element i is at:
//   A: row g + 8 (i / 2 % 2), depth 2t + i % 2 + 8 (i / 4)
//   B: depth 2t + i % 2 + 8 (i / 2), column g
//   C: row g + 8 (i / 2), column 2t + i % 2
// wgmma has the same A, and one such C for every 8 columns.
template <bool kBFloat16, class Operands, int kColumns>
static void multiply_fragments(void* const* lanes, const float (&right)[kColumns][16]) {
  float left[16][16];
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 8; ++i)
      left[lane / 4 + 8 * (i / 2 % 2)][lane % 4 * 2 + i % 2 + 8 * (i / 4)] =
          element<kBFloat16>(operands_of<Operands>(lanes, lane).a[i / 2], i % 2);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < kColumns / 2; ++i)
      operands_of<Operands>(lanes, lane).c[i] +=
          dot16(left[lane / 4 + 8 * (i / 2 % 2)], right[i / 4 * 8 + lane % 4 * 2 + i % 2]);
  }
}

template <bool kBFloat16>
void mma_sync(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  struct Mma {
    float* c;
    const uint32_t* a;
    uint32_t b[2];
  } own{c, a, {b0, b1}};
  emulated::warp_instruction(&own, [](void* const* lanes) {
    float right[8][16];
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 4; ++i)
        right[lane / 4][lane % 4 * 2 + i % 2 + 8 * (i / 2)] =
            element<kBFloat16>(operands_of<Mma>(lanes, lane).b[i / 2], i % 2);
    }
    multiply_fragments<kBFloat16, Mma>(lanes, right);
  });
}

template void ldmatrix<false>(uint32_t (&)[4], const void*);
template void ldmatrix<true>(uint32_t (&)[4], const void*);
template void mma_sync<false>(float*, const uint32_t (&)[4], uint32_t, uint32_t);
template void mma_sync<true>(float*, const uint32_t (&)[4], uint32_t, uint32_t);

#ifdef PM_HAS_WGMMA
// A descriptor has a start, a leading offset and a stride offset, in units of 16 bytes. Only the
// 128-byte swizzle is emulated: it XORs bits 7 to 9 of an address into bits 4 to 6.
template <bool kBFloat16, int kColumns, bool kRowMajorB>
void wgmma(float* c, const uint32_t (&a)[4], uint64_t b, bool accumulate) {
  if (b >> 62 != 1) emulated::trap("wgmma has another swizzle");
  struct Mma {
    float* c;
    const uint32_t* a;
    uint64_t b;
  };
  start_wgmma([own = Mma{c, a, b}, accumulate]() mutable {
    if (!accumulate) std::fill_n(own.c, kColumns / 2, 0);
    emulated::warp_instruction(&own, [](void* const* lanes) {
      const uint64_t descriptor = operands_of<Mma>(lanes, 0).b;
      const auto field = [&](int bit) { return (descriptor >> bit & 0x3fff) * 16; };
      const uint32_t start = field(0), leading = field(16), stride = field(32);
      const uint16_t* memory = reinterpret_cast<const uint16_t*>(shared_memory());
      float right[kColumns][16];
      for (int n = 0; n < kColumns; ++n) {
        for (int k = 0; k < 16; ++k) {
          const uint32_t address =
              start + (kRowMajorB ? n % 64 * 2 + n / 64 * leading + k % 8 * 128 + k / 8 * stride
                                  : k * 2 + n % 8 * 128 + n / 8 * stride);
          right[n][k] = element<kBFloat16>(memory[(address ^ (address >> 3 & 0x70)) / 2], 0);
        }
      }
      multiply_fragments<kBFloat16, Mma>(lanes, right);
    });
  });
}

#define INSTANTIATE_WGMMA(...)                                                            \
  template void wgmma<false, __VA_ARGS__>(float*, const uint32_t (&)[4], uint64_t, bool); \
  template void wgmma<true, __VA_ARGS__>(float*, const uint32_t (&)[4], uint64_t, bool);
INSTANTIATE_WGMMA(64, false)
INSTANTIATE_WGMMA(64, true)
INSTANTIATE_WGMMA(128, false)
INSTANTIATE_WGMMA(128, true)
#endif

#elif defined(PM_HAS_MFMA) || defined(PM_HAS_MMAC)

// With r = lane % 16 and g = lane / 16, element i of each operand is [r][4g + i]. Element i of C is
// [4g + i][r] for MFMA, and [r][g + 4i] for MMAC.
template <bool kBFloat16>
void matrix_multiply_add(float (&c)[4], uint64_t a, uint64_t b) {
  struct Mma {
    float* c;
    uint64_t a, b;
  } own{c, a, b};
  emulated::warp_instruction(&own, [](void* const* lanes) {
#ifdef PM_HAS_MFMA
    constexpr bool kMfma = true;
#else
    constexpr bool kMfma = false;
#endif
    // Imitates a card whose layout differs from its documentation, to test the check that finds it.
    static const bool mfma = kMfma != bool(std::getenv("EMULATED_WRONG_LAYOUT"));
    float left[16][16], right[16][16];
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 4; ++i) {
        left[lane % 16][lane / 16 * 4 + i] = element<kBFloat16>(operands_of<Mma>(lanes, lane).a, i);
        right[lane % 16][lane / 16 * 4 + i] =
            element<kBFloat16>(operands_of<Mma>(lanes, lane).b, i);
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      const int r = lane % 16, g = lane / 16;
      for (int i = 0; i < 4; ++i) {
        operands_of<Mma>(lanes, lane).c[i] +=
            mfma ? dot16(left[4 * g + i], right[r]) : dot16(left[r], right[g + 4 * i]);
      }
    }
  });
}

template void matrix_multiply_add<false>(float (&)[4], uint64_t, uint64_t);
template void matrix_multiply_add<true>(float (&)[4], uint64_t, uint64_t);

#endif

}  // namespace pm::gpu
