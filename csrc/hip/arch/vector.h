// Registers as the matrix builtins take them.
#pragma once

#include "tile/numeric.h"

namespace tilegemm::detail {

template <class T, int N>
using NativeVector = T __attribute__((ext_vector_type(N)));

template <class To, class From, int N>
TILEGEMM_DEVICE NativeVector<To, N> native(const Array<From, N>& values) {
  return tilegemm::bit_cast<NativeVector<To, N>>(values);
}

template <class T, int N, class Native>
TILEGEMM_DEVICE void assign(Array<T, N>& values, Native result) {
  values = tilegemm::bit_cast<Array<T, N>>(result);
}

}  // namespace tilegemm::detail
