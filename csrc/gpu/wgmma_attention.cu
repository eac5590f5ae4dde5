// Flash attention for prefill on Hopper, with the schedule of FlashAttention-3. Two warpgroups take
// 64 rows each, and compute the softmax of one tile while wgmma adds the values of the tile before.
// A third warpgroup copies the tiles, so step i has tile i of the keys and tile i - 1 of the
// values.
#include "gpu/flash_job.h"

#ifdef PM_HAS_WGMMA
#include "gpu/swizzled_tile.h"
#include "gpu/warp_attention.h"

namespace pm::gpu {
namespace {

template <int kQkDim_, int kVDim>
struct WgmmaShape {
  static constexpr int kQkDim = kQkDim_, kWarpDim = kVDim, kSlice = kVDim;
  // Wider queries leave no registers for the scores of 128 keys.
  static constexpr int kKeys = kQkDim > 128 ? 64 : 128;
  static constexpr int kM = 1, kN = kKeys / kTileSize, kRowWarps = 8, kKeyWarps = 1,
                       kChannelWarps = 1;
  static constexpr int kRows = kRowWarps * kTileSize, kThreads = kRowWarps * kLanes;

  using Keys = SwizzledTile<kKeys, kQkDim>;
  using Values = SwizzledTile<kKeys, kVDim>;
  static constexpr int kStageBytes = Keys::kBytes + Values::kBytes;
  static constexpr int kStages = 3;

  static PM_DEVICE Keys keys(int stage) { return {shared_memory() + stage * kStageBytes}; }
  static PM_DEVICE Values values(int stage) { return {keys(stage).start + Keys::kBytes}; }
};

// For each stage and each warpgroup that multiplies, one barrier says that the stage is full. One
// more for each stage says that both have read it.
constexpr int kPair = 2 * kWarpgroupThreads, kBlockThreads = 3 * kWarpgroupThreads;
PM_DEVICE int full_barrier(int stage, int warpgroup) { return 1 + 3 * stage + warpgroup; }
PM_DEVICE int empty_barrier(int stage) { return 3 + 3 * stage; }
// The warpgroups start their wgmmas in turn, so that one's softmax overlaps the other's wgmmas.
PM_DEVICE int turn_barrier(int warpgroup) { return 14 + warpgroup; }

template <class Shape>
PM_DEVICE void copy_tiles(const AttentionProblem& p, const Job& job, KeyRange range, int steps) {
  constexpr int kBlocks = Shape::kKeys / kCacheBlockTokens;
  struct Blocks {
    int64_t index[kBlocks];
  };
  const auto find_blocks = [&](int first) {
    Blocks blocks;
    PM_UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      const int key = first + b * kCacheBlockTokens;
      // A block that is out of range has been reported, and the first one is read in its place.
      blocks.index[b] =
          key < range.end
              ? maximum<int64_t>(p.key_index(job.s, job.sequence, key, block_index() % p.kv_heads),
                                 0)
              : 0;
    }
    return blocks;
  };
  // What follows the last key in memory may be NaN, so those rows are zeros.
  const auto copy = [&](auto tile, Source source, int dim, const Blocks& blocks, int first) {
    using Tile = decltype(tile);
    constexpr int kBlockPasses = Tile::kPasses / kBlocks;
    PM_UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      const char* from =
          static_cast<const char*>(source.data) +
          2 * ((blocks.index[b] + Tile::own_row() * p.key_step()) * dim + Tile::own_column());
      PM_UNROLL
      for (int pass = b * kBlockPasses; pass < (b + 1) * kBlockPasses; ++pass) {
        tile.copy_row(pass, from,
                      first + Tile::own_row() + pass * Tile::kPassRows < range.end ? dim : 0);
        from += 2 * Tile::kPassRows * p.key_step() * dim;
      }
    }
  };
  const auto publish = [&](int step) {
    wait_for_copies<0>();
    publish_to_wgmma();
    for (int warpgroup = 0; warpgroup < 2; ++warpgroup)
      arrive_at_barrier(full_barrier(step % Shape::kStages, warpgroup), kPair);
  };
  Blocks previous{};
  PM_NO_UNROLL
  for (int step = 0; step <= steps; ++step) {
    const int stage = step % Shape::kStages, first = range.begin + step * Shape::kKeys;
    const Blocks blocks = find_blocks(first);
    if (step > 0) publish(step - 1);
    if (step >= Shape::kStages) wait_at_barrier(empty_barrier(stage), kBlockThreads);
    if (step < steps) copy(Shape::keys(stage), p.k, p.qk_head_dim, blocks, first);
    if (step > 0) copy(Shape::values(stage), p.v, p.v_head_dim, previous, first - Shape::kKeys);
    commit_copies();
    previous = blocks;
  }
  publish(steps);
}

