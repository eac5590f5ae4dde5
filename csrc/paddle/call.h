// One call of an op: checks its tensors, makes its outputs and launches its kernel.
#pragma once

#include <initializer_list>
#include <sstream>
#include <string>
#include <utility>

#include "device.h"
#include "recording.h"

namespace pm::binding {

// In a shape pattern, a size that is not checked.
constexpr int64_t kAnySize = -1;
using ShapePattern = std::initializer_list<int64_t>;

// How a weight crosses the op interface. `format` is "plain", or names the format of the packed
// uint8 [groups, bytes] tensor, whose matrices are [outputs, inputs].
struct WeightArgument {
  const char* name;
  const Tensor& tensor;
  const std::string& format;
  int64_t outputs, inputs;
};

std::string describe(const Shape& shape);
DataType type_named(const std::string& name);

class Call {
 public:
  // `lead` decides the device and the type of the activations.
  Call(const char* op, const char* lead_name, const Tensor& lead);

  template <class... Parts>
  void require(bool condition, const Parts&... parts) const {
    if (condition) return;
    std::ostringstream message;
    (message << ... << parts);
    fail(message.str());
  }

  template <class Value>
  Value choose(const char* name, const std::string& given,
               std::initializer_list<std::pair<const char*, Value>> choices) const {
    for (const auto& choice : choices) {
      if (given == choice.first) return choice.second;
    }
    std::string names;
    for (const auto& choice : choices)
      names += std::string(names.empty() ? "" : ", ") + choice.first;
    fail(std::string(name) + " must be one of " + names + "; got '" + given + "'");
  }

  // `meaning` spells the pattern out for the error, as in "[tokens, top_k]".
  void expect_shape(const char* name, const Tensor& tensor, const char* meaning,
                    ShapePattern pattern) const;

  const Backend& backend() const { return *device_.backend; }
  void* stream() const { return device_.stream; }
  DType float_type(const char* name, const Tensor& tensor) const;
  // The type in which the kernel sees activations.
  DType dtype() const;
  // The type in which the kernel writes an output that is asked for by name.
  DType output_type(const std::string& name) const;

  // Pointers to checked, dense inputs, valid for the length of the call.
  const void* activations(const char* name, const Tensor& tensor);
  const float* floats(const char* name, const Tensor& tensor);
  const int32_t* indices(const char* name, const Tensor& tensor);
  const void* exact(const char* name, const Tensor& tensor, DataType dtype);
  void* in_place(const char* name, const Tensor& tensor);
  // `plain_rank` is 2 for one matrix and 3 for a stack.
  Weight weight(const WeightArgument& argument, int plain_rank);
  WeightFormat weight_format(const std::string& name) const;
  Activation activation(const std::string& name, bool gated, const char* weight_name,
                        const Weight& weight) const;

  template <class T>
  T* output(const Shape& shape, DataType dtype) {
    outputs_.push_back({allocate(shape, dtype), dtype});
    return static_cast<T*>(address(outputs_.back().tensor));
  }
  // Given back as `dtype`, whatever type the kernel writes.
  void* activation_output(const Shape& shape, DataType dtype);

  // Runs the kernel and returns the outputs in the order in which they were made.
  template <class Args>
  Tensors launch(Kernel<Args> Backend::* entry, const Args& args) {
    const Kernel<Args> kernel = backend().*entry;
    void* workspace = make_workspace(kernel.workspace_bytes(&args));
    const auto run = [=](void* stream) { return kernel.run(&args, workspace, stream); };
    if (const char* error = run(device_.stream)) fail(error);
    if (recording_) recording_->add(op_, lead_, backend(), run);
    return results();
  }

 private:
  struct Output {
    Tensor tensor;
    DataType dtype;
  };

  [[noreturn]] void fail(const std::string& message) const;
  static void* address(const Tensor& tensor);
  DataType kernel_type(DataType dtype) const;
  void check_usable(const char* name, const Tensor& tensor) const;
  void* hold(const char* name, Tensor tensor, DataType dtype);
  Tensor allocate(const Shape& shape, DataType dtype) const;
  void* make_workspace(size_t bytes);
  Tensors results() const;

  const char *op_, *lead_name_;
  const Tensor& lead_;
  phi::Place place_;
  Device device_{};
  Recording* recording_ = Recording::active();
  Tensors held_;
  std::vector<Output> outputs_;
};

}  // namespace pm::binding
