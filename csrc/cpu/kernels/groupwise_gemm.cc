// The GEMM for groupwise weights.
//
// With int8 activations, each step of 16 or 32 codes is an exact integer dot product, which is then
// scaled and added in float32. A few rows multiply the packed codes directly. More rows share a
// copy that is expanded to bytes and float scales. Both add the same terms in the same order.
#include "cpu/kernels/groupwise.h"

namespace pm::cpu::PM_ISA {
namespace {

// The columns that a tile covers at a time.
constexpr int kStripVectors = 4, kStripColumns = kStripVectors * kLanes;
constexpr int kTileRows = kRegisters == 16 ? 2 : kMaxTileRows;
// Up to this many rows multiply the packed codes, in tiles of at most kDirectTileRows.
constexpr int kMaxDirectRows = 4, kDirectTileRows = kRegisters == 16 ? 2 : kMaxDirectRows;

// How wide the codes are once they are unpacked. Narrower ones have a faster dot product on AVX2.
enum class Operand { kNibble, kE2M1, kFiveBits, kSixBits, kByte };

constexpr Operand operand_of(CodeType type) {
  switch (type) {
    case CodeType::kUint4:
      return Operand::kNibble;
    case CodeType::kE2M1:
      return Operand::kE2M1;
    case CodeType::kUint5:
      return Operand::kFiveBits;
    case CodeType::kUint6:
      return Operand::kSixBits;
    default:
      return Operand::kByte;
  }
}

template <CodeType kType>
struct Codes {
  static constexpr int kBits = code_bits(kType);
  static constexpr Operand kOperand = operand_of(kType);

  // Returns the biased levels of one quad of kLanes columns.
  static PM_INLINE Bits levels(const char* unit, int quad) {
    const Bits low = load<Bits>(unit + low_word(kBits, quad) * kSlabBytes);
    const Bits high = kBits > 4 ? load<Bits>(unit + high_word(kBits, quad) * kSlabBytes) : low;
    const Ints codes = Ints(unpack_quad(kBits, quad, low, high));
    constexpr LevelTable kTable = kType == CodeType::kE2M1 ? kE2M1Levels : kIq4NlLevels;
    return Bits(kType < CodeType::kE2M1 ? codes : lookup_bytes(kTable.low, kTable.high, codes));
  }

