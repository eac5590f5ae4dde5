// Fused MoE: dispatch, two grouped GEMMs and combine. The experts' outputs stay in float32 until
// they are weighted and summed, because a single one can overflow float16. Only CUTLASS writes them
// in bfloat16.
#include "gpu/matmul.h"

namespace pm::gpu {
namespace {

// Longer inputs are processed in passes, which bounds the workspace.
constexpr int64_t kPassRows = 1 << 16;

constexpr GemmResult kIntermediate = GemmResult::kIntermediate;

// The buffers and the two GEMMs of one pass, whose `a` has only that pass's tokens.
struct Pass {
  Pass(Arena& arena, const FusedMoeArgs& a)
      : rows(a.selected.tokens * a.selected.top_k),
        offsets(arena.alloc<int32_t>(a.down.groups + 1)),
        row_tokens(arena.alloc<int32_t>(rows)),
        token_rows(arena.alloc<int32_t>(rows)) {
    const DType hidden_dtype = operand_type(nullptr, a.dtype, a.down);
    void* hidden = arena.alloc<char>(rows * a.down.inputs * element_bytes(hidden_dtype));
    gate_up = {
        a.dtype,    a.x,          a.selected.tokens, a.gate_up, a.gate_up_bias, offsets,
        row_tokens, a.activation, hidden_dtype,      hidden,    rows,           /*per_head=*/false};
    down = {hidden_dtype, hidden,           rows,    a.down, a.down_bias,       offsets, nullptr,
            Activation{}, DType::kBFloat16, nullptr, rows,   /*per_head=*/false};
    // A GEMM is planned by which of its arrays it has, and an Arena that only measures returns
    // null.
    static const int32_t kPresent = 0;
    if (!offsets) gate_up.offsets = gate_up.gather = down.offsets = &kPresent;
    if (!suits_cutlass(down, kIntermediate)) down.out_dtype = DType::kFloat32;
    down.out = arena.alloc<char>(rows * a.down.outputs * element_bytes(down.out_dtype));
    gemm_workspace = arena.alloc<char>(max64(matmul_workspace_bytes(gate_up, kIntermediate),
                                             matmul_workspace_bytes(down, kIntermediate)));
  }

  int64_t rows;
  int32_t *offsets, *row_tokens, *token_rows;
  MatmulArgs gate_up, down;
  void* gemm_workspace;
};

template <class Body>
void for_each_pass(const FusedMoeArgs& a, Body body) {
  const int64_t top_k = a.selected.top_k, tokens = ceil_div(kPassRows, top_k);
  for (int64_t first = 0; first < a.selected.tokens; first += tokens) {
    FusedMoeArgs part = a;
    part.selected.tokens = min64(tokens, a.selected.tokens - first);
    part.selected.expert_ids += first * top_k;
    part.weights += first * top_k;
    part.x = static_cast<const char*>(a.x) + first * a.gate_up.inputs * element_bytes(a.dtype);
    part.out = static_cast<char*>(a.out) + first * a.down.outputs * element_bytes(a.dtype);
    body(part);
  }
}

}  // namespace

size_t workspace_bytes(const FusedMoeArgs& whole) {
  size_t bytes = 0;
  for_each_pass(whole, [&](const FusedMoeArgs& a) { bytes = max64(bytes, bytes_of<Pass>(a)); });
  return bytes;
}

void run(const FusedMoeArgs& whole, void* memory, void* stream) {
  for_each_pass(whole, [&](const FusedMoeArgs& a) {
    const auto pass = lay_out<Pass>(memory, a);
    run(DispatchArgs{a.selected, a.down.groups, pass.offsets, pass.row_tokens, pass.token_rows},
        nullptr, stream);
    launch_matmul(pass.gate_up, kIntermediate, pass.gemm_workspace, stream);
    launch_matmul(pass.down, kIntermediate, pass.gemm_workspace, stream);
    launch_combine({a.dtype, pass.down.out, a.weights, pass.token_rows, pass.rows,
                    a.selected.tokens, a.selected.top_k, a.down.outputs, a.out},
                   pass.down.out_dtype, stream);
  });
}

}  // namespace pm::gpu
