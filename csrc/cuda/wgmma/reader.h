// How one warp of the wgmma kernel reads its program's inputs, into the registers where the
// matching sums lie. Coordinates are clamped to the matrix; what lies outside is never stored.
//
// Each function sets values[i] = combine(values[i], the element).
#pragma once

#include "cuda/arch/ldmatrix.h"
#include "cuda/wgmma/slab.h"
#include "epilogue/reducers.h"
#include "epilogue/run.h"

namespace tilegemm::detail {

// The part of an input that a subtile covers.
template <class Stored>
struct InputView {
  const Stored* corner;
  int64_t row_stride, column_stride;
  int rows, columns;

  TILEGEMM_DEVICE const Stored* row(int index) const {
    return corner + smaller(index, rows - 1) * row_stride;
  }
  TILEGEMM_DEVICE int64_t column_offset(int index) const {
    return smaller(index, columns - 1) * column_stride;
  }
};

// of_column(step, place) gives a vector's entry at their sum. Only `place` depends on the lane.
template <class Shape, class Values, class OfColumn, class Combine>
TILEGEMM_DEVICE void read_by_column(Values& values, OfColumn of_column, Combine combine) {
  constexpr int kFragment = Shape::kColumns / 2;
  const int lane = sm90::fresh_lane_index();
  TILEGEMM_UNROLL
  for (int pair = 0; pair < kFragment / 2; ++pair) {
    const auto entry = of_column(pair / 2 * 8 + pair % 2, lane % 4 * 2);
    TILEGEMM_UNROLL
    for (int row = 0; row < 2 * Shape::kRepeats; ++row) {
      auto& value = values[row / 2 * kFragment + pair / 2 * 4 + row % 2 * 2 + pair % 2];
      value = combine(value, entry);
    }
    // Or all the entries would be loaded at once.
    if constexpr (kFragment > 32) {
      if (pair % 16 == 15) sm90::pin(values);
    }
  }
}

// Lanes load neighbouring entries and trade them, which takes an eighth of the addresses.
template <class Shape, class Stored, class Value, int kCount, class Combine>
TILEGEMM_DEVICE void read_columns(const InputView<Stored>& input, Array<Value, kCount>& values,
                                  Combine combine) {
  Array<Value, ceil_div(Shape::kColumns, arch::kWaveSize)> entries;
  const int lane = sm90::fresh_lane_index();
  TILEGEMM_UNROLL
  for (int i = 0; i < entries.kSize; ++i) {
    entries[i] = convert<Value>(input.corner[input.column_offset(i * arch::kWaveSize + lane)]);
  }
  const auto of_column = [&](int step, int place) TILEGEMM_INLINE_LAMBDA {
    return of_lane(entries[step / arch::kWaveSize], step % arch::kWaveSize + place);
  };
  read_by_column<Shape>(values, of_column, combine);
}

template <class Shape, class Values, class OfRow, class Combine>
TILEGEMM_DEVICE void read_by_row(Values& values, OfRow of_row, Combine combine) {
  constexpr int kFragment = Shape::kColumns / 2;
  const int lane = sm90::fresh_lane_index();
  TILEGEMM_UNROLL
  for (int row = 0; row < 2 * Shape::kRepeats; ++row) {
    const auto entry = of_row(row / 2 * kInstructionM + row % 2 * 8 + lane / 4);
    TILEGEMM_UNROLL
    for (int i = 0; i < kFragment / 2; ++i) {
      auto& value = values[row / 2 * kFragment + i / 2 * 4 + row % 2 * 2 + i % 2];
      value = combine(value, entry);
    }
  }
}

// For any strides and types. kBatch loads are in flight at a time.
template <int kBatch, class Stored, class Value, int kCount, class Combine>
TILEGEMM_DEVICE void read_elements(const InputView<Stored>& input, Array<Value, kCount>& values,
                                   Combine combine) {
  TILEGEMM_UNROLL
  for (int first = 0; first < kCount; first += kBatch) {
    if (first > 0 && 2 * first >= input.columns) break;
    const int lane = sm90::fresh_lane_index();
    TILEGEMM_UNROLL
    for (int i = first; i < smaller(first + kBatch, kCount); ++i) {
      const Stored* row = input.row(row_in_square(lane, i));
      const int64_t offset = input.column_offset(column_in_square(lane, i));
      values[i] = combine(values[i], convert<Value>(row[offset]));
    }
  }
}

// For rows that are made of aligned pairs.
template <int kBatch, class Stored, class Value, int kCount, class Combine>
TILEGEMM_DEVICE void read_pairs(const InputView<Stored>& input, Array<Value, kCount>& values,
                                Combine combine) {
  TILEGEMM_UNROLL
  for (int first = 0; first < kCount; first += kBatch) {
    if (first > 0 && 2 * first >= input.columns) break;
    const int lane = sm90::fresh_lane_index();
    TILEGEMM_UNROLL
    for (int i = first; i < smaller(first + kBatch, kCount); i += 2) {
      const int column = smaller(column_in_square(lane, i), input.columns - 2);
      const Vector<Stored, 2> pair =
          *reinterpret_cast<const Vector<Stored, 2>*>(input.row(row_in_square(lane, i)) + column);
      values[i] = combine(values[i], convert<Value>(pair.elements[0]));
      values[i + 1] = combine(values[i + 1], convert<Value>(pair.elements[1]));
    }
  }
}

// A program's staged matrices come through slab buffers, one subtile ahead of their use. Straight
// from the L2 cache, each subtile would wait for its loads, and they would fill only part of a
// sector.
template <class Layout, class Program>
class InputSlabs {
  static constexpr int place_of(int slot) {
    return place_among(Program::kStagedMatrices, slot) + place_among(Program::kWideMatrices, slot);
  }

