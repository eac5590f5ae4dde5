#include "cpu/kernels/matmul.h"

#include "common/entry_points.h"
#include "cpu/kernels/activation.h"

namespace pm::cpu::PM_ISA {
namespace {

// A panel is walked in passes of 128 KiB, so that this pass and the next fit the L2 cache.
constexpr int64_t kPassSlabs = 512;
// How far ahead to prefetch a panel that is read only once.
constexpr int64_t kStreamDistance = 8192;
// What to prefetch of the next panel if the hardware is left to follow it from there.
constexpr int64_t kStreamHead = 1024;
// Float rows are four times the size of int8 rows, and compete with the panel for the cache.
constexpr int64_t kMinBlockRows = kMaxBlockRows / 2;

// A panel that is read once is followed closely. One that is read many times is already cached, and
// its reads are the time in which to fetch the whole of the next.
template <class Steps>
Prefetcher plan_prefetch(const Product& p, int64_t tiles, int64_t bytes, const char* next) {
  const int64_t bursts = tiles * tile_bursts<Steps>(p.rows, p.columns, p.words);
  const bool read_once = tiles == 1 && tile_vectors(p.rows) * kLanes >= p.columns;
  if (read_once && p.rows == 1 && hardware_prefetch_is_faster()) {
    return Prefetcher::over(next, lesser(bytes, kStreamHead), bursts);
  }
  if (!read_once || bytes <= kStreamDistance) return Prefetcher::over(next, bytes, bursts);
  Prefetcher prefetcher = Prefetcher::over(p.panel, bytes, bursts);
  prefetcher.at += kStreamDistance;
  prefetcher.then = reinterpret_cast<uintptr_t>(next);
  return prefetcher;
}

void scale_int8_sums(const Product& p, const Int8Trailer& trailer, const Operand& x,
                     int64_t first_row) {
  for (int r = 0; r < p.rows; ++r) {
    const float row_scale = x.scale(first_row + r);
    float* out = p.out + r * p.out_stride;
    for (int64_t c = 0; c < p.columns; c += kLanes) {
      // Unsigned, as sums of offset activations may wrap before the offset is taken out.
      const Bits sums =
          load<Bits>(out + c) - load<Bits>(trailer.code_sums + c) * kInt8ActivationOffset;
      store(out + c, to_floats(Ints(sums)) * (load(trailer.scales + c) * row_scale));
    }
  }
}

template <class Steps>
void multiply_panel_as(const Operand& x, const RowBlock& block, const Weight& w, int64_t output,
                       const char* next, char* panel_scratch, float* out, int64_t out_stride) {
  constexpr int64_t kStepBytes = kPanelColumns * Steps::kColumnBytes;
  constexpr int64_t kSlabWords = kSlabBytes / kStepBytes * Steps::kParts;
  const char* start = panel_start(w, block.group, output);
  const int64_t slabs = slab_count(w.format, w.inputs);
  const int64_t words = is_quantized(w.format) ? slabs : w.inputs;
  const int64_t tiles = ceil_div(block.rows, Steps::kRows);
  const int64_t pass_slabs = round_up(ceil_div(slabs, ceil_div(slabs, kPassSlabs)), 16);
  Product p;
  p.step_bytes = kStepBytes;
  p.columns = lesser(kPanelColumns, w.outputs - output / kPanelColumns * kPanelColumns);
  p.out_stride = out_stride;
  for (int64_t slab = 0; slab < slabs; slab += pass_slabs) {
    const int64_t bytes = lesser(pass_slabs, slabs - slab) * kSlabBytes;
    const bool last = slab + pass_slabs >= slabs;
    p.words = lesser(pass_slabs * kSlabWords, words - slab * kSlabWords);
    p.accumulate = slab > 0;
    p.rows = ceil_div(block.rows, tiles);
    Prefetcher prefetcher;
    if (w.packed) {
      p.panel = start + slab * kSlabBytes;
      prefetcher = plan_prefetch<Steps>(p, tiles, bytes, last ? next : p.panel + bytes);
    } else {
      const int64_t stride = row_bytes(w.format, w.inputs);
      if (p.columns % kLanes) std::memset(panel_scratch, 0, bytes);
      write_slabs(start + slab * 4, stride, p.columns, lesser(pass_slabs * 4, stride - slab * 4),
                  w.format, 0, panel_scratch);
      p.panel = panel_scratch;
    }
    const auto* trailer = last && is_quantized(w.format) ? p.panel + bytes : nullptr;
    for (int64_t at = 0; trailer && at < int64_t{sizeof(Int8Trailer)}; at += kCacheLine) {
      __builtin_prefetch(trailer + at);
    }
    // Tiles of nearly equal height: 4 + 3 rows keep the multipliers busier than 6 + 1.
    const int64_t short_rows = block.rows / tiles, tall_tiles = block.rows % tiles;
    for (int64_t t = 0, row = 0; t < tiles; ++t, row += p.rows) {
      p.rows = short_rows + (t < tall_tiles);
      for (int r = 0; r < p.rows; ++r)
        p.x[r] = x.row(block.first + row + r) + slab * kSlabWords * 4;
      p.out = out + row * out_stride;
      multiply<Steps>(p, prefetcher);
      if (trailer) {
        scale_int8_sums(p, *reinterpret_cast<const Int8Trailer*>(trailer), x, block.first + row);
      }
    }
  }
}

// One task's sums on their way to the output. `up` is null unless gated.
struct Epilogue {
  const float *gate, *up, *gate_bias, *up_bias;
  int64_t stride, rows, columns;
  float* out;
  int64_t out_stride;
};

template <Nonlinearity kKind>
void finish_as(const Epilogue e) {
  for (int64_t r = 0; r < e.rows; ++r) {
    for (int64_t c = 0; c < e.columns; c += kLanes) {
      const auto biased = [&](const float* sums, const float* bias) {
        const Floats v = load(sums + r * e.stride + c);
        return bias ? v + load_first(bias + c, e.columns - c) : v;
      };
      Floats v = activate<kKind>(biased(e.gate, e.gate_bias));
      if (e.up) v *= biased(e.up, e.up_bias);
      store_first(e.out + r * e.out_stride + c, v, e.columns - c);
    }
  }
}

void finish(Nonlinearity kind, const Epilogue& e) {
  switch (kind) {
    case Nonlinearity::kNone:
      return finish_as<Nonlinearity::kNone>(e);
    case Nonlinearity::kSilu:
      return finish_as<Nonlinearity::kSilu>(e);
    case Nonlinearity::kGelu:
      return finish_as<Nonlinearity::kGelu>(e);
    case Nonlinearity::kGeluTanh:
      return finish_as<Nonlinearity::kGeluTanh>(e);
    case Nonlinearity::kRelu:
      return finish_as<Nonlinearity::kRelu>(e);
    case Nonlinearity::kRelu2:
      return finish_as<Nonlinearity::kRelu2>(e);
  }
}

struct BlockScratch {
  // A gate panel, and the two panels that its `up` columns can straddle.
  static constexpr int64_t kStride = 3 * kPanelColumns;
  BlockScratch(Carver& carver, const Weight& weight)
      : sums(carver.take<float>(kMaxBlockRows * kStride)),
        panel(take_panel_scratch(carver, weight)) {}
  float* sums;
  char* panel;
};

struct MatmulWorkspace {
  MatmulWorkspace(Carver& carver, const MatmulArgs& a)
      : x(carver, a.weight, a.x_rows),
        blocks(carver, a.weight.groups, a.rows),
        head_offsets(carver.take<int32_t>(a.per_head ? a.weight.groups + 1 : 0)),
        head_rows(carver.take<int32_t>(a.per_head ? a.rows : 0)) {}

