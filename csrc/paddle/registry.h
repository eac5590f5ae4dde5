// Makes one C++ function both a registered Paddle custom op and a direct call for eager mode.
#pragma once

#include <stdexcept>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "paddle_api.h"

namespace pm::binding {

using Argument = std::variant<Tensor, OptionalTensor, bool, int64_t, float, std::string>;
using Shapes = std::vector<Shape>;
using DataTypes = std::vector<DataType>;
using Attributes = std::vector<paddle::any>;

struct Op {
  std::string name;
  // Tensors, then attributes. Each holds a value of its parameter's type.
  std::vector<std::pair<std::string, Argument>> parameters;
  Tensors (*call)(const std::vector<Argument>& arguments);
};

const std::vector<Op>& all_ops();

// Runs a registered op's function, outside autograd.
Tensors call_op(const std::string& name, const std::vector<Argument>& arguments);

// A backward function takes the op's tensors, the gradients of its first `outputs` outputs and its
// attributes. It returns the gradients of `inputs`.
struct Gradient {
  paddle::KernelFunc kernel;
  std::vector<std::string> inputs;
  size_t outputs = 1;
};

// That of an op, or null.
const Gradient* find_gradient(const std::string& name);

struct OpSignature {
  const char* name;
  std::vector<const char*> parameters;
  std::vector<std::string> outputs;
  // Inputs that the op writes to. Graphs see each as one more output, after the others.
  std::vector<std::string> in_place = {};
  // Whether a gradient could be asked of the first output.
  bool has_float_result = true;
};

// In a graph an unknown size is -1, and an absent optional input has an empty shape.
using InferShapes = Shapes (*)(const Shapes& inputs, const Attributes& attributes);
using InferTypes = DataTypes (*)(const DataTypes& inputs, const Attributes& attributes);

void register_op(const OpSignature& signature, Op op, paddle::KernelFunc kernel,
                 paddle::InferShapeFunc infer_shapes, paddle::InferDtypeFunc infer_types);

// Paddle reports any other exception as an unknown error.
[[noreturn]] void throw_as_paddle_error(const std::invalid_argument& error);

// The types of most ops: one output like the first input.
inline DataTypes like_first_input(const DataTypes& inputs, const Attributes&) {
  return {inputs[0]};
}

// For an op that only writes in place.
inline Shapes no_shapes(const Shapes&, const Attributes&) { return {}; }
inline DataTypes no_types(const DataTypes&, const Attributes&) { return {}; }

inline Shapes shape_of_first_input(const Shapes& inputs, const Attributes&) { return {inputs[0]}; }

template <auto kFunction>
struct GraphKernel;

template <class... Parameters, Tensors (*kFunction)(Parameters...)>
struct GraphKernel<kFunction> {
  static Tensors call(Parameters... arguments) {
    try {
      return kFunction(arguments...);
    } catch (const std::invalid_argument& error) {
      throw_as_paddle_error(error);
    }
  }

  static paddle::KernelFunc kernel() { return PD_KERNEL(call); }
};

template <auto kFunction, InferShapes kShapes, InferTypes kTypes = like_first_input>
struct Registration;

template <class... Parameters, Tensors (*kFunction)(Parameters...), InferShapes kShapes,
          InferTypes kTypes>
struct Registration<kFunction, kShapes, kTypes> {
  explicit Registration(const OpSignature& signature) {
    static_assert(sizeof...(Parameters) > 0);
    Op op{signature.name, {}, [](const std::vector<Argument>& arguments) {
            return call(arguments, std::index_sequence_for<Parameters...>{});
          }};
    size_t i = 0;
    (op.parameters.emplace_back(signature.parameters.at(i++),
                                Argument(std::in_place_type<std::decay_t<Parameters>>)),
     ...);
    register_op(
        signature, std::move(op), GraphKernel<kFunction>::kernel(),
        [](const Shapes& inputs, const std::vector<Shapes>&, const Attributes& attributes) {
          return kShapes(inputs, attributes);
        },
        [](const DataTypes& inputs, const std::vector<DataTypes>&, const Attributes& attributes) {
          return kTypes(inputs, attributes);
        });
  }

  template <size_t... kIndex>
  static Tensors call(const std::vector<Argument>& arguments, std::index_sequence<kIndex...>) {
    return kFunction(std::get<std::decay_t<Parameters>>(arguments[kIndex])...);
  }
};

// For shape inference, which runs before any check: -1 where there is no such axis.
inline int64_t size_of(const Shape& shape, int axis) {
  const int rank = shape.size();
  return axis < -rank || axis >= rank ? -1 : shape[axis < 0 ? axis + rank : axis];
}

// The outputs of a weight whose attributes (format, outputs, inputs) start at `first`.
inline int64_t weight_outputs(const Shape& weight, const Attributes& attributes, int first) {
  return paddle::any_cast<std::string>(attributes[first]) == "plain"
             ? size_of(weight, -2)
             : paddle::any_cast<int64_t>(attributes[first + 1]);
}

}  // namespace pm::binding
