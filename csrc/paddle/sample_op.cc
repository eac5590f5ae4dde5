#include "call.h"
#include "registry.h"

namespace pm::binding {
namespace {

Tensors sample(const Tensor& logits, const OptionalTensor& temperature, const OptionalTensor& top_k,
               const OptionalTensor& top_p, const OptionalTensor& seeds,
               const OptionalTensor& repetition_penalty, const OptionalTensor& history) {
  Call call("sample", "logits", logits);
  call.expect_shape("logits", logits, "[rows, vocabulary]", {kAnySize, kAnySize});
  SampleArgs a{};
  a.rows = logits.dims()[0];
  a.vocab_size = logits.dims()[1];
  call.require(a.vocab_size >= 1 && a.vocab_size <= kMaxDim, "logits must have 1 to ", kMaxDim,
               " columns, got ", a.vocab_size);
  call.require(!temperature || seeds, "seeds must be given with temperature");
  call.require(temperature || !(top_k || top_p), "temperature must be given with top_k or top_p");
  call.require(!repetition_penalty || history, "history must be given with repetition_penalty");
  const auto per_row = [&](const char* name, const OptionalTensor& values) -> const float* {
    if (!values) return nullptr;
    call.expect_shape(name, *values, "[rows]", {a.rows});
    return call.floats(name, *values);
  };
  a.logits = call.floats("logits", logits);
  a.temperature = per_row("temperature", temperature);
  a.top_p = per_row("top_p", top_p);
  a.repetition_penalty = per_row("repetition_penalty", repetition_penalty);
  if (top_k) {
    call.expect_shape("top_k", *top_k, "[rows]", {a.rows});
    a.top_k = call.indices("top_k", *top_k);
  }
  if (seeds) {
    call.expect_shape("seeds", *seeds, "[rows, (seed, draw)]", {a.rows, 2});
    a.seeds = static_cast<const int64_t*>(call.exact("seeds", *seeds, DataType::INT64));
  }
  if (history) {
    call.expect_shape("history", *history, "[rows, tokens]", {a.rows, kAnySize});
    a.history = call.indices("history", *history);
    a.history_width = history->dims()[1];
  }
  a.ids = call.output<int32_t>({a.rows}, DataType::INT32);
  a.logprobs = call.output<float>({a.rows}, DataType::FLOAT32);
  return call.launch(&Backend::sample, a);
}

Shapes sample_shapes(const Shapes& inputs, const Attributes&) {
  return Shapes(2, {size_of(inputs[0], 0)});
}
DataTypes sample_types(const DataTypes&, const Attributes&) {
  return {DataType::INT32, DataType::FLOAT32};
}

const Registration<sample, sample_shapes, sample_types> sample_op(
    {"sample",
     {"logits", "temperature", "top_k", "top_p", "seeds", "repetition_penalty", "history"},
     {"ids", "logprobs"},
     {},
     /*has_float_result=*/false});

}  // namespace
}  // namespace pm::binding
