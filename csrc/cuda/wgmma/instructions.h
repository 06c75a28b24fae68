// The instructions that multiply one stage, for one pair of operand types and orders.
#pragma once

#include "cuda/arch/wgmma.h"
#include "cuda/wgmma/layout.h"
#include "epilogue/run.h"
#include "kernels/schedule.h"
#include "kernels/split.h"

namespace tilegemm::detail {

inline constexpr int kInstructionKBytes = 32;

// An operand that wgmma reads from the stages.
template <class Layout, class Operand, Major kMajor>
class SharedOperand {
  static constexpr bool kAlongK = kMajor == Major::kK;
  static constexpr int kLineBytes = Operand::template kLineBytes<kMajor>;

 public:
  TILEGEMM_DEVICE explicit SharedOperand(int first_row)
      : first_(
            sm90::Descriptor::at(Layout::address(Operand::kOffset + first_row * Operand::kRowBytes),
                                 kLineBytes, kAlongK ? 0 : Operand::kSpanBytes)) {
    // As an opaque value, the compiler keeps it rather than rebuild it at every step.
    first_.low = sm90::uniform(first_.low);
  }

  // For instruction `k` of a stage, `rows` rows further on.
  TILEGEMM_DEVICE uint64_t descriptor(uint32_t stage, int k, int rows = 0, int plane = 0) const {
    const int bytes = k * (kAlongK ? kInstructionKBytes : 16 * kLineBytes) +
                      rows * Operand::kRowBytes + plane * Operand::kPlaneBytes;
    return (first_.plus(stage, Layout::kStageBytes) + bytes).bits();
  }

 private:
  sm90::Descriptor first_;
};

// kForm numbers the tile's pairs of operand types.
template <class Layout, int kForm, Major kAMajor, Major kBMajor>
class PlainInstructions {
 public:
  TILEGEMM_DEVICE explicit PlainInstructions(int first_row) : a_(first_row), b_(0) {}

  // fragment = or += the `repeat`th 64 rows of a, times b.
  TILEGEMM_DEVICE void issue(typename Layout::Sum* fragment, uint32_t stage, int repeat,
                             bool accumulate) const {
    TILEGEMM_UNROLL
    for (int k = 0; k < Layout::B::kRowBytes / kInstructionKBytes; ++k, accumulate = true) {
      Layout::template wgmma<kForm, kAMajor == Major::kMN, kBMajor == Major::kMN>(
          fragment, a_.descriptor(stage, k, repeat * kInstructionM), b_.descriptor(stage, k),
          accumulate);
    }
  }

 private:
  SharedOperand<Layout, typename Layout::A, kAMajor> a_;
  SharedOperand<Layout, typename Layout::B, kBMajor> b_;
};

// An element of a stage's float32 a, for a warp that reads its rows into registers.
template <class Layout, Major kMajor>
TILEGEMM_DEVICE const float* element_of_a(uint32_t stage, uint32_t row, uint32_t k) {
  using A = typename Layout::A;
  static_assert(Layout::kRepeats == 1 && A::template kLineBytes<kMajor> == 128);
  const uint32_t offset = kMajor == Major::kK ? swizzled<128>(row * 128 + k * 4)
                                              : row / A::kSpan * A::kSpanBytes +
                                                    swizzled<128>(k * 128 + row % A::kSpan * 4);
  return reinterpret_cast<const float*>(arch::shared_memory() + stage * Layout::kStageBytes +
                                        offset);
}

// wgmma can't transpose tf32, so an M-major a goes through registers. That saves packing it.
template <class Layout>
class TurningInstructions {
  static constexpr int kDepth = kInstructionKBytes / sizeof(float);

 public:
  TILEGEMM_DEVICE explicit TurningInstructions(int warp_row)
      : b_(0), lane_(sm90::fresh_lane_index()), warp_row_(warp_row) {}

  TILEGEMM_DEVICE void read_a(uint32_t stage) {
    TILEGEMM_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = warp_row_ + i % 2 * 8 + lane_ / 4;
      const float* first = element_of_a<Layout, Major::kMN>(stage, row, i / 2 * 4 + lane_ % 4);
      TILEGEMM_UNROLL
      for (int k = 0; k < Layout::kBlockK / kDepth;
           ++k) {  // The swizzle repeats after so many lines.
        a_[k][i] = __float_as_uint(first[k * kDepth * Layout::A::kSpan]);
      }
    }
    arch::sync_wave();
  }

  TILEGEMM_DEVICE void issue(float* fragment, uint32_t stage, bool accumulate) const {
    TILEGEMM_UNROLL
    for (int k = 0; k < Layout::kBlockK / kDepth; ++k, accumulate = true) {
      Layout::template wgmma<0, false, false>(fragment, a_[k], b_.descriptor(stage, k), accumulate);
    }
  }

 private:
  SharedOperand<Layout, typename Layout::B, Major::kK> b_;
  const int lane_, warp_row_;
  Array<Array<uint32_t, 4>, Layout::kBlockK / kDepth> a_;
};

// Split float32. wgmma takes a from registers, so a warp splits its rows on their way there, while
// the other warpgroup has the tensor cores. That saves packing a, and half its shared-memory reads.
template <class Layout, Major kAMajor, Major kBMajor>
class SplitInstructions {
  static constexpr int kSquares = Layout::kBlockK / 16;

 public:
  TILEGEMM_DEVICE SplitInstructions(int warp_row, const Launch& launch)
      : flags_(launch.split_flags), b_(0), lane_(sm90::fresh_lane_index()), warp_row_(warp_row) {}

  TILEGEMM_DEVICE void split_a(uint32_t stage) {
    Array<float, 8 * kSquares> values;
    TILEGEMM_UNROLL
    for (int i = 0; i < values.kSize; i += 2) {
      const int row = warp_row_ + row_in_square(lane_, i), k = column_in_square(lane_, i);
      const float* first = element_of_a<Layout, kAMajor>(stage, row, k);
      if constexpr (kAMajor == Major::kK) {
        const auto pair = *reinterpret_cast<const Vector<float, 2>*>(first);
        values[i] = pair.elements[0], values[i + 1] = pair.elements[1];
      } else {
        values[i] = *first, values[i + 1] = *element_of_a<Layout, kAMajor>(stage, row, k + 1);
      }
    }
    parts_ = bit_cast<Parts>(split_into_parts(values, flags_.limit, too_large_));
    arch::sync_wave();
  }

  TILEGEMM_DEVICE void issue(float* fragment, uint32_t stage, int, bool accumulate) const {
    // Which parts of a and of b meet, the smallest products first.
    constexpr int kTerms[][2] = {{2, 0}, {0, 2}, {1, 1}, {1, 0}, {0, 1}, {0, 0}};
    TILEGEMM_UNROLL
    for (int term = 0; term < 6; ++term) {
      TILEGEMM_UNROLL
      for (int square = 0; square < kSquares; ++square, accumulate = true) {
        Layout::template wgmma<0, false, kBMajor == Major::kMN>(
            fragment, parts_[kTerms[term][0]][square],
            b_.descriptor(stage, square, 0, kTerms[term][1]), accumulate);
      }
    }
  }

  TILEGEMM_DEVICE void flag_large_values() const {
    if (too_large_) *flags_.bytes = 1;
  }

 private:
  using Parts = Array<Array<Array<uint32_t, 4>, kSquares>, 3>;

  const SplitFlags& flags_;
  SharedOperand<Layout, typename Layout::B, kBMajor> b_;
  const int lane_, warp_row_;
  Parts parts_;
  bool too_large_ = false;
};

}  // namespace tilegemm::detail
