// Fused MoE: dispatch, both expert GEMMs and combine. Tokens are never copied. Each task owns a
// strip of the result (some tokens by 64 columns), and adds the experts' outputs to it in id order.
#include "cpu/kernels/matmul.h"

namespace pm::cpu::PM_ISA {
namespace {

// Longer inputs are processed in passes, which bounds the workspace and keeps a strip in cache.
constexpr int64_t kPassTokens = 2048;
// A strip has at least this many tokens, because every strip reads the weights again.
constexpr int64_t kMinStripTokens = 32;

struct Workspace {
  Workspace(Arena& arena, const FusedMoeArgs& a)
      : tokens(min64(a.selected.tokens, kPassTokens)),
        rows(tokens * a.selected.top_k),
        offsets(arena.alloc<int32_t>(a.down.groups + 1)),
        row_tokens(arena.alloc<int32_t>(rows)),
        token_rows(arena.alloc<int32_t>(rows)),
        row_weights(arena.alloc<float>(rows)),
        hidden(arena.alloc<float>(rows * a.down.inputs)),
        outputs(arena.alloc<float>(tokens <= kMinStripTokens ? rows * a.down.outputs : 0)),
        x_input(arena, a.gate_up, tokens, rows),
        hidden_input(arena, a.down, rows, rows),
        blocks(arena, a.down.groups, rows) {}
  int64_t tokens, rows;
  int32_t *offsets, *row_tokens, *token_rows;
  float *row_weights, *hidden, *outputs;
  GemmInput x_input, hidden_input;
  RowBlocks blocks;
};

struct StripScratch {
  StripScratch(Arena& arena, const Weight& down, int64_t tokens)
      : sums(arena.alloc<float>(kMaxBlockRows * kPanelColumns)),
        strip(arena.alloc<float>(tokens * kPanelColumns)),
        panel(alloc_panel_scratch(arena, down)) {}
  float *sums, *strip;
  char* panel;
};

// A block's rows are in token order, so those of tokens [begin, end) are consecutive.
RowBlock rows_of_tokens(RowBlock block, const int32_t* row_tokens, int64_t begin, int64_t end) {
  for (; block.rows > 0 && row_tokens[block.first] < begin; --block.rows) ++block.first;
  while (block.rows > 0 && row_tokens[block.first + block.rows - 1] >= end) --block.rows;
  return block;
}

// With too few strips to occupy the threads, each panel of each expert is a task instead. Rows are
// added in the same order as in a strip, so the result has the same bits.
void project_down_by_expert(const Workspace& w, const Weight& down, const float* bias,
                            int64_t tokens, float* out) {
  gemm_row_blocks(w.hidden_input, w.blocks, down, bias, Activation{}, w.outputs);
  const int64_t rows = w.offsets[down.groups], width = down.outputs;
  parallel_rows(tokens, rows / tokens * width, 0, [&](int64_t token, char*) {
    float* total = out + token * width;
    std::memset(total, 0, width * sizeof(float));
    for (int64_t row = 0; row < rows; ++row) {
      if (w.row_tokens[row] == token)
        add_scaled(total, w.outputs + row * width, splat(w.row_weights[row]), width, total);
    }
  });
}

void project_down(const Workspace& w, const Weight& down, const float* bias, int64_t tokens,
                  float* out) {
  if (w.tokens <= kMinStripTokens && panel_count(down.outputs) < 4 * thread_count()) {
    return project_down_by_expert(w, down, bias, tokens, out);
  }
  const int64_t panels = panel_count(down.outputs);
  const int64_t token_splits = ceil_div(2 * thread_count(), panels);
  const int64_t strip_tokens = max64(ceil_div(tokens, token_splits), kMinStripTokens);
  const int64_t tasks = ceil_div(tokens, strip_tokens) * panels;
  parallel_for(tasks, bytes_of<StripScratch>(down, strip_tokens), [&](int64_t task, char* memory) {
    const auto scratch = lay_out<StripScratch>(memory, down, strip_tokens);
    const int64_t begin = task / panels * strip_tokens, end = min64(begin + strip_tokens, tokens);
    const int64_t output = task % panels * kPanelColumns;
    const int64_t columns = min64(kPanelColumns, down.outputs - output);
    std::memset(scratch.strip, 0, (end - begin) * kPanelColumns * sizeof(float));
    for (int64_t b = 0; b < w.blocks.count(); ++b) {
      const RowBlock block = rows_of_tokens(w.blocks[b], w.row_tokens, begin, end);
      if (block.rows == 0) continue;
      const char* next =
          b + 1 < w.blocks.count()
              ? panel_start(down, w.blocks[b + 1].group, output)
              : panel_start(down, w.blocks[0].group, (task + 1) % panels * kPanelColumns);
      gemm_panel(w.hidden_input, block, down, output, next, scratch.panel, scratch.sums,
                 kPanelColumns);
      for (int64_t r = 0; r < block.rows; ++r) {
        const Floats weight = splat(w.row_weights[block.first + r]);
        float* sums = scratch.sums + r * kPanelColumns;
        if (bias)
          add_scaled(sums, bias + block.group * down.outputs + output, splat(1), columns, sums);
        float* total = scratch.strip + (w.row_tokens[block.first + r] - begin) * kPanelColumns;
        for (int64_t c = 0; c < columns; c += kLanes) {
          store(total + c, fma(weight, load(sums + c), load(total + c)));
        }
      }
    }
    for (int64_t token = begin; token < end; ++token) {
      std::memcpy(out + token * down.outputs + output,
                  scratch.strip + (token - begin) * kPanelColumns, columns * sizeof(float));
    }
  });
}

}  // namespace

size_t workspace_bytes(const FusedMoeArgs& a) { return bytes_of<Workspace>(a); }

void run(const FusedMoeArgs& a, void* memory, void*) {
  auto w = lay_out<Workspace>(memory, a);
  for (int64_t first = 0; first < a.selected.tokens; first += kPassTokens) {
    SelectedExperts selected = a.selected;
    selected.tokens = min64(kPassTokens, a.selected.tokens - first);
    selected.expert_ids += first * selected.top_k;
    run(DispatchArgs{selected, a.down.groups, w.offsets, w.row_tokens, w.token_rows}, nullptr,
        nullptr);
    const float* weights = a.weights + first * selected.top_k;
    for (int64_t pair = 0; pair < selected.tokens * selected.top_k; ++pair) {
      if (w.token_rows[pair] >= 0) w.row_weights[w.token_rows[pair]] = weights[pair];
    }

    const float* x = static_cast<const float*>(a.x) + first * a.gate_up.inputs;
    w.blocks.split(w.offsets, a.gate_up);
    w.x_input.prepare(x, selected.tokens, w.row_tokens, w.blocks);
    gemm_row_blocks(w.x_input, w.blocks, a.gate_up, a.gate_up_bias, a.activation, w.hidden);
    w.hidden_input.prepare(w.hidden, w.offsets[a.down.groups], nullptr, w.blocks);
    project_down(w, a.down, a.down_bias, selected.tokens,
                 static_cast<float*>(a.out) + first * a.down.outputs);
  }
}

}  // namespace pm::cpu::PM_ISA
