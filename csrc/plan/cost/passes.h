// What the cost models of all families share: a plan's sizes, its traffic, and its other passes.
//
// A plan takes the time of its passes, one after another. A pass takes a launch, and then the
// longest of a few limits: arithmetic, latency, and the bandwidth of the L2 cache and of memory.
#pragma once

#include <algorithm>
#include <cmath>

#include "plan/plan.h"

#if !defined(TILEGEMM_FITTING)  // tools/cost_model/fit.py has variables in their place.
#include "plan/cost/constants.h"
#endif

namespace tilegemm::detail {

// Limits overlap, but not perfectly: two equal ones take a fifth longer than either.
template <class... Clocks>
double longest(Clocks... clocks) {
  return std::sqrt(std::sqrt((... + (clocks * clocks * clocks * clocks))));
}

inline bool divides(int step, double size) { return int64_t(size) % step == 0; }

inline int element_bytes(const Feed& feed) { return size_of(feed.type) * feed.planes; }

// A code, and its share of a float32 scale for 64.
inline constexpr double kCodeBytes = 0.5625;

// Times are in clocks.
class PlanModel {
 public:
  PlanModel(const Plan& plan, const Triangle& triangle, const Device& device)
      : plan_(plan), s_(plan.key), choice_(plan.choice), tile_(*choice_.tile), device_(device) {
    const Slice& slice = plan.slice;
    // To the main loop, a pair is one product of twice the width.
    m_ = slice.m, n_ = slice.n * plan.products(), k_ = slice.k;
    outputs_ = double(s_.outputs + (plan.mirrored == Mirrored::kStores)) / plan.products(),
    c_bytes_ = double(s_.c_bytes) / plan.products();
    matrices_ = double(slice.outer) * slice.inner;
    double tiles_m = ceil_div(slice.m, tile_.block_m * choice_.cluster_m);
    // On average, a group wastes half a tile or half a step.
    if (s_.group_axis == Groups::Axis::kRows) {
      // As many as get a row, if the rows fall at random.
      used_groups_ = std::max(1.0, s_.groups * -std::expm1(-m_ / std::max<int64_t>(1, s_.groups)));
      tiles_m = std::max(used_groups_, m_ / tile_.block_m / choice_.cluster_m + used_groups_ / 2);
      tile_rows_of_group_ = tiles_m / used_groups_;
    }
    if (s_.group_axis == Groups::Axis::kDepth) {
      matrices_ = std::max<int64_t>(1, s_.groups);
      k_ = k_ / matrices_ + tile_.block_k / 2;
    }
    splits_ = std::max(1.0, std::ceil(k_ / plan.split_depth));
    steps_ = std::ceil(std::min<double>(k_, plan.split_depth) / tile_.block_k);
    const double tiles =
        tiles_m * ceil_div(slice.n, tile_.block_n / plan.products() * choice_.cluster_n);
    if (triangle.squares) share_ = double(triangle.tiles_m()) * triangle.tiles_n() / tiles;
    clusters_ = matrices_ * tiles * share_ * splits_ / choice_.cluster_k;
    result_bytes_ = size_of(plan.reduces ? sum_type(s_.type) : s_.d_type);
  }

 protected:
  // Of the whole plan, given that of one launch of its tile.
  double with_passes(double multiply) const {
    const int launches = plan_.reduces ? s_.program.products : 1;
    const double before = pack() + s_.grouped() * kReduceLaunch;
    return plan_.slices * (launches * (before + multiply + slower_units() + reduce()) + combine()) +
           mirror();
  }

  double memory(double bytes, double share) const {
    return bytes * device_.gigahertz / (device_.gigabytes_per_second * share);
  }

  double elements(const OperandKey& operand, double extent) const {
    if (s_.grouped()) {
      const bool per_group = s_.group_axis == Groups::Axis::kRows && operand.varies_inner;
      return extent * plan_.slice.k * (per_group ? used_groups_ : 1);
    }
    return extent * k_ * (operand.varies_outer ? plan_.slice.outer : 1) *
           (operand.varies_inner ? plan_.slice.inner : 1);
  }

