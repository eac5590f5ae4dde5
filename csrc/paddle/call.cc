#include "call.h"

#include <stdexcept>

#include "paddle/phi/core/dense_tensor.h"

namespace pm::binding {
namespace {

constexpr size_t kWorkspaceAlignment = 64;

std::string describe(DataType dtype) { return phi::DataTypeToString(dtype); }

bool is_dense(const Tensor& tensor) {
  return tensor.defined() && tensor.is_dense_tensor() &&
         (tensor.initialized() || tensor.numel() == 0);
}

bool is_contiguous(const Tensor& tensor) {
  return static_cast<const phi::DenseTensor*>(tensor.impl().get())->meta().is_contiguous();
}

}  // namespace

std::string describe(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) {
    text += (text.empty() ? "" : ", ") + (size == kAnySize ? "*" : std::to_string(size));
  }
  return "[" + text + "]";
}

DataType type_named(const std::string& name) {
  return name == "float16"    ? DataType::FLOAT16
         : name == "bfloat16" ? DataType::BFLOAT16
                              : DataType::FLOAT32;
}

Call::Call(const char* op, const char* lead_name, const Tensor& lead)
    : op_(op), lead_name_(lead_name), lead_(lead) {
  require(is_dense(lead), lead_name, " must be a dense tensor that holds data");
  place_ = lead.place();
  try {
    device_ = open_device(lead);
  } catch (const std::invalid_argument& error) {
    require(false, lead_name, " is on ", place_, ": ", error.what());
  }
}

void Call::fail(const std::string& message) const {
  throw std::invalid_argument(std::string(op_) + ": " + message);
}

void Call::check_usable(const char* name, const Tensor& tensor) const {
  require(is_dense(tensor), name, " must be a dense tensor that holds data");
  if (tensor.numel() == 0) return;
  require(tensor.place() == place_, name, " is on ", tensor.place(), " but ", lead_name_, " is on ",
          place_);
}

void Call::expect_shape(const char* name, const Tensor& tensor, const char* meaning,
                        ShapePattern pattern) const {
  check_usable(name, tensor);
  const auto& dims = tensor.dims();
  bool matches = dims.size() == static_cast<int>(pattern.size());
  for (int i = 0; matches && i < dims.size(); ++i) {
    matches = pattern.begin()[i] == kAnySize || pattern.begin()[i] == dims[i];
  }
  if (matches) return;
  fail(std::string(name) + " must have shape " + meaning + " = " + describe(pattern) + ", got " +
       describe(tensor.shape()));
}

DType Call::float_type(const char* name, const Tensor& tensor) const {
  switch (tensor.dtype()) {
    case DataType::FLOAT32:
      return DType::kFloat32;
    case DataType::FLOAT16:
      return DType::kFloat16;
    case DataType::BFLOAT16:
      return DType::kBFloat16;
    default:
      fail(std::string(name) + " must be float32, float16 or bfloat16, got " +
           describe(tensor.dtype()));
  }
}

DType Call::dtype() const {
  const DType given = float_type(lead_name_, lead_);
  return backend().runtime ? given : DType::kFloat32;
}

DType Call::output_type(const std::string& name) const {
  const DType given = choose<DType>(
      "dtype", name,
      {{"float32", DType::kFloat32}, {"float16", DType::kFloat16}, {"bfloat16", DType::kBFloat16}});
  return backend().runtime ? given : DType::kFloat32;
}

DataType Call::kernel_type(DataType dtype) const {
  return backend().runtime ? dtype : DataType::FLOAT32;
}

void* Call::address(const Tensor& tensor) {
  return tensor.numel() == 0 ? nullptr : const_cast<void*>(tensor.data());
}

void* Call::hold(const char* name, Tensor tensor, DataType dtype) {
  check_usable(name, tensor);
  if (tensor.numel() == 0) return nullptr;
  if (tensor.dtype() != dtype || !is_contiguous(tensor)) {
    require(!recording_, name, " would need a conversion, which a replay could not repeat");
    tensor = tensor.contiguous();
    // Clipped first, so that an index past 2^31 stays out of range instead of wrapping into it.
    if (dtype == DataType::INT32 && tensor.dtype() == DataType::INT64) {
      tensor = paddle::experimental::clip(tensor, int64_t{INT32_MIN}, int64_t{INT32_MAX});
    }
    if (tensor.dtype() != dtype) tensor = paddle::experimental::cast(tensor, dtype);
  }
  if (recording_) recording_->retain(tensor);
  held_.push_back(tensor);
  return address(tensor);
}

const void* Call::activations(const char* name, const Tensor& tensor) {
  float_type(name, tensor);
  if (tensor.dtype() != lead_.dtype()) {
    fail(std::string(name) + " is " + describe(tensor.dtype()) + " but " + lead_name_ + " is " +
         describe(lead_.dtype()));
  }
  return hold(name, tensor, kernel_type(tensor.dtype()));
}

const float* Call::floats(const char* name, const Tensor& tensor) {
  float_type(name, tensor);
  return static_cast<const float*>(hold(name, tensor, DataType::FLOAT32));
}

const int32_t* Call::indices(const char* name, const Tensor& tensor) {
  if (tensor.dtype() != DataType::INT32 && tensor.dtype() != DataType::INT64) {
    fail(std::string(name) + " must be int32 or int64, got " + describe(tensor.dtype()));
  }
  require(tensor.numel() < INT32_MAX, name, " must have fewer than 2^31 elements");
  return static_cast<const int32_t*>(hold(name, tensor, DataType::INT32));
}

