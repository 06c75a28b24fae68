// The formula's Patch for one warp of the wgmma kernel: all of its sums, worked on in place.
//
// A lane holds pairs of columns in rows 8 apart, which would reach global memory 16 or 32 bytes at
// a time. So c comes in by slabs, through the same buffers in shared memory by which the
// results leave.
#pragma once

#include "cuda/arch/ldmatrix.h"
#include "cuda/arch/tma.h"
#include "cuda/arch/wgmma.h"
#include "cuda/wgmma_layout.cuh"
#include "cuda/wgmma_slab.cuh"
#include "cuda/wgmma_writer.cuh"
#include "kernels/formula.h"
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
      : params_(params), first_row_(first_row), writer_(params, warp) {}

  // Before the main loop, during which the buffers have no other use.
  TILEGEMM_DEVICE void start_fetching_c(const Task& task) {
    const Matrix& c = params_.launch.epilogue.c;
    if (!params_.c_has_chunks) return;
    share_ = WarpShare::of(task, first_row_);
    if (share_.rows <= 0 || share_.columns <= 0) return;
    sm90::wait_for_store_reads<0>();
    arch::sync_wave();
    const auto fill_buffers = [&]<class Stored>(Stored) TILEGEMM_INLINE_LAMBDA {
      TILEGEMM_UNROLL
      for (int index = 0; index < kBuffers; ++index) fetch_c<Stored, true>(c, index);
    };
    c.type == DType::kFloat16 || c.type == DType::kBFloat16 ? fill_buffers(Half{})
                                                            : fill_buffers(float{});
  }

  TILEGEMM_DEVICE bool can_rehearse() const {
    return Layout::kRehearses && params_.skips_formula &&
           params_.launch.epilogue.activation == Transform::kNone;
  }

  TILEGEMM_DEVICE void finish(const Task& task, const float* bias, Sums& sums, bool rehearses) {
    const Epilogue& epilogue = params_.launch.epilogue;
    share_ = WarpShare::of(task, first_row_);
    bias_ = bias;
    if (share_.rows <= 0 || share_.columns <= 0) return;
    if constexpr (Layout::kHasShortWay) {
      if (params_.skips_formula) return take_short_way(sums, rehearses);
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

  TILEGEMM_DEVICE int needed_values() const { return Layout::needed_sums(share_.columns); }

  // Reads are clamped to the tile's part of the matrix. What lies outside it is never stored.
  TILEGEMM_DEVICE void scale(Values<float>& values, const Matrix& scale) const {
    const float* first = static_cast<const float*>(scale.data) + share_.offset_in(scale);
    for_each_line(
        values, scale.column_stride != 0,
        [&](int row) { return first[smaller(row, share_.rows - 1) * scale.row_stride]; },
        [&](int column) {
          return first[smaller(column, share_.columns - 1) * scale.column_stride];
        },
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
    writer_.store(share_, values, matrix);
  }

 private:
  // The usual way out. The formula's branches would cost a small product a tenth of its time.
  TILEGEMM_DEVICE void take_short_way(Sums& sums, bool rehearses) {
    const Epilogue& epilogue = params_.launch.epilogue;
    if (rehearses) share_.split = params_.launch.splits;  // Past the end: TMA stores nothing.
    if (epilogue.bias.data && !rehearses) add_bias(sums, epilogue.bias);
    if (epilogue.activation != Transform::kNone) return activate_and_store(sums);
    writer_.store_rounded(share_, sums);
  }

  // A slab at a time, in the first one's registers. TMA then stores beside the arithmetic, and the
  // loop is short enough for the instruction cache.
  TILEGEMM_DEVICE void activate_and_store(Sums& sums) {
    using Part = Slab<Layout, 2>;
    const Epilogue& epilogue = params_.launch.epilogue;
    const int lane = sm90::fresh_lane_index();
    TILEGEMM_NO_UNROLL
    for (Part slab{0}; slab.index != Part::kCount; ++slab.index) {
      const int columns = smaller(share_.columns - slab.column(), slab.columns());
      if (columns <= 0 || slab.row() >= share_.rows) continue;
      TILEGEMM_UNROLL
      for (Part known{1}; known.index != Part::kCount; ++known.index) {
        if (known.index != slab.index) continue;
        TILEGEMM_UNROLL
        for (int i = 0; i < known.columns() / 2; ++i) sums[i] = sums[known.first_value() + i];
        arch::sync_wave();  // Keeps the branch: selecting among all the slabs is longer.
      }
      if (epilogue.pre_activation.data)
        writer_.store_first_values(share_, sums, slab, lane, params_.pre_activation);
      // On a copy, since `apply` may go past the values it is asked for, into the next slab.
      Array<float, smaller<int>(Part::kColumns, Layout::kBlockN) / 2> values;
      TILEGEMM_UNROLL
      for (int i = 0; i < values.kSize; ++i) values[i] = sums[i];
      apply(epilogue.activation, values, (columns + 7) / 8 * 4);
      TILEGEMM_UNROLL
      for (int i = 0; i < values.kSize; ++i) sums[i] = values[i];
      writer_.store_first_values(share_, sums, slab, lane, params_.d);
    }
  }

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
    if (const Part slab{index}; index < Part::kCount && slab.column() < share_.columns) {
      fetch_slab<kInChunks>(slab, arch::shared_memory() + writer_.buffer_at(index % kBuffers),
                            static_cast<const Stored*>(c.data) + share_.offset_in(c), c,
                            share_.rows - slab.row(), share_.columns - slab.column(),
                            sm90::fresh_lane_index());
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
        if (Part{index}.column() < share_.columns) add_slab<Stored>(values, beta, Part{index});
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
        if (known == index && Part{known}.column() < share_.columns)
          add_slab<Stored>(values, beta, Part{known});
      }
    }
  }

  template <class Stored, class Value, class Part>
  TILEGEMM_DEVICE void add_slab(Values<Value>& values, Value beta, Part slab) const {
    const int lane = sm90::fresh_lane_index();
    const uint32_t first =
        writer_.buffer_at(slab.index % kBuffers) + slab.template first_offset<false>(lane);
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

  const WgmmaParams& params_;
  const int first_row_;  // Of the warp, in the tile.
  WgmmaWriter<Layout> writer_;
  WarpShare share_;
  const float* bias_;
};

}  // namespace tilegemm::detail
