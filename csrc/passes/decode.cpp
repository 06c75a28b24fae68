// Writes out the values of a 4-bit weight, for a kernel that can't decode them itself.
#include "epilogue/run.h"
#include "launch/built_kernel.h"
#include "passes/passes.h"

namespace tilegemm::detail {
namespace {

struct DecodeParams {
  Decode job;
  Divisor blocks_across, blocks_down, inner;
};

// A thread takes a word of codes from each of a few lines, so that its neighbours store together.
struct DecodeKernel {
  static constexpr int kRun = 8, kAcross = 32, kLinesEach = 4;
  static constexpr int kThreads = 256;
  static constexpr int kLines = kThreads / kAcross * kLinesEach;
  static constexpr int kMinBlocks = 4;
  static constexpr int kSharedBytes = sizeof(Encoding::table);
  static constexpr bool kOnTarget = true;

  static TILEGEMM_DEVICE void run(const DecodeParams& params) {
    const Decode& job = params.job;
    const int thread = arch::thread_index();
    float* const table = reinterpret_cast<float*>(arch::shared_memory());  // A bank for each code.
    if (thread < kCodes) table[thread] = job.encoding.table[thread];
    arch::sync_block();

    const uint32_t block = arch::block_index(), strip = block / params.blocks_across;
    const uint32_t matrix = strip / params.blocks_down, outer = matrix / params.inner;
    Run<kRun> run{
        .row =
            int64_t{strip - matrix * params.blocks_down} * kLines + thread / kAcross * kLinesEach,
        .column =
            (int64_t{block - strip * params.blocks_across} * kAcross + thread % kAcross) * kRun,
        .outer = outer,
        .inner = matrix - outer * params.inner};
    if (run.column >= job.length || run.row >= job.lines) return;

    uint32_t words[kLinesEach];
    const auto line = [&](int i) { return smaller(run.row + i, job.lines - 1); };
    TILEGEMM_UNROLL
    for (int i = 0; i < kLinesEach; ++i) {
      const Run<kRun / 2> bytes{line(i), run.column / 2, kRun / 2, false, run.outer, run.inner};
      words[i] = bit_cast<uint32_t>(bytes.read<uint8_t, uint8_t>(job.codes));
    }
    LoadedScales<kLinesEach> loaded;
    loaded.load(job.scales,
                [&](int i) { return scale_address(job.scales, run, line(i), run.column); });
    const auto scales = loaded.values(job.scales);
    TILEGEMM_UNROLL
    for (int i = 0; i < kLinesEach; ++i, ++run.row) {
      if (run.row >= job.lines) return;
      uint32_t word = words[i];
      if (job.encoding.high_first) word = (word & 0x0f0f0f0f) << 4 | (word >> 4 & 0x0f0f0f0f);
      Array<float, kRun> values;
      TILEGEMM_UNROLL
      for (int j = 0; j < kRun; ++j) values[j] = table[word >> 4 * j & 15] * scales[i];
      with_type<float, UsualTypes>(job.target.type, [&]<class T>(T) TILEGEMM_INLINE_LAMBDA {
        run.write<T>(job.target, values);
      });
    }
  }
};

}  // namespace

void launch_decode(const Decode& job, const Stream& stream) {
  const uint32_t across = ceil_div(job.length, DecodeKernel::kAcross * DecodeKernel::kRun),
                 down = ceil_div(job.lines, DecodeKernel::kLines);
  launch_kernel<DecodeKernel>(job.batch.count() * down * across, stream,
                              DecodeParams{job, across, down, uint32_t(job.batch.inner)});
}

}  // namespace tilegemm::detail
