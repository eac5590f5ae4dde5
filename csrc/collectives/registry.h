// The communicators of this process. An op names one by its number, which is checked.
#pragma once

#include "kernels.h"

namespace pm::binding {

// Returns the communicator's number. It takes tensors of the device that has this `runtime`, or of
// the CPU if that is null.
int64_t add_communicator(Communicator* communicator, const DeviceRuntime* runtime);

// Throws unless there is a communicator of that number for that device.
Communicator* find_communicator(int64_t number, const DeviceRuntime* runtime);

// The number of ranks of a communicator. Throws if there is none of that number.
int64_t communicator_size(int64_t number);

}  // namespace pm::binding
