// Checks on the user's card that the matrix instruction gives the same result as plain FMA.
#include "gpu/launch.h"

namespace pm::gpu {
namespace {

constexpr int kSquare = kTileSize * kTileSize;

// Computes (a * b^T) * b, which exercises the tile's loads, layouts and both of its MMAs.
template <class Tile, class T>
PM_DEVICE void chain_gemms(const T* a, const T* b, float* out) {
  typename Tile::Acc first[1] = {}, second[1] = {};
  const typename Tile::A left[1] = {Tile::load_a(a, kTileSize)};
  Tile::mma(first, left, b, kTileSize);
  const typename Tile::A chained[1] = {Tile::acc_to_a(first[0])};
  Tile::mma_row_major_b(second, chained, b, kTileSize);
  PM_UNROLL
  for (int i = 0; i < Tile::kValues; ++i) {
    out[Tile::slot_row(Tile::slot(i)) * kTileSize + Tile::column(i)] = second[0][i];
  }
}

template <class T>
PM_KERNEL(kLanes)
void compare_tiles(MatrixCheck* result) {
  wait_for_earlier_kernels();
  float* sums = reinterpret_cast<float*>(shared_memory());
  T* operands = reinterpret_cast<T*>(sums + 2 * kSquare);
  // These integers are so small that every sum is exact, so the two results must be equal.
  for (int i = thread_index(); i < 2 * kSquare; i += kLanes) {
    store_element(operands, i, kDType<T>, int(mix_bits(i + 1) % 7) - 3);
  }
  barrier();
  chain_gemms<MmaTile<T>>(operands, operands + kSquare, sums);
  chain_gemms<FmaTile<T>>(operands, operands + kSquare, sums + kSquare);
  barrier();
  for (int i = thread_index(); i < kSquare; i += kLanes) {
    if (sums[i] != sums[kSquare + i]) result->wrong = 1;
  }
  result->instruction = MmaTile<T>::kInstruction;
}

}  // namespace

void check_matrix_instruction(MatrixCheck* result, Stream stream) {
  constexpr int kBytes = 2 * kSquare * (sizeof(float) + sizeof(Float16));
  *result = {-1, 0};
  launch(compare_tiles<Float16>, 1, kLanes, kBytes, stream, result);
  launch(compare_tiles<BFloat16>, 1, kLanes, kBytes, stream, result);
  check(PM_RUNTIME(StreamSynchronize)(stream), "the check of the matrix instruction");
  if (result->instruction < 0) fail("a kernel was launched, but did not run on this GPU");
}

}  // namespace pm::gpu
