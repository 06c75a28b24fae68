// The main loop of the fma and mma kernels.
//
// Every wave does everything, with two pipelines in flight. Copies run kStages - 1 tiles of K
// ahead, through a ring in shared memory; fragments run one step ahead, through two sets of
// registers. The one barrier of a tile comes before its last step, when that step's fragments are
// in registers already. It publishes the next stage, and frees this one for the copy that follows.
//
// The last tile of K goes first. Only that one can be partial, so the loop has no mask along K.
#pragma once

#include <cstdint>

#include "kernels/operands.h"
#include "tile/copy.h"

namespace tilegemm::detail {

// A thread's place in a panel whose whole tiles it copies in turn. Unlike copy_async() on each of
// them, it works out its address and its mask only once.
template <class T>
class PanelCursor {
 public:
  template <class Distribution, class View>
  TILEGEMM_DEVICE void start(const View& panel) {
    origin_ = Distribution::origin(this_thread());
    next_ = panel.data + panel.layout(origin_.row, origin_.column);
    lines_left_ = panel.template extent<0>() - origin_.row;
  }

  template <class Distribution, class View, class Stage>
  TILEGEMM_DEVICE void copy_next(const View& panel, const Stage& stage) {
    constexpr int kVector =
        smaller(vector_size<Distribution, View>(), vector_size<Distribution, Stage>());
    const auto to =
        stage.template view<alignof(T)>(stage.layout(origin_.row, origin_.column), stage.layout);
    TILEGEMM_UNROLL
    for (int first = 0; first < Distribution::kRegisters; first += kVector) {
      const Coordinate step = Distribution::step(first);
      int valid = step.row < lines_left_ ? kVector : 0;
      if (kRunAxis<Distribution> == 0 && valid) valid = smaller(kVector, lines_left_ - step.row);
      arch::copy_async<kVector * sizeof(T)>(&to(step.row, step.column),
                                            next_ + panel.layout(step.row, step.column),
                                            valid * int{sizeof(T)});
    }
    next_ += panel.layout(0, Distribution::kColumns);
  }

 private:
  const T* next_;
  Coordinate origin_;
  int lines_left_;
};

// The operands of a pair, or a single one, as one operand.
template <class One, int kCount>
struct Several {
  using Tile = typename One::Tile[kCount];
  using Fragment = typename One::Fragment[kCount];

  Array<One, kCount> each;

  TILEGEMM_DEVICE void fetch(int64_t k_tile, Tile& tiles) const {
    TILEGEMM_UNROLL
    for (int i = 0; i < kCount; ++i) each[i].fetch(k_tile, tiles[i]);
  }

  TILEGEMM_DEVICE void fetch_next(Tile& tiles) {
    TILEGEMM_UNROLL
    for (int i = 0; i < kCount; ++i) each[i].fetch_next(tiles[i]);
  }

  static TILEGEMM_DEVICE void read(Fragment& fragments, Tile& tiles, int step) {
    TILEGEMM_UNROLL
    for (int i = 0; i < kCount; ++i) One::read(fragments[i], tiles[i], step);
  }
};

// The block's one work item, if it has one. Only groups need global memory to find it.
template <class Config>
TILEGEMM_DEVICE bool find_item(const Launch& launch, WorkItem& item) {
  if (launch.groups.axis != Groups::Axis::kNone) arch::wait_for_prior_kernel();
  return WorkQueue(launch, Config::kBlockM, Config::kBlockN, arch::block_index(), 0).next(item);
}

// Calls multiply(fragment of a, fragment of b, product) for each of the kSteps steps of each tile
// of K. An operand has the types Tile, its part of a stage, and Fragment, and these functions:
//
//   fetch(k_tile, tile)          starts copying any tile
//   fetch_next(tile)             the same for tiles 0, 1 and so on, which are whole along K
//   read(fragment, tile, step)
template <class Config, int kSteps, class A, class OneB, int kProducts, class Multiply>
TILEGEMM_DEVICE void run_pipeline(A a, Array<OneB, kProducts> each_b, const WorkItem& item,
                                  Multiply multiply) {
  using B = Several<OneB, kProducts>;
  B b{each_b};
  constexpr int kStages = Config::kStages;
  static_assert(kSteps % 2 == 0, "the two sets of fragments take turns");
  struct Stage {
    typename A::Tile a;
    typename B::Tile b;
  };
  static_assert(kStages * sizeof(Stage) <= Config::kSharedBytes);
  Stage* stages = reinterpret_cast<Stage*>(arch::shared_memory());

  arch::wait_for_prior_kernel();  // All the set-up so far ran beside it.
  arch::allow_next_kernel();
  if (item.k_end == item.k_begin) return;
  int64_t unfetched = static_cast<uint64_t>(item.k_end - item.k_begin - 1) / Config::kBlockK;
  a.fetch(unfetched, stages[0].a);
  b.fetch(unfetched, stages[0].b);
  arch::commit_copies();
  TILEGEMM_NO_UNROLL
  for (Stage* stage = stages + 1; stage != stages + kStages - 1; ++stage, --unfetched) {
    if (unfetched > 0) a.fetch_next(stage->a), b.fetch_next(stage->b);
    arch::commit_copies();  // Even an empty group, so that the waits can count.
  }
  arch::wait_for_copies<kStages - 2>();
  arch::sync_block();

  typename A::Fragment a_fragments[2];
  typename B::Fragment b_fragments[2];
  int reading = 0;
  int vacant = kStages - 1;
  A::read(a_fragments[0], stages[reading].a, 0);
  B::read(b_fragments[0], stages[reading].b, 0);

  TILEGEMM_NO_UNROLL
  do {
    TILEGEMM_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (step == kSteps - 1) {
        arch::commit_copies();
        arch::wait_for_copies<kStages - 2>();
        arch::sync_block();
        vacant = reading;
        reading = reading == kStages - 1 ? 0 : reading + 1;
      }
      const int now = step % 2;
      A::read(a_fragments[1 - now], stages[reading].a, (step + 1) % kSteps);
      B::read(b_fragments[1 - now], stages[reading].b, (step + 1) % kSteps);
      if (step == 0 && unfetched > 0) a.fetch_next(stages[vacant].a);
      if (step == kSteps / 2 - 1 && unfetched > 0) b.fetch_next(stages[vacant].b);
      // With a loop here, nvcc no longer unrolls the one around it.
      multiply(a_fragments[now], b_fragments[now][0], 0);
      if constexpr (kProducts == 2) multiply(a_fragments[now], b_fragments[now][1], 1);
    }
  } while (--unfetched > 1 - kStages);
}

}  // namespace tilegemm::detail
