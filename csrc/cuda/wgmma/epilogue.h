// The way out of the wgmma kernel: one warp runs the program over its share of a tile.
//
// A program takes 64 columns at a time, in a loop. TMA then stores beside the arithmetic, and the
// code is short enough for the instruction cache, and quick to compile.
#pragma once

#include "cuda/wgmma/slab_subtile.h"
#include "epilogue/formula.h"

namespace tilegemm::detail {

template <class Layout, class Program>
class WgmmaEpilogue {
  using Sums = typename Layout::Sums;
  static constexpr int kProducts = Program::kProducts;
  static constexpr int kSubtileColumns = smaller(64, int{Layout::kTileN});
  static constexpr int kAcross = ceil_div(Layout::kTileN, kSubtileColumns);
  static constexpr int kSubtiles = Layout::kRepeats * kAcross;
  using Values = Array<typename Layout::Sum, kSubtileColumns / 2>;
  // A lone warp takes some 8 clocks for each instruction that decides something, so the formula's
  // first steps are decided once for the tile. int8 has to change its type first.
  static constexpr bool kStartsOnWholeTile =
      kIsFormula<Program> && std::is_same_v<typename Layout::Sum, float>;

 public:
  TILEGEMM_DEVICE WgmmaEpilogue(const WgmmaParams& params, int warp, int first_row)
      : params_(params), warp_(warp), first_row_(first_row) {}

  // Before the main loop. When it ends, the slabs have their first subtile.
  TILEGEMM_DEVICE void prefetch_inputs(const Task& task) const {
    if (params_.streamed_inputs == 0) return;
    const WarpShare share = WarpShare::of(task, first_row_);
    if (share.rows <= 0 || share.columns <= 0 || sm90::uniform(task.blank)) return;
    with_program([&]<class Chosen>(Chosen) TILEGEMM_INLINE_LAMBDA {
      InputSlabs<Layout, Chosen>(params_.launch.epilogue, warp_).fetch(share, {0, 0});
    });
  }

  TILEGEMM_DEVICE bool can_warm_up() const { return Layout::kWarmsUp && params_.only_rounds; }

  TILEGEMM_DEVICE void finish(const Task& task, const float* staged, Sums& sums, bool warms_up) {
    WarpShare share = WarpShare::of(task, first_row_);
    if (share.rows <= 0 || share.columns <= 0) return;
    const bool blank = sm90::uniform(task.blank);
    if constexpr (kStartsOnWholeTile) {
      if (warms_up) share.split = params_.launch.splits;  // Past the end: TMA stores nothing.
      auto tile = make_subtile<Program, SubtileShape<Layout::kBlockN, Layout::kRepeats>>(
          share, &sums, staged, blank);
      // One branch leads to the usual way out: each further one costs a small product 1 to 2%.
      if (!Layout::kHasHalves || !params_.only_rounds) {
        if (params_.has_factors && !blank)
          Program::template scale<Layout::kStagesScales>(tile, sums);
        if (!Layout::kHasHalves || params_.formula != FormulaKind::kRounding) {
          if (!blank) Program::add_bias(tile, sums);
          if (params_.formula == FormulaKind::kStoring)
            return tile.write(Slot<float, Form::kAligned>{slot::kD}, sums);
          if (params_.formula == FormulaKind::kCopying)
            return tile.write(Slot<UsualTypes, Form::kRows>{slot::kD}, sums);
          return run_program(share, sums, staged, blank);
        }
      }
      if (params_.has_bias && !warms_up) Program::add_bias(tile, sums);
      tile.write(Slot<HalfTypes, Form::kAlignedLines>{slot::kD}, sums);
    } else {
      run_program(share, sums, staged, blank);
    }
  }

  TILEGEMM_DEVICE void drain() const { sm90::wait_for_store_reads<0>(); }

 private:
  TILEGEMM_DEVICE void run_program(const WarpShare& share, Sums& sums, const float* staged,
                                   bool blank) {
    if constexpr (Program::kQuantizes) return run_blocks(share, sums, staged);
    with_program([&]<class Chosen>(Chosen)
                     TILEGEMM_INLINE_LAMBDA { run_subtiles<Chosen>(share, sums, staged, blank); });
    // The next tile's first wgmma seems to read the sums. These gave their registers to the
    // subtile.
    arch::sync_wave();  // Or the compiler would clear them in every turn of the loop.
    TILEGEMM_UNROLL
    for (int i = 0; i < kProducts * Values::kSize; ++i) {
      sums[i / Values::kSize * Layout::kTileN / 2 + i % Values::kSize] = 0;
    }
  }

