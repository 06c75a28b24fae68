// The contract between a program, which is arithmetic alone, and a kernel.
//
// A kernel hands the program a subtile: a few results of one thread. Only the subtile knows about
// lanes, addresses and edges. There are two, RunSubtile and the wgmma kernel's SlabSubtile:
//
//   subtile.epilogue                        the slots
//   subtile.blank                           the rows lie past the last group, and must become zero
//   subtile.sums(Value{}, product)          an Array of that product's sums
//   subtile.read(slot, values, combine)     values[i] = combine(values[i], the input's element)
//   subtile.write(slot, values)             rounds and stores
//   subtile.reduce(Output<index>{}, values)
#pragma once

#include "epilogue/element_types.h"
#include "epilogue/slots.h"

namespace tilegemm::detail {

// `Stored` is a type, or UsualTypes or AllTypes for one that only the run knows. A staged input is
// one that a kernel may bring to shared memory ahead of time.
template <class Stored, Form kForm, bool kStaged = false>
struct Slot {
  int index;
};

template <int kIndex>
struct Output {};

// How many of `slots`, which has a bit for each, come before `slot`.
constexpr int place_among(uint32_t slots, int slot = kInputSlots) {
  int count = 0;
  TILEGEMM_UNROLL
  for (int earlier = 0; earlier < kInputSlots; ++earlier)
    count += earlier < slot && slots >> earlier & 1;
  return count;
}

// A program derives from this, overrides what differs, and adds run(subtile).
struct ProgramBase {
  using Value = float;  // Of its reductions.
  static constexpr int kProducts = 1;
  // These three have a bit for each slot. Vectors are read as 32-bit values. Matrices are aligned,
  // and each subtile reads them once, in order. They are 16-bit, but for the wide ones.
  static constexpr uint32_t kStagedVectors = 0;
  static constexpr uint32_t kStagedMatrices = 0;
  static constexpr uint32_t kWideMatrices = 0;
  static constexpr bool kQuantizes = false;  // Some outputs are e4m3, with block scales.
  static constexpr int kRun = 0;  // The length of its aligned runs, or 0 for the kernel's choice.
  static constexpr bool kHasAnyOrder = false;  // Its outputs may be column-major.
  static constexpr bool kHasGroups = false;    // Of rows, if it writes aligned outputs.
  static constexpr bool kIsShort = false;      // A kernel may unroll it over a whole tile.

  static constexpr Reduction reduction(int) { return {}; }
};

template <class Program>
constexpr bool reduces(bool of_columns) {
  for (int slot = 0; slot < kOutputSlots; ++slot) {
    const Reduction reduction = Program::reduction(slot);
    if (reduction.reducer != Reducer::kNone && reduction.of_columns == of_columns) return true;
  }
  return false;
}

// Calls visit(Output<index>{}) for each of the program's reductions of that direction.
template <class Program, bool kOfColumns, int kIndex = 0, class Visit>
TILEGEMM_DEVICE void for_each_reduction([[maybe_unused]] Visit visit) {
  if constexpr (kIndex < kOutputSlots) {
    constexpr Reduction kReduction = Program::reduction(kIndex);
    if constexpr (kReduction.reducer != Reducer::kNone && kReduction.of_columns == kOfColumns) {
      visit(Output<kIndex>{});
    }
    for_each_reduction<Program, kOfColumns, kIndex + 1>(visit);
  }
}

template <class Value, class Subtile, class Slot>
TILEGEMM_DEVICE auto load(Subtile& subtile, Slot slot) {
  Array<Value, Subtile::kCount> values = {};
  subtile.read(slot, values, [](Value, Value element) { return element; });
  return values;
}

template <class Value>
TILEGEMM_DEVICE Value value_of(const Scalar& scalar) {
  if constexpr (kIsComplex<Value>) {
    return convert<Value>(Complex<double>{scalar.real, scalar.imaginary});
  } else if constexpr (std::is_integral_v<Value>) {
    return static_cast<Value>(scalar.integer);
  } else {
    return static_cast<Value>(scalar.real);
  }
}

}  // namespace tilegemm::detail
