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

void register_backward(const std::string& name, std::vector<std::string> inputs,
                       const std::vector<std::string>& outputs, std::vector<std::string> attributes,
                       const Gradient& gradient) {
  std::vector<std::string> results;
  for (const std::string& input : gradient.inputs) results.push_back(paddle::Grad(input));
  for (size_t i = 0; i < gradient.outputs; ++i) inputs.push_back(paddle::Grad(outputs[i]));
  paddle::OpMetaInfoBuilder(std::string(name), 1)
      .Inputs(std::move(inputs))
      .Outputs(std::move(results))
      .Attrs(std::move(attributes))
      .SetKernelFn(gradient.kernel);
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
    register_backward(name, inputs, outputs, attributes, *gradient);
  } else if (signature.has_float_result) {
    // Without a backward op, Paddle would stop the gradient here and train on in silence.
    register_backward(name, inputs, outputs, {}, {refuse_gradient, inputs});
  }
  ops().push_back(std::move(op));
}

void throw_as_paddle_error(const std::invalid_argument& error) {
  PADDLE_THROW(common::errors::InvalidArgument("%s", error.what()));
}

}  // namespace pm::binding