  void sort_by_head(const MatmulArgs& a) const {
    const int64_t tokens = a.rows / a.weight.groups;
    for (int64_t head = 0; head <= a.weight.groups; ++head) head_offsets[head] = head * tokens;
    for (int64_t row = 0; row < a.rows; ++row)
      head_rows[row] = row % tokens * a.weight.groups + row / tokens;
  }

  Operand x;
  RowBlocks blocks;
  int32_t *head_offsets, *head_rows;
};

}  // namespace

Operand::Operand(Carver& carver, const Weight& weight, int64_t max_rows)
    : quantized_(is_quantized(weight.format)),
      width_(weight.inputs),
      stride_(quantized_ ? quantized_width(width_) : width_ * 4),
      codes_(carver.take<char>(quantized_ ? max_rows * stride_ : 0)),
      scales_(carver.take<float>(quantized_ ? max_rows : 0)) {}

void Operand::prepare(const float* x, int64_t rows, const int32_t* gather) {
  gather_ = gather;
  data_ = quantized_ ? codes_ : reinterpret_cast<const char*>(x);
  if (!quantized_) return;
  parallel_rows(rows, width_, stride_ * sizeof(float), [&](int64_t r, char* scratch) {
    scales_[r] = quantize_row(reinterpret_cast<const char*>(x + r * width_), DType::kFloat32,
                              width_, kInt8ActivationOffset, reinterpret_cast<float*>(scratch),
                              codes_ + r * stride_);
  });
}

RowBlocks::RowBlocks(Carver& carver, int64_t groups, int64_t max_rows)
    : blocks_(carver.take<RowBlock>(groups + max_rows / kMinBlockRows)) {}

void RowBlocks::cut(const int32_t* offsets, const Weight& weight) {
  const int64_t limit = is_quantized(weight.format) ? kMaxBlockRows : kMinBlockRows;
  count_ = 0;
  for (int64_t group = 0; group < weight.groups; ++group) {
    const int64_t end = offsets[group + 1], rows = end - offsets[group];
    if (rows == 0) continue;
    const int64_t step = round_up(ceil_div(rows, ceil_div(rows, limit)), kMaxTileRows);
    for (int64_t first = offsets[group]; first < end; first += step) {
      blocks_[count_++] = {group, first, lesser(step, end - first)};
    }
  }
}

char* take_panel_scratch(Carver& carver, const Weight& weight) {
  return carver.take<char>(weight.packed ? 0 : kPassSlabs * kSlabBytes);
}

void multiply_panel(const Operand& x, const RowBlock& block, const Weight& weight, int64_t output,
                    const char* next, char* panel_scratch, float* out, int64_t out_stride) {
  const auto as = weight.format == WeightFormat::kA8W8       ? multiply_panel_as<Int8Steps>
                  : weight.format == WeightFormat::kBFloat16 ? multiply_panel_as<BFloat16Steps>
                  : weight.format == WeightFormat::kFloat16  ? multiply_panel_as<Float16Steps>
                                                             : multiply_panel_as<Float32Steps>;
  as(x, block, weight, output, next, panel_scratch, out, out_stride);
}

void multiply_blocks(const Operand& x, const RowBlocks& blocks, const Weight& weight,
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
    const int64_t columns = lesser(kPanelColumns, width - gate);
    const int64_t outputs[] = {gate, up, up + columns - 1};
    const int parts = !activation.gated ? 1 : up % kPanelColumns + columns <= kPanelColumns ? 2 : 3;
    const int64_t stride = parts * kPanelColumns;
    for (int part = 0; part < parts; ++part) {
      const char* next = part + 1 < parts ? panel_start(weight, block.group, outputs[part + 1])
                                          : first_panel_of(task + 1);
      multiply_panel(x, block, weight, outputs[part], next, scratch.panel,
                     scratch.sums + part * kPanelColumns, stride);
    }
    const float* up_sums = scratch.sums + kPanelColumns + up % kPanelColumns;
    finish(activation.nonlinearity,
           {scratch.sums, activation.gated ? up_sums : nullptr, bias ? bias + gate : nullptr,
            bias && activation.gated ? bias + up : nullptr, stride, block.rows, columns,
            out + (per_head ? x.source(block.first) : block.first) * width + gate,
            per_head ? weight.groups * width : width});
  });
}

