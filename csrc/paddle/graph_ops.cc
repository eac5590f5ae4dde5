#include "graph_ops.h"

#include <algorithm>
#include <iterator>
#include <set>

#include "paddle/common/enforce.h"
#include "paddle/common/errors.h"
#include "released_ops.h"

namespace pm::binding {
namespace {

using Names = std::vector<std::string>;
using Attributes = std::vector<paddle::any>;
using Context = paddle::CustomOpKernelContext;

// The inputs and attributes of one Paddle op.
struct Signature {
  DescribedCall call;
  Names inputs, attributes;
  std::vector<size_t> options;  // in a released op, the parameter that each attribute sets
};

std::vector<Signature> released_signatures;

// Paddle passes its callbacks no user data, so each released op has its own instances of them,
// whose template argument is its index in kReleasedOps. All current ops share those of kCurrent.
constexpr int kCurrent = -1;

DescribedCall decode(int released, const Attributes& attributes) {
  if (released == kCurrent) return parse_call(paddle::any_cast<const Names&>(attributes.at(0)));
  const Signature& signature = released_signatures[released];
  DescribedCall call = signature.call;
  for (size_t i = 0; i < attributes.size(); ++i) {
    Value& value = call.arguments.values[signature.options[i]];
    if (auto* flag = paddle::any_cast<bool>(&attributes[i])) value = *flag;
    if (auto* integer = paddle::any_cast<int64_t>(&attributes[i])) value = *integer;
    if (auto* number = paddle::any_cast<float>(&attributes[i])) value = *number;
    if (auto* text = paddle::any_cast<std::string>(&attributes[i])) value = std::string_view(*text);
  }
  return call;
}

// Infers a call's outputs without shapes or types, from which of its tensors are given.
OutputSpecs placeholder_outputs(DescribedCall call) {
  for (size_t index : call.inputs) call.arguments.values[index] = TensorView{&call};
  return call.arguments.op->infer(call.arguments);
}

// Paddle would report any exception but its own as an unknown error.
template <class Work>
auto with_paddle_errors(const Work& work) {
  try {
    return work();
  } catch (const std::invalid_argument& error) {
    PADDLE_THROW(common::errors::InvalidArgument("%s", error.what()));
  }
}

// Infers either shapes or types. A released op's absent input has an empty shape and an undefined
// type.
template <class T>
std::vector<T> infer(int released, const std::vector<T>& inputs, const Attributes& attributes) {
  DescribedCall call = with_paddle_errors([&] { return decode(released, attributes); });
  const Op& op = *call.arguments.op;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const bool may_be_absent = released != kCurrent && op.parameters[call.inputs[i]].is_optional;
    if (may_be_absent && inputs.at(i) == T{}) continue;
    call.arguments.values[call.inputs[i]] = partial_view(inputs.at(i));
  }
  std::vector<T> results;
  for (OutputSpec& spec : op.infer(call.arguments)) {
    if constexpr (std::is_same_v<T, Shape>) results.push_back(std::move(spec.shape));
    if constexpr (std::is_same_v<T, DataType>) results.push_back(paddle_type(spec.dtype));
  }
  return results;
}

Tensors run_backward(const DescribedCall& call, const Tensors& output_gradients) {
  const Op& op = *call.arguments.op;
  const Gradient& gradient = *find_gradient(op);
  bool has_empty_input = false;
  for (size_t index : call.inputs) {
    const Parameter& input = op.parameters[index];
    require(!input.is_weight || call.arguments.weight_layout(input.name).format == "plain", op.name,
            ": a packed weight has no gradient and passes none on; train with a plain one");
    const Tensor tensor = tensor_of(call.arguments[input.name]);
    has_empty_input |= tensor.defined() && tensor.numel() == 0;
  }
  // With an empty input every gradient is zero, and many of Paddle's ops would refuse to run.
  const Tensors gradients =
      has_empty_input ? Tensors() : gradient.backward(call.arguments, output_gradients);
  Tensors results;
  for (size_t index : call.inputs) {
    const std::string& name = op.parameters[index].name;
    if (!call.arguments[name] || !gets_gradient(op, index)) continue;
    const auto found = std::find(gradient.inputs.begin(), gradient.inputs.end(), name);
    results.push_back(found != gradient.inputs.end() && !has_empty_input
                          ? gradients[found - gradient.inputs.begin()]
                          : paddle::experimental::zeros_like(tensor_of(call.arguments[name])));
  }
  return results;
}

// In a graph on a GPU, Paddle leaves some values on the CPU, such as those made from a shape. It
// moves them for its own ops, but not for custom ones. A weight or a cache in the wrong place is
// the caller's mistake, and is left to be refused.
Tensors on_one_device(const DescribedCall& call, Tensors inputs) {
  const auto on_gpu = std::find_if(inputs.begin(), inputs.end(), [](const Tensor& input) {
    return input.initialized() && !input.is_cpu();
  });
  for (size_t i = 0; i < inputs.size() && on_gpu != inputs.end(); ++i) {
    if (i < call.inputs.size()) {
      const Parameter& parameter = call.arguments.op->parameters[call.inputs[i]];
      if (parameter.is_in_place || parameter.is_weight) continue;
    }
    if (inputs[i].initialized() && inputs[i].is_cpu())
      inputs[i] = inputs[i].copy_to(on_gpu->place(), /*blocking=*/true);
  }
  return inputs;
}

void run_kernel(DescribedCall call, Context* context, bool backward) {
  const Tensors inputs = on_one_device(call, *context->AllMutableInput());
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (inputs.at(i).defined()) call.arguments.values[call.inputs[i]] = handle_of(inputs[i]);
  }
  const Op& op = *call.arguments.op;
  const Tensors results =
      backward ? run_backward(call, Tensors(inputs.begin() + call.inputs.size(), inputs.end()))
               : run_op(std::move(call.arguments));
  const std::vector<Tensor*>& outputs = *context->AllMutablePlainOutput();
  require(results.size() == outputs.size(), op.name,
          ": this program lacks one of the op's outputs or gradients; export it again");
  for (size_t i = 0; i < results.size(); ++i) paddle::AssignTensorImpl(results[i], outputs[i]);
}

