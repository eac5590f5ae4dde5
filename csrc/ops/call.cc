#include "ops/call.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "ops/format_names.h"

namespace pm::binding {
namespace {

constexpr size_t kWorkspaceAlignment = 64;

}  // namespace

size_t packed_matrix_bytes(const Backend& backend, std::string_view format, int64_t outputs,
                           int64_t inputs) {
  require(outputs > 0 && inputs > 0 && outputs <= kMaxDim && inputs <= kMaxDim,
          "pack: each side of weight must be 1 to ", kMaxDim, ", got [", outputs, ", ", inputs,
          "]");
  Weight w{nullptr, {}, true, 1, outputs, inputs, false, {}};
  parse_format(format, &w);
  const size_t bytes = backend.packed_bytes(&w);
  require(bytes > 0, "pack: this device has no kernels for ", format);
  return bytes;
}

void Call::run() {
  try {
    prepare();
    op->run(*this);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(op->name + ": " + error.what());
  }
}

const TensorView& Call::expect_shape(std::string_view name, const char* meaning,
                                     std::initializer_list<int64_t> pattern) const {
  const TensorView& tensor = (*this)[name];
  const auto fits = [](int64_t wanted, int64_t size) {
    return wanted == kAnySize || wanted == size;
  };
  require(!tensor || std::equal(pattern.begin(), pattern.end(), tensor.dims,
                                tensor.dims + tensor.rank, fits),
          name, " must have shape ", meaning, " = ",
          TensorView{nullptr, nullptr, pattern.begin(), int(pattern.size())}, ", got ", tensor);
  return tensor;
}

int64_t Call::integer_in(std::string_view name, int64_t min, int64_t max) const {
  const int64_t value = integer(name);
  require(value >= min && value <= max, name, " must be ", min, " to ", max, ", got ", value);
  return value;
}

float Call::non_negative(std::string_view name) const {
  const float value = number(name);
  require(value >= 0, name, " must not be negative, got ", value);
  return value;
}

ScalarType Call::kernel_type(ScalarType dtype) const {
  return !backend_->runtime && dtype <= kBFloat16 ? kFloat32 : dtype;
}

ScalarType Call::float_type(std::string_view name) const {
  const ScalarType dtype = (*this)[name].dtype;
  require(dtype <= kBFloat16, name, " must be float32, float16 or bfloat16, got ", dtype);
  return dtype;
}

DType Call::dtype() const { return DType(kernel_type(float_type(op->parameters[0].name))); }

DType Call::named_dtype() const {
  return DType(kernel_type(
      choose<ScalarType>("dtype", text("dtype"),
                         {{"float32", kFloat32}, {"float16", kFloat16}, {"bfloat16", kBFloat16}})));
}

void* Call::data_as(std::string_view name, const TensorView& tensor, ScalarType dtype) {
  const bool usable = !tensor.data || (tensor.dtype == dtype && tensor.contiguous);
  return usable ? tensor.data : convert(name, tensor, dtype);
}

const void* Call::activations(std::string_view name) {
  const TensorView& tensor = (*this)[name];
  if (!tensor) return nullptr;
  require(float_type(name) == first().dtype, name, " is ", tensor.dtype, " but ",
          op->parameters[0].name, " is ", first().dtype);
  return data_as(name, tensor, kernel_type(tensor.dtype));
}

const float* Call::floats(std::string_view name) {
  const TensorView& tensor = (*this)[name];
  if (tensor) float_type(name);
  return static_cast<const float*>(data_as(name, tensor, kFloat32));
}

const int32_t* Call::indices(std::string_view name) {
  const TensorView& tensor = (*this)[name];
  require(!tensor || tensor.dtype == kInt32 || tensor.dtype == kInt64, name,
          " must be int32 or int64, got ", tensor.dtype);
  require(tensor.numel() < INT32_MAX, name, " must have fewer than 2^31 elements");
  return static_cast<const int32_t*>(data_as(name, tensor, kInt32));
}

const void* Call::exact(std::string_view name, ScalarType dtype) {
  const TensorView& tensor = (*this)[name];
  require(!tensor || tensor.dtype == dtype, name, " must be ", dtype, ", got ", tensor.dtype);
  return data_as(name, tensor, dtype);
}

void* Call::in_place(std::string_view name) {
  const TensorView& tensor = (*this)[name];
  require(tensor.contiguous, name, " is written in place, so it must be contiguous");
  return tensor.data;
}

Weight Call::weight(std::string_view name, int plain_rank) {
  const TensorView& tensor = (*this)[name];
  const WeightLayout layout = weight_layout(name);
  Weight w{nullptr, {}, layout.format != "plain", 1, layout.outputs, layout.inputs, false, {}};
  if (w.packed) {
    w.groups = expect_shape(name, "[groups, bytes]", {kAnySize, kAnySize}).size(0);
    require(plain_rank == 3 || w.groups == 1, name, " must be one matrix, not ", w.groups);
  } else if (plain_rank == 2) {
    expect_shape(name, "[outputs, inputs]", {kAnySize, kAnySize});
  } else {
    w.groups =
        expect_shape(name, "[experts, outputs, inputs]", {kAnySize, kAnySize, kAnySize}).size(0);
  }
  parse_format(w.packed ? layout.format : type_name(float_type(name)), &w);
  require(w.outputs > 0 && w.inputs > 0, name, " must not have empty matrices");
  require(w.outputs <= kMaxDim && w.inputs <= kMaxDim, name, " is wider than ", kMaxDim);
  require(w.groups <= kMaxExperts, name, " has more than ", kMaxExperts, " experts");
  require(w.format != WeightFormat::kA8W8 || w.inputs <= kMaxQuantizedInputs, name,
          " has more than a8w8's limit of ", kMaxQuantizedInputs, " inputs");
  if (w.packed) {
    const int64_t bytes = backend_->packed_bytes(&w);
    require(bytes > 0, name, " is ", layout.format, ", for which this device has no kernels");
    require(tensor.size(1) == bytes, name,
            " does not have the size that packing it on this device gives");
  }
  w.data = exact(name, w.packed ? kUint8 : tensor.dtype);
  require(!w.packed || reinterpret_cast<uintptr_t>(w.data) % 16 == 0, name, " is not aligned");
  return w;
}

Activation Call::activation(const char* source, int64_t outputs, bool allows_clamped) const {
  const bool gated = flag("gated");
  require(!gated || outputs % 2 == 0, source,
          " must have an even number of outputs to be gated, got ", outputs);
  const auto kind = choose<Nonlinearity>("activation", text("activation"),
                                         {{"none", Nonlinearity::kNone},
                                          {"silu", Nonlinearity::kSilu},
                                          {"gelu", Nonlinearity::kGelu},
                                          {"gelu_tanh", Nonlinearity::kGeluTanh},
                                          {"relu", Nonlinearity::kRelu},
                                          {"relu2", Nonlinearity::kRelu2},
                                          {"clamped_swiglu", Nonlinearity::kClampedSwiglu}});
  if (kind != Nonlinearity::kClampedSwiglu) return {kind, gated};
  require(allows_clamped,
          "activation clamped_swiglu is only for the forward pass of fused_moe and grouped_matmul");
  require(gated, "activation clamped_swiglu must be gated");
  const float alpha = number("swiglu_alpha"), limit = number("swiglu_limit");
  require(std::isfinite(alpha), "swiglu_alpha must be finite, got ", alpha);
  require(limit > 0, "swiglu_limit must be positive, got ", limit);
  return {kind, gated, alpha, limit};
}

void* Call::aligned_workspace(size_t bytes) {
  if (bytes == 0) return nullptr;
  size_t room = bytes + kWorkspaceAlignment;
  void* start = allocate_workspace(room);
  return std::align(kWorkspaceAlignment, bytes, start, room);
}

}  // namespace pm::binding
