// Prints tensors, from a kernel or from the host. In a kernel, let one thread call it.
#pragma once

#include <cstdio>

#include "tile/arch.h"
#include "tile/tensor.h"

namespace tilegemm {

namespace detail {

template <class T>
TILEGEMM_HOST_DEVICE void print_element(T value) {
  if constexpr (kIsComplex<T>) {
    printf(" %8.4g%+.4gi", static_cast<double>(value.real), static_cast<double>(value.imaginary));
  } else if constexpr (std::is_integral_v<T>) {
    printf(" %8lld", static_cast<long long>(value));
  } else {
    printf(" %8.4g", convert<double>(value));
  }
}

}  // namespace detail

// Each axis as extent:stride, such as (2:3, 3:1).
template <class First, class... Rest>
TILEGEMM_HOST_DEVICE void print(const Layout<First, Rest...>& layout, const char* opening = "(") {
  printf("%s%lld:%lld", opening, static_cast<long long>(layout.first.extent),
         static_cast<long long>(layout.first.stride));
  if constexpr (sizeof...(Rest) > 0) {
    print(layout.rest, ", ");
  } else {
    printf(")\n");
  }
}

namespace detail {

template <class View>
TILEGEMM_HOST_DEVICE void print_rows(const View& tensor) {
  for (int64_t i = 0; i < tensor.template extent<0>(); ++i) {
    if constexpr (View::kRank == 1) {
      print_element(tensor(i));
    } else {
      print_rows(slice(tensor, i));
    }
  }
  if (View::kRank != 2) printf("\n");
}

}  // namespace detail

// The layout, and then the elements, a line for each row.
template <class T, class Layout, int kAlignment, Space kSpace, class Swizzle>
TILEGEMM_HOST_DEVICE void print(const Tensor<T, Layout, kAlignment, kSpace, Swizzle>& tensor) {
  print(tensor.layout);
  detail::print_rows(tensor);
}

template <class T, int... kExtents>
TILEGEMM_HOST_DEVICE void print(const Registers<T, kExtents...>& registers) {
  print(reshape<kExtents...>(registers));
}

// A thread's elements, by register. Those outside the matrix show as dots.
template <class Distribution, class View>
TILEGEMM_HOST_DEVICE void print(const Partition<Distribution, View>& mine) {
  for (int i = 0; i < Distribution::kRegisters; ++i) {
    if (mine.contains(i)) {
      detail::print_element(mine(i));
    } else {
      printf(" %8s", ".");
    }
  }
  printf("\n");
}

}  // namespace tilegemm
