// The launchers of every family but wgmma, which has its own in cuda/wgmma.cu.
#include <utility>

#include "launch/formula.h"
#include "launch/tile.h"

namespace tilegemm::detail {
namespace {

// Threads and waves spread over the inner level of the batch only.
SmallLaunch with_longer_level_inside(const Launch& given) {
  SmallLaunch small{.launch = given};
  Launch& launch = small.launch;
  if (launch.batch.outer > launch.batch.inner) {
    const auto swap_levels = [](Matrix& it) { std::swap(it.outer_stride, it.inner_stride); };
    std::swap(launch.batch.outer, launch.batch.inner);
    swap_levels(launch.a);
    swap_levels(launch.b);
    for_each_matrix(launch.epilogue, swap_levels);
  }
  return small;
}

void count_items(SmallLaunch& small, const Tile& tile, int matrices) {
  Launch& launch = small.launch;
  launch.tiles_m = ceil_div(launch.m, tile.block_m * small.rows);
  launch.tiles_n = ceil_div(launch.n, tile.block_n * small.columns);
  small.chunks = ceil_div(launch.batch.inner, matrices);
  small.items = launch.batch.outer * small.chunks * launch.tiles_m * launch.tiles_n;
}

// To the operands' type, with no bias.
bool rounds_in_runs(const Launch& launch, int run) {
  const Epilogue& epilogue = launch.epilogue;
  const bool has_whole_runs =
      run == 1 || (launch.rounding_run > 0 && launch.rounding_run % run == 0);
  return only_rounds(epilogue) && !epilogue.inputs[slot::kBias].data &&
         epilogue.outputs[slot::kD].type == launch.a.type && has_whole_runs;
}

Grid grid_of(const Launch& launch) {
  return {.blocks = launch.blocks, .spreading_bytes = launch.spreading_bytes};
}

void start_blocks(const KernelHandle& kernel, const Launch& launch, Terms terms,
                  const Stream& stream) {
  if (terms.size() < 2) return start(kernel, grid_of(launch), stream, &launch);
  SumLaunch sum{launch};
  for (const Term& it : terms)
    sum.terms[sum.count++] = {it.k_begin, it.k, it.a.matrix, it.b[0].matrix, it.b[1].matrix.data};
  start(kernel, grid_of(launch), stream, &sum);
}

}  // namespace

void launch_blocks(const Tile& tile, const KernelHandle* compiled, const Launch& launch,
                   Terms terms, const Stream& stream) {
  start_blocks(compiled ? *compiled : tile.kernel(0), launch, terms, stream);
}

void launch_decoding(const Tile& tile, const KernelHandle* compiled, const Launch& launch,
                     Terms terms, const Stream& stream) {
  const Encoded& b = terms[0].b[0].encoded;
  const DecodingLaunch params{launch, b.scales, *b.encoding};
  start(compiled ? *compiled : tile.kernel(0), grid_of(launch), stream, &params);
}

void launch_by_orders(const Tile& tile, const KernelHandle* compiled, const Launch& launch,
                      Terms terms, const Stream& stream) {
  const int variant = 2 * (launch.a_major == Major::kMN) + (launch.b_major == Major::kMN);
  start_blocks(compiled ? *compiled : tile.kernel(variant), launch, terms, stream);
}

void launch_by_threads(const Tile& tile, const KernelHandle*, const Launch& launch, Terms,
                       const Stream& stream) {
  SmallLaunch small = with_longer_level_inside(launch);
  // Along each axis, the fewest threads that need no more work items than the most would.
  const auto fit = [](int64_t wanted, int most) {
    return ceil_div(wanted, ceil_div(wanted, most));
  };
  small.columns = fit(ceil_div(launch.n, tile.block_n), tile.threads);
  small.rows = fit(ceil_div(launch.m, tile.block_m), tile.threads / small.columns);
  small.matrices = tile.threads / (small.columns * small.rows);
  count_items(small, tile, tile.matrices_at_once * small.matrices);
  start(tile.kernel(rounds_in_runs(launch, tile.block_n)), {small.items}, stream, &small);
}

void launch_by_waves(const Tile& tile, const KernelHandle*, const Launch& launch, Terms,
                     const Stream& stream) {
  SmallLaunch small = with_longer_level_inside(launch);
  count_items(small, tile, 1);
  const bool rounds = rounds_in_runs(launch, 16 / size_of(launch.a.type));
  start(tile.kernel(rounds), {ceil_div(small.items, tile.matrices_at_once)}, stream, &small);
}

}  // namespace tilegemm::detail
