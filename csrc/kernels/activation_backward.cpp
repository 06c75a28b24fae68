// Multiplies a gradient by an activation's derivative, and sums the result's columns for the bias,
// in one pass over memory.
//
// A block takes a strip of columns over a band of rows. The bands' sums are left to the reduce
// kernel, so every addition has a fixed order and the bits repeat.
#include "kernels/runtime.h"
#include "plan/passes.h"
#include "tile/copy.h"
#include "tile/transforms.h"

namespace tilegemm::detail {
namespace {

namespace derivatives {

TILEGEMM_DEVICE float tanh(float x) {
  const float value = transforms::tanh(x);
  return 1 - value * value;
}

TILEGEMM_DEVICE float sigmoid(float x) {
  const float value = transforms::sigmoid(x);
  return value * (1 - value);
}

TILEGEMM_DEVICE float silu(float x) {
  const float gate = transforms::sigmoid(x);
  return gate * (1 + x * (1 - gate));
}

// Phi(x) + x phi(x), for the normal distribution Phi and its density phi.
TILEGEMM_DEVICE float gelu(float x) {
  constexpr float kRootHalf = 0.70710678f, kHalfLog2E = 0.72134752f, kPeakDensity = 0.39894228f;
  const float density = kPeakDensity * arch::fast_exp2(-kHalfLog2E * x * x);
  return 0.5f + 0.5f * ::erff(kRootHalf * x) + x * density;
}

// Of x sigmoid(u), where u = x (kLinear + kCubic x^2).
TILEGEMM_DEVICE float gelu_tanh(float x) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  const float gate = transforms::sigmoid(x * (kLinear + kCubic * x * x));
  return gate + gate * (1 - gate) * x * (kLinear + 3 * kCubic * x * x);
}

}  // namespace derivatives

template <int kLength>
TILEGEMM_DEVICE void times_derivative(Transform activation, const Array<float, kLength>& points,
                                      Array<float, kLength>& values) {
  const auto scale_by = [&](auto derivative) {
    TILEGEMM_UNROLL
    for (int i = 0; i < kLength; ++i) values[i] *= derivative(points[i]);
  };
  switch (activation) {
    case Transform::kGelu: return scale_by([](float x) { return derivatives::gelu(x); });
    case Transform::kGeluTanh: return scale_by([](float x) { return derivatives::gelu_tanh(x); });
    case Transform::kSilu: return scale_by([](float x) { return derivatives::silu(x); });
    case Transform::kTanh: return scale_by([](float x) { return derivatives::tanh(x); });
    case Transform::kSigmoid: return scale_by([](float x) { return derivatives::sigmoid(x); });
    default:
      // relu selects rather than multiplies, so a dead unit stops an infinite gradient too.
      TILEGEMM_UNROLL
      for (int i = 0; i < kLength; ++i) values[i] = points[i] <= 0 ? 0 : values[i];
  }
}

struct BandParams {
  ActivationBackward job;
  float* band_sums;  // bands x columns. Null if no bias gradient is wanted.
  int64_t band_rows;
  int strips;
};

// Each thread moves kLength adjacent elements at a time.
template <class Element, int kLength>
struct ActivationBackwardKernel {
  static constexpr int kThreadsAcross = 32;
  static constexpr int kThreadsDown = 8;
  static constexpr int kRowsInFlight = 2;
  static constexpr int kStripColumns = kThreadsAcross * kLength;
  static constexpr int kThreads = kThreadsAcross * kThreadsDown;
  static constexpr int kMinBlocks = 4;
  static constexpr int kSharedBytes = kThreadsDown * kStripColumns * sizeof(float);
  static constexpr bool kOnTarget = true;

