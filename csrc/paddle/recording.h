// A list of kernel launches that can be run again without Python, shape checks or allocation.
#pragma once

#include <functional>
#include <vector>

#include "buffer_pool.h"

namespace pm::binding {

class Recording {
 public:
  // The recording that this thread's ops are added to, or null.
  static Recording*& active();

  // Memory that stays valid for every replay. What the recorded code has let go of is handed out
  // again, so that all layers work in the same few cache-warm buffers.
  Tensor allocate(const Shape& shape, DataType dtype, const phi::Place& place) {
    return buffers_.allocate(shape, dtype, place);
  }

  // Keeps an input's memory alive.
  void retain(const Tensor& input);

  // `launch` returns null or an error message.
  void add(const char* op, std::function<const char*()> launch);

  void replay() const;

 private:
  struct Launch {
    const char* op;
    std::function<const char*()> run;
  };

  BufferPool buffers_;
  std::vector<Memory> inputs_;
  std::vector<Launch> launches_;
};

}  // namespace pm::binding
