#include "device.h"

#include <dlfcn.h>

#include <atomic>

#include "cpu/backend.h"

namespace pm::binding {
namespace {

std::atomic<const Backend*> cpu_override{nullptr};

}  // namespace

Device open_device(const Tensor& tensor) {
  const phi::Place place = tensor.place();
  if (place.GetType() == phi::AllocationType::CPU) {
    const Backend* backend = cpu_override;
    if (backend) Device::check(backend->runtime->open(0));
    return {backend ? backend : &cpu::backend(), nullptr};
  }
  require(place.GetType() == phi::AllocationType::GPU, "there are no kernels for ", place);
#ifdef PM_HAS_GPU
  const Backend* backend = paddle_moe_gpu_backend();
  // The current device is per thread, and decides which stream Paddle returns.
  Device::check(backend->runtime->open(place.GetDeviceId()));
  return {backend, gpu_stream(tensor)};
#else
  throw std::invalid_argument(kNoGpuKernels);
#endif
}

void override_cpu_backend(const std::string& library_path) {
  if (library_path.empty()) return cpu_override.store(nullptr);
  void* library = dlopen(library_path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library ? dlsym(library, "paddle_moe_gpu_backend") : nullptr;
  if (!entry) throw std::invalid_argument(dlerror());
  cpu_override = reinterpret_cast<decltype(&paddle_moe_gpu_backend)>(entry)();
}

}  // namespace pm::binding
