// The formula's Patch for one warp of the wgmma kernel: all of its sums, worked on in place.
//
// A lane holds pairs of columns in rows 8 apart, which would reach global memory 16 or 32 bytes at
// a time. So c comes in and the results go out in slabs, through the warp's own buffers in shared
// memory. TMA stores them while the warp moves on, and no warp waits for another.
#pragma once

#include "cuda/arch/ldmatrix.h"
#include "cuda/arch/tma.h"
#include "cuda/arch/wgmma.h"
#include "cuda/wgmma_layout.cuh"
#include "cuda/wgmma_slab.cuh"
#include "kernels/formula.h"
#include "kernels/run.h"
#include "kernels/schedule.h"

namespace tilegemm::detail {

template <class Layout>
class WgmmaEpilogue {
  using Sums = typename Layout::Sums;
  static constexpr int kFragment = Layout::kBlockN / 2;
  static constexpr int kBuffers = Layout::kSlabBuffers;
  template <class Value>
  using Values = Array<Value, Sums::kSize>;

 public:
  TILEGEMM_DEVICE WgmmaEpilogue(const WgmmaParams& params, int warp, int first_row)
      : params_(params),
        buffers_(Layout::kSlabsOffset + warp * kBuffers * kSlabBytes),
        first_row_(first_row) {}

  // Before the main loop, during which the buffers have no other use.
  TILEGEMM_DEVICE void start_fetching_c(const Task& task) {
    const Matrix& c = params_.launch.epilogue.c;
    if (!params_.c_has_chunks) return;
    begin(task);
    if (rows_ <= 0 || columns_ <= 0) return;
    sm90::wait_for_store_reads<0>();
    arch::sync_wave();
    const auto fill_buffers = [&]<class Stored>(Stored) TILEGEMM_INLINE_LAMBDA {
      TILEGEMM_UNROLL
      for (int index = 0; index < kBuffers; ++index) fetch_c<Stored, true>(c, index);
    };
    c.type == DType::kFloat16 || c.type == DType::kBFloat16 ? fill_buffers(Half{})
                                                            : fill_buffers(float{});
  }

  TILEGEMM_DEVICE void finish(const Task& task, const float* bias, Sums& sums) {
    const Epilogue& epilogue = params_.launch.epilogue;
    begin(task);
    bias_ = bias;
    if (rows_ <= 0 || columns_ <= 0) return;
    if constexpr (Layout::kElementBytes == 2 && !Layout::kSplits) {
      if (params_.only_rounds) return round_and_store(sums);
    }
    const bool blank = sm90::uniform(task.blank);
    if constexpr (std::is_integral_v<typename Layout::Sum>) {
      if (epilogue.d.type != DType::kInt32) {
        Values<float> values = convert_each<float>(sums);
        apply_formula(epilogue, *this, blank, values);
      } else {
        apply_formula(epilogue, *this, blank, sums);
      }
      sums = {};  // Or the integers would keep their registers, beside the floats.
    } else {
      apply_formula(epilogue, *this, blank, sums);
    }
  }

  TILEGEMM_DEVICE void drain() const { sm90::wait_for_store_reads<0>(); }

  TILEGEMM_DEVICE int needed_values() const { return Layout::needed_sums(columns_); }

  // Reads are clamped to the tile's part of the matrix. What lies outside it is never stored.
  TILEGEMM_DEVICE void scale(Values<float>& values, const Matrix& scale) const {
    const float* first = static_cast<const float*>(scale.data) + offset_of(scale, 0, 0);
    for_each_line(
        values, scale.column_stride != 0,
        [&](int row) { return first[smaller(row, rows_ - 1) * scale.row_stride]; },
        [&](int column) { return first[smaller(column, columns_ - 1) * scale.column_stride]; },
        [](float value, float factor) { return multiply_add(factor, value, 0.0f); });
  }

  template <class Value>
  TILEGEMM_DEVICE void add_c(Values<Value>& values, Value beta, const Matrix& c) {
    with_type<Value, Types::kUsual>(c.type, [&](auto stored) TILEGEMM_INLINE_LAMBDA {
      add_c_of<decltype(stored)>(values, beta, c);
    });
  }

  template <class Value>
  TILEGEMM_DEVICE void add_bias(Values<Value>& values, const Matrix& bias) const {
    const auto* staged = reinterpret_cast<const Vector<Value, 2>*>(bias_);
    for_each_line(
        values, bias.column_stride != 0,
        [&](int row) { return reinterpret_cast<const Value*>(staged)[first_row_ + row]; },
        [&](uint32_t column) { return Vector<Value, 2>(staged[column / 2]).elements[column % 2]; },
        [](Value value, Value term) { return multiply_add(Value{1}, term, value); });
  }

