#include "cpu/kernels/entry_points.h"
#include "cpu/runtime.h"

namespace pm::cpu::PM_ISA {
namespace {

template <class Args>
size_t size_workspace(const Args* args) {
  return workspace_bytes(*args);
}

template <class Args>
const char* run_guarded(const Args* args, void* workspace, void*) {
  try {
    run(*args, workspace);
    return nullptr;
  } catch (...) {
    return describe_exception();
  }
}

template <class Args>
constexpr Kernel<Args> kKernel{size_workspace<Args>, run_guarded<Args>};

}  // namespace

extern const Backend kBackend;
constexpr Backend kBackend{
    /*narrow_activations=*/false,
    packed_bytes,
    kKernel<PackArgs>,
    kKernel<MatmulArgs>,
    kKernel<RmsNormArgs>,
    kKernel<EmbeddingArgs>,
    kKernel<RouteArgs>,
    kKernel<DispatchArgs>,
    kKernel<CombineArgs>,
    kKernel<FusedMoeArgs>,
    kKernel<RopeTableArgs>,
    kKernel<PagedAttentionArgs>,
    kKernel<AttentionArgs>,
    kKernel<SampleArgs>,
};

}  // namespace pm::cpu::PM_ISA
