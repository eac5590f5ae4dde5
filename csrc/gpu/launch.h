// Host-side helpers: checked launches, reports of bad indices, and the choice of MMA tile.
#pragma once

#include "common/entry_points.h"
#include "gpu/dequantize.h"
#include "gpu/tile.h"

namespace pm::gpu {

using Stream = PM_RUNTIME(Stream_t);

// Identifies the argument in which a kernel found a bad value. runtime.cu lists their names.
enum class Fault : int32_t {
  kNone,
  kIds,
  kExpertIds,
  kExpertMap,
  kOffsets,
  kRowTokens,
  kTokenRows,
  kPositions,
  kQueryStarts,
  kLengths,
  kBlockTables,
  kTemperature,
  kTopK,
  kTopP,
  kRepetitionPenalty,
  kHistory,
  kLeftTokens,
  kRightTokens,
  kReadSlots,
  kWriteSlots,
  kSelected,
};

// The flag is in mapped host memory, so the host can read it without waiting for the device.
struct FaultFlag {
  volatile Fault* word;

  // Records `fault` unless `ok`, and returns `ok`.
  PM_DEVICE bool check(bool ok, Fault fault) const {
    if (!ok) *word = fault;
    return ok;
  }
};

// The parameters of a kernel that needs only its op's arguments and the fault flag.
template <class Args>
struct Checked {
  Args args;
  FaultFlag faults;
};

FaultFlag fault_flag();

struct RowRange {
  int32_t begin, end;
};

struct MatrixCheck {
  int32_t instruction;  // an index into kInstructionNames
  int32_t wrong;
};

// Runs matrix_check.cu on the current device and waits. `result` must be mapped host memory.
void check_matrix_instruction(MatrixCheck* result, Stream stream);

// Launches combine on rows whose dtype may differ from the result's, as fused MoE needs.
void launch_combine(const CombineArgs& args, DType rows_dtype, void* stream);

inline void check(PM_RUNTIME(Error_t) error, const char* action) {
  if (error == PM_RUNTIME(Success)) return;
  static_cast<void>(PM_RUNTIME(GetLastError)());  // clears it, or Paddle would report it again
  fail("%s failed: %s", action, PM_RUNTIME(GetErrorString)(error));
}

// Lets this thread allocate and wait even while the caller is capturing a graph of its own.
struct RelaxedCapture {
  RelaxedCapture() { exchange(); }
  ~RelaxedCapture() { exchange(); }
  void exchange() { static_cast<void>(PM_RUNTIME(ThreadExchangeStreamCaptureMode)(&mode)); }

  PM_RUNTIME(StreamCaptureMode) mode = PM_RUNTIME(StreamCaptureModeRelaxed);
};

template <class Args>
void launch(void (*kernel)(Args), int64_t blocks, int threads, int shared_bytes, void* stream,
            const Args& args) {
  if (blocks == 0) return;
  // HIP limits a grid's total number of threads to 32 bits.
  if (blocks > UINT32_MAX / threads) fail("the input is too large for one call");
  check(launch_kernel(kernel, blocks, threads, shared_bytes, static_cast<Stream>(stream), args),
        "a kernel launch");
}

// Calls body(MmaConfig<...>{}) for the given operand type.
template <class Body>
void with_mma_config(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(MmaConfig<float, false>{});
  const bool half = dtype == DType::kFloat16;
  if constexpr (kHasFmaFallback) {
    if (!card().has_matrix_instruction) {
      return half ? body(MmaConfig<Float16, false>{}) : body(MmaConfig<BFloat16, false>{});
    }
  }
  half ? body(MmaConfig<Float16, true>{}) : body(MmaConfig<BFloat16, true>{});
}

// A reordered matrix has its input order after its rows.
PM_HOST_DEVICE inline int64_t order_offset(const Weight& w) {
  return w.outputs * (is_quantized(w.format) ? QuantizedRow(w).bytes
                                             : w.inputs * element_bytes(float_type(w.format)));
}

// The stride between a weight's groups. A packed group is padded to a size that the CPU's packed
// layout never has, so that a weight packed for the other back end is detected.
PM_HOST_DEVICE inline int64_t matrix_bytes(const Weight& w) {
  const int64_t bytes = order_offset(w) + w.groupwise.slots * sizeof(int32_t);
  return w.packed ? round_up(bytes, 256) + (is_quantized(w.format) ? 64 : 128) : bytes;
}

}  // namespace pm::gpu