  // Byte codes go in dot4's first operand, which is unsigned on AVX-512 and signed elsewhere.
  static constexpr int kRemovedBias = kOperand == Operand::kByte ? 128 - kInt8ActivationOffset : 0;
  static PM_INLINE Ints operands(const char* unit, int quad) {
    return Ints(levels(unit, quad) ^ kRemovedBias * 0x01010101u);
  }
};

struct Tile {
  const char* x[kMaxTileRows];
  const float* x_values[kMaxTileRows];
  float* out;
  int64_t out_stride;
};

struct StripScales {
  Floats scale[kStripVectors], offset[kStripVectors];
};

// Adds one step's products to a strip of the output. operands(quad, v) gives the step's codes.
// read_scales() is called only after the dot products, which need all the registers.
template <Operand kOperand, int kStep, int kRows, class Operands, class ReadScales>
PM_INLINE void add_step(const Tile& tile, int64_t step, int column, const Operands& operands,
                        const ReadScales& read_scales) {
  constexpr int kQuadsAtOnce = kOperand == Operand::kSixBits ? 2 : 1;
  constexpr bool kIsNarrow = kOperand <= Operand::kFiveBits;
  // A 16-bit sum has room for 16 codes of five bits, so a longer step takes two.
  constexpr int kParts = kOperand == Operand::kFiveBits && kNibbleSumBits == 16 ? kStep / 16 : 1;
  Ints sums[kParts][kRows][kStripVectors] = {};
  constexpr bool kStartsUnbiased = kOperand == Operand::kE2M1;
  PM_UNROLL
  for (int r = 0; r < kRows * kStartsUnbiased; ++r) {
    PM_UNROLL
    for (Ints& sum : sums[0][r]) sum += load<int32_t>(tile.x_values[r] + 2 * step + 1);
  }
  PM_UNROLL
  for (int quad = 0; quad < kStep / 4; quad += kQuadsAtOnce) {
    // The inner loop is the shorter one, whose operands then stay in registers.
    constexpr bool kRowsInside = kRows < kStripVectors;
    constexpr int kInner = kRowsInside ? kRows : kStripVectors;
    PM_UNROLL
    for (int outer = 0; outer < kRows * kStripVectors / kInner; ++outer) {
      PM_UNROLL
      for (int inner = 0; inner < kInner; ++inner) {
        const int r = kRowsInside ? inner : outer, v = kRowsInside ? outer : inner;
        const auto x = [&](int i) { return A8W8Traits::load_x(tile.x[r] + step * kStep + 4 * i); };
        Ints& sum = sums[quad * kParts / (kStep / 4)][r][v];
        if constexpr (kIsNarrow) {
          sum = dot4_nibbles(sum, x(quad), operands(quad, v));
        } else if constexpr (kOperand == Operand::kSixBits) {
          sum = dot8_six_bits(sum, x(quad), operands(quad, v), x(quad + 1), operands(quad + 1, v));
        } else {
          sum = dot4(sum, operands(quad, v), x(quad));
        }
      }
    }
  }
  const StripScales& scales = read_scales();
  PM_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats x_scale = splat(tile.x_values[r][2 * step]);
    [[maybe_unused]] const Floats x_sum = splat(tile.x_values[r][2 * step + 1]);
    float* out = tile.out + r * tile.out_stride + column;
    PM_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      Ints sum = kIsNarrow ? finish_nibbles(sums[0][r][v]) : sums[0][r][v];
      if constexpr (kParts == 2) sum += finish_nibbles(sums[1][r][v]);
      Floats total = load(out + v * kLanes);
      if constexpr (!kStartsUnbiased) total = fma(scales.offset[v], x_sum, total);
      store(out + v * kLanes, fma(to_floats(sum), scales.scale[v] * x_scale, total));
    }
  }
}

// The arguments of one call of groupwise_gemm_panel.
struct PanelGemm {
  const GemmInput& x;
  const RowBlock& block;
  const Weight& weight;
  const char *panel, *next;
  char* scratch;
  float* out;
  int64_t out_stride;

  Tile tile(int64_t row, int rows) const {
    Tile tile{{}, {}, out + row * out_stride, out_stride};
    for (int r = 0; r < rows; ++r) {
      tile.x[r] = x.row(block.first + row + r);
      tile.x_values[r] = x.group_values(block.first + row + r);
    }
    return tile;
  }

  // Calls work(first row, rows) for tiles of nearly equal heights.
  template <class Work>
  PM_INLINE void for_each_tile(int max_rows, const Work& work) const {
    const int64_t tiles = ceil_div(block.rows, max_rows);
    const int64_t short_rows = block.rows / tiles, tall_tiles = block.rows % tiles;
    for (int64_t t = 0, row = 0; t < tiles; row += short_rows + (t++ < tall_tiles))
      work(row, short_rows + (t < tall_tiles));
  }
};

// Prefetches the next panel, in four streams and in the given number of bursts.
struct NextPanel {
  NextPanel(const char* next, int64_t bytes, int64_t bursts) {
    const int64_t length = bytes / Prefetcher::kStreams;
    for (int i = 0; next && i < Prefetcher::kStreams; ++i) quarters[i] = next + i * length;
    if (next) prefetcher = {quarters, 0, length, bursts};
  }
  const char* quarters[Prefetcher::kStreams];
  Prefetcher prefetcher;
};

// Calls work(step, unit, first quad) for the steps in [first, end), with `headers` at each step.
template <int kStep, class Work>
PM_INLINE void for_each_step(HeaderReader& headers, int64_t first, int64_t end, const Work& work) {
  for (int64_t code = first; code < end; code += kUnitCodes) {
    PM_UNROLL
    for (int within = 0; within < kUnitCodes; within += kStep) {
      headers.seek(code + within);
      work((code + within) / kStep, headers.unit(code), within / 4);
    }
  }
}