  // For the matrices that come through no slabs. Any earlier, the main loop would evict them.
  template <class Chosen>
  TILEGEMM_DEVICE void prefetch_to_l2(const WarpShare& share) const {
    const uint32_t in_slabs = InputSlabs<Layout, Chosen>::kCount > 0 ? Chosen::kStagedMatrices : 0;
    const uint32_t slots = params_.streamed_inputs & ~in_slabs;
    const int lane = sm90::fresh_lane_index();
    TILEGEMM_NO_UNROLL
    for (int slot = 0; slots >> slot; ++slot) {
      if (!(slots >> slot & 1)) continue;
      const Matrix& input = params_.launch.epilogue.inputs[slot];
      const int size = size_of(input.type);
      TILEGEMM_NO_UNROLL
      for (int row = lane / 2; row < smaller(share.rows, int{Layout::kWaveM});
           row += kInstructionM) {
        const char* line =
            static_cast<const char*>(input.data) + share.offset_in(input, {row, 0}) * size;
        TILEGEMM_NO_UNROLL
        for (int byte = lane % 2 * kPrefetchBytes; byte < share.columns * size;
             byte += 2 * kPrefetchBytes) {
          arch::prefetch_to_l2(line + byte);
        }
      }
    }
  }

  template <class Visit>
  TILEGEMM_DEVICE void with_program(Visit visit) const {
    if constexpr (Layout::kHasHalves) {
      if (params_.formula == FormulaKind::kHalves)
        return visit(Formula<HalfTypes, Form::kAligned, true>{});
    }
    visit(std::conditional_t<kStartsOnWholeTile, Formula<UsualTypes, Form::kAny, true>, Program>{});
  }

  template <class Chosen>
  TILEGEMM_DEVICE void run_subtiles(const WarpShare& share, const Sums& sums, const float* staged,
                                    bool blank) {
    blank &= Chosen::kHasAnyOrder || Chosen::kHasGroups;
    if (!blank) prefetch_to_l2<Chosen>(share);
    Values products[kProducts];
    auto subtile =
        make_subtile<Chosen, SubtileShape<kSubtileColumns, 1>>(share, products, staged, blank);
    take<0>(products, sums, 0);
    TILEGEMM_NO_UNROLL
    for (uint32_t index = 0;;) {
      subtile.at = {int(index / kAcross) * kInstructionM, int(index % kAcross) * kSubtileColumns};
      if (subtile.rows() > 0 && subtile.columns() > 0) Chosen::run(subtile);
      if (++index == kSubtiles) break;
      take<smaller(1, kSubtiles - 1)>(products, sums, index);
    }
  }

  // Both subtiles of a scale's block in one turn, so that the first one's results can wait in the
  // registers of its sums.
  TILEGEMM_DEVICE void run_blocks(const WarpShare& share, Sums& sums, const float* staged) {
    prefetch_to_l2<Program>(share);
    Values products[kProducts];
    auto subtile =
        make_subtile<Program, SubtileShape<kSubtileColumns, 1>>(share, products, staged, false);
    TILEGEMM_NO_UNROLL
    for (int row = 0; row < smaller(share.rows, int{Layout::kWaveM}); row += kInstructionM) {
      take<0>(products, sums, 0);
      subtile.at = {row, 0};
      Program::run(subtile);
      take<1>(products, sums, 1);
      subtile.at = {row, kSubtileColumns};
      Program::run(subtile);
      TILEGEMM_UNROLL
      for (int i = 2 * Values::kSize; i < Sums::kSize; ++i) sums[i - 2 * Values::kSize] = sums[i];
    }
  }

  template <class Chosen, class Shape, class Products>
  TILEGEMM_DEVICE SlabSubtile<Layout, Chosen, Shape> make_subtile(const WarpShare& share,
                                                                  Products* products,
                                                                  const float* staged, bool blank) {
    const Epilogue& epilogue = params_.launch.epilogue;
    return {params_,
            epilogue,
            {params_, warp_, last_buffer_},
            {epilogue, warp_},
            share,
            products,
            staged,
            first_row_,
            blank};
  }

  // Moves the sums of subtile `index`, which is kFirst or a later one, to where the program works.
  template <uint32_t kFirst>
  static TILEGEMM_DEVICE void take(Values (&products)[kProducts], const Sums& sums,
                                   uint32_t index) {
    if constexpr (kFirst + 1 < kSubtiles) {
      if (index != kFirst) return take<kFirst + 1>(products, sums, index);
    }
    constexpr int kColumn = kFirst % kAcross * kSubtileColumns;
    TILEGEMM_UNROLL
    for (int product = 0; product < kProducts; ++product) {
      const int first =
          (kFirst / kAcross * Layout::kBlockN + product * Layout::kTileN + kColumn) / 2;
      TILEGEMM_UNROLL
      for (int i = 0; i < Values::kSize; ++i) {
        products[product][i] = kColumn + 2 * i < Layout::kTileN ? sums[first + i] : 0;
      }
    }
    if (kFirst > 0)
      arch::sync_wave();  // Keeps the branch: selecting among all the subtiles is longer.
  }

  const WgmmaParams& params_;
  const int warp_;
  const int first_row_;  // Of the warp, in the tile.
  int last_buffer_ = 0;
};

}  // namespace tilegemm::detail
