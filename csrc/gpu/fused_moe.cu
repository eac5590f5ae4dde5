// Fused MoE: dispatch, two grouped GEMMs and combine. The experts' outputs stay in float32 until
// they are weighted and summed, because a single one can overflow float16.
#include "gpu/matmul.h"

namespace pm::gpu {
namespace {

// Longer inputs are processed in passes, which bounds the workspace.
constexpr int64_t kPassRows = 1 << 16;

struct Workspace {
  Workspace(Arena& arena, const FusedMoeArgs& a)
      : hidden_dtype(operand_type(nullptr, a.dtype, a.down)),
        tokens(min64(a.selected.tokens, ceil_div(kPassRows, a.selected.top_k))),
        rows(tokens * a.selected.top_k),
        offsets(arena.alloc<int32_t>(a.down.groups + 1)),
        row_tokens(arena.alloc<int32_t>(rows)),
        token_rows(arena.alloc<int32_t>(rows)),
        hidden(arena.alloc<char>(rows * a.down.inputs * element_bytes(hidden_dtype))),
        outputs(arena.alloc<float>(rows * a.down.outputs)),
        reordered(arena.alloc<char>(max64(reordered_bytes(a.gate_up, rows, a.dtype),
                                          reordered_bytes(a.down, rows, hidden_dtype)))) {}
  DType hidden_dtype;
  int64_t tokens, rows;
  int32_t *offsets, *row_tokens, *token_rows;
  char* hidden;
  float* outputs;
  char* reordered;
};

}  // namespace

size_t workspace_bytes(const FusedMoeArgs& a) { return bytes_of<Workspace>(a); }

void run(const FusedMoeArgs& a, void* memory, void* stream) {
  const auto w = lay_out<Workspace>(memory, a);
  for (int64_t first = 0; first < a.selected.tokens; first += w.tokens) {
    SelectedExperts selected = a.selected;
    selected.tokens = min64(w.tokens, a.selected.tokens - first);
    selected.expert_ids += first * selected.top_k;
    const int64_t rows = selected.tokens * selected.top_k, bytes = element_bytes(a.dtype);
    const char* x = static_cast<const char*>(a.x) + first * a.gate_up.inputs * bytes;
    char* out = static_cast<char*>(a.out) + first * a.down.outputs * bytes;
    run(DispatchArgs{selected, a.down.groups, w.offsets, w.row_tokens, w.token_rows}, nullptr,
        stream);
    launch_matmul({a.dtype, x, selected.tokens, a.gate_up, nullptr, w.offsets, w.row_tokens,
                   a.activation, w.hidden_dtype, w.hidden, rows, /*per_head=*/false},
                  /*zero_tail=*/false, w.reordered, stream);
    launch_matmul({w.hidden_dtype, w.hidden, rows, a.down, nullptr, w.offsets, nullptr,
                   Activation{}, DType::kFloat32, w.outputs, rows, /*per_head=*/false},
                  /*zero_tail=*/false, w.reordered, stream);
    launch_combine({a.dtype, w.outputs, a.weights + first * selected.top_k, w.token_rows, rows,
                    selected.tokens, selected.top_k, a.down.outputs, out},
                   DType::kFloat32, stream);
  }
}

}  // namespace pm::gpu
