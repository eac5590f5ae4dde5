// Collectives on host memory among the ranks of one host, through memory that they all map.
#pragma once

#include <functional>

#include "kernels.h"

namespace pm::binding {

// Returns once `is_ready()`, or throws. It is called only after a wait has spun for a while, so it
// may sleep, and is the place to notice that another rank has failed.
using SlowWait = std::function<void(const std::function<bool()>& is_ready)>;

size_t shared_memory_bytes(int32_t size);

// `memory` has shared_memory_bytes(size), starts as zeros, and must stay mapped. Sums are float32.
Communicator* new_shared_memory_communicator(void* memory, int32_t rank, int32_t size,
                                             SlowWait slow_wait);

}  // namespace pm::binding