template <class Mma, class Shape>
PM_DEVICE void multiply_tiles(const FlashKernel::Params& f, const Job& job, KeyRange range,
                              int steps) {
  using Tile = typename Mma::Tile;
  using Attention = WarpAttention<Mma, 1, Shape::kN, Shape::kWarpDim, 0>;
  constexpr int kDimTiles = Shape::kQkDim / kTileSize;
  const AttentionProblem& p = f.problem;
  const int first_row = job.first_row + warp_index() * kTileSize;
  const int warpgroup = thread_index() / kWarpgroupThreads;

  // The softmax needs a positive scale, so a negative one passes its sign to the queries.
  typename Tile::A queries[kDimTiles];
  int visible[Tile::kRowSlots];
  PM_UNROLL
  for (int slot = 0; slot < Tile::kRowSlots; ++slot) {
    const int row =
        minimum(first_row + Tile::slot_row(slot), job.sequence.queries * p.group_size() - 1);
    visible[slot] = job.visible_keys(p, row);
    const uint32_t* pairs = static_cast<const uint32_t*>(p.q.data) +
                            job.head_index(p, block_index() % p.kv_heads, row) * p.qk_head_dim / 2;
    PM_UNROLL
    for (int i = 0; i < 2 * kDimTiles; ++i) {
      const int channel = i * 8 + Tile::column(0);
      queries[i / 2].word[i % 2 * 2 + slot] =
          channel < p.qk_head_dim ? pairs[channel / 2] ^ (p.scale < 0 ? 0x80008000 : 0) : 0;
    }
  }
  const int min_visible = job.visible_keys(p, first_row),
            max_visible = job.visible_keys(p, first_row + kTileSize - 1);

  Attention attention;
  typename Attention::Scores scores;
  typename Tile::A probabilities[Shape::kN];
  float *const flat_scores = scores[0][0], *const output = attention.output()[0][0];
  const auto start_scores = [&](int stage) {
    begin_wgmmas();
    PM_UNROLL
    for (int d = 0; d < kDimTiles; ++d) {
      wgmma<Tile::kBFloat16, Shape::kKeys, false>(
          flat_scores, queries[d].word, Shape::keys(stage).descriptor(0, d * kTileSize), d > 0);
    }
    commit_wgmmas();
  };
  const auto start_values = [&](int stage) {
    pin_registers<Shape::kWarpDim / 2>(output);
    begin_wgmmas();
    PM_UNROLL
    for (int n = 0; n < Shape::kN; ++n) {
      wgmma<Tile::kBFloat16, Shape::kWarpDim, true>(
          output, probabilities[n].word, Shape::values(stage).descriptor(n * kTileSize, 0), true);
    }
    commit_wgmmas();
  };
  const auto update_softmax = [&](int step) {
    pin_registers<Shape::kKeys / 2>(flat_scores);
    const int first = range.begin + step * Shape::kKeys;
    if (first + Shape::kKeys > min_visible || first < max_visible - p.window)
      Attention::mask(scores, p.window, [&](int, int slot) { return visible[slot] - first; });
    const auto rescaling = attention.update_softmax(scores, fabsf(p.scale) * kLog2E);
    pin_registers<Shape::kKeys / 2>(flat_scores);
    return rescaling;
  };
  typename Attention::Rescaling rescaling;
  // Ends the step before `step`, and returns the stage of `step` once it is full.
  const auto advance = [&](int step) {
    wait_for_wgmmas<0>();
    pin_registers<Shape::kWarpDim / 2>(output);
    if (step - 1 + Shape::kStages <= steps)
      arrive_at_barrier(empty_barrier((step - 1) % Shape::kStages), kBlockThreads);
    attention.rescale(rescaling);
    PM_UNROLL
    for (int n = 0; n < Shape::kN; ++n) probabilities[n] = Tile::acc_to_a(scores[n][0]);
    wait_at_barrier(full_barrier(step % Shape::kStages, warpgroup), kPair);
    return step % Shape::kStages;
  };

  // ptxas serialises wgmmas that start under a condition, so the first and last steps stand apart.
  wait_at_barrier(full_barrier(0, warpgroup), kPair);
  start_scores(0);
  wait_for_wgmmas<0>();
  rescaling = update_softmax(0);
  if (warpgroup == 1 && steps > 1) arrive_at_barrier(turn_barrier(0), kPair);
  // The values are waited for in the next iteration, or ptxas would wait before the softmax.
  PM_NO_UNROLL
  for (int step = 1; step < steps; ++step) {
    const int stage = advance(step);
    wait_at_barrier(turn_barrier(warpgroup), kPair);
    start_scores(stage);
    start_values(stage);
    if (warpgroup == 0 || step + 1 < steps) arrive_at_barrier(turn_barrier(1 - warpgroup), kPair);
    wait_for_wgmmas<1>();
    rescaling = update_softmax(step);
  }
  start_values(advance(steps));
  wait_for_wgmmas<0>();
  pin_registers<Shape::kWarpDim / 2>(output);
  write_results<Shape>(f, attention);
}

