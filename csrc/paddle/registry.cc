#include "registry.h"

#include "paddle/common/enforce.h"
#include "paddle/common/errors.h"

namespace pm::binding {
namespace {

std::vector<Op>& ops() {
  static std::vector<Op> list;
  return list;
}

void refuse_gradient(paddle::CustomOpKernelContext*) {
  PADDLE_THROW(
      common::errors::Unimplemented("This op of paddle_moe is for inference and has no gradient. "
                                    "Set stop_gradient on its inputs."));
}

void refuse_second_derivative(paddle::CustomOpKernelContext*) {
  PADDLE_THROW(common::errors::Unimplemented("paddle_moe's ops have no second derivatives."));
}

using Names = std::vector<std::string>;

// Order 1 is an op's backward op, and 2 is that op's. Returns the new op's inputs and outputs.
std::pair<Names, Names> register_backward(const std::string& name, size_t order, Names inputs,
                                          const Names& outputs, Names attributes,
                                          const Gradient& gradient) {
  Names results;
  for (const std::string& input : gradient.inputs) results.push_back(paddle::Grad(input));
  for (size_t i = 0; i < gradient.outputs; ++i) inputs.push_back(paddle::Grad(outputs[i]));
  paddle::OpMetaInfoBuilder(std::string(name), order)
      .Inputs(Names(inputs))
      .Outputs(Names(results))
      .Attrs(std::move(attributes))
      .SetKernelFn(gradient.kernel);
  return {inputs, results};
}

}  // namespace

const std::vector<Op>& all_ops() { return ops(); }

Tensors call_op(const std::string& name, const std::vector<Argument>& arguments) {
  for (const Op& op : ops()) {
    if (op.name == name) return op.call(arguments);
  }
  throw std::logic_error("there is no op " + name);
}

void register_op(const OpSignature& signature, Op op, paddle::KernelFunc kernel,
                 paddle::InferShapeFunc infer_shapes, paddle::InferDtypeFunc infer_types) {
  constexpr const char* kAttributeTypes[] = {"", "", "bool", "int64_t", "float", "std::string"};
  std::vector<std::string> inputs, attributes, outputs = signature.outputs;
  for (const auto& [name, example] : op.parameters) {
    if (std::holds_alternative<Tensor>(example)) {
      inputs.push_back(name);
    } else if (std::holds_alternative<OptionalTensor>(example)) {
      inputs.push_back(paddle::Optional(name));
    } else {
      attributes.push_back(name + ": " + kAttributeTypes[example.index()]);
    }
  }
  std::unordered_map<std::string, std::string> in_place;
  for (const std::string& input : signature.in_place) {
    outputs.push_back(in_place[input] = input + "_out");
  }

  // Prefixed, as a custom op that shares a built-in op's name is silently shadowed by it.
  const std::string name = "paddle_moe_" + op.name;
  paddle::OpMetaInfoBuilder builder(std::string(name), 0);
  builder.Inputs(std::vector(inputs)).Outputs(std::vector(outputs)).Attrs(std::vector(attributes));
  if (!in_place.empty()) builder.SetInplaceMap(std::move(in_place));
  builder.SetKernelFn(kernel).SetInferShapeFn(infer_shapes).SetInferDtypeFn(infer_types);
  if (const Gradient* gradient = find_gradient(op.name)) {
    const auto [given, results] =
        register_backward(name, 1, inputs, outputs, attributes, *gradient);
    register_backward(name, 2, given, results, {},
                      {refuse_second_derivative, {given.back()}, results.size()});
  } else if (signature.has_float_result) {
    // Without a backward op, Paddle would stop the gradient here and train on in silence.
    register_backward(name, 1, inputs, outputs, {}, {refuse_gradient, inputs});
  }
  ops().push_back(std::move(op));
}

void throw_as_paddle_error(const std::invalid_argument& error) {
  PADDLE_THROW(common::errors::InvalidArgument("%s", error.what()));
}

}  // namespace pm::binding
