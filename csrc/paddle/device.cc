#include "device.h"

#include "cpu/backend.h"

namespace pm::binding {

Device device_at(const phi::Place& place) {
  if (place.GetType() == phi::AllocationType::CPU) return {&cpu::backend(), nullptr};
  return {nullptr, nullptr};
}

}  // namespace pm::binding
