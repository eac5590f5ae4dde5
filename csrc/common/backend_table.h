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

template <class Args, void (*kAfter)()>
constexpr Kernel<Args> kernel() {
  return {size_workspace<Args>, run_catching_errors<Args, kAfter>};
}

inline void do_nothing() {}

template <void (*kAfter)() = do_nothing>
constexpr Backend make_backend(const DeviceRuntime* runtime) {
  return {runtime,
          packed_bytes,
          kernel<PackArgs, kAfter>(),
          kernel<ToFp8Args, kAfter>(),
          kernel<FromFp8Args, kAfter>(),
          kernel<MatmulArgs, kAfter>(),
          kernel<WeightGradientArgs, kAfter>(),
          kernel<ActivationGradientArgs, kAfter>(),
          kernel<RmsNormArgs, kAfter>(),
          kernel<QkNormArgs, kAfter>(),
          kernel<AddSharedArgs, kAfter>(),
          kernel<EmbeddingArgs, kAfter>(),
          kernel<RouteArgs, kAfter>(),
          kernel<DispatchArgs, kAfter>(),
          kernel<TokenRanksArgs, kAfter>(),
          kernel<TallyArgs, kAfter>(),
          kernel<CombineArgs, kAfter>(),
          kernel<FusedMoeArgs, kAfter>(),
          kernel<RopeTableArgs, kAfter>(),
          kernel<PagedAttentionArgs, kAfter>(),
          kernel<LatentAttentionArgs, kAfter>(),
          kernel<AttentionArgs, kAfter>(),
          kernel<SampleArgs, kAfter>()};
}

}  // namespace PM_SCOPE
