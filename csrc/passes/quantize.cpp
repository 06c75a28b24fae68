// Rounds a matrix to float8, with a scale for each block, in one or both orders from one read.
//
// A block of threads takes 128 x 128 elements, and each thread keeps a square of 8 x 8 in its
// registers. Any 32 neighbours have 4 x 8 squares, so that both orders write whole sectors.
#include <utility>

#include "epilogue/run.h"
#include "launch/built_kernel.h"
#include "passes/passes.h"

#if defined(TILEGEMM_NVIDIA_CODE) && __CUDA_ARCH__ >= 890
#include "cuda/arch/float8.h"
#define TILEGEMM_HAS_E4M3_CVT
#endif

namespace tilegemm::detail {
namespace {

constexpr int kSide = 8, kSquares = kScaleBlock / kSide;

struct QuantizeParams {
  Quantize job;
  Divisor blocks_across, blocks_down, inner;
  float largest;  // Of the float8 type.
};

template <class Float8>
TILEGEMM_DEVICE Array<Float8, kSide> encode(const Array<float, kSide>& values) {
#if defined(TILEGEMM_HAS_E4M3_CVT)
  if constexpr (std::is_same_v<Float8, Float8E4M3>) {
    Array<uint16_t, kSide / 2> pairs;
    TILEGEMM_UNROLL
    for (int i = 0; i < kSide / 2; ++i)
      pairs[i] = arch::floats_to_e4m3_pair(values[2 * i], values[2 * i + 1]);
    return bit_cast<Array<Float8, kSide>>(pairs);
  }
#endif
  return convert_each<Float8>(values);
}

// Stored is the source's own type, or AllTypes for one that may also have bits and a transform.
template <class Stored, class Float8>
struct QuantizeKernel {
  static constexpr bool kIsPlain = !std::is_same_v<Stored, AllTypes>;
  using Held = std::conditional_t<kIsPlain, Stored, float>;
  using Square = Array<Held, kSide>[kSide];

  static constexpr int kThreads = kSquares * kSquares;
  static constexpr int kMinBlocks = kIsPlain ? 2 : 1;
  static constexpr bool kOnTarget = true;

  // The largest finite magnitudes, of the rows and then of the columns.
  struct Shared {
    Vector<float, kSide> of_squares[2][kSquares][kSquares];  // By place along the line first.
    Vector<float, kSide> of_lines[2][kSquares];
  };
  static constexpr int kSharedBytes = sizeof(Shared);

  struct Place {
    Run<kSide> corner;  // It may lie outside the matrix.
    int down, across;   // Among the block's squares.
  };

  static TILEGEMM_DEVICE void run(const QuantizeParams& params) {
    const Quantize& job = params.job;
    Shared& shared = *reinterpret_cast<Shared*>(arch::shared_memory());
    const Place place = place_of_thread(params);
    Square square;
    read(job, place.corner, square);

    if (job.rows_form.values.data) measure<false>(job.rows_form, place, square, shared);
    if (job.columns_form.values.data) measure<true>(job.columns_form, place, square, shared);
    arch::sync_block();
    const int order = arch::thread_index() / kScaleBlock, line = arch::thread_index() % kScaleBlock;
    if ((order ? job.columns_form : job.rows_form).values.data) {
      float most = 0;
      TILEGEMM_UNROLL
      for (int i = 0; i < kSquares; ++i)
        most = ::fmaxf(most, shared.of_squares[order][i][line / kSide].elements[line % kSide]);
      shared.of_lines[order][line / kSide].elements[line % kSide] = most;
    }
    arch::sync_block();
    if (job.rows_form.values.data) write<false>(params, place, square, shared);
    if (job.columns_form.values.data) write<true>(params, place, square, shared);
  }

  static TILEGEMM_DEVICE Place place_of_thread(const QuantizeParams& params) {
    const uint32_t block = arch::block_index(), strip = block / params.blocks_across;
    const uint32_t matrix = strip / params.blocks_down, outer = matrix / params.inner;
    const int thread = arch::thread_index();
    const int down = thread / 64 * 4 + thread % 32 / 8, across = thread / 32 % 2 * 8 + thread % 8;
    return {{.row = int64_t{strip - matrix * params.blocks_down} * kScaleBlock + down * kSide,
             .column = int64_t{block - strip * params.blocks_across} * kScaleBlock + across * kSide,
             .outer = outer,
             .inner = matrix - outer * params.inner},
            down,
            across};
  }

  // Past an edge it repeats the last row or column, which changes no maximum.
  static TILEGEMM_DEVICE void read(const Quantize& job, Run<kSide> run, Square& square) {
    run.row = smaller(run.row, job.rows - 1);
    run.column = smaller(run.column, job.columns - 1);
    run.count = smaller<int64_t>(kSide, job.columns - run.column);
    const int rows = smaller<int64_t>(kSide, job.rows - run.row);
    TILEGEMM_UNROLL
    for (int i = 0; i < kSide; ++i) {
      run.rows_on = smaller(i, rows - 1);
      if constexpr (kIsPlain) {
        square[i] = run.template read<Stored, Stored>(job.source);
      } else {
        square[i] = read_any<float>(job.source, run);
      }
    }
  }

