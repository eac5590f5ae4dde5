// Reads and writes one head of a KV cache block in any format. flash_attention.h gives the layouts.
#pragma once

#include "cpu/kernels/panels.h"

namespace pm::cpu::PM_ISA {

// Returns the per-token scales of a block of a quantised cache.
inline const float* scales_of(const KvCache& cache, const char* block) {
  return reinterpret_cast<const float*>(block + kCacheBlockTokens * cache.head_dim);
}

// Writes a row to `to` in the cache's format, and its scale, if any, to `slot` of `block`.
void write_cache_row(const float* row, const KvCache& cache, char* to, char* block, int64_t slot);

// Copies a token and its scale, if any, between two blocks that hold rows.
void copy_cache_row(const KvCache& cache, const char* from, int64_t from_slot, char* to,
                    int64_t to_slot);

// Transposes `count` rows of keys into the block's columns, starting at column `slot`.
void transpose_keys(const KvCache& keys, const char* rows, int64_t count, int64_t slot,
                    char* block);

// Transposes the first `count` rows of an MLA block. int8 values come out as float16, unscaled.
void transpose_latents(const KvCache& keys, const char* rows, int64_t count, char* scratch,
                       char* block);

void gemm_cache_block(KvQuantMode quant_mode, DType dtype, const TileGemm& gemm,
                      Prefetcher prefetcher);

}  // namespace pm::cpu::PM_ISA
