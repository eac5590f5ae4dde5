#include "ops/call.h"

namespace pm::binding {
namespace {

OutputSpecs sample_outputs(const Arguments& in) {
  const Shape rows{in["logits"].size(0)};
  return {{rows, kInt32}, {rows, kFloat32}};
}

void sample(Call& call) {
  const auto& logits = call.expect_shape("logits", "[rows, vocab_size]", {kAnySize, kAnySize});
  const int64_t rows = logits.size(0), vocab_size = logits.size(1);
  require(vocab_size >= 1 && vocab_size <= kMaxDim, "logits must have 1 to ", kMaxDim,
          " columns, got ", vocab_size);
  require(!call["temperature"] || call["seeds"], "seeds must be given with temperature");
  require(call["temperature"] || !(call["top_k"] || call["top_p"]),
          "temperature must be given with top_k or top_p");
  require(!call["repetition_penalty"] || call["history"],
          "history must be given with repetition_penalty");
  for (const char* name : {"temperature", "top_k", "top_p", "repetition_penalty"}) {
    call.expect_shape(name, "[rows]", {rows});
  }
  call.expect_shape("seeds", "[rows, (seed, draw)]", {rows, 2});
  const auto& history = call.expect_shape("history", "[rows, tokens]", {rows, kAnySize});
  call.launch(
      &Backend::sample,
      {call.floats("logits"), rows, vocab_size, call.floats("temperature"), call.indices("top_k"),
       call.floats("top_p"), static_cast<const int64_t*>(call.exact("seeds", kInt64)),
       call.floats("repetition_penalty"), call.indices("history"), history ? history.size(1) : 0,
       call.output<int32_t>(), call.output<float>()});
}

const Op sample_op("sample",
                   {"logits", optional("temperature"), optional("top_k"), optional("top_p"),
                    optional("seeds"), optional("repetition_penalty"), optional("history")},
                   sample_outputs, sample);

}  // namespace
}  // namespace pm::binding
