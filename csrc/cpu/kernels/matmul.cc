// The grouped GEMM: blocking, prefetching and the epilogue around the microkernel of tile.h.
#include "cpu/kernels/matmul.h"

#include "cpu/kernels/activation.h"
#include "cpu/kernels/groupwise.h"

namespace pm::cpu::PM_ISA {
namespace {

// A panel is read in passes of 128 KiB, so that this pass and the next fit the L2 cache.
constexpr int64_t kPassSlabs = 512;
// Float rows are four times the size of int8 rows, and compete with the panel for the cache.
constexpr int64_t kFloatBlockRows = kMaxBlockRows / 2;
// Blocks may shrink to this many rows, so that every thread has work.
constexpr int64_t kMinBlockRows = 4 * kMaxTileRows;

// Spreads the prefetching of the whole next panel over the computation of this one.
template <class Traits>
Prefetcher plan_prefetch(const TileGemm& p, int64_t tiles, int64_t bytes, const char* next,
                         const char* (&quarters)[Prefetcher::kStreams]) {
  if (!next || (p.rows == 1 && tiles == 1 && hardware_prefetch_is_faster())) return {};
  const int64_t length = bytes / Prefetcher::kStreams;
  for (int i = 0; i < Prefetcher::kStreams; ++i) quarters[i] = next + i * length;
  return {quarters, 0, length, tiles * tile_bursts<Traits>(p.rows, p.columns, p.words)};
}

void dequantize_sums(const TileGemm& p, WeightFormat format, const char* trailer,
                     const GemmInput& x, int64_t first_row) {
  for (int r = 0; r < p.rows; ++r) {
    const float row_scale = uses_hadamard(format) ? x.scale(first_row + r) : 1;
    float* out = p.out + r * p.out_stride;
    for (int64_t c = 0; c < p.columns; c += kLanes) {
      Floats sums = load(out + c);
      if (format == WeightFormat::kA8W8) {
        // This is unsigned because sums of offset activations may wrap until the offset is removed.
        const Bits code_sums = load<Bits>(trailer + offsetof(Trailer, code_sums) + 4 * c);
        sums = to_floats(Ints(Bits(sums) - code_sums * kInt8ActivationOffset));
      }
      store(out + c, sums * (load(trailer + 4 * c) * row_scale));
    }
  }
}

// A transposed weight's rows already have a panel's layout, but their stride thrashes the cache.
void copy_transposed(const Weight& w, int64_t first_row, int64_t rows, int64_t output,
                     int64_t columns, char* panel) {
  constexpr int64_t kRowsAhead = 16;
  const int64_t stride = row_bytes(w.format, w.outputs), bytes = row_bytes(w.format, columns);
  const char* from =
      static_cast<const char*>(w.data) + first_row * stride + row_bytes(w.format, output);
  for (int64_t row = 0; row < rows; ++row, from += stride) {
    // The last rows prefetch the first rows of the next panel.
    const int64_t wrap = row + kRowsAhead < rows ? 0 : bytes - rows * stride;
    prefetch(uintptr_t(from) + wrap + kRowsAhead * stride, bytes);
    write_panel_step(from, float_type(w.format), columns,
                     reinterpret_cast<float*>(panel + row * kSlabBytes));
  }
}

template <WeightFormat kFormat, class Traits>
void gemm_panel_as(const GemmInput& x, const RowBlock& block, const Weight& w, int64_t output,
                   const char* next, char* panel_scratch, float* out, int64_t out_stride) {
  constexpr int64_t kUnitBytes = unit_bytes(kFormat);
  constexpr int64_t kUnitWords = unit_inputs(kFormat) / (uses_hadamard(kFormat) ? 4 : 1);
  const char* start = panel_start(w, block.group, output);
  const int64_t units = unit_count(kFormat, w.inputs);
  const int64_t words = uses_hadamard(kFormat) ? units * kUnitWords : w.inputs;
  const int64_t tiles = ceil_div(block.rows, Traits::kRows);
  const int64_t passes =
      is_int4(kFormat) ? 1 : ceil_div(units, kPassSlabs * kSlabBytes / kUnitBytes);
  const int64_t pass_units = round_up(ceil_div(units, passes), Traits::kGroupWords ? 1 : 16);
  TileGemm p;
  p.step_bytes = kPanelColumns * Traits::kColumnBytes * (is_int4(kFormat) ? units : 1);
  p.columns = min64(kPanelColumns, w.outputs - output / kPanelColumns * kPanelColumns);
  p.out_stride = out_stride;
  for (int64_t unit = 0; unit < units; unit += pass_units) {
    const int64_t bytes = min64(pass_units, units - unit) * kUnitBytes;
    const bool last = unit + pass_units >= units;
    p.words = min64(pass_units * kUnitWords, words - unit * kUnitWords);
    p.accumulate = unit > 0;
    p.rows = ceil_div(block.rows, tiles);
    const char* quarters[Prefetcher::kStreams];
    Prefetcher prefetcher;
    if (w.packed) {
      p.panel = start + unit * kUnitBytes;
      prefetcher = plan_prefetch<Traits>(p, tiles, bytes, last ? next : p.panel + bytes, quarters);
    } else if (w.transposed) {
      copy_transposed(w, block.group * w.inputs + unit, p.words, output, p.columns, panel_scratch);
      p.panel = panel_scratch;
    } else {
      const int64_t stride = row_bytes(kFormat, w.inputs);
      if (p.columns % kLanes) std::memset(panel_scratch, 0, bytes);
      transpose_to_slabs(start + unit * 4, stride, p.columns,
                         min64(pass_units * 4, stride - unit * 4), kFormat, 0, panel_scratch);
      p.panel = panel_scratch;
    }
    const char* trailer = last && trailer_bytes(kFormat) ? p.panel + bytes : nullptr;
    if (trailer) prefetch(uintptr_t(trailer), trailer_bytes(kFormat));
    p.headers = p.panel;
    p.panel += is_int4(kFormat)  ? units * Int4Traits::kHeaderStride
               : is_fp8(kFormat) ? kSlabBytes
                                 : 0;
    // Tiles get nearly equal heights, because 4 + 3 rows keep the FMA units busier than 6 + 1.
    const int64_t short_rows = block.rows / tiles, tall_tiles = block.rows % tiles;
    for (int64_t t = 0, row = 0; t < tiles; ++t, row += p.rows) {
      p.rows = short_rows + (t < tall_tiles);
      for (int r = 0; r < p.rows; ++r) {
        p.x[r] = x.row(block.first + row + r) + unit * kUnitWords * 4;
        if (is_int4(kFormat)) p.x_sums[r] = x.group_values(block.first + row + r) + unit;
      }
      p.out = out + row * out_stride;
      gemm_tile<Traits>(p, prefetcher);
      if (trailer) dequantize_sums(p, kFormat, trailer, x, block.first + row);
    }
  }
}

// The epilogue applies the bias and the activation to one task's sums. `up` is null unless gated.
struct EpilogueArgs {
  const float *gate, *up, *gate_bias, *up_bias;
  int64_t stride, rows, columns;
  float* out;
  int64_t out_stride;
};

template <Nonlinearity kKind>
void epilogue_as(const Activation activation, const EpilogueArgs e) {
  for (int64_t r = 0; r < e.rows; ++r) {
    for (int64_t c = 0; c < e.columns; c += kLanes) {
      const auto biased = [&](const float* sums, const float* bias) {
        const Floats v = load(sums + r * e.stride + c);
        return bias ? v + load_n(bias + c, e.columns - c) : v;
      };
      Floats v = biased(e.gate, e.gate_bias), derivative;
      if constexpr (kKind == Nonlinearity::kClampedSwiglu) {
        v = clamped_swiglu(v, biased(e.up, e.up_bias), activation.alpha, activation.limit);
      } else {
        v = activate(kKind, v, &derivative);
        if (e.up) v *= biased(e.up, e.up_bias);
      }
      store_n(e.out + r * e.out_stride + c, v, e.columns - c);
    }
  }
}

void epilogue(Activation activation, const EpilogueArgs& e) {
  switch (activation.nonlinearity) {
    case Nonlinearity::kNone:
      return epilogue_as<Nonlinearity::kNone>(activation, e);
    case Nonlinearity::kSilu:
      return epilogue_as<Nonlinearity::kSilu>(activation, e);
    case Nonlinearity::kGelu:
      return epilogue_as<Nonlinearity::kGelu>(activation, e);
    case Nonlinearity::kGeluTanh:
      return epilogue_as<Nonlinearity::kGeluTanh>(activation, e);
    case Nonlinearity::kRelu:
      return epilogue_as<Nonlinearity::kRelu>(activation, e);
    case Nonlinearity::kRelu2:
      return epilogue_as<Nonlinearity::kRelu2>(activation, e);
    case Nonlinearity::kClampedSwiglu:
      return epilogue_as<Nonlinearity::kClampedSwiglu>(activation, e);
  }
}

struct BlockScratch {
  // A row holds a gate panel, and the two panels that its `up` columns can straddle.
  static constexpr int64_t kStride = 3 * kPanelColumns;
  BlockScratch(Arena& arena, const Weight& weight)
      : sums(arena.alloc<float>(kMaxBlockRows * kStride)),
        panel(alloc_panel_scratch(arena, weight)) {}
  float* sums;
  char* panel;
};

struct MatmulWorkspace {
  MatmulWorkspace(Arena& arena, const MatmulArgs& a)
      : x(arena, a.weight, a.x_rows, a.rows),
        blocks(arena, a.weight.groups, a.rows),
        head_offsets(arena.alloc<int32_t>(a.per_head ? a.weight.groups + 1 : 0)),
        head_rows(arena.alloc<int32_t>(a.per_head ? a.rows : 0)) {}
  GemmInput x;
  RowBlocks blocks;
  int32_t *head_offsets, *head_rows;
};

}  // namespace

RowBlocks::RowBlocks(Arena& arena, int64_t groups, int64_t max_rows)
    : blocks_(arena.alloc<RowBlock>(groups + max_rows / kMinBlockRows)) {}

void RowBlocks::split(const int32_t* offsets, const Weight& weight) {
  constexpr int64_t kTasksPerThread = 4;
  const int64_t wanted_blocks =
      ceil_div(kTasksPerThread * thread_count(), panel_count(weight.outputs / 2 + 1));
  const int64_t limit =
      min64(has_int8_activations(weight) ? kMaxBlockRows : kFloatBlockRows,
            max64(round_up(offsets[weight.groups] / wanted_blocks, kMaxTileRows), kMinBlockRows));
  count_ = 0;
  for (int64_t group = 0; group < weight.groups; ++group) {
    const int64_t end = offsets[group + 1], rows = end - offsets[group];
    if (rows == 0) continue;
    const int64_t step = round_up(ceil_div(rows, ceil_div(rows, limit)), kMaxTileRows);
    for (int64_t first = offsets[group]; first < end; first += step) {
      blocks_[count_++] = {group, first, min64(step, end - first)};
    }
  }
}

char* alloc_panel_scratch(Arena& arena, const Weight& weight) {
  return arena.alloc<char>(!weight.packed                ? kPassSlabs * kSlabBytes
                           : is_groupwise(weight.format) ? kExpandedBytes
                                                         : 0);
}

void gemm_panel(const GemmInput& x, const RowBlock& block, const Weight& weight, int64_t output,
                const char* next, char* panel_scratch, float* out, int64_t out_stride) {
  using F = WeightFormat;
  // The entries are in the order of WeightFormat.
  static constexpr decltype(&gemm_panel) kByFormat[] = {
      gemm_panel_as<F::kFloat32, FourStreams<Float32Traits>>,
      gemm_panel_as<F::kFloat16, FourStreams<Float16Traits>>,
      gemm_panel_as<F::kBFloat16, FourStreams<BFloat16Traits>>,
      gemm_panel_as<F::kA8W8, FourStreams<A8W8Traits>>,
      gemm_panel_as<F::kA8W4, A8W4Traits>,
      gemm_panel_as<F::kWeightOnlyInt8, FourStreams<Int8Traits>>,
      gemm_panel_as<F::kWeightOnlyInt4, Int4Traits>,
      gemm_panel_as<F::kFp8, Fp8Traits<128>>,
      gemm_panel_as<F::kFp8By64, Fp8Traits<64>>,
      groupwise_gemm_panel};
  kByFormat[weight.transposed ? 0 : int(weight.format)](x, block, weight, output, next,
                                                        panel_scratch, out, out_stride);
}

void gemm_row_blocks(const GemmInput& x, const RowBlocks& blocks, const Weight& weight,
                     const float* bias, Activation activation, float* out, bool per_head) {
  const int64_t width = activation.gated ? weight.outputs / 2 : weight.outputs;
  const int64_t panels = panel_count(width), tasks = blocks.count() * panels;
  const auto first_panel_of = [&](int64_t task) {
    return task < tasks
               ? panel_start(weight, blocks[task / panels].group, task % panels * kPanelColumns)
               : nullptr;
  };
  parallel_for(tasks, bytes_of<BlockScratch>(weight), [&](int64_t task, char* memory) {
    const auto scratch = lay_out<BlockScratch>(memory, weight);
    const RowBlock& block = blocks[task / panels];
    const int64_t gate = task % panels * kPanelColumns, up = width + gate;
    const int64_t columns = min64(kPanelColumns, width - gate);
    const int64_t outputs[] = {gate, up, up + columns - 1};
    const int parts = !activation.gated ? 1 : up % kPanelColumns + columns <= kPanelColumns ? 2 : 3;
    const int64_t stride = parts * kPanelColumns;
    for (int part = 0; part < parts; ++part) {
      const char* next = part + 1 < parts ? panel_start(weight, block.group, outputs[part + 1])
                                          : first_panel_of(task + 1);
      gemm_panel(x, block, weight, outputs[part], next, scratch.panel,
                 scratch.sums + part * kPanelColumns, stride);
    }
    const float* up_sums = scratch.sums + kPanelColumns + up % kPanelColumns;
    const float* gate_bias = bias ? bias + block.group * weight.outputs + gate : nullptr;
    epilogue(activation,
             {scratch.sums, activation.gated ? up_sums : nullptr, gate_bias,
              bias && activation.gated ? gate_bias + width : nullptr, stride, block.rows, columns,
              out + (per_head ? x.source_row(block.first) : block.first) * width + gate,
              per_head ? weight.groups * width : width});
  });
}

size_t workspace_bytes(const MatmulArgs& a) { return bytes_of<MatmulWorkspace>(a); }

void run(const MatmulArgs& a, void* memory, void*) {
  const int32_t all_rows[] = {0, static_cast<int32_t>(a.rows)};
  auto workspace = lay_out<MatmulWorkspace>(memory, a);
  if (a.per_head) {  // runs as a grouped GEMM over the rows sorted by head
    const int64_t heads = a.weight.groups, tokens = a.rows / heads;
    for (int64_t head = 0; head <= heads; ++head) workspace.head_offsets[head] = head * tokens;
    for (int64_t r = 0; r < a.rows; ++r) workspace.head_rows[r] = r % tokens * heads + r / tokens;
  }
  const int32_t* offsets = a.per_head ? workspace.head_offsets : a.offsets ? a.offsets : all_rows;
  check_offsets("offsets", offsets, a.weight.groups, a.rows);
  const int64_t used_rows = offsets[a.weight.groups];
  if (a.gather) check_indices("row_tokens", a.gather, used_rows, 0, a.x_rows);

  workspace.blocks.split(offsets, a.weight);
  workspace.x.prepare(static_cast<const float*>(a.x), a.x_rows,
                      a.per_head ? workspace.head_rows : a.gather, workspace.blocks);
  float* out = static_cast<float*>(a.out);
  gemm_row_blocks(workspace.x, workspace.blocks, a.weight, a.bias, a.activation, out, a.per_head);
  const int64_t width = a.activation.gated ? a.weight.outputs / 2 : a.weight.outputs;
  if (used_rows < a.rows) std::memset(out + used_rows * width, 0, (a.rows - used_rows) * width * 4);
}

}  // namespace pm::cpu::PM_ISA
