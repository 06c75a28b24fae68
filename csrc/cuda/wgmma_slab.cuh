// A slab of results in shared memory: its layout, and its ways out where TMA can't store it.
#pragma once

#include "cuda/wgmma_layout.cuh"
#include "kernels/chunk.h"

namespace tilegemm::detail {

// Slab `index` of a warp's share of the tile, for elements of kSize bytes.
template <class Layout, int kSize>
struct Slab {
  static constexpr int kColumns = kSlabLineBytes / kSize;
  static constexpr int kLastColumns = Layout::kBlockN % kColumns;  // 0 if every slab is whole.
  static constexpr int kAcross = ceil_div(Layout::kBlockN, kColumns);
  static constexpr int kCount = Layout::kRepeats * kAcross;

  uint32_t index;

  TILEGEMM_DEVICE int row() const { return index / kAcross * kInstructionM; }
  TILEGEMM_DEVICE int column() const { return index % kAcross * kColumns; }
  TILEGEMM_DEVICE bool is_narrow() const { return kLastColumns && index % kAcross == kAcross - 1; }
  TILEGEMM_DEVICE int columns() const { return is_narrow() ? kLastColumns : kColumns; }
  TILEGEMM_DEVICE int first_value() const {
    return (index / kAcross * Layout::kBlockN + column()) / 2;
  }

  // Where its buffer has an element: in TMA's swizzle for lines of that length, except that a
  // narrow slab's rows have none.
  template <bool kByColumn>
  TILEGEMM_DEVICE uint32_t offset(uint32_t row, uint32_t column) const {
    if (is_narrow() && !kByColumn) return kSize * (row * kLastColumns + column);
    return swizzled<(kByColumn ? kSlabRows : kColumns) * kSize>(
        kSize * (kByColumn ? column * kSlabRows + row : row * kColumns + column));
  }

  // The address of an element, from that of a lane's first. The swizzle is linear in XOR, and the
  // lane's bits of the coordinates are not the step's, so one instruction does it.
  template <bool kByColumn>
  TILEGEMM_DEVICE char* step(uint32_t first, uint32_t down, uint32_t across) const {
    const uint32_t move = offset<kByColumn>(down, across), mixed = 0x70;
    return arch::shared_memory() +
           (is_narrow() && !kByColumn ? first + move : (first ^ (move & mixed)) + (move & ~mixed));
  }
};

// For any strides. A lane has one place along the lines, and takes kBatch lines at a time.
template <bool kByColumn, class Part, class Stored>
TILEGEMM_DEVICE void copy_elements(Part slab, const char* buffer, Stored* first,
                                   const Matrix& matrix, int rows, int columns, int lane) {
  constexpr int kBatch = 8;  // Loads in flight.
  constexpr int kLanes = kByColumn ? kSlabRows : arch::kWaveSize;
  const int length = kByColumn ? rows : columns, lines = kByColumn ? columns : rows;
  const int64_t line_stride = kByColumn ? matrix.column_stride : matrix.row_stride;
  TILEGEMM_NO_UNROLL
  for (int along = lane % kLanes; along < length; along += kLanes) {
    TILEGEMM_NO_UNROLL
    for (int line = lane / kLanes * kBatch; line < lines;
         line += arch::kWaveSize / kLanes * kBatch) {
      Array<Stored, kBatch> batch;
      TILEGEMM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        batch[i] = *reinterpret_cast<const Stored*>(
            buffer + (kByColumn ? slab.template offset<true>(along, line + i)
                                : slab.template offset<false>(line + i, along)));
      }
      Stored* address = first + line * line_stride + along * (kByColumn ? 1 : matrix.column_stride);
      TILEGEMM_UNROLL
      for (int i = 0; i < kBatch; ++i, address += line_stride) {
        if (line + i < lines) *address = batch[i];
      }
    }
  }
}

// For a slab of full width, whose rows are contiguous but start anywhere. A row is seven aligned
// chunks, and a chunk's worth of elements at its two ends. Four lanes share every eighth row, as
// those start alike.
template <class Stored>
TILEGEMM_DEVICE void copy_rows(const char* buffer, Stored* first, int64_t row_stride, int rows,
                               uint32_t lane) {
  const uint32_t row = lane / 4, place = lane % 4;
  char* target = reinterpret_cast<char*>(first + row * row_stride);
  const uint32_t head_bytes = -uint32_t(reinterpret_cast<uintptr_t>(target)) % 16;
  TILEGEMM_UNROLL
  for (int down = 0; down < kSlabRows; down += 8, target += 8 * row_stride * sizeof(Stored)) {
    const bool inside = int(row) + down < rows;
    const auto staged = [&](uint32_t byte) {
      return buffer + (row + down) * kSlabLineBytes + (byte % kSlabLineBytes ^ row * 16);
    };
    TILEGEMM_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t byte = 64 * half + 16 * place;
      const Chunk chunk = cut_chunk(*reinterpret_cast<const Chunk*>(staged(byte)),
                                    *reinterpret_cast<const Chunk*>(staged(byte + 16)), head_bytes);
      if (inside && byte < 7 * 16) *reinterpret_cast<Chunk*>(target + head_bytes + byte) = chunk;
    }
    TILEGEMM_UNROLL
    for (int done = 0; done < 16; done += 4 * sizeof(Stored)) {
      const uint32_t within = done + place * sizeof(Stored);
      const uint32_t byte = within < head_bytes ? within : 7 * 16 + within;
      const Stored element = *reinterpret_cast<const Stored*>(staged(byte));
      if (inside) *reinterpret_cast<Stored*>(target + byte) = element;
    }
  }
}

}  // namespace tilegemm::detail
