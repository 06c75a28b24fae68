// Copies a Gram matrix's elements to their places across the diagonal.
//
// A thread turns a square of elements in its registers, and a few neighbours take squares side by
// side, so that both the reads and the writes move whole sectors.
#include "epilogue/run.h"
#include "launch/built_kernel.h"
#include "passes/passes.h"

namespace tilegemm::detail {
namespace {

struct MirrorParams {
  Mirror mirror;
  uint32_t abreast;       // Threads whose squares lie side by side.
  uint32_t down, across;  // Such rows of squares, in one matrix.
  int64_t threads;
};

// T is a complex type, or else an integer of the elements' size.
template <class T>
struct MirrorKernel {
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 2;
  static constexpr int kSharedBytes = 0;
  static constexpr bool kOnTarget = true;
  static constexpr int kSide = larger<int>(2, 16 / sizeof(T));

  static TILEGEMM_DEVICE void run(const MirrorParams& params) {
    TILEGEMM_NO_UNROLL
    for (int64_t index = int64_t{arch::block_index()} * kThreads + arch::thread_index();
         index < params.threads; index += int64_t{arch::block_count()} * kThreads) {
      const int64_t team = index / params.abreast, strip = team / params.down;
      const uint32_t matrix = strip / params.across, inner = params.mirror.batch.inner;
      const int64_t square = (strip - int64_t{matrix} * params.across) * params.abreast +
                             (index - team * params.abreast);
      turn(params.mirror, {.row = (team - strip * params.down) * kSide,
                           .column = square * kSide,
                           .outer = matrix / inner,
                           .inner = matrix % inner});
    }
  }

  static TILEGEMM_DEVICE void turn(const Mirror& mirror, const Run<kSide>& corner) {
    const bool is_in_place = mirror.source.data == mirror.target.data;
    if (corner.column >= mirror.columns || (is_in_place && corner.column > corner.row)) return;
    const int rows = smaller<int64_t>(kSide, mirror.rows - corner.row);
    const int columns = smaller<int64_t>(kSide, mirror.columns - corner.column);
    const bool is_on_diagonal = is_in_place && corner.column == corner.row;

    Array<T, kSide> square[kSide];
    Run<kSide> run = corner;
    run.count = columns;
    TILEGEMM_UNROLL
    for (int i = 0; i < kSide; ++i) {
      run.rows_on = smaller(i, rows - 1);
      square[i] = run.template read<T, T>(mirror.source);
    }
    run.row = corner.column, run.column = corner.row, run.count = rows;
    TILEGEMM_UNROLL
    for (int j = 0; j < kSide; ++j) {
      Array<T, kSide> line;
      TILEGEMM_UNROLL
      for (int i = 0; i < kSide; ++i) {
        line[i] = square[i][j];
        if constexpr (kIsComplex<T>) {
          if (mirror.conjugates)
            line[i].imaginary = is_on_diagonal && i == j ? 0 : -line[i].imaginary;
        }
        if (is_on_diagonal && i < j) line[i] = square[j][i];
      }
      run.rows_on = j;
      if (j < columns) run.template write<T>(mirror.target, line);
    }
  }
};

template <class T>
void launch_as(const Mirror& mirror, const Stream& stream) {
  using Kernel = MirrorKernel<T>;
  constexpr int64_t kMostBlocks = 1 << 20;
  const int64_t squares = ceil_div(mirror.columns, Kernel::kSide);
  MirrorParams params{mirror, uint32_t(smaller<int64_t>(8, squares))};
  params.down = ceil_div(mirror.rows, Kernel::kSide);
  params.across = ceil_div(squares, params.abreast);
  params.threads = mirror.batch.count() * params.down * params.across * params.abreast;
  launch_kernel<Kernel>(smaller(ceil_div(params.threads, Kernel::kThreads), kMostBlocks), stream,
                        params);
}

}  // namespace

void launch_mirror(const Mirror& mirror, const Stream& stream) {
  const DType type = mirror.source.type;
  if (type == DType::kComplex64) return launch_as<Complex<float>>(mirror, stream);
  switch (size_of(type)) {
    case 2: return launch_as<uint16_t>(mirror, stream);
    case 4: return launch_as<uint32_t>(mirror, stream);
    case 8: return launch_as<uint64_t>(mirror, stream);
    default: return launch_as<Complex<double>>(mirror, stream);
  }
}

}  // namespace tilegemm::detail
