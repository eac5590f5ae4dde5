#include "paddle/phi/api/include/tensor.h"

namespace pm::binding {

void* gpu_stream(const paddle::Tensor& tensor) { return tensor.stream(); }

}  // namespace pm::binding
