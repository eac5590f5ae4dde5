// The product reads row-major weights at full speed, so packing is a copy.
#include "common/entry_points.h"
#include "gpu/launch.h"

namespace pm::gpu {

size_t packed_bytes(WeightFormat format, int64_t outputs, int64_t inputs) {
  return is_quantized(format) ? 0 : group_bytes({nullptr, format, true, 1, outputs, inputs});
}

void run(const PackArgs& a, void*, void* stream) {
  const int64_t row_bytes = a.inputs * element_bytes(a.source_dtype);
  for (int64_t done = 0, count; done < a.rows; done += count) {
    const int64_t group = (a.first_row + done) / a.outputs, row = (a.first_row + done) % a.outputs;
    count = lesser(a.rows - done, a.outputs - row);
    char* to = static_cast<char*>(a.packed) + group * packed_bytes(a.format, a.outputs, a.inputs);
    check(PM_RUNTIME(MemcpyAsync)(
              to + row * row_bytes, static_cast<const char*>(a.source) + done * row_bytes,
              count * row_bytes, PM_RUNTIME(MemcpyDeviceToDevice), static_cast<Stream>(stream)),
          "packing");
  }
}

}  // namespace pm::gpu
