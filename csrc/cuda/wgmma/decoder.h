// The warpgroups of the wgmma kernel that decode a 4-bit b. kernel.h has the protocol.
//
// The producer lands a stage's codes where its values will lie. Each thread takes one line of 64,
// whichever axis that runs along, so the consumers can't tell such a stage from any other.
#pragma once

#include "cuda/arch/permute.h"
#include "cuda/arch/tma.h"
#include "cuda/wgmma/layout.h"
#include "kernels/chunk.h"

namespace tilegemm::detail {

// A group's sixteen values, rounded as the decoding pass rounds them. They stay in registers, since
// wgmma leaves shared memory no time for a table.
class GroupValues {
 public:
  TILEGEMM_DEVICE void fill(const Encoding& encoding, float scale, bool is_half) {
    is_half ? fill<Half>(encoding, scale) : fill<BFloat16>(encoding, scale);
  }

  TILEGEMM_DEVICE Chunk decode(uint32_t codes, bool high_first) const {
    uint32_t places = codes & 0x77777777, halves = (codes & 0x88888888) / 2 + 0x32103210;
    Chunk values;
    TILEGEMM_UNROLL
    for (int i = 0; i < 4; i += 2, places >>= 16, halves >>= 16) {
      const auto look_up = [&](const uint32_t (&bytes)[4]) TILEGEMM_INLINE_LAMBDA {
        return sm90::pick_bytes(sm90::pick_bytes(bytes[0], bytes[1], places),
                                sm90::pick_bytes(bytes[2], bytes[3], places), halves);
      };
      const uint32_t low = look_up(low_bytes_), high = look_up(high_bytes_);
      values.elements[i] = sm90::pick_bytes(low, high, high_first ? 0x4051 : 0x5140);
      values.elements[i + 1] = sm90::pick_bytes(low, high, high_first ? 0x6273 : 0x7362);
    }
    return values;
  }

 private:
  template <class T>
  TILEGEMM_DEVICE void fill(const Encoding& encoding, float scale) {
    TILEGEMM_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float* four = &encoding.table[4 * i];
      const uint32_t first = convert_pair<T>(four[0] * scale, four[1] * scale);
      const uint32_t second = convert_pair<T>(four[2] * scale, four[3] * scale);
      low_bytes_[i] = sm90::pick_bytes(first, second, 0x6420);
      high_bytes_[i] = sm90::pick_bytes(first, second, 0x7531);
    }
  }

  uint32_t low_bytes_[4], high_bytes_[4];
};

// Warpgroup `team` has every kDecoders-th stage of the ring.
template <class Layout>
class WgmmaDecoder {
  using Params = typename Layout::Params;
  static constexpr int kLine = Layout::kBlockK, kTeams = Layout::kDecoders;
  static constexpr int kFirstBarrier = 4;
  static constexpr int kBatch = 4;
  static_assert(kLine == 64 && Layout::kBlockN == kWarpgroupThreads &&
                Layout::kStages % kTeams == 0);

 public:
  TILEGEMM_DEVICE WgmmaDecoder(const Params& params, int team) : params_(params), team_(team) {}

  TILEGEMM_DEVICE void run() {
    for (typename Layout::Slot slot;; slot.advance()) {
      const Task& task = Layout::await_task(slot);
      if (sm90::uniform(task.steps) == kNoMoreTasks) break;
      arch::wait_for_prior_kernel();
      Layout::for_each_term(params_, task, [&](const WgmmaTerm& term, int first, int steps) {
        with_major<Layout::kMajorsOfB>(params_.launch.b_major, [&](auto major) {
          decode_steps<major()>(term, task, first, steps);
        });
        position_.skip(steps);
      });
      Layout::finish_task(slot);
    }
  }

