// The cost model of the wgmma kernel.
#pragma once

#include "plan/cost/passes.h"

namespace tilegemm::detail {

// An instruction takes n / 2 clocks, unless reading its operands takes longer.
inline double wgmma_clocks(const Tile& tile) {
  return std::max(tile.block_n / 2.0, 16 + tile.block_n / 4.0);
}

class WgmmaModel : PlanModel {
 public:
  using PlanModel::PlanModel;

  double clocks() const { return with_passes(multiply()); }

 private:
  // The 128-byte lines of an operand that TMA moves in a step.
  struct Lines {
    double arriving;
    double requested;
    double outside;  // In the last tile.
    bool straddles;
  };

  Lines lines(const Feed& feed, double extent, int block, int sharers) const {
    const bool along_k = feed.major == Major::kK;
    const double inside = std::min<double>(block, extent);
    const double count = feed.planes * (along_k ? inside : tile_.block_k * std::ceil(inside / 64));
    // The strides are not known here. Nearly always, they are those of a dense matrix.
    const int64_t pitch = int64_t(along_k ? k_ : extent) * size_of(feed.type);
    const bool straddles = (!feed.packed && pitch % 128 != 0 && pitch > 128) ||
                           (!along_k && block % 64 != 0 && block > 32 && extent > block);
    const int64_t box = along_k ? block / sharers : std::min(block, 64);
    const int64_t outside = along_k && extent < block ? 0 : round_up(extent, box) - extent;
    return {count,
            count / (sharers == 2 ? kTwoSharers : sharers) * (straddles ? kStraddleFactor : 1),
            double(feed.planes * outside), straddles};
  }

  // The blocks, side by side in the grid, that load the same lines of a or of b at the same time.
  double neighbours(bool of_a) const {
    const bool is_common = of_a == (s_.group_axis != Groups::Axis::kRows &&
                                    shares_a(tile_, choice_.cluster_m, choice_.cluster_n));
    const int most =
        choice_.placed ? (is_common ? kTileGroupWidth : kTileGroupLength) : 1 + is_common;
    return std::min<double>(most, readers(of_a));
  }

  // The clusters that load each line of a or of b.
  double readers(bool of_a) const {
    if (!of_a && s_.group_axis == Groups::Axis::kRows) return tile_rows_of_group_;
    return std::ceil(of_a ? n_ / tile_.block_n / choice_.cluster_n
                          : m_ / tile_.block_m / choice_.cluster_m);
  }

  double requests(const Lines& lines, bool of_a) const {
    if (lines.straddles) return lines.requested;
    const double merging = choice_.placed               ? kPlacedMerging
                           : choice_.cluster_size() > 1 ? kClusterMerging
                                                        : kNeighbourMerging;
    const bool is_ragged = !divides(tile_.block_m, m_) || !divides(tile_.block_n, n_);
    const double drift = 1 + (is_ragged ? kRaggedDrift : kEvenDrift) * std::min(steps_, 128.0);
    return lines.requested / (1 + merging / drift * (neighbours(of_a) - 1));
  }

  // The L2 cache has two halves. A line that is read from both must be copied to the other.
  double crossing(bool of_a) const {
    const double places = readers(of_a) / (choice_.cluster_size() > 1 ? 1 : neighbours(of_a));
    return memory(operand_bytes(of_a), 1) * kCrossingFactor * (1 - std::exp2(1 - places));
  }

  // A tile that ends a group may leave a consumer idle, and so be quicker. Its block then drifts
  // from its neighbours, until the L2 cache no longer holds the lines that they have in common.
  double drifting() const {
    if (s_.group_axis != Groups::Axis::kRows || tile_.pingpong || tile_.block_m == 64) return 0;
    const double tile_bytes =
        (tile_.block_m * choice_.cluster_m + tile_.block_n * choice_.cluster_n) * k_ *
        element_bytes(plan_.b);
    const double in_flight = tile_bytes * device_.multiprocessors / choice_.cluster_size();
    const double misses = std::min(1.0, kDriftRows / tile_rows_of_group_) *
                          std::max(0.0, 1 - kDriftCaches * device_.l2_bytes / in_flight);
    const double repeated = clusters_ * tile_bytes - operand_bytes(true) - operand_bytes(false);
    return memory(misses * std::max(0.0, repeated), kReadShare);
  }

  // Of the loads of lines that end within a sector.
  double cut_lines(bool of_a) const {
    const Feed& feed = of_a ? plan_.a : plan_.b;
    const double extent = of_a ? m_ : n_, length = feed.major == Major::kK ? k_ : extent;
    if (feed.packed || feed.unaligned || divides(kSectorBytes, length * size_of(feed.type)))
      return 0;
    // Boxes beyond a narrow matrix load its first one again.
    const double boxes = extent < 64 ? ceil_div(of_a ? tile_.block_m : tile_.block_n, 64) : 1;
    return matrices_ * readers(of_a) *
           (feed.major == Major::kK ? kCutDepthLine * extent : kCutLine * k_ * boxes);
  }

