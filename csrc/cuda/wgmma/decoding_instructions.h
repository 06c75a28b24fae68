// The instructions of a wgmma tile that takes a 4-bit weight as its a, through the registers.
//
// Each register of a is one byte of codes. Unlike with decoder.h, the values never pass through
// shared memory. But the result is transposed, which only gemm's formula can follow.
#pragma once

#include "cuda/pair_table.h"
#include "cuda/wgmma/instructions.h"
#include "epilogue/reducers.h"

namespace tilegemm::detail {

// Four lanes have the same two rows. Each loads those rows' scales for two chunks of a span of K,
// one span ahead, and they trade them.
class RowScales {
 public:
  static constexpr int kSpanChunks = 8, kSpan = kSpanChunks * kChunkCodes;

  TILEGEMM_DEVICE RowScales(const GroupScales& scales, const Task& task, int row, int lane)
      : scales_(scales),
        first_holder_(lane / 4 * 4),
        group_pitch_(scales.matrix.column_stride * size_of(scales.matrix.type)),
        depth_left_(task.depth - lane % 4 * 2 * kChunkCodes) {
    TILEGEMM_UNROLL
    for (int down = 0; down < 2; ++down) {
      const int line = task.row + smaller(row + 8 * down, task.rows - 1);
      next_[down] = scale_address(scales, task, line, task.k_begin + task.depth - depth_left_);
    }
    load_span();
  }

  TILEGEMM_DEVICE void next_span() {
    held_ = bit_cast<decltype(held_)>(loaded_.values(scales_));
    load_span();
  }

  // Those of the two rows, for the first or second chunk of one of the span's four pairs.
  TILEGEMM_DEVICE Array<float, 2> of_chunk(int pair, int which) const {
    return of_lane(held_[which], first_holder_ + pair);
  }

 private:
  TILEGEMM_DEVICE void load_span() {
    const int64_t second = scales_.group_bits == kLeastGroupBits ? group_pitch_ : 0;
    loaded_.load(scales_, [&](int i) TILEGEMM_INLINE_LAMBDA {
      return i / 2 * kChunkCodes < depth_left_ ? next_[i % 2] + i / 2 * second : nullptr;
    });
    const int64_t span_pitch = (kSpan >> scales_.group_bits) * group_pitch_;
    TILEGEMM_UNROLL
    for (const char*& next : next_) next += span_pitch, arch::prefetch_to_l2(next + 2 * span_pitch);
    depth_left_ -= kSpan;
  }

  const GroupScales& scales_;
  const int first_holder_;
  const int64_t group_pitch_;
  int depth_left_;
  const char* next_[2];
  LoadedScales<4> loaded_;
  Array<Array<float, 2>, 2> held_ = {};
};

// Each half of a stage has registers of its own.
template <class Layout, int kForm>
class DecodingInstructions {
  static constexpr int kLineBytes = Layout::A::kRowBytes;
  static constexpr int kChunks = kLineBytes / sizeof(Chunk);
  static constexpr int kSpanSteps = RowScales::kSpan / Layout::kBlockK;

 public:
  TILEGEMM_DEVICE DecodingInstructions(const GroupScales& scales, const Task& task, int warp_row)
      : b_(0),
        lane_(sm90::fresh_lane_index()),
        first_chunk_(swizzled<kLineBytes>((warp_row + lane_ / 4) * kLineBytes)),
        row_scales_(scales, task, warp_row + lane_ / 4, lane_) {}

  TILEGEMM_DEVICE void find_scales(uint32_t step) {
    if (step % kSpanSteps == 0) row_scales_.next_span();
    TILEGEMM_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      scales_[chunk] = row_scales_.of_chunk(step % kSpanSteps * kChunks / 2 + chunk / 2, chunk % 2);
    }
  }

  // A lane needs one byte of each word of its two rows.
  TILEGEMM_DEVICE void read_codes(uint32_t stage) {
    const char* const lines = arch::shared_memory() + stage * Layout::kStageBytes;
    TILEGEMM_UNROLL
    for (int i = 0; i < 2 * kChunks; ++i) {
      const int chunk = i / 2, down = i % 2;
      codes_[chunk][down] = *reinterpret_cast<const Chunk*>(lines + (first_chunk_ ^ 16 * chunk) +
                                                            8 * down * kLineBytes);
    }
  }

  // It rounds as the decoding pass does.
  TILEGEMM_DEVICE void decode(int half) {
    TILEGEMM_UNROLL
    for (int i = 4 * half * kChunks; i < 4 * (half + 1) * kChunks; ++i) {
      const int chunk = i / 8, word = i / 2 % 4, down = i % 2;
      const auto pair = Layout::pairs().template look_up<float>(codes_[chunk][down].elements[word],
                                                                lane_ % 4, lane_);
      const float scale = scales_[chunk][down];
      a_[i / 4][i % 4] =
          convert_pair<typename Layout::template Element<kForm>>(pair[0] * scale, pair[1] * scale);
    }
    TILEGEMM_UNROLL
    for (int k = half * kChunks; k < (half + 1) * kChunks; ++k) sm90::pin(a_[k]);
  }

  TILEGEMM_DEVICE void issue(float* fragment, uint32_t stage, int half, bool accumulate) const {
    TILEGEMM_UNROLL
    for (int k = half * kChunks; k < (half + 1) * kChunks; ++k, accumulate = true) {
      Layout::template wgmma<kForm, false, false>(
          fragment, a_[k], b_.descriptor(stage, k % 4, 0, k / 4), accumulate);
    }
  }

 private:
  SharedOperand<Layout, typename Layout::B, Major::kK> b_;
  const int lane_;
  const uint32_t first_chunk_;
  RowScales row_scales_;
  Array<float, 2> scales_[kChunks];
  Chunk codes_[kChunks][2];
  Array<uint32_t, 4> a_[2 * kChunks];
};

}  // namespace tilegemm::detail
