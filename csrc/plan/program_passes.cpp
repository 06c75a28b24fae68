#include "plan/program_passes.h"

#include "passes/passes.h"

namespace tilegemm::detail {
namespace {

// The type of a program's arithmetic.
DType value_type(const Problem& problem) {
  return problem.type == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

// A reduction of the columns of groups has a result for each group.
Batch results_of(Reduction reduction, const Batch& batch, const Groups& groups) {
  return reduction.of_columns && groups.axis == Groups::Axis::kRows ? Batch{1, groups.count}
                                                                    : batch;
}

const KernelHandle& kernel_of(const Problem& problem, const Plan& plan, const Device& device,
                              int index) {
  if (problem.result_scales.data && (plan.reduces || plan.slices > 1)) throw NoKernel();
  return compiled_kernel(*problem.program, kernel_variant(problem, plan), device, index);
}

Variant main_loop_of(const Plan& plan) {
  const Tile& tile = *plan.choice.tile;
  const auto major = [&](const Feed& feed) {
    return tile.takes_any_strides ? Major::kK : feed.major;
  };
  return {.tile = &tile,
          .is_grouped = plan.key.grouped(),
          .is_sum = !plan.tail.empty(),
          .tail_type = plan.tail.empty() ? DType{} : plan.tail[0].a.type,
          .operand_types = {plan.a.type, plan.b.type},
          .majors = {major(plan.a), major(plan.b)}};
}

}  // namespace

Variant kernel_variant(const Problem& problem, const Plan& plan) {
  const DType sums = sum_type(problem.type);
  Variant variant = &plan.program_tile() != &kEpilogueTile
                        ? main_loop_of(plan)
                        : Variant{.tile = &kEpilogueTile,
                                  .is_grouped = plan.key.grouped(),
                                  .operand_types = {sums, sums}};
  variant.describe_slots(problem.epilogue, problem.n);
  return variant;
}

std::optional<Variant> storing_variant(const Plan& plan) {
  return plan.reduces && !plan.tail.empty() ? std::optional(main_loop_of(plan)) : std::nullopt;
}

ProgramPasses::ProgramPasses(const Problem& problem, const Plan& plan, const Device& device,
                             const Stream& stream, char* scratch, ScratchSource& source)
    : problem_(problem),
      plan_(plan),
      device_(device),
      stream_(stream),
      scratch_(scratch),
      kernel_(kernel_of(problem, plan, device, stream.device)) {
  if (const auto storing = storing_variant(plan))
    storing_kernel_ = &compiled_kernel(*problem.program, *storing, device, stream.device);
  for (int slot = 0; slot < kOutputSlots; ++slot) {
    const Reduction reduction = problem.program->reductions[slot];
    const bool is_cut = reduction.of_columns ? plan.slice.m < problem.m : plan.slice.n < problem.n;
    if (!is_reduced(slot) || !is_cut) continue;
    const Batch batch = results_of(reduction, problem.batch, problem.groups);
    const int64_t lines = reduction.of_columns ? problem.n : problem.m;
    so_far_[slot] = {.data = source.allocate(batch.count() * lines * size_of(value_type(problem))),
                     .row_stride = !reduction.of_columns,
                     .column_stride = reduction.of_columns,
                     .outer_stride = batch.inner * lines,
                     .inner_stride = lines,
                     .type = value_type(problem)};
  }
}

void ProgramPasses::direct_reductions(Launch& launch) const {
  for (int slot = 0; slot < kOutputSlots; ++slot) {
    if (!is_reduced(slot)) continue;
    launch.epilogue.outputs[slot] = partials(slot);
    launch.reduced_outputs |= 1 << slot;
  }
}

void ProgramPasses::finish(const Launch& slice, const Matrix& first_sums,
                           const Matrix& second_sums) const {
  Launch launch{.m = slice.m,
                .n = slice.n,
                .batch = slice.batch,
                .a = first_sums,
                .b = second_sums,
                .split_stride = plan_.scratch.partials.plane_stride,
                .groups = slice.groups,
                .epilogue = slice.epilogue,
                .stored_splits = plan_.program_adds_up(slice.splits) ? int(slice.splits) : 1};
  direct_reductions(launch);
  launch_group_index(launch, kEpilogueRows, device_, stream_);
  arrange_tiles(launch, kEpilogueTile, device_);
  kEpilogueTile.launch(kEpilogueTile, &kernel_, launch, {}, stream_);
}

void ProgramPasses::combine(const Launch& launch, const Corner& at) const {
  const Tile& tile = plan_.program_tile();
  for (int slot = 0; slot < kOutputSlots; ++slot) {
    if (!is_reduced(slot)) continue;
    const Reduction reduction = problem_.program->reductions[slot];
    const bool down = reduction.of_columns;
    const auto as_lines = [&](const Matrix& matrix) { return down ? transposed(matrix) : matrix; };
    const Matrix so_far = as_lines(moved(so_far_[slot], at, at.m, at.n));
    const int64_t before = down ? at.m : at.n, length = down ? launch.m : launch.n;
    const int64_t whole_length = down ? problem_.m : problem_.n;
    const bool is_last = before + length == whole_length;
    launch_combine({.reduction = reduction,
                    .partials = as_lines(partials(slot)),
                    .so_far = before > 0 ? so_far : Matrix{},
                    .result = is_last ? as_lines(launch.epilogue.outputs[slot]) : so_far,
                    .lines = down ? launch.n : launch.m,
                    .length = length,
                    .whole_length = whole_length,
                    .piece_length = down ? tile.reduced_rows : tile.block_n / plan_.products(),
                    .batch = results_of(reduction, launch.batch, launch.groups),
                    .groups = launch.groups,
                    .is_last = is_last,
                    .left_to_right = problem_.batch_invariant && !down},
                   stream_);
  }
}

// Rows by pieces, or pieces by columns. Either way, a piece's results are neighbours.
Matrix ProgramPasses::partials(int slot) const {
  const bool down = problem_.program->reductions[slot].of_columns;
  int plane = 0;
  for (int earlier = 0; earlier < slot; ++earlier) {
    plane += is_reduced(earlier) && problem_.program->reductions[earlier].of_columns == down;
  }
  const Buffer& buffer = down ? plan_.scratch.column_partials : plan_.scratch.row_partials;
  const Matrix pieces = moved(view(scratch_, buffer, value_type(problem_), problem_.batch),
                              plane * buffer.plane_stride);
  return down ? pieces : transposed(pieces);
}

bool ProgramPasses::is_reduced(int slot) const {
  return problem_.program->reductions[slot].reducer != Reducer::kNone &&
         problem_.epilogue.outputs[slot].data;
}

}  // namespace tilegemm::detail
