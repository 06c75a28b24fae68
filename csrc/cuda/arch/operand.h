// Loads an mma.sync operand with ldmatrix, taking the addresses from the operand's distribution.
#pragma once

#include <type_traits>

#include "cuda/arch/ldmatrix.h"
#include "tile/copy.h"

namespace tilegemm::detail {

// Whether each 32-bit register of the wave is an 8-row matrix as ldmatrix delivers it.
template <class Distribution, int kPerWord>
TILEGEMM_HOST_DEVICE constexpr bool is_made_of_matrices() {
  bool fits =
      Distribution::kRegisters % (2 * kPerWord) == 0 && Distribution::kColumnRun % kPerWord == 0;
  for (int lane = 0; lane < 32; ++lane) {
    const Coordinate origin = Distribution::origin(thread_at(lane, 32));
    fits &= origin.row == lane / 4 && origin.column == lane % 4 * kPerWord;
  }
  return fits;
}

template <class T, class Distribution, class View>
TILEGEMM_HOST_DEVICE constexpr bool fits_ldmatrix() {
  using Layout = typename View::Layout;
  if constexpr (!std::is_same_v<T, typename View::Element> || sizeof(T) > 4) {
    return false;
  } else {
    const int contiguous = Layout::static_stride(1) == 1 ? 1 : 0;
    return View::kSpace == Space::kShared && View::Swizzle::kChunkBytes >= 16 &&
           Layout::static_stride(contiguous) == 1 && (contiguous == 1 || sizeof(T) == 2) &&
           alignment_along<View>(1 - contiguous, 1, View::kAlignment) >= 16 &&
           Layout::static_extent(0) >= Distribution::kRows &&
           Layout::static_extent(1) >= Distribution::kColumns &&
           is_made_of_matrices<Distribution, 4 / sizeof(T)>();
  }
}

template <class T, class Distribution, class View>
TILEGEMM_DEVICE void load_by_ldmatrix(RegisterTile<T, Distribution>& operand, const View& source) {
  constexpr bool kTranspose = View::Layout::static_stride(1) != 1;
  constexpr int kPerWord = 4 / sizeof(T);
  constexpr int kMatrices = Distribution::kRegisters % (4 * kPerWord) == 0 ? 4 : 2;

  // A matrix starts where lane 0 has its first element.
  const ThreadIndex who = this_thread();
  const Coordinate start = Distribution::coordinate({who.thread - who.lane, who.wave, 0},
                                                    who.lane / 8 % kMatrices * kPerWord) +
                           (kTranspose ? Coordinate{0, who.lane % 8} : Coordinate{who.lane % 8, 0});
  const auto mine = source.template view<16>(source.layout(start.row, start.column), source.layout);
  TILEGEMM_UNROLL
  for (int first = 0; first < Distribution::kRegisters; first += kMatrices * kPerWord) {
    const Coordinate step = Distribution::step(first);
    const auto words = arch::ldmatrix<kMatrices, kTranspose>(&mine(step.row, step.column));
    __builtin_memcpy(&operand[first], &words, sizeof(words));
  }
}

}  // namespace tilegemm::detail
