#include "device.h"

#include <dlfcn.h>

#include <atomic>

#include "cpu/backend.h"

// This is paddle::Tensor::stream(), the current device's stream. Paddle's header declares it only
// together with the GPU vendor's headers. It is weak because a build for CPU may lack it.
[[gnu::weak]] void* paddle_stream(const paddle::Tensor*) asm("_ZNK6paddle6Tensor6streamEv");

namespace pm::binding {
namespace {

#ifdef PM_HAS_GPU
const Backend* (*built_backend)() = paddle_moe_gpu_backend;
#else
const Backend* (*built_backend)() = nullptr;
#endif

std::atomic<const Backend*> cpu_override{nullptr};

const Backend* load_backend(const char* library_name, int flags) {
  void* library = dlopen(library_name, RTLD_NOW | RTLD_LOCAL | flags);
  void* entry = library ? dlsym(library, "paddle_moe_gpu_backend") : nullptr;
  return entry ? reinterpret_cast<decltype(&paddle_moe_gpu_backend)>(entry)() : nullptr;
}

const Backend* gpu_backend(const phi::Place& place) {
  if (place.GetType() != phi::AllocationType::GPU) {
    // The tests' emulator is a custom device, whose plug-in brings its own kernels.
    static const Backend* emulator = load_backend("libpaddle_moe_emulator.so", RTLD_NOLOAD);
    require(emulator, "there are no kernels for ", place);
    return emulator;
  }
  require(built_backend, kNoGpuKernels);
  return built_backend();
}

}  // namespace

bool has_gpu_kernels() { return built_backend != nullptr; }

Device open_device(const Tensor& tensor) {
  const phi::Place place = tensor.place();
  if (place.GetType() == phi::AllocationType::CPU) {
    const Backend* backend = cpu_override;
    if (backend) Device::check(backend->runtime->open(0));
    return {backend ? backend : &cpu::backend(), nullptr};
  }
  const Backend* backend = gpu_backend(place);
  require(paddle_stream, "this build of Paddle does not export Tensor::stream");
  // The current device is per thread, and decides which stream Paddle returns.
  Device::check(backend->runtime->open(place.GetDeviceId()));
  return {backend, paddle_stream(&tensor)};
}

void override_cpu_backend(const std::string& library_path) {
  if (library_path.empty()) return cpu_override.store(nullptr);
  const Backend* backend = load_backend(library_path.c_str(), 0);
  if (!backend) throw std::invalid_argument(dlerror());
  cpu_override = backend;
}

}  // namespace pm::binding
