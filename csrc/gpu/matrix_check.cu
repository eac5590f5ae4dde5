#include "gpu/launch.h"
#include "gpu/matrix_check.h"

namespace pm::gpu {
namespace {

constexpr int kSquare = kTileSide * kTileSide;

// (a * b^T) * b, which goes through every function of the tile.
template <class Tile, class T>
PM_DEVICE void chain_products(const T* a, const T* b, float* out) {
  typename Tile::Sums first[1] = {}, second[1] = {};
  const typename Tile::A left[1] = {Tile::load_a(a, kTileSide)};
  Tile::multiply(first, left, b, kTileSide);
  const typename Tile::A product[1] = {Tile::from_sums(first[0])};
  Tile::multiply_by_rows(second, product, b, kTileSide);
  PM_UNROLL
  for (int i = 0; i < Tile::kValues; ++i) {
    out[Tile::slot_row(Tile::slot(i)) * kTileSide + Tile::column(i)] = second[0][i];
  }
}

template <class T>
PM_KERNEL(kLanes)
void compare_tiles(MatrixCheck* result) {
  float* sums = reinterpret_cast<float*>(shared_memory());
  T* operands = reinterpret_cast<T*>(sums + 2 * kSquare);
  // Integers so small that every sum is exact in either type, and so the results must be equal.
  for (int i = thread_index(); i < 2 * kSquare; i += kLanes) {
    store_element(operands, i, kDType<T>, int(mix_bits(i + 1) % 7) - 3);
  }
  barrier();
  chain_products<MatrixTile<T>>(operands, operands + kSquare, sums);
  chain_products<PlainTile<T>>(operands, operands + kSquare, sums + kSquare);
  barrier();
  for (int i = thread_index(); i < kSquare; i += kLanes) {
    if (sums[i] != sums[kSquare + i]) result->wrong = 1;
  }
  result->instruction = MatrixTile<T>::kInstruction;
}

}  // namespace

void check_matrix_instruction(MatrixCheck* result) {
  constexpr int kBytes = 2 * kSquare * (sizeof(float) + sizeof(Float16));
  *result = {-1, 0};
  launch(compare_tiles<Float16>, 1, kLanes, kBytes, nullptr, result);
  launch(compare_tiles<BFloat16>, 1, kLanes, kBytes, nullptr, result);
  check(PM_RUNTIME(StreamSynchronize)(nullptr), "the check of the matrix instruction");
  if (result->instruction < 0) fail("a kernel was launched, but did not run on this GPU");
}

}  // namespace pm::gpu
