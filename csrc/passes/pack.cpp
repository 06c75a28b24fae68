// Makes an awkward operand regular, so that the GEMM kernels need only handle regular ones.
//
// A Method says how many threads a pack needs and what each does. Realign and Transpose move bytes
// at memory speed, Convert does all the rest, and kBlocksPerSm says how few registers each needs.
#include "epilogue/run.h"
#include "kernels/chunk.h"
#include "kernels/schedule.h"
#include "kernels/split.h"
#include "launch/built_kernel.h"
#include "passes/parts.h"
#include "passes/passes.h"

namespace tilegemm::detail {
namespace {

constexpr int kPackThreads = 256;

TILEGEMM_HOST_DEVICE int64_t padded_columns(const PackJob& pack) {
  return ((pack.columns - 1) | (kSectorBytes / size_of(pack.target.type) - 1)) + 1;
}

// Splits a flat index into (matrix, slow, fast). Scratch is bounded, so 32 bits are enough.
struct Place {
  uint32_t outer, inner, slow, fast;

  TILEGEMM_DEVICE Place(uint32_t index, const Batch& batch, uint32_t slows, uint32_t fasts) {
    const uint32_t line = index / fasts, matrix = line / slows;
    fast = index - line * fasts;
    slow = line - matrix * slows;
    outer = matrix / uint32_t(batch.inner);
    inner = matrix - outer * uint32_t(batch.inner);
  }

  TILEGEMM_DEVICE int64_t offset_in(const Matrix& matrix) const {
    return outer * matrix.outer_stride + inner * matrix.inner_stride;
  }
};

// Contiguous rows that start anywhere. A thread writes one 16-byte chunk, cut out of the two
// aligned chunks that hold it.
struct Realign {
  static constexpr int kBlocksPerSm = 6;

  static TILEGEMM_HOST_DEVICE int64_t row_chunks(const PackJob& pack) {
    return padded_columns(pack) * size_of(pack.target.type) / 16;
  }

  static int64_t threads(const PackJob& pack) {
    return pack.batch.count() * pack.rows * row_chunks(pack);
  }

  static TILEGEMM_DEVICE void run(const PackJob& pack, uint32_t index) {
    const int64_t length = pack.columns * size_of(pack.target.type);
    const Place place(index, pack.batch, pack.rows, row_chunks(pack));
    const int64_t start = place.fast * int64_t{16};
    const auto address = [&](const Matrix& matrix) {
      const int64_t row = place.offset_in(matrix) + place.slow * matrix.row_stride;
      return static_cast<uint8_t*>(matrix.data) + row * size_of(matrix.type) + start;
    };
    const uint8_t* source = address(pack.source);
    const int shift = reinterpret_cast<uintptr_t>(source) % 16;

    Chunk chunk{};
    if (start >= shift && start - shift + 32 <= length) {
      const Chunk* aligned = reinterpret_cast<const Chunk*>(source - shift);
      chunk = cut_chunk(aligned[0], aligned[1], shift);
    } else {  // At the ends of a row, the aligned chunks hold bytes that are not ours to read.
      TILEGEMM_UNROLL
      for (int i = 0; i < 16; ++i) {
        if (start + i < length) chunk.elements[i / 4] |= uint32_t{source[i]} << i % 4 * 8;
      }
    }
    *reinterpret_cast<Chunk*>(address(pack.target)) = chunk;
  }
};

// Contiguous columns. A thread turns a square of elements in its registers, and eight neighbours
// read down a column together, so both sides move whole memory sectors.
template <class Bits>
struct Transpose {
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kSide = smaller<int>(8, 16 / sizeof(Bits));
  static constexpr int kSquaresDown = 8;

  static int64_t threads(const PackJob& pack) {
    return pack.batch.count() * ceil_div(pack.rows, kSquaresDown * kSide) * kSquaresDown *
           ceil_div(padded_columns(pack), kSide);
  }

