// The part of NCCL's interface that we call, which RCCL shares. The library is loaded at run time,
// so a build needs neither it nor its header. A test compares these declarations with nccl.h.
#pragma once

#include "kernels.h"

namespace pm::gpu::nccl {

enum Result : int { kSuccess = 0 };
enum DataType : int { kInt8 = 0, kFloat16 = 6, kFloat32 = 7, kBFloat16 = 9 };
enum Reduction : int { kSum = 0 };
struct UniqueId {
  char bytes[kUniqueIdBytes];
};
using Comm = struct OpaqueComm*;

// Each entry has the name after "nccl", the result, and the parameters. A last void* is the stream.
#define PM_FOR_EACH_NCCL_FUNCTION(FUNCTION)                                                     \
  FUNCTION(GetErrorString, const char*, Result)                                                 \
  FUNCTION(GetUniqueId, Result, UniqueId*)                                                      \
  FUNCTION(CommInitRank, Result, Comm*, int, UniqueId, int)                                     \
  FUNCTION(GroupStart, Result, void)                                                            \
  FUNCTION(GroupEnd, Result, void)                                                              \
  FUNCTION(AllReduce, Result, const void*, void*, size_t, DataType, Reduction, Comm, void*)     \
  FUNCTION(ReduceScatter, Result, const void*, void*, size_t, DataType, Reduction, Comm, void*) \
  FUNCTION(AllGather, Result, const void*, void*, size_t, DataType, Comm, void*)                \
  FUNCTION(Send, Result, const void*, size_t, DataType, int, Comm, void*)                       \
  FUNCTION(Recv, Result, void*, size_t, DataType, int, Comm, void*)

struct Library {
#define PM_POINTER(name, Returned, ...) Returned (*name)(__VA_ARGS__);
  PM_FOR_EACH_NCCL_FUNCTION(PM_POINTER)
#undef PM_POINTER
};

// DeviceRuntime's load_nccl and connect.
const char* load(const char* path, char* unique_id);
const char* connect(const char* unique_id, int32_t rank, int32_t size, Communicator** result);

}  // namespace pm::gpu::nccl
