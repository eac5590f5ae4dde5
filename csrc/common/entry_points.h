// The kernels that each back end defines, as overloads that backend_table.h collects.
#pragma once

#include "kernels.h"

namespace PM_SCOPE {

size_t packed_bytes(const Weight* weight);

template <class Args>
size_t workspace_bytes(const Args&) {
  return 0;
}

#define PM_DECLARE_RUN(Args, name) void run(const Args& args, void* workspace, void* stream);
#define PM_DECLARE_RUN_AND_WORKSPACE(Args, name) \
  PM_DECLARE_RUN(Args, name) size_t workspace_bytes(const Args& args);
PM_FOR_EACH_KERNEL(PM_DECLARE_RUN, PM_DECLARE_RUN_AND_WORKSPACE)

}  // namespace PM_SCOPE
