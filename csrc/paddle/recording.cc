#include "recording.h"

namespace pm::binding {

Recording*& Recording::active() {
  thread_local Recording* recording = nullptr;
  return recording;
}

Tensor Recording::borrow(const Tensor& output) const {
  const Memory& memory = memory_of(output);
  if (!buffers_->owns(memory) || memory->ptr() != output.data()) return output;
  const Memory view(new phi::Allocation(memory->ptr(), memory->size(), memory->place()),
                    [owner = buffers_](phi::Allocation* allocation) { delete allocation; });
  return tensor_over(view, output.shape(), output.dtype());
}

void Recording::retain(const Tensor& input) {
  if (!buffers_->owns(memory_of(input))) inputs_.push_back(memory_of(input));
}

void Recording::add(const char* op, const Tensor& on_device, const Backend& backend,
                    std::function<const char*(void*)> launch) {
  if (!on_device_.defined()) {
    on_device_ = on_device;
    runtime_ = backend.runtime;
  }
  require(on_device.place() == on_device_.place(), "a recording's ops must all be on one device");
  launches_.push_back({op, std::move(launch)});
}

const char* Recording::enqueue(void* stream) const {
  for (const Launch& launch : launches_) {
    if (const char* error = launch.run(stream)) {
      thread_local std::string message;
      return (message = std::string(launch.op) + ": " + error).c_str();
    }
  }
  return nullptr;
}

void Recording::capture() {
  if (!runtime_) return;
  open_device(on_device_);
  const auto enqueue = [](const void* recording, void* stream) {
    return static_cast<const Recording*>(recording)->enqueue(stream);
  };
  void* graph = nullptr;
  Device::check(runtime_->capture(enqueue, this, &graph));
  graph_.reset(graph, runtime_->destroy_graph);
}

void Recording::replay() const {
  void* stream = runtime_ ? open_device(on_device_).stream : nullptr;
  Device::check(graph_ ? runtime_->launch_graph(graph_.get(), stream) : enqueue(stream));
}

}  // namespace pm::binding
