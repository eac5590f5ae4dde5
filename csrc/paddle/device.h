// Finds the back end that serves a tensor's place.
#pragma once

#include <string>

#include "kernels.h"
#include "paddle_api.h"

namespace pm::binding {

constexpr const char* kNoGpuKernels =
    "paddle_moe was built without GPU kernels. Rebuild it beside this Paddle, from its source "
    "folder: pip install --no-build-isolation --force-reinstall --no-deps . (NVIDIA), or "
    "python setup_hip.py install (DCU)";
bool has_gpu_kernels();

struct Device {
  const Backend* backend;
  void* stream;

  // Throws the error message that a back end returned, unless it is null.
  static void check(const char* error) { require(!error, error); }
};

// Makes the tensor's device current. Throws if this build has no back end for it.
Device open_device(const Tensor& tensor);

// Serves CPU tensors with the GPU back end of another library, such as the tests' emulator. An
// empty path undoes it.
void override_cpu_backend(const std::string& library_path);

}  // namespace pm::binding
