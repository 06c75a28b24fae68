// What the planner knows of the kernels, and the arguments that it launches them with.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "plan/backend.h"
#include "plan/divisor.h"
#include "plan/problem.h"
#include "tile/config.h"

namespace tilegemm::detail {

inline constexpr int kSectorBytes = 32;  // The least that the L2 cache moves.

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

template <class T>
constexpr T smaller(T first, T second) {
  return second < first ? second : first;
}

constexpr bool is_one(const Scalar& scalar) { return scalar.real == 1 && scalar.imaginary == 0; }

// Whether d = alpha * sum is all that there is to do.
constexpr bool is_plain(const Epilogue& epilogue) {
  return !epilogue.c.data && !epilogue.bias.data && !epilogue.a_scale.data &&
         !epilogue.b_scale.data && !epilogue.pre_activation.data &&
         epilogue.activation == Transform::kNone;
}

// Whether the values are just what the memory holds.
constexpr bool is_resolved(const Matrix& matrix) {
  return !matrix.negated && !matrix.conjugated && matrix.transform == Transform::kNone;
}

// Whether a GEMM kernel can run this epilogue itself, on sums of type `sum`. If not, it stores
// the sums, and the reduce kernel finishes them.
constexpr bool is_usual(const Epilogue& epilogue, DType sum) {
  const bool in_float32 =
      sum == DType::kFloat32 || (sum == DType::kInt32 && epilogue.d.type != sum);
  for (const Matrix* matrix :
       {&epilogue.d, &epilogue.pre_activation, &epilogue.c, &epilogue.bias}) {
    const DType type = matrix->type;
    const bool known = in_float32 ? type == DType::kFloat32 || size_of(type) == 2 : type == sum;
    if (matrix->data && !(known && is_resolved(*matrix))) return false;
  }
  return true;
}

TILEGEMM_HOST_DEVICE constexpr Matrix transposed(Matrix matrix) {
  const int64_t row_stride = matrix.row_stride;
  matrix.row_stride = matrix.column_stride;
  matrix.column_stride = row_stride;
  return matrix;
}

TILEGEMM_HOST_DEVICE constexpr bool is_column_major(const Matrix& matrix) {
  return matrix.row_stride == 1 && matrix.column_stride != 1;
}

// Whether rows or columns are contiguous, and each of them starts on 16 bytes.
TILEGEMM_HOST_DEVICE bool has_aligned_lines(const Matrix& matrix) {
  if (matrix.row_stride != 1 && matrix.column_stride != 1) return false;
  const int64_t line_stride = matrix.column_stride == 1 ? matrix.row_stride : matrix.column_stride;
  const int64_t strides = line_stride | matrix.outer_stride | matrix.inner_stride;
  return (reinterpret_cast<uintptr_t>(matrix.data) | strides * size_of(matrix.type)) % 16 == 0;
}

// Whether rows of `length` elements are made of whole, aligned pairs.
inline bool has_rows_of_pairs(const Matrix& matrix, int64_t length) {
  const int64_t first = reinterpret_cast<intptr_t>(matrix.data) / size_of(matrix.type);
  return matrix.column_stride == 1 &&
         (first | length | matrix.row_stride | matrix.outer_stride | matrix.inner_stride) % 2 == 0;
}

// Which axis of an operand is contiguous: K, or the operand's other one (M for a, N for b).
enum class Major : uint8_t { kK, kMN };

// Split float32 values are scaled by this first, which makes every bit of the smallest subnormal a
// normal bfloat16. So only large values are out of the three parts' reach.
inline constexpr double kSplitScale = 1 << 24;

// Marks the rows of an operand that hold such a value, or an infinity or a NaN.
struct SplitFlags {
  Matrix bytes;  // Shaped like the operand, but broadcast along K.
  int8_t* any = nullptr;
  float limit = 0;

  TILEGEMM_HOST_DEVICE bool admits(float value) const { return __builtin_fabsf(value) < limit; }

  template <class Item>
  TILEGEMM_HOST_DEVICE int8_t& at(const Item& item, int64_t row, int64_t column) const {
    return static_cast<int8_t*>(
        bytes.data)[item.outer * bytes.outer_stride + item.inner * bytes.inner_stride +
                    row * bytes.row_stride + column * bytes.column_stride];
  }