  static TILEGEMM_DEVICE void run(const PackJob& pack, uint32_t index) {
    const Place place(index / kSquaresDown, pack.batch, ceil_div(pack.rows, kSquaresDown * kSide),
                      ceil_div(padded_columns(pack), kSide));
    const int64_t row = (place.slow * int64_t{kSquaresDown} + index % kSquaresDown) * kSide;
    const int64_t column = place.fast * int64_t{kSide};
    if (row >= pack.rows) return;
    const int rows = smaller<int64_t>(kSide, pack.rows - row);
    const int columns = smaller<int64_t>(kSide, pack.columns - column);

    Array<Bits, kSide> square[kSide];
    TILEGEMM_UNROLL
    for (int j = 0; j < kSide; ++j) {
      const Run<kSide> down{row,        column + smaller(j, columns - 1), rows, true, place.outer,
                            place.inner};
      square[j] = down.template read<Bits, Bits>(pack.source);
    }
    TILEGEMM_UNROLL
    for (int i = 0; i < kSide; ++i) {
      Array<Bits, kSide> line;
      TILEGEMM_UNROLL
      for (int j = 0; j < kSide; ++j) line[j] = j < columns ? square[j][i] : 0;
      const Run<kSide> across{row + i, column, kSide, false, place.outer, place.inner};
      if (i < rows) across.template write<Bits>(pack.target, line);
    }
  }
};

// Splitting plain float32 is common enough to have a copy of Convert without the other types and
// the transforms, whose registers leave too few loads in flight.
enum class Reading { kAny, kPlainToSplit, kInParts, kFnuz };

// A thread writes a run of one row.
template <class Value, Reading kSource = Reading::kAny>
struct Convert {
  static constexpr bool kOnlySplits = kSource == Reading::kPlainToSplit;
  static constexpr int kBlocksPerSm = kOnlySplits ? 5 : kSource == Reading::kInParts ? 4 : 2;
  static constexpr int kLength = sizeof(Value) == 4 ? 8 : kSource == Reading::kInParts ? 4 : 2;
  using Types = std::conditional_t<kSource == Reading::kFnuz, FnuzTypes, AllTypes>;

  static int64_t threads(const PackJob& pack) {
    return pack.batch.count() * pack.rows * ceil_div(padded_columns(pack), kLength);
  }

  static TILEGEMM_DEVICE void run(const PackJob& pack, uint32_t index) {
    // Neighbouring threads follow whichever axis of the source is contiguous.
    const bool by_column = is_column_major(pack.source);
    const uint32_t rows = pack.rows, runs = ceil_div(padded_columns(pack), kLength);
    const Place place(index, pack.batch, by_column ? runs : rows, by_column ? rows : runs);
    const int64_t column = (by_column ? place.slow : place.fast) * int64_t{kLength};
    Run<kLength> run{.row = by_column ? place.fast : place.slow,
                     .column = smaller(column, pack.columns - 1),
                     .outer = place.outer,
                     .inner = place.inner};
    run.count = smaller<int64_t>(kLength, pack.columns - run.column);
    Array<Value, kLength> values;
    if constexpr (kOnlySplits) {
      values = run.template read<float, float>(pack.source);
    } else if constexpr (kSource == Reading::kInParts) {
      values = read_parts<Value>(pack.source, pack.parts, run);
    } else {
      values = read_any<Value, Types>(pack.source, run);
    }
    if constexpr (std::is_same_v<Value, float> && !kOnlySplits) {
      if (pack.scales.data) scale(pack, run, values);
    }
    const int inside = smaller<int64_t>(kLength, pack.columns - column);
    TILEGEMM_UNROLL
    for (int i = 0; i < kLength; ++i) values[i] = i < inside ? values[i] : Value{};
    run.column = column;
    run.count = smaller<int64_t>(kLength, padded_columns(pack) - column);

    if constexpr (std::is_same_v<Value, float> && kSource != Reading::kFnuz) {
      if (kOnlySplits || pack.plane_stride) return split(pack, index / kPackThreads, run, values);
    }
    using Targets = std::conditional_t<kOnlySplits || kSource == Reading::kInParts, Value, Types>;
    with_type<Value, Targets>(pack.target.type, [&](auto stored) {
      run.template write<decltype(stored)>(pack.target, values);
    });
  }

  static TILEGEMM_DEVICE void scale(const PackJob& pack, Run<kLength> run,
                                    Array<float, kLength>& values) {
    run.row >>= pack.scale_row_bits;
    run.column >>= pack.scale_column_bits;
    if (pack.scale_column_bits) run.count = 1;  // A run never leaves its block.
    const Array<float, kLength> factors = run.template read<float, float>(pack.scales);
    TILEGEMM_UNROLL
    for (int i = 0; i < kLength; ++i) values[i] *= factors[i];
  }

