#include "recording.h"

#include <algorithm>
#include <stdexcept>

#include "paddle/phi/core/dense_tensor.h"

namespace pm::binding {
namespace {

const std::shared_ptr<phi::Allocation>& memory_of(const Tensor& tensor) {
  return static_cast<const phi::DenseTensor*>(tensor.impl().get())->Holder();
}

}  // namespace

Recording*& Recording::active() {
  thread_local Recording* recording = nullptr;
  return recording;
}

Tensor Recording::allocate(const Shape& shape, DataType dtype, const phi::Place& place) {
  const phi::DenseTensorMeta meta(dtype, common::make_ddim(shape));
  const size_t bytes = common::product(meta.dims) * phi::SizeOf(dtype);
  for (const auto& buffer : buffers_) {
    const bool fits = bytes <= buffer->size() && buffer->size() <= 2 * bytes + 4096;
    if (buffer.use_count() == 1 && fits && buffer->place() == place) {
      return Tensor(std::make_shared<phi::DenseTensor>(buffer, meta));
    }
  }
  Tensor tensor = paddle::experimental::empty(shape, dtype, place);
  if (bytes > 0) buffers_.push_back(memory_of(tensor));
  return tensor;
}

void Recording::retain(const Tensor& input) {
  const auto& memory = memory_of(input);
  if (std::find(buffers_.begin(), buffers_.end(), memory) == buffers_.end()) {
    inputs_.push_back(memory);
  }
}

void Recording::add(const char* op, std::function<const char*()> launch) {
  launches_.push_back({op, std::move(launch)});
}

void Recording::replay() const {
  for (const Launch& launch : launches_) {
    if (const char* error = launch.run()) {
      throw std::invalid_argument(std::string(launch.op) + ": " + error);
    }
  }
}

}  // namespace pm::binding