size_t workspace_bytes(const MatmulArgs& a) { return bytes_of<MatmulWorkspace>(a); }

void run(const MatmulArgs& a, void* memory, void*) {
  const int32_t all_rows[] = {0, static_cast<int32_t>(a.rows)};
  auto workspace = lay_out<MatmulWorkspace>(memory, a);
  if (a.per_head) workspace.sort_by_head(a);
  const int32_t* offsets = a.per_head ? workspace.head_offsets : a.offsets ? a.offsets : all_rows;
  check_offsets("offsets", offsets, a.weight.groups, a.rows);
  const int64_t used_rows = offsets[a.weight.groups];
  if (a.gather) check_indices("row_tokens", a.gather, used_rows, 0, a.x_rows);

  workspace.x.prepare(static_cast<const float*>(a.x), a.x_rows,
                      a.per_head ? workspace.head_rows : a.gather);
  workspace.blocks.cut(offsets, a.weight);
  float* out = static_cast<float*>(a.out);
  multiply_blocks(workspace.x, workspace.blocks, a.weight, a.bias, a.activation, out, a.per_head);
  const int64_t width = a.activation.gated ? a.weight.outputs / 2 : a.weight.outputs;
  if (used_rows < a.rows) std::memset(out + used_rows * width, 0, (a.rows - used_rows) * width * 4);
}

}  // namespace pm::cpu::PM_ISA
