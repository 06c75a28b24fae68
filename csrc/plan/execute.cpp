// Runs a plan, a slice at a time: pack, multiply, reduce.
#include <algorithm>
#include <cmath>

#include "plan/passes.h"
#include "plan/plan.h"

namespace tilegemm::detail {
namespace {

// Where a slice starts has the same five coordinates as its size.
using Corner = Slice;

Matrix moved(Matrix matrix, int64_t elements) {
  if (matrix.data) matrix.data = static_cast<char*>(matrix.data) + elements * size_of(matrix.type);
  return matrix;
}

Matrix moved(const Matrix& matrix, const Corner& at, int64_t row, int64_t column) {
  return moved(matrix, at.outer * matrix.outer_stride + at.inner * matrix.inner_stride +
                           row * matrix.row_stride + column * matrix.column_stride);
}

class Execution {
 public:
  Execution(const Problem& problem, const Plan& plan, const Device& device, const Stream& stream,
            char* scratch)
      : problem_(problem), plan_(plan), device_(device), stream_(stream), scratch_(scratch) {}

  void run() {
    const Slice& step = plan_.slice;
    Corner at;
    for (at.outer = 0; at.outer < problem_.batch.outer; at.outer += step.outer) {
      for (at.inner = 0; at.inner < problem_.batch.inner; at.inner += step.inner) {
        for (at.n = 0; at.n < problem_.n; at.n += step.n) {
          for (at.m = 0; at.m < problem_.m; at.m += step.m) {
            at.k = 0;
            do run_slice(at);
            while ((at.k += step.k) < problem_.k);
          }
        }
      }
    }
  }

 private:
  void run_slice(const Corner& at) {
    const Tile& tile = *plan_.choice.tile;
    Launch launch = slice_at(at);
    const Epilogue epilogue = launch.epilogue;

    // A later slice of K leaves the first plane of partial sums alone: it holds the sum so far.
    const int64_t carried = at.k > 0;
    if (plan_.reduces) {
      launch.split_stride = plan_.scratch.partials.plane_stride;
      launch.epilogue = {.d = moved(partials(), carried * launch.split_stride)};
    }

    if (splits_float32()) {
      const Repair repair{launch, flags_of_b()};
      launch.epilogue.alpha.real /= kSplitScale * kSplitScale;
      multiply(launch, tile);
      launch_repair(repair, device_, stream_);
    } else {
      multiply(launch, tile);
    }

    if (plan_.reduces) {
      const bool is_last = at.k + launch.k == problem_.k;
      reduce(launch, launch.splits + carried, is_last ? epilogue : Epilogue{.d = partials()});
    }
  }

  Launch slice_at(const Corner& at) const {
    const Slice& size = plan_.slice;
    Launch launch{
        .m = std::min(size.m, problem_.m - at.m),
        .n = std::min(size.n, problem_.n - at.n),
        .k = std::min(size.k, problem_.k - at.k),
        .batch = {std::min(size.outer, problem_.batch.outer - at.outer),
                  std::min(size.inner, problem_.batch.inner - at.inner)},
        .a = moved(problem_.a, at, at.m, at.k),
        .b = moved(problem_.b, at, at.k, at.n),
        .a_major = plan_.a.major,
        .b_major = plan_.b.major,
        .a_strays = plan_.a.strays,
        .b_strays = plan_.b.strays,
        .a_padded = plan_.a.packed,
        .b_padded = plan_.b.packed,
        .groups = problem_.groups,
        .epilogue = problem_.epilogue,
        .split_depth = plan_.split_depth,
        .a_plane_stride = plan_.a.planes > 1 ? plan_.scratch.a.plane_stride : 0,
        .b_plane_stride = plan_.b.planes > 1 ? plan_.scratch.b.plane_stride : 0,
        .a_flags = flags(plan_.scratch.a_flags, problem_.a),
        .cluster_m = plan_.choice.cluster_m,
        .cluster_n = plan_.choice.cluster_n,
        .cluster_k = plan_.choice.cluster_k,
        .placed = plan_.choice.placed,
    };
    launch.splits = std::max<int64_t>(1, ceil_div(launch.k, launch.split_depth));
    if (launch.groups.axis == Groups::Axis::kRows) launch.groups.first_row = at.m;
    for (Matrix* matrix : matrices_of(launch.epilogue)) *matrix = moved(*matrix, at, at.m, at.n);
    return launch;
  }

  void multiply(Launch launch, const Tile& tile) {
    pack_count_ = 0;
    if (splits_float32()) {
      launch_clear(any_flag(), plan_.scratch.bytes - plan_.scratch.any_flag.offset, stream_);
      packed_a_ = packed_b_ = {};
    }
    launch.a =
        feed(launch, launch.a, launch.m, plan_.a, plan_.scratch.a, launch.a_flags, packed_a_);
    launch.b = transposed(feed(launch, transposed(launch.b), launch.n, plan_.b, plan_.scratch.b,
                               flags_of_b(), packed_b_));
    launch_packs({packs_, pack_count_}, stream_);
    arrange_tiles(launch, tile, device_);
    tile.launch(launch, stream_);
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
        .target = view(buffer, feed.type, source),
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

  void reduce(const Launch& launch, int64_t count, const Epilogue& epilogue) const {
    const bool by_column = plan_.signature.d_column_major;
    launch_reduce({.partials = by_column ? transposed(partials()) : partials(),
                   .count = count,
                   .stride = launch.split_stride,
                   .left_to_right = problem_.batch_invariant,
                   .m = by_column ? launch.n : launch.m,
                   .n = by_column ? launch.m : launch.n,
                   .batch = launch.batch,
                   .epilogue = by_column ? transposed(epilogue) : epilogue},
                  stream_);
  }

  // A row-major view of a buffer, which broadcasts over the batch wherever `like` does.
  Matrix view(const Buffer& buffer, DType type, const Matrix& like) const {
    return {.data = scratch_ + buffer.offset,
            .row_stride = buffer.line_stride,
            .column_stride = 1,
            .outer_stride = like.outer_stride ? buffer.outer_stride : 0,
            .inner_stride = like.inner_stride ? buffer.inner_stride : 0,
            .type = type};
  }

  // Laid out like d, so that the reduce kernel reads and writes along the same axis.
  Matrix partials() const {
    const Matrix lines = view(plan_.scratch.partials, sum_type(problem_.type), problem_.epilogue.d);
    return plan_.signature.d_column_major ? transposed(lines) : lines;
  }

  // A byte for each row of an extent x k operand.
  SplitFlags flags(const Buffer& buffer, const Matrix& operand) const {
    if (!splits_float32()) return {};
    Matrix line = view(buffer, DType::kInt8, operand);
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
  PackJob packs_[2];
  size_t pack_count_ = 0;
  PackJob packed_a_, packed_b_;
};

}  // namespace

void execute(const Problem& problem, const Plan& plan, const Device& device, const Stream& stream,
             ScratchSource& source) {
  char* scratch =
      plan.scratch.bytes ? static_cast<char*>(source.allocate(plan.scratch.bytes)) : nullptr;
  if (plan.choice.swap) return Execution(swapped(problem), plan, device, stream, scratch).run();
  Execution(problem, plan, device, stream, scratch).run();
}

}  // namespace tilegemm::detail
