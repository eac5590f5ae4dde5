// CUTLASS's grouped GEMM for Hopper, with TMA and wgmma. It is built for sm_90a alone.
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "common/errors.h"
#include "gpu/card.h"
#include "gpu/vendor_gemms.h"

namespace pm::gpu {
namespace hopper {

using Element = cutlass::bfloat16_t;
using RowMajor = cutlass::layout::RowMajor;
constexpr int kAlignment = 16 / sizeof(Element);
// An expert has only a few tiles of rows, so a cluster shares x between two tiles of outputs.
using Tile = cute::Shape<cute::_128, cute::_256, cute::_64>;
using Cluster = cute::Shape<cute::_1, cute::_2, cute::_1>;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
    cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, RowMajor*, kAlignment,
    Element, RowMajor*, kAlignment,
    cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative>::CollectiveOp;

using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element, RowMajor*, kAlignment, Element,
    cutlass::layout::ColumnMajor*, kAlignment, float, Tile, Cluster,
    cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(Epilogue::SharedStorage))>,
    cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative>::CollectiveOp;

using Problem = cute::Shape<int, int, int>;
using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Problem>,
                                                    Mainloop, Epilogue>;
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

// CUTLASS's shapes and strides are tuples whose constant members take no space.
template <class To, class From>
To* as(From* array) {
  static_assert(sizeof(To) == sizeof(From));
  return reinterpret_cast<To*>(array);
}

}  // namespace hopper

void launch_cutlass(const GroupedGemms& g, void* stream) {
  using namespace hopper;
  Gemm::Arguments arguments{
      cutlass::gemm::GemmUniversalMode::kGrouped,
      {g.count, as<Problem>(g.shapes), nullptr},
      {as<const Element*>(g.x), as<Kernel::InternalStrideA>(g.operand_strides),
       as<const Element*>(g.weights), as<Kernel::InternalStrideB>(g.operand_strides)},
      {{}, nullptr, nullptr, as<Element*>(g.outs), as<Kernel::InternalStrideD>(g.out_strides)}};
  arguments.epilogue.thread.alpha = 1;
  arguments.epilogue.thread.beta = 0;
  cudaGetDevice(&arguments.hw_info.device_id);
  arguments.hw_info.sm_count = card().multiprocessors;
  if (Gemm::get_workspace_size(arguments) > kVendorScratchBytes)
    fail("CUTLASS needs more scratch memory than it is given");
  const cutlass::Status status =
      Gemm().run(arguments, g.scratch, static_cast<cudaStream_t>(stream));
  if (status != cutlass::Status::kSuccess)
    fail("CUTLASS's grouped GEMM failed: %s", cutlassGetStatusString(status));
}

}  // namespace pm::gpu
