// The decode GEMM for cards with no matrix instruction, where a tile of 16 rows would cost 16
// times the multiply-adds of one. A block takes one row of x, and reads weights straight from
// memory.
#include "gpu/gemm_block.h"
#include "gpu/weight_codes.h"

namespace pm::gpu {
namespace {

// A team of lanes divides the depth of four columns, which share each load of x.
constexpr int kTeamLanes = 16, kTeamColumns = 4;
using Shape = BlockShape<1, 4 * kLanes / kTeamLanes * kTeamColumns, 1, 4>;

template <class Codes>
struct OneRowParams {
  GemmParams gemm;
  Codes codes;
  int64_t row_bytes;
};

template <class T, class Codes>
PM_KERNEL(Shape::kThreads)
void one_row_gemm_kernel(const OneRowParams<Codes> p) {
  wait_for_earlier_kernels();
  // A row of codes is padded to whole units, but a row of floats only to whole Vecs.
  constexpr int kLaneCodes = Codes::kBits == 16 ? kVec : kUnitCodes;
  constexpr int kSpan = min64(Codes::kSpan, kLaneCodes), kSpans = kLaneCodes / kSpan;
  const GemmBlock<Shape> block(p.gemm);
  if (block.is_idle()) return;
  const int first_column = thread_index() / kTeamLanes * kTeamColumns;
  const int32_t x_row = block.x_row(0), depth = x_row < 0 ? 0 : p.gemm.depth;
  const T* x = static_cast<const T*>(p.gemm.args.x) + int64_t{maximum(x_row, 0)} * depth;
  const char* rows[kTeamColumns];
  PM_UNROLL
  for (int c = 0; c < kTeamColumns; ++c)
    rows[c] = block.matrix() + maximum(block.weight_row(first_column + c), 0) * p.row_bytes;

  float sums[kTeamColumns] = {};
  for (int first = thread_index() % kTeamLanes * kLaneCodes; first < depth;
       first += kTeamLanes * kLaneCodes) {
    uint32_t units[kTeamColumns][kLaneCodes * Codes::kBits / 32];
    Scale scales[kTeamColumns][kSpans];
    PM_UNROLL
    for (int c = 0; c < kTeamColumns; ++c) {
      load_words(units[c], rows[c] + first / 8 * Codes::kBits);
      PM_UNROLL
      for (int span = 0; span < kSpans; ++span) {
        const int input = minimum(first + span * kSpan, depth - 1);
        scales[c][span] = p.codes.template scale_of<T>(p.codes.load(rows[c], input), input);
      }
    }
    PM_UNROLL
    for (int input = 0; input < kLaneCodes; input += kVec) {
      const bool inside = first + input < depth;
      Chunk xs = *reinterpret_cast<const Chunk*>(x + (inside ? first + input : 0));
      PM_UNROLL
      for (int pair = 0; pair < kVec / 2; ++pair) {
        xs.word[pair] = inside ? xs.word[pair] : 0;
        PM_UNROLL
        for (int c = 0; c < kTeamColumns; ++c) {
          const Pair weights =
              p.codes.template expand<T>(units[c], input / 2 + pair, scales[c][input / kSpan]);
          sums[c] += unpack(&weights, 0, kDType<T>) * unpack(xs.word, 2 * pair, kDType<T>);
          sums[c] += unpack(&weights, 1, kDType<T>) * unpack(xs.word, 2 * pair + 1, kDType<T>);
        }
      }
    }
  }

  PM_UNROLL
  for (int c = 0; c < kTeamColumns; ++c) {
    const float sum = warp_reduce<1, kTeamLanes>(sums[c], Add{});
    if (thread_index() % kTeamLanes > 0) continue;
    reinterpret_cast<float*>(shared_memory())[first_column + c] =
        sum * p.codes.template row_scale<T>(rows[c]);
  }
  barrier();
  block.write_slice(0);
}

template <class T>
void launch_as(GemmParams p, void* stream) {
  const int64_t blocks = p.lay_out_grid<Shape>();
  const auto launch_for = [&](auto codes, int64_t row_bytes) {
    launch(one_row_gemm_kernel<T, decltype(codes)>, blocks, Shape::kThreads, Shape::kSumBytes,
           stream, {p, codes, row_bytes});
  };
  if (!is_quantized(p.args.weight.format))
    return launch_for(FloatCodes(p.quantized_row), p.depth * sizeof(T));
  with_codes<kUnitCodes>(p.args.weight,
                         [&](auto codes) { launch_for(codes, p.quantized_row.bytes); });
}

}  // namespace

void launch_one_row_gemm(const GemmParams& p, void* stream) {
  with_mma_config(p.args.dtype, [&](auto config) {
    using Mma = decltype(config);
    if constexpr (!Mma::kHasMatrixInstruction && sizeof(typename Mma::T) == 2)
      launch_as<typename Mma::T>(p, stream);
  });
}

}  // namespace pm::gpu
