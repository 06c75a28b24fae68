// ATen's entries that end in a matrix product, and their arguments as one of our calls.
#pragma once

#include <vector>

#include "torch/check.h"

namespace tilegemm::detail {

struct AtenEntry {
  enum class Kind : uint8_t {
    kMatrices,
    kBatches,
    kMatrixByVector,
    kVectors,
    kConjugateVectors,
    kIntegers,
    kScaled,
    kScaledByRecipe,
    kGrouped,
    kScaledGrouped,
    kFourBit,  // bitsandbytes' own.
  };

  c10::OperatorHandle op;
  Kind kind;
  int argument_count;
  // Positions among the arguments, or -1. With a beta, the operands follow the addend.
  int beta, alpha, bias, out_dtype, use_gelu, destination;

  // Whether ATen accepts calls of this entry that `read_aten_call` doesn't.
  bool has_foreign_forms() const { return kind >= Kind::kScaled; }
  bool is_scaled() const { return kind == Kind::kScaled || kind == Kind::kScaledByRecipe; }
};

// Those that the running torch has.
const std::vector<AtenEntry>& aten_entries();

// Null until bitsandbytes has been imported.
const AtenEntry* bitsandbytes_entry();

// Python says what bitsandbytes calls each of its tables. These are their encodings, by that name,
// without and with nested scales.
void name_four_bit_format(const std::string& name, const std::string& encodings);

struct AtenCall {
  Call call;
  Outline outline;
  at::DimVector sizes;    // Of the result.
  at::DimVector strides;  // Those that ATen gives a new result.
  Tensor destination;     // `out`, or `self` of an entry that works in place.
};

// Nothing unless ATen surely accepts the call, and there is something to multiply. Reads nothing
// but sizes, strides, types and alignment.
std::optional<AtenCall> read_aten_call(const AtenEntry&, const c10::IValue* arguments);

}  // namespace tilegemm::detail
