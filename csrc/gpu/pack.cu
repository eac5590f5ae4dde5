// Weight packing. The GEMM reads row-major weights at full speed, so packing floats is a copy.
#include "gpu/launch.h"

namespace pm::gpu {
namespace {

PM_DEVICE void copy_fp8_row(const Weight& w, const CodedRow& row, const QuantizedRow& layout,
                            char* to) {
  const int64_t size = fp8_group_size(w.format);
  for (int64_t block = 0; block < row.counts.blocks; ++block) {
    bool has_nan = false;
    for (int64_t i = block * size + lane_index(); i < min64((block + 1) * size, w.inputs);
         i += kLanes) {
      has_nan |= (row.codes[i] & 0x7f) == 0x7f;
      to[i] = row.codes[i];
    }
    const float scale = ballot(has_nan) ? kNan : row.scales[block];
    if (lane_index() == 0) reinterpret_cast<float*>(to + layout.scales)[block] = scale;
  }
}

PM_DEVICE void copy_integer_row(const Weight& w, const CodedRow& row, const QuantizedRow& layout,
                                char* to) {
  for (int64_t i = lane_index(); i < row.counts.blocks * row.counts.block_floats; i += kLanes)
    store_element(to + layout.scales, i, w.groupwise.scale_dtype, row.scales[i]);
  for (int64_t i = lane_index(); i < row.counts.groups * row.counts.group_bytes; i += kLanes)
    to[layout.groups + i] = row.group_bytes[i];
  const int64_t count = code_count(w);
  const int bits =
      is_groupwise(w.format) ? code_bits(w.groupwise.codes) : traits_of(w.format).code_bits;
  for (int64_t first = lane_index() * kUnitCodes; first < count; first += kLanes * kUnitCodes) {
    uint32_t words[8] = {};
    if (is_int4(w.format)) {
      for (int i = 0; i < min64(kUnitCodes, count - first); ++i)
        words[i / 8] |= (row.codes[first + i] & 15u) << i % 8 * 4;
    } else {
      pack_unit(row.codes + first, count - first, bits, words);
    }
    for (int i = 0; i < bits; ++i)
      reinterpret_cast<uint32_t*>(to)[first / kUnitCodes * bits + i] = words[i];
  }
}

PM_DEVICE char* target_matrix(const PackArgs& a) {
  return static_cast<char*>(a.packed) +
         (a.first_row + block_index()) / a.weight.outputs * matrix_bytes(a.weight);
}

// Each warp packs one row that is quantised already.
PM_KERNEL(kLanes) void copy_rows_kernel(const PackArgs a) {
  wait_for_earlier_kernels();
  const Weight& w = a.weight;
  const QuantizedRow layout(w);
  const int64_t output = (a.first_row + block_index()) % w.outputs;
  char* to = target_matrix(a) + output * layout.bytes;
  if (is_fp8(w.format)) return copy_fp8_row(w, CodedRow(a, block_index()), layout, to);
  copy_integer_row(w, CodedRow(a, block_index()), layout, to);
  if (output > 0 && block_index() > 0) return;
  for (int64_t slot = lane_index(); slot < w.groupwise.slots; slot += kLanes)
    reinterpret_cast<int32_t*>(target_matrix(a) + order_offset(w))[slot] = a.order[slot];
}

// Each warp quantises one row, and each lane 32 weights at a time.
PM_KERNEL(kLanes) void quantize_rows_kernel(const PackArgs a) {
  wait_for_earlier_kernels();
  const QuantizedRow layout(a.weight);
  const int64_t start = block_index() * a.weight.inputs;
  char* to = target_matrix(a) + (a.first_row + block_index()) % a.weight.outputs * layout.bytes;
  float abs_max = 0;
  for (int64_t i = lane_index(); i < a.weight.inputs; i += kLanes)
    abs_max = MaxKeepNan{}(abs_max, fabsf(load_element(a.source, start + i, a.source_dtype)));
  const RowScale scale(warp_reduce(abs_max, MaxKeepNan{}),
                       is_int4(a.weight.format) ? kInt4RowMax : 127);
  if (lane_index() == 0) *reinterpret_cast<float*>(to + layout.scales) = scale.scale;
  for (int64_t first = lane_index() * kInt4GroupSize; first < a.weight.inputs;
       first += kLanes * kInt4GroupSize) {
    float w[kInt4GroupSize];
    PM_UNROLL
    for (int i = 0; i < kInt4GroupSize; ++i) {
      w[i] = first + i < a.weight.inputs
                 ? load_element(a.source, start + first + i, a.source_dtype) * scale.inv_scale
                 : 0;
    }
    if (!is_int4(a.weight.format)) {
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

size_t packed_bytes(const Weight* w) { return uses_hadamard(w->format) ? 0 : matrix_bytes(*w); }

void run(const PackArgs& a, void*, void* stream) {
  if (a.feedback) fail("error feedback runs on the CPU only");
  if (is_quantized(a.weight.format))
    return launch(a.scales ? copy_rows_kernel : quantize_rows_kernel, a.rows, kLanes, 0, stream, a);
  const int64_t row_bytes = a.weight.inputs * element_bytes(a.source_dtype);
  for (int64_t done = 0, count; done < a.rows; done += count) {
    const int64_t group = (a.first_row + done) / a.weight.outputs,
                  row = (a.first_row + done) % a.weight.outputs;
    count = min64(a.rows - done, a.weight.outputs - row);
    char* to = static_cast<char*>(a.packed) + group * matrix_bytes(a.weight);
    check(PM_RUNTIME(MemcpyAsync)(
              to + row * row_bytes, static_cast<const char*>(a.source) + done * row_bytes,
              count * row_bytes, PM_RUNTIME(MemcpyDeviceToDevice), static_cast<Stream>(stream)),
          "packing");
  }
}

}  // namespace pm::gpu
