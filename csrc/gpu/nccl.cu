// Collectives through NCCL or RCCL. They are enqueued on the caller's stream, as kernels are, so
// the host never waits for them and a graph can hold them.
#include <dlfcn.h>

#include <memory>

#include "common/backend_table.h"
#include "gpu/launch.h"
#include "gpu/nccl.h"

namespace pm::gpu::nccl {
namespace {

// It is never unloaded, as communicators and their threads last as long as the process.
Library loaded{};

struct NcclCommunicator : Communicator {
  Library library;
  Comm comm;

  void check(Result result, const char* action) const {
    if (result != kSuccess)
      fail("NCCL's %s failed: %s (NCCL_DEBUG=WARN says more)", action,
           library.GetErrorString(result));
  }

  // Calls in one group become one kernel. The group is ended even if one of them fails.
  template <class Calls>
  void grouped(const char* action, const Calls& calls) const {
    check(library.GroupStart(), action);
    const Result result = calls(), ended = library.GroupEnd();
    check(result != kSuccess ? result : ended, action);
  }

  void sum(const CollectiveArgs& a, void* stream) const {
    const Transfer& t = a.transfers[0];
    const DataType type = a.dtype == DType::kFloat32   ? kFloat32
                          : a.dtype == DType::kFloat16 ? kFloat16
                                                       : kBFloat16;
    const bool scatters = a.kind == Collective::kReduceScatter;
    check((scatters ? library.ReduceScatter : library.AllReduce)(
              t.in, t.out, t.bytes / element_bytes(a.dtype), type, kSum, comm, stream),
          scatters ? "reduce-scatter" : "all-reduce");
  }

  void all_gather(CollectiveArgs a, void* stream) const {
    // NCCL would read past the end of a short input, so that is gathered in place instead.
    for (int i = 0; i < a.count; ++i) {
      Transfer& t = a.transfers[i];
      if (t.given_bytes == t.bytes) continue;
      char* own = static_cast<char*>(t.out) + rank * t.bytes;
      if (t.given_bytes > 0) {
        gpu::check(
            PM_RUNTIME(MemcpyAsync)(own, t.in, t.given_bytes, PM_RUNTIME(MemcpyDeviceToDevice),
                                    static_cast<Stream>(stream)),
            "a copy within the GPU");
      }
      t.in = own;
    }
    grouped("all-gather", [&] {
      Result result = kSuccess;
      for (int i = 0; i < a.count && result == kSuccess; ++i) {
        const Transfer& t = a.transfers[i];
        result = library.AllGather(t.in, t.out, t.bytes, kInt8, comm, stream);
      }
      return result;
    });
  }

  void all_to_all(const CollectiveArgs& a, void* stream) const {
    const char* in = static_cast<const char*>(a.transfers[0].in);
    char* out = static_cast<char*>(a.transfers[0].out);
    grouped("all-to-all", [&] {
      Result result = kSuccess;
      for (int peer = 0; peer < size && result == kSuccess; ++peer) {
        if (a.sent[peer] > 0) result = library.Send(in, a.sent[peer], kInt8, peer, comm, stream);
        if (a.received[peer] > 0 && result == kSuccess)
          result = library.Recv(out, a.received[peer], kInt8, peer, comm, stream);
        in += a.sent[peer];
        out += a.received[peer];
      }
      return result;
    });
  }
};

const char* run_collective(const CollectiveArgs* a, void* stream) {
  return catch_errors([&] {
    const auto& communicator = static_cast<const NcclCommunicator&>(*a->communicator);
    if (a->kind == Collective::kAllGather) return communicator.all_gather(*a, stream);
    if (a->kind == Collective::kAllToAll) return communicator.all_to_all(*a, stream);
    communicator.sum(*a, stream);
  });
}

}  // namespace

const char* load(const char* path, char* unique_id) {
  return catch_errors([&] {
    void* handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!handle) fail("%s", dlerror());
    NcclCommunicator probe{};
#define PM_FIND(name, ...)                                                                     \
  probe.library.name = reinterpret_cast<decltype(Library::name)>(dlsym(handle, "nccl" #name)); \
  if (!probe.library.name) fail("%s has no nccl" #name, path);
    PM_FOR_EACH_NCCL_FUNCTION(PM_FIND)
#undef PM_FIND
    loaded = probe.library;
    if (!unique_id) return;
    UniqueId id{};
    probe.check(loaded.GetUniqueId(&id), "start");
    std::memcpy(unique_id, id.bytes, sizeof id);
  });
}

const char* connect(const char* unique_id, int32_t rank, int32_t size, Communicator** result) {
  return catch_errors([&] {
    if (!loaded.CommInitRank) fail("NCCL has not been loaded");
    UniqueId id;
    std::memcpy(id.bytes, unique_id, sizeof id);
    std::unique_ptr<NcclCommunicator> made(
        new NcclCommunicator{{rank, size, run_collective}, loaded, nullptr});
    made->check(made->library.CommInitRank(&made->comm, size, id, rank), "connection");
    *result = made.release();
  });
}

}  // namespace pm::gpu::nccl
