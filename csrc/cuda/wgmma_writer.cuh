// How one warp of the wgmma kernel stores its results: in slabs, through buffers of its own in
// shared memory. TMA empties them while the warp moves on, and no warp waits for another.
#pragma once

#include "cuda/arch/ldmatrix.h"
#include "cuda/arch/tma.h"
#include "cuda/arch/wgmma.h"
#include "cuda/wgmma_layout.cuh"
#include "cuda/wgmma_slab.cuh"
#include "kernels/run.h"
#include "kernels/schedule.h"

namespace tilegemm::detail {

// A task's part of the result, from a warp's first row on.
struct WarpShare {
  int row, column, rows, columns;
  uint32_t outer, inner, split;

  static TILEGEMM_DEVICE WarpShare of(const Task& task, int first_row) {
    return {.row = sm90::uniform(task.row) + first_row,
            .column = sm90::uniform(task.column),
            .rows = sm90::uniform(task.rows) - first_row,
            .columns = sm90::uniform(task.columns),
            .outer = sm90::uniform(task.outer),
            .inner = sm90::uniform(task.inner),
            .split = sm90::uniform(task.split)};
  }

  TILEGEMM_DEVICE int64_t offset_in(const Matrix& matrix) const {
    return outer * matrix.outer_stride + inner * matrix.inner_stride + row * matrix.row_stride +
           column * matrix.column_stride;
  }
};

template <class Layout>
class WgmmaWriter {
  using Sums = typename Layout::Sums;
  static constexpr int kBuffers = Layout::kSlabBuffers;
  template <class Value>
  using Values = Array<Value, Sums::kSize>;

 public:
  TILEGEMM_DEVICE WgmmaWriter(const WgmmaParams& params, int warp)
      : params_(params), buffers_(Layout::kSlabsOffset + warp * kBuffers * kSlabBytes) {}

  template <class Value>
  TILEGEMM_DEVICE void store(const WarpShare& share, const Values<Value>& values,
                             const Matrix& matrix) {
    const OutputStore& output =
        &matrix == &params_.launch.epilogue.d ? params_.d : params_.pre_activation;
    with_type<Value, Types::kUsual>(matrix.type, [&](auto stored) {
      is_column_major(matrix) ? store_as<decltype(stored), true>(share, values, matrix, output)
                              : store_as<decltype(stored), false>(share, values, matrix, output);
    });
  }

  // For 16-bit results that TMA can store whole.
  TILEGEMM_DEVICE void store_rounded(const WarpShare& share, const Sums& sums) {
    const Matrix& d = params_.launch.epilogue.d;
    const auto store = [&]<class Stored>(Stored) {
      is_column_major(d) ? store_boxes<Stored, true>(share, sums, d, params_.d)
                         : store_boxes<Stored, false>(share, sums, d, params_.d);
    };
    d.type == DType::kFloat16 ? store(Half{}) : store(BFloat16{});
  }

  // The same for one slab, whose values come first in `sums`. Both outputs are laid out alike.
  template <class Part>
  TILEGEMM_DEVICE void store_first_values(const WarpShare& share, const Sums& sums, Part slab,
                                          int lane, const OutputStore& output) {
    const Matrix& d = params_.launch.epilogue.d;
    const uint32_t buffer = next_buffer();
    const auto put = [&]<class Stored>(Stored, Part shape) TILEGEMM_INLINE_LAMBDA {
      is_column_major(d) ? put_slab<Stored, true>(sums, 0, shape, buffer, lane)
                         : put_slab<Stored, false>(sums, 0, shape, buffer, lane);
    };
    const auto put_as = [&](auto stored) TILEGEMM_INLINE_LAMBDA {
      slab.is_narrow() ? put(stored, Part{Part::kAcross - 1}) : put(stored, Part{0});
    };
    sm90::wait_for_store_reads<kBuffers - 1>();
    arch::sync_wave();
    d.type == DType::kFloat16 ? put_as(Half{}) : put_as(BFloat16{});
    sm90::fence_shared_writes();
    arch::sync_wave();
    store_box(share, slab, buffer, d, is_column_major(d), output, false);
  }

  TILEGEMM_DEVICE uint32_t buffer_at(int index) const { return buffers_ + index * kSlabBytes; }

