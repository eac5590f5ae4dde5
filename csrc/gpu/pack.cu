// Weight packing. The GEMM reads row-major weights at full speed, so packing floats is a copy.
#include "gpu/launch.h"

namespace pm::gpu {
namespace {

PM_DEVICE void copy_fp8_row(const PackArgs& a, QuantizedRow layout, char* to) {
  const uint8_t* codes = static_cast<const uint8_t*>(a.source) + block_index() * a.inputs;
  const int64_t size = fp8_group_size(a.format), groups = ceil_div(a.inputs, size);
  for (int64_t group = 0; group < groups; ++group) {
    bool has_nan = false;
    for (int64_t i = group * size + lane_index(); i < min64((group + 1) * size, a.inputs);
         i += kLanes) {
      has_nan |= (codes[i] & 0x7f) == 0x7f;
      to[i] = codes[i];
    }
    const float scale = ballot(has_nan) ? kNan : a.scales[block_index() * groups + group];
    if (lane_index() == 0) reinterpret_cast<float*>(to + layout.scales)[group] = scale;
  }
}

// Each warp quantises one row, and each lane 32 weights at a time.
PM_KERNEL(kLanes) void quantize_rows_kernel(const PackArgs a) {
  const QuantizedRow layout(a.format, a.inputs);
  const int64_t row = a.first_row + block_index(), start = block_index() * a.inputs;
  char* to =
      static_cast<char*>(a.packed) +
      row / a.outputs * group_bytes({nullptr, a.format, true, 1, a.outputs, a.inputs, false}) +
      row % a.outputs * layout.bytes;
  if (is_fp8(a.format)) return copy_fp8_row(a, layout, to);
  float abs_max = 0;
  for (int64_t i = lane_index(); i < a.inputs; i += kLanes)
    abs_max = MaxKeepNan{}(abs_max, fabsf(load_element(a.source, start + i, a.source_dtype)));
  const RowScale scale(warp_reduce(abs_max, MaxKeepNan{}), is_int4(a.format) ? kInt4RowMax : 127);
  if (lane_index() == 0) *reinterpret_cast<float*>(to + layout.scales) = scale.scale;
  for (int64_t first = lane_index() * kInt4GroupSize; first < a.inputs;
       first += kLanes * kInt4GroupSize) {
    float w[kInt4GroupSize];
    PM_UNROLL
    for (int i = 0; i < kInt4GroupSize; ++i) {
      w[i] = first + i < a.inputs
                 ? load_element(a.source, start + first + i, a.source_dtype) * scale.inv_scale
                 : 0;
    }
    if (!is_int4(a.format)) {
      PM_UNROLL
      for (int i = 0; i < kInt4GroupSize; ++i) to[first + i] = to_code(w[i], 0xff);
      continue;
    }
    const Int4Group<float> group(w, [](float x) { return sqrtf(x); });
    Chunk nibbles{};
    PM_UNROLL
    for (int i = 0; i < kInt4GroupSize; ++i)
      nibbles.word[i / 8] |= to_code(group.codes[i], 15) << i % 8 * 4;
    reinterpret_cast<Chunk*>(to)[first / kInt4GroupSize] = nibbles;
    reinterpret_cast<uint16_t*>(to + layout.groups)[first / kInt4GroupSize] =
        to_code(group.sqrt_step, 0xff) | to_code(group.zero_point, 0xff) << 8;
  }
}

}  // namespace

size_t packed_bytes(WeightFormat format, int64_t outputs, int64_t inputs) {
  return uses_hadamard(format) ? 0
                               : group_bytes({nullptr, format, true, 1, outputs, inputs, false});
}

void run(const PackArgs& a, void*, void* stream) {
  if (is_quantized(a.format)) return launch(quantize_rows_kernel, a.rows, kLanes, 0, stream, a);
  const int64_t row_bytes = a.inputs * element_bytes(a.source_dtype);
  for (int64_t done = 0, count; done < a.rows; done += count) {
    const int64_t group = (a.first_row + done) / a.outputs, row = (a.first_row + done) % a.outputs;
    count = min64(a.rows - done, a.outputs - row);
    char* to = static_cast<char*>(a.packed) + group * packed_bytes(a.format, a.outputs, a.inputs);
    check(PM_RUNTIME(MemcpyAsync)(
              to + row * row_bytes, static_cast<const char*>(a.source) + done * row_bytes,
              count * row_bytes, PM_RUNTIME(MemcpyDeviceToDevice), static_cast<Stream>(stream)),
          "packing");
  }
}

}  // namespace pm::gpu
