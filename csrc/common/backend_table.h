// Builds a back end's function table from its entry points.
#pragma once

#include "common/entry_points.h"
#include "common/errors.h"

namespace PM_SCOPE {

// Turns an exception into an error message, because the table's callers need not be C++.
template <class Work>
const char* catch_errors(const Work& work) {
  try {
    work();
    return nullptr;
  } catch (...) {
    return describe_exception();
  }
}

template <class Args>
size_t size_workspace(const Args* args) {
  return workspace_bytes(*args);
}

// Runs kAfter() after each kernel.
template <class Args, void (*kAfter)()>
const char* run_catching_errors(const Args* args, void* workspace, void* stream) {
  return catch_errors([&] {
    run(*args, workspace, stream);
    kAfter();
  });
}

inline void do_nothing() {}

template <void (*kAfter)() = do_nothing>
constexpr Backend make_backend(const DeviceRuntime* runtime) {
#define PM_TABLE_ENTRY(Args, name) {size_workspace<Args>, run_catching_errors<Args, kAfter>},
  return {runtime, packed_bytes, PM_FOR_EACH_KERNEL(PM_TABLE_ENTRY, PM_TABLE_ENTRY)};
#undef PM_TABLE_ENTRY
}

}  // namespace PM_SCOPE
