// From a tensor's place to the back end that serves it.
#pragma once

#include "kernels.h"
#include "paddle_api.h"

namespace pm::binding {

struct Device {
  const Backend* backend;  // null if this build has none for the place
  void* stream;
};

Device device_at(const phi::Place& place);

}  // namespace pm::binding
