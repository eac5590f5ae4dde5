// What gated_norm shares with its form for several ranks.
#pragma once

#include "ops/call.h"

namespace pm::binding {

// Checks and reads gated_norm's arguments. The caller sets `out`.
GatedNormArgs gated_norm_args(Call& call);

}  // namespace pm::binding
