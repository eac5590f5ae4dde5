#include "paddle_call.h"

#include <algorithm>

#include "paddle/phi/core/dense_tensor.h"
#include "recording.h"
#include "tensor_math.h"

namespace pm::binding {
namespace {

// In the order of ScalarType.
constexpr DataType kPaddleTypes[] = {DataType::FLOAT32, DataType::FLOAT16, DataType::BFLOAT16,
                                     DataType::FLOAT64, DataType::INT8,    DataType::UINT8,
                                     DataType::INT32,   DataType::INT64};

void* data_of(const Tensor& tensor) {
  return tensor.numel() == 0 ? nullptr : const_cast<void*>(tensor.data());
}

class PaddleCall final : public Call {
 public:
  explicit PaddleCall(Arguments arguments) : Call(std::move(arguments)) {}

  // The CPU's kernels write float32, which is converted here to each output's declared type.
  Tensors finish() {
    for (size_t i = 0; i < outputs_.size(); ++i)
      results[i] = as_type(results[i], paddle_type(outputs_[i].dtype));
    return std::move(results);
  }

  Tensors results;

 private:
  void prepare() override {
    // The first tensor that has elements gives the device, as Paddle may lose an empty one's place.
    const auto name_on_device = [&] { return op->parameters[on_device_].name.c_str(); };
    bool is_placed = false;
    for (size_t i = 0; i < values.size(); ++i) {
      TensorView* view = std::get_if<TensorView>(&values[i]);
      if (!view) continue;
      const std::string& name = op->parameters[i].name;
      require(*view || op->parameters[i].is_optional, name, " must be given");
      if (!*view) continue;
      const Tensor& tensor = tensor_of(*view);
      *view = view_of(name, tensor);
      if (!is_placed && (i == 0 || view->data)) on_device_ = i, place_ = tensor.place();
      if (!view->data) continue;
      is_placed = true;
      require(tensor.place() == place_, name, " is on ", tensor.place(), " but ", name_on_device(),
              " is on ", place_);
      if (recording_) recording_->retain(tensor);
    }
    try {
      const Device device = open_device(on_device());
      backend_ = device.backend;
      stream_ = device.stream;
    } catch (const std::invalid_argument& error) {
      require(false, name_on_device(), " is on ", place_, ": ", error.what());
    }
    is_recorded_ = recording_;
  }

  void* convert(std::string_view name, const TensorView& view, ScalarType dtype) override {
    require(!recording_, name, " would need a conversion, which a replay could not repeat");
    Tensor tensor = dense(tensor_of(view));
    // Clipped first, so that an index past 2^31 stays out of range instead of wrapping into it.
    if (dtype == kInt32 && view.dtype == kInt64)
      tensor = api::clip(tensor, int64_t{INT32_MIN}, int64_t{INT32_MAX});
    return data_of(temporaries_.emplace_back(as_type(tensor, paddle_type(dtype))));
  }

  void* allocate_output(const OutputSpec& spec, ScalarType written) override {
    require(written == spec.dtype || !recording_,
            "a 16-bit result needs a conversion that cannot be replayed");
    return data_of(results.emplace_back(allocate(spec.shape, paddle_type(written))));
  }

  void* allocate_workspace(int64_t bytes) override {
    return data_of(temporaries_.emplace_back(allocate({bytes}, DataType::UINT8)));
  }

  void record(std::function<const char*(void*)> launch) override {
    recording_->add(op->name.c_str(), on_device(), *backend_, std::move(launch));
  }

  Tensor allocate(const Shape& shape, DataType dtype) const {
    return recording_ ? recording_->allocate(shape, dtype, place_)
                      : allocate_tensor(shape, dtype, place_);
  }

  const Tensor& on_device() const { return tensor_of(std::get<TensorView>(values[on_device_])); }

  size_t on_device_ = 0;  // the index of the parameter that gives the device
  phi::Place place_;
  Recording* recording_ = Recording::active();
  Tensors temporaries_;
};

}  // namespace

ScalarType scalar_type(DataType dtype) {
  return ScalarType(std::find(kPaddleTypes, kPaddleTypes + kOther, dtype) - kPaddleTypes);
}

// Only shape inference can pass kOther, and the op refuses such an input when it runs.
DataType paddle_type(ScalarType dtype) { return kPaddleTypes[dtype == kOther ? kFloat32 : dtype]; }

TensorView view_of(std::string_view name, const Tensor& tensor) {
  require(
      tensor.defined() && tensor.is_dense_tensor() && (tensor.initialized() || tensor.numel() == 0),
      name, " must be a dense tensor that holds data");
  const auto& meta = static_cast<const phi::DenseTensor*>(tensor.impl().get())->meta();
  return {&tensor,          data_of(tensor),         meta.dims.Get(),
          meta.dims.size(), scalar_type(meta.dtype), meta.is_contiguous()};
}

Tensors run_op(Arguments arguments) {
  PaddleCall call(std::move(arguments));
  call.run();
  return call.finish();
}

Tensors run_op(const char* name, const Tensors& tensors,
               std::initializer_list<std::pair<const char*, Value>> options) {
  Arguments arguments(Op::named(name));
  auto next = tensors.begin();
  for (Value& value : arguments.values) {
    if (!std::holds_alternative<TensorView>(value) || next == tensors.end()) continue;
    if (next->defined()) value = handle_of(*next);
    ++next;
  }
  for (const auto& [option, value] : options)
    arguments.values[arguments.op->index_of(option)] = value;
  return run_op(std::move(arguments));
}

void set_results(Call& call, Tensors results) {
  static_cast<PaddleCall&>(call).results = std::move(results);
}

}  // namespace pm::binding
