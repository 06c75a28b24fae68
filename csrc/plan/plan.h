// How one problem is run: a Choice, and all that follows from it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "plan/key.h"

namespace tilegemm::detail {

// A GPU and the tiles that were built for it. Their `blocks_per_sm` is what fits on this one.
struct Gpu {
  Device device;
  std::vector<Tile> tiles;

  explicit Gpu(Device);
};

// What the cost model or a tuner decides.
struct Choice {
  const Tile* tile = nullptr;
  bool swap = false;  // Compute the transposed product.
  int64_t splits = 1;
  int cluster_m = 1;
  int cluster_n = 1;
  int cluster_k = 1;    // If not 1, the splits of a tile share a cluster, and need no scratch.
  bool placed = false;  // See Launch.

  int cluster_size() const { return cluster_m * cluster_n * cluster_k; }
  bool operator==(const Choice&) const = default;
};

// Whether the tile would get the operands rounded to float8.
inline bool quantizes(const PlanKey& key, const Tile& tile) {
  return key.precision == Precision::kFloat8 && tile.takes_block_scales;
}

// How the kernel gets an operand.
struct Feed {
  bool packed;
  bool unaligned;  // It is loaded where it is, though its lines are not aligned.
  DType type;
  Major major;
  int planes;
  Scaling scaling;  // Without it, an operand's own scales are multiplied in as it is packed.
  bool encoded;     // The kernel gets its codes.
};

// A term of a sum, after the first.
struct TermPlan {
  int64_t k_begin;  // See kernels/terms.h.
  Feed a, b;
};

// The largest part of the problem that is packed and launched at once.
struct Slice {
  int64_t outer, inner, m, n, k;
};

// Where one buffer of lines lies in the scratch.
struct Buffer {
  int64_t offset = 0;  // Bytes; the strides count elements.
  int64_t line_stride = 0;
  int64_t inner_stride = 0;
  int64_t outer_stride = 0;
  int64_t plane_stride = 0;  // Between the parts of split float32, a pair, or partial sums.
};

struct Scratch {
  Buffer a, b, partials;
  std::vector<std::pair<Buffer, Buffer>> tail;  // a and b
  Buffer a_scales, b_scales;  // Of operands that are quantised: a line for each block of K.
  Buffer row_partials, column_partials;  // Of a program: a plane for each reduction.
  Buffer safe_ends, tile_rows;           // See Groups.
  Buffer a_flags, b_flags;               // Side by side, so that they can be read as one.
  int64_t bytes = 0;
};

// What is copied across the diagonal of a Gram matrix. If anything is, slices are square, and
// those above the diagonal are not multiplied.
enum class Mirrored : uint8_t {
  kNothing,
  kStores,   // By the kernel, whose second output is the first one's transpose.
  kResults,  // At the very end.
  kSums,     // Before an epilogue that need not be symmetric.
};

// Sizes and operands are those after the swap, if there is one. The key's k spans all the terms.
struct Plan {
  Choice choice;
  PlanKey key;
  Feed a, b;
  std::vector<TermPlan> tail;
  int64_t split_depth;
  // The kernel stores sums. The reduce kernel then runs the formula, or the epilogue kernel a
  // program.
  bool reduces;
  Mirrored mirrored = Mirrored::kNothing;
  // 2 where a real tile runs a complex product: a is then m x 2k, b is 2k x 2n, and the sums are
  // m x 2n. The sizes in a Plan stay the complex ones.
  int parts = 1;
  Slice slice;
  int64_t slices;
  Scratch scratch;
  double microseconds;
  bool tuned = false;

  // How many products one launch computes, and the tile that runs the program, if there is one.
  int products() const { return reduces ? 1 : std::max<int>(1, key.program.products); }
  const Tile& program_tile() const { return reduces ? kEpilogueTile : *choice.tile; }
  bool quantizes() const { return detail::quantizes(key, *choice.tile); }
  bool packs() const {
    const auto packs_term = [](const auto& it) { return it.a.packed || it.b.packed; };
    return packs_term(*this) || std::ranges::any_of(tail, packs_term);
  }
  // In one slice. A sum is never sliced along K.
  int64_t first_depth() const { return tail.empty() ? slice.k : tail[0].k_begin; }
  bool has_mirror_pass() const {
    return mirrored == Mirrored::kResults || mirrored == Mirrored::kSums;
  }
  // Planes of partial sums for each product. Slices of K hand their sum on in one more, and a slice
  // below the diagonal has its transpose in the second.
  int64_t partial_planes() const {
    const bool turns = mirrored == Mirrored::kSums && slice.m < key.m;
    const int64_t splits = slice.k > split_depth ? ceil_div(slice.k, split_depth) : 1;
    return std::max<int64_t>(1 + turns, splits + (slice.k < key.k));
  }
  // Whether the epilogue kernel adds up that many planes, with no reduce kernel before it.
  bool program_adds_up(int64_t planes) const {
    return key.program.is_present && mirrored != Mirrored::kSums && slice.k == key.k &&
           planes <= kMostStoredSplits;
  }
  // They are laid out like d if they can be, so that the reduce kernel keeps to one axis.
  bool has_partials_by_column() const {
    return key.d_column_major && parts == 1 && mirrored != Mirrored::kSums;
  }
  // The tiles that a slice on the diagonal needs, if the plan can leave the others out.
  Triangle triangle(int64_t side) const;
};

// The type in which `tile` would take the operands, or nothing if it can't.
std::optional<DType> operand_type(const PlanKey&, const Tile&);

// Nothing if the choice needs more scratch than is allowed, however the problem is sliced.
std::optional<Plan> make_plan(const PlanKey&, const Choice&, const Device&);

// The same sums in the same order if it is batch invariant, in slices that need at most `bytes`.
std::optional<Plan> with_less_scratch(Plan, int64_t bytes, const Device&);

// How many clusters of a tile's blocks run at once.
int64_t resident_clusters(const Tile&, int cluster_size, const Device&);

// Whether neighbouring clusters of a wgmma tile take the same rows of a, or the same columns of b.
bool shares_a(const Tile&, int cluster_m, int cluster_n);

// The blocks of a placed launch that share loads form a tile group, this wide and this long.
inline constexpr int kTileGroupWidth = 4, kTileGroupLength = 2;

// The grid and the order of tiles, for a launch whose sizes, splits, cluster and triangle are set.
void arrange_tiles(Launch&, const Tile&, const Device&);

}  // namespace tilegemm::detail
