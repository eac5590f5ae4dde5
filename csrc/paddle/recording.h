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

  // Memory that stays valid for every replay. What the recorded code has let go of is handed out
  // again, so that all layers work in the same few cache-warm buffers.
  Tensor allocate(const Shape& shape, DataType dtype, const phi::Place& place) {
    return buffers_->allocate(shape, dtype, place);
  }

  // The same memory, without keeping it from being handed to the recordings that share it.
  Tensor borrow(const Tensor& output) const;

  // Keeps an input's memory alive.
  void retain(const Tensor& input);

  // `launch` takes a stream, and returns null or an error message.
  void add(const char* op, const Tensor& lead, const Backend& backend,
           std::function<const char*(void*)> launch);

  // Ends a stretch of launches. What is to happen between two stretches is the caller's to repeat.
  void cut() { stretches_.emplace_back(); }

  // On a GPU, has later replays launch one graph for each stretch.
  void capture();

  void replay(size_t stretch) const;

 private:
  struct Launch {
    const char* op;
    std::function<const char*(void*)> run;
  };

  struct Stretch {
    const char* enqueue(void* stream) const;

    std::vector<Launch> launches;
    std::shared_ptr<void> graph;
  };

  std::shared_ptr<BufferPool> buffers_;
  std::vector<Memory> inputs_;
  std::vector<Stretch> stretches_{1};
  Tensor on_device_;
  const DeviceRuntime* runtime_ = nullptr;
};

}  // namespace pm::binding
