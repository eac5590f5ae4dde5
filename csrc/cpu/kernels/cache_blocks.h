// One head's part of a cache block, in each of the cache's formats. flash_attention.h gives the layouts.
#pragma once

#include "cpu/kernels/panels.h"

namespace pm::cpu::PM_ISA {

// Each token's factor, which makes the tile's sums right. Only with a coding.
inline const float* scales_of(const KvCache& cache, const char* block) {
  return reinterpret_cast<const float*>(block + kCacheBlockTokens * cache.head_dim);
}

// Writes the token_bytes of a row to `to`, and any scale to its slot in `block`.
void write_row(const float* row, const KvCache& cache, char* to, char* block, int64_t slot);

// From `count` rows, into the columns from `slot` on.
void transpose_keys(const KvCache& keys, const char* rows, int64_t count, int64_t slot,
                    char* block);

// The same for the first rows of a latent block, giving floats of the cache's dtype.
void transpose_latents(const KvCache& keys, const char* rows, int64_t count, char* scratch,
                       char* block);

void multiply_block(KvQuantMode quant_mode, DType dtype, const Product& product,
                    Prefetcher prefetcher);

}  // namespace pm::cpu::PM_ISA
