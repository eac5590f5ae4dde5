// Loads and stores of float32, float16 and bfloat16, 16 bytes at a time where alignment allows.
#pragma once

#include PM_GPU_PLATFORM_HEADER
#include <math.h>

#include <type_traits>

#include "common/number_formats.h"

namespace pm::gpu {

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
inline constexpr DType kDType = std::is_same_v<T, Float16>    ? DType::kFloat16
                                : std::is_same_v<T, BFloat16> ? DType::kBFloat16
                                                              : DType::kFloat32;

// kCount 32-bit words, aligned so that they load and store as vectors.
template <int kCount>
struct alignas(kCount < 4 ? 4 * kCount : 16) Words {
  uint32_t word[kCount];
};
using Chunk = Words<4>;

template <class T>
PM_DEVICE T minimum(T a, T b) {
  return a < b ? a : b;
}

template <class T>
PM_DEVICE T maximum(T a, T b) {
  return a > b ? a : b;
}

// Returns `word`, but keeps hipcc from moving what is computed from it out of a loop.
PM_DEVICE uint32_t opaque(uint32_t word) {
  float bits = reinterpret_bits<float>(word);
  finish_before_loads(bits);
  return reinterpret_bits<uint32_t>(bits);
}

PM_HOST_DEVICE inline bool is_aligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % sizeof(Chunk) == 0;
}

// Returns element i of the `dtype` values that are packed in `words`.
PM_DEVICE float unpack(const uint32_t* words, int i, DType dtype) {
  if (dtype == DType::kFloat32) return reinterpret_bits<float>(words[i]);
  const uint32_t word = words[i / 2];
  if (dtype == DType::kFloat16) return from_float16(i % 2 ? word >> 16 : word & 0xffff);
  return reinterpret_bits<float>(i % 2 ? word & 0xffff0000 : word << 16);
}

PM_DEVICE uint32_t pack_pair(float low, float high, DType dtype) {
  return dtype == DType::kFloat16 ? to_float16_pair(low, high) : to_bfloat16_pair(low, high);
}

// Returns word i of `values` once they are converted to T.
template <class T>
PM_DEVICE uint32_t pack_word(const float* values, int i) {
  return sizeof(T) == 4 ? reinterpret_bits<uint32_t>(values[i])
                        : pack_pair(values[2 * i], values[2 * i + 1], kDType<T>);
}

// Loads one element as a word, for `unpack` to convert later.
PM_DEVICE uint32_t load_bits(const void* array, int64_t index, DType dtype) {
  if (dtype != DType::kFloat32) return static_cast<const uint16_t*>(array)[index];
  return reinterpret_bits<uint32_t>(static_cast<const float*>(array)[index]);
}

PM_DEVICE float load_element(const void* array, int64_t index, DType dtype) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(array)[index];
  const uint32_t word = static_cast<const uint16_t*>(array)[index];
  return unpack(&word, 0, dtype);
}

PM_DEVICE void store_element(void* array, int64_t index, DType dtype, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<uint16_t*>(array)[index] = pack_pair(value, 0, dtype);
  }
}

// The elements that one thread of a memory-bound kernel loads or stores at a time.
constexpr int kVec = 8;
struct Vec {
  float value[kVec];
};

// Reads min(count, kVec) elements from `index` on; the rest are zero.
PM_DEVICE Vec load_vec(const void* array, int64_t index, DType dtype, int64_t count) {
  const char* from = static_cast<const char*>(array) + index * element_bytes(dtype);
  Vec vec;
  if (count < kVec || !is_aligned(from)) {
    PM_UNROLL
    for (int i = 0; i < kVec; ++i) vec.value[i] = i < count ? load_element(from, i, dtype) : 0;
  } else if (dtype == DType::kFloat32) {
    const auto words = *reinterpret_cast<const Words<kVec>*>(from);
    PM_UNROLL
    for (int i = 0; i < kVec; ++i) vec.value[i] = reinterpret_bits<float>(words.word[i]);
  } else {
    const Chunk chunk = *reinterpret_cast<const Chunk*>(from);
    PM_UNROLL
    for (int i = 0; i < kVec; ++i) vec.value[i] = unpack(chunk.word, i, dtype);
  }
  return vec;
}

template <class T>
PM_DEVICE void store_aligned_vec(T* to, const Vec& vec) {
  Words<kVec * sizeof(T) / 4> words;
  PM_UNROLL
  for (int i = 0; i < int(kVec * sizeof(T) / 4); ++i) words.word[i] = pack_word<T>(vec.value, i);
  *reinterpret_cast<decltype(words)*>(to) = words;
}

PM_DEVICE void store_vec(void* array, int64_t index, DType dtype, int64_t count, const Vec& vec) {
  void* to = static_cast<char*>(array) + index * element_bytes(dtype);
  if (count < kVec || !is_aligned(to)) {
    PM_UNROLL
    for (int i = 0; i < kVec; ++i) {
      if (i < count) store_element(to, i, dtype, vec.value[i]);
    }
  } else if (dtype == DType::kFloat32) {
    store_aligned_vec(static_cast<float*>(to), vec);
  } else if (dtype == DType::kFloat16) {
    store_aligned_vec(static_cast<Float16*>(to), vec);
  } else {
    store_aligned_vec(static_cast<BFloat16*>(to), vec);
  }
}

PM_DEVICE float sigmoid(float x) { return 1 / (1 + fast_exp2(x * -kLog2E)); }

}  // namespace pm::gpu