template <int kReleased, bool kBackward>
void kernel(Context* context) {
  with_paddle_errors([&] { run_kernel(decode(kReleased, context->Attrs()), context, kBackward); });
}

struct Callbacks {
  paddle::KernelFunc forward, backward;
  paddle::InferShapeFunc shapes;
  paddle::InferDtypeFunc types;
};

template <int kReleased>
Callbacks callbacks() {
  const auto infer_either = [](const auto& inputs, const auto&, const auto& attributes) {
    return infer(kReleased, inputs, attributes);
  };
  return {kernel<kReleased, false>, kernel<kReleased, true>, infer_either, infer_either};
}

void refuse_gradient(Context*) {
  PADDLE_THROW(
      common::errors::Unimplemented("This op of paddle_moe is for inference and has no gradient. "
                                    "Set stop_gradient on its inputs."));
}

void refuse_second_derivative(Context*) {
  PADDLE_THROW(common::errors::Unimplemented("paddle_moe's ops have no second derivatives."));
}

// Order 1 is an op's backward op, and order 2 is the backward op of that. It takes `inputs` and the
// gradients of `outputs`, and gives the gradients of `targets`. Returns its inputs and outputs.
std::pair<Names, Names> declare_backward(std::string name, size_t order, Names inputs,
                                         const Names& outputs, Names targets, Names attributes,
                                         paddle::KernelFunc function) {
  for (const std::string& output : outputs) inputs.push_back(paddle::Grad(output));
  for (std::string& target : targets) target = paddle::Grad(target);
  paddle::OpMetaInfoBuilder(std::move(name), order)
      .Inputs(Names(inputs))
      .Outputs(Names(targets))
      .Attrs(std::move(attributes))
      .SetKernelFn(function);
  return {inputs, targets};
}

void declare_op(const std::string& name, const Signature& signature, size_t output_count,
                const Callbacks& callbacks) {
  const Op& op = *signature.call.arguments.op;
  const Gradient* gradient = find_gradient(op);
  const Names& inputs = signature.inputs;
  Names outputs, differentiable;
  for (size_t i = 0; i < output_count; ++i) outputs.push_back("out_" + std::to_string(i));
  std::unordered_map<std::string, std::string> in_place;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const size_t index = signature.call.inputs[i];
    // A graph sees each input that is written in place as one more output.
    if (op.parameters[index].is_in_place)
      outputs.push_back(in_place[inputs[i]] = inputs[i] + "_out");
    // Paddle cannot give a gradient to an input that is marked as optional.
    const bool marked = inputs[i].find(paddle::kOptionalSuffix) != std::string::npos;
    if (gradient && !marked && gets_gradient(op, index)) differentiable.push_back(inputs[i]);
  }

  paddle::OpMetaInfoBuilder builder(std::string(name), 0);
  builder.Inputs(Names(inputs)).Outputs(Names(outputs)).Attrs(Names(signature.attributes));
  if (!in_place.empty()) builder.SetInplaceMap(std::move(in_place));
  builder.SetKernelFn(callbacks.forward)
      .SetInferShapeFn(callbacks.shapes)
      .SetInferDtypeFn(callbacks.types);
  if (gradient) {
    outputs.resize(std::min(gradient->outputs, output_count));
    const auto [given, results] = declare_backward(name, 1, inputs, outputs, differentiable,
                                                   signature.attributes, callbacks.backward);
    declare_backward(name, 2, given, results, {given.back()}, {}, refuse_second_derivative);
  } else if (output_count > 0 && placeholder_outputs(signature.call)[0].dtype != kInt32) {
    // Without a backward op, Paddle would silently stop the gradient here.
    declare_backward(name, 1, inputs, {outputs[0]}, inputs, {}, refuse_gradient);
  }
}

