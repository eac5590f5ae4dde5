// Reads the names of the packed weight formats.
#pragma once

#include <string_view>

#include "kernels.h"

namespace pm::binding {

// Sets weight->format and weight->groupwise. The groupwise format's name lists its parameters, as
// in "groupwise:codes=uint4,bias=8,group=32,scales=float16".
void parse_format(std::string_view name, Weight* weight);

}  // namespace pm::binding