 private:
  template <class Stored, bool kByColumn, class Value>
  TILEGEMM_DEVICE void store_as(const WarpShare& share, const Values<Value>& values,
                                const Matrix& matrix, const OutputStore& output) {
    using Part = Slab<Layout, sizeof(Stored)>;
    // TMA clips at the matrix's edges, not at a group's, and only in whole 16-byte chunks.
    const bool cuts_group = params_.launch.groups.axis == Groups::Axis::kRows &&
                            share.rows < Layout::kWaveM - kInstructionM + kSlabRows;
    const bool ends_on_chunk = (kByColumn ? share.rows : share.columns) * sizeof(Stored) % 16 == 0;
    if (output.has_maps && ends_on_chunk && !cuts_group) {
      store_boxes<Stored, kByColumn>(share, values, matrix, output);
    } else {
      store_by_lanes<Stored, kByColumn>(share, values, matrix);
    }
  }

  // In runs of as many slabs, side by side, as there are buffers.
  template <class Stored, bool kByColumn, class Value>
  TILEGEMM_DEVICE void store_by_lanes(const WarpShare& share, const Values<Value>& values,
                                      const Matrix& matrix) const {
    using Part = Slab<Layout, sizeof(Stored), false>;
    constexpr int kRunsAcross = ceil_div(Part::kAcross, kBuffers);
    constexpr int kRunSlabs = ceil_div(Part::kAcross, kRunsAcross);
    constexpr int kRunColumns = smaller(kRunSlabs * Part::kColumns, int{Layout::kBlockN});
    Stored* const corner = static_cast<Stored*>(matrix.data) +
                           share.split * params_.launch.split_stride + share.offset_in(matrix);
    sm90::wait_for_store_reads<0>();
    TILEGEMM_NO_UNROLL
    for (uint32_t run = 0; run < Layout::kRepeats * kRunsAcross; ++run) {
      const int row = run / kRunsAcross * kInstructionM, column = run % kRunsAcross * kRunColumns;
      const int rows = smaller(share.rows - row, int{kSlabRows});
      const int columns = smaller(share.columns - column, int{kRunColumns});
      if (rows <= 0 || columns <= 0) continue;
      const int lane = sm90::fresh_lane_index();
      arch::sync_wave();
      TILEGEMM_UNROLL
      for (uint32_t index = 0; index < Part::kCount; ++index) {
        const uint32_t across = index % Part::kAcross;
        if (index / Part::kAcross * kRunsAcross + across / kRunSlabs == run)
          put_slab<Stored, kByColumn>(values, Part{index}.first_value(), Part{index},
                                      buffer_at(across % kRunSlabs), lane);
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
  TILEGEMM_DEVICE void store_boxes(const WarpShare& share, const Values<Value>& values,
                                   const Matrix& matrix, const OutputStore& output) {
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
        const Part slab{first + i};
        buffers[i] = next_buffer();
        put_slab<Stored, kByColumn>(values, slab.first_value(), slab, buffers[i], lane);
      }
      sm90::fence_shared_writes();
      arch::sync_wave();
      TILEGEMM_UNROLL
      for (int i = 0; i < count; ++i) {
        store_box(share, Part{first + i}, buffers[i], matrix, kByColumn, output,
                  sizeof(Stored) == 4 && params_.adds_to_d);
      }
    }
  }

  TILEGEMM_DEVICE uint32_t next_buffer() {
    last_buffer_ = last_buffer_ + 1 == kBuffers ? 0 : last_buffer_ + 1;
    return buffer_at(last_buffer_);
  }

  template <class Part>
  TILEGEMM_DEVICE void store_box(const WarpShare& share, Part slab, uint32_t buffer,
                                 const Matrix& matrix, bool by_column, const OutputStore& output,
                                 bool adds) const {
    const int row = share.row + slab.row(), column = share.column + slab.column();
    sm90::store_box_once(
        &output.maps[slab.is_narrow()],
        {by_column ? row : column, by_column ? column : row,
         matrix.inner_stride ? int(share.inner) : 0, int(share.outer), int(share.split)},
        Layout::address(buffer), adds);
  }

  template <class Stored, bool kByColumn, class Value, class Part>
  static TILEGEMM_DEVICE void put_slab(const Values<Value>& values, int first_value, Part slab,
                                       uint32_t buffer, int lane) {
    const uint32_t first = buffer + slab.template first_offset<kByColumn>(lane);
    TILEGEMM_UNROLL
    for (int column = 0; column < slab.columns(); column += 16) {
      Array<Value, 8> square;
      TILEGEMM_UNROLL
      for (int i = 0; i < 8; ++i) square[i] = values[first_value + column / 2 + i];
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
  int last_buffer_ = 0;
};

}  // namespace tilegemm::detail