  double operand_bytes(bool of_a) const {
    const Feed& feed = of_a ? plan_.a : plan_.b;
    const double bytes_each = feed.encoded ? kCodeBytes : element_bytes(feed);
    return (of_a ? elements(s_.a, m_) : elements(s_.b, n_)) * bytes_each;
  }

  // What the multiplications take beyond their time on an H100's units.
  double slower_units() const {
    const auto clocks_each = [&](const Arithmetic& units) {
      const bool is_wide = size_of(real_type(s_.type)) == 8;
      const bool is_plain = tile_.family == Family::kFma || tile_.block_k == 1 ||
                            (tile_.math == Math::kNative && size_of(plan_.b.type) == 4);
      if (is_plain)
        return (is_complex(s_.type) ? 4 : 1) / (is_wide ? units.float64 : units.float32);
      if (is_wide) return 1 / units.float64_matrix;
      const double instructions = tile_.math == Math::kSplit ? 6 : size_of(plan_.b.type) / 2.0;
      return instructions /
             (tile_.family == Family::kWgmma ? units.warpgroup_matrix : units.matrix);
    };
    if (device_.arithmetic == Arithmetic{}) return 0;
    return std::ceil(clusters_ * choice_.cluster_size() / device_.multiprocessors) * steps_ *
           tile_.block_m * tile_.block_n * tile_.block_k *
           std::max(0.0, clocks_each(device_.arithmetic) - clocks_each({}));
  }

  double pack() const {
    if (!plan_.packs()) return 0;
    const auto copy = [&](const OperandKey& operand, const Feed& feed, double extent,
                          double depth) {
      if (!feed.packed) return 0.0;
      const bool has_all_groups = s_.group_axis == Groups::Axis::kRows && operand.varies_inner;
      const double bytes =
          elements(operand, extent) * depth / plan_.slice.k *
          (has_all_groups ? s_.groups / used_groups_ : 1) *
          ((operand.encoded ? kCodeBytes : size_of(operand.type)) + element_bytes(feed));
      if (plan_.quantizes() && feed.scaling != Scaling::kNone)
        return kQuantizeLaunch +
               memory(bytes, kQuantizeShare) * (operand.regular ? 1 : kUnalignedQuantizeFactor);
      const bool only_moves = operand.major == feed.major && operand.resolved &&
                              (operand.type == feed.type || feed.planes > 1);
      return memory(bytes, operand.encoded ? kDecodeShare : kPackShare) *
             (only_moves ? 1 : kSlowPackFactor);
    };
    const auto of_term = [&](const auto& key, const auto& feeds, double depth) {
      if (!feeds.a.packed && !feeds.b.packed) return 0.0;
      return (tile_.math == Math::kSplit ? kSplitLaunches : kPassLaunch) +
             copy(key.a, feeds.a, m_, depth) + copy(key.b, feeds.b, n_, depth);
    };
    double clocks = of_term(s_, plan_, plan_.first_depth());
    for (size_t i = 0; i < plan_.tail.size(); ++i)
      clocks += of_term(s_.tail[i], plan_.tail[i], s_.tail[i].k);
    return clocks;
  }

  double reduce() const {
    if (!plan_.reduces) return 0;
    const double bytes = splits_ * result_bytes_ + size_of(s_.d_type) * outputs_ + c_bytes_;
    const int passes =
        1 + (s_.program.is_present && splits_ > 1 && !plan_.program_adds_up(splits_));
    return passes * kReduceLaunch + kPartialLatency * std::min(splits_, 32.0) +
           memory(matrices_ * m_ * n_ * bytes, kPartialsShare);
  }

