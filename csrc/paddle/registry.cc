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
      common::errors::Unimplemented("paddle_moe's ops are for inference and have no gradient. Set "
                                    "stop_gradient on their inputs."));
}

// Without a backward op, Paddle would stop the gradient here and train on in silence.
void register_refusal(const std::string& name, const std::vector<std::string>& inputs,
                      const std::string& output) {
  std::vector<std::string> gradients;
  for (const std::string& input : inputs) gradients.push_back(paddle::Grad(input));
  std::vector<std::string> given = inputs;
  given.push_back(paddle::Grad(output));
  paddle::OpMetaInfoBuilder(std::string(name), 1)
      .Inputs(std::move(given))
      .Outputs(std::move(gradients))
      .SetKernelFn(refuse_gradient);
}

}  // namespace

const std::vector<Op>& all_ops() { return ops(); }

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
  builder.Inputs(std::vector(inputs)).Outputs(std::vector(outputs)).Attrs(std::move(attributes));
  if (!in_place.empty()) builder.SetInplaceMap(std::move(in_place));
  builder.SetKernelFn(kernel).SetInferShapeFn(infer_shapes).SetInferDtypeFn(infer_types);
  if (signature.has_float_result) register_refusal(name, inputs, outputs[0]);
  ops().push_back(std::move(op));
}

void throw_as_paddle_error(const std::invalid_argument& error) {
  PADDLE_THROW(common::errors::InvalidArgument("%s", error.what()));
}

}  // namespace pm::binding
