// Runs the ops of csrc/ops on Paddle's tensors.
#pragma once

#include "device.h"
#include "ops/call.h"

namespace pm::binding {

ScalarType scalar_type(DataType dtype);
DataType paddle_type(ScalarType dtype);

// In a Paddle call's Arguments, a view holds only a pointer to its tensor until the call runs.
// kAbsent, an undefined tensor, stands for an optional one that was not given.
inline TensorView handle_of(const Tensor& tensor) { return {&tensor}; }
inline const Tensor kAbsent;
inline const Tensor& tensor_of(const TensorView& view) {
  return view ? *static_cast<const Tensor*>(view.handle) : kAbsent;
}

// Checks that a tensor is dense and holds data, and returns its full view.
TensorView view_of(std::string_view name, const Tensor& tensor);

// These run an op outside autograd. `tensors` are in the order in which the op declares them.
Tensors run_op(Arguments arguments);
Tensors run_op(const char* name, const Tensors& tensors,
               std::initializer_list<std::pair<const char*, Value>> options = {});

// Sets the results of an op that is composed of other ops, and launches no kernel of its own.
void set_results(Call& call, Tensors results);

}  // namespace pm::binding
