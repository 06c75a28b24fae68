// How one warp of the wgmma kernel reads its program's inputs: straight into the registers where
// the matching sums lie. Coordinates are clamped to the matrix; what lies outside is never stored.
//
// Each function sets values[i] = combine(values[i], the element).
#pragma once

#include "cuda/wgmma/layout.h"
#include "epilogue/reducers.h"
#include "epilogue/run.h"

namespace tilegemm::detail {

// The part of an input that a patch covers.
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

// of_column(column) gives a vector's entry.
template <class Shape, class Values, class OfColumn, class Combine>
TILEGEMM_DEVICE void read_by_column(Values& values, OfColumn of_column, Combine combine) {
  constexpr int kFragment = Shape::kColumns / 2;
  const int lane = sm90::fresh_lane_index();
  TILEGEMM_UNROLL
  for (int pair = 0; pair < kFragment / 2; ++pair) {
    const auto entry = of_column(pair / 2 * 8 + lane % 4 * 2 + pair % 2);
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

// For aligned rows of 32-bit elements, of which four lanes' pairs fill a memory sector.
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

// For aligned rows of 16-bit elements. A lane's pair would be an eighth of a sector, so each loads
// four pairs, and every four lanes then trade them as in a transposition.
template <class Stored, class Value, int kCount, class Combine>
TILEGEMM_DEVICE void read_chunks(const InputView<Stored>& input, Array<Value, kCount>& values,
                                 Combine combine) {
  constexpr int kChunks = 2 * ceil_div(kCount, 16);
  const int lane = sm90::fresh_lane_index();
  Vector<uint32_t, 4> chunks[kChunks];
  TILEGEMM_UNROLL
  for (int index = 0; index < kChunks; ++index) {
    const int column = smaller(index / 2 * 32 + lane % 4 * 8, input.columns - 8);
    chunks[index] =
        *reinterpret_cast<const Vector<uint32_t, 4>*>(input.row(index % 2 * 8 + lane / 4) + column);
  }
  TILEGEMM_UNROLL
  for (int index = 0; index < kChunks; ++index) {
    Array<uint32_t, 4>& pairs = chunks[index].elements;
    TILEGEMM_UNROLL
    for (int trade = 0; trade < 4; ++trade) {
      const int mask = 1 + trade / 2, low = trade % 2 * (3 - mask), high = low + mask;
      const uint32_t theirs = exchange(lane & mask ? pairs[low] : pairs[high], lane, mask);
      pairs[low] = lane & mask ? theirs : pairs[low];
      pairs[high] = lane & mask ? pairs[high] : theirs;
    }
    const auto elements = bit_cast<Array<Stored, 8>>(pairs);
    TILEGEMM_UNROLL
    for (int j = 0; j < 8; ++j) {
      const int i = index / 2 * 16 + j / 2 * 4 + index % 2 * 2 + j % 2;
      if (i < kCount) values[i] = combine(values[i], convert<Value>(elements[j]));
    }
  }
}

}  // namespace tilegemm::detail
