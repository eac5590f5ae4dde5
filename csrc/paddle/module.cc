// The Python module: direct calls of the ops for eager mode, recordings, and CPU settings.
#include <algorithm>

#include "cpu/backend.h"
#include "graph_ops.h"
#include "python.h"
#include "recording.h"
#include "symbolic_shapes.h"

namespace pm::binding {
namespace {

template <class Scalar>
bool convert(py::handle given, Scalar* value) {
  py::detail::make_caster<Scalar> caster;
  if (!caster.load(given, /*convert=*/std::is_same_v<Scalar, float>)) return false;
  *value = py::detail::cast_op<Scalar>(caster);
  return true;
}

bool convert(py::handle, TensorView*) { return true; }

// Checks an argument's type, and stores it if it is an option. An option must not be a tensor, even
// one that converts to a number: it would silently get no gradient.
void read_argument(Arguments& arguments, size_t index, py::handle given) {
  constexpr const char* kTypes[] = {"a paddle.Tensor", "a bool", "an integer", "a number",
                                    "a string"};
  const Parameter& parameter = arguments.op->parameters[index];
  if (paddle::pybind::PyCheckTensor(given.ptr()) != parameter.is_tensor() ||
      !std::visit([&](auto& slot) { return convert(given, &slot); }, arguments.values[index])) {
    throw py::type_error(arguments.op->name + ": " + parameter.name + " must be " +
                         kTypes[parameter.default_value.index()] + ", got " +
                         Py_TYPE(given.ptr())->tp_name);
  }
}

bool needs_gradient(py::handle given) {
  static const py::handle name = PyUnicode_InternFromString("stop_gradient");
  return !given.attr(name).cast<bool>();
}

// Paddle would mark a registered op's outputs as needing gradients even under no_grad.
bool is_grad_enabled() {
  return py::module_::import("paddle").attr("is_grad_enabled")().cast<bool>();
}

bool share_a_place(const Tensors& tensors) {
  return !tensors[0].initialized() ||
         std::all_of(tensors.begin(), tensors.end(), [&](const Tensor& tensor) {
           return !tensor.initialized() || tensor.numel() == 0 ||
                  tensor.place() == tensors[0].place();
         });
}

// Returns the outputs. If an input needs a gradient it runs nothing and returns None, because only
// the op that is registered with Paddle takes part in autograd.
py::object call_eagerly(const Op& op, const py::args& given) {
  require(given.size() == op.parameters.size(), op.name, ": wrong argument count");
  Arguments arguments(op);
  // The tensors are copied, as another thread may change them once the GIL is released.
  Tensors tensors;
  tensors.reserve(given.size());
  bool differentiable = false;
  for (size_t i = 0; i < given.size(); ++i) {
    const Parameter& parameter = op.parameters[i];
    const py::handle value = PyTuple_GET_ITEM(given.ptr(), i);
    if (parameter.is_optional && value.is_none()) continue;
    read_argument(arguments, i, value);
    if (!parameter.is_tensor()) continue;
    arguments.values[i] =
        handle_of(tensors.emplace_back(paddle::pybind::CastPyArg2Tensor(value.ptr(), 0)));
    differentiable |= needs_gradient(value);
  }
  prepare_device(tensors[0]);
  // The registered op would move a tensor from the CPU on every call, where run_op refuses it.
  if (differentiable && !op.is_eager_only && !Recording::active() && share_a_place(tensors) &&
      is_grad_enabled())
    return py::none();
  Tensors outputs;
  without_gil([&] { outputs = run_op(std::move(arguments)); });
  py::list list(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    PyList_SET_ITEM(list.ptr(), i, paddle::pybind::ToPyObject(outputs[i]));
  }
  return std::move(list);
}

// Returns the name of the Paddle op that takes a call, the call's attribute, and the index in
// `given` of each of its inputs. The caller checks those inputs, which may belong to a graph.
py::tuple describe_call(const std::string& op_name, const py::args& given) {
  const Op& op = Op::named(op_name);
  require(given.size() == op.parameters.size(), op.name, ": wrong argument count");
  DescribedCall call{Arguments(op), op.required_tensors};
  for (size_t i = 0; i < given.size(); ++i) {
    if (!op.parameters[i].is_tensor()) read_argument(call.arguments, i, given[i]);
    if (op.parameters[i].is_optional && !given[i].is_none()) call.inputs.push_back(i);
  }
  return py::make_tuple(graph_op_name(call), format_call(call), call.inputs);
}

// This is in C++ because Ctrl-C could stop a Python `finally` from restoring the active recording.
py::object record(Recording& recording, const py::function& function) {
  if (Recording::active()) throw std::runtime_error("recordings cannot be nested");
  Recording::active() = &recording;
  PyObject* result = PyObject_CallNoArgs(function.ptr());
  Recording::active() = nullptr;
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  declare_released_ops();
  for (const Op* op : Op::all()) {
    module.def(op->name.c_str(), [op](const py::args& given) { return call_eagerly(*op, given); });
  }
  module.def("declare_graph_ops", declare_graph_ops);
  module.def("attach_symbolic_shapes", attach_symbolic_shapes);
  module.def("describe_call", describe_call);
  module.attr("CACHE_BLOCK_TOKENS") = kCacheBlockTokens;
  define_device_functions(module);
  define_communicators(module);
  py::class_<Recording>(module, "Recording", py::module_local())
      .def(py::init<const Recording*>())
      .def("record", record)
      .def("borrow", &Recording::borrow)
      .def("capture", [](Recording& recording) { without_gil([&] { recording.capture(); }); })
      .def("discard_graph", &Recording::discard_graph)
      .def("replay", [](const Recording& recording) { without_gil([&] { recording.replay(); }); });
  module.def("available_isas", cpu::available_isas);
  module.def("current_isa", cpu::current_isa);
  module.def("select_isa", cpu::select_isa);
  module.def("thread_count", cpu::thread_count);
  module.def("set_thread_count", cpu::set_thread_count);
}

}  // namespace pm::binding