  template <class Value>
  TILEGEMM_DEVICE void store(const Values<Value>& values, const Matrix& matrix) {
    const OutputStore& output =
        &matrix == &params_.launch.epilogue.d ? params_.d : params_.pre_activation;
    with_type<Value, Types::kUsual>(matrix.type, [&](auto stored) {
      is_column_major(matrix) ? store_as<decltype(stored), true>(values, matrix, output)
                              : store_as<decltype(stored), false>(values, matrix, output);
    });
  }

 private:
  TILEGEMM_DEVICE void begin(const Task& task) {
    row_ = sm90::uniform(task.row) + first_row_;
    column_ = sm90::uniform(task.column);
    rows_ = sm90::uniform(task.rows) - first_row_;
    columns_ = sm90::uniform(task.columns);
    outer_ = sm90::uniform(task.outer);
    inner_ = sm90::uniform(task.inner);
    split_ = sm90::uniform(task.split);
  }

  // The usual way out. The formula's branches would cost a small product a tenth of its time.
  TILEGEMM_DEVICE void round_and_store(Sums& sums) {
    const Epilogue& epilogue = params_.launch.epilogue;
    if (epilogue.bias.data) add_bias(sums, epilogue.bias);
    const auto store = [&]<class Stored>(Stored) {
      is_column_major(epilogue.d) ? store_boxes<Stored, true>(sums, epilogue.d, params_.d)
                                  : store_boxes<Stored, false>(sums, epilogue.d, params_.d);
    };
    epilogue.d.type == DType::kFloat16 ? store(Half{}) : store(BFloat16{});
  }

  TILEGEMM_DEVICE int64_t offset_of(const Matrix& matrix, int row, int column) const {
    return outer_ * matrix.outer_stride + inner_ * matrix.inner_stride +
           (row_ + row) * matrix.row_stride + (column_ + column) * matrix.column_stride;
  }

  TILEGEMM_DEVICE uint32_t buffer_at(int index) const { return buffers_ + index * kSlabBytes; }

  // Combines each value with the entry for its column, or else for its row, of a vector.
  template <class Value, class OfRow, class OfColumn, class Combine>
  TILEGEMM_DEVICE void for_each_line(Values<Value>& values, bool by_column, OfRow of_row,
                                     OfColumn of_column, Combine combine) const {
    const int lane = sm90::fresh_lane_index();
    if (by_column) {
      TILEGEMM_UNROLL
      for (int pair = 0; pair < kFragment / 2; ++pair) {
        const Value entry = of_column(pair / 2 * 8 + lane % 4 * 2 + pair % 2);
        TILEGEMM_UNROLL
        for (int row = 0; row < 2 * Layout::kRepeats; ++row) {
          Value& value = values[row / 2 * kFragment + pair / 2 * 4 + row % 2 * 2 + pair % 2];
          value = combine(value, entry);
        }
        if (pair % 16 == 15) sm90::pin(values);  // Or all the entries would be loaded at once.
      }
    } else {
      TILEGEMM_UNROLL
      for (int row = 0; row < 2 * Layout::kRepeats; ++row) {
        const Value entry = of_row(row / 2 * kInstructionM + row % 2 * 8 + lane / 4);
        TILEGEMM_UNROLL
        for (int i = 0; i < kFragment / 2; ++i) {
          Value& value = values[row / 2 * kFragment + i / 2 * 4 + row % 2 * 2 + i % 2];
          value = combine(value, entry);
        }
      }
    }
  }

  template <class Stored, bool kInChunks>
  TILEGEMM_DEVICE void fetch_c(const Matrix& c, uint32_t index) const {
    using Part = Slab<Layout, sizeof(Stored)>;
    if (const Part slab{index}; index < Part::kCount && slab.column() < columns_) {
      fetch_slab<kInChunks>(slab, arch::shared_memory() + buffer_at(index % kBuffers),
                            static_cast<const Stored*>(c.data) + offset_of(c, 0, 0), c,
                            rows_ - slab.row(), columns_ - slab.column(), sm90::fresh_lane_index());
    }
    arch::commit_copies();
  }

