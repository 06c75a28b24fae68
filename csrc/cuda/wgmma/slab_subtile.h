// The subtile of the wgmma kernel: a Shape of one warp's results, in the layout of its sums.
#pragma once

#include "cuda/wgmma/quantizer.h"
#include "cuda/wgmma/reader.h"
#include "cuda/wgmma/writer.h"
#include "epilogue/program.h"
#include "epilogue/reducers.h"

namespace tilegemm::detail {

template <class Layout, class Program, class Shape>
struct SlabSubtile {
  using Sum = typename Layout::Sum;
  using Inputs = InputSlabs<Layout, Program>;
  static constexpr int kCount = Shape::kRepeats * Shape::kColumns / 2;

  const WgmmaParams& params;
  const Epilogue& epilogue;
  WgmmaWriter<Layout, Layout::kSlabBuffers - Inputs::kCount> writer;
  Inputs inputs;
  const WarpShare& share;
  Array<Sum, kCount>* products;
  const float* staged;  // The tile's part of the program's staged vectors.
  int first_row;        // Of the warp, in the tile.
  bool blank;
  Coordinate at = {0, 0};                  // In the warp's share.
  float row_totals[kOutputSlots][2] = {};  // Of the subtiles so far in these rows.
  RowQuantizer quantizers[kOutputSlots] = {};

  TILEGEMM_DEVICE int rows() const { return share.rows - at.row; }
  TILEGEMM_DEVICE int columns() const { return share.columns - at.column; }
  TILEGEMM_DEVICE int needed_values() const { return (columns() + 7) / 8 * 4; }

  template <class Value>
  TILEGEMM_DEVICE decltype(auto) sums(Value, int product) const {
    if constexpr (std::is_same_v<Value, Sum>) {
      return products[product];
    } else {
      return convert_each<Value>(products[product]);
    }
  }

  template <class Stored, Form kForm, bool kStaged, class Value, class Combine>
  TILEGEMM_DEVICE void read(Slot<Stored, kForm, kStaged> slot, Array<Value, kCount>& values,
                            Combine combine) const {
    const Matrix& matrix = epilogue.inputs[slot.index];
    const bool by_column =
        kForm == Form::kPerColumn || (kForm == Form::kVector && matrix.column_stride != 0);
    if constexpr (kStaged && kForm != Form::kAligned) {
      read_staged(place_among(Layout::kStagedVectors, slot.index), by_column, values, combine);
    } else if constexpr (kStaged && Inputs::kCount > 0) {
      with_type<Value, Stored>(matrix.type, [&]<class T>(T) TILEGEMM_INLINE_LAMBDA {
        inputs.template read<T>(slot.index, share, at, values, combine);
      });
    } else {
      with_type<Value, Stored>(matrix.type, [&]<class T>(T) TILEGEMM_INLINE_LAMBDA {
        const InputView<T> input{static_cast<const T*>(matrix.data) + share.offset_in(matrix, at),
                                 matrix.row_stride, matrix.column_stride, rows(), columns()};
        if constexpr (kForm == Form::kAligned || kForm == Form::kAny) {
          const bool is_aligned =
              kForm == Form::kAligned || params.aligned_inputs >> slot.index & 1;
          read_matrix(input, is_aligned, values, combine);
        } else if (by_column) {
          read_columns<Shape>(input, values, combine);
        } else {
          read_by_row<Shape>(
              values, [&](int row) { return convert<Value>(*input.row(row)); }, combine);
        }
      });
    }
  }

  template <class Stored, Form kForm, class Value>
  TILEGEMM_DEVICE void write(Slot<Stored, kForm> slot, const Array<Value, kCount>& values) {
    // TMA clips at the matrix's edges, not at a group's.
    constexpr bool kIsMapped = kForm != Form::kAny && !Program::kHasGroups;
    with_type<Value, Stored>(
        epilogue.outputs[slot.index].type, [&]<class T>(T) TILEGEMM_INLINE_LAMBDA {
          writer.template store<Shape, T, kForm, kIsMapped>(share, at, values, slot.index);
        });
  }

  TILEGEMM_DEVICE void write(Slot<Float8E4M3, Form::kAligned> slot,
                             const Array<float, kCount>& values) {
    static_assert(Program::kQuantizes && Layout::kTileN == kScaleBlock);
    if (at.column == 0) return quantizers[slot.index].hold(values);
    const int lane = sm90::fresh_lane_index();
    const auto scaled = quantizers[slot.index].finish(values, lane);
    writer.template store<SubtileShape<kScaleBlock, 1>, Float8E4M3, Form::kAligned, true>(
        share, {at.row, 0}, scaled.values, slot.index);

    const Matrix& scales = params.launch.result_scales;
    const int row = at.row + row_in_square(lane, 2 * lane);
    if (lane % 4 >= 2 || row >= share.rows) return;
    static_cast<float*>(
        scales.data)[slot.index * scales.inner_stride + (share.row + row) * scales.row_stride +
                     share.column / kScaleBlock * scales.column_stride] =
        lane % 2 ? scaled.scales[1] : scaled.scales[0];
  }

