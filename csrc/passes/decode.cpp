// Writes out the values of a 4-bit weight, for a kernel that can't decode them itself.
#include "epilogue/run.h"
#include "epilogue/slots.h"
#include "kernels/schedule.h"
#include "launch/built_kernel.h"
#include "passes/passes.h"

namespace tilegemm::detail {
namespace {

struct DecodeParams {
  Decode job;
  Divisor blocks_across, blocks_down, inner;
};

// A thread takes a word of codes from each of a few lines, so that its neighbours store together.
// If it is regular, each of those takes one access.
template <bool kRegular>
struct DecodeKernel {
  static constexpr int kRun = 8, kAcross = 32, kLinesEach = 2;
  static constexpr int kThreads = 256;
  static constexpr int kLines = kThreads / kAcross * kLinesEach;
  static constexpr int kMinBlocks = kRegular ? 6 : 4;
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

    const int lines = smaller<int64_t>(kLinesEach, job.lines - run.row);
    Run<kRun / 2> bytes{run.row, run.column / 2, kRun / 2, false, run.outer, run.inner};
    uint32_t words[kLinesEach] = {};
    TILEGEMM_UNROLL
    for (int i = 0; i < kLinesEach; bytes.rows_on = ++i) {
      if (i < lines)
        words[i] = bit_cast<uint32_t>(bytes.read<uint8_t, uint8_t, kRegular>(job.codes));
    }
    const char* const first_scale = scale_address(job.scales, run, run.row, run.column);
    const int64_t pitch = job.scales.matrix.row_stride * size_of(job.scales.matrix.type);
    LoadedScales<kLinesEach> loaded;
    loaded.load(job.scales, [&](int i) { return i < lines ? first_scale + i * pitch : nullptr; });
    const auto scales = loaded.values(job.scales);

    with_type<float, UsualTypes>(job.target.type, [&]<class T>(T) TILEGEMM_INLINE_LAMBDA {
      TILEGEMM_UNROLL
      for (int i = 0; i < kLinesEach; run.rows_on = ++i) {
        uint32_t word = words[i];
        if (job.encoding.high_first) word = (word & 0x0f0f0f0f) << 4 | (word >> 4 & 0x0f0f0f0f);
        Array<float, kRun> values;
        TILEGEMM_UNROLL
        for (int j = 0; j < kRun; ++j) values[j] = table[word >> 4 * j & 15] * scales[i];
        if (i < lines) run.template write<T, kRegular>(job.target, values);
      }
    });
  }
};

template <class Kernel>
void launch_with(const Decode& job, const Stream& stream) {
  const uint32_t across = ceil_div(job.length, Kernel::kAcross * Kernel::kRun),
                 down = ceil_div(job.lines, Kernel::kLines);
  launch_kernel<Kernel>(job.batch.count() * down * across, stream,
                        DecodeParams{job, across, down, uint32_t(job.batch.inner)});
}

}  // namespace

void launch_decode(const Decode& job, const Stream& stream) {
  constexpr int kRun = DecodeKernel<true>::kRun;
  whole_run(job.codes, job.length / 2) >= kRun / 2 && whole_run(job.target, job.length) >= kRun
      ? launch_with<DecodeKernel<true>>(job, stream)
      : launch_with<DecodeKernel<false>>(job, stream);
}

}  // namespace tilegemm::detail
