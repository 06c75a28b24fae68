// Moves tokens to the rows of their experts, and back. A thread owns 16 bytes of one token, so each
// token crosses the bus once, and sums need no atomics.
#include "epilogue/run.h"
#include "launch/built_kernel.h"
#include "passes/passes.h"

namespace tilegemm::detail {
namespace {

template <class Stored, bool kCollects>
struct TokenKernel {
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 4;
  static constexpr int kSharedBytes = 0;
  static constexpr bool kOnTarget = true;
  static constexpr int kRun = 16 / sizeof(Stored);
  using Sum = SumOf<Stored>;

  static TILEGEMM_DEVICE void run(const TokenMove& move) {
    const int64_t runs_per_token = ceil_div(move.width, kRun);
    const int64_t index = arch::block_index() * int64_t{kThreads} + arch::thread_index();
    const int64_t token = index / runs_per_token;
    if (token >= move.count) return;
    const int64_t column = (index - token * runs_per_token) * kRun;
    const int count = smaller<int64_t>(move.width - column, kRun);
    const auto in_row = [&](int64_t row) { return Run<kRun>{row, column, count}; };

    Array<Sum, kRun> values = {};
    if constexpr (!kCollects) values = in_row(token).template read<Stored, Sum>(move.tokens);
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
    if constexpr (kCollects) in_row(token).template write<Stored>(move.tokens, values);
  }
};

template <class Stored>
void launch_as(const TokenMove& move, const Stream& stream) {
  using Spread = TokenKernel<Stored, false>;
  using Collect = TokenKernel<Stored, true>;
  const int64_t blocks =
      ceil_div(move.count * ceil_div(move.width, Spread::kRun), Spread::kThreads);
  move.collects ? launch_kernel<Collect>(blocks, stream, move)
                : launch_kernel<Spread>(blocks, stream, move);
}

}  // namespace

void launch_token_move(const TokenMove& move, const Stream& stream) {
  switch (move.tokens.type) {
    case DType::kFloat16: return launch_as<Half>(move, stream);
    case DType::kBFloat16: return launch_as<BFloat16>(move, stream);
    case DType::kFloat32: return launch_as<float>(move, stream);
    default: return launch_as<double>(move, stream);
  }
}

}  // namespace tilegemm::detail
