// Takes a wgmma warp's sums to memory, a slab of 16 rows at a time.
//
// 16-bit results go through the warp's own buffers in shared memory, and from there by TMA while
// the warp moves on, so no warp waits for another. 32-bit results go straight from the registers,
// where four lanes hold a whole 32-byte sector.
#pragma once

#include "cuda/arch/tma.h"
#include "cuda/arch/wgmma.h"
#include "cuda/wgmma_layout.cuh"
#include "kernels/epilogue.h"

namespace tilegemm::detail {

template <class Layout>
class WgmmaEpilogue {
  using Sum = typename Layout::Sum;
  using Sums = typename Layout::Sums;

  static constexpr int kColumns = Layout::kSlabColumns;
  static constexpr int kLastColumns = Layout::kBlockN % kColumns;  // 0 if all slabs are whole.
  static constexpr int kSlabsAcross = ceil_div(Layout::kBlockN, kColumns);
  static constexpr int kSlabs = Layout::kRepeats * kSlabsAcross;
  static constexpr int kValues = kColumns / 2;  // Of one lane.

 public:
  TILEGEMM_DEVICE WgmmaEpilogue(const WgmmaParams& params, int warp, int first_row)
      : params_(params),
        buffers_(Layout::kSlabsOffset + warp * Layout::kWarpSlabBytes),
        first_row_(first_row) {}

  // Before the main loop, so that c is in the L2 cache when it ends.
  TILEGEMM_DEVICE void prefetch(const Task& task) const {
    const Matrix& c = params_.launch.epilogue.c;
    if (!c.data || c.column_stride != 1) return;
    const int lane = sm90::fresh_lane_index(), size = size_of(c.type);
    TILEGEMM_NO_UNROLL
    for (int row = first_row_ + lane % kSlabRows;
         row < smaller(task.rows, first_row_ + Layout::kWaveM); row += kInstructionM) {
      const char* line = static_cast<const char*>(c.data) +
                         size * (task.outer * c.outer_stride + task.inner * c.inner_stride +
                                 (task.row + row) * c.row_stride + task.column);
      TILEGEMM_NO_UNROLL
      for (int byte = lane / kSlabRows * 128; byte < size * task.columns; byte += 256) {
        sm90::prefetch_to_l2(line + byte);
      }
    }
  }

  TILEGEMM_DEVICE void finish_tile(const Task& task, const float* bias, const Sums& sums) {
    if (task.rows <= first_row_ || task.columns <= 0) return;
    if constexpr (std::is_same_v<Sum, float>) {
      if (params_.plain && task.steps > 0 && is_cut_cleanly(task, params_.launch.epilogue.d)) {
        return finish_plain(task, bias, sums);
      }
    }
    // Not unrolled: one copy of the full formula serves every slab.
    TILEGEMM_NO_UNROLL
    for (int index = 0; index < kSlabs; ++index) {
      const Slab slab = slab_at(task, bias, index, sm90::fresh_lane_index());
      if (slab.rows <= 0 || slab.columns <= 0) continue;
      Array<Sum, kValues> values = {};  // With no K, `sums` is still the last tile's.
      TILEGEMM_UNROLL
      for (int known = 0; known < kSlabs; ++known) {
        if (known != index || task.steps == 0) continue;
        values = values_of(sums, known);
        sm90::pin(values);  // Keeps this a branch, rather than a select from every slab.
      }
      task.blank ? clear<Sum>(params_.launch.epilogue, slab)
                 : finish(params_.launch.epilogue, slab, values);
    }
  }

  // Shared memory must last until TMA has read it.
  TILEGEMM_DEVICE void drain() const {
    if (sm90::elect_one()) sm90::wait_for_store_reads<0>();
  }

 private:
  // The shared epilogue's Patch for one slab. A lane has pairs of columns in two rows, 8 apart.
  struct Slab {
    static constexpr int kCount = kValues;
    static constexpr bool kHoldsBias = true;

    WgmmaEpilogue& owner;
    const Task& task;
    const float* bias;  // The tile's, in shared memory.
    int row, column;    // In the matrix.
    int rows, columns;  // That lie inside it.
    bool is_narrow;
    int lane;

