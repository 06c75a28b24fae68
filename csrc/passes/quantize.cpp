// Rounds a matrix to float8, with a scale for each block, in one or both orders from one read.
//
// A block of threads takes 128 x 128 elements, and each thread keeps a square of 8 x 8 in its
// registers. Any 32 neighbours have 4 x 8 squares, so that both orders write whole sectors.
#include <utility>

#include "epilogue/reducers.h"
#include "epilogue/run.h"
#include "launch/built_kernel.h"
#include "passes/passes.h"

namespace tilegemm::detail {
namespace {

constexpr int kSide = 8, kSquares = kScaleBlock / kSide;

struct QuantizeParams {
  Quantize job;
  Divisor blocks_across, blocks_down, inner;
  float largest;  // What a block's maximum is divided by, to make its scale.
};

// Stored is the source's own type, or AllTypes for one that may also have bits and a transform.
template <class Stored, class Float8>
struct QuantizeKernel {
  static constexpr bool kIsPlain = !std::is_same_v<Stored, AllTypes>;
  static constexpr bool kIsScaled = std::is_same_v<Stored, Float8E4M3>;
  using Held = std::conditional_t<kIsPlain, Stored, float>;
  using Row = Array<Held, kSide>;
  using Words = Array<uint32_t, sizeof(Row) / 4>;  // Or each element would take a register.
  using Square = Words[kSide];

  static constexpr int kThreads = kSquares * kSquares;
  static constexpr int kMinBlocks = kIsPlain ? (sizeof(Held) < 4 ? 3 : 2) : 1;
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
    if constexpr (kIsScaled) {
      transpose(params, place, square, shared);
    } else {
      quantize(params, place, square, shared);
    }
  }

  static TILEGEMM_DEVICE void quantize(const QuantizeParams& params, const Place& place,
                                       Square& square, Shared& shared) {
    const Quantize& job = params.job;
    // An infinity becomes NaN, which a maximum passes over and rounding keeps.
    while (is_infinite(measure(job, place, square, shared))) [[unlikely]]
      replace_infinities(square);
    arch::sync_block();
    find_factor(params, place, shared);
    arch::sync_block();
    if (job.rows_form.values.data) scale_and_write<false>(job, place, square, shared);
    if (job.columns_form.values.data) scale_and_write<true>(job, place, square, shared);
  }

  // The largest scale of a block's rows serves them all.
  static TILEGEMM_DEVICE void transpose(const QuantizeParams& params, const Place& place,
                                        const Square& square, Shared& shared) {
    const Quantize& job = params.job;
    Run<kSide> rows = place.corner;
    rows.row = smaller(rows.row, job.rows - 1), rows.column /= kScaleBlock, rows.down = true;
    rows.count = smaller<int64_t>(kSide, job.rows - rows.row);
    const auto scales = rows.template read<float, float>(job.source_scales);
    shared.of_squares[1][place.down][place.across] = {{fold<Reducer::kAmax>(scales)}};
    arch::sync_block();
    find_factor(params, place, shared);
    arch::sync_block();

    Array<float, kSide> rescaled[kSide];
    TILEGEMM_UNROLL
    for (int row = 0; row < kSide; ++row) {
      const float factor = scales[row] * shared.factors[1][0].elements[0];
      rescaled[row] = convert_each<float>(bit_cast<Row>(square[row]));
      TILEGEMM_UNROLL
      for (int i = 0; i < kSide; ++i) rescaled[row][i] *= factor;
    }
    write<true>(job, place, [&](int line, int i) { return rescaled[i][line]; });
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
    if constexpr (!kIsPlain) {
      TILEGEMM_NO_UNROLL
      for (int i = 0; i < kSide; ++i) {  // One copy of that long read, so the rows move up.
        run.rows_on = smaller(i, rows - 1);
        TILEGEMM_UNROLL
        for (int row = 1; row < kSide; ++row) square[row - 1] = square[row];
        square[kSide - 1] = bit_cast<Words>(read_any<float>(job.source, run));
      }
    } else if (is_whole<Stored>(job.source, run, rows)) [[likely]] {
      // With no branch between them, all the loads are in flight together.
      const Stored* row = run.first<Stored>(job.source);
      TILEGEMM_UNROLL
      for (int i = 0; i < kSide; ++i, row += job.source.row_stride) {
        const auto whole = *reinterpret_cast<const Vector<uint32_t, Words::kSize>*>(row);
        square[i] = whole.elements;
      }
    } else {
      TILEGEMM_UNROLL
      for (int i = 0; i < kSide; ++i) {
        run.rows_on = smaller(i, rows - 1);
        square[i] = bit_cast<Words>(run.template read<Stored, Stored>(job.source));
      }
    }
  }

  template <bool kByColumn>
  static TILEGEMM_DEVICE float element(const Square& square, int line, int index) {
    const Row row = bit_cast<Row>(square[kByColumn ? index : line]);
    return convert<float>(row[kByColumn ? line : index]);
  }

  // Returns the square's largest magnitude.
  static TILEGEMM_DEVICE float measure(const Quantize& job, const Place& place, Square& square,
                                       Shared& shared) {
    Array<float, kSide> of_rows = {}, of_columns = {};
    float of_all = 0;
    TILEGEMM_UNROLL
    for (int row = 0; row < kSide; ++row) {
      TILEGEMM_UNROLL
      for (int column = 0; column < kSide; ++column) {
        const float size = ::fabsf(element<false>(square, row, column));
        of_rows[row] = ::fmaxf(of_rows[row], size);
        of_columns[column] = ::fmaxf(of_columns[column], size);
      }
      of_all = ::fmaxf(of_all, of_rows[row]);
    }
    if (job.rows_form.scales.line_bits) of_rows[0] = of_all;
    if (job.columns_form.scales.line_bits) of_columns[0] = of_all;
    shared.of_squares[0][place.across][place.down] = {of_rows};
    shared.of_squares[1][place.down][place.across] = {of_columns};
    keep_narrow(square);
    return of_all;
  }

