// Registers as the builtins take them.
#pragma once

#include "tile/numeric.h"

namespace tilegemm::detail {

template <class T, int N>
using NativeVector = T __attribute__((ext_vector_type(N)));

// The same bits as a vector of Parts, or as one alone.
template <class Part, class From, int N>
TILEGEMM_DEVICE auto native(const Array<From, N>& values) {
  if constexpr (sizeof(values) == sizeof(Part)) {
    return tilegemm::bit_cast<Part>(values);
  } else {
    return tilegemm::bit_cast<NativeVector<Part, sizeof(values) / sizeof(Part)>>(values);
  }
}

template <class T, int N, class Native>
TILEGEMM_DEVICE void assign(Array<T, N>& values, Native result) {
  values = tilegemm::bit_cast<Array<T, N>>(result);
}

}  // namespace tilegemm::detail
