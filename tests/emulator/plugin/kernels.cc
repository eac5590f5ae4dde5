// Those of Paddle's kernels that it cannot run on the CPU for a custom device.
#include <cstring>

#include "cards.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/kernel_registry.h"

namespace {

using phi::DenseTensor;
using pm::gpu::emulated::Access;

// Returns the distance of the tensor's element `index`, in row-major order, from its first.
int64_t element_offset(const DenseTensor& tensor, int64_t index) {
  int64_t offset = 0;
  for (int axis = tensor.dims().size(); axis-- > 0; index /= tensor.dims()[axis])
    offset += index % tensor.dims()[axis] * tensor.strides()[axis];
  return offset;
}

void copy_elements(const DenseTensor& from, DenseTensor* to) {
  if (from.numel() == 0) return;
  const Access access(from.place().GetDeviceId());
  const size_t size = phi::SizeOf(from.dtype());
  for (int64_t i = 0; i < from.numel(); ++i) {
    std::memcpy(static_cast<char*>(to->data()) + element_offset(*to, i) * size,
                static_cast<const char*>(from.data()) + element_offset(from, i) * size, size);
  }
}

template <class T, class Context>
void contiguous(const Context& context, const DenseTensor& x, DenseTensor* out) {
  const phi::DenseTensorMeta meta(x.dtype(), x.dims());
  out->set_meta(meta);
  context.Alloc(out, x.dtype());
  copy_elements(x, out);
}

template <class T, class Context>
void strided_copy(const Context&, const DenseTensor& x, const std::vector<int64_t>& dims,
                  const std::vector<int64_t>& strides, int64_t offset, DenseTensor* out) {
  phi::DenseTensorMeta meta(x.dtype(), common::make_ddim(dims), common::make_ddim(strides));
  meta.offset = offset;
  out->set_meta(meta);
  copy_elements(x, out);
}

template <class T, class Context>
void fill(const Context& context, const DenseTensor&, const phi::Scalar& value, DenseTensor* out) {
  T* data = context.template Alloc<T>(out);
  const Access access(context.GetPlace().GetDeviceId());
  std::fill_n(data, out->numel(), value.to<T>());
}

template <class T, class Context>
void full(const Context& context, const phi::IntArray& shape, const phi::Scalar& value,
          phi::DataType, DenseTensor* out) {
  fill<T>(context, out->Resize(common::make_ddim(shape.GetData())), value, out);
}

}  // namespace

#define REGISTER(name)                                                                        \
  PD_REGISTER_PLUGIN_KERNEL(name, emulator, ALL_LAYOUT, name, bool, int8_t, uint8_t, int32_t, \
                            int64_t, phi::dtype::float16, phi::dtype::bfloat16, float, double) {}

REGISTER(contiguous)
REGISTER(strided_copy)
REGISTER(fill)
REGISTER(full)