  // Aligned slabs are on their way to all the buffers already.
  template <class Stored, class Value>
  TILEGEMM_DEVICE void add_c_of(Values<Value>& values, Value beta, const Matrix& c) {
    using Part = Slab<Layout, sizeof(Stored)>;
    if (params_.c_has_chunks) {
      TILEGEMM_UNROLL
      for (uint32_t index = 0; index < Part::kCount; ++index) {
        arch::wait_for_copies<kBuffers - 1>();
        arch::sync_wave();
        if (Part{index}.column() < columns_) add_slab<Stored>(values, beta, Part{index});
        arch::sync_wave();
        fetch_c<Stored, true>(c, index + kBuffers);
      }
      return;
    }
    sm90::wait_for_store_reads<0>();
    TILEGEMM_NO_UNROLL
    for (uint32_t index = 0; index < Part::kCount; ++index) {
      arch::sync_wave();
      fetch_c<Stored, false>(c, index);
      arch::sync_wave();
      TILEGEMM_UNROLL
      for (uint32_t known = 0; known < Part::kCount; ++known) {
        if (known == index && Part{known}.column() < columns_)
          add_slab<Stored>(values, beta, Part{known});
      }
    }
  }

  template <class Stored, class Value, class Part>
  TILEGEMM_DEVICE void add_slab(Values<Value>& values, Value beta, Part slab) const {
    const int lane = sm90::fresh_lane_index();
    const uint32_t first =
        buffer_at(slab.index % kBuffers) + first_offset<Stored, false>(slab, lane);
    TILEGEMM_UNROLL
    for (int column = 0; column < slab.columns(); column += 16) {
      Array<Stored, 8> square;
      if constexpr (sizeof(Stored) == 2) {
        square = bit_cast<Array<Stored, 8>>(
            arch::ldmatrix<4, false>(slab.template step<false>(first, 0, column)));
      } else {
        TILEGEMM_UNROLL
        for (int i = 0; i < 8; i += 2) {
          const auto pair = *reinterpret_cast<const Vector<Stored, 2>*>(slab.template step<false>(
              first, row_in_square(0, i), column + column_in_square(0, i)));
          square[i] = pair.elements[0], square[i + 1] = pair.elements[1];
        }
      }
      TILEGEMM_UNROLL
      for (int i = 0; i < 8; ++i) {
        Value& value = values[slab.first_value() + column / 2 + i];
        value = multiply_add(beta, convert<Value>(square[i]), value);
      }
    }
  }

  // Where a lane starts in a slab: at its first value, or at its line for ldmatrix and stmatrix.
  template <class Stored, bool kByColumn, class Part>
  static TILEGEMM_DEVICE uint32_t first_offset(Part slab, int lane) {
    if (sizeof(Stored) == 4)
      return slab.template offset<kByColumn>(row_in_square(lane, 0), column_in_square(lane, 0));
    return kByColumn ? slab.template offset<true>(lane & 8, lane / 16 * 8 + lane % 8)
                     : slab.template offset<false>(lane % 16, lane / 16 * 8);
  }

  template <class Stored, bool kByColumn, class Value>
  TILEGEMM_DEVICE void store_as(const Values<Value>& values, const Matrix& matrix,
                                const OutputStore& output) {
    using Part = Slab<Layout, sizeof(Stored)>;
    // TMA clips at the matrix's edges, not at a group's, and only in whole 16-byte chunks.
    const bool cuts_group = params_.launch.groups.axis == Groups::Axis::kRows &&
                            rows_ < Layout::kWaveM - kInstructionM + kSlabRows;
    const bool ends_on_chunk = (kByColumn ? rows_ : columns_) * sizeof(Stored) % 16 == 0;
    if (output.has_maps && ends_on_chunk && !cuts_group) {
      store_boxes<Stored, kByColumn>(values, matrix, output);
    } else {
      store_by_lanes<Stored, kByColumn>(values, matrix);
    }
  }

