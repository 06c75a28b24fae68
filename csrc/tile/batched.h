// Many small products at once: a block's threads spread over the batch, the rows and the columns.
//
// a is (batch, M, K), b is (batch, N, K) and c is (batch, M, N), in any memory and with any
// strides: transpose() any of them, and give a batch the stride 0 to share one matrix.
#pragma once

#include <utility>

#include "tile/gemm.h"

namespace tilegemm {

// How many threads lie along each axis. Those of the block beyond their product have no work.
struct Spread {
  int matrices;
  int rows;
  int columns;
};

// A thread's kMatrices x kRows x kColumns results. Its columns are neighbours, for vector stores;
// its rows and matrices take turns with those of other threads.
template <int kMatrices, int kRows, int kColumns>
class BatchShare {
 public:
  TILEGEMM_HOST_DEVICE BatchShare(Spread spread, int thread) : spread_(spread) {
    const unsigned line = static_cast<unsigned>(thread) / spread.columns;
    column_ = (thread - line * spread.columns) * kColumns;
    matrix_ = line / spread.rows;
    row_ = line - matrix_ * spread.rows;
  }

  TILEGEMM_HOST_DEVICE bool has_work() const { return matrix_ < spread_.matrices; }
  TILEGEMM_HOST_DEVICE int matrix(int v) const { return matrix_ + v * spread_.matrices; }
  TILEGEMM_HOST_DEVICE int row(int i) const { return row_ + i * spread_.rows; }
  TILEGEMM_HOST_DEVICE int column(int j) const { return column_ + j; }

  // The same place in a later part of the problem.
  TILEGEMM_HOST_DEVICE BatchShare moved(int matrices, int rows, int columns) const {
    BatchShare share = *this;
    share.matrix_ += matrices, share.row_ += rows, share.column_ += columns;
    return share;
  }

 private:
  Spread spread_;
  int matrix_, row_, column_;
};

namespace detail {

// Past an edge a thread repeats the last element. That needs no masks, and no neutral value of a
// custom step; the results are never stored.
template <class Extent>
TILEGEMM_HOST_DEVICE unsigned clamped(unsigned index, Extent extent) {
  const auto last = static_cast<unsigned>(extent - 1);
  return index < last ? index : last;
}

// A thread's rows of one operand, each as a vector that moves along K.
template <class View, int kMatrices, int kLines>
struct RowReader {
  using Row = decltype(slice(slice(std::declval<View>(), 0), 0));
  Row rows[kMatrices * kLines];

  template <class Share, class Line>
  TILEGEMM_DEVICE RowReader(const View& batch, const Share& share, Line line) {
    TILEGEMM_UNROLL
    for (int i = 0; i < kMatrices * kLines; ++i) {
      const unsigned matrix = clamped(share.matrix(i % kMatrices), batch.template extent<0>());
      rows[i] =
          slice(slice(batch, matrix), clamped(line(i / kMatrices), batch.template extent<1>()));
    }
  }

  TILEGEMM_DEVICE auto next() {
    Registers<typename View::Element, kMatrices, kLines> values;
    TILEGEMM_UNROLL
    for (int i = 0; i < kMatrices * kLines; ++i) {
      values[i] = rows[i](0);
      rows[i] =
          rows[i].template view<Row::kAlignment>(rows[i].template stride<0>(), rows[i].layout);
    }
    return values;
  }
};

template <class A, class B>
TILEGEMM_HOST_DEVICE constexpr void check_batches() {
  static_assert(A::kRank == 3 && B::kRank == 3,
                "batched_gemm takes a as (batch, M, K) and b as (batch, N, K)");
  static_assert(may_be_equal(static_extent<A>(2), static_extent<B>(2)),
                "a and b must agree on K, their last axis: transpose() a b of (batch, K, N)");
}

}  // namespace detail

// sums = Step{}(a, b, sums) along K, for one thread's share. The batch, M and N are not empty.
template <class Step = MultiplyAdd, int kMatrices, int kRows, int kColumns, class A, class B,
          class T>
TILEGEMM_DEVICE void batched_gemm(const BatchShare<kMatrices, kRows, kColumns>& share, const A& a,
                                  const B& b, Registers<T, kMatrices, kRows, kColumns>& sums) {
  detail::check_batches<A, B>();
  detail::RowReader<A, kMatrices, kRows> a_rows(a, share, [&](int i) { return share.row(i); });
  detail::RowReader<B, kMatrices, kColumns> b_rows(b, share,
                                                   [&](int j) { return share.column(j); });
  TILEGEMM_NO_UNROLL
  for (auto left = +a.template extent<2>(); left > 0; --left) {
    gemm<Fma<T, Step>>(a_rows.next(), b_rows.next(), sums);
  }
}

// c = Step{}(a, b, c) along K, by the whole block, which passes over c as often as it needs to.
template <int kMatrices, int kRows, int kColumns, class Step = MultiplyAdd, class A, class B,
          class C>
TILEGEMM_DEVICE void batched_gemm(Spread spread, const A& a, const B& b, const C& c) {
  static_assert(C::kRank == 3, "batched_gemm takes c as (batch, M, N)");
  static_assert(detail::may_be_equal(detail::static_extent<A>(1), detail::static_extent<C>(1)) &&
                    detail::may_be_equal(detail::static_extent<B>(1), detail::static_extent<C>(2)),
                "c must be (batch, M, N), where a has M rows and b has N");
  using Sum = SumOf<typename C::Element>;
  const BatchShare<kMatrices, kRows, kColumns> first(spread, arch::thread_index());
  if (!first.has_work()) return;

  const int matrices = c.template extent<0>();
  const int rows = c.template extent<1>();
  const int columns = c.template extent<2>();
  for (int matrix = 0; matrix < matrices; matrix += kMatrices * spread.matrices) {
    for (int row = 0; row < rows; row += kRows * spread.rows) {
      for (int column = 0; column < columns; column += kColumns * spread.columns) {
        const auto share = first.moved(matrix, row, column);
        Registers<Sum, kMatrices, kRows, kColumns> sums = {};
        const auto for_each_result = [&](auto visit) TILEGEMM_INLINE_LAMBDA {
          TILEGEMM_UNROLL
          for (int index = 0; index < kMatrices * kRows * kColumns; ++index) {
            const int v = share.matrix(index % kMatrices);
            const int i = share.row(index / kMatrices % kRows);
            const int j = share.column(index / (kMatrices * kRows));
            if (v < matrices && i < rows && j < columns) visit(c(v, i, j), sums[index]);
          }
        };
        for_each_result([](auto& stored, Sum& sum) { sum = convert<Sum>(stored); });
        batched_gemm<Step>(share, a, b, sums);
        for_each_result([](auto& stored, Sum& sum) { stored = convert<typename C::Element>(sum); });
      }
    }
  }
}

}  // namespace tilegemm
