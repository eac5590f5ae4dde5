// Tiles of 16-bit elements in the layout that wgmma reads: panels of 64 columns, in which the
// 16-byte chunks of each row are permuted by the row's index.
#pragma once

#include "gpu/pipeline.h"

namespace pm::gpu {

constexpr int kWarpgroupThreads = 4 * kLanes;

template <int kRows, int kColumns>
struct SwizzledTile {
  static constexpr int kPanelColumns = 64, kRowBytes = 2 * kPanelColumns;
  static constexpr int kPanels = kColumns / kPanelColumns, kPanelBytes = kRows * kRowBytes,
                       kBytes = kPanels * kPanelBytes;
  // A warpgroup copies this many rows at a time.
  static constexpr int kRowChunks = kRowBytes / sizeof(Chunk),
                       kPassRows = kWarpgroupThreads / kRowChunks, kPasses = kRows / kPassRows;

  // This thread's row in the first pass, and its first column in each panel.
  static PM_DEVICE int own_row() { return uint32_t(thread_index()) / kRowChunks % kPassRows; }
  static PM_DEVICE int own_column() { return uint32_t(thread_index()) % kRowChunks * kVec; }

  // Copies this thread's chunks of one row. `from` is at its first, and columns from `columns` on
  // are zeros.
  PM_DEVICE void copy_row(int pass, const char* from, int columns) const {
    PM_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      copy_async(
          chunk(own_row(), own_column()) + pass * kPassRows * kRowBytes + panel * kPanelBytes,
          from + panel * kRowBytes, own_column() + panel * kPanelColumns < columns);
    }
  }

  PM_DEVICE char* chunk(uint32_t row, uint32_t column) const {
    return start + row * kRowBytes + (column / kVec ^ row % kRowChunks) * sizeof(Chunk);
  }

  // The operand that starts at this row and column. The PTX manual gives the fields.
  PM_DEVICE uint64_t descriptor(int row, int column) const {
    constexpr uint64_t kSwizzle128 = 1, kEightRows = 8 * kRowBytes;
    const uint32_t offset =
        column / kPanelColumns * kPanelBytes + row * kRowBytes + column % kPanelColumns * 2;
    const uint32_t low =
        shared_address(start) % (1 << 18) / 16 + offset / 16 + (kPanelBytes / 16 << 16);
    return low | kEightRows / 16 << 32 | kSwizzle128 << 62;
  }

  char* start;  // aligned to 1,024 bytes
};

template <int kCount>
PM_DEVICE void pin_registers(float* values) {
  PM_UNROLL
  for (int i = 0; i < kCount; ++i) pin_register(values[i]);
}

}  // namespace pm::gpu