  template <int kIndex>
  TILEGEMM_DEVICE void reduce(Output<kIndex>, Array<float, kCount> values) {
    constexpr Reduction kReduction = Program::reduction(kIndex);
    const int lane = sm90::fresh_lane_index();
    if (kReduction.of_columns ? rows() < kSlabRows : columns() < Shape::kColumns) [[unlikely]] {
      TILEGEMM_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const bool is_outside = kReduction.of_columns ? row_in_square(lane, i) >= rows()
                                                      : column_in_square(lane, i) >= columns();
        if (is_outside) values[i] = neutral<kReduction.reducer, float>();
      }
    }
    if constexpr (kReduction.of_columns) {
      if (!blank) reduce_columns<kReduction.reducer>(values, lane, epilogue.outputs[kIndex]);
    } else {
      reduce_rows<kReduction.reducer>(values, lane, row_totals[kIndex], epilogue.outputs[kIndex]);
    }
  }

  template <class Value, class Combine>
  TILEGEMM_DEVICE void read_staged(int place, bool by_column, Array<Value, kCount>& values,
                                   Combine combine) const {
    const Value* entries = reinterpret_cast<const Value*>(staged) + place * Layout::kVectorLength;
    if (by_column) {
      const auto* pairs = reinterpret_cast<const Vector<Value, 2>*>(entries + at.column);
      const auto of_column = [&](uint32_t step, uint32_t place) {
        return Vector<Value, 2>(pairs[place / 2 + step / 2]).elements[step % 2];
      };
      read_by_column<Shape>(values, of_column, combine);
    } else {
      read_by_row<Shape>(
          values, [&](int row) { return entries[first_row + at.row + row]; }, combine);
    }
  }

  template <class Stored, class Value, class Combine>
  static TILEGEMM_DEVICE void read_matrix(const InputView<Stored>& input, bool is_aligned,
                                          Array<Value, kCount>& values, Combine combine) {
    constexpr int kBatch = Layout::kSpareRegisters >= 64 ? 32 : 16;
    if (is_aligned) return read_pairs<kBatch>(input, values, combine);
    read_elements<kBatch / 2>(input, values, combine);
  }

  // A row has one partial result for each tile.
  template <Reducer kReducer>
  TILEGEMM_DEVICE void reduce_rows(const Array<float, kCount>& values, int lane, float (&totals)[2],
                                   const Matrix& partials) const {
    TILEGEMM_UNROLL
    for (int half = 0; half < 2; ++half) {
      Array<float, 1 + kCount / 2> row = {at.column == 0 ? neutral<kReducer, float>()
                                                         : totals[half]};
      TILEGEMM_UNROLL
      for (int i = 0; i < kCount / 2; ++i) row[1 + i] = values[i / 2 * 4 + half * 2 + i % 2];
      totals[half] = fold<kReducer>(row);
    }
    if (columns() > Shape::kColumns) return;
    WarpShare place = share;
    place.column = uint32_t(share.column) / Layout::kTileN;
    TILEGEMM_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float total = fold_lanes<kReducer, 4>(totals[half], lane);
      const int row = at.row + row_in_square(lane, 2 * half);
      if (lane % 4 == 0 && row < share.rows) {
        static_cast<float*>(partials.data)[place.offset_in(partials, {row, 0})] = total;
      }
    }
  }

  // A column has one for each slab. Eight lanes hold it, and at each exchange a lane hands half of
  // its columns over, until it has only the two that it stores.
  template <Reducer kReducer>
  TILEGEMM_DEVICE void reduce_columns(const Array<float, kCount>& values, int lane,
                                      const Matrix& partials) const {
    static_assert(kCount == 32);
    Array<float, 16> held;
    TILEGEMM_UNROLL
    for (int i = 0; i < 16; ++i) {
      held[i] = fold<kReducer>(values[i / 2 * 4 + i % 2], values[i / 2 * 4 + i % 2 + 2]);
    }
    TILEGEMM_UNROLL
    for (int step = 0; step < 3; ++step) {
      const int kept = 8 >> step, mask = 2 * kept;
      TILEGEMM_UNROLL
      for (int i = 0; i < 8; ++i) {  // Up to `kept`, it would not unroll, and `held` would spill.
        if (i >= kept) continue;
        const float low = held[i], high = held[i + kept];
        const float theirs = exchange(lane & mask ? low : high, lane, mask);
        held[i] = fold<kReducer>(lane & mask ? high : low, theirs);
      }
    }
    WarpShare place = share;
    place.row = piece_of_rows(params.launch, share, share.row + at.row, kSlabRows);
    float* const first =
        static_cast<float*>(partials.data) + place.offset_in(partials, {0, at.column});
    TILEGEMM_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (2 * lane + i < columns()) first[2 * lane + i] = held[i];
    }
  }
};

}  // namespace tilegemm::detail
