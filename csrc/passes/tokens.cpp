// Moves tokens to the rows of their experts and back, and adds them to the rows of their labels.
// A thread owns a few columns of one token or one row, so no sum needs atomics.
#include "epilogue/run.h"
#include "launch/built_kernel.h"
#include "passes/passes.h"

namespace tilegemm::detail {
namespace {

// One thread for each run of a count x width matrix.
template <int kRun>
struct OverRuns {
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 2;
  static constexpr int kSharedBytes = 0;
  static constexpr bool kOnTarget = true;

  static int64_t blocks(int64_t count, int64_t width) {
    return ceil_div(count * ceil_div(width, kRun), kThreads);
  }

  static TILEGEMM_DEVICE Run<kRun> own_run(int64_t width) {
    const int64_t runs_per_row = ceil_div(width, kRun);
    const int64_t index = arch::block_index() * int64_t{kThreads} + arch::thread_index();
    const int64_t row = index / runs_per_row, column = (index - row * runs_per_row) * kRun;
    return {row, column, int(smaller<int64_t>(width - column, kRun))};
  }
};

template <class Stored, bool kCollects, int kRun = 16 / sizeof(Stored)>
struct MoveKernel : OverRuns<kRun> {
  using Sum = SumOf<Stored>;

  static TILEGEMM_DEVICE void run(const TokenMove& move) {
    const Run<kRun> own = OverRuns<kRun>::own_run(move.width);
    const int64_t token = own.row;
    if (token >= move.count) return;
    const auto in_row = [&](int64_t row) { return Run<kRun>{row, own.column, own.count}; };

    Array<Sum, kRun> values = {};
    if constexpr (!kCollects) values = own.template read<Stored, Sum>(move.tokens);
    for (int64_t choice = 0; choice < move.choices; ++choice) {
      const int64_t row = move.row_of_choice[token * move.choices + choice];
      if (row < 0 || row >= move.count * move.choices) continue;
      if constexpr (kCollects) {
        const auto term = in_row(row).template read<Stored, Sum>(move.rows);
        TILEGEMM_UNROLL
        for (int i = 0; i < kRun; ++i) values[i] += term[i];
      } else {
        in_row(row).template write<Stored>(move.rows, values);
      }
    }
    if constexpr (kCollects) own.template write<Stored>(move.tokens, values);
  }
};

// The thread at the first token of a key adds them all. A common word has hundreds of tokens, so
// it loads several at a time.
template <class Stored, int kRun>
struct SumKernel : OverRuns<kRun> {
  static constexpr int kLoadsInFlight = 4;
  using Sum = SumOf<Stored>;

  static TILEGEMM_DEVICE void run(const TokenSum& job) {
    const Run<kRun> own = OverRuns<kRun>::own_run(job.width);
    if (own.row >= job.count) return;
    const int32_t key = job.sorted_keys[own.row];
    if (key < 0 || key >= job.row_count) return;
    if (own.row > 0 && job.sorted_keys[own.row - 1] == key) return;
    const auto has_key = [&](int64_t at) { return at < job.count && job.sorted_keys[at] == key; };

    const Run<kRun> target{key, own.column};
    Array<Sum, kRun> total = target.template read<Sum, Sum, true>(job.rows);
    for (int64_t at = own.row; has_key(at); at += kLoadsInFlight) {
      Array<Sum, kRun> terms[kLoadsInFlight];
      Sum factors[kLoadsInFlight];
      TILEGEMM_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {  // With no branch, which would hold back the next.
        const int64_t token = job.order[has_key(at + i) ? at + i : at];
        terms[i] = Run<kRun>{token, own.column}.template read<Stored, Sum, true>(job.tokens);
        factors[i] = static_cast<const Sum*>(job.factors)[token];
      }
      TILEGEMM_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const bool counts = has_key(at + i);
        TILEGEMM_UNROLL
        for (int j = 0; j < kRun; ++j) total[j] += counts ? factors[i] * terms[i][j] : 0;
      }
    }
    target.template write<Sum, true>(job.rows, total);
  }
};

template <class Kernel, class Job>
void launch_over(const Job& job, const Stream& stream) {
  launch_kernel<Kernel>(Kernel::blocks(job.count, job.width), stream, job);
}

template <class Stored>
void launch_as(const TokenMove& move, const Stream& stream) {
  move.collects ? launch_over<MoveKernel<Stored, true>>(move, stream)
                : launch_over<MoveKernel<Stored, false>>(move, stream);
}

template <class Stored>
void launch_as(const TokenSum& sum, const Stream& stream) {
  constexpr int kRun = 16 / sizeof(SumOf<Stored>);
  smaller(whole_run(sum.tokens, sum.width), whole_run(sum.rows, sum.width)) >= kRun
      ? launch_over<SumKernel<Stored, kRun>>(sum, stream)
      : launch_over<SumKernel<Stored, 1>>(sum, stream);
}

template <class Job>
void launch_by_type(const Job& job, const Stream& stream) {
  switch (job.tokens.type) {
    case DType::kFloat16: return launch_as<Half>(job, stream);
    case DType::kBFloat16: return launch_as<BFloat16>(job, stream);
    case DType::kFloat32: return launch_as<float>(job, stream);
    default: return launch_as<double>(job, stream);
  }
}

}  // namespace

void launch_token_move(const TokenMove& move, const Stream& stream) {
  launch_by_type(move, stream);
}
void launch_token_sum(const TokenSum& sum, const Stream& stream) { launch_by_type(sum, stream); }

}  // namespace tilegemm::detail