  // An infinity becomes NaN, which a maximum passes over and rounding keeps.
  template <bool kByColumn>
  static TILEGEMM_DEVICE float element(const Square& square, int line, int index) {
    const float value = convert<float>(kByColumn ? square[index][line] : square[line][index]);
    return multiply_add(value, 0.f, value);
  }

  template <bool kByColumn>
  static TILEGEMM_DEVICE void measure(const QuantizedForm& form, const Place& place,
                                      const Square& square, Shared& shared) {
    Array<float, kSide> most = {};
    float of_all = 0;
    TILEGEMM_UNROLL
    for (int line = 0; line < kSide; ++line) {
      TILEGEMM_UNROLL
      for (int i = 0; i < kSide; ++i)
        most[line] = ::fmaxf(most[line], ::fabsf(element<kByColumn>(square, line, i)));
      of_all = ::fmaxf(of_all, most[line]);
    }
    if (form.scales.line_bits) most[0] = of_all;
    shared.of_squares[kByColumn][kByColumn ? place.down : place.across]
                     [kByColumn ? place.across : place.down] = {most};
  }

  template <bool kByColumn>
  static TILEGEMM_DEVICE void write(const QuantizeParams& params, const Place& place,
                                    const Square& square, const Shared& shared) {
    const Quantize& job = params.job;
    const QuantizedForm& form = kByColumn ? job.columns_form : job.rows_form;
    Run<kSide> run = place.corner;  // In the form's own order.
    if (kByColumn) run.row = place.corner.column, run.column = place.corner.row;
    const int lines = smaller<int64_t>(kSide, (kByColumn ? job.columns : job.rows) - run.row);
    run.count = smaller<int64_t>(kSide, (kByColumn ? job.rows : job.columns) - run.column);
    if (lines <= 0 || run.count <= 0) return;

    const int bits = form.scales.line_bits;
    float of_block = 0;
    for (int i = 0; bits && i < kSquares; ++i)
      of_block = ::fmaxf(of_block, shared.of_lines[kByColumn][i].elements[0]);
    const auto of_lines = shared.of_lines[kByColumn][kByColumn ? place.across : place.down];
    TILEGEMM_UNROLL
    for (int line = 0; line < kSide; ++line) {
      if (line >= lines) continue;
      const float most = bits ? of_block : of_lines.elements[line];
      const float scale = ::fmaxf(most, kLeastBlockMagnitude) / params.largest, factor = 1 / scale;
      Array<float, kSide> values;
      TILEGEMM_UNROLL
      for (int i = 0; i < kSide; ++i) values[i] = element<kByColumn>(square, line, i) * factor;
      run.rows_on = line;
      run.template write<Float8>(form.values, encode<Float8>(values));
      if (run.column % kScaleBlock == 0 && (!bits || (run.row + line) % kScaleBlock == 0)) {
        const Run<1> at{
            (run.row + line) >> bits, run.column / kScaleBlock, 1, false, run.outer, run.inner};
        *at.first<float>(form.scales.matrix) = scale;
      }
    }
  }
};

template <class Stored, class Float8>
void launch_as(const Quantize& job, DType type, const Stream& stream) {
  const uint32_t across = ceil_div(job.columns, kScaleBlock),
                 down = ceil_div(job.rows, kScaleBlock);
  launch_kernel<QuantizeKernel<Stored, Float8>>(
      job.batch.count() * down * across, stream,
      QuantizeParams{job, across, down, uint32_t(job.batch.inner), largest_float8(type)});
}

}  // namespace

void launch_quantize(Quantize job, const Stream& stream) {
  if (is_column_major(job.source)) {
    job.source = transposed(job.source);
    std::swap(job.rows, job.columns);
    std::swap(job.rows_form, job.columns_form);
  }
  const DType type = (job.rows_form.values.data ? job.rows_form : job.columns_form).values.type;
  if (type == DType::kFloat8E5M2) return launch_as<AllTypes, Float8E5M2>(job, type, stream);
  if (is_fnuz(type)) return launch_as<AllTypes, Float8E4M3Fnuz>(job, type, stream);
  switch (is_resolved(job.source) ? job.source.type : DType::kInt8) {
    case DType::kBFloat16: return launch_as<BFloat16, Float8E4M3>(job, type, stream);
    case DType::kFloat16: return launch_as<Half, Float8E4M3>(job, type, stream);
    case DType::kFloat32: return launch_as<float, Float8E4M3>(job, type, stream);
    default: return launch_as<AllTypes, Float8E4M3>(job, type, stream);
  }
}

}  // namespace tilegemm::detail