  // TMA stores a column-major result a sector at a time.
  double column_sectors() const {
    if (!s_.d_column_major || !has_aligned_stores()) return 0;
    const bool straddles = !divides(kSectorBytes, m_ * result_bytes_);
    return kColumnSector * (straddles ? kColumnStraddleFactor : 1) * matrices_ * m_ * n_ *
           result_bytes_ / kSectorBytes;
  }

  bool has_block_scales() const {
    return plan_.a.scaling != Scaling::kNone || plan_.b.scaling != Scaling::kNone;
  }

  double value_of_c() const {
    if (s_.in_place && c_bytes_ == 4 && s_.d_aligned) return 0;  // TMA adds it.
    return c_bytes_ / 2 * (tile_.pingpong ? 1 : kExposedCFactor) *
           (s_.d_column_major ? kValueOfTransposedC
            : s_.d_aligned    ? kValueOfC
                              : kValueOfUnalignedC);
  }

  double wgmma_activation(int consumers) const {
    if (!activates()) return 0;
    const double repeats = tile_.block_m / 64 / consumers;
    return repeats * (kSlabActivation * ceil_div(tile_.block_n / plan_.products(), 64) +
                      kNarrowActivation * (tile_.block_n % 64 != 0) +
                      activates() * kValueActivation * tile_.block_n / 2 *
                          ceil_div(consumers, choice_.cluster_k));
  }

  double thread_values(int consumers) const {
    return tile_.block_m * tile_.block_n / (128.0 * consumers);
  }

  double wgmma_epilogue(int consumers) const {
    const double values = thread_values(consumers);
    double value = kValueStore + (result_bytes_ == 4) * kValueWide;
    if (has_aligned_stores()) {
      value += (!s_.d_column_major && tile_.block_n % 64 != 0) * kValueNarrow;
    } else if (s_.d_column_major) {
      value += kValueUnalignedTransposed * std::min(1.0, n_ / tile_.block_n);
    } else {
      value += kValueUnaligned + (result_bytes_ == 4) * kValueUnalignedWide;
    }
    if (!plan_.reduces) {
      value = value * outputs_ + (s_.has_bias + s_.has_scales) * kValueBias + value_of_c() +
              (plan_.mirrored == Mirrored::kStores && !tile_.pingpong) * kValueMirrored;
    }
    const double cluster_sum =
        kClusterSum + kClusterRank * choice_.cluster_k +
        values * (kValueShared * consumers + kValueGathered * (choice_.cluster_k - 1));
    return kTileStart + has_block_scales() * kScalesStart + wgmma_activation(consumers) +
           (has_terms() || result_bytes_ == 4 || !has_aligned_stores()) * kFormulaStart +
           values * value * (1 + kEpilogueCrowding * (consumers - 1)) +
           (choice_.cluster_k > 1) * cluster_sum;
  }

  double decoded_step() const {
    if (tile_.decodes_a)
      return (kHeldCodesStep * tile_.block_m / 128 + kHeldCodesRow * tile_.block_n) *
             tile_.block_k / 64;
    if (tile_.decoders == 0) return 0;
    const double rows = std::min<double>(tile_.block_m, 64 * std::ceil(m_ / 64));
    return kDecodedStep + kDecodedRow * rows + (tile_.decoders == 1) * kLoneDecoder;
  }

  // A long product meets the power limit, and the clock falls with the work of all the tiles. So
  // there, multiprocessors that idle cost less, and narrow instructions more.
  double throttling(double math, double instructions) const {
    // The whole problem sets the warmth, since its slices run no cooler.
    const double products = std::max<int>(1, s_.program.products);
    const double work = products * s_.outer * s_.inner * s_.m * s_.n * s_.k * size_of(plan_.b.type);
    const double warmth = std::min(1.0, work / device_.multiprocessors / (1e9 * kWarmingWork));
    const double steps = steps_ * clusters_ * choice_.cluster_size() / device_.multiprocessors;
    return warmth * steps *
           (kWarmMath * std::max(math, decoded_step()) + kWarmInstruction * instructions);
  }