template <class C, int kStep, int kRows = kDirectTileRows>
void multiply_packed(const PanelGemm& p, int64_t row, int rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_packed<C, kStep, kRows - 1>(p, row, rows);
  }
  const Tile tile = p.tile(row, kRows);
  HeaderReader headers(p.weight, p.panel);
  const int64_t codes = headers.layout().codes;
  NextPanel next(row == 0 ? p.next : nullptr, headers.layout().bytes,
                 codes / kStep * (kPanelColumns / kStripColumns));
  const float bias = p.weight.groupwise.bias - C::kRemovedBias;
  for_each_step<kStep>(
      headers, 0, codes,
      [&](int64_t step, const char* unit, int first_quad) __attribute__((always_inline)) {
        for (int column = 0; column < kPanelColumns; column += kStripColumns) {
          next.prefetcher.burst();
          const auto read_scales = [&]() __attribute__((always_inline)) {
            StripScales scales;
            headers.read(column, bias, scales.scale, scales.offset);
            return scales;
          };
          const auto operands = [&](int quad, int v) __attribute__((always_inline)) {
            return C::operands(unit + 4 * (column + v * kLanes), first_quad + quad);
          };
          add_step<C::kOperand, kStep, kRows>(tile, step, column, operands, read_scales);
        }
      });
}

template <int kStep>
struct ExpandedStep {
  StripScales scales;
  Ints operands[kStep / 4][kStripVectors];
};

template <Operand kOperand, int kStep, int kRows = kTileRows>
__attribute__((noinline)) void multiply_expanded_tile(const Tile& given, int rows,
                                                      const ExpandedStep<kStep>* expanded,
                                                      int64_t first_step, int64_t end_step,
                                                      int column) {
  if constexpr (kRows > 1) {
    if (rows < kRows) {
      return multiply_expanded_tile<kOperand, kStep, kRows - 1>(given, rows, expanded, first_step,
                                                                end_step, column);
    }
  }
  const Tile tile = given;
  for (int64_t step = first_step; step < end_step; ++step, ++expanded) {
    const auto operands = [&](int quad, int v) { return expanded->operands[quad][v]; };
    add_step<kOperand, kStep, kRows>(tile, step, column, operands,
                                     [&]() -> const StripScales& { return expanded->scales; });
  }
}

template <class C, int kStep>
void multiply_expanded(const PanelGemm& p) {
  constexpr int64_t kPassCodes =
      kExpandedBytes / sizeof(ExpandedStep<kStep>) * kStep / kUnitCodes * kUnitCodes;
  auto* const expanded = reinterpret_cast<ExpandedStep<kStep>*>(p.scratch);
  HeaderReader headers(p.weight, p.panel);
  const int64_t codes = headers.layout().codes, passes = ceil_div(codes, kPassCodes);
  const int64_t pass_codes = round_up(ceil_div(codes, passes), kUnitCodes);
  const int64_t tiles = ceil_div(p.block.rows, kTileRows);
  NextPanel next(p.next, headers.layout().bytes,
                 (codes / kStep + passes * tiles) * (kPanelColumns / kStripColumns));
  const float bias = p.weight.groupwise.bias - C::kRemovedBias;
  for (int64_t first = 0; first < codes; first += pass_codes) {
    const int64_t end = min64(first + pass_codes, codes);
    for (int column = 0; column < kPanelColumns; column += kStripColumns) {
      for_each_step<kStep>(
          headers, first, end,
          [&](int64_t step, const char* unit, int first_quad) __attribute__((always_inline)) {
            next.prefetcher.burst();
            ExpandedStep<kStep>& to = expanded[step - first / kStep];
            headers.read(column, bias, to.scales.scale, to.scales.offset);
            PM_UNROLL
            for (int quad = 0; quad < kStep / 4; ++quad) {
              PM_UNROLL
              for (int v = 0; v < kStripVectors; ++v)
                to.operands[quad][v] =
                    C::operands(unit + 4 * (column + v * kLanes), first_quad + quad);
            }
          });
      p.for_each_tile(kTileRows, [&](int64_t row, int rows) {
        next.prefetcher.burst();
        multiply_expanded_tile<C::kOperand, kStep>(p.tile(row, rows), rows, expanded, first / kStep,
                                                   end / kStep, column);
      });
    }
  }
}

