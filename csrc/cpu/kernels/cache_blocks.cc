// Conversion, transposition and GEMM for each KV cache format.
#include "cpu/kernels/cache_blocks.h"

namespace pm::cpu::PM_ISA {
namespace {

void write_float16(const float* row, int64_t width, char* to) {
  for (int64_t i = 0; i < width; i += kLanes) {
    // Overflow is stored as NaN: an infinite key could score -inf and vanish from the softmax.
    const Floats v = load_n(row + i, width - i);
    const Floats storable = abs(v) < kFloat16Overflow ? v : splat(kNan);
    if (i + kLanes <= width) {
      store_float16(to + i * 2, storable);
    } else {
      uint16_t tail[kLanes];
      store_float16(tail, storable);
      std::memcpy(to + i * 2, tail, (width - i) * 2);
    }
  }
}

float write_quantized(const float* row, const KvCache& cache, char* to) {
  constexpr Fp8 kE4M3(Fp8Format::kE4M3);
  const bool is_int8 = cache.quant_mode == KvQuantMode::kInt8;
  const RowScale scale(abs_max_of(row, cache.head_dim), is_int8 ? 127 : kE4M3.max_value());
  for (int64_t i = 0; i < cache.head_dim; i += kLanes) {
    const Floats v = load_n(row + i, cache.head_dim - i) * scale.inv_scale;
    store_low_8_bits_n(to + i, is_int8 ? Ints(v + kRoundingShift) : kE4M3.encode<Ints>(v),
                       cache.head_dim - i);
  }
  return scale.scale * (is_int8 ? 1 : kE4M3Divisor);
}

}  // namespace

void write_cache_row(const float* row, const KvCache& cache, char* to, char* block, int64_t slot) {
  if (is_quantized(cache)) {
    const_cast<float*>(scales_of(cache, block))[slot] = write_quantized(row, cache, to);
  } else if (cache.dtype == DType::kFloat16) {
    write_float16(row, cache.head_dim, to);
  } else {
    std::memcpy(to, row, token_bytes(cache));
  }
}

void copy_cache_row(const KvCache& cache, const char* from, int64_t from_slot, char* to,
                    int64_t to_slot) {
  const int64_t bytes = token_bytes(cache);
  std::memcpy(to + to_slot * bytes, from + from_slot * bytes, bytes);
  if (is_quantized(cache))
    const_cast<float*>(scales_of(cache, to))[to_slot] = scales_of(cache, from)[from_slot];
}

void transpose_keys(const KvCache& keys, const char* rows, int64_t count, int64_t slot,
                    char* block) {
  if (!is_quantized(keys)) {
    const auto format =
        keys.dtype == DType::kFloat16 ? WeightFormat::kFloat16 : WeightFormat::kFloat32;
    return transpose_to_slabs(rows, token_bytes(keys), count, token_bytes(keys), format, slot,
                              block);
  }
  for (int64_t key = 0, width = keys.head_dim; key < count; ++key) {
    for (int64_t i = 0; i < width; ++i)
      block[i * kCacheBlockTokens + slot + key] = rows[key * width + i];
  }
}

void transpose_latents(const KvCache& keys, const char* rows, int64_t count, char* scratch,
                       char* block) {
  if (!is_quantized(keys)) return transpose_keys(keys, rows, count, 0, block);
  // float16 holds int8 values exactly and, unlike bytes, can be transposed in whole vectors.
  for (int64_t i = 0; i < count * keys.head_dim; i += kLanes)
    store_float16(scratch + 2 * i, to_floats(load_int8(rows + i)));
  transpose_keys({nullptr, DType::kFloat16, keys.head_dim, KvQuantMode::kNone}, scratch, count, 0,
                 block);
}

void gemm_cache_block(KvQuantMode quant_mode, DType dtype, const TileGemm& gemm,
                      Prefetcher prefetcher) {
  if (quant_mode == KvQuantMode::kInt8) return gemm_tile<Int8Traits>(gemm, prefetcher);
  if (quant_mode == KvQuantMode::kE4M3) return gemm_tile<E4M3Traits>(gemm, prefetcher);
  if (dtype == DType::kFloat16) return gemm_tile<Float16Traits>(gemm, prefetcher);
  gemm_tile<Float32Traits>(gemm, prefetcher);
}

}  // namespace pm::cpu::PM_ISA
