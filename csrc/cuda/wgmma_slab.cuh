// A slab of c or of results in shared memory: its layout, and its ways in and out without TMA.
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

// Starts a slab of `matrix` on its way to a buffer. `rows` and `columns` are left of the tile, from
// the slab's corner on.
template <bool kInChunks, class Part, class Stored>
TILEGEMM_DEVICE void fetch_slab(Part slab, char* buffer, const Stored* corner, const Matrix& matrix,
                                int rows, int columns, uint32_t lane) {
  columns = smaller(columns, slab.columns());
  if constexpr (kInChunks) {
    const int column = lane % 8 * (16 / sizeof(Stored));
    const int bytes = smaller<int>(16, (columns - column) * int{sizeof(Stored)});
    const Stored* source =
        corner + (slab.row() + lane / 8) * matrix.row_stride + slab.column() + column;
    TILEGEMM_UNROLL
    for (int down = 0; down < kSlabRows; down += 4, source += 4 * matrix.row_stride) {
      const int row = down + lane / 8;
      if (row < rows && bytes > 0) {
        arch::copy_async<16>(buffer + slab.template offset<false>(row, column), source, bytes);
      }
    }
  } else {
    constexpr int kBatch = 8;  // Loads in flight.
    TILEGEMM_NO_UNROLL
    for (int column = lane; column < columns; column += arch::kWaveSize) {
      const Stored* source =
          corner + slab.row() * matrix.row_stride + (slab.column() + column) * matrix.column_stride;
      TILEGEMM_NO_UNROLL
      for (int row = 0; row < smaller(rows, int{kSlabRows}); row += kBatch) {
        Array<Stored, kBatch> batch = {};
        TILEGEMM_UNROLL
        for (int i = 0; i < kBatch; ++i, source += matrix.row_stride) {
          if (row + i < rows) batch[i] = *source;
        }
        TILEGEMM_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          *reinterpret_cast<Stored*>(buffer + slab.template offset<false>(row + i, column)) =
              batch[i];
        }
      }
    }
  }
}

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

// For a slab of full width, whose rows are contiguous but start anywhere. The L2 cache is slow to
// take a part of a 32-byte sector, so a row goes as three whole sectors, and one store for its
// ends.
template <class Stored>
TILEGEMM_DEVICE void copy_rows(const char* buffer, Stored* first, int64_t row_stride, int rows,
                               uint32_t lane) {
  constexpr uint32_t kSectorBytes = 32, kWholeBytes = 3 * kSectorBytes;
  const auto start_of = [&](uint32_t row) {
    return reinterpret_cast<char*>(first + row * row_stride);
  };
  const auto head_of = [](char* start) {
    return -uint32_t(reinterpret_cast<uintptr_t>(start)) % kSectorBytes;
  };
  const auto staged = [&](uint32_t row, uint32_t byte) {
    return buffer + row * kSlabLineBytes + (byte ^ row % 8 * 16);
  };

  const uint32_t row = lane / 2;
  char* target = start_of(row);
  const uint32_t head = head_of(target);
  TILEGEMM_UNROLL
  for (uint32_t sector = 0; sector < kWholeBytes; sector += kSectorBytes) {
    const uint32_t byte = head + lane % 2 * 16 + sector;
    const auto chunk_at = [&](uint32_t at) {
      return *reinterpret_cast<const Chunk*>(staged(row, at / 16 * 16));
    };
    const Chunk chunk = cut_chunk(chunk_at(byte), chunk_at(byte + 16), head % 16);
    if (int(row) < rows) *reinterpret_cast<Chunk*>(target + byte) = chunk;
  }

  constexpr uint32_t kLanes = kSectorBytes / sizeof(Stored), kRowsAtOnce = arch::kWaveSize / kLanes;
  const uint32_t within = lane % kLanes * sizeof(Stored);
  target = start_of(lane / kLanes);
  _Pragma("unroll 4") for (uint32_t down = 0; down < kSlabRows; down += kRowsAtOnce) {
    const uint32_t byte = within < head_of(target) ? within : kWholeBytes + within;
    const Stored element = *reinterpret_cast<const Stored*>(staged(down + lane / kLanes, byte));
    if (int(down + lane / kLanes) < rows) *reinterpret_cast<Stored*>(target + byte) = element;
    target += kRowsAtOnce * sizeof(Stored) * row_stride;
  }
}

}  // namespace tilegemm::detail
