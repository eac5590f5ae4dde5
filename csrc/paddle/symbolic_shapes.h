// Symbolic shapes for CINN, the compiler behind `to_static` on a GPU.
//
// Paddle's API for custom ops has no way to give them. Without them CINN warns about each op, and
// takes each of its dynamic output sizes to be unrelated to any other size in the graph.
#pragma once

#include <string>

namespace pm::binding {

// Adds the inference to a registered op of graph_ops.h, and to its backward op.
void attach_symbolic_shapes(const std::string& graph_op_name);

}  // namespace pm::binding
