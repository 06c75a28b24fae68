// Works out what a Choice entails: packing, slices and scratch.
#include "plan/plan.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "plan/cost/model.h"

namespace tilegemm::detail {
namespace {

// The interface's limits, in decimal megabytes, which are the smaller reading.
constexpr int64_t kScratchLimit = 64'000'000;
constexpr int64_t kPackingScratchLimit = 512'000'000;

// Keeps work items and TMA coordinates within 32 bits.
constexpr int64_t kLaunchLimit = int64_t{1} << 30;

// With batch_invariant, K is split by this alone. Shorter splits would cost large problems a pass
// over their partial sums.
constexpr int64_t kInvariantSplitDepth = 65536;

bool is_float8(DType type) { return size_of(type) == 1 && type != DType::kInt8; }

// A term after the first is fed in the order of the `first`.
Feed feed_of(const OperandKey& operand, bool is_a, const PlanKey& key, const Choice& choice,
             const Feed* first = nullptr) {
  const Tile& tile = *choice.tile;
  DType type = *operand_type(key, tile);
  if (quantizes(key, tile) && !first) {
    return {.packed = key.k > 0,
            .type = type,
            .major = Major::kK,
            .planes = 1,
            .scaling = is_a ? Scaling::kByLine : Scaling::kByBlock};
  }
  if (is_float8(type)) type = quantizes(key, tile) ? key.type : operand.type;
  const bool in_registers = is_a && tile.reads_a_itself;
  const bool splits = tile.math == Math::kSplit && !in_registers;
  if (splits) type = DType::kBFloat16;

  // The parts of a complex a lie side by side along K, and b is always packed to spread them out.
  const bool is_in_parts = is_complex(key.type) && !is_complex(type);
  Major major =
      (tile.k_major_only && !in_registers) || (is_in_parts && is_a) ? Major::kK : operand.major;
  // A group starts anywhere, so the axis that groups cut can't be the contiguous one.
  if (!tile.takes_any_strides) {
    if (key.group_axis == Groups::Axis::kDepth) major = Major::kMN;
    if (key.group_axis == Groups::Axis::kRows && is_a) major = Major::kK;
    if (first) major = first->major;
  }
  if (operand.encoded) {
    const bool decodes = tile.decodes() && operand.regular && operand.major == major;
    return {.packed = !decodes && key.k > 0,
            .type = type,
            .major = major,
            .planes = 1,
            .encoded = decodes};
  }

  const bool realigns = tile.realigns && operand.contiguous && !key.grouped() &&
                        choice.cluster_m * choice.cluster_n == 1 &&
                        (operand.paired || !tile.loads_pairs);
  const bool in_chunks = operand.regular && tile.loads_chunks;
  const bool loadable =
      tile.takes_any_strides || ((in_chunks || realigns) && operand.major == major);
  const bool has_type =
      is_in_parts ? is_a && operand.major == major && operand.contiguous : operand.type == type;
  const bool direct = loadable && operand.resolved && has_type && !splits;
  return {.packed = !direct && key.k > 0,
          .unaligned = direct && realigns && !operand.regular,
          .type = type,
          .major = major,
          .planes = splits ? 3 : 1,
          .scaling = tile.takes_block_scales ? operand.scaling : Scaling::kNone};
}

// Lays the terms end to end along K. Beside float8, a 16-bit one takes twice its depth.
void feed_terms(Plan& plan) {
  PlanKey& s = plan.key;
  plan.a = feed_of(s.a, true, s, plan.choice);
  plan.b = feed_of(s.b, false, s, plan.choice);
  plan.tail.reserve(s.tail.size());
  for (const TermKey& term : s.tail) {
    plan.tail.push_back({round_up(s.k, plan.choice.tile->block_k),
                         feed_of(term.a, true, s, plan.choice, &plan.a),
                         feed_of(term.b, false, s, plan.choice, &plan.b)});
    const TermPlan& added = plan.tail.back();
    s.k = added.k_begin + term.k * size_of(added.a.type) / size_of(plan.a.type);
  }
}

// Appends lines x length elements for each matrix and plane to the scratch.
Buffer append(int64_t& bytes, int element_bytes, int64_t lines, int64_t length, int64_t inner,
              int64_t outer, int64_t planes) {
  // Long lines start on whole cache lines, which TMA loads fastest.
  const int64_t alignment = length * element_bytes >= 512 ? 128 : kSectorBytes;
  Buffer buffer{.offset = bytes};
  buffer.line_stride = round_up(length, alignment / element_bytes);
  buffer.inner_stride = buffer.line_stride * lines;
  buffer.outer_stride = buffer.inner_stride * inner;
  // Sizes saturate, as expanded tensors can have more elements than 64 bits count.
  const double size = double(buffer.line_stride) * lines * inner * outer * planes * element_bytes;
  if (size > 0x1p56) {
    bytes += int64_t{1} << 56;
    return buffer;
  }
  buffer.plane_stride = buffer.outer_stride * outer;
  bytes += round_up(buffer.plane_stride * planes * element_bytes, 128);
  return buffer;
}

// In one matrix of a slice, at most, for any of the plan's kernels.
int64_t tile_rows_of(const Plan& plan) {
  const PlanKey& s = plan.key;
  const int block_m = plan.choice.tile->block_m;
  const int tile_m = s.program.is_present ? std::min(block_m, kEpilogueRows) : block_m;
  if (s.group_axis == Groups::Axis::kRows) return most_tile_rows(plan.slice.m, s.groups, tile_m);
  return ceil_div(plan.slice.m, tile_m) * std::max<int64_t>(1, s.groups);
}

Scratch lay_out_scratch(const Plan& plan) {
  const PlanKey& key = plan.key;
  const Slice& slice = plan.slice;
  Scratch scratch;
  const auto append_operand = [&](const OperandKey& operand, int element_bytes, int64_t lines,
                                  int64_t length, int planes) {
    const int64_t inner = key.grouped() ? key.groups : slice.inner;
    return append(scratch.bytes, element_bytes, lines, length, operand.varies_inner ? inner : 1,
                  operand.varies_outer ? slice.outer : 1, planes);
  };
  const auto append_packed = [&](const OperandKey& operand, const Feed& feed, int64_t extent,
                                 int64_t depth, int matrices) {
    if (!feed.packed) return Buffer{};
    const bool k_major = feed.major == Major::kK;
    return append_operand(operand, size_of(feed.type), k_major ? extent : depth,
                          k_major ? depth : extent, feed.planes * matrices);
  };
  const int64_t depth = plan.first_depth() * plan.parts;
  scratch.a = append_packed(key.a, plan.a, slice.m, depth, 1);
  scratch.b = append_packed(key.b, plan.b, slice.n * plan.parts, depth, plan.products());
  for (size_t i = 0; i < plan.tail.size(); ++i) {
    const auto& [k, a, b] = key.tail[i];
    scratch.tail.push_back({append_packed(a, plan.tail[i].a, slice.m, k, 1),
                            append_packed(b, plan.tail[i].b, slice.n, k, plan.products())});
  }
  if (plan.quantizes()) {
    const int64_t blocks = ceil_div(depth, kScaleBlock);
    scratch.a_scales = append_operand(key.a, sizeof(float), blocks, slice.m, 1);
    scratch.b_scales = append_operand(key.b, sizeof(float), blocks, ceil_div(slice.n, kScaleBlock),
                                      plan.products());
  }
  if (plan.reduces) {
    const int64_t planes = plan.partial_planes() * key.program.products;
    const bool by_column = plan.has_partials_by_column();
    scratch.partials =
        append(scratch.bytes, size_of(sum_type(key.type)), by_column ? slice.n : slice.m,
               by_column ? slice.m : slice.n, slice.inner, slice.outer, planes);
  }
  if (const ProgramKey& program = key.program; program.is_present) {
    const Tile& tile = plan.program_tile();
    const int size = size_of(sum_type(key.type));
    scratch.row_partials =
        append(scratch.bytes, size, ceil_div(slice.n, tile.block_n / plan.products()), slice.m,
               slice.inner, slice.outer, program.row_reductions);
    scratch.column_partials =
        append(scratch.bytes, size, ceil_div(slice.m, tile.reduced_rows) + key.groups, slice.n,
               slice.inner, slice.outer, program.column_reductions);
  }
  const auto append_table = [&](int64_t bytes) {
    return append(scratch.bytes, 1, 1, bytes, 1, 1, 1);
  };
  if (key.grouped()) {
    scratch.safe_ends = append_table(key.groups * sizeof(int64_t));
    if (key.group_axis == Groups::Axis::kRows)
      scratch.tile_rows = append_table(tile_rows_of(plan) * sizeof(GroupRows));
  }
  if (plan.b.packed && plan.b.planes > 1) {
    const auto append_flags = [&](const Feed& feed, const Buffer& packed) {
      const int64_t values = feed.planes > 1 ? packed.plane_stride : 0;
      return append_table(round_up(ceil_div(values, SplitFlags::kValuesEach), 128));
    };
    scratch.a_flags = append_flags(plan.a, scratch.a);
    scratch.b_flags = append_flags(plan.b, scratch.b);
  }
  return scratch;
}

// Cuts `extent` into about half as many more parts, equal and each a multiple of `step`.
int64_t shorter(int64_t slice, int64_t extent, int64_t step) {
  const int64_t parts = ceil_div(extent, slice);
  const int64_t even = round_up(ceil_div(extent, parts + (parts + 1) / 2), step);
  return std::min(even, round_up(slice, step) - step);
}

// What slices and splits start on. 16 elements keep every slice of a regular operand regular.
int64_t granule_of(const Plan& plan) {
  if (plan.key.has_codes()) return 1 << kMostGroupBits;
  return plan.key.has_block_scales() || plan.quantizes() ? kScaleBlock : 16;
}

// Shortens one axis of the slice: whichever saves memory at the least cost in repeated packing.
bool shrink(Plan& plan, bool too_many_items) {
  const PlanKey& s = plan.key;
  Slice& slice = plan.slice;
  const auto try_axis = [&](int64_t& length, int64_t extent, int64_t step) {
    if (length <= step) return false;
    const Slice whole = slice;
    const int64_t before = length;
    length = shorter(before, extent, step);
    if (plan.mirrored != Mirrored::kNothing) slice.m = slice.n = std::min(slice.m, slice.n);
    const double saved = 1 - double(lay_out_scratch(plan).bytes) / plan.scratch.bytes;
    if (too_many_items || plan.scratch.bytes >> 56 || saved > 0.25 * (before - length) / before) {
      return true;
    }
    slice = whole;
    return false;
  };
  const auto try_outputs = [&](int64_t step) {
    // Whole tiles of the epilogue kernel keep a row's reduction in one order, however it is sliced.
    const int64_t n_step = s.program.row_reductions ? kEpilogueColumns : step;
    if (plan.mirrored != Mirrored::kNothing) return try_axis(slice.n, s.n, n_step);
    return slice.m >= slice.n ? try_axis(slice.m, s.m, step) || try_axis(slice.n, s.n, n_step)
                              : try_axis(slice.n, s.n, n_step) || try_axis(slice.m, s.m, step);
  };
  if (try_axis(slice.outer, s.outer, 1) || try_axis(slice.inner, s.inner, 1)) return true;
  // Where K is split anyway, cutting it packs nothing twice, and leaves each launch all its tiles.
  const bool may_cut_k = plan.tail.empty();
  if (may_cut_k && plan.reduces && !s.batch_invariant && slice.k > plan.split_depth) {
    slice.k = shorter(slice.k, s.k, plan.split_depth);
    return true;
  }
  if (std::max(slice.m, slice.n) > 1024 && try_outputs(256)) return true;
  if (may_cut_k && !s.grouped() && !too_many_items && slice.k > kInvariantSplitDepth) {
    plan.split_depth = std::min(plan.split_depth, kInvariantSplitDepth);
    plan.reduces = true;
    slice.k = shorter(slice.k, s.k, plan.split_depth);
    return true;
  }
  return try_outputs(granule_of(plan));
}

int64_t scratch_limit(const Plan& plan) {
  // No slicing saves a group's end, or its partial results for one tile's columns.
  const PlanKey& s = plan.key;
  const int64_t values = 1 + s.program.column_reductions * kEpilogueColumns;
  return (plan.packs() ? kPackingScratchLimit : kScratchLimit) +
         s.groups * values * sizeof(int64_t);
}

bool fit_slices(Plan& plan, int64_t limit, const Device& device) {
  // A HIP grid has fewer than 2^32 threads.
  const int64_t most_items = device.architecture.starts_with("gfx") ? 1 << 21 : kLaunchLimit;
  const PlanKey& s = plan.key;
  const Tile& tile = *plan.choice.tile;
  const int64_t longest = kLaunchLimit / plan.parts;
  Slice& slice = plan.slice;
  slice = {s.outer, s.inner, std::min(s.m, longest), std::min(s.n, longest), s.k};
  if (s.k > longest) {
    if (s.grouped() || !plan.tail.empty()) return false;
    plan.split_depth = std::min(plan.split_depth, longest);
    plan.reduces = true;
    slice.k = longest / plan.split_depth * plan.split_depth;
  }
  while (true) {
    plan.scratch = lay_out_scratch(plan);
    const double items = double(slice.outer) * slice.inner * tile_rows_of(plan) *
                         ceil_div(slice.n * plan.parts, tile.block_n / plan.products()) *
                         std::max<int64_t>(1, ceil_div(slice.k, plan.split_depth));
    if (items <= most_items && plan.scratch.bytes <= limit) break;
    if (!shrink(plan, items > most_items)) return false;
  }
  plan.slices = ceil_div(s.outer, slice.outer) * ceil_div(s.inner, slice.inner) *
                ceil_div(s.m, slice.m) * ceil_div(s.n, slice.n) *
                (s.k == 0 ? 1 : ceil_div(s.k, slice.k));
  return true;
}

// Whether the tile's own kernel runs the program. The order of a row's reduction depends on the
// tile, so batch invariance leaves that to the epilogue kernel.
bool fuses(const PlanKey& s, const Tile& tile) {
  const ProgramKey& program = s.program;
  if (s.quantizes_results) return tile.quantizes_results && program.products == 1;
  return program.products == 0 || (program.products <= tile.fused_products &&
                                   !(s.batch_invariant && program.row_reductions));
}

// Whether the sums at (i, j) and (j, i) of a Gram matrix get the same terms in the same order.
// Each block of a cluster along K starts from its own split.
bool sums_symmetrically(const PlanKey& s, const Choice& choice) {
  return !is_complex(s.type) && choice.tile->math != Math::kSplit && !quantizes(s, *choice.tile) &&
         choice.cluster_k <= 2;
}

Mirrored what_to_mirror(const PlanKey& s) {
  const bool is_uniform = !s.program.is_present && !s.c_bytes && !s.has_bias && !s.has_scales;
  const bool keeps_conjugates = !s.has_alpha && s.activation == Transform::kNone;
  return is_uniform && (s.gram == Gram::kSymmetric || keeps_conjugates) ? Mirrored::kResults
                                                                        : Mirrored::kSums;
}

// Whether the sums of the real product, read as pairs, are the complex result.
bool stores_parts(const PlanKey& s) {
  return s.d_aligned && !s.d_column_major && !s.c_bytes && !s.has_bias && !s.has_scales &&
         !s.has_alpha && s.activation == Transform::kNone && s.outputs == 1;
}

// Tiles on the diagonal then store some results twice, so the two must have the same bits. Only a
// persistent tile stores columns as fast as rows.
bool can_store_twice(const Plan& plan) {
  const PlanKey& s = plan.key;
  return plan.choice.tile->persistent && sums_symmetrically(s, plan.choice) && !plan.reduces &&
         plan.slices == 1 && s.d_aligned && s.outputs == 1 && s.activation == Transform::kNone;
}

std::optional<Plan> plan_with(Mirrored mirrored, const PlanKey& original, Choice choice,
                              const Device& device) {
  const Tile& tile = *choice.tile;
  Plan plan{
      .choice = choice, .key = choice.swap ? swapped(original) : original, .mirrored = mirrored};
  const PlanKey& s = plan.key;
  feed_terms(plan);
  plan.parts = is_complex(s.type) && !is_complex(plan.b.type) ? 2 : 1;

  const int64_t step = std::lcm(granule_of(plan), tile.block_k);
  plan.split_depth = round_up(std::max<int64_t>(1, ceil_div(s.k, choice.splits)), step);
  if (s.batch_invariant && !s.grouped()) plan.split_depth = kInvariantSplitDepth;
  // Split float32 overwrites some results with repaired ones, which would read c after it is gone.
  plan.reduces = (s.k > plan.split_depth && choice.cluster_k == 1) || !s.usual_epilogue ||
                 (tile.math == Math::kSplit && s.in_place) || mirrored == Mirrored::kSums ||
                 (plan.parts > 1 && !stores_parts(s)) || (s.program.is_present && !fuses(s, tile));
  if (!fit_slices(plan, scratch_limit(plan), device)) return std::nullopt;

  // Where the reduce kernel runs anyway, it adds up the splits too.
  if (choice.cluster_k > 1 && plan.reduces) {
    choice.cluster_k = 1;
    return make_plan(original, choice, device);
  }
  plan.choice.splits = std::max<int64_t>(1, ceil_div(s.k, plan.split_depth));
  if (choice.cluster_k > 1) plan.choice.cluster_k = plan.choice.splits;
  if (mirrored == Mirrored::kResults && can_store_twice(plan)) plan.mirrored = Mirrored::kStores;
  plan.microseconds = predict_microseconds(plan, device);
  return plan;
}

}  // namespace

Gpu::Gpu(Device facts) : device(std::move(facts)) {
  for (Tile tile : built_tiles()) {
    const std::string list = std::string(" ") + tile.architectures + " ";
    if (list.find(" " + device.architecture + " ") == std::string::npos) continue;
    // The compiler has made the registers fit. The largest block leaves no shared memory over.
    const int reserved = device.reserved_shared_bytes;
    tile.blocks_per_sm =
        std::min({tile.blocks_per_sm, device.resident_threads / tile.threads,
                  (device.shared_bytes + reserved) / std::max(1, tile.shared_bytes + reserved)});
    if (tile.blocks_per_sm > 0) tiles.push_back(tile);
  }
}

std::optional<DType> operand_type(const PlanKey& key, const Tile& tile) {
  const auto lists = [&](DType type) { return (tile.types & type_bit(type)) != 0; };
  if (quantizes(key, tile)) {
    const DType e4m3 = lists(DType::kFloat8E4M3) ? DType::kFloat8E4M3 : DType::kFloat8E4M3Fnuz;
    return lists(e4m3) ? std::optional(e4m3) : std::nullopt;
  }
  // A value times its scale would not fit bfloat16.
  if (key.has_block_scales() && !tile.takes_block_scales) {
    const bool is_exact = lists(DType::kFloat32) && tile.math == Math::kNative;
    return is_exact ? std::optional(DType::kFloat32) : std::nullopt;
  }
  if (!is_float8(key.type)) {
    if (lists(key.type)) return key.type;
    const bool comes_in_parts = lists(real_type(key.type)) && tile.splits_k &&
                                key.a.type == key.type && key.b.type == key.type && !key.grouped();
    return comes_in_parts ? std::optional(real_type(key.type)) : std::nullopt;
  }
  const bool mixed = key.a.type != key.b.type;
  if (lists(key.a.type) && lists(key.b.type) && (!mixed || tile.mixes_float8)) {
    return key.type;
  }
  // bfloat16 holds every value of every float8 type.
  return lists(DType::kBFloat16) ? std::optional(DType::kBFloat16) : std::nullopt;
}

Triangle Plan::triangle(int64_t side) const {
  const Tile& tile = *choice.tile;
  // The small family, which can't split K either, has an order of its own.
  if (mirrored == Mirrored::kNothing || !tile.splits_k) return {};
  const uint32_t rows = tile.block_m * choice.cluster_m;
  const uint32_t columns = tile.block_n * choice.cluster_n / parts;
  const uint32_t square = std::max(rows, columns), least = std::min(rows, columns);
  if (side <= square || square % least != 0 || !std::has_single_bit(square / least)) return {};
  return {.squares = uint32_t(ceil_div(side, square)),
          .row_bits = uint32_t(std::countr_zero(square / rows)),
          .column_bits = uint32_t(std::countr_zero(square / columns)),
          .last_row = uint32_t((side - 1) / rows),
          .last_column = uint32_t((side - 1) / columns)};
}

std::optional<Plan> make_plan(const PlanKey& s, const Choice& choice, const Device& device) {
  if (s.gram == Gram::kNo) return plan_with(Mirrored::kNothing, s, choice, device);
  const auto mirrored = plan_with(what_to_mirror(s), s, choice, device);
  if (!sums_symmetrically(s, choice)) return mirrored;
  const auto whole = plan_with(Mirrored::kNothing, s, choice, device);
  return mirrored && (!whole || mirrored->microseconds < whole->microseconds) ? mirrored : whole;
}

std::optional<Plan> with_less_scratch(Plan plan, int64_t bytes, const Device& device) {
  return fit_slices(plan, bytes, device) ? std::optional(plan) : std::nullopt;
}

int64_t resident_clusters(const Tile& tile, int cluster_size, const Device& device) {
  const int64_t count =
      cluster_size == 1 ? device.multiprocessors : device.resident_clusters[cluster_size];
  return std::max<int64_t>(1, count) * tile.blocks_per_sm;
}

}  // namespace tilegemm::detail
