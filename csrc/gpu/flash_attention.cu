// Flash attention. A tile's rows are (query, head) pairs that share a KV head, so grouped-query
// heads read their keys only once. attention_plan.h says which rows and keys a block has.
//
// Tiles of keys and of values arrive in turn, and each is fetched while earlier ones are
// multiplied.
#include "gpu/flash_job.h"
#include "gpu/flash_shapes.h"
#include "gpu/warp_attention.h"

namespace pm::gpu {
namespace {

// Waits for the oldest tile in flight. The instruction takes only a constant.
template <class Shape, int kStages = Shape::kMaxStages>
PM_DEVICE void wait_for_tile(int stages) {
  if constexpr (kStages > Shape::kMinStages) {
    if (stages < kStages) return wait_for_tile<Shape, kStages - 1>(stages);
  }
  wait_for_copies<max64(kStages * Shape::kStageTiles - 2, 0)>();
}

// The softmax needs a positive scale, so a negative one passes its sign to the queries.
template <class Shape, class T>
PM_DEVICE void negate_queries(T* queries) {
  uint32_t* words = reinterpret_cast<uint32_t*>(queries);
  PM_NO_UNROLL
  for (int i = thread_index(); i < Shape::kQueryBytes / 4; i += Shape::kThreads)
    words[i] ^= sizeof(T) == 2 ? 0x80008000 : 0x80000000;
  barrier();
}

template <class Mma, class Shape>
PM_DEVICE void run_job(const FlashKernel::Params& f) {
  using T = typename Mma::T;
  using Tile = typename Mma::Tile;
  using Keys = typename Shape::Keys;
  using Values = typename Shape::Values;
  constexpr bool kLatent = Shape::kLatent;
  constexpr int kM = Shape::kM, kN = Shape::kN, kKeys = Shape::kKeys;
  constexpr int kValueStride = kLatent ? Keys::kStride : Values::kStride;
  const AttentionProblem& p = f.problem;
  const Job job = f.list.jobs[block_index() / p.kv_heads];
  if (job.splits == 0) return;
  const Sequence& sequence = job.sequence;
  const int kv_head = block_index() % p.kv_heads, rows = sequence.queries * p.group_size();
  const auto visible_keys = [&](int row) { return job.visible_keys(p, row); };
  const KeyRange range = keys_of<Shape>(p, job);
  const int begin = range.begin, end = range.end;

  const int stages = Shape::kMaxStages == 1 ? 1 : f.stages;
  const auto offsets = Shape::offsets(stages, p.k.quantized(), p.v.quantized());
  T* const queries = reinterpret_cast<T*>(shared_memory() + offsets.queries);
  {
    using QueryCopy = TileCopy<Mma, Shape::kRows, Shape::kQkDim, Shape::kThreads>;
    QueryCopy copy;
    copy.start(queries, p.q, p.qk_head_dim, [&](int pass) {
      const int row = job.first_row + QueryCopy::row(pass);
      return row < rows ? job.head_index(p, kv_head, row) * p.qk_head_dim : -1;
    });
    copy.finish(queries);
  }

  Keys keys(p.k, p.qk_head_dim, p.key_step(), 0, stages);
  Values values(p.v, p.v_head_dim, p.key_step(), offsets.values, stages);
  int fetched = begin - kKeys;  // the first key of the latest tile of keys, whose values are next
  int64_t fetched_index = 0;
  const int64_t first_entry = int64_t{job.s} * p.max_length;
  if constexpr (Shape::kSparse) keys.start(p.listed, first_entry + minimum(begin, end));
  const auto fetch_keys = [&](int stage) {
    fetched += kKeys;
    if constexpr (Shape::kSparse) {
      if (fetched < end) keys.fetch(stage, p.listed, first_entry + fetched);
    } else if (fetched < end) {
      // A block that is out of range has been reported, and the first one is read in its place.
      fetched_index = maximum<int64_t>(p.key_index(job.s, sequence, fetched, kv_head), 0);
      keys.fetch(stage, fetched_index, end - fetched);
    }
    commit_copies();
  };
  const auto fetch_values = [&](int stage) {
    if (fetched < end) values.fetch(stage, fetched_index, end - fetched);
    commit_copies();
  };
  PM_NO_UNROLL
  for (int stage = 0; stage < (kLatent ? maximum(stages - 1, 1) : stages); ++stage) {
    if (!kLatent && stage > 0) fetch_values(stage - 1);
    fetch_keys(stage);
  }

  const int warp_row = Shape::kRowWarps > 1 ? warp_index() * kM * kTileSize : 0;
  const int warp_key = Shape::kKeyWarps > 1 ? warp_index() * kN * kTileSize : 0;
  const int first_channel = Shape::kWide ? warp_index() * Shape::kWarpDim : 0;
  const int first_row = job.first_row + warp_row, min_visible = visible_keys(first_row);
  const int max_visible = first_row < rows ? visible_keys(first_row + kM * kTileSize - 1) : 0;

  wait_for_tile<Shape>(stages);
  barrier();
  if (p.scale < 0) negate_queries<Shape>(queries);
  WarpQueries<Mma, kM, Shape::kQkDim, Shape::kChannelWarps, Keys::kStride,
              Shape::kQueriesInRegisters>
      scorer(queries + warp_row * Keys::kStride);
  if (Shape::kQueriesInRegisters && !Mma::kAsyncCopies) barrier();  // a tile lands on the queries

  using Attention = WarpAttention<Mma, kM, kN, Shape::kWarpDim, kValueStride>;
  Attention attention;
  int stage = 0, previous_stage = stages - 1;
  for (int first = begin; first < end; first += kKeys) {
    if (Shape::kOneTile && Shape::kMaxStages == 1)
      barrier();  // the one tile is no longer being read
    keys.land(stage);
    wait_for_tile<Shape>(stages);
    barrier();  // these keys have arrived, and the previous values are no longer being read
    kLatent ? fetch_keys(previous_stage) : fetch_values(previous_stage);
    keys.expand(stage, end - first);

    const int warp_first = first + warp_key;
    const bool sees_keys = warp_first < max_visible;
    typename Attention::Scores scores;
    if (sees_keys) {
      scorer.score(scores, keys.tile(stage) + warp_key * Keys::kStride, p.qk_head_dim,
                   reinterpret_cast<float*>(shared_memory() + offsets.exchange));
    }
    if constexpr (!kLatent) {
      values.land(stage);  // with kOneTile, the exchange of scores has waited for the keys' readers
      wait_for_tile<Shape>(stages);
      barrier();  // these values have arrived, and the keys are no longer being read
      fetch_keys(stage);
      values.expand(stage, end - first);
    }
    if (sees_keys) {
      if (warp_first + kN * kTileSize > min_visible || warp_first < max_visible - p.window) {
        Attention::mask(scores, p.window, [&](int m, int slot) {
          return visible_keys(first_row + m * kTileSize + Tile::slot_row(slot)) - warp_first;
        });
      }
      attention.rescale(attention.update_softmax(scores, fabsf(p.scale) * kLog2E));
      const T* tile = kLatent ? keys.tile(stage) : values.tile(stage);
      attention.add_values(scores, tile + warp_key * kValueStride + first_channel,
                           p.v_head_dim - first_channel);
    }
    previous_stage = stage;
    stage = stage + 1 == stages ? 0 : stage + 1;
  }
  wait_for_copies<0>();
  write_results<Shape>(f, attention);
}

template <class Mma, class Shape>
PM_KERNEL(Shape::kThreads)
void flash_kernel(const FlashKernel::Params f) {
  wait_for_earlier_kernels();
  // An architecture without a matrix instruction never launches the kernels that use one.
  if constexpr (!Mma::kHasMatrixInstruction || Mma::Tile::kInstruction != 0) run_job<Mma, Shape>(f);
}

// Two blocks on a multiprocessor hide each other's barriers, so they come before more stages.
template <class Mma, class Shape>
FlashKernel fit_to_card(const AttentionProblem& p) {
  static_assert(Shape::kFits);
  constexpr int kReservedBytes = 1024;  // what the driver keeps for each block
  const auto bytes = [&](int stages) {
    return Shape::offsets(stages, p.k.quantized(), p.v.quantized()).end;
  };
  const auto blocks = [&](int stages) {
    return (card().shared_bytes + kReservedBytes) / (bytes(stages) + kReservedBytes);
  };
  int stages = Shape::kMinStages;
  const int resident = min64(blocks(stages), 2);
  while (stages < Shape::kMaxStages && blocks(stages + 1) >= resident) ++stages;
  // With deep prefetch, a few blocks that only stream keys can use all the memory bandwidth.
  const int waves = Mma::kAsyncCopies && Shape::kM == 1 ? 1 : 3;
  return {flash_kernel<Mma, Shape>,
          Shape::kRows,
          Shape::kThreads,
          stages,
          bytes(stages),
          resident,
          waves};
}

template <class Mma, int kDim>
FlashKernel kernel_for(const AttentionProblem& p, bool few_rows) {
  return few_rows ? fit_to_card<Mma, FewRowsShape<Mma, kDim>>(p)
                  : fit_to_card<Mma, ManyRowsShape<Mma, kDim, kDim>>(p);
}

template <class Mma, bool kSparse>
FlashKernel latent_kernel(const AttentionProblem& p, bool few_rows) {
  return few_rows ? fit_to_card<Mma, LatentShape<Mma, true, kSparse>>(p)
                  : fit_to_card<Mma, LatentShape<Mma, false, kSparse>>(p);
}

template <class Mma>
FlashKernel choose(const AttentionProblem& p, bool few_rows) {
  constexpr DType kType = kDType<typename Mma::T>;
  const int dim = max64(p.qk_head_dim, p.v_head_dim);
  if constexpr (kType != DType::kBFloat16) {  // caches are never bfloat16
    if (p.sparse) return latent_kernel<Mma, true>(p, few_rows);
    if (p.latent) return latent_kernel<Mma, false>(p, few_rows);
    if (dim > kMaxHeadDim) {
      return few_rows ? fit_to_card<Mma, WideShape<Mma, true>>(p)
                      : fit_to_card<Mma, WideShape<Mma, false>>(p);
    }
  }
  if constexpr (kType != DType::kFloat32) {
    if (dim <= 64) return kernel_for<Mma, 64>(p, few_rows);
  }
  if (dim <= 128) return kernel_for<Mma, 128>(p, few_rows);
  if constexpr (kType == DType::kFloat16) {
    if (!few_rows && p.qk_head_dim <= kExpandedQkDim && p.v_head_dim <= kExpandedVDim &&
        !p.k.quantized() && !p.v.quantized())
      return fit_to_card<Mma, ManyRowsShape<Mma, kExpandedQkDim, kExpandedVDim>>(p);
  }
  return kernel_for<Mma, kMaxHeadDim>(p, few_rows);
}

}  // namespace

FlashKernel choose_flash_kernel(const AttentionProblem& p, bool few_rows) {
#ifdef PM_HAS_WGMMA
  if (!few_rows && suits_wgmma(p)) return wgmma_flash_kernel(p);
#endif
  FlashKernel kernel{};
  with_mma_config(p.operand_dtype,
                  [&](auto config) { kernel = choose<decltype(config)>(p, few_rows); });
  return kernel;
}

}  // namespace pm::gpu
