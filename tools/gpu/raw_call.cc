// Runs the ops of csrc/ops on raw pointers, through a C interface that raw_ops.py calls. Every
// function that returns a string returns null or an error message.
#include "common/backend_table.h"
#include "ops/call.h"

#define PM_EXPORT extern "C" __attribute__((visibility("default")))

namespace pm::binding {

struct RawTensor {
  void* data;
  const int64_t* dims;
  int rank;
  const char* dtype;
};

// Returns memory that lasts until the call ends, or for an output until the caller drops it.
using Allocate = void* (*)(const int64_t* dims, int rank, const char* dtype, bool is_output);

class RawCall final : public Call {
 public:
  RawCall(Arguments arguments, const Backend* backend, void* stream, Allocate allocate)
      : Call(std::move(arguments)), allocate_(allocate) {
    backend_ = backend;
    stream_ = stream;
  }

 private:
  void* convert(std::string_view name, const TensorView&, ScalarType dtype) override {
    require(false, name, " must be ", dtype, ", as raw tensors are not converted");
    return nullptr;
  }
  void* allocate_output(const OutputSpec& spec, ScalarType written) override {
    return allocate_(spec.shape.data(), spec.shape.size(), type_name(written), true);
  }
  void* allocate_workspace(int64_t bytes) override { return allocate_(&bytes, 1, "uint8", false); }

  Allocate allocate_;
};

// `words` and `tensors` are a call as parse_call reads it.
PM_EXPORT const char* raw_call(const Backend* backend, void* stream, const char* const* words,
                               int word_count, const RawTensor* tensors, Allocate allocate) {
  return catch_errors([&] {
    const std::vector<std::string> text(words, words + word_count);
    DescribedCall call = parse_call(text);
    for (size_t index : call.inputs) {
      const RawTensor& raw = *tensors++;
      call.arguments.values[index] =
          TensorView{&raw, raw.data, raw.dims, raw.rank, scalar_type(raw.dtype)};
    }
    RawCall(std::move(call.arguments), backend, stream, allocate).run();
  });
}

PM_EXPORT const char* raw_packed_bytes(const Backend* backend, const char* format, int outputs,
                                       int inputs, size_t* bytes) {
  return catch_errors([&] { *bytes = packed_matrix_bytes(*backend, format, outputs, inputs); });
}

PM_EXPORT const char* raw_open(const Backend* backend, char* description, int size) {
  const char* error = backend->runtime->open(0);
  return error ? error : backend->runtime->describe(description, size);
}

PM_EXPORT const char* raw_list_variants(const Backend* backend, char* names, int size) {
  return backend->runtime->list_variants(names, size);
}

PM_EXPORT const char* raw_choose_variants(const Backend* backend, const char* names) {
  return backend->runtime->choose_variants(names);
}

PM_EXPORT const char* raw_synchronize(const Backend* backend, void* stream) {
  return backend->runtime->synchronize(stream);
}

}  // namespace pm::binding
