#include "ops/op.h"

#include <algorithm>
#include <clocale>
#include <cstdlib>
#include <limits>

namespace pm::binding {
namespace {

constexpr std::string_view kTypeNames[] = {"float32", "float16", "bfloat16", "float64",     "int8",
                                           "uint8",   "int32",   "int64",    "another type"};

void parse(std::string_view text, bool* value) { *value = text == "True"; }
void parse(std::string_view text, int64_t* value) {
  *value = std::strtoll(text.data(), nullptr, 10);
}
void parse(std::string_view text, std::string_view* value) { *value = text; }
void parse(std::string_view text, TensorView*) { require(false, "expected a tensor, got ", text); }
void parse(std::string_view text, float* value) {
  // The process's own locale may have a decimal comma.
  static const locale_t c_locale = newlocale(LC_ALL_MASK, "C", nullptr);
  *value = strtod_l(text.data(), nullptr, c_locale);
}

std::string format(const Value& value) {
  if (const bool* flag = std::get_if<bool>(&value)) return *flag ? "True" : "False";
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text.precision(std::numeric_limits<float>::max_digits10);
  std::visit([&](const auto& scalar) { text << scalar; }, value);
  return text.str();
}

}  // namespace

ScalarType scalar_type(std::string_view name) {
  return ScalarType(std::find(kTypeNames, kTypeNames + kOther, name) - kTypeNames);
}

const char* type_name(ScalarType dtype) { return kTypeNames[dtype].data(); }

int64_t TensorView::numel() const {
  int64_t count = 1;
  for (int i = 0; i < rank; ++i) count *= dims[i];
  return count;
}

std::ostream& operator<<(std::ostream& stream, const TensorView& tensor) {
  stream << "[";
  for (int i = 0; i < tensor.rank; ++i) {
    stream << (i ? ", " : "") << (tensor.dims[i] < 0 ? "*" : std::to_string(tensor.dims[i]));
  }
  return stream << "]";
}

Op::Op(const char* name, const std::vector<Parameter>& declared,
       OutputSpecs (*infer)(const Arguments&), void (*run)(Call&), bool is_eager_only)
    : name(name), infer(infer), run(run), is_eager_only(is_eager_only) {
  for (const Parameter& parameter : declared) {
    auto& tensors = parameter.is_optional ? optional_tensors : required_tensors;
    if (parameter.is_tensor()) tensors.push_back(parameters.size());
    parameters.push_back(parameter);
    if (!parameter.is_weight) continue;
    parameters.push_back(option((parameter.name + "_format").c_str(), "plain"));
    parameters.push_back(option((parameter.name + "_outputs").c_str(), 0));
    parameters.push_back(option((parameter.name + "_inputs").c_str(), 0));
  }
  all().push_back(this);
}

std::vector<const Op*>& Op::all() {
  static std::vector<const Op*> ops;
  return ops;
}

const Op& Op::named(std::string_view name) {
  const auto found =
      std::find_if(all().begin(), all().end(), [&](const Op* op) { return op->name == name; });
  require(found != all().end(), "there is no op ", name);
  return **found;
}

Arguments::Arguments(const Op& op) : op(&op) {
  values.reserve(op.parameters.size());
  for (const Parameter& parameter : op.parameters) values.push_back(parameter.default_value);
}

Arguments::WeightLayout Arguments::weight_layout(std::string_view name) const {
  const size_t i = op->index_of(name);
  const TensorView& tensor = std::get<TensorView>(values[i]);
  const auto format =
      op->parameters[i].is_weight ? std::get<std::string_view>(values[i + 1]) : "plain";
  if (format == "plain") return {format, tensor.size(-2), tensor.size(-1)};
  return {format, std::get<int64_t>(values[i + 2]), std::get<int64_t>(values[i + 3])};
}

DescribedCall parse_call(const std::vector<std::string>& words) {
  const Op& op = Op::named(words.at(0));
  DescribedCall call{Arguments(op), {}};
  call.inputs.reserve(words.size());
  for (auto word = words.begin() + 1; word != words.end(); ++word) {
    const size_t equals = word->find('=');
    const size_t index = op.index_of(std::string_view(*word).substr(0, equals));
    if (equals == std::string::npos) {
      call.inputs.push_back(index);
    } else {
      std::visit([&](auto& value) { parse(std::string_view(*word).substr(equals + 1), &value); },
                 call.arguments.values[index]);
    }
  }
  return call;
}

std::vector<std::string> format_call(const DescribedCall& call) {
  const Op& op = *call.arguments.op;
  std::vector<std::string> words{op.name};
  for (size_t index : call.inputs) words.push_back(op.parameters[index].name);
  for (size_t i = 0; i < op.parameters.size(); ++i) {
    if (call.arguments.values[i] == op.parameters[i].default_value) continue;
    words.push_back(op.parameters[i].name + "=" + format(call.arguments.values[i]));
  }
  return words;
}

}  // namespace pm::binding
