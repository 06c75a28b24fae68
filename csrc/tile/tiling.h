// An atom repeated over a block's tile: which thread holds which part of A, B and C.
#pragma once

#include "tile/copy.h"
#include "tile/gemm.h"

#if defined(TILEGEMM_HIP)
#include "hip/arch/atoms.h"
#else
#include "cuda/arch/atoms.h"
#include "cuda/arch/operand.h"
#endif

namespace tilegemm {

// A kM x kN tile of C over kUnitsM x kUnitsN units: waves, or single threads for an Fma atom.
// Neighbouring atoms go to neighbouring units. The tile is rounded up to whole rounds of them.
template <class AtomType, int kM, int kN, int kUnitsM, int kUnitsN>
struct Tiling {
  using Atom = AtomType;
  static constexpr int kThreads = kUnitsM * kUnitsN * Atom::kLanes;
  static constexpr int kRepeatsM = (kM - 1) / (kUnitsM * Atom::kM) + 1;
  static constexpr int kRepeatsN = (kN - 1) / (kUnitsN * Atom::kN) + 1;
  static_assert(kThreads <= 1024, "a block has at most 1024 threads: use fewer waves");

 private:
  using AtomA = typename Atom::DistributionA;
  using AtomB = typename Atom::DistributionB;
  using AtomC = typename Atom::DistributionC;
  static constexpr Owner kUnit = Atom::kLanes == 1 ? Owner::kThread : Owner::kWave;

  template <class AtomAxis, int kRegisterStride>
  using AlongM = typename AtomAxis::template Inside<Register<kRepeatsM, kRegisterStride>,
                                                    Factor<kUnit, kUnitsM, kUnitsN>>;
  template <class AtomAxis, int kRegisterStride>
  using AlongN = typename AtomAxis::template Inside<Register<kRepeatsN, kRegisterStride>,
                                                    Factor<kUnit, kUnitsN, 1>>;

 public:
  // A and B hold one atom's depth of K. The waves of a row share A, those of a column B.
  using DistributionA =
      Distribution<AlongM<typename AtomA::Rows, AtomA::kRegisters>, typename AtomA::Columns>;
  using DistributionB =
      Distribution<AlongN<typename AtomB::Rows, AtomB::kRegisters>, typename AtomB::Columns>;
  using DistributionC =
      Distribution<AlongM<typename AtomC::Rows, AtomC::kRegisters>,
                   AlongN<typename AtomC::Columns, AtomC::kRegisters * kRepeatsM>>;

  using A = RegisterTile<typename Atom::A, DistributionA>;
  using B = RegisterTile<typename Atom::B, DistributionB>;
  using C = RegisterTile<typename Atom::C, DistributionC>;

  static TILEGEMM_DEVICE void multiply_add(C& c, const A& a, const B& b) {
    gemm<Atom>(reshape<AtomA::kRegisters, kRepeatsM>(a), reshape<AtomB::kRegisters, kRepeatsN>(b),
               reshape<AtomC::kRegisters, kRepeatsM, kRepeatsN>(c));
  }
};

// load(), by the vendor's instruction for matrix operands where that fits. The whole wave calls it.
template <class T, class Distribution, class View>
TILEGEMM_DEVICE void load_operand(RegisterTile<T, Distribution>& operand, const View& source) {
#if defined(TILEGEMM_HIP)
  load(operand, source);
#else
  if constexpr (detail::fits_ldmatrix<T, Distribution, View>()) {
    detail::load_by_ldmatrix(operand, source);
  } else {
    load(operand, source);
  }
#endif
}

}  // namespace tilegemm
