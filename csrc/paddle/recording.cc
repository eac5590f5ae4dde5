#include "recording.h"

#include <stdexcept>

namespace pm::binding {

Recording*& Recording::active() {
  thread_local Recording* recording = nullptr;
  return recording;
}

void Recording::retain(const Tensor& input) {
  if (!buffers_.owns(memory_of(input))) inputs_.push_back(memory_of(input));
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
