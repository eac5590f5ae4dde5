#include "buffer_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <mutex>

#include "paddle/phi/core/dense_tensor.h"

#ifndef MADV_HUGEPAGE  // the headers that come with some GCC 7 toolchains predate it
#define MADV_HUGEPAGE 14
#endif

namespace pm::binding {
namespace {

constexpr size_t kMinPooledBytes = 128 << 10;
constexpr size_t kSharedPoolBytes = 256 << 20;

size_t bytes_of(const Shape& shape, DataType dtype) {
  size_t bytes = phi::SizeOf(dtype);
  for (int64_t size : shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) throw std::bad_alloc();
  }
  return bytes;
}

// Asks for huge pages: faulting in small ones took a third of a training step whose gradients were
// too large for the pool.
Tensor empty(const Shape& shape, DataType dtype, const phi::Place& place) {
  constexpr uintptr_t kHugePage = 2 << 20;
  Tensor tensor = paddle::experimental::empty(shape, dtype, place);
  const size_t bytes = bytes_of(shape, dtype);
  if (bytes >= 2 * kHugePage && place.GetType() == phi::AllocationType::CPU) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(tensor.data()),
                    first = (start / kHugePage + 1) * kHugePage;
    madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kHugePage * kHugePage,
            MADV_HUGEPAGE);
  }
  return tensor;
}

}  // namespace

const Memory& memory_of(const Tensor& tensor) {
  return static_cast<const phi::DenseTensor*>(tensor.impl().get())->Holder();
}

Tensor tensor_over(const Memory& memory, const Shape& shape, DataType dtype) {
  const phi::DenseTensorMeta meta(dtype, common::make_ddim(shape));
  return Tensor(std::make_shared<phi::DenseTensor>(memory, meta));
}

Tensor BufferPool::allocate(const Shape& shape, DataType dtype, const phi::Place& place) {
  const size_t bytes = bytes_of(shape, dtype);
  for (const Memory& buffer : buffers_) {
    const bool fits = bytes <= buffer->size() && buffer->size() <= 2 * bytes + 4096;
    if (fits && buffer.use_count() == 1 && buffer->place() == place)
      return tensor_over(buffer, shape, dtype);
  }
  if (bytes == 0 || bytes > limit_ / 2) return empty(shape, dtype, place);
  // Rounds up to a power of two, so that slowly growing sizes do not each leave a buffer behind.
  int64_t room = 256;
  while (size_t(room) < bytes) room *= 2;
  const Memory fresh = memory_of(empty({room}, DataType::UINT8, place));
  buffers_.push_back(fresh);
  for (bytes_ += buffers_.back()->size(); bytes_ > limit_; buffers_.erase(buffers_.begin())) {
    bytes_ -= buffers_.front()->size();
  }
  return tensor_over(fresh, shape, dtype);
}

bool BufferPool::owns(const Memory& memory) const {
  return std::find(buffers_.begin(), buffers_.end(), memory) != buffers_.end();
}

Tensor allocate_tensor(const Shape& shape, DataType dtype, const phi::Place& place) {
  if (bytes_of(shape, dtype) < kMinPooledBytes || place.GetType() != phi::AllocationType::CPU) {
    return paddle::experimental::empty(shape, dtype, place);
  }
  // A caller that finds the pool locked bypasses it, so a lock inherited through fork is harmless.
  static std::mutex mutex;
  const std::unique_lock<std::mutex> lock(mutex, std::try_to_lock);
  if (!lock) return paddle::experimental::empty(shape, dtype, place);
  static BufferPool* const pool = new BufferPool(kSharedPoolBytes);  // outlives Paddle's allocator
  return pool->allocate(shape, dtype, place);
}

}  // namespace pm::binding
