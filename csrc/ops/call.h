// One call of an op: checks its tensors, makes its outputs and launches its kernel. A host
// framework derives from Call to supply memory and conversions.
#pragma once

#include <functional>
#include <initializer_list>
#include <utility>

#include "kernels.h"
#include "ops/op.h"

namespace pm::binding {

template <class T>
T choose(const char* name, std::string_view given,
         std::initializer_list<std::pair<std::string_view, T>> choices) {
  for (const auto& choice : choices) {
    if (given == choice.first) return choice.second;
  }
  std::string names;
  for (const auto& choice : choices) (names += names.empty() ? "" : ", ") += choice.first;
  throw std::invalid_argument(name + (" must be one of " + names) + "; got '" + std::string(given) +
                              "'");
}

// The bytes that one matrix takes when the back end packs it.
size_t packed_matrix_bytes(const Backend& backend, std::string_view format, int64_t outputs,
                           int64_t inputs);

class Call : public Arguments {
 public:
  // Runs the op, and puts its name in front of any error.
  void run();

  // Checks a tensor's shape and returns the tensor; an absent optional tensor passes. `meaning`
  // names the axes for the error message, as in "[tokens, top_k]".
  const TensorView& expect_shape(std::string_view name, const char* meaning,
                                 std::initializer_list<int64_t> pattern) const;

  // Returns an integer option, after checking that it is in [min, max].
  int64_t integer_in(std::string_view name, int64_t min, int64_t max) const;
  // Returns a float option, after checking that it is neither negative nor NaN.
  float non_negative(std::string_view name) const;

  // Returns a tensor's type, after checking that it is float32, float16 or bfloat16.
  ScalarType float_type(std::string_view name) const;
  // The type of the kernel's activations, taken from the first tensor or from the "dtype" option.
  // The CPU's kernels always work in float32.
  DType dtype() const;
  DType named_dtype() const;

  // These check a tensor's type and return its dense data, which is valid until the call ends. They
  // return null for an optional tensor that was not given.
  const void* activations(std::string_view name);
  const float* floats(std::string_view name);
  const int32_t* indices(std::string_view name);
  const void* exact(std::string_view name, ScalarType dtype);
  void* in_place(std::string_view name);
  // `plain_rank` is 2 for one matrix and 3 for a stack of them.
  Weight weight(std::string_view name, int plain_rank);
  // Reads the options "activation" and "gated", for a GEMM whose outputs come from `source`. An op
  // that allows clamped_swiglu also has the options "swiglu_alpha" and "swiglu_limit".
  Activation activation(const char* source, int64_t outputs, bool allows_clamped = false) const;

  // Allocates the next of the outputs that the op's `infer` declares. Check the arguments first.
  template <class T = void>
  T* output() {
    const OutputSpec& spec = next_output();
    return static_cast<T*>(allocate_output(spec, kernel_type(spec.dtype)));
  }
  // The same for a kernel that only copies, and so writes 16-bit values on the CPU too.
  void* exact_output() {
    const OutputSpec& spec = next_output();
    return allocate_output(spec, spec.dtype);
  }
  // Memory for passing values from one of the op's launches to the next.
  void* aligned_workspace(size_t bytes);

  template <class Args>
  void launch(Kernel<Args> Backend::* entry, const Args& args) {
    const Kernel<Args> kernel = backend_->*entry;
    void* workspace = aligned_workspace(kernel.workspace_bytes(&args));
    run_and_record([=](void* stream) { return kernel.run(&args, workspace, stream); });
  }
  void launch(const CollectiveArgs& args) {
    require(!is_recorded_ || !args.sent, "an all-to-all cannot be recorded, as its sizes change");
    run_and_record([=](void* stream) { return args.communicator->run(&args, stream); });
  }

  const Backend& backend() const { return *backend_; }

 protected:
  explicit Call(Arguments arguments) : Arguments(std::move(arguments)) {}
  ~Call() = default;

  // Sets the back end, the stream and the tensors' views, if the constructor could not.
  virtual void prepare() {}
  // Returns a dense copy of a tensor in `dtype`.
  virtual void* convert(std::string_view name, const TensorView& tensor, ScalarType dtype) = 0;
  // The kernel writes values of type `written`. The host converts them if the spec's type differs.
  virtual void* allocate_output(const OutputSpec& spec, ScalarType written) = 0;
  virtual void* allocate_workspace(int64_t bytes) = 0;
  virtual void record(std::function<const char*(void* stream)>) {}

  const Backend* backend_ = nullptr;
  void* stream_ = nullptr;
  bool is_recorded_ = false;
  OutputSpecs outputs_;

 private:
  ScalarType kernel_type(ScalarType dtype) const;
  void* data_as(std::string_view name, const TensorView& tensor, ScalarType dtype);

  const OutputSpec& next_output() {
    if (output_count_ == 0) outputs_ = op->infer(*this);
    return outputs_.at(output_count_++);
  }

  template <class Launch>
  void run_and_record(const Launch& launch) {
    if (const char* error = launch(stream_)) throw std::invalid_argument(error);
    if (is_recorded_) record(launch);
  }

  size_t output_count_ = 0;
};

}  // namespace pm::binding
