// Makes the communicators that paddle_moe.parallel asks for. Each function returns one's number.
#include "collectives/registry.h"
#include "collectives/shared_memory.h"
#include "common/backend_table.h"
#include "device.h"
#include "python.h"

namespace pm::binding {
namespace {

// Runs Python code from inside a launch. Its exception is left pending for without_gil to raise.
template <class Work>
void with_gil(const Work& work) {
  const py::gil_scoped_acquire gil;
  try {
    work();
  } catch (py::error_already_set& error) {
    error.restore();
    fail("a transport failed");
  }
}

void check_rank(int32_t rank, int32_t size) {
  require(rank >= 0 && rank < size, "there is no rank ", rank, " among ", size);
}

// Hands each collective to a transport that Python drives: MPI or gloo. A GPU's tensors go through
// host memory, so the host waits for them and a graph cannot hold the collective.
class Relay : public Communicator {
 public:
  Relay(py::object transfer, int32_t rank, int32_t size, const DeviceRuntime* runtime)
      : Communicator{rank, size, run_collective},
        transfer_(std::move(transfer)),
        runtime_(runtime) {}

 private:
  static const char* run_collective(const CollectiveArgs* a, void* stream) {
    return catch_errors([&] {
      auto& self = static_cast<Relay&>(*a->communicator);
      for (int i = 0; i < a->count; ++i) self.run_transfer(*a, a->transfers[i], stream);
    });
  }

  void run_transfer(const CollectiveArgs& a, const Transfer& t, void* stream) {
    int64_t in_bytes = t.bytes, out_bytes = t.bytes;
    if (a.kind == Collective::kReduceScatter) in_bytes *= size;
    if (a.kind == Collective::kAllGather) in_bytes = t.given_bytes, out_bytes *= size;
    for (int peer = 0; a.sent && peer < size; ++peer)
      in_bytes += a.sent[peer], out_bytes += a.received[peer];
    if (!runtime_) return call(a, t.in, in_bytes, t.out, out_bytes);
    in_.resize(in_bytes);
    out_.resize(out_bytes);
    if (in_bytes > 0) Device::check(runtime_->download(in_.data(), t.in, in_bytes, stream));
    call(a, in_.data(), in_bytes, out_.data(), out_bytes);
    if (out_bytes > 0) Device::check(runtime_->upload(t.out, out_.data(), out_bytes, stream));
  }

  void call(const CollectiveArgs& a, const void* in, int64_t in_bytes, void* out,
            int64_t out_bytes) const {
    constexpr const char* kKinds[] = {"all_reduce", "reduce_scatter", "all_gather", "all_to_all"};
    with_gil([&] {
      const auto view = [](const void* data, int64_t bytes) {
        static char nothing;
        return py::memoryview::from_memory(data ? const_cast<void*>(data) : &nothing, bytes);
      };
      py::list sent, received;
      for (int peer = 0; a.sent && peer < size; ++peer) {
        sent.append(a.sent[peer]);
        received.append(a.received[peer]);
      }
      transfer_(kKinds[int(a.kind)], type_name(ScalarType(a.dtype)), view(in, in_bytes),
                view(out, out_bytes), sent, received);
    });
  }

  py::object transfer_;
  const DeviceRuntime* runtime_;
  std::vector<char> in_, out_;
};

int64_t connect_relay(const Tensor& on_device, py::object transfer, int32_t rank, int32_t size) {
  check_rank(rank, size);
  const DeviceRuntime* runtime = open_device(on_device).backend->runtime;
  return add_communicator(new Relay(std::move(transfer), rank, size, runtime), runtime);
}

int64_t connect_shared_memory(const py::buffer& memory, int32_t rank, int32_t size,
                              const py::function& wait_until) {
  check_rank(rank, size);
  auto mapped = std::make_shared<py::buffer_info>(memory.request(/*writable=*/true));
  require(size_t(mapped->size) == shared_memory_bytes(size) && uintptr_t(mapped->ptr) % 4096 == 0,
          "the memory must be a mapping of ", shared_memory_bytes(size), " bytes");
  // The communicator keeps this function, and so the mapping.
  const auto slow_wait = [mapped, wait_until](const std::function<bool()>& is_ready) {
    with_gil([&] { wait_until(py::cpp_function([&] { return is_ready(); })); });
  };
  return add_communicator(new_shared_memory_communicator(mapped->ptr, rank, size, slow_wait),
                          nullptr);
}

const DeviceRuntime& gpu_runtime(const Tensor& on_device) {
  const DeviceRuntime* runtime = open_device(on_device).backend->runtime;
  require(runtime, "NCCL needs a GPU");
  return *runtime;
}

// Returns a new communicator's id, or if none is wanted, zeros.
py::bytes load_nccl(const Tensor& on_device, const std::string& path, bool wants_id) {
  char id[kUniqueIdBytes] = {};
  const DeviceRuntime& runtime = gpu_runtime(on_device);
  without_gil([&] { Device::check(runtime.load_nccl(path.c_str(), wants_id ? id : nullptr)); });
  return py::bytes(id, sizeof id);
}

int64_t connect_nccl(const Tensor& on_device, const std::string& id, int32_t rank, int32_t size) {
  check_rank(rank, size);
  require(id.size() == kUniqueIdBytes, "a unique id has ", kUniqueIdBytes, " bytes");
  const DeviceRuntime& runtime = gpu_runtime(on_device);
  Communicator* communicator = nullptr;
  without_gil([&] { Device::check(runtime.connect(id.data(), rank, size, &communicator)); });
  return add_communicator(communicator, &runtime);
}

// An all-gather of a few integers from the host, which needs no tensors.
py::list share_integers(int64_t number, const std::vector<int64_t>& own) {
  require(!own.empty(), "there is nothing to share");
  Communicator* communicator = find_communicator(number, nullptr);
  std::vector<int64_t> all(own.size() * communicator->size);
  const int64_t bytes = own.size() * sizeof own[0];
  const CollectiveArgs args{communicator,
                            Collective::kAllGather,
                            {},
                            1,
                            {{own.data(), all.data(), bytes, bytes}},
                            {},
                            {}};
  without_gil([&] { Device::check(communicator->run(&args, nullptr)); });
  py::list by_rank;
  for (auto first = all.begin(); first != all.end(); first += own.size())
    by_rank.append(std::vector<int64_t>(first, first + own.size()));
  return by_rank;
}

}  // namespace

void define_communicators(py::module_& module) {
  module.def("shared_memory_bytes", shared_memory_bytes);
  module.def("connect_shared_memory", connect_shared_memory);
  module.def("connect_relay", connect_relay);
  module.def("load_nccl", load_nccl);
  module.def("connect_nccl", connect_nccl);
  module.def("share_integers", share_integers);
}

}  // namespace pm::binding
