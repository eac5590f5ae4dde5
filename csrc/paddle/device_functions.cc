// The functions behind paddle_moe.ops.device. Each finds its back end from a tensor on the device.
#include <set>

#include "buffer_pool.h"
#include "cpu/backend.h"
#include "paddle_call.h"
#include "python.h"

namespace pm::binding {
namespace {

size_t packed_bytes(const Tensor& on_device, const std::string& format, int64_t outputs,
                    int64_t inputs) {
  return packed_matrix_bytes(*open_device(on_device).backend, format, outputs, inputs);
}

size_t cpu_packed_bytes(const std::string& format, int64_t outputs, int64_t inputs) {
  return packed_matrix_bytes(cpu::backend(), format, outputs, inputs);
}

bool has_runtime(const Tensor& on_device) { return open_device(on_device).backend->runtime; }

const DeviceRuntime& runtime_of(const Device& device) {
  require(device.backend->runtime, "the tensor is not on a GPU");
  return *device.backend->runtime;
}

std::string describe_device(const Tensor& on_device) {
  char text[256];
  Device::check(runtime_of(open_device(on_device)).describe(text, sizeof text));
  return text;
}

std::string list_variants(const Tensor& on_device) {
  char text[1024];
  Device::check(runtime_of(open_device(on_device)).list_variants(text, sizeof text));
  return text;
}

void choose_variants(const Tensor& on_device, const std::string& names) {
  Device::check(runtime_of(open_device(on_device)).choose_variants(names.c_str()));
}

size_t free_bytes(const Tensor& on_device) {
  size_t bytes = 0;
  Device::check(runtime_of(open_device(on_device)).free_bytes(&bytes));
  return bytes;
}

void upload(const Tensor& target, const py::buffer& source) {
  const TensorView to = view_of("upload: target", target);
  const py::buffer_info host = source.request();
  const size_t bytes = target.numel() * phi::SizeOf(target.dtype());
  require(host.ndim == 1 && host.strides[0] == 1 && size_t(host.size) == bytes,
          "upload: the source must be the target's ", bytes, " bytes");
  if (bytes == 0) return;
  require(to.contiguous, "upload: target must be contiguous");
  const Device device = open_device(target);
  without_gil(
      [&] { Device::check(runtime_of(device).upload(to.data, host.ptr, bytes, device.stream)); });
}

// Copies host tensors into one new buffer with one asynchronous copy, and returns views of it.
py::list upload_together(const Tensor& on_device, const Tensors& sources) {
  constexpr size_t kAlignment = 16;
  std::string staged;
  std::vector<size_t> offsets;
  for (const Tensor& source : sources) {
    const TensorView from = view_of("upload: source", source);
    require(source.is_cpu() && from.contiguous && from.data,
            "upload: each source must be on the host, contiguous and not empty");
    offsets.push_back(staged.size());
    staged.append(static_cast<const char*>(from.data),
                  source.numel() * phi::SizeOf(source.dtype()));
    staged.append(-staged.size() % kAlignment, 0);
  }
  offsets.push_back(staged.size());
  py::list views;
  if (sources.empty()) return views;
  const Device device = open_device(on_device);
  Tensor buffer = allocate_tensor({int64_t(staged.size())}, DataType::UINT8, on_device.place());
  char* start = static_cast<char*>(buffer.data());
  without_gil([&] {
    Device::check(runtime_of(device).upload(start, staged.data(), staged.size(), device.stream));
  });
  for (size_t i = 0; i < sources.size(); ++i) {
    const Memory part(
        new phi::Allocation(start + offsets[i], offsets[i + 1] - offsets[i], buffer.place()),
        [buffer](phi::Allocation* allocation) { delete allocation; });
    const Tensor view = tensor_over(part, sources[i].shape(), sources[i].dtype());
    views.append(py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(view)));
  }
  return views;
}

// Wraps a buffer in a tensor. Paddle's own functions for this leak a list on every call.
py::object share_bytes(const py::buffer& bytes, const Shape& shape, const std::string& dtype) {
  const std::shared_ptr<py::buffer_info> host(new py::buffer_info(bytes.request()),
                                              [](py::buffer_info* info) {
                                                if (!Py_IsInitialized()) return;
                                                const py::gil_scoped_acquire gil;
                                                delete info;
                                              });
  const Memory memory(new phi::Allocation(host->ptr, host->size, phi::CPUPlace()),
                      [host](phi::Allocation* allocation) { delete allocation; });
  const Tensor tensor = tensor_over(memory, shape, paddle_type(scalar_type(dtype)));
  require(scalar_type(dtype) != kOther && host->ndim == 1 && host->itemsize == 1 &&
              size_t(host->size) == tensor.numel() * phi::SizeOf(tensor.dtype()),
          "cannot make a ", dtype, " tensor of shape ",
          TensorView{nullptr, nullptr, shape.data(), int(shape.size())});
  return py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(tensor));
}

void synchronize(const Tensor& on_device) {
  const Device device = open_device(on_device);
  without_gil([&] { Device::check(runtime_of(device).synchronize(device.stream)); });
}

}  // namespace

void prepare_device(const Tensor& on_device) {
  static std::set<int> prepared;  // the GIL guards it
  if (!on_device.initialized() || on_device.is_cpu()) return;
  const int card = on_device.place().GetDeviceId();
  if (prepared.count(card)) return;
  py::module_::import("paddle_moe.ops.tuning.choice")
      .attr("choose_variants")(
          py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(on_device)), card);
  prepared.insert(card);
}

void define_device_functions(py::module_& module) {
  module.attr("NO_GPU_KERNELS") = has_gpu_kernels() ? py::none() : py::cast(kNoGpuKernels);
  module.def("packed_bytes", packed_bytes);
  module.def("cpu_packed_bytes", cpu_packed_bytes);
  module.def("has_runtime", has_runtime);
  module.def("describe_device", describe_device);
  module.def("prepare_device", prepare_device);
  module.def("list_variants", list_variants);
  module.def("choose_variants", choose_variants);
  module.def("free_bytes", free_bytes);
  module.def("share_bytes", share_bytes);
  module.def("upload", upload);
  module.def("upload_together", upload_together);
  module.def("synchronize", synchronize);
  module.def("override_cpu_backend", override_cpu_backend);
}

}  // namespace pm::binding