    template <class Stored>
    TILEGEMM_DEVICE Stored* lane_origin(const Matrix& matrix) const {
      return origin<Stored>(matrix, task) + (row + lane / 4) * matrix.row_stride +
             (column + lane % 4 * 2) * matrix.column_stride;
    }

    template <class Stored>
    TILEGEMM_DEVICE bool has_pairs(const Matrix& matrix, const Stored* first) const {
      return matrix.column_stride == 1 && ((matrix.row_stride | columns) & 1) == 0 &&
             reinterpret_cast<uintptr_t>(first) % (2 * sizeof(Stored)) == 0;
    }

    // Calls visit(index of a value, its address) for each kWidth values in the first kRows rows.
    template <int kRows, int kWidth, class Stored, class Visit>
    TILEGEMM_DEVICE void for_each(const Matrix& matrix, Stored* first, Visit visit) const {
      const int64_t step = kWidth == 2 ? 1 : matrix.column_stride;
      TILEGEMM_UNROLL
      for (int half = 0; half < kRows; ++half, first += 8 * matrix.row_stride) {
        const bool inside = kRows == 1 || lane / 4 + 8 * half < rows;
        const int room = inside ? columns - lane % 4 * 2 : 0;
        Stored* address = first;
        TILEGEMM_UNROLL
        for (int pair = 0; pair < kValues / 4; ++pair) {
          TILEGEMM_UNROLL
          for (int i = 0; i < 2; i += kWidth) {
            if (8 * pair + i < room) visit(4 * pair + 2 * half + i, address);
            address += kWidth == 2 ? 8 : i == 0 ? step : 7 * step;
            if constexpr (kWidth == 1) sm90::pin_address(address);
          }
        }
      }
    }

    // All the loads go out before the first conversion waits for one.
    template <class Stored, class Value>
    TILEGEMM_DEVICE Array<Value, kValues> read(const Matrix& matrix) const {
      const Stored* first = lane_origin<const Stored>(matrix);
      if (has_pairs(matrix, first)) {
        using Pair = std::conditional_t<sizeof(Stored) == 2, uint32_t, uint64_t>;
        Array<Pair, kValues / 2> pairs = {};
        for_each<2, 2>(matrix, first, [&](int i, const Stored* address) {
          pairs[i / 2] = *reinterpret_cast<const Pair*>(address);
        });
        return convert_each<Value>(bit_cast<Array<Stored, kValues>>(pairs));
      }
      Array<Stored, kValues> stored = {};
      for_each<2, 1>(matrix, first, [&](int i, const Stored* address) { stored[i] = *address; });
      return convert_each<Value>(stored);
    }

    TILEGEMM_DEVICE Array<float, kValues> read_scale(const Matrix& scale) const {
      const float* first = lane_origin<const float>(scale);
      Array<float, kValues> values = {};
      if (scale.column_stride != 0) {
        for_each<1, 1>(scale, first, [&](int i, const float* address) { values[i] = *address; });
        TILEGEMM_UNROLL
        for (int i = 0; i < kValues; ++i) values[i] = values[i & ~2];
        return values;
      }
      const float upper = lane / 4 < rows ? first[0] : 0;
      const float lower = lane / 4 + 8 < rows ? first[8 * scale.row_stride] : 0;
      TILEGEMM_UNROLL
      for (int i = 0; i < kValues; ++i) values[i] = i & 2 ? lower : upper;
      return values;
    }

    template <class Value>
    TILEGEMM_DEVICE void add_bias(const Matrix& matrix, Array<Value, kValues>& values) const {
      if constexpr (std::is_integral_v<Value>) {
        add_scaled(values, 1, read<Value, Value>(matrix));
      } else if (matrix.column_stride != 0) {
        const float* first = bias + column - task.column + lane % 4 * 2;
        TILEGEMM_UNROLL
        for (int i = 0; i < kValues; i += 4) {
          const auto pair = reinterpret_cast<const Vector<float, 2>*>(first + 2 * i)->elements;
          TILEGEMM_UNROLL
          for (int j = 0; j < 4; ++j) values[i + j] = __fadd_rn(values[i + j], pair[j % 2]);
        }
      } else {
        const float* first = bias + row - task.row + lane / 4;
        const float upper = first[0], lower = first[8];
        TILEGEMM_UNROLL
        for (int i = 0; i < kValues; ++i) values[i] = __fadd_rn(values[i], i & 2 ? lower : upper);
      }
    }

