#include "symbolic_shapes.h"

#include "graph_ops.h"
#include "paddle/pir/include/core/builtin_type.h"
#include "paddle/pir/include/dialect/shape/interface/infer_symbolic_shape/infer_symbolic_shape.h"

namespace pm::binding {
namespace {

using Context = pir::InferSymbolicShapeContext;
using Interface = pir::InferSymbolicShapeInterface;
using SymbolicShape = std::vector<symbol::DimExpr>;

// Lets an op's own `infer`, which works on integers, work on symbols. Each symbol stands in as a
// large prime, so a size that is a product of symbols and a constant can be factored again.
class Primes {
 public:
  int64_t encode(const symbol::DimExpr& size) {
    if (size.isa<int64_t>()) return size.Get<int64_t>();
    for (const auto& [prime, symbol] : symbols_) {
      if (symbol == size) return prime;
    }
    int64_t prime = symbols_.empty() ? 1'000'000 : symbols_.back().first + 1;
    for (int64_t divisor = 2; divisor * divisor <= prime; ++divisor) {
      if (prime % divisor == 0) ++prime, divisor = 1;
    }
    return symbols_.emplace_back(prime, size).first;
  }

  // Any other dynamic size, such as a difference, becomes a new symbol.
  symbol::DimExpr decode(int64_t size, Context* context) const {
    symbol::DimExpr product = 1;
    int64_t rest = size;
    for (const auto& [prime, symbol] : symbols_) {
      for (; rest > 0 && rest % prime == 0; rest /= prime) product = product * symbol;
    }
    return rest == size ? symbol::DimExpr(context->GetNextSymName()) : product * rest;
  }

 private:
  std::vector<std::pair<int64_t, symbol::DimExpr>> symbols_;
};

std::vector<std::string> words_of(const pir::Operation& operation) {
  std::vector<std::string> words;
  for (pir::Attribute word : operation.attribute<pir::ArrayAttribute>("call").AsVector())
    words.push_back(word.dyn_cast<pir::StrAttribute>().AsString());
  return words;
}

SymbolicShape input_shape(pir::Operation* operation, size_t index, Context* context) {
  return context->GetShapeOrDataForValue(operation->operand_source(index)).shape();
}

bool set_shapes(pir::Operation* operation, const std::vector<SymbolicShape>& shapes,
                Context* context) {
  if (shapes.size() != operation->num_results()) return false;
  for (size_t i = 0; i < shapes.size(); ++i) {
    context->SetShapeOrDataForValue(operation->result(i),
                                    symbol::TensorShapeOrDataDimExprs(shapes[i]));
  }
  return true;
}

bool infer_forward(pir::Operation* operation, Context* context) {
  const std::vector<std::string> words = words_of(*operation);
  DescribedCall call = parse_call(words);
  const Op& op = *call.arguments.op;
  Primes primes;
  std::vector<Shape> inputs(call.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (const symbol::DimExpr& size : input_shape(operation, i, context))
      inputs[i].push_back(primes.encode(size));
    call.arguments.values[call.inputs[i]] = partial_view(inputs[i]);
  }
  std::vector<SymbolicShape> shapes;
  for (const OutputSpec& output : op.infer(call.arguments)) {
    const auto type = operation->result(shapes.size()).type().dyn_cast<pir::DenseTensorType>();
    SymbolicShape& shape = shapes.emplace_back();
    for (int64_t size : output.shape) {
      const int64_t known = type.dims()[shape.size()];
      shape.push_back(known >= 0 ? symbol::DimExpr(known) : primes.decode(size, context));
    }
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (op.parameters[call.inputs[i]].is_in_place)
      shapes.push_back(input_shape(operation, i, context));
  }
  return set_shapes(operation, shapes, context);
}

// A backward op starts with the forward op's inputs, and each gradient has its input's shape.
bool infer_backward(pir::Operation* operation, Context* context) {
  const std::vector<std::string> words = words_of(*operation);
  const DescribedCall call = parse_call(words);
  const Op& op = *call.arguments.op;
  std::vector<SymbolicShape> shapes;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (!find_gradient(op) || gets_gradient(op, call.inputs[i]))
      shapes.push_back(input_shape(operation, i, context));
  }
  return set_shapes(operation, shapes, context);
}

template <bool (*kInfer)(pir::Operation*, Context*)>
void attach(const std::string& name) {
  struct Model : Interface::Concept {
    Model() : Concept(kInfer) {}
  };
  pir::OpInfo info = pir::IrContext::Instance()->GetRegisteredOpInfo("custom_op." + name);
  if (info && !info.HasInterface<Interface>())
    info.AttachInterface(pir::InterfaceValue::Get<Interface, Model>());
}

}  // namespace

void attach_symbolic_shapes(const std::string& name) {
  attach<infer_forward>(name);
  attach<infer_forward>(name + "_");  // Paddle's name for an op that writes in place
  attach<infer_backward>(name + "_grad");
}

}  // namespace pm::binding
