// Runs a plan, a slice at a time: pack, multiply, and then reduce, or finish and combine.
#include "plan/execute.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "passes/passes.h"
#include "plan/program_passes.h"
#include "plan/slices.h"

namespace tilegemm::detail {
namespace {

class Execution {
 public:
  Execution(const Problem& problem, const Plan& plan, const Device& device, const Stream& stream,
            ScratchSource& source)
      : problem_(problem),
        plan_(plan),
        device_(device),
        stream_(stream),
        scratch_(plan.scratch.bytes ? static_cast<char*>(source.allocate(plan.scratch.bytes))
                                    : nullptr) {
    if (problem.program) program_.emplace(problem, plan, device, stream, scratch_, source);
  }

  void run() {
    const Slice& step = plan_.slice;
    Corner at{};
    for (at.outer = 0; at.outer < problem_.batch.outer; at.outer += step.outer) {
      for (at.inner = 0; at.inner < problem_.batch.inner; at.inner += step.inner) {
        for (at.n = 0; at.n < problem_.n; at.n += step.n) {
          for (at.m = 0; at.m < problem_.m; at.m += step.m) run_results(at);
        }
      }
    }
  }

 private:
  void run_results(Corner at) {
    const int launches = plan_.reduces ? plan_.signature.program.products : 1;
    for (int product = 0; product < launches; ++product) {
      at.k = 0;
      do run_slice(at, product);
      while ((at.k += plan_.slice.k) < problem_.k);
    }
    if (!program_) return;
    at.k = 0;
    const Launch launch = slice_at(at, 0);
    if (plan_.reduces) program_->finish(launch, partials(0), partials(launches - 1));
    program_->combine(launch, at);
  }

  void run_slice(const Corner& at, int product) {
    Launch launch = slice_at(at, product);
    if (!plan_.reduces) {
      if (program_) program_->direct_reductions(launch);
      return multiply(launch);
    }

    // A later slice of K leaves the first plane of partial sums alone: it holds the sum so far.
    const Epilogue formula = launch.epilogue;
    const int64_t carried = at.k > 0;
    launch.split_stride = plan_.scratch.partials.plane_stride;
    launch.epilogue = storing_in(moved(partials(product), carried * launch.split_stride));
    multiply(launch);

    const int64_t count = launch.splits + carried;
    if (!program_ && at.k + launch.k == problem_.k) return reduce(launch, product, count, formula);
    if (count > 1) reduce(launch, product, count, storing_in(partials(product)));
  }

  Launch slice_at(const Corner& at, int product) const {
    const Slice& size = plan_.slice;
    Matrix second = problem_.b;
    second.data = problem_.second_b;
    Launch launch{
        .m = std::min(size.m, problem_.m - at.m),
        .n = std::min(size.n, problem_.n - at.n),
        .k = std::min(size.k, problem_.k - at.k),
        .batch = {std::min(size.outer, problem_.batch.outer - at.outer),
                  std::min(size.inner, problem_.batch.inner - at.inner)},
        .a = moved(problem_.a, at, at.m, at.k),
        .b = moved(product == 0 ? problem_.b : second, at, at.k, at.n),
        .second_b = plan_.reduces ? nullptr : moved(second, at, at.k, at.n).data,
        .a_major = plan_.a.major,
        .b_major = plan_.b.major,
        .a_strays = plan_.a.strays,
        .b_strays = plan_.b.strays,
        .a_padded = plan_.a.packed,
        .b_padded = plan_.b.packed,
        .groups = problem_.groups,
        .split_depth = plan_.split_depth,
        .a_plane_stride = plan_.a.planes > 1 ? plan_.scratch.a.plane_stride : 0,
        .b_plane_stride = plan_.b.planes > 1 ? plan_.scratch.b.plane_stride : 0,
        .a_flags = flags(plan_.scratch.a_flags, problem_.a),
        .cluster_m = plan_.choice.cluster_m,
        .cluster_n = plan_.choice.cluster_n,
        .cluster_k = plan_.choice.cluster_k,
        .placed = plan_.choice.placed,
        .epilogue = problem_.epilogue,
    };
    launch.splits = std::max<int64_t>(1, ceil_div(launch.k, launch.split_depth));
    if (Groups& groups = launch.groups; plan_.signature.grouped()) {
      const bool cuts_rows = groups.axis == Groups::Axis::kRows;
      groups.first_row = cuts_rows ? at.m : 0;
      groups.extent = cuts_rows ? problem_.m : problem_.k;
      groups.safe_ends = reinterpret_cast<int64_t*>(scratch_ + plan_.scratch.safe_ends.offset);
      groups.tile_rows = reinterpret_cast<GroupRows*>(scratch_ + plan_.scratch.tile_rows.offset);
    }
    if (plan_.slices > 1)
      for_each_matrix(launch.epilogue, [&](Matrix& it) { it = moved(it, at, at.m, at.n); });
    return launch;
  }

  void multiply(Launch& launch) {
    if (!splits_float32()) return pack_and_launch(launch);
    const Repair repair{launch, flags_of_b()};
    launch.epilogue.numbers[slot::kAlpha].real /= kSplitScale * kSplitScale;
    launch_clear(any_flag(), plan_.scratch.bytes - plan_.scratch.any_flag.offset, stream_);
    packed_a_ = packed_b_[0] = {};
    pack_and_launch(launch);
    launch_repair(repair, device_, stream_);
  }