  // In runs of as many slabs, side by side, as there are buffers.
  template <class Stored, bool kByColumn, class Value>
  TILEGEMM_DEVICE void store_by_lanes(const Values<Value>& values, const Matrix& matrix) const {
    using Part = Slab<Layout, sizeof(Stored), false>;
    constexpr int kRunsAcross = ceil_div(Part::kAcross, kBuffers);
    constexpr int kRunSlabs = ceil_div(Part::kAcross, kRunsAcross);
    constexpr int kRunColumns = smaller(kRunSlabs * Part::kColumns, int{Layout::kBlockN});
    Stored* const corner = static_cast<Stored*>(matrix.data) +
                           split_ * params_.launch.split_stride + offset_of(matrix, 0, 0);
    sm90::wait_for_store_reads<0>();
    TILEGEMM_NO_UNROLL
    for (uint32_t run = 0; run < Layout::kRepeats * kRunsAcross; ++run) {
      const int row = run / kRunsAcross * kInstructionM, column = run % kRunsAcross * kRunColumns;
      const int rows = smaller(rows_ - row, int{kSlabRows});
      const int columns = smaller(columns_ - column, int{kRunColumns});
      if (rows <= 0 || columns <= 0) continue;
      const int lane = sm90::fresh_lane_index();
      arch::sync_wave();
      TILEGEMM_UNROLL
      for (uint32_t index = 0; index < Part::kCount; ++index) {
        const uint32_t across = index % Part::kAcross;
        if (index / Part::kAcross * kRunsAcross + across / kRunSlabs == run)
          put_slab<Stored, kByColumn>(values, Part{index}, buffer_at(across % kRunSlabs), lane);
      }
      arch::sync_wave();
      const char* const buffers = arch::shared_memory() + buffer_at(0);
      Stored* const first = corner + row * matrix.row_stride + column * matrix.column_stride;
      if (!kByColumn && matrix.column_stride == 1) {
        copy_rows<kRunColumns>(buffers, first, matrix.row_stride, rows, columns, lane);
      } else {
        copy_elements<kByColumn, Part>(buffers, first, matrix, rows, columns, lane);
      }
    }
  }

  // Fills half of the buffers while TMA reads the other half.
  template <class Stored, bool kByColumn, class Value>
  TILEGEMM_DEVICE void store_boxes(const Values<Value>& values, const Matrix& matrix,
                                   const OutputStore& output) {
    using Part = Slab<Layout, sizeof(Stored)>;
    constexpr int kAtOnce = smaller(kBuffers > 1 ? kBuffers / 2 : 1, int{Part::kCount});
    const int lane = sm90::fresh_lane_index();
    TILEGEMM_UNROLL
    for (uint32_t first = 0; first < Part::kCount; first += kAtOnce) {
      const int count = smaller<int>(kAtOnce, Part::kCount - first);
      uint32_t buffers[kAtOnce];
      sm90::wait_for_store_reads<kBuffers - kAtOnce>();
      arch::sync_wave();
      TILEGEMM_UNROLL
      for (int i = 0; i < count; ++i) {
        last_buffer_ = last_buffer_ + 1 == kBuffers ? 0 : last_buffer_ + 1;
        buffers[i] = buffer_at(last_buffer_);
        put_slab<Stored, kByColumn>(values, Part{first + i}, buffers[i], lane);
      }
      sm90::fence_shared_writes();
      arch::sync_wave();
      TILEGEMM_UNROLL
      for (int i = 0; i < count; ++i) {
        const Part slab{first + i};
        const int row = row_ + slab.row(), column = column_ + slab.column();
        sm90::store_box_once(&output.maps[slab.is_narrow()],
                             {kByColumn ? row : column, kByColumn ? column : row,
                              matrix.inner_stride ? int(inner_) : 0, int(outer_), int(split_)},
                             Layout::address(buffers[i]), sizeof(Stored) == 4 && params_.adds_to_d);
      }
    }
  }

  template <class Stored, bool kByColumn, class Value, class Part>
  static TILEGEMM_DEVICE void put_slab(const Values<Value>& values, Part slab, uint32_t buffer,
                                       int lane) {
    const uint32_t first = buffer + first_offset<Stored, kByColumn>(slab, lane);
    TILEGEMM_UNROLL
    for (int column = 0; column < slab.columns(); column += 16) {
      Array<Value, 8> square;
      TILEGEMM_UNROLL
      for (int i = 0; i < 8; ++i) square[i] = values[slab.first_value() + column / 2 + i];
      if constexpr (sizeof(Stored) == 2) {
        sm90::stmatrix<kByColumn>(
            arch::shared_address(slab.template step<kByColumn>(first, 0, column)),
            bit_cast<Array<uint32_t, 4>>(convert_each<Stored>(square)));
      } else {
        TILEGEMM_UNROLL
        for (int i = 0; i < 8; i += kByColumn ? 1 : 2) {
          char* const address = slab.template step<kByColumn>(first, row_in_square(0, i),
                                                              column + column_in_square(0, i));
          if constexpr (kByColumn) {
            *reinterpret_cast<Stored*>(address) = square[i];
          } else {
            *reinterpret_cast<Vector<Stored, 2>*>(address) = {square[i], square[i + 1]};
          }
        }
      }
    }
  }

  const WgmmaParams& params_;
  const int buffers_;
  const int first_row_;  // Of the warp, in the tile.
  int last_buffer_ = 0;

  // The warp's share of the task in hand.
  int row_, column_, rows_, columns_;
  uint32_t outer_, inner_, split_;
  const float* bias_;
};

}  // namespace tilegemm::detail
