// Block scales in AMD's matrix kernel, for a tile of K that is one block deep.
//
// Each lane loads the scale of one of its wave's lines, a tile ahead, and the lanes trade them. So
// scales may have any strides, and take no LDS, which a second block needs.
#pragma once

#include <cstdint>

#include "hip/arch/pace.h"
#include "kernels/schedule.h"
#include "tile/arch.h"

namespace tilegemm::detail {

// With kByBlock, all columns of the tile have the same scale.
enum class ScaleForm { kNone, kByBlock, kByColumn };

// One operand's. `Lines` gives a lane's rows or columns of the sums, within its wave's kWaveLines.
template <class Lines, int kWaveLines>
class LineScales {
  static constexpr int kHeld = ceil_div(kWaveLines, arch::kWaveSize);

 public:
  LineScales() = default;

  // `data` is this operand's scales, and `spare` any float to read if it has none.
  TILEGEMM_DEVICE LineScales(const BlockScales& scales, const void* data, const void* spare,
                             const WorkItem& item, uint32_t first_line, int lines)
      : is_given_(data), stride_(data ? scales.matrix.column_stride : 0) {
    const Matrix& matrix = scales.matrix;
    const ThreadIndex who = this_thread();
    const int wave_line = Lines::position({.wave = who.wave}, 0);
    TILEGEMM_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const uint32_t line =
          first_line + smaller(wave_line + i * arch::kWaveSize + who.lane, lines - 1);
      const int64_t offset = item.outer * matrix.outer_stride + item.inner * matrix.inner_stride +
                             (line >> scales.line_bits) * matrix.row_stride +
                             item.k_begin / kScaleBlock * stride_;
      first_[i] =
          data ? static_cast<const float*>(data) + offset : static_cast<const float*>(spare);
    }
  }

  TILEGEMM_DEVICE void fetch(int k_tile) {
    TILEGEMM_UNROLL
    for (int i = 0; i < kHeld; ++i) fetched_[i] = first_[i][larger(k_tile, 0) * stride_];
  }

  // The wait is here, before newer loads start that it would have to wait for too.
  TILEGEMM_DEVICE void take_fetched() {
    TILEGEMM_UNROLL
    for (int i = 0; i < kHeld; ++i) held_[i] = arch::anew(is_given_ ? fetched_[i] : 1);
  }

  // For the sum in register `index`. The whole wave must call it.
  TILEGEMM_DEVICE float of_sum(int index) const {
    const int step = Lines::position({}, index);
    const int lane = Lines::position({.lane = this_thread().lane}, 0) + step % arch::kWaveSize;
    return bit_cast<float>(arch::shuffle(bit_cast<uint32_t>(held_[step / arch::kWaveSize]), lane));
  }

  TILEGEMM_DEVICE float of_all() const { return held_[0]; }

 private:
  bool is_given_;
  int64_t stride_;
  const float* first_[kHeld];
  float fetched_[kHeld] = {}, held_[kHeld] = {};
};

template <int kProducts, class OrderOfA, class OrderOfB, ScaleForm kScales>
class MatrixScales {
  using OfA = LineScales<typename OrderOfA::SumAxis, 16 * OrderOfA::kAtoms>;
  using OfB = LineScales<typename OrderOfB::SumAxis, 16 * OrderOfB::kAtoms>;

 public:
  TILEGEMM_DEVICE MatrixScales(const Launch& launch, const WorkItem& item)
      : a_(launch.a_scales, launch.a_scales.matrix.data, launch.b_scales.matrix.data, item,
           item.row, item.rows) {
    TILEGEMM_UNROLL
    for (int i = 0; i < kProducts; ++i) {
      const void* data = i == 0 ? launch.b_scales.matrix.data : launch.second_b_scales;
      b_[i] =
          OfB(launch.b_scales, data, launch.a_scales.matrix.data, item, item.column, item.columns);
    }
  }

  TILEGEMM_DEVICE void start(int k_tile) {
    k_tile_ = k_tile;
    each([&](auto& scales) TILEGEMM_INLINE_LAMBDA { scales.fetch(k_tile_); });
  }

  // Takes the scales that were fetched in hand, and fetches those of the tile before.
  TILEGEMM_DEVICE void advance() {
    each([](auto& scales) TILEGEMM_INLINE_LAMBDA { scales.take_fetched(); });
    start(k_tile_ - 1);
  }

  TILEGEMM_DEVICE float of_row(int index) const { return a_.of_sum(index); }

  TILEGEMM_DEVICE float of_column(int product, int index) const {
    return kScales == ScaleForm::kByBlock ? b_[product].of_all() : b_[product].of_sum(index);
  }

 private:
  template <class Visit>
  TILEGEMM_DEVICE void each(Visit visit) {
    visit(a_);
    TILEGEMM_UNROLL
    for (int i = 0; i < kProducts; ++i) visit(b_[i]);
  }

  OfA a_;
  OfB b_[kProducts];
  int k_tile_ = 0;
};

template <int kProducts, class OrderOfA, class OrderOfB>
struct MatrixScales<kProducts, OrderOfA, OrderOfB, ScaleForm::kNone> {
  TILEGEMM_DEVICE MatrixScales(const Launch&, const WorkItem&) {}
  TILEGEMM_DEVICE void start(int) {}
  TILEGEMM_DEVICE void advance() {}
};

}  // namespace tilegemm::detail
