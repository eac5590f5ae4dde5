// Short names for Paddle's own ops, for conversions and backward passes that are not worth a
// kernel.
#pragma once

#include "paddle_api.h"

namespace pm::binding {

namespace api = paddle::experimental;

inline Tensor as_type(const Tensor& x, DataType dtype) {
  return x.dtype() == dtype ? x : api::cast(x, dtype);
}
inline Tensor as_float32(const Tensor& x) { return as_type(x, DataType::FLOAT32); }
inline Tensor filled(const Shape& shape, double value, const Tensor& like,
                     DataType dtype = DataType::FLOAT32) {
  return api::full(shape, value, dtype, like.place());
}
inline Tensor zeros_like(const Tensor& x) { return filled(x.shape(), 0, x, x.dtype()); }
inline Tensor as_rows(const Tensor& x) {
  return api::reshape(x, {x.numel() / x.shape().back(), x.shape().back()});
}
inline Tensor plus(const Tensor& a, const Tensor& b) { return api::add(a, b); }
inline Tensor minus(const Tensor& a, const Tensor& b) { return api::subtract(a, b); }
inline Tensor times(const Tensor& a, const Tensor& b) { return api::multiply(a, b); }
inline Tensor affine(const Tensor& x, double factor, double shift = 0) {
  return api::scale(x, factor, shift);
}
inline Tensor row_sums(const Tensor& x) { return api::sum(x, {-1}, DataType::UNDEFINED, true); }
inline Tensor where(const Tensor& condition, const Tensor& x, double otherwise) {
  return api::where(api::expand(condition, x.shape()), x, filled(x.shape(), otherwise, x));
}
// `reshape` and `transpose` may give strided views, which some of Paddle's kernels misread.
inline Tensor dense(Tensor x) { return x.contiguous(); }

}  // namespace pm::binding
