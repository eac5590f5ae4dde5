// The kernel table of one ISA.
#include "common/backend_table.h"

namespace pm::cpu::PM_ISA {

extern const Backend kBackend;
constexpr Backend kBackend = make_backend(/*runtime=*/nullptr);

}  // namespace pm::cpu::PM_ISA