  double mirror() const {
    if (!plan_.has_mirror_pass()) return 0;
    const bool of_sums = plan_.mirrored == Mirrored::kSums;
    const double bytes = double(s_.outer) * s_.inner * s_.m * s_.n *
                         (of_sums ? result_bytes_ : size_of(s_.d_type) * outputs_);
    return kReduceLaunch * (of_sums ? plan_.slices * (1 + (splits_ > 1)) : 1) +
           memory(bytes, kPartialsShare);
  }

  double combine() const {
    return kReduceLaunch * (s_.program.row_reductions + s_.program.column_reductions);
  }

  // Of the GEMM kernel, if it read and wrote everything once.
  double traffic() const {
    const double results = matrices_ * m_ * n_ * share_;
    const bool is_one_operand = s_.gram != Gram::kNo && !plan_.a.packed && !plan_.b.packed;
    const double operands = operand_bytes(true) + !is_one_operand * operand_bytes(false);
    if (plan_.reduces) {
      return memory(operands, kReadShare) +
             memory(results * splits_ * result_bytes_, kPartialsShare);
    }
    const double written = results * result_bytes_ * outputs_, evicted = uncached(written);
    return memory(operands + results * c_bytes_, kReadShare) +
           memory(written * evicted, kWriteShare) +
           memory(written * (1 - evicted), kCachedWriteShare);
  }

  // The share of a result that does not fit in the L2 cache.
  double uncached(double bytes) const {
    return std::max(0.0, 1 - kResultCacheShare * device_.l2_bytes / bytes);
  }

  // Of the loads of all blocks together, when a block's step takes `bytes` from the L2 cache.
  double cache_traffic(double bytes) const {
    return clusters_ * choice_.cluster_size() * steps_ * bytes /
           (kCacheBytesPerClock * device_.multiprocessors);
  }

  struct Occupancy {
    double rounds;   // Of work items, for the block that has most.
    double sharing;  // Blocks on a multiprocessor.
  };

  Occupancy occupancy() const {
    const double resident = resident_clusters(tile_, choice_.cluster_size(), device_);
    const double rounds = std::ceil(clusters_ / resident);
    const double sharing =
        std::ceil(std::min(clusters_, resident) * tile_.blocks_per_sm / resident);
    return {rounds, sharing};
  }

  bool has_aligned_stores() const { return s_.d_aligned || plan_.reduces; }

  bool has_terms() const { return !plan_.reduces && (s_.has_alpha || s_.has_scales || c_bytes_); }

  // The epilogue's arithmetic, in activations.
  double activates() const {
    if (plan_.reduces) return 0;
    return s_.program.is_present
               ? std::max(1.0, 1.0 * s_.program.cost) / kActivationInstructions / plan_.products()
               : s_.activation != Transform::kNone;
  }

  bool has_formula() const { return has_terms() || activates(); }

  // For results whose lines start anywhere, and are stored `run_bytes` at a time.
  double partial_sectors(double run_bytes) const {
    if (has_aligned_stores()) return 0;
    const double line_bytes = (s_.d_column_major ? m_ : n_) * result_bytes_;
    const double bytes = matrices_ * m_ * n_ * result_bytes_ * outputs_;
    return (kPartialSector + kUncachedSector * uncached(bytes)) * 2 * bytes / line_bytes *
           std::ceil(line_bytes / run_bytes);
  }

  double run_bytes() const {
    const double row_bytes = tile_.block_n * result_bytes_;
    return row_bytes / std::ceil(row_bytes / tile_.store_run_bytes);
  }

  const Plan& plan_;
  const PlanKey& s_;
  const Choice& choice_;
  const Tile& tile_;
  const Device& device_;
  double m_, n_, k_, matrices_;  // Of a slice.
  double splits_, steps_, clusters_;
  double share_ = 1;  // Of the tiles, that are computed.
  double used_groups_ = 1, tile_rows_of_group_ = 1;
  double outputs_, c_bytes_;  // For each sum.
  int result_bytes_;
};

}  // namespace tilegemm::detail