template <class Mma, class Shape>
PM_KERNEL_WITH_ALL_REGISTERS(kBlockThreads)
void warpgroup_flash_kernel(const FlashKernel::Params f) {
  wait_for_earlier_kernels();
  if constexpr (kCompilingWgmma) {
    const Job job = f.list.jobs[block_index() / f.problem.kv_heads];
    if (job.splits == 0) return;
    const KeyRange range = keys_of<Shape>(f.problem, job);
    const int steps = maximum((range.end - range.begin + Shape::kKeys - 1) / Shape::kKeys, 1);
    if (thread_index() >= Shape::kThreads) {
      lower_registers<40>();
      copy_tiles<Shape>(f.problem, job, range, steps);
    } else {
      raise_registers<232>();
      multiply_tiles<Mma, Shape>(f, job, range, steps);
    }
  }
}

template <class T, int kQkDim, int kVDim>
FlashKernel kernel_for() {
  using Shape = WgmmaShape<kQkDim, kVDim>;
  return {warpgroup_flash_kernel<MmaConfig<T, true>, Shape>,
          Shape::kRows,
          kBlockThreads,
          Shape::kStages,
          Shape::kStages * Shape::kStageBytes,
          /*resident_blocks=*/1,
          /*max_waves=*/3};
}

}  // namespace

bool suits_wgmma(const AttentionProblem& p) {
  const int max_qk_dim = p.operand_dtype == DType::kFloat16 ? kExpandedQkDim : 128;
  return uses(Variant::kWgmmaAttention) && p.operand_dtype != DType::kFloat32 && !p.latent &&
         !p.k.quantized() && !p.v.quantized() && p.qk_head_dim <= max_qk_dim && p.v_head_dim <= 128;
}

FlashKernel wgmma_flash_kernel(const AttentionProblem& p) {
  const int dim = max64(p.qk_head_dim, p.v_head_dim);
  if (p.operand_dtype == DType::kBFloat16)
    return dim <= 64 ? kernel_for<BFloat16, 64, 64>() : kernel_for<BFloat16, 128, 128>();
  return dim <= 64    ? kernel_for<Float16, 64, 64>()
         : dim <= 128 ? kernel_for<Float16, 128, 128>()
                      : kernel_for<Float16, kExpandedQkDim, kExpandedVDim>();
}

}  // namespace pm::gpu
#endif