  static TILEGEMM_DEVICE void split(const PackJob& pack, uint32_t block, const Run<kLength>& run,
                                    const Array<float, kLength>& values) {
    static_assert(kPackThreads * kLength == SplitFlags::kValuesEach);
    bool too_large = false;
    const auto parts = split_into_parts(values, pack.flags.limit, too_large);
    if (too_large) pack.flags.bytes[block] = 1;

    // The target's rows are padded to whole runs.
    BFloat16* target =
        origin<BFloat16>(pack.target, run) + run.row * pack.target.row_stride + run.column;
    TILEGEMM_UNROLL
    for (int plane = 0; plane < 3; ++plane, target += pack.plane_stride) {
      *reinterpret_cast<Vector<BFloat16, kLength>*>(target) = {parts[plane]};
    }
  }
};

struct PackPair {
  PackJob packs[2];
  uint32_t threads[2];
  uint32_t first_blocks;
};

template <class Method>
struct PackKernel {
  static constexpr int kThreads = kPackThreads;
  static constexpr int kMinBlocks = Method::kBlocksPerSm;
  static constexpr int kSharedBytes = 0;
  static constexpr bool kOnTarget = true;

  static TILEGEMM_DEVICE void run(const PackPair& pair) {
    const bool second = arch::block_index() >= pair.first_blocks;
    const uint32_t block = arch::block_index() - (second ? pair.first_blocks : 0);
    const PackJob& pack = pair.packs[second];
    if (pack.flags.count) lower_flags(pack.flags, block, ceil_div(pair.threads[second], kThreads));
    const uint32_t index = block * kThreads + arch::thread_index();
    if (index < pair.threads[second]) Method::run(pack, index);
  }

  // This block's, and its share of those that no block has.
  static TILEGEMM_DEVICE void lower_flags(const SplitFlags& flags, uint32_t block,
                                          uint32_t blocks) {
    for (uint32_t i = block + arch::thread_index() * blocks; i < flags.count;
         i += kThreads * blocks)
      flags.bytes[i] = 0;
    arch::sync_block();
  }
};

template <class Method>
void launch_with(std::span<const PackJob> packs, const Stream& stream) {
  PackPair pair{};
  for (size_t i = 0; i < packs.size(); ++i) {
    pair.packs[i] = packs[i];
    pair.threads[i] = Method::threads(packs[i]);
  }
  pair.first_blocks = ceil_div(pair.threads[0], kPackThreads);
  launch_kernel<PackKernel<Method>>(pair.first_blocks + ceil_div(pair.threads[1], kPackThreads),
                                    stream, pair);
}

using PackLauncher = void (*)(std::span<const PackJob>, const Stream&);

PackLauncher launcher_for(const PackJob& pack) {
  const Matrix& source = pack.source;
  if (pack.parts != Parts::kNone) {
    return source.type == DType::kComplex64 ? launch_with<Convert<float, Reading::kInParts>>
                                            : launch_with<Convert<double, Reading::kInParts>>;
  }
  if (pack.plane_stride) {
    const bool is_plain = source.type == DType::kFloat32 && is_resolved(source);
    return is_plain ? launch_with<Convert<float, Reading::kPlainToSplit>>
                    : launch_with<Convert<float>>;
  }
  if (source.type == pack.target.type && is_resolved(source)) {
    if (source.column_stride == 1) return launch_with<Realign>;
    if (source.row_stride == 1) {
      switch (size_of(source.type)) {
        case 1: return launch_with<Transpose<uint8_t>>;
        case 2: return launch_with<Transpose<uint16_t>>;
        case 4: return launch_with<Transpose<uint32_t>>;
        case 8: return launch_with<Transpose<uint64_t>>;
      }
    }
  }
  if (is_fnuz(source.type)) return launch_with<Convert<float, Reading::kFnuz>>;
  switch (pack.target.type) {
    case DType::kFloat64: return launch_with<Convert<double>>;
    case DType::kComplex64: return launch_with<Convert<Complex<float>>>;
    case DType::kComplex128: return launch_with<Convert<Complex<double>>>;
    default: return launch_with<Convert<float>>;
  }
}

}  // namespace

void launch_packs(std::span<const PackJob> packs, const Stream& stream) {
  while (!packs.empty()) {
    const PackLauncher launch = launcher_for(packs[0]);
    const size_t count = packs.size() > 1 && launcher_for(packs[1]) == launch ? 2 : 1;
    launch(packs.first(count), stream);
    packs = packs.subspan(count);
  }
}

}  // namespace tilegemm::detail
