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
// Declares the signature with this name, or all of them if the name is empty.
void declare_graph_ops(const std::string& name);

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

}  // namespace pm::binding