 private:
  template <Major kMajor>
  TILEGEMM_DEVICE void decode_steps(const WgmmaTerm& term, const Task& task, int first,
                                    int steps) const {
    constexpr bool kAlongK = kMajor == Major::kK;
    constexpr int kBoxLines = kAlongK ? Layout::kTileN : kLine;
    const uint32_t thread = uint32_t(arch::thread_index()) % kWarpgroupThreads;
    const int box = thread / kBoxLines, line = thread % kBoxLines;
    const uint32_t codes_offset = (box * kBoxLines * 4 + line) * kLine / 2;

    int step = (team_ + kTeams - position_.index % kTeams) % kTeams;
    auto position = position_;
    position.skip(step);
    const auto pass_on = [&]() TILEGEMM_INLINE_LAMBDA {
      arch::sync_wave();
      if (sm90::elect_one()) Layout::full(position.index).arrive();
      step += kTeams, position.template advance<kTeams>();
    };
    TILEGEMM_NO_UNROLL
    for (; step < steps && !term.b.is_encoded; pass_on())
      Layout::landed(position.index).wait(position.phase);
    if (step >= steps) return;

    // Of a pair, the two have one size of group.
    const GroupScales& scales = term.scales[Layout::kProducts == 2 ? box : 0];
    const bool has_two_groups = term.scales[0].group_bits == kLeastGroupBits;
    const int across = kAlongK ? line : Layout::kProducts == 2 ? 0 : box * kLine;
    const char* const first_scale = scale_address(
        scales, task, kAlongK ? task.column + across : line, kAlongK ? 0 : task.column + across);
    const int size = size_of(scales.matrix.type), shift = kAlongK ? scales.group_bits : 0;
    const int64_t next_group = scales.matrix.column_stride * size;
    const int64_t pitch = kAlongK ? next_group : scales.matrix.row_stride * size;
    const int k_end = across >= task.columns ? 0 : term.k - (kAlongK ? 0 : line);

    // The fence at a stage's end waits for every load, so scales come a few steps at a time.
    const int batch_steps = kTeams * (kBatch >> has_two_groups);
    LoadedScales<kBatch> loaded;
    const auto load_batch = [&](int from) TILEGEMM_INLINE_LAMBDA {
      loaded.load(scales, [&](int i) TILEGEMM_INLINE_LAMBDA {
        const int k = (first + from + kTeams * (i >> has_two_groups)) * kLine;
        const bool is_second = i % 2 && has_two_groups;
        const bool is_inside = k + (kAlongK && is_second) * kLine / 2 < k_end &&
                               (kAlongK || !is_second || across + kLine / 2 < task.columns);
        const char* address = first_scale + uint32_t(k >> shift) * pitch + is_second * next_group;
        return is_inside ? address : nullptr;
      });
    };
    load_batch(step);
    TILEGEMM_NO_UNROLL
    while (step < steps) {
      auto batch = loaded.values(scales);
      const int end = smaller(steps, step + batch_steps);
      load_batch(step + batch_steps);
      TILEGEMM_NO_UNROLL
      for (; step < end; pass_on()) {
        decode_stage(position, codes_offset, thread, batch[0], batch[1], has_two_groups);
        batch = has_two_groups ? Array<float, kBatch>{batch[2], batch[3]}
                               : Array<float, kBatch>{batch[1], batch[2], batch[3]};
      }
    }
  }

  TILEGEMM_DEVICE void decode_stage(typename Layout::Position position, uint32_t codes_offset,
                                    uint32_t line, float first_scale, float second_scale,
                                    bool has_two_groups) const {
    const Encoding& encoding = params_.encoding;
    const bool is_half = Layout::kTypes == type_bit(DType::kFloat16) ||
                         (Layout::kForms > 1 && params_.launch.a.type == DType::kFloat16);
    GroupValues values;
    values.fill(encoding, first_scale, is_half);

    char* const b =
        arch::shared_memory() + position.index * Layout::kStageBytes + Layout::B::kOffset;
    Layout::landed(position.index).wait(position.phase);
    const Chunk* const own = reinterpret_cast<const Chunk*>(b + codes_offset);
    const Chunk codes[2] = {own[0], own[1]};
    sm90::sync_threads(kFirstBarrier + team_, kWarpgroupThreads);

    TILEGEMM_UNROLL
    for (int word = 0; word < 8; ++word) {
      if (word == 4 && has_two_groups) values.fill(encoding, second_scale, is_half);
      *reinterpret_cast<Chunk*>(b + (swizzled<128>(128 * line) ^ 16 * word)) =
          values.decode(codes[word / 4].elements[word % 4], encoding.high_first);
    }
    sm90::fence_shared_writes();
  }

  const Params& params_;
  const int team_;
  typename Layout::Position position_;
};

}  // namespace tilegemm::detail