    template <class Stored, class Value>
    TILEGEMM_DEVICE void write(const Matrix& matrix, const Array<Value, kValues>& values) const {
      if constexpr (sizeof(Stored) == 2) {
        const int output = &matrix != &owner.params_.launch.epilogue.d;
        const bool by_column = is_column_major(matrix);
        const int buffer = owner.stage(*this, pack<Stored>(values), by_column);
        owner.params_.has_maps[output] && owner.is_cut_cleanly(task, matrix)
            ? owner.store_by_tma(*this, output, buffer, by_column)
            : owner.store_by_lanes(*this, matrix, buffer, by_column);
      } else {
        Stored* first =
            lane_origin<Stored>(matrix) + task.split * owner.params_.launch.split_stride;
        if (has_pairs(matrix, first)) {
          for_each<2, 2>(matrix, first, [&](int i, Stored* address) {
            *reinterpret_cast<Vector<Stored, 2>*>(address) = {values[i], values[i + 1]};
          });
        } else {
          for_each<2, 1>(matrix, first, [&](int i, Stored* address) { *address = values[i]; });
        }
      }
    }
  };

  TILEGEMM_DEVICE Slab slab_at(const Task& task, const float* bias, uint32_t index, int lane) {
    const int row = first_row_ + index / kSlabsAcross * kInstructionM;
    const int column = index % kSlabsAcross * kColumns;
    return {*this,
            task,
            bias,
            task.row + row,
            task.column + column,
            smaller(task.rows - row, int{kSlabRows}),
            smaller(task.columns - column, int{kColumns}),
            kLastColumns && column + kColumns > Layout::kBlockN,
            lane};
  }

  static TILEGEMM_DEVICE Array<Sum, kValues> values_of(const Sums& sums, int index) {
    Array<Sum, kValues> values = {};
    TILEGEMM_UNROLL
    for (int i = 0; i < kValues; ++i) {
      const int from = index % kSlabsAcross * kValues + i;
      if (from < Layout::kBlockN / 2) values[i] = sums[index / kSlabsAcross][from];
    }
    return values;
  }

  // What most calls ask for, unrolled, since the tensor cores may be idle meanwhile.
  TILEGEMM_DEVICE void finish_plain(const Task task, const float* bias, const Sums& sums) {
    const Epilogue& epilogue = params_.launch.epilogue;
    const auto store = [&](auto stored, bool by_column) {
      const int lane = sm90::fresh_lane_index();
      TILEGEMM_UNROLL
      for (int index = 0; index < kSlabs; ++index) {
        const Slab slab = slab_at(task, bias, index, lane);
        Array<float, kValues> values = values_of(sums, index);
        Array<uint32_t, kValues / 2> words;
        if (epilogue.bias.data) {
          slab.add_bias(epilogue.bias, values);
          words = pack<decltype(stored)>(values);
          sm90::pin(words);
        } else {
          words = pack<decltype(stored)>(values);
        }
        store_by_tma(slab, 0, stage(slab, words, by_column), by_column);
      }
    };
    const auto store_as = [&](auto stored) {
      is_column_major(epilogue.d) ? store(stored, true) : store(stored, false);
    };
    epilogue.d.type == DType::kFloat16 ? store_as(Half{}) : store_as(BFloat16{});
  }

  // TMA clips at the matrix's edges, not at a group's, and only in whole 16-byte chunks.
  TILEGEMM_DEVICE bool is_cut_cleanly(const Task& task, const Matrix& matrix) const {
    const int rows = task.rows - first_row_;
    const bool cuts_group = params_.launch.groups.axis == Groups::Axis::kRows &&
                            rows < (Layout::kRepeats - 1) * kInstructionM + kSlabRows;
    return !cuts_group && (is_column_major(matrix) ? rows : task.columns) % 8 == 0;
  }

  template <class Stored>
  static TILEGEMM_DEVICE Array<uint32_t, kValues / 2> pack(const Array<float, kValues>& values) {
    return bit_cast<Array<uint32_t, kValues / 2>>(convert_each<Stored>(values));
  }