  static TILEGEMM_DEVICE void replace_infinities(Square& square) {
    TILEGEMM_UNROLL
    for (Words& row : square) {
      Array<float, kSide> values = convert_each<float>(bit_cast<Row>(row));
      TILEGEMM_UNROLL
      for (int i = 0; i < kSide; ++i) values[i] = multiply_add(values[i], 0.f, values[i]);
      row = bit_cast<Words>(convert_each<Held>(values));
    }
  }

  // Or the compiler would hold on to the widened elements, and spill them.
  static TILEGEMM_DEVICE void keep_narrow(Square& square) {
    TILEGEMM_UNROLL
    for (int i = 0; i < kSide * Words::kSize; ++i) {
      [[maybe_unused]] uint32_t& word = square[i / Words::kSize][i % Words::kSize];
#if defined(TILEGEMM_NVIDIA_CODE)
      asm volatile("" : "+r"(word));
#elif defined(TILEGEMM_AMD_CODE)
      asm volatile("" : "+v"(word));
#endif
    }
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
  static TILEGEMM_DEVICE void scale_and_write(const Quantize& job, const Place& place,
                                              const Square& square, const Shared& shared) {
    const auto factors = shared.factors[kByColumn][kByColumn ? place.across : place.down];
    write<kByColumn>(job, place, [&](int line, int i) {
      return element<kByColumn>(square, line, i) * factors.elements[line];
    });
  }

  template <bool kByColumn, class Scaled>
  static TILEGEMM_DEVICE void write(const Quantize& job, const Place& place, Scaled scaled) {
    const QuantizedForm& form = kByColumn ? job.columns_form : job.rows_form;
    Run<kSide> run = place.corner;  // In the form's own order.
    if (kByColumn) run.row = place.corner.column, run.column = place.corner.row;
    const int lines = smaller<int64_t>(kSide, (kByColumn ? job.columns : job.rows) - run.row);
    run.count = smaller<int64_t>(kSide, (kByColumn ? job.rows : job.columns) - run.column);
    if (lines <= 0 || run.count <= 0) return;

    Array<uint32_t, kSide / 4> rounded[kSide] = {};  // Bytes would each be moved by themselves.
    TILEGEMM_UNROLL
    for (int line = 0; line < kSide; ++line) {
      TILEGEMM_UNROLL
      for (int i = 0; i < kSide; i += 2) {
        const Array<float, 2> pair = {scaled(line, i), scaled(line, i + 1)};
        rounded[line][i / 4] |= uint32_t{bit_cast<uint16_t>(convert_each<Float8>(pair))}
                                << i % 4 * 8;
      }
    }
    Float8* row = run.first<Float8>(form.values);
    if (is_whole<Float8>(form.values, run, lines)) [[likely]] {
      TILEGEMM_UNROLL
      for (int line = 0; line < kSide; ++line, row += form.values.row_stride)
        *reinterpret_cast<uint64_t*>(row) = bit_cast<uint64_t>(rounded[line]);
      return;
    }
    TILEGEMM_UNROLL
    for (int line = 0; line < kSide; ++line, row += form.values.row_stride) {
      if (line >= lines) continue;
      uint64_t bytes = bit_cast<uint64_t>(rounded[line]);
      TILEGEMM_NO_UNROLL
      for (int i = 0; i < run.count; ++i, bytes >>= 8) row[i].bits = uint8_t(bytes);
    }
  }
};

template <class Stored, class Float8>
void launch_as(const Quantize& job, float largest, const Stream& stream) {
  const uint32_t across = ceil_div(job.columns, kScaleBlock),
                 down = ceil_div(job.rows, kScaleBlock);
  launch_kernel<QuantizeKernel<Stored, Float8>>(
      job.batch.count() * down * across, stream,
      QuantizeParams{job, across, down, uint32_t(job.batch.inner), largest});
}

}  // namespace

void launch_quantize(Quantize job, const Stream& stream) {
  if (job.source_scales.data) return launch_as<Float8E4M3, Float8E4M3>(job, 1, stream);
  if (is_column_major(job.source)) {
    job.source = transposed(job.source);
    std::swap(job.rows, job.columns);
    std::swap(job.rows_form, job.columns_form);
  }
  const DType type = (job.rows_form.values.data ? job.rows_form : job.columns_form).values.type;
  const float largest = largest_float8(type);
  if (type == DType::kFloat8E5M2) return launch_as<AllTypes, Float8E5M2>(job, largest, stream);
  if (is_fnuz(type)) return launch_as<AllTypes, Float8E4M3Fnuz>(job, largest, stream);
  switch (is_resolved(job.source) ? job.source.type : DType::kInt8) {
    case DType::kBFloat16: return launch_as<BFloat16, Float8E4M3>(job, largest, stream);
    case DType::kFloat16: return launch_as<Half, Float8E4M3>(job, largest, stream);
    case DType::kFloat32: return launch_as<float, Float8E4M3>(job, largest, stream);
    default: return launch_as<AllTypes, Float8E4M3>(job, largest, stream);
  }
}

}  // namespace tilegemm::detail