 public:
  // They are the last of the warp's buffers. The writer needs at least one.
  static constexpr int kCount =
      place_of(kInputSlots) < Layout::kSlabBuffers ? place_of(kInputSlots) : 0;

  TILEGEMM_DEVICE InputSlabs(const Epilogue& epilogue, int warp)
      : epilogue_(epilogue), buffers_(Layout::slab_buffer(warp, Layout::kSlabBuffers - kCount)) {}

  // Starts to copy the subtile at `at`.
  TILEGEMM_DEVICE void fetch(const WarpShare& share, Coordinate at) const {
    const int lane = sm90::fresh_lane_index();
    TILEGEMM_UNROLL
    for (int slot = 0; slot < kInputSlots; ++slot) {
      if (kCount == 0 || !(Program::kStagedMatrices >> slot & 1)) continue;
      Program::kWideMatrices >> slot & 1 ? fetch_slabs<uint32_t>(slot, share, at, lane)
                                         : fetch_slabs<uint16_t>(slot, share, at, lane);
    }
    arch::commit_copies();
  }

  // Of the subtile at `at`. After the last slot, it fetches the next subtile that has results.
  template <class Stored, class Value, int kValues, class Combine>
  TILEGEMM_DEVICE void read(int slot, const WarpShare& share, Coordinate at,
                            Array<Value, kValues>& values, Combine combine) const {
    if (place_of(slot) == 0) arch::wait_for_copies<0>(), arch::sync_wave();
    const uint32_t first =
        buffer_of(slot) + Part<Stored>{}.template first_offset<false>(sm90::fresh_lane_index());
    TILEGEMM_UNROLL
    for (int square = 0; square < kValues / 8; ++square) {
      const Array<Stored, 8> elements = read_square<Stored>(first, 16 * square);
      TILEGEMM_UNROLL
      for (int i = 0; i < 8; ++i) {
        values[8 * square + i] = combine(values[8 * square + i], convert<Value>(elements[i]));
      }
    }
    if (place_of(slot + 1) < kCount) return;
    arch::sync_wave();
    const bool ends_row = at.column + kColumns >= share.columns;
    const Coordinate next = {at.row + ends_row * kInstructionM,
                             ends_row ? 0 : at.column + kColumns};
    if (next.row < smaller(share.rows, int{Layout::kWaveM})) fetch(share, next);
  }

 private:
  static constexpr int kColumns = 64;
  template <class Stored>
  using Part = Slab<SubtileShape<kColumns, 1>, sizeof(Stored)>;

  template <class Bits>
  TILEGEMM_DEVICE void fetch_slabs(int slot, const WarpShare& share, Coordinate at,
                                   int lane) const {
    constexpr int kChunk = 16 / sizeof(Bits);
    const Matrix& input = epilogue_.inputs[slot];
    const int last_row = share.rows - at.row - 1;
    const uint32_t first =
        buffer_of(slot) + Part<Bits>{}.template offset<false>(lane / 8, lane % 8 * kChunk);
    TILEGEMM_UNROLL
    for (int slab = 0; slab < Part<Bits>::kCount; ++slab) {
      const int column =
          smaller((8 * slab + lane % 8) * kChunk, share.columns - at.column - kChunk);
      const Bits* source = static_cast<const Bits*>(input.data) + share.offset_in(input, at) +
                           column + uint32_t(smaller(lane / 8, last_row)) * input.row_stride;
      TILEGEMM_UNROLL
      for (int down = 0; down < kSlabRows; down += 4) {
        if (down > 0 && lane / 8 + down <= last_row) source += 4 * input.row_stride;
        arch::copy_async<16>(Part<Bits>{}.template step<false>(first, down, 0) + slab * kSlabBytes,
                             source);
      }
    }
  }

  template <class Stored>
  static TILEGEMM_DEVICE Array<Stored, 8> read_square(uint32_t first, int column) {
    using Own = Part<Stored>;
    const auto address = [&](int i) TILEGEMM_INLINE_LAMBDA {
      return column / Own::kColumns * kSlabBytes +
             Own{}.template step<false>(first, row_in_square(0, i),
                                        column % Own::kColumns + column_in_square(0, i));
    };
    if constexpr (sizeof(Stored) == 2) {
      return bit_cast<Array<Stored, 8>>(arch::ldmatrix<4, false>(address(0)));
    } else {
      Array<Vector<Stored, 2>, 4> pairs;
      TILEGEMM_UNROLL
      for (int i = 0; i < 4; ++i) pairs[i] = *reinterpret_cast<Vector<Stored, 2>*>(address(2 * i));
      return bit_cast<Array<Stored, 8>>(pairs);
    }
  }

  TILEGEMM_DEVICE int buffer_of(int slot) const { return buffers_ + place_of(slot) * kSlabBytes; }

  const Epilogue& epilogue_;
  const int buffers_;
};

}  // namespace tilegemm::detail
