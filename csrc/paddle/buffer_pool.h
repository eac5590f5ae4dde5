// A pool that reuses a tensor's memory once nothing else refers to it.
#pragma once

#include <memory>
#include <vector>

#include "paddle/phi/core/allocator.h"
#include "paddle_api.h"

namespace pm::binding {

using Memory = std::shared_ptr<phi::Allocation>;

const Memory& memory_of(const Tensor& tensor);
Tensor tensor_over(const Memory& memory, const Shape& shape, DataType dtype);

class BufferPool {
 public:
  // The pool drops its oldest buffers when it holds more than `limit` bytes.
  explicit BufferPool(size_t limit = INT64_MAX) : limit_(limit) {}

  Tensor allocate(const Shape& shape, DataType dtype, const phi::Place& place);
  bool owns(const Memory& memory) const;

 private:
  std::vector<Memory> buffers_;
  size_t bytes_ = 0, limit_;
};

// Like paddle::empty. On CPU, large buffers go through a shared pool: Paddle gives them
// straight back to the system, and faulting them in again took a sixth of an int8 prefill.
Tensor allocate_tensor(const Shape& shape, DataType dtype, const phi::Place& place);

}  // namespace pm::binding