const void* Call::exact(const char* name, const Tensor& tensor, DataType dtype) {
  if (tensor.dtype() != dtype) {
    fail(std::string(name) + " must be " + describe(dtype) + ", got " + describe(tensor.dtype()));
  }
  return hold(name, tensor, dtype);
}

void* Call::in_place(const char* name, const Tensor& tensor) {
  check_usable(name, tensor);
  require(is_contiguous(tensor), name, " is written in place, so it must be contiguous");
  return hold(name, tensor, tensor.dtype());
}

WeightFormat Call::weight_format(const std::string& name) const {
  return choose<WeightFormat>("the weight format", name,
                              {{"float32", WeightFormat::kFloat32},
                               {"float16", WeightFormat::kFloat16},
                               {"bfloat16", WeightFormat::kBFloat16},
                               {"a8w8", WeightFormat::kA8W8},
                               {"a8w4", WeightFormat::kA8W4},
                               {"weight_only_int8", WeightFormat::kWeightOnlyInt8},
                               {"weight_only_int4", WeightFormat::kWeightOnlyInt4},
                               {"fp8", WeightFormat::kFp8},
                               {"fp8_by_64", WeightFormat::kFp8By64}});
}

Weight Call::weight(const WeightArgument& argument, int plain_rank) {
  const auto& [name, tensor, format, outputs, inputs] = argument;
  Weight w{};
  w.packed = format != "plain";
  if (w.packed) {
    expect_shape(name, tensor, "[groups, bytes]", {kAnySize, kAnySize});
    w = {nullptr, weight_format(format), true, tensor.dims()[0], outputs, inputs, false};
    require(plain_rank == 3 || w.groups == 1, name, " must be one matrix, not ", w.groups);
  } else {
    if (plain_rank == 2) expect_shape(name, tensor, "[outputs, inputs]", {kAnySize, kAnySize});
    if (plain_rank == 3) {
      expect_shape(name, tensor, "[experts, outputs, inputs]", {kAnySize, kAnySize, kAnySize});
    }
    float_type(name, tensor);
    const auto& dims = tensor.dims();
    w = {nullptr,
         weight_format(describe(tensor.dtype())),
         false,
         plain_rank == 3 ? dims[0] : 1,
         dims[plain_rank - 2],
         dims[plain_rank - 1],
         false};
  }
  require(w.outputs > 0 && w.inputs > 0, name, " must not have empty matrices");
  require(w.outputs <= kMaxDim && w.inputs <= kMaxDim, name, " is wider than ", kMaxDim);
  require(w.groups <= kMaxExperts, name, " has more than ", kMaxExperts, " experts");
  require(w.format != WeightFormat::kA8W8 || w.inputs <= kMaxQuantizedInputs, name,
          " has more than a8w8's limit of ", kMaxQuantizedInputs, " inputs");
  if (w.packed) {
    const int64_t bytes = backend().packed_bytes(w.format, w.outputs, w.inputs);
    require(bytes > 0, name, " is ", format, ", which this device lacks");
    require(tensor.dims()[1] == bytes, name,
            " does not have the size that packing it on this device gives");
  }
  w.data = exact(name, tensor, w.packed ? DataType::UINT8 : tensor.dtype());
  require(!w.packed || reinterpret_cast<uintptr_t>(w.data) % 16 == 0, name, " is not aligned");
  return w;
}

Activation Call::activation(const std::string& name, bool gated, const char* weight_name,
                            const Weight& weight) const {
  require(!gated || weight.outputs % 2 == 0, weight_name,
          " must have an even number of outputs to be gated, got ", weight.outputs);
  return {choose<Nonlinearity>("activation", name,
                               {{"none", Nonlinearity::kNone},
                                {"silu", Nonlinearity::kSilu},
                                {"gelu", Nonlinearity::kGelu},
                                {"gelu_tanh", Nonlinearity::kGeluTanh},
                                {"relu", Nonlinearity::kRelu},
                                {"relu2", Nonlinearity::kRelu2}}),
          gated};
}

Tensor Call::allocate(const Shape& shape, DataType dtype) const {
  return recording_ ? recording_->allocate(shape, dtype, place_)
                    : allocate_tensor(shape, dtype, place_);
}

void* Call::activation_output(const Shape& shape, DataType dtype) {
  void* data = output<void>(shape, kernel_type(dtype));
  outputs_.back().dtype = dtype;
  return data;
}

void* Call::make_workspace(size_t bytes) {
  if (bytes == 0) return nullptr;
  size_t room = bytes + kWorkspaceAlignment;
  held_.push_back(allocate({static_cast<int64_t>(room)}, DataType::UINT8));
  void* start = address(held_.back());
  return std::align(kWorkspaceAlignment, bytes, start, room);
}

Tensors Call::results() const {
  Tensors tensors;
  for (const auto& [tensor, dtype] : outputs_) {
    const bool narrow = tensor.dtype() != dtype;
    require(!(narrow && recording_), "a 16-bit result needs a conversion that cannot be replayed");
    tensors.push_back(narrow ? paddle::experimental::cast(tensor, dtype) : tensor);
  }
  return tensors;
}

}  // namespace pm::binding
