// How a warp adds one stage's sums to its totals: as they are, or times their block scales.
#pragma once

#include "cuda/wgmma/layout.h"
#include "epilogue/reducers.h"
#include "kernels/schedule.h"

namespace tilegemm::detail {

struct NoScales {
  TILEGEMM_DEVICE void advance(bool) {}
  TILEGEMM_DEVICE void prepare(int) {}

  template <int kCount>
  TILEGEMM_DEVICE void add(float* totals, const Array<float, kCount>& part) const {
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
      const bool is_second = Layout::kProducts == 2 && place >= Layout::kTileN;
      b_[i] =
          first(launch.b_scales, is_second ? launch.second_b_scales : launch.b_scales.matrix.data,
                task, smaller<int>(task.column + place % Layout::kTileN, launch.n - 1));
    }
    advance(has_steps);
  }

  // To the next stage's scales.
  TILEGEMM_DEVICE void advance(bool has_more) {
    now_ = next_;
    if (!has_more) return;
    fetch(next_.a, a_, launch_.a_scales);
    TILEGEMM_UNROLL
    for (int i = 0; i < kOfB; ++i) fetch(next_.b[i], b_[i], launch_.b_scales);
  }

  // While the instructions for these 64 rows run.
  TILEGEMM_DEVICE void prepare(int repeat) {
    TILEGEMM_UNROLL
    for (int half = 0; half < 2; ++half) {
      of_row_[half] = of_lane(now_.a, repeat * kSlabRows + row_in_square(lane_, 2 * half));
    }
  }

  template <int kCount>
  TILEGEMM_DEVICE void add(float* totals, const Array<float, kCount>& part) const {
    TILEGEMM_UNROLL
    for (int pair = 0; pair < kCount / 2; ++pair) {
      const int upper = pair / 2 * 4 + pair % 2, column = column_in_square(0, upper);
      const float of_column = kByColumn ? of_lane(now_.b[column / arch::kWaveSize % kOfB],
                                                  column % arch::kWaveSize + lane_ % 4 * 2)
                                        : now_.b[column / Layout::kTileN];
      TILEGEMM_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int i = upper + 2 * half;
        totals[i] = multiply_add(of_row_[half] * of_column, part[i], totals[i]);
      }
    }
  }

 private:
  struct Scales {
    float a, b[kOfB];
  };

  static TILEGEMM_DEVICE const float* first(const BlockScales& scales, const void* data,
                                            const Task& task, int line) {
    const Matrix& matrix = scales.matrix;
    return static_cast<const float*>(data) + task.outer * matrix.outer_stride +
           task.inner * matrix.inner_stride + (line >> scales.line_bits) * matrix.row_stride +
           uint32_t(task.k_begin) / kScaleBlock * matrix.column_stride;
  }

  static TILEGEMM_DEVICE void fetch(float& scale, const float*& source, const BlockScales& scales) {
    scale = scales.matrix.data ? *source : 1;
    source += scales.matrix.column_stride;
  }

  const Launch& launch_;
  const int lane_;
  const float *a_, *b_[kOfB];
  Scales now_, next_ = {};
  float of_row_[2];
};

}  // namespace tilegemm::detail
