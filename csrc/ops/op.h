// How an op is declared, and the arguments of one call. Nothing in this folder depends on Paddle.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace pm::binding {

// Throws std::invalid_argument, with the parts as its message, unless `condition` holds.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (condition) return;
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// The first three have the values of DType.
enum ScalarType { kFloat32, kFloat16, kBFloat16, kFloat64, kInt8, kUint8, kInt32, kInt64, kOther };
ScalarType scalar_type(std::string_view name);
const char* type_name(ScalarType dtype);
inline std::ostream& operator<<(std::ostream& stream, ScalarType dtype) {
  return stream << type_name(dtype);
}

using Shape = std::vector<int64_t>;
// A size that is not known while a graph is built, or is not checked in a shape pattern.
constexpr int64_t kAnySize = -1;

// Describes a tensor that the host framework owns. It prints as its shape.
struct TensorView {
  const void* handle = nullptr;  // the host's tensor, or null if an optional one was not given
  void* data = nullptr;
  const int64_t* dims = nullptr;
  int rank = 0;
  ScalarType dtype = kOther;
  bool contiguous = true;

  explicit operator bool() const { return handle; }
  bool operator==(const TensorView& other) const { return handle == other.handle; }
  Shape shape() const { return Shape(dims, dims + rank); }
  int64_t numel() const;
  // Returns kAnySize if there is no such axis. A negative axis counts from the end.
  int64_t size(int axis) const {
    return axis < -rank || axis >= rank ? kAnySize : dims[axis < 0 ? axis + rank : axis];
  }
};
std::ostream& operator<<(std::ostream& stream, const TensorView& tensor);

using Value = std::variant<TensorView, bool, int64_t, float, std::string_view>;

// A plain name declares a required tensor. The functions below declare the other kinds.
struct Parameter {
  Parameter(const char* name, Value value = TensorView{}) : name(name), default_value(value) {}
  bool is_tensor() const { return default_value.index() == 0; }

  std::string name;
  Value default_value;
  bool is_optional = false, is_in_place = false, is_weight = false;
};

inline Parameter with_flag(Parameter tensor, bool Parameter::* flag) {
  tensor.*flag = true;
  return tensor;
}
inline Parameter optional(Parameter tensor) { return with_flag(tensor, &Parameter::is_optional); }
inline Parameter in_place(Parameter tensor) { return with_flag(tensor, &Parameter::is_in_place); }
// A weight that may be packed. It adds three options: NAME_format, which is "plain" or the format
// of a packed uint8 [groups, bytes] tensor, and NAME_outputs and NAME_inputs for its matrices.
inline Parameter weight(Parameter tensor) { return with_flag(tensor, &Parameter::is_weight); }

// A saved program stores only the options that differ from their defaults, so an option's name,
// type and default must never change.
template <class T>
Parameter option(const char* name, T value) {
  using Stored = std::conditional_t<std::is_same_v<T, int>, int64_t,
                                    std::conditional_t<std::is_pointer_v<T>, std::string_view, T>>;
  return {name, Value(std::in_place_type<Stored>, value)};
}

struct OutputSpec {
  Shape shape;
  ScalarType dtype;
};
using OutputSpecs = std::vector<OutputSpec>;

class Arguments;
class Call;

// Defining an Op at namespace scope registers it.
struct Op {
  // `infer` gives the outputs' shapes and types. In a graph it runs before any check, and sees
  // either the inputs' shapes or their types. `run` checks the arguments and launches the kernel.
  Op(const char* name, const std::vector<Parameter>& parameters,
     OutputSpecs (*infer)(const Arguments&), void (*run)(Call&), bool is_eager_only = false);

  static std::vector<const Op*>& all();
  static const Op& named(std::string_view name);

  size_t index_of(std::string_view parameter) const {
    size_t i = 0;
    while (i < parameters.size() && parameters[i].name != parameter) ++i;
    require(i < parameters.size(), name, " has no argument '", parameter, "' in this version");
    return i;
  }

  std::string name;
  // The first is a tensor, which decides the device and the type of the activations.
  std::vector<Parameter> parameters;
  std::vector<size_t> required_tensors, optional_tensors;  // indices into `parameters`
  OutputSpecs (*infer)(const Arguments&);
  void (*run)(Call&);
  bool is_eager_only;  // it has no gradient, and no place in a Paddle program
};

// A value for each of an op's parameters. It does not own tensors or strings.
class Arguments {
 public:
  // Starts with no tensors, and with every option at its default.
  explicit Arguments(const Op& op);

  const TensorView& operator[](std::string_view name) const { return get<TensorView>(name); }
  bool flag(std::string_view name) const { return get<bool>(name); }
  int64_t integer(std::string_view name) const { return get<int64_t>(name); }
  float number(std::string_view name) const { return get<float>(name); }
  std::string_view text(std::string_view name) const { return get<std::string_view>(name); }
  const TensorView& first() const { return std::get<TensorView>(values[0]); }

  struct WeightLayout {
    std::string_view format;
    int64_t outputs, inputs;
  };
  // The format of a weight, whether plain or packed, and the shape of its matrices.
  WeightLayout weight_layout(std::string_view name) const;

  const Op* op;
  std::vector<Value> values;

 private:
  template <class T>
  const T& get(std::string_view name) const {
    return std::get<T>(values[op->index_of(name)]);
  }
};

// A call without its tensors, which a graph passes separately as the op's inputs.
struct DescribedCall {
  Arguments arguments;
  std::vector<size_t> inputs;  // the index of the parameter for each input
};

// Reads the op's name, the name of each tensor given, and "name=value" for each option that is set:
// {"linear", "x", "weight", "bias", "activation=silu"}. The words must outlive the result.
DescribedCall parse_call(const std::vector<std::string>& words);
// The inverse of parse_call. It leaves out the options that have their default values.
std::vector<std::string> format_call(const DescribedCall& call);

inline OutputSpecs no_outputs(const Arguments&) { return {}; }
inline OutputSpecs like_first_input(const Arguments& in) {
  return {{in.first().shape(), in.first().dtype}};
}
// Multiplies two sizes, either of which may be unknown.
inline int64_t size_product(int64_t a, int64_t b) { return a < 0 || b < 0 ? kAnySize : a * b; }
// The number of rows that a GEMM reads from `name`, through the gather `indices` if that is given.
inline int64_t gathered_count(const Arguments& in, const char* name, const char* indices) {
  return in[in[indices] ? indices : name].size(0);
}
// A gated activation halves the number of outputs.
inline int64_t activated_size(const Arguments& in, int64_t size) {
  return size > 0 && in.flag("gated") ? size / 2 : size;
}

}  // namespace pm::binding