  // Where a slab's buffer has an element: in TMA's swizzle for lines of that length, except that a
  // narrow slab's rows have none.
  static TILEGEMM_DEVICE uint32_t offset_in_buffer(uint32_t row, uint32_t column, bool by_column,
                                                   bool is_narrow) {
    if (is_narrow && !by_column) return 2 * (row * kLastColumns + column);
    const uint32_t offset = 2 * (by_column ? column * kSlabRows + row : row * kColumns + column);
    const uint32_t chunks = (by_column ? kSlabRows : kColumns) / 8;
    return offset ^ (offset / 128 & (chunks - 1)) * 16;
  }

  // Puts a slab in the next buffer, and returns the buffer's offset.
  TILEGEMM_DEVICE int stage(const Slab& slab, const Array<uint32_t, kValues / 2>& words,
                            bool by_column) {
    const int buffer = buffers_ + next_buffer_ * Layout::kSlabBytes;
    next_buffer_ = next_buffer_ + 1 == Layout::kSlabBuffers ? 0 : next_buffer_ + 1;
    if (sm90::elect_one()) sm90::wait_for_store_reads<Layout::kSlabBuffers - 1>();
    arch::sync_wave();

    const auto put = [&](auto transpose) {
      const int row = transpose ? slab.lane & 8 : slab.lane % 16;
      const int column = slab.lane / 16 * 8 + (transpose ? slab.lane % 8 : 0);
      TILEGEMM_UNROLL
      for (int square = 0; square < kColumns / 16; ++square) {
        if (slab.is_narrow && 16 * square >= kLastColumns) break;
        const int offset = offset_in_buffer(row, column + 16 * square, transpose, slab.is_narrow);
        sm90::stmatrix<transpose()>(Layout::address(buffer + offset), &words[4 * square]);
      }
    };
    by_column ? put(std::true_type{}) : put(std::false_type{});
    return buffer;
  }

  TILEGEMM_DEVICE void store_by_tma(const Slab& slab, int output, int buffer,
                                    bool by_column) const {
    sm90::fence_shared_writes();
    arch::sync_wave();
    if (sm90::elect_one()) {
      const bool grouped_rows = params_.launch.groups.axis == Groups::Axis::kRows;
      sm90::store_box(&params_.output_maps[output][slab.is_narrow],
                      {by_column ? slab.row : slab.column, by_column ? slab.column : slab.row,
                       grouped_rows ? 0 : int(slab.task.inner), int(slab.task.outer), 0},
                      Layout::address(buffer));
      sm90::commit_stores();
    }
  }

  // For rows that start anywhere: neighbouring lanes still store neighbouring elements.
  TILEGEMM_DEVICE void store_by_lanes(const Slab& slab, const Matrix& matrix, int buffer,
                                      bool by_column) const {
    if (sm90::elect_one()) sm90::commit_stores();  // An empty group keeps the buffers' count.
    arch::sync_wave();
    uint16_t* const first = origin<uint16_t>(matrix, slab.task) + slab.row * matrix.row_stride +
                            slab.column * matrix.column_stride;
    const auto staged = [&](int row, int column, bool transposed) {
      const int offset = buffer + offset_in_buffer(row, column, transposed, slab.is_narrow);
      return *reinterpret_cast<const uint16_t*>(arch::shared_memory() + offset);
    };
    if (by_column) {
      const int row = slab.lane % kSlabRows;
      if (row >= slab.rows) return;
      _Pragma("unroll 4") for (int column = slab.lane / kSlabRows; column < slab.columns;
                               column += 2) {
        first[row + column * matrix.column_stride] = staged(row, column, true);
      }
    } else {
      TILEGEMM_NO_UNROLL
      for (int column = slab.lane; column < slab.columns; column += arch::kWaveSize) {
        Array<uint16_t, kSlabRows> values;
        TILEGEMM_UNROLL
        for (int row = 0; row < kSlabRows; ++row) values[row] = staged(row, column, false);
        uint16_t* address = first + column * matrix.column_stride;
        TILEGEMM_UNROLL
        for (int row = 0; row < kSlabRows; ++row, address += matrix.row_stride) {
          if (row < slab.rows) *address = values[row];
        }
      }
    }
  }

  const WgmmaParams& params_;
  const int buffers_;
  const int first_row_;  // In the tile.
  int next_buffer_ = 0;
};

}  // namespace tilegemm::detail
