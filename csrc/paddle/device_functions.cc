// What paddle_moe.ops.device asks for. A back end is found by a tensor on its device.
#include "call.h"
#include "python.h"

namespace pm::binding {
namespace {

size_t packed_bytes(const Tensor& on_device, const std::string& format, int64_t outputs,
                    int64_t inputs) {
  Call call("pack", "weight", on_device);
  call.require(outputs > 0 && inputs > 0 && outputs <= kMaxDim && inputs <= kMaxDim,
               "each side of weight must be 1 to ", kMaxDim, ", got ", describe({outputs, inputs}));
  const size_t bytes = call.backend().packed_bytes(call.weight_format(format), outputs, inputs);
  call.require(bytes > 0, "quant_type ", format,
               " is for CPU only; the nearest on a GPU is weight_only_int", format.back());
  return bytes;
}

bool has_runtime(const Tensor& on_device) { return open_device(on_device).backend->runtime; }

const DeviceRuntime& runtime_of(const Call& call) {
  call.require(call.backend().runtime, "the tensor is not on a GPU");
  return *call.backend().runtime;
}

std::string describe_device(const Tensor& on_device) {
  char text[256];
  Device::check(runtime_of(Call("describe", "tensor", on_device)).describe(text, sizeof text));
  return text;
}

size_t free_bytes(const Tensor& on_device) {
  size_t bytes = 0;
  Device::check(runtime_of(Call("free_bytes", "tensor", on_device)).free_bytes(&bytes));
  return bytes;
}

void upload(const Tensor& target, const py::buffer& source) {
  Call call("upload", "target", target);
  const py::buffer_info host = source.request();
  const size_t bytes = target.numel() * phi::SizeOf(target.dtype());
  call.require(host.ndim == 1 && host.strides[0] == 1 && size_t(host.size) == bytes,
               "the source must be the target's ", bytes, " bytes");
  if (bytes == 0) return;
  void* to = call.in_place("target", target);
  without_gil([&] { Device::check(runtime_of(call).upload(to, host.ptr, bytes, call.stream())); });
}

// Paddle's own ways to do this leak a list on each call, and a step makes several.
py::object share_bytes(const py::buffer& bytes, const Shape& shape, const std::string& dtype) {
  const std::shared_ptr<py::buffer_info> host(new py::buffer_info(bytes.request()),
                                              [](py::buffer_info* info) {
                                                if (!Py_IsInitialized()) return;
                                                const py::gil_scoped_acquire gil;
                                                delete info;
                                              });
  const Memory memory(new phi::Allocation(host->ptr, host->size, phi::CPUPlace()),
                      [host](phi::Allocation* allocation) { delete allocation; });
  for (DataType type : {DataType::INT32, DataType::FLOAT32, DataType::INT64, DataType::FLOAT16,
                        DataType::BFLOAT16, DataType::UINT8, DataType::INT8, DataType::FLOAT64}) {
    if (dtype != phi::DataTypeToString(type)) continue;
    const Tensor tensor = tensor_over(memory, shape, type);
    if (host->ndim != 1 || host->itemsize != 1 ||
        size_t(host->size) != tensor.numel() * phi::SizeOf(type))
      break;
    return py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(tensor));
  }
  throw std::invalid_argument("cannot make a " + dtype + " tensor of shape " + describe(shape));
}

void synchronize(const Tensor& on_device) {
  const Call call("synchronize", "tensor", on_device);
  without_gil([&] { Device::check(runtime_of(call).synchronize(call.stream())); });
}

}  // namespace

void define_device_functions(py::module_& module) {
#ifdef PM_HAS_GPU
  module.attr("NO_GPU_KERNELS") = py::none();
#else
  module.attr("NO_GPU_KERNELS") = kNoGpuKernels;
#endif
  module.def("packed_bytes", packed_bytes);
  module.def("has_runtime", has_runtime);
  module.def("describe_device", describe_device);
  module.def("free_bytes", free_bytes);
  module.def("share_bytes", share_bytes);
  module.def("upload", upload);
  module.def("synchronize", synchronize);
  module.def("override_cpu_backend", override_cpu_backend);
}

}  // namespace pm::binding
