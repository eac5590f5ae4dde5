// Registers the ops with Paddle, for static graphs, exported programs and autograd.
//
// A saved program fixes the inputs, attributes and outputs of each Paddle op that it uses. So that
// an op can gain options, its only attribute is the call as `parse_call` reads it, and Paddle gets
// one signature for each number of tensors that a call can have.
#pragma once

#include "paddle_call.h"

namespace pm::binding {

// Paddle registers the ops that these declare when it next loads this library's custom ops.
void declare_released_ops();
// Declares the signature with this name, or all of them if the name is empty. Returns the names
// that are new.
std::vector<std::string> declare_graph_ops(const std::string& name);

// While a graph is built, an op's `infer` sees only the shape or only the type of each input.
inline TensorView partial_view(const Shape& shape) {
  return {&shape, nullptr, shape.data(), int(shape.size())};
}
inline TensorView partial_view(const DataType& dtype) {
  return {&dtype, nullptr, nullptr, 0, scalar_type(dtype)};
}

// The name of the Paddle op that takes a call, such as "paddle_moe_linear_3in_1out".
std::string graph_op_name(const DescribedCall& call);

struct Gradient {
  // Takes the gradients of the op's first `outputs` outputs, and returns those of `inputs`.
  Tensors (*backward)(const Arguments& in, const Tensors& gradients);
  std::vector<std::string> inputs;
  size_t outputs = 1;
};

// Returns null for an op that has no backward pass.
const Gradient* find_gradient(const Op& op);
// Whether the backward op of an op that has one gives a gradient for the parameter `index`.
bool gets_gradient(const Op& op, size_t index);

}  // namespace pm::binding
