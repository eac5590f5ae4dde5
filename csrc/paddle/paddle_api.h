// The parts of Paddle that the binding uses. "paddle/extension.h" would add its graph-pass headers
// and triple the compile time of every file.
#pragma once

#include "ops/op.h"
#include "paddle/common/ddim.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/tensor.h"

namespace pm::binding {

using paddle::DataType;
using paddle::Tensor;
using Tensors = std::vector<Tensor>;

}  // namespace pm::binding
