// Runs a plan, a slice at a time: pack, multiply, and then reduce, or finish and combine. A Gram
// matrix is mirrored too.
#include "plan/execute.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "passes/passes.h"
#include "plan/feeder.h"
#include "plan/program_passes.h"
#include "plan/slices.h"

namespace tilegemm::detail {
namespace {

class Execution {
 public:
  Execution(const Problem& problem, const Plan& plan, const Device& device, const Stream& stream,
            void* scratch, ScratchSource& source)
      : problem_(problem),
        plan_(plan),
        device_(device),
        stream_(stream),
        scratch_(static_cast<char*>(scratch)),
        feeder_(problem, plan, stream, scratch_) {
    if (problem.program) program_.emplace(problem, plan, device, stream, scratch_, source);
  }

  void run() {
    const Slice& step = plan_.slice;
    Corner at{};
    for (at.outer = 0; at.outer < problem_.batch.outer; at.outer += step.outer) {
      for (at.inner = 0; at.inner < problem_.batch.inner; at.inner += step.inner) {
        for (at.n = 0; at.n < problem_.n; at.n += step.n) {
          at.m = plan_.mirrored == Mirrored::kNothing ? 0 : at.n;
          for (; at.m < problem_.m; at.m += step.m) run_results(at);
        }
      }
    }
    if (plan_.mirrored != Mirrored::kResults) return;
    for (const Matrix& result : problem_.epilogue.outputs) {
      if (result.data) mirror(result, result, problem_.m, problem_.n, problem_.batch);
    }
  }

 private:
  void run_results(Corner at) {
    const int launches = plan_.reduces ? plan_.key.program.products : 1;
    for (int product = 0; product < launches; ++product) {
      at.k = 0;
      do run_slice(at, product);
      while ((at.k += plan_.slice.k) < depth());
    }
    at.k = 0;
    if (plan_.mirrored == Mirrored::kSums) return finish_both_sides(at);
    if (program_) finish(at, partials(0), partials(launches - 1));
  }

  // The slice, and the one across the diagonal from it.
  void finish_both_sides(Corner at) {
    const Launch launch = slice_at(at, 0);
    const Matrix sums = partials(0);
    const Matrix turned = at.m == at.n ? sums : moved(sums, plan_.scratch.partials.plane_stride);
    mirror(sums, turned, launch.m, launch.n, launch.batch);
    finish(at, sums, sums);
    std::swap(at.m, at.n);
    if (at.m != at.n) finish(at, turned, turned);
  }

  // All that is left once a slice's sums are complete.
  void finish(const Corner& at, const Matrix& first_sums, const Matrix& second_sums) {
    const Launch launch = slice_at(at, 0);
    if (!program_) return reduce(launch, first_sums, 1, launch.epilogue);
    if (plan_.reduces) program_->finish(launch, first_sums, second_sums);
    program_->combine(launch, at);
  }

  void run_slice(const Corner& at, int product) {
    Launch launch = slice_at(at, product);
    if (at.m == at.n) launch.triangle = plan_.triangle(launch.m);
    if (!plan_.reduces) {
      if (program_) program_->direct_reductions(launch);
      if (Matrix* outputs = launch.epilogue.outputs; plan_.mirrored == Mirrored::kStores)
        outputs[slot::kPreActivation] = transposed(outputs[slot::kD]);
      return multiply(launch, at, product);
    }

    // A later slice of K leaves the first plane of partial sums alone: it holds the sum so far.
    const Epilogue formula = launch.epilogue;
    const int64_t carried = at.k > 0;
    const Matrix sums = partials(product);
    launch.split_stride = plan_.scratch.partials.plane_stride;
    launch.epilogue = storing_in(moved(sums, carried * launch.split_stride));
    multiply(launch, at, product);

    const int64_t count = launch.splits + carried;
    const bool ends_here = !program_ && plan_.mirrored != Mirrored::kSums;
    if (ends_here && at.k + launch.k == depth()) return reduce(launch, sums, count, formula);
    if (count > 1 && !plan_.program_adds_up(count)) reduce(launch, sums, count, storing_in(sums));
  }