std::string graph_op_name(const Op& op, size_t inputs, size_t outputs) {
  // The prefix matters: Paddle silently prefers a built-in op to a custom one of the same name.
  return "paddle_moe_" + op.name + "_" + std::to_string(inputs) + "in_" + std::to_string(outputs) +
         "out";
}

// A call's inputs are the op's required tensors, followed by the optional ones that it was given.
void declare_current(const Op& op, const std::string& wanted, Names* names) {
  static std::set<std::string> declared;
  Signature signature{
      {Arguments(op), op.required_tensors}, {}, {"call: std::vector<std::string>"}, {}};
  for (size_t i : signature.call.inputs) signature.inputs.push_back(op.parameters[i].name);
  DescribedCall full = signature.call;
  full.inputs.insert(full.inputs.end(), op.optional_tensors.begin(), op.optional_tensors.end());
  const size_t min_outputs = placeholder_outputs(signature.call).size(),
               max_outputs = placeholder_outputs(full).size();
  for (size_t given = 0;; ++given) {
    for (size_t outputs = min_outputs; outputs <= max_outputs; ++outputs) {
      const std::string name = graph_op_name(op, signature.inputs.size(), outputs);
      if ((wanted.empty() || name == wanted) && declared.insert(name).second) {
        declare_op(name, signature, outputs, callbacks<kCurrent>());
        names->push_back(name);
      }
    }
    if (given == op.optional_tensors.size()) return;
    signature.call.inputs.push_back(op.optional_tensors[given]);
    signature.inputs.push_back("optional_" + std::to_string(given));
  }
}

void declare_released(const ReleasedOp& released, const Callbacks& callbacks) {
  constexpr const char* kAttributeTypes[] = {"", "bool", "int64_t", "float", "std::string"};
  std::istringstream words(released.signature);
  std::string word;
  words >> word;
  const Op& op = Op::named(word);
  Signature signature{{Arguments(op), {}}, {}, {}, {}};
  while (words >> word) {
    const bool marked = word.back() == '?';
    if (marked) word.pop_back();
    const size_t colon = word.find(':');
    const size_t index = op.index_of(colon == std::string::npos ? word : word.substr(colon + 1));
    if (const size_t type = op.parameters[index].default_value.index()) {
      signature.options.push_back(index);
      signature.attributes.push_back(word.substr(0, colon) + ": " + kAttributeTypes[type]);
    } else {
      signature.call.inputs.push_back(index);
      signature.inputs.push_back(marked ? paddle::Optional(word) : word);
    }
  }
  declare_op(std::string("paddle_moe_") + released.name, signature,
             placeholder_outputs(signature.call).size(), callbacks);
  released_signatures.push_back(std::move(signature));
}

template <int... kIndex>
void declare_released(std::integer_sequence<int, kIndex...>) {
  (declare_released(kReleasedOps[kIndex], callbacks<kIndex>()), ...);
}

}  // namespace

// A signature fixes which inputs get a gradient, but not which optional tensor each input is. So if
// one of an op's optional tensors is differentiable, all get a gradient, which is zero for the
// rest.
bool gets_gradient(const Op& op, size_t index) {
  const Names& names = find_gradient(op)->inputs;
  return std::any_of(names.begin(), names.end(), [&](const std::string& name) {
    const size_t other = op.index_of(name);
    return other == index || (op.parameters[other].is_optional && op.parameters[index].is_optional);
  });
}

std::vector<std::string> declare_graph_ops(const std::string& name) {
  Names names;
  for (const Op* op : Op::all()) {
    if (!op->is_eager_only) declare_current(*op, name, &names);
  }
  return names;
}

void declare_released_ops() {
  declare_released(std::make_integer_sequence<int, std::size(kReleasedOps)>{});
}

std::string graph_op_name(const DescribedCall& call) {
  return graph_op_name(*call.arguments.op, call.inputs.size(), placeholder_outputs(call).size());
}

}  // namespace pm::binding