  void pack_and_launch(Launch& launch) {
    const Tile& tile = *plan_.choice.tile;
    const auto feed_b = [&](void* data, int product) {
      Matrix b = transposed(launch.b);
      b.data = data;
      Buffer buffer = plan_.scratch.b;
      buffer.offset += product * buffer.plane_stride * size_of(plan_.b.type);
      return transposed(
          feed(launch, b, launch.n, plan_.b, buffer, flags_of_b(), packed_b_[product]));
    };
    pack_count_ = 0;
    launch.a =
        feed(launch, launch.a, launch.m, plan_.a, plan_.scratch.a, launch.a_flags, packed_a_);
    if (launch.second_b) launch.second_b = feed_b(launch.second_b, 1).data;
    launch.b = feed_b(launch.b.data, 0);
    launch_packs({packs_, pack_count_}, stream_);

    const KernelHandle* compiled = program_ && !plan_.reduces ? &program_->kernel() : nullptr;
    if (!compiled)
      launch.rounding_run = rounding_run(launch.epilogue, sum_type(problem_.type), launch.n);
    launch_group_index(launch, tile.block_m * launch.cluster_m, device_, stream_);
    arrange_tiles(launch, tile, device_);
    tile.launch(tile, compiled, launch, stream_);
  }

  // The extent x k operand as the kernel takes it. Queues its pack, unless the buffer holds it yet.
  Matrix feed(const Launch& launch, const Matrix& source, int64_t extent, const Feed& feed,
              const Buffer& buffer, const SplitFlags& flags, PackJob& held) {
    const bool k_major = feed.major == Major::kK;
    const auto as_lines = [&](const Matrix& matrix) {
      return k_major ? matrix : transposed(matrix);
    };
    const int64_t lines = k_major ? extent : launch.k, length = k_major ? launch.k : extent;
    if (!feed.packed) {
      Matrix direct = as_lines(source);
      direct.type = feed.type;  // They differ only if K is 0.
      if (length == 1) direct.column_stride = 1;
      if (lines == 1) direct.row_stride = 0;
      return as_lines(direct);
    }

    const int64_t inner = plan_.signature.grouped() ? launch.groups.count : launch.batch.inner;
    const PackJob pack{
        .source = as_lines(source),
        .target = view(scratch_, buffer, feed.type, source),
        .rows = lines,
        .columns = length,
        .batch = {source.outer_stride ? launch.batch.outer : 1, source.inner_stride ? inner : 1},
        .plane_stride = feed.planes > 1 ? buffer.plane_stride : 0,
        .flags = {as_lines(flags.bytes), flags.any, flags.limit},
    };
    if (pack.source.data != held.source.data || pack.rows != held.rows ||
        pack.columns != held.columns || pack.batch.count() != held.batch.count()) {
      packs_[pack_count_++] = held = pack;
    }
    return as_lines(pack.target);
  }

  void reduce(const Launch& launch, int product, int64_t count, const Epilogue& epilogue) const {
    const bool by_column = plan_.signature.d_column_major;
    launch_reduce({.partials = by_column ? transposed(partials(product)) : partials(product),
                   .count = count,
                   .stride = launch.split_stride,
                   .left_to_right = problem_.batch_invariant,
                   .m = by_column ? launch.n : launch.m,
                   .n = by_column ? launch.m : launch.n,
                   .batch = launch.batch,
                   .epilogue = by_column ? transposed(epilogue) : epilogue},
                  stream_);
  }

  // Laid out like d, so that the reduce kernel reads and writes along the same axis.
  Matrix partials(int product) const {
    const Buffer& buffer = plan_.scratch.partials;
    const Matrix lines = moved(view(scratch_, buffer, sum_type(problem_.type), problem_.batch),
                               product * plan_.partial_planes() * buffer.plane_stride);
    return plan_.signature.d_column_major ? transposed(lines) : lines;
  }

  // A byte for each row of an extent x k operand.
  SplitFlags flags(const Buffer& buffer, const Matrix& operand) const {
    if (!splits_float32()) return {};
    Matrix line = view(scratch_, buffer, DType::kInt8, operand);
    line.row_stride = 0;
    // No sum of K products of scaled values below the limit can overflow.
    return {transposed(line), any_flag(), float(std::sqrt(0x1p126 / problem_.k) / kSplitScale)};
  }
  SplitFlags flags_of_b() const { return flags(plan_.scratch.b_flags, problem_.b); }
  int8_t* any_flag() const {
    return reinterpret_cast<int8_t*>(scratch_ + plan_.scratch.any_flag.offset);
  }

  bool splits_float32() const { return plan_.b.packed && plan_.b.planes > 1; }

  const Problem& problem_;
  const Plan& plan_;
  const Device& device_;
  const Stream& stream_;
  char* const scratch_;
  PackJob packs_[3];
  size_t pack_count_ = 0;
  PackJob packed_a_, packed_b_[2];
  std::optional<ProgramPasses> program_;
};

}  // namespace

void execute(const Problem& problem, const Plan& plan, const Device& device, const Stream& stream,
             ScratchSource& source) {
  if (plan.choice.swap) return Execution(swapped(problem), plan, device, stream, source).run();
  Execution(problem, plan, device, stream, source).run();
}

}  // namespace tilegemm::detail