// With float activations, each pass of the panel is dequantised into a float32 panel.
template <class C>
void multiply_dequantized(const PanelGemm& p) {
  constexpr int64_t kPassCodes = kExpandedBytes / kSlabBytes / kUnitCodes * kUnitCodes;
  HeaderReader headers(p.weight, p.panel);
  const int64_t codes = code_count(p.weight);
  NextPanel next(p.next, headers.layout().bytes, headers.layout().codes / 16);
  TileGemm gemm;
  gemm.panel = p.scratch;
  gemm.step_bytes = kSlabBytes;
  gemm.columns = kPanelColumns;
  gemm.out_stride = p.out_stride;
  gemm.accumulate = true;
  for (int64_t first = 0; first < codes; first += kPassCodes) {
    gemm.words = min64(kPassCodes, codes - first);
    for_each_step<16>(
        headers, first, first + gemm.words,
        [&](int64_t step, const char* unit, int first_quad) __attribute__((always_inline)) {
          next.prefetcher.burst();
          for (int column = 0; column < kPanelColumns; column += kLanes) {
            Floats scale[1], offset[1];
            headers.read(column, p.weight.groupwise.bias, scale, offset);
            char* to = p.scratch + (step * 16 - first) * kSlabBytes + 4 * column;
            PM_UNROLL
            for (int i = 0; i < 16; ++i) {
              const Bits level =
                  C::levels(unit + 4 * column, first_quad + i / 4) >> i % 4 * 8 & 0xff;
              store(to + i * kSlabBytes, fma(to_floats(Ints(level)), scale[0], offset[0]));
            }
          }
        });
    p.for_each_tile(Float32Traits::kRows, [&](int64_t row, int rows) {
      for (int r = 0; r < rows; ++r) gemm.x[r] = p.x.row(p.block.first + row + r) + 4 * first;
      gemm.rows = rows;
      gemm.out = p.out + row * p.out_stride;
      Prefetcher none;
      gemm_tile<Float32Traits>(gemm, none);
    });
  }
}

template <CodeType kType>
void multiply(const PanelGemm& p) {
  using C = Codes<kType>;
  if (!p.weight.groupwise.int8_activations) return multiply_dequantized<C>(p);
  const bool whole_units = step_codes(p.weight.groupwise) == kUnitCodes;
  if (p.block.rows > kMaxDirectRows)
    return whole_units ? multiply_expanded<C, kUnitCodes>(p) : multiply_expanded<C, 16>(p);
  p.for_each_tile(kDirectTileRows, [&](int64_t row, int rows) {
    whole_units ? multiply_packed<C, kUnitCodes>(p, row, rows)
                : multiply_packed<C, 16>(p, row, rows);
  });
}

}  // namespace

void groupwise_gemm_panel(const GemmInput& x, const RowBlock& block, const Weight& weight,
                          int64_t output, const char* next, char* panel_scratch, float* out,
                          int64_t out_stride) {
  using T = CodeType;
  // The entries are in the order of CodeType.
  static constexpr void (*kByType[])(const PanelGemm&) = {multiply<T::kUint4>, multiply<T::kUint5>,
                                                          multiply<T::kUint6>, multiply<T::kUint8>,
                                                          multiply<T::kE2M1>,  multiply<T::kIq4Nl>};
  for (int64_t r = 0; r < block.rows; ++r) {
    // The compiler would turn plain stores into `rep stos`, which is slow to start.
    for (int c = 0; c < kPanelColumns; c += kLanes)
      store(opaque(out + r * out_stride + c), Floats{});
  }
  kByType[int(weight.groupwise.codes)]({x, block, weight, panel_start(weight, block.group, output),
                                        next, panel_scratch, out, out_stride});
}

}  // namespace pm::cpu::PM_ISA