  template <class Item>
  TILEGEMM_HOST_DEVICE void raise(const Item& item, int64_t row, int64_t column) const {
    at(item, row, column) = *any = 1;
  }
};

// How a dense launch numbers its work items: by tile, then split, then matrix. A cluster's blocks
// have one item between them.
struct ItemOrder {
  uint32_t items = 1;
  Divisor tiles, splits, inner;
  // Tiles are walked in bands, of rows or else of columns, so that those in flight form a compact
  // patch. Consecutive tiles cross the band.
  bool bands_of_columns = false;
  Divisor band, last_band;  // Their widths.
  Divisor band_tiles;
};

// One GEMM kernel's work. a and b are of a type that the tile lists, with no bit or transform left.
//
// The fma and small families take any strides and alignment. For the others, the major axis has
// stride 1, and the base and every other stride are multiples of 16 bytes. Extents are arbitrary,
// so a row may end inside a 16-byte chunk: what follows it is neither ours nor surely mapped.
struct Launch {
  int64_t m = 0;  // m, n and the batch are not empty; k may be 0.
  int64_t n = 0;
  int64_t k = 0;
  Batch batch;
  Matrix a;
  Matrix b;
  Major a_major = Major::kK;
  Major b_major = Major::kK;
  bool a_strays = false;  // For a tile that realigns: the lines may start anywhere.
  bool b_strays = false;
  bool a_padded = false;  // Zeros follow each line, to the end of its last sector.
  bool b_padded = false;
  Groups groups;  // Along the depth, both operands are Major::kMN.
  Epilogue epilogue;

  // Split s sums K from s * split_depth on, into d moved by s * split_stride elements.
  int64_t splits = 1;
  int64_t split_depth = 0;  // A multiple of the tile's block_k.
  int64_t split_stride = 0;

  // Math::kSplit: an operand is three bfloat16 planes, this many elements apart. A wgmma tile takes
  // a as it is, and flags its rows.
  int64_t a_plane_stride = 0;
  int64_t b_plane_stride = 0;
  SplitFlags a_flags;

  int64_t blocks = 1;    // The grid. Blocks take work items until none is left.
  uint32_t tiles_m = 1;  // Per matrix. A cluster's tiles count as one.
  uint32_t tiles_n = 1;
  ItemOrder order;
  int cluster_m = 1;
  int cluster_n = 1;
  int cluster_k = 1;  // If not 1, it equals `splits`, and a cluster adds up its own partial sums.

  // Start only once the GPU is empty. Hopper then puts every eight blocks in one group of
  // multiprocessors, where loads of the same line from the L2 cache are served as one.
  bool placed = false;

  // The operand is read only once, and is too large to stay in the L2 cache.
  bool streams_a = false;
  bool streams_b = false;
};

// For a launch whose tiles are counted.
constexpr ItemOrder order_items(const Launch& launch, uint32_t band,
                                bool bands_of_columns = false) {
  const uint32_t tiles = launch.tiles_m * launch.tiles_n, splits = launch.splits / launch.cluster_k;
  const uint32_t lines = bands_of_columns ? launch.tiles_n : launch.tiles_m;
  return {.items = uint32_t(tiles * splits * launch.batch.count()),
          .tiles = tiles,
          .splits = splits,
          .inner = uint32_t(launch.batch.inner),
          .bands_of_columns = bands_of_columns,
          .band = band,
          .last_band = (lines - 1) % band + 1,
          .band_tiles = band * (tiles / lines)};
}

enum class Family : uint8_t { kFma, kSmall, kMma, kUnaligned, kWgmma, kMfma, kWmma };

// How a tile multiplies float32. Every other type is kNative.
enum class Math : uint8_t { kNative, kTf32, kSplit };

constexpr uint32_t type_bit(DType type) { return 1u << static_cast<int>(type); }

// A row of the table that is generated from the spec.
struct Tile {
  const char* name;
  Family family;
  const char* architectures;  // Those it was built for, separated by spaces: "sm_80 sm_90".
  uint32_t types;             // A type_bit for each type of call that it runs.
  Math math;
  int block_m;
  int block_n;
  int block_k;
  int stages;
  int threads;
  int shared_bytes;
  int blocks_per_sm;
  bool k_major_only;
  bool pingpong;
  bool realigns;
  int store_run_bytes;  // Of a row of an unaligned result, that leave together.
  void (*launch)(const Launch&, const Stream&);

  bool loads_pairs() const { return family == Family::kUnaligned && stages > 1; }
};

// Defined by the generated table.
std::span<const Tile> built_tiles();

inline constexpr int kLargestCluster = 8;

struct Device {
  std::string architecture;  // "sm_90", "gfx942"
  int multiprocessors = 0;
  int shared_bytes = 0;  // The most that one block can have.
  int64_t l2_bytes = 0;
  double gigahertz = 0;
  double gigabytes_per_second = 0;
  // How many clusters of each size run at once, at one block to a multiprocessor. A cluster stays
  // within a group of multiprocessors, so the larger sizes leave some idle.
  int resident_clusters[kLargestCluster + 1] = {};
};

// Defined by each vendor's runtime.
Device query_device(int device);

}  // namespace tilegemm::detail