  static TILEGEMM_DEVICE void run(const BandParams& params) {
    const ActivationBackward& job = params.job;
    const int thread = arch::thread_index();
    const int64_t band = arch::block_index() / params.strips;
    const int64_t first_column = int64_t{arch::block_index() % params.strips} * kStripColumns;
    const int64_t column = first_column + thread % kThreadsAcross * kLength;
    const int64_t band_end = (band + 1) * params.band_rows;
    const int64_t end_row = column >= job.columns ? 0 : band_end < job.rows ? band_end : job.rows;

    Array<float, kLength> sums = {};
    for (int64_t row = band * params.band_rows + thread / kThreadsAcross; row < end_row;
         row += kRowsInFlight * kThreadsDown) {
      const auto is_inside = [&](int i) { return row + i * kThreadsDown < end_row; };
      const auto offset = [&](int i) { return (row + i * kThreadsDown) * job.columns + column; };
      Array<Element, kLength> gradients[kRowsInFlight] = {}, points[kRowsInFlight] = {};
      TILEGEMM_UNROLL
      for (int i = 0; i < kRowsInFlight && is_inside(i); ++i) {
        gradients[i] = load_vector<kLength>(static_cast<const Element*>(job.gradient) + offset(i));
        points[i] = load_vector<kLength>(static_cast<const Element*>(job.point) + offset(i));
      }
      TILEGEMM_UNROLL
      for (int i = 0; i < kRowsInFlight && is_inside(i); ++i) {
        Array<float, kLength> values = convert_each<float>(gradients[i]);
        times_derivative(job.activation, convert_each<float>(points[i]), values);
        store_vector(static_cast<Element*>(job.result) + offset(i), convert_each<Element>(values));
        TILEGEMM_UNROLL
        for (int j = 0; j < kLength; ++j) sums[j] += values[j];
      }
    }
    if (params.band_sums == nullptr) return;

    float* staged = reinterpret_cast<float*>(arch::shared_memory());
    TILEGEMM_UNROLL
    for (int j = 0; j < kLength; ++j) staged[thread * kLength + j] = sums[j];
    arch::sync_block();
    if (thread >= kStripColumns || first_column + thread >= job.columns) return;
    float total = 0;
    TILEGEMM_UNROLL
    for (int i = 0; i < kThreadsDown; ++i) total += staged[i * kStripColumns + thread];
    params.band_sums[band * job.columns + first_column + thread] = total;
  }
};

template <class Element, int kLength>
void launch_bands(const ActivationBackward& job, const Stream& stream, ScratchSource& scratch) {
  using Kernel = ActivationBackwardKernel<Element, kLength>;
  // Several waves on the largest GPUs, while the bands' sums stay a few megabytes.
  constexpr int64_t kEnoughBlocks = 2048;
  constexpr int64_t kStep = Kernel::kRowsInFlight * Kernel::kThreadsDown;
  const int64_t strips = ceil_div(job.columns, Kernel::kStripColumns);
  const int64_t band_rows = kStep * ceil_div(job.rows, kStep * ceil_div(kEnoughBlocks, strips));
  const int64_t bands = ceil_div(job.rows, band_rows);

  void* band_sums = job.sums.data ? scratch.allocate(bands * job.columns * sizeof(float)) : nullptr;
  launch_kernel<Kernel>(bands * strips, stream,
                        BandParams{job, static_cast<float*>(band_sums), band_rows, int(strips)});
  if (band_sums == nullptr) return;
  Reduce reduce;
  reduce.partials.data = band_sums;
  reduce.partials.column_stride = 1;
  reduce.count = bands;
  reduce.stride = reduce.n = job.columns;
  reduce.m = 1;
  reduce.epilogue.d = job.sums;
  launch_reduce(reduce, stream);
}

template <class Element>
void launch_typed(const ActivationBackward& job, const Stream& stream, ScratchSource& scratch) {
  const uintptr_t row_starts =
      reinterpret_cast<uintptr_t>(job.gradient) | reinterpret_cast<uintptr_t>(job.point) |
      reinterpret_cast<uintptr_t>(job.result) | job.columns * sizeof(Element);
  row_starts % 16 == 0 ? launch_bands<Element, 16 / sizeof(Element)>(job, stream, scratch)
                       : launch_bands<Element, 1>(job, stream, scratch);
}

}  // namespace

void launch_activation_backward(const ActivationBackward& job, const Stream& stream,
                                ScratchSource& scratch) {
  switch (job.type) {
    case DType::kFloat16: return launch_typed<Half>(job, stream, scratch);
    case DType::kBFloat16: return launch_typed<BFloat16>(job, stream, scratch);
    default: return launch_typed<float>(job, stream, scratch);
  }
}

}  // namespace tilegemm::detail