  double multiply() const {
    auto [rounds, sharing] = occupancy();
    const int cluster = choice_.cluster_size();
    const int consumers =
        tile_.pingpong ? 1 : tile_.threads / 128 - 1 - tile_.decoders;  // Of one tile.
    const int line_bytes = tile_.block_k * size_of(plan_.b.type);
    const bool shares = choice_.cluster_m * choice_.cluster_n > 1;
    const bool promotes =
        tile_.math == Math::kSplit || (element_bytes(plan_.b) == 1 && s_.type != DType::kInt8);
    const double filled = std::min(1.0, clusters_ / resident_clusters(tile_, cluster, device_));
    if (tile_.blocks_per_sm > sharing && filled > 0.25) sharing += kStackingRisk;

    const double instructions = tile_.block_m / 64 * line_bytes / 32 * (plan_.b.planes > 1 ? 6 : 1);
    // Promotion makes a step so long that waiting for a cluster is lost in it.
    const double drag = (s_.group_axis == Groups::Axis::kRows ? kGroupClusterDrag : kClusterDrag) *
                        (choice_.cluster_m * choice_.cluster_n - 1) / tile_.stages;
    const bool scales = has_block_scales();
    const double scaling = plan_.b.scaling == Scaling::kByLine ? kColumnScalesFactor
                           : scales                            ? kScalesFactor
                                                               : 1;
    // While one consumer adds up, the others keep the tensor cores busy.
    const double promotion = tile_.math == Math::kSplit ? kSplitPromotionFactor
                             : consumers > 2 && plan_.b.scaling != Scaling::kByLine
                                 ? kCoveredPromotionFactor
                                 : kPromotionFactor;
    const double math = scaling * kMathFactor * wgmma_clocks(tile_) * instructions *
                            (promotes ? promotion : 1 + drag) *
                            (tile_.pingpong ? kPingpongFactor : 1) *
                            (tile_.block_m == 64 ? kLoneFactor : 1) +
                        (tile_.math == Math::kSplit) * kSplitStep + scales * kScalesStep;

    const Lines a = lines(plan_.a, m_, tile_.block_m, choice_.cluster_n);
    const Lines b = lines(plan_.b, n_, tile_.block_n, choice_.cluster_m);
    const double requested = requests(a, true) / (plan_.a.encoded ? 4 : 1) +
                             requests(b, false) / (plan_.b.encoded ? 2 : 1);
    const double shared =
        (choice_.cluster_n > 1) * a.arriving + (choice_.cluster_m > 1) * b.arriving;
    const double loads = kLineRequest * requested + kLineShared * shared +
                         kLineOutside * (a.outside + b.outside) / rounds;
    const double unaligned = plan_.a.unaligned * a.arriving + plan_.b.unaligned * b.arriving;
    const double step =
        longest(sharing * math, sharing * loads,
                kStep + shares * kClusterStep + kInstruction * instructions / consumers +
                    (unaligned > 0) * kUnalignedStep + kUnalignedLine * unaligned,
                (s_.grouped() ? kGroupLoadLatency : kLoadLatency) / tile_.stages, decoded_step());

    // Three consumers lack the registers to quantise 3 results. This only has to rule them out.
    constexpr double kSpillPenalty = 2;
    const bool spills = consumers > 2 && s_.quantizes_results && s_.outputs > 2;
    // An epilogue hides behind the other consumer's main loop, or the other block's.
    const double loop = steps_ * step,
                 epilogue = wgmma_epilogue(consumers) * (1 + kPairCrowding * (sharing - 1)) *
                            (spills ? kSpillPenalty : 1) *
                            (thread_values(consumers) > 128 ? kManySumsFactor : 1);
    const double activations =
        activates() * kValuePingpongActivation * tile_.block_m * tile_.block_n / 128;
    const double hiding = !s_.program.is_present               ? 1
                          : plan_.products() == 2 || !c_bytes_ ? kPingpongProgramFactor
                                                               : kHiddenReadsFactor;
    const double pace =
        tile_.pingpong
            ? hiding * longest(loop + kPingpongCrowding * (epilogue - wgmma_activation(1)),
                               (loop + epilogue) / 2, activations)
        : sharing >= 2 ? longest(loop, loop / 2 + epilogue)
                       : loop + epilogue;
    // Of an even count, the last tile waits for no epilogue of its own consumer's.
    const double saved =
        tile_.pingpong && divides(2, rounds) ? (1 - kTrailingCrowding) * (pace - loop) : 0;
    const double launch =
        kHopperLaunch + (filled > 0.5) * kExposedStart + (unaligned > 0) * kUnalignedLaunch +
        choice_.placed * kPlacedLaunch + (tile_.decoders > 0) * kDecodingLaunch +
        tile_.decodes_a * kHeldCodesLaunch + kClusterBlockLaunch * (cluster - 1) * filled;
    const double stored =
        kCacheStoreFactor * tile_.block_m * tile_.block_n * result_bytes_ / choice_.cluster_k;
    return launch + epilogue +
           longest((rounds - 1) * pace + loop - saved + throttling(math, instructions),
                   traffic() + drifting() + crossing(true) + crossing(false) +
                       partial_sectors(s_.d_column_major ? kSectorBytes : run_bytes()),
                   cache_traffic(requested * line_bytes + stored / std::max(1.0, steps_)) +
                       column_sectors(),
                   cut_lines(true) + cut_lines(false));
  }
};

}  // namespace tilegemm::detail
