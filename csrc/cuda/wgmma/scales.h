// How a warp adds one stage's sums to its totals: as they are, or times their block scales.
#pragma once

#include "cuda/wgmma/layout.h"
#include "epilogue/reducers.h"
#include "kernels/schedule.h"

namespace tilegemm::detail {

struct NoScales {
  TILEGEMM_DEVICE void advance(bool) {}

  template <int kCount>
  TILEGEMM_DEVICE void add(int, float* totals, const Array<float, kCount>& part) const {
    TILEGEMM_UNROLL
    for (int i = 0; i < kCount; ++i) totals[i] += part[i];
  }
};

// Each lane loads the scale of one of the warp's rows, a stage ahead, and they trade them. So
// scales may have any strides, and take no shared memory, of which the largest tile has none to
// spare. Without kByColumn, all columns of one b in the tile have the same scale.
template <class Layout, bool kByColumn>
class StageScales {
  static constexpr int kOfB =
      kByColumn ? ceil_div(Layout::kBlockN, arch::kWaveSize) : Layout::kProducts;
  static constexpr int kRows = 2 * Layout::kRepeats;                  // Of a lane.
  static constexpr int kFactors = kByColumn ? 1 : Layout::kProducts;  // For each of them.
  static_assert(Layout::kBlockK == kScaleBlock && kScaleBlock % Layout::kTileN == 0);
  static_assert(Layout::kRepeats * kSlabRows <= arch::kWaveSize);

 public:
  TILEGEMM_DEVICE StageScales(const Launch& launch, const Task& task, int warp_row, bool has_steps)
      : launch_(launch), lane_(sm90::fresh_lane_index()) {
    const int row = task.row + warp_row + lane_ / kSlabRows * kInstructionM + lane_ % kSlabRows;
    a_ = first(launch.a_scales, launch.a_scales.matrix.data, task, smaller<int>(row, launch.m - 1));
    TILEGEMM_UNROLL
    for (int i = 0; i < kOfB; ++i) {
      const int place = kByColumn ? i * arch::kWaveSize + lane_ : i * Layout::kTileN;
      loaded_b_[i] = 1;
      const bool is_second = Layout::kProducts == 2 && place >= Layout::kTileN;
      b_[i] =
          first(launch.b_scales, is_second ? launch.second_b_scales : launch.b_scales.matrix.data,
                task, smaller<int>(task.column + place % Layout::kTileN, launch.n - 1));
    }
    fetch(has_steps);
  }

  // To this stage's scales, while its first instructions run. The test is always true: without a
  // branch, ptxas would move all of this behind the wait for them.
  TILEGEMM_DEVICE void advance(bool has_more) {
    if (launch_.splits == 0) return;
    TILEGEMM_UNROLL
    for (int i = 0; i < kFactors * kRows; ++i) {
      const float factor = kByColumn ? loaded_a_ : loaded_a_ * loaded_b_[i / kRows];
      of_row_[i] = of_lane(factor, i % kRows * 8 + lane_ / 4);
    }
    if constexpr (kByColumn) {
      of_columns_ = loaded_b_;
      sm90::pin(of_columns_);
    }
    fetch(has_more);
  }

  // For the `repeat`th 64 rows. A row at a time lets its factor stay in the operand reuse cache.
  template <int kCount>
  TILEGEMM_DEVICE void add(int repeat, float* totals, const Array<float, kCount>& part) const {
    TILEGEMM_UNROLL
    for (int index = 0; index < kCount; ++index) {
      const int half = kByColumn ? index % 2 : index / (kCount / 2);
      const int pair = kByColumn ? index / 2 : index % (kCount / 2);
      const int i = pair / 2 * 4 + 2 * half + pair % 2, column = column_in_square(0, i);
      float factor = of_row_[column / Layout::kTileN % kFactors * kRows + 2 * repeat + half];
      if constexpr (kByColumn) {
        factor *= of_lane(of_columns_[column / arch::kWaveSize],
                          column % arch::kWaveSize + lane_ % 4 * 2);
      }
      totals[i] = multiply_add(factor, part[i], totals[i]);
    }
  }

 private:
  static TILEGEMM_DEVICE const float* first(const BlockScales& scales, const void* data,
                                            const Task& task, int line) {
    const Matrix& matrix = scales.matrix;
    return static_cast<const float*>(data) + task.outer * matrix.outer_stride +
           task.inner * matrix.inner_stride + (line >> scales.line_bits) * matrix.row_stride +
           uint32_t(task.k_begin) / kScaleBlock * matrix.column_stride;
  }

  TILEGEMM_DEVICE void fetch(bool exists) {
    const Matrix &a = launch_.a_scales.matrix, &b = launch_.b_scales.matrix;
    if (exists && a.data) loaded_a_ = *a_;
    a_ += a.column_stride;
    TILEGEMM_UNROLL
    for (int i = 0; i < kOfB; ++i) {
      if (exists && b.data) loaded_b_[i] = *b_[i];
      b_[i] += b.column_stride;
    }
  }

  const Launch& launch_;
  const int lane_;
  const float *a_, *b_[kOfB];
  float loaded_a_ = 1;
  Array<float, kOfB> loaded_b_, of_columns_ = {};
  float of_row_[kFactors * kRows] = {};
};

}  // namespace tilegemm::detail
