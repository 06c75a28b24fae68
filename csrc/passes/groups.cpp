// Turns the caller's group ends into tables, from which any block finds its tile with one load.
//
// An end is raised to the one before it and kept inside the matrix, so bad offsets cause no access
// out of bounds. Every block scans all the ends for itself: they are few, and none has to wait.
#include "launch/built_kernel.h"
#include "passes/passes.h"

namespace tilegemm::detail {
namespace {

struct IndexParams {
  Groups groups;
  uint32_t rows;  // Of this slice.
  Divisor tile_m;
  uint32_t tile_rows;
};

struct IndexKernel {
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 2;
  static constexpr bool kOnTarget = true;

  // A thread has a share of consecutive groups. Entry t is about all the shares before share t.
  struct Shared {
    int64_t ends[kThreads + 1];
    uint32_t tile_rows[kThreads + 1];
  };
  static constexpr int kSharedBytes = sizeof(Shared);

  static TILEGEMM_DEVICE void run(const IndexParams& params) {
    const Groups& groups = params.groups;
    Shared& shared = *reinterpret_cast<Shared*>(arch::shared_memory());
    const int thread = arch::thread_index();

    int64_t last_end = 0;
    walk_share(groups, thread, 0, [&](int64_t, int64_t, int64_t end) { last_end = end; });
    scan(shared.ends, last_end, [](int64_t x, int64_t y) { return larger(x, y); });

    uint32_t tile_rows = 0;
    walk_share(groups, thread, shared.ends[thread], [&](int64_t group, int64_t begin, int64_t end) {
      if (arch::block_index() == 0) groups.safe_ends[group] = end;
      tile_rows += count_tile_rows(params, in_slice(params, end) - in_slice(params, begin));
    });
    if (groups.axis != Groups::Axis::kRows) return;
    scan(shared.tile_rows, tile_rows, [](uint32_t x, uint32_t y) { return x + y; });

    for (uint32_t index = arch::block_index() * kThreads + thread; index < params.tile_rows;
         index += arch::block_count() * kThreads) {
      groups.tile_rows[index] = owner_of(params, shared, index);
    }
  }

  static TILEGEMM_DEVICE GroupRows owner_of(const IndexParams& params, const Shared& shared,
                                            uint32_t index) {
    const Groups& groups = params.groups;
    GroupRows owner{};
    uint32_t first = shared.tile_rows[kThreads];
    const auto visit = [&](int64_t group, int64_t begin, int64_t end) {
      const GroupRows rows{in_slice(params, begin), in_slice(params, end), uint32_t(group), first};
      first += count_tile_rows(params, rows.end - rows.begin);
      if (rows.first_tile_row <= index && index < first) owner = rows;
    };
    if (index >= first) {
      if (groups.fills_rest) visit(groups.count, shared.ends[kThreads], groups.extent);
      return owner;
    }
    int share = 0;
    for (int step = kThreads / 2; step > 0; step /= 2) {
      if (shared.tile_rows[share + step] <= index) share += step;
    }
    first = shared.tile_rows[share];
    walk_share(groups, share, shared.ends[share], visit);
    return owner;
  }

  // Calls visit(group, begin, end).
  template <class Visit>
  static TILEGEMM_DEVICE void walk_share(const Groups& groups, int share, int64_t begin,
                                         Visit visit) {
    const int64_t size = ceil_div(groups.count, kThreads);
    const int64_t last = smaller(groups.count, (share + 1) * size);
    for (int64_t group = share * size; group < last; ++group) {
      const int64_t given = groups.type == DType::kInt32
                                ? static_cast<const int32_t*>(groups.ends)[group * groups.stride]
                                : static_cast<const int64_t*>(groups.ends)[group * groups.stride];
      const int64_t end = smaller(larger(begin, given), groups.extent);
      visit(group, begin, end);
      begin = end;
    }
  }

  template <class T, class Combine>
  static TILEGEMM_DEVICE void scan(T* before, T value, Combine combine) {
    const int thread = arch::thread_index();
    if (thread == 0) before[0] = 0;
    for (int distance = 1;; distance *= 2) {
      before[thread + 1] = value;
      arch::sync_block();
      if (distance == kThreads) return;
      if (thread >= distance) value = combine(value, before[thread + 1 - distance]);
      arch::sync_block();
    }
  }

  static TILEGEMM_DEVICE uint32_t in_slice(const IndexParams& params, int64_t row) {
    return smaller<int64_t>(larger<int64_t>(row - params.groups.first_row, 0), params.rows);
  }

  static TILEGEMM_DEVICE uint32_t count_tile_rows(const IndexParams& params, uint32_t rows) {
    return (rows + params.tile_m - 1) / params.tile_m;
  }
};

}  // namespace

void launch_group_index(const Launch& launch, int tile_m, const Device& device,
                        const Stream& stream) {
  const Groups& groups = launch.groups;
  if (groups.axis == Groups::Axis::kNone) return;
  const uint32_t tile_rows =
      groups.axis == Groups::Axis::kRows ? most_tile_rows(launch.m, groups.count, tile_m) : 1;
  launch_kernel<IndexKernel>(
      smaller<int64_t>(ceil_div(tile_rows, IndexKernel::kThreads), 2 * device.multiprocessors),
      stream, IndexParams{groups, uint32_t(launch.m), uint32_t(tile_m), tile_rows});
}

}  // namespace tilegemm::detail
