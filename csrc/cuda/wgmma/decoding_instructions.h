// The instructions of a wgmma tile that takes a 4-bit weight as its a, through the registers.
//
// Each register of a is one byte of codes. Unlike with decoder.h, the values never pass through
// shared memory. But the result is transposed, which only gemm's formula can follow.
#pragma once

#include "cuda/arch/bfloat16_pair.h"
#include "cuda/pair_table.h"
#include "cuda/wgmma/instructions.h"
#include "epilogue/reducers.h"

namespace tilegemm::detail {

// How two entries of the table meet their scale. In float32, they round as in the decoding pass.
template <class Element>
struct PairScaling {
  using Entry = float;

  static TILEGEMM_DEVICE uint32_t prepare(float scale) { return bit_cast<uint32_t>(scale); }

  static TILEGEMM_DEVICE uint32_t apply(Array<Entry, 2> pair, uint32_t prepared) {
    const float scale = bit_cast<float>(prepared);
    return convert_pair<Element>(pair[0] * scale, pair[1] * scale);
  }
};

// bfloat16 has the range for any scale, so its entries can be half as long. That rounds
// them once more. The scale keeps 16 bits, in two parts.
template <>
struct PairScaling<BFloat16> {
  using Entry = BFloat16;

  static TILEGEMM_DEVICE uint32_t prepare(float scale) {
    const float high = bit_cast<float>(bit_cast<uint32_t>(scale) & 0xffff0000);
    return convert_pair<BFloat16>(scale - high, high);
  }

  static TILEGEMM_DEVICE uint32_t apply(Array<Entry, 2> pair, uint32_t prepared) {
    constexpr uint32_t kNegativeZeros = 0x80008000;
    const auto parts = bit_cast<Array<BFloat16, 2>>(prepared);
    const auto add_part = [&](int i, uint32_t sum) TILEGEMM_INLINE_LAMBDA {
      const uint32_t twice = bit_cast<uint32_t>(Array<BFloat16, 2>{parts[i], parts[i]});
      return sm90::multiply_add_pairs(bit_cast<uint32_t>(pair), twice, sum);
    };
    return add_part(1, add_part(0, kNegativeZeros));
  }
};

// Four lanes have the same two rows, and trade their scales. In a round along K, each lane holds
// those of one piece: one chunk of codes, or two if groups are that long. Loads run ahead.
template <class Scaling>
class RowScales {
  static constexpr int kPieces = 4, kRounds = 2;
  using Pair = Array<uint32_t, 2>;

 public:
  TILEGEMM_DEVICE RowScales(const GroupScales& scales, const Task& task, int row, int lane)
      : scales_(scales),
        first_holder_(lane / kPieces * kPieces),
        chunk_bits_(scales.group_bits > kLeastGroupBits),
        round_pitch_((round_depth() >> scales.group_bits) * scales.matrix.column_stride *
                     size_of(scales.matrix.type)),
        depth_left_(task.depth - lane % kPieces * (kChunkCodes << chunk_bits_)) {
    TILEGEMM_UNROLL
    for (int down = 0; down < 2; ++down) {
      const int line = task.row + smaller(row + 8 * down, task.rows - 1);
      next_[down] = scale_address(scales, task, line, task.k_begin + task.depth - depth_left_);
    }
    load_rounds();
  }

  // Called for each stage in turn, with the number of its first chunk.
  template <int kChunks>
  TILEGEMM_DEVICE void find(uint32_t first_chunk, Pair (&found)[kChunks]) {
    static_assert(kPieces % kChunks == 0);
    const uint32_t first_piece = first_chunk >> chunk_bits_;
    if (first_piece % kPieces == 0) next_round(first_piece / kPieces);
    TILEGEMM_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      found[chunk] =
          of_lane(held_[0], first_holder_ + first_piece % kPieces + (chunk >> chunk_bits_));
    }
  }

 private:
  TILEGEMM_DEVICE int round_depth() const { return kPieces * kChunkCodes << chunk_bits_; }

  TILEGEMM_DEVICE void next_round(uint32_t round) {
    TILEGEMM_UNROLL
    for (int i = 1; i < kRounds; ++i) held_[i - 1] = held_[i];
    if (round % kRounds != 0) return;
    const auto values = loaded_.values(scales_);
    TILEGEMM_UNROLL
    for (int i = 0; i < 2 * kRounds; ++i) held_[i / 2][i % 2] = Scaling::prepare(values[i]);
    load_rounds();
  }

  TILEGEMM_DEVICE void load_rounds() {
    loaded_.load(scales_, [&](int i) TILEGEMM_INLINE_LAMBDA {
      return i / 2 * round_depth() < depth_left_ ? next_[i % 2] + i / 2 * round_pitch_ : nullptr;
    });
    TILEGEMM_UNROLL
    for (const char*& next : next_) {
      next += kRounds * round_pitch_;
      arch::prefetch_to_l2(next + kRounds * round_pitch_);
    }
    depth_left_ -= kRounds * round_depth();
  }

  const GroupScales& scales_;
  const int first_holder_, chunk_bits_;
  const int64_t round_pitch_;
  int depth_left_;
  const char* next_[2];
  LoadedScales<2 * kRounds> loaded_;
  Pair held_[kRounds] = {};
};

// Each half of a stage has registers of its own.
template <class Layout, int kForm>
class DecodingInstructions {
  using Scaling = PairScaling<typename Layout::template Element<kForm>>;
  using Entry = typename Scaling::Entry;
  static constexpr int kLineBytes = Layout::A::kRowBytes;
  static constexpr int kChunks = kLineBytes / sizeof(Chunk);
  static constexpr int kHalf = 4 * kChunks;  // Registers.

 public:
  static TILEGEMM_DEVICE void fill_table(const Encoding& encoding, int thread) {
    Layout::pairs().template fill<Entry, Layout::kTileWarps * arch::kWaveSize>(encoding, thread);
  }

  TILEGEMM_DEVICE DecodingInstructions(const GroupScales& scales, const Task& task, int warp_row)
      : b_(0),
        lane_(sm90::fresh_lane_index()),
        first_chunk_(swizzled<kLineBytes>((warp_row + lane_ / 4) * kLineBytes)),
        row_scales_(scales, task, warp_row + lane_ / 4, lane_) {}

  TILEGEMM_DEVICE void find_scales(uint32_t step) { row_scales_.find(step * kChunks, scales_); }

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

  TILEGEMM_DEVICE void look_up(int half) {
    TILEGEMM_UNROLL
    for (int i = half * kHalf; i < (half + 1) * kHalf; ++i) {
      const int chunk = i / 8, word = i / 2 % 4, down = i % 2;
      pairs_[i % kHalf] = Layout::pairs().template look_up<Entry>(
          codes_[chunk][down].elements[word], lane_ % 4, lane_);
    }
  }

  TILEGEMM_DEVICE void scale(int half) {
    TILEGEMM_UNROLL
    for (int i = half * kHalf; i < (half + 1) * kHalf; ++i)
      a_[i / 4][i % 4] = Scaling::apply(pairs_[i % kHalf], scales_[i / 8][i % 2]);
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
  RowScales<Scaling> row_scales_;
  Array<uint32_t, 2> scales_[kChunks];
  Chunk codes_[kChunks][2];
  Array<Entry, 2> pairs_[kHalf];
  Array<uint32_t, 4> a_[2 * kChunks];
};

}  // namespace tilegemm::detail
