// Rounds a matrix to float8, with a scale for each block, in one or both orders from one read.
//
// A block of threads takes 128 x 128 elements, and each thread keeps a square of 8 x 8 in its
// registers. Any 32 neighbours have 4 x 8 squares, so that both orders write whole sectors.
#include <utility>

#include "epilogue/reducers.h"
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
    Vector<float, kSide> factors[2][kSquares];               // The reciprocal of each line's scale.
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
    find_factor(params, place, shared);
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

  // Whether a square lies inside the matrix, in rows that one access each can take.
  template <class T>
  static TILEGEMM_DEVICE bool is_whole(const Matrix& matrix, const Run<kSide>& run, int rows) {
    const uintptr_t starts =
        reinterpret_cast<uintptr_t>(run.first<T>(matrix)) | matrix.row_stride * sizeof(T);
    return rows == kSide && run.count == kSide && matrix.column_stride == 1 &&
           starts % alignof(Vector<T, kSide>) == 0;
  }

  // Past an edge it repeats the last row or column, which changes no maximum.
  static TILEGEMM_DEVICE void read(const Quantize& job, Run<kSide> run, Square& square) {
    run.row = smaller(run.row, job.rows - 1);
    run.column = smaller(run.column, job.columns - 1);
    run.count = smaller<int64_t>(kSide, job.columns - run.column);
    const int rows = smaller<int64_t>(kSide, job.rows - run.row);
    if constexpr (kIsPlain) {
      // With no branch between them, all the loads are in flight together.
      if (is_whole<Stored>(job.source, run, rows)) [[likely]] {
        const Stored* row = run.first<Stored>(job.source);
        Vector<uint32_t, kSide * sizeof(Stored) / 4> words[kSide];
        TILEGEMM_UNROLL
        for (int i = 0; i < kSide; ++i, row += job.source.row_stride)
          words[i] = *reinterpret_cast<const std::remove_reference_t<decltype(words[0])>*>(row);
        TILEGEMM_UNROLL
        for (int i = 0; i < kSide; ++i)
          square[i] = bit_cast<Array<Stored, kSide>>(words[i].elements);
        return;
      }
    }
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

  // For one row or column of the block. It stores the scale too.
  static TILEGEMM_DEVICE void find_factor(const QuantizeParams& params, const Place& place,
                                          Shared& shared) {
    const Quantize& job = params.job;
    const int by_column = arch::thread_index() / kScaleBlock;
    const int line = arch::thread_index() % kScaleBlock;
    const QuantizedForm& form = by_column ? job.columns_form : job.rows_form;
    const int bits = form.scales.line_bits;
    const auto& maxima = shared.of_squares[by_column];
    float most = 0;
    if (form.values.data) {
      TILEGEMM_UNROLL
      for (int i = 0; i < kSquares; ++i) {
        const float* of_lines = &maxima[i][bits ? line % kSquares : line / kSide].elements[0];
        most = ::fmaxf(most, of_lines[bits ? 0 : line % kSide]);
      }
    }
    // Any kSquares neighbours have seen the whole block between them.
    float of_block = most;
    TILEGEMM_UNROLL
    for (int mask = 1; mask < kSquares; mask *= 2)
      of_block = ::fmaxf(of_block, exchange(of_block, line % arch::kWaveSize, mask));
    const float scale = ::fmaxf(bits ? of_block : most, kLeastBlockMagnitude) / params.largest;
    shared.factors[by_column][line / kSide].elements[line % kSide] = 1 / scale;

    const Run<kSide>& corner = place.corner;
    const int64_t own = (by_column ? corner.column : corner.row) / kScaleBlock * kScaleBlock + line;
    if (!form.values.data || own >= (by_column ? job.columns : job.rows) || (bits && line)) return;
    const int64_t block = (by_column ? corner.row : corner.column) / kScaleBlock;
    const Run<1> at{own >> bits, block, 1, false, corner.outer, corner.inner};
    *at.first<float>(form.scales.matrix) = scale;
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

    const auto factors = shared.factors[kByColumn][kByColumn ? place.across : place.down];
    uint64_t rounded[kSide];
    TILEGEMM_UNROLL
    for (int line = 0; line < kSide; ++line) {
      Array<float, kSide> values;
      TILEGEMM_UNROLL
      for (int i = 0; i < kSide; ++i)
        values[i] = element<kByColumn>(square, line, i) * factors.elements[line];
      rounded[line] = bit_cast<uint64_t>(encode<Float8>(values));
    }
    Float8* row = run.first<Float8>(form.values);
    const bool has_whole_rows = is_whole<Float8>(form.values, run, kSide);
    TILEGEMM_UNROLL
    for (int line = 0; line < kSide; ++line, row += form.values.row_stride) {
      uint64_t bytes = rounded[line];
      if (line >= lines) continue;
      if (has_whole_rows) [[likely]] {
        *reinterpret_cast<uint64_t*>(row) = bytes;
        continue;
      }
      TILEGEMM_NO_UNROLL
      for (int i = 0; i < run.count; ++i, bytes >>= 8) row[i].bits = uint8_t(bytes);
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
