// The reductions that a program can end in. Each is its own combiner: folding partial results gives
// the result, so threads, waves, tiles and slices all use one function.
#pragma once

#include "epilogue/math.h"
#include "epilogue/slots.h"

namespace tilegemm::detail {

// What stands in for an element outside the matrix.
template <Reducer kReducer, class T>
TILEGEMM_DEVICE T neutral() {
  if (kReducer == Reducer::kSum || kReducer == Reducer::kMean) return 0;
  return kReducer == Reducer::kAmin ? math::infinity<T>() : -math::infinity<T>();
}

// From the first value to the last. A mean is a sum until the very end.
template <Reducer kReducer, class T, int kCount>
TILEGEMM_DEVICE T fold(const Array<T, kCount>& values) {
  T result = values[0];
  TILEGEMM_UNROLL
  for (int i = 1; i < kCount; ++i) {
    result = kReducer == Reducer::kAmin        ? math::minimum(result, values[i])
             : kReducer == Reducer::kAmax      ? math::maximum(result, values[i])
             : kReducer == Reducer::kLogSumExp ? ::fmax(result, values[i])
                                               : result + values[i];
  }
  if constexpr (kReducer == Reducer::kLogSumExp && kCount > 1) {
    const T shift = transforms::abs(result) == math::infinity<T>() ? 0 : result;
    T sum = 0;
    TILEGEMM_UNROLL
    for (int i = 0; i < kCount; ++i) sum += math::exp(values[i] - shift);
    result = shift + ::log(sum);
  }
  return result;
}

template <Reducer kReducer, class T>
TILEGEMM_DEVICE T fold(T first, T second) {
  return fold<kReducer>(Array<T, 2>{first, second});
}

// The `value` of lane `source`. The whole wave calls it.
template <class T>
TILEGEMM_DEVICE T of_lane(T value, int source) {
  if constexpr (sizeof(T) < 4) {
    return static_cast<T>(arch::shuffle(value, source));
  } else {
    auto words = bit_cast<Array<uint32_t, sizeof(T) / 4>>(value);
    TILEGEMM_UNROLL
    for (int i = 0; i < words.kSize; ++i) words[i] = arch::shuffle(words[i], source);
    return bit_cast<T>(words);
  }
}

// Of the lane whose index differs from `lane` in the bits of `mask`.
template <class T>
TILEGEMM_DEVICE T exchange(T value, int lane, int mask) {
  return of_lane(value, lane ^ mask);
}

// Over each kLanes neighbouring lanes. The whole wave calls it.
template <Reducer kReducer, int kLanes, class T>
TILEGEMM_DEVICE T fold_lanes(T value, int lane) {
  TILEGEMM_UNROLL
  for (int mask = 1; mask < kLanes; mask *= 2) {
    value = fold<kReducer>(value, exchange(value, lane, mask));
  }
  return value;
}

}  // namespace tilegemm::detail
