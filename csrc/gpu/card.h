// What the host knows about the current device, by which it chooses kernels and tiles.
#pragma once

#include <cstdint>

namespace pm::gpu {

// A variant is a library call or a kernel that can replace a plain kernel, and is used only on a
// card where it was found to be right and faster. paddle_moe/ops/tuning has a trial for each.
// Each entry has the enumerator, the name, and whether this build has it for `card`.
#define PM_FOR_EACH_VARIANT(VARIANT)                                       \
  VARIANT(kBlas, "blas", has_blas())                                       \
  VARIANT(kCutlass, "cutlass", kHasCutlass&& card.architecture == 90)      \
  VARIANT(kWgmmaAttention, "wgmma_attention", has_wgmma(card))             \
  VARIANT(kDependentLaunch, "dependent_launch", card.has_dependent_launch) \
  VARIANT(kOneRowGemm, "one_row_gemm", !card.has_matrix_instruction)       \
  VARIANT(kSplitKeys, "split_keys", true)                                  \
  VARIANT(kSplitDepth, "split_depth", true)                                \
  VARIANT(kPackedDequantization, "packed_dequantization", card.has_matrix_instruction)

enum class Variant {
#define PM_ENUMERATOR(enumerator, name, offered) enumerator,
  PM_FOR_EACH_VARIANT(PM_ENUMERATOR)
#undef PM_ENUMERATOR
};

struct Card {
  int multiprocessors;
  int shared_bytes;  // the most that one block can have
  int architecture;  // NVIDIA's compute capability, such as 90; 0 on other cards
  bool has_matrix_instruction, has_dependent_launch;
  uint32_t variants;  // a bit for each one in use
};

const Card& card();

inline bool has_wgmma([[maybe_unused]] const Card& card) {
#ifdef PM_HAS_WGMMA
  return card.architecture == 90 && card.has_matrix_instruction;
#else
  return false;
#endif
}

inline bool uses(Variant variant) { return card().variants >> int(variant) & 1; }

}  // namespace pm::gpu
