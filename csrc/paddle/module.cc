// The Python module: direct calls of the ops for eager mode, recordings, and CPU settings.
#include "cpu/backend.h"
#include "python.h"
#include "recording.h"
#include "registry.h"

namespace pm::binding {
namespace {

bool convert(py::handle given, Tensor* value) {
  if (!paddle::pybind::PyCheckTensor(given.ptr())) return false;
  *value = paddle::pybind::CastPyArg2Tensor(given.ptr(), 0);
  return true;
}

bool convert(py::handle given, OptionalTensor* value) {
  if (given.is_none()) return true;
  *value = Tensor();
  return convert(given, &**value);
}

template <class Scalar>
bool convert(py::handle given, Scalar* value) {
  py::detail::make_caster<Scalar> caster;
  if (!caster.load(given, /*convert=*/std::is_same_v<Scalar, float>)) return false;
  *value = py::detail::cast_op<Scalar>(caster);
  return true;
}

bool needs_gradient(py::handle given) {
  static const py::handle name = PyUnicode_InternFromString("stop_gradient");
  return paddle::pybind::PyCheckTensor(given.ptr()) && !given.attr(name).cast<bool>();
}

// Paddle would mark a registered op's outputs as needing gradients even under no_grad.
bool is_grad_enabled() {
  return py::module_::import("paddle").attr("is_grad_enabled")().cast<bool>();
}

// Of the alternatives of Argument.
constexpr const char* kTypeNames[] = {
    "a paddle.Tensor", "a paddle.Tensor or None", "a bool", "an integer", "a number", "a string"};

// Returns the outputs, or None without running if an input needs a gradient: only the registered op
// takes part in autograd.
py::object call_eagerly(const Op& op, const py::args& given) {
  if (given.size() != op.parameters.size())
    throw py::type_error(op.name + ": wrong argument count");
  std::vector<Argument> arguments;
  arguments.reserve(given.size());
  bool differentiable = false;
  for (const auto& [name, example] : op.parameters) {
    const py::handle value = PyTuple_GET_ITEM(given.ptr(), arguments.size());
    arguments.push_back(example);
    if (!std::visit([&](auto& slot) { return convert(value, &slot); }, arguments.back())) {
      throw py::type_error(op.name + ": " + name + " must be " + kTypeNames[example.index()] +
                           ", got " + Py_TYPE(value.ptr())->tp_name);
    }
    differentiable |= needs_gradient(value);
  }
  if (differentiable && !Recording::active() && is_grad_enabled()) return py::none();
  Tensors outputs;
  without_gil([&] { outputs = op.call(arguments); });
  py::list list(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    PyList_SET_ITEM(list.ptr(), i, paddle::pybind::ToPyObject(outputs[i]));
  }
  return std::move(list);
}

// In C++, as Ctrl-C could keep a `finally` in Python from putting back what was active.
py::object call_recording_into(Recording* recording, const py::function& function) {
  Recording* before = std::exchange(Recording::active(), recording);
  PyObject* result = PyObject_CallNoArgs(function.ptr());
  Recording::active() = before;
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

py::object record(Recording& recording, const py::function& function) {
  if (Recording::active()) throw std::runtime_error("recordings cannot be nested");
  return call_recording_into(&recording, function);
}

void interrupt(Recording& recording, const py::function& function) {
  recording.cut();
  call_recording_into(nullptr, function);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::dict parameters;
  module.attr("PARAMETERS") = parameters;
  for (const Op& op : all_ops()) {
    py::list list;
    for (const auto& [name, example] : op.parameters) {
      list.append(py::make_tuple(name, kTypeNames[example.index()]));
    }
    parameters[op.name.c_str()] = list;
    module.def(op.name.c_str(), [&op](const py::args& given) { return call_eagerly(op, given); });
  }
  module.attr("CACHE_BLOCK_TOKENS") = kCacheBlockTokens;
  define_device_functions(module);
  py::class_<Recording>(module, "Recording", py::module_local(), py::dynamic_attr())
      .def(py::init<const Recording*>())
      .def_static(
          "active", [] { return Recording::active(); }, py::return_value_policy::reference)
      .def("record", record)
      .def("interrupt", interrupt)
      .def("borrow", &Recording::borrow)
      .def("capture", &Recording::capture)
      .def("replay", [](const Recording& recording, size_t stretch) {
        without_gil([&] { recording.replay(stretch); });
      });
  module.def("available_isas", cpu::available_isas);
  module.def("current_isa", cpu::current_isa);
  module.def("select_isa", cpu::select_isa);
  module.def("thread_count", cpu::thread_count);
  module.def("set_thread_count", cpu::set_thread_count);
}

}  // namespace pm::binding