  Launch slice_at(const Corner& at, int product) const {
    const Slice& size = plan_.slice;
    const Operand &a = problem_.a, &b = problem_.b[product];
    Launch launch{
        .m = std::min(size.m, problem_.m - at.m),
        .n = std::min(size.n, problem_.n - at.n),
        .k = std::min(size.k, depth() - at.k),
        .batch = {std::min(size.outer, problem_.batch.outer - at.outer),
                  std::min(size.inner, problem_.batch.inner - at.inner)},
        .a = moved(a.matrix, at, at.m, at.k),
        .b = moved(b.matrix, at, at.k, at.n),
        .a_major = plan_.a.major,
        .b_major = plan_.b.major,
        .a_unaligned = plan_.a.unaligned,
        .b_unaligned = plan_.b.unaligned,
        .a_padded = plan_.a.packed && !plan_.quantizes(),
        .b_padded = plan_.b.packed && !plan_.quantizes() && !plan_.key.b.encoded,
        .split_depth = plan_.split_depth,
        .cluster_m = plan_.choice.cluster_m,
        .cluster_n = plan_.choice.cluster_n,
        .cluster_k = plan_.choice.cluster_k,
        .placed = plan_.choice.placed,
        .groups = problem_.groups,
        .epilogue = problem_.epilogue,
        .a_plane_stride = plan_.a.planes > 1 ? plan_.scratch.a.plane_stride : 0,
        .b_plane_stride = plan_.b.planes > 1 ? plan_.scratch.b.plane_stride : 0,
        .split_flags = split_flags(),
        .result_scales = problem_.result_scales,
    };
    launch.splits = std::max<int64_t>(1, ceil_div(launch.k, launch.split_depth));
    if (Groups& groups = launch.groups; plan_.key.grouped()) {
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

  void multiply(Launch& launch, const Corner& at, int product) {
    if (plan_.parts == 1) return multiply_reals(launch, at, product);
    // The operands stay complex until they are fed.
    Launch real = launch;
    for (int64_t* size : {&real.n, &real.k, &real.split_depth, &real.split_stride}) *size *= 2;
    real.epilogue = storing_in(side_by_side(launch.epilogue.outputs[slot::kD]));
    multiply_reals(real, at, product);
  }

  void multiply_reals(Launch& launch, const Corner& at, int product) {
    if (!splits_float32()) return feed_and_launch(launch, at, product);
    const Repair repair{launch, plan_.parts > 1};
    launch.epilogue.numbers[slot::kAlpha].real /= kSplitScale * kSplitScale;
    feed_and_launch(launch, at, product);
    launch_repair(repair, device_, stream_);
  }

  void feed_and_launch(Launch& launch, const Corner& at, int product) {
    const Term first = feeder_.feed_first(launch, at, product);
    launch.a = first.a.matrix, launch.a_scales = first.a.scales;
    launch.b = first.b[0].matrix, launch.b_scales = first.b[0].scales;
    launch.second_b = first.b[1].matrix.data;
    launch.second_b_scales = first.b[1].scales.matrix.data;
    if (plan_.tail.empty()) return launch_tile(launch, {&first, 1});

    std::vector<Term> terms;
    terms.reserve(1 + plan_.tail.size());
    terms.push_back(first);
    for (size_t i = 0; i < plan_.tail.size(); ++i)
      terms.push_back(feeder_.feed_tail(i, launch, at, product));
    launch_tile(launch, terms);
  }

  void launch_tile(Launch& launch, Terms terms) const {
    const Tile& tile = *plan_.choice.tile;
    const KernelHandle* compiled = program_ ? program_->tile_kernel() : nullptr;
    if (!compiled)
      launch.rounding_run = rounding_run(launch.epilogue, sum_type(problem_.type), launch.n);
    launch_group_index(launch, tile.block_m * launch.cluster_m, device_, stream_);
    arrange_tiles(launch, tile, device_);
    tile.launch(tile, compiled, launch, terms, stream_);
  }

  void mirror(const Matrix& source, const Matrix& target, int64_t rows, int64_t columns,
              Batch batch) const {
    const bool conjugates = plan_.key.gram == Gram::kHermitian;
    launch_mirror({source, target, rows, columns, batch, conjugates}, stream_);
  }

  void reduce(const Launch& launch, const Matrix& sums, int64_t count,
              const Epilogue& epilogue) const {
    const bool by_column = plan_.has_partials_by_column();
    launch_reduce({.partials = by_column ? transposed(sums) : sums,
                   .count = count,
                   .stride = launch.split_stride,
                   .left_to_right = problem_.batch_invariant,
                   .m = by_column ? launch.n : launch.m,
                   .n = by_column ? launch.m : launch.n,
                   .batch = launch.batch,
                   .epilogue = by_column ? transposed(epilogue) : epilogue},
                  stream_);
  }

  Matrix partials(int product) const {
    const Buffer& buffer = plan_.scratch.partials;
    const Matrix lines = moved(view(scratch_, buffer, sum_type(problem_.type), problem_.batch),
                               product * plan_.partial_planes() * buffer.plane_stride);
    return plan_.has_partials_by_column() ? transposed(lines) : lines;
  }

  // Of both operands.
  SplitFlags split_flags() const {
    if (!splits_float32()) return {};
    const Buffer &a = plan_.scratch.a_flags, &b = plan_.scratch.b_flags;
    // No sum of K products of scaled values below the limit can overflow.
    const double limit = std::sqrt(0x1p126 / problem_.k / plan_.parts) / kSplitScale;
    return {reinterpret_cast<int8_t*>(scratch_ + a.offset), uint32_t(a.line_stride + b.line_stride),
            float(limit)};
  }

  int64_t depth() const { return plan_.tail.empty() ? problem_.k : plan_.key.k; }
  bool splits_float32() const { return plan_.b.packed && plan_.b.planes > 1; }

  const Problem& problem_;
  const Plan& plan_;
  const Device& device_;
  const Stream& stream_;
  char* const scratch_;
  Feeder feeder_;
  std::optional<ProgramPasses> program_;
};

}  // namespace

void execute(const Problem& problem, const Plan& plan, const Device& device, const Stream& stream,
             ScratchSource& source) {
  void* scratch = nullptr;
  // Its caller can't turn to another library, and slices change no bit of its result.
  if (plan.scratch.bytes && problem.batch_invariant) {
    scratch = source.allocate_if_room(plan.scratch.bytes);
    if (const auto smaller =
            scratch ? std::nullopt : with_less_scratch(plan, plan.scratch.bytes / 4, device)) {
      return execute(problem, *smaller, device, stream, source);
    }
  }
  if (plan.scratch.bytes && !scratch) scratch = source.allocate(plan.scratch.bytes);
  const auto run = [&](const Problem& it) {
    Execution(it, plan, device, stream, scratch, source).run();
  };
  plan.choice.swap ? run(swapped(problem)) : run(problem);
}

}  // namespace tilegemm::detail
