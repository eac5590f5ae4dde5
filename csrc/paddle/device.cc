#include "device.h"

#include <dlfcn.h>

#include <atomic>
#include <sstream>
#include <stdexcept>

#include "cpu/backend.h"

namespace pm::binding {
namespace {

std::atomic<const Backend*> cpu_override{nullptr};

}  // namespace

void Device::check(const char* error) {
  if (error) throw std::invalid_argument(error);
}

Device open_device(const Tensor& tensor) {
  const phi::Place place = tensor.place();
  if (place.GetType() == phi::AllocationType::CPU) {
    const Backend* backend = cpu_override;
    if (backend) Device::check(backend->runtime->open(0));
    return {backend ? backend : &cpu::backend(), nullptr};
  }
  if (place.GetType() == phi::AllocationType::GPU) {
#ifdef PM_HAS_GPU
    const Backend* backend = paddle_moe_gpu_backend();
    Device::check(backend->runtime->open(place.GetDeviceId()));
    return {backend, gpu_stream(tensor)};
#else
    throw std::invalid_argument(kNoGpuKernels);
#endif
  }
  std::ostringstream message;
  message << "there are no kernels for " << place;
  throw std::invalid_argument(message.str());
}

void override_cpu_backend(const std::string& library_path) {
  if (library_path.empty()) return cpu_override.store(nullptr);
  void* library = dlopen(library_path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library ? dlsym(library, "paddle_moe_gpu_backend") : nullptr;
  if (!entry) throw std::invalid_argument(dlerror());
  cpu_override = reinterpret_cast<decltype(&paddle_moe_gpu_backend)>(entry)();
}

}  // namespace pm::binding
