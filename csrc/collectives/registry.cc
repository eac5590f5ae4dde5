#include "collectives/registry.h"

#include <mutex>

#include "ops/op.h"

namespace pm::binding {
namespace {

struct Entry {
  Communicator* communicator;
  const DeviceRuntime* runtime;
};

std::mutex mutex;
// It is leaked at exit, because another thread may still be inside a collective.
std::vector<Entry>& entries = *new std::vector<Entry>;

Entry find(int64_t number) {
  const std::lock_guard<std::mutex> lock(mutex);
  require(number >= 0 && number < int64_t(entries.size()), "there is no communicator ", number);
  return entries[number];
}

}  // namespace

int64_t add_communicator(Communicator* communicator, const DeviceRuntime* runtime) {
  const std::lock_guard<std::mutex> lock(mutex);
  entries.push_back({communicator, runtime});
  return entries.size() - 1;
}

Communicator* find_communicator(int64_t number, const DeviceRuntime* runtime) {
  const Entry entry = find(number);
  require(entry.runtime == runtime, "the group was joined for tensors on ",
          entry.runtime ? "a GPU" : "the CPU", ", and this one is on another device");
  return entry.communicator;
}

int64_t communicator_size(int64_t number) { return find(number).communicator->size; }

}  // namespace pm::binding
