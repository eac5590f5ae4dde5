// A list of kernel launches that can be run again without Python, shape checks or allocation.
#pragma once

#include <functional>
#include <vector>

#include "buffer_pool.h"
#include "device.h"

namespace pm::binding {

class Recording {
 public:
  // Recordings that never run at the same time may share their buffers.
  explicit Recording(const Recording* sharing)
      : buffers_(sharing ? sharing->buffers_ : std::make_shared<BufferPool>()) {}

  // The recording that this thread's ops are added to, or null.
  static Recording*& active();

  // Returns memory that stays valid for every replay. A buffer that the recorded code has released
  // is reused, so that all layers work in the same few cache-warm buffers.
  Tensor allocate(const Shape& shape, DataType dtype, const phi::Place& place) {
    return buffers_->allocate(shape, dtype, place);
  }

  // Returns a view of `output` that does not stop the pool from reusing its buffer.
  Tensor borrow(const Tensor& output) const;

  // Keeps an input's memory alive.
  void retain(const Tensor& input);

  // `launch` takes a stream, and returns null or an error message.
  void add(const char* op, const Tensor& on_device, const Backend& backend,
           std::function<const char*(void*)> launch);

  // On a GPU, captures the launches as one CUDA graph, which later replays launch.
  void capture();
  void discard_graph() { graph_.reset(); }

  void replay() const;

 private:
  struct Launch {
    const char* op;
    std::function<const char*(void*)> run;
  };

  const char* enqueue(void* stream) const;

  std::shared_ptr<BufferPool> buffers_;
  std::vector<Memory> inputs_;
  std::vector<Launch> launches_;
  std::shared_ptr<void> graph_;
  Tensor on_device_;
  const DeviceRuntime* runtime_ = nullptr;
};

}  // namespace pm::binding
