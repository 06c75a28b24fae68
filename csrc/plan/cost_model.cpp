// A plan takes the time of its passes, one after another. A pass takes a launch, and then the
// longest of a few limits: arithmetic, latency, and the bandwidth of the L2 cache and of memory.
#include "plan/cost_model.h"

#include <algorithm>
#include <cmath>

#include "plan/cost_constants.h"

namespace tilegemm::detail {
namespace {

// Limits overlap, but not perfectly: two equal ones take a fifth longer than either.
template <class... Clocks>
double longest(Clocks... clocks) {
  return std::sqrt(std::sqrt((... + (clocks * clocks * clocks * clocks))));
}

bool divides(int step, double size) { return int64_t(size) % step == 0; }

int element_bytes(const Feed& feed) { return size_of(feed.type) * feed.planes; }

// An instruction takes n / 2 clocks, unless reading its operands takes longer.
double wgmma_clocks(const Tile& tile) {
  return std::max(tile.block_n / 2.0, 16 + tile.block_n / 4.0);
}

class Model {
 public:
  Model(const Plan& plan, const Triangle& triangle, const Device& device)
      : plan_(plan),
        s_(plan.signature),
        choice_(plan.choice),
        tile_(*choice_.tile),
        device_(device) {
    const Slice& slice = plan.slice;
    // To the main loop, a pair is one product of twice the width.
    m_ = slice.m, n_ = slice.n * plan.products(), k_ = slice.k;
    outputs_ = double(s_.outputs) / plan.products(),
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

  double clocks() const {
    if (tile_.family == Family::kFinish)
      return plan_.slices * (kPassLaunch + traffic() + combine());
    const double multiply = tile_.family == Family::kWgmma       ? wgmma()
                            : tile_.family == Family::kSmall     ? small()
                            : tile_.family == Family::kUnaligned ? unaligned()
                                                                 : blocks();
    const int launches = plan_.reduces ? s_.program.products : 1;
    return plan_.slices * (launches * (pack() + s_.grouped() * kReduceLaunch + multiply +
                                       slower_units() + reduce()) +
                           combine()) +
           mirror();
  }

 private:
  double memory(double bytes, double share) const {
    return bytes * device_.gigahertz / (device_.gigabytes_per_second * share);
  }

  double elements(const OperandSignature& operand, double extent) const {
    if (s_.grouped()) {
      const bool per_group = s_.group_axis == Groups::Axis::kRows && operand.varies_inner;
      return extent * plan_.slice.k * (per_group ? used_groups_ : 1);
    }
    return extent * k_ * (operand.varies_outer ? plan_.slice.outer : 1) *
           (operand.varies_inner ? plan_.slice.inner : 1);
  }

  double operand_bytes(bool of_a) const {
    return of_a ? elements(s_.a, m_) * element_bytes(plan_.a)
                : elements(s_.b, n_) * element_bytes(plan_.b);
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
    const auto copy = [&](const OperandSignature& operand, const Feed& feed, double extent) {
      if (!feed.packed) return 0.0;
      const bool only_moves = operand.major == feed.major && operand.resolved &&
                              (operand.type == feed.type || feed.planes > 1);
      return memory(elements(operand, extent) * (size_of(operand.type) + element_bytes(feed)),
                    kPackShare) *
             (only_moves ? 1 : kSlowPackFactor);
    };
    if (!plan_.a.packed && !plan_.b.packed) return 0;
    return (tile_.math == Math::kSplit ? kSplitLaunches : kPassLaunch) + copy(s_.a, plan_.a, m_) +
           copy(s_.b, plan_.b, n_);
  }

  double reduce() const {
    if (!plan_.reduces) return 0;
    const double bytes = splits_ * result_bytes_ + size_of(s_.d_type) * outputs_ + c_bytes_;
    const int passes = 1 + (s_.program.is_present && splits_ > 1);
    return passes * kReduceLaunch + kPartialLatency * std::min(splits_, 32.0) +
           memory(matrices_ * m_ * n_ * bytes, kPartialsShare);
  }

  double mirror() const {
    if (plan_.mirrored == Mirrored::kNothing) return 0;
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
    return memory(operands + results * c_bytes_, kReadShare) +
           memory(results * result_bytes_ * outputs_, kWriteShare);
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
    constexpr double kInstructions = 12;
    if (plan_.reduces) return 0;
    return s_.program.is_present
               ? std::max(1.0, 1.0 * s_.program.cost) / kInstructions / plan_.products()
               : s_.activation != Transform::kNone;
  }

  bool has_formula() const { return has_terms() || activates(); }

  // For results whose lines start anywhere, and are stored `run_bytes` at a time.
  double partial_sectors(double run_bytes) const {
    if (has_aligned_stores()) return 0;
    const double line_bytes = (s_.d_column_major ? m_ : n_) * result_bytes_;
    const double bytes = matrices_ * m_ * n_ * result_bytes_ * outputs_;
    const double uncached = std::max(0.0, 1 - 0.5 * device_.l2_bytes / bytes);
    return (kPartialSector + kUncachedSector * uncached) * 2 * bytes / line_bytes *
           std::ceil(line_bytes / run_bytes);
  }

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
    const int most = choice_.placed ? (is_common ? kPatchWidth : kPatchLength) : 1 + is_common;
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

  // Of the loads of lines that end within a sector.
  double cut_lines(bool of_a) const {
    const Feed& feed = of_a ? plan_.a : plan_.b;
    const double extent = of_a ? m_ : n_, length = feed.major == Major::kK ? k_ : extent;
    if (feed.packed || feed.strays || divides(kSectorBytes, length * size_of(feed.type))) return 0;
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

  double run_bytes() const {
    const double row_bytes = tile_.block_n * result_bytes_;
    return row_bytes / std::ceil(row_bytes / tile_.store_run_bytes);
  }

  double value_of_c() const {
    if (s_.in_place && c_bytes_ == 4 && s_.d_aligned) return 0;  // TMA adds it.
    return c_bytes_ / 2 *
           (s_.d_column_major ? kValueOfTransposedC
            : s_.d_aligned    ? kValueOfC
                              : kValueOfUnalignedC);
  }

  double wgmma_activation(int consumers) const {
    if (!activates()) return 0;
    const double repeats = tile_.block_m / 64 / consumers;
    return repeats * (kSlabActivation * ceil_div(tile_.block_n / plan_.products(), 64) +
                      activates() * kValueActivation * tile_.block_n / 2 *
                          ceil_div(consumers, choice_.cluster_k));
  }

  double wgmma_epilogue(int consumers) const {
    const double values = tile_.block_m * tile_.block_n / (128.0 * consumers);
    double value = kValueStore + (result_bytes_ == 4) * kValueWide;
    if (has_aligned_stores()) {
      value += (!s_.d_column_major && tile_.block_n % 64 != 0) * kValueNarrow;
    } else if (s_.d_column_major) {
      value += kValueUnalignedTransposed * std::min(1.0, n_ / tile_.block_n);
    } else {
      value += kValueUnaligned + kUnalignedRun * 2 * result_bytes_ / run_bytes();
    }
    if (!plan_.reduces) {
      value = value * outputs_ + (s_.has_bias + s_.has_scales) * kValueBias + value_of_c();
    }
    const double cluster_sum =
        kClusterSum + kClusterRank * choice_.cluster_k +
        values * (kValueShared * consumers + kValueGathered * (choice_.cluster_k - 1));
    return kTileStart + wgmma_activation(consumers) +
           (has_terms() || result_bytes_ == 4 || !has_aligned_stores()) * kFormulaStart +
           values * value * (1 + kEpilogueCrowding * (consumers - 1)) +
           (choice_.cluster_k > 1) * cluster_sum;
  }

  double wgmma() const {
    auto [rounds, sharing] = occupancy();
    const int cluster = choice_.cluster_size();
    const int consumers = tile_.pingpong ? 1 : tile_.threads / 128 - 1;  // Of one tile.
    const int line_bytes = tile_.block_k * size_of(plan_.b.type);
    const bool shares = choice_.cluster_m * choice_.cluster_n > 1;
    const bool promotes =
        tile_.math == Math::kSplit || (element_bytes(plan_.b) == 1 && s_.type != DType::kInt8);
    const double busy = clusters_ * cluster / (rounds * sharing * device_.multiprocessors);
    const double filled = std::min(1.0, clusters_ / resident_clusters(tile_, cluster, device_));
    if (tile_.blocks_per_sm > sharing && filled > 0.25) sharing += kStackingRisk;

    const double instructions = tile_.block_m / 64 * line_bytes / 32 * (plan_.b.planes > 1 ? 6 : 1);
    // Promotion makes a step so long that waiting for a cluster is lost in it.
    const double drag = kClusterDrag * (choice_.cluster_m * choice_.cluster_n - 1) / tile_.stages;
    const double math = kMathFactor * wgmma_clocks(tile_) * instructions *
                        (promotes ? kPromotionFactor : 1 + drag) *
                        (tile_.pingpong ? kPingpongFactor : 1) *
                        (tile_.block_m == 64 ? kLoneFactor : 1);

    const Lines a = lines(plan_.a, m_, tile_.block_m, choice_.cluster_n);
    const Lines b = lines(plan_.b, n_, tile_.block_n, choice_.cluster_m);
    const double requested = requests(a, true) + requests(b, false);
    const double shared =
        (choice_.cluster_n > 1) * a.arriving + (choice_.cluster_m > 1) * b.arriving;
    const double loads = kLineRequest * requested + kLineShared * shared +
                         kLineOutside * (a.outside + b.outside) / rounds;
    const double strays = plan_.a.strays * a.arriving + plan_.b.strays * b.arriving;
    const double step =
        longest(sharing * math * (1 - kIdleGain * (1 - busy)), sharing * loads,
                kStep + shares * kClusterStep + kInstruction * instructions / consumers +
                    (strays > 0) * kStrayStep + kStrayLine * strays,
                kLoadLatency / tile_.stages);

    // An epilogue hides behind the other consumer's main loop, or the other block's.
    const double loop = steps_ * step,
                 epilogue = wgmma_epilogue(consumers) * (1 + kPairCrowding * (sharing - 1));
    const double activations =
        activates() * kValuePingpongActivation * tile_.block_m * tile_.block_n / 128;
    const double pace = tile_.pingpong
                            ? longest(loop + kPingpongCrowding * (epilogue - wgmma_activation(1)),
                                      (loop + epilogue) / 2, activations)
                        : sharing >= 2 ? longest(loop, loop / 2 + epilogue)
                                       : loop + epilogue;
    const double launch = kHopperLaunch + (filled > 0.5) * kExposedStart +
                          (strays > 0) * kStrayLaunch + choice_.placed * kPlacedLaunch +
                          kClusterBlockLaunch * (cluster - 1) * filled;
    const double stored =
        kCacheStoreFactor * tile_.block_m * tile_.block_n * result_bytes_ / choice_.cluster_k;
    return launch + epilogue +
           longest((rounds - 1) * pace + loop,
                   traffic() + crossing(true) + crossing(false) +
                       partial_sectors(s_.d_column_major ? kSectorBytes : run_bytes()),
                   cache_traffic(requested * line_bytes + stored / std::max(1.0, steps_)) +
                       column_sectors(),
                   cut_lines(true) + cut_lines(false));
  }

  double multiply_adds_per_clock() const {
    const int size = size_of(sum_type(s_.type));
    if (tile_.family == Family::kFma) return kFmaRate * 4 / size / (is_complex(s_.type) ? 2 : 1);
    if (size == 8) return kFloat64MatrixRate;
    if (tile_.math == Math::kSplit) return kSplitMatrixRate;
    if (tile_.math == Math::kNative && element_bytes(plan_.b) == 4) return kFloat64MatrixRate;
    return kMatrixRate * 2 / element_bytes(plan_.b);
  }

  // Whether a portable kernel can store its sums the short way.
  bool only_rounds() const {
    return has_aligned_stores() && !s_.d_column_major && !has_formula() &&
           (plan_.reduces || !s_.has_bias);
  }

  double blocks() const {
    const auto [rounds, sharing] = occupancy();
    const bool is_fma = tile_.family == Family::kFma;
    const auto load = [&](const OperandSignature& operand, const Feed& feed, double lines) {
      // Most FMA tiles keep their operands MN-major, and transpose others element by element.
      const bool in_vectors =
          feed.packed ||
          (operand.regular &&
           (!is_fma || (operand.type == sum_type(s_.type) && operand.major == Major::kMN)));
      return lines * tile_.block_k *
             (in_vectors ? element_bytes(feed) * kBlockByteLoad : kBlockElementLoad);
    };
    const double rows = std::min<double>(m_, tile_.block_m),
                 columns = std::min<double>(n_, tile_.block_n);
    const double outputs = tile_.block_m * tile_.block_n, values = outputs / tile_.threads;
    const double reads = (is_fma ? kFmaOperandRead : kMatrixOperandRead) / std::sqrt(values);
    const double math = outputs * tile_.block_k * (1 + reads) / multiply_adds_per_clock();
    const double loads = load(s_.a, plan_.a, tile_.block_m) + load(s_.b, plan_.b, tile_.block_n);
    const double step = longest((sharing + kFewWavesFactor * 128 / tile_.threads) * (math + loads),
                                kBlockLatency / std::max(1, tile_.stages - 1));
    const double value = kBlockValueStore + !only_rounds() * kBlockValueFinish +
                         s_.d_column_major * (1 + c_bytes_) * kBlockValueTransposed;
    const double item = steps_ * (is_fma && tile_.stages == 2) * kTwoStageStep + steps_ * step +
                        kBlockStart +
                        value * values * (1 + kBlockCrowding * sharing * tile_.threads / 128);
    return kBlockLaunch +
           longest(rounds * item, traffic() + partial_sectors(run_bytes()),
                   cache_traffic((rows + columns) * tile_.block_k * element_bytes(plan_.b)));
  }

  // Counts are of one thread. A block alone is a chain of latencies, and many are bound by work.
  double unaligned() const {
    const double threads = tile_.threads, waves = threads / 32;
    const double rows = m_ / std::ceil(m_ / tile_.block_m),
                 columns = n_ / std::ceil(n_ / tile_.block_n);
    const double elements = (tile_.block_m + tile_.block_n) * tile_.block_k / threads;
    const double values = tile_.block_m * tile_.block_n / threads;
    const bool finishes = s_.d_column_major || has_formula(), pairs = tile_.loads_pairs;

    const double prefetched = std::min(steps_, 192.0 / tile_.block_k);
    const double loop =
        pairs ? kPairedStart + steps_ * (kPairedStep + kPairedElementLatency * elements)
              : steps_ * (kLaneCachedStep + kLaneElementLatency * elements) +
                    (steps_ - prefetched) * kLaneDistantStep;
    const double chain = loop + finishes * kLaneFinishLatency;

    const auto load = [&](const Feed& feed, double lines, int block) {
      const bool is_short = (feed.major == Major::kK ? tile_.block_k : block) < 64;
      return lines * std::min<double>(k_, plan_.split_depth) / threads *
             (pairs ? kPairedElementLoad + is_short * kPairedShortLine : kLaneElementLoad);
    };
    const double work =
        waves * (kLaneWaveStart + load(plan_.a, rows, tile_.block_m) +
                 load(plan_.b, columns, tile_.block_n) +
                 steps_ * elements * (pairs ? kPairedElementIssue : kLaneElementIssue) +
                 values * (kLaneValueStore + finishes * kLaneValueFinish));
    const double share = clusters_ / device_.multiprocessors;
    const double busiest = (std::ceil(share) + kLaneStacking * std::min(1.0, share)) * work;
    return kLaneLaunch + kLaneSerialShare * busiest +
           longest(occupancy().rounds * chain, busiest,
                   kLaneReadFactor * traffic() + partial_sectors(tile_.block_n * result_bytes_));
  }

  // Here the block is a thread's or a wave's, and `clusters_` counts those.
  double small() const {
    const double per_multiprocessor = clusters_ / device_.multiprocessors;
    const double loads = (tile_.block_m + tile_.block_n) * tile_.block_k;
    const double outputs = tile_.block_m * tile_.block_n;
    const double resident_threads = tile_.threads * tile_.blocks_per_sm;
    const double memory = traffic() + partial_sectors(tile_.block_n * result_bytes_) *
                                          (n_ > tile_.block_n && tile_.block_k > 1);
    if (tile_.block_k == 1) {
      // Neighbouring threads take neighbouring columns of b, and of the result.
      const double apart = std::min(
          128.0, (s_.b.major == Major::kK ? k_ : 1) * tile_.block_n * element_bytes(plan_.b));
      const double load =
          loads * kThreadElementLoad + tile_.block_n * apart / 16 * kThreadScatteredLoad;
      const bool is_short = !has_formula() && !s_.has_bias && (outputs == 1 || only_rounds());
      const double work =
          kThreadStart + steps_ * load +
          outputs * (kThreadElementStore + (tile_.block_n * result_bytes_ > 16) * kThreadWideStore +
                     !is_short * kThreadElementFinish);
      const double chain = steps_ * (kThreadStep + kThreadStepLoad * loads);
      return kSmallLaunch + longest(per_multiprocessor * work, memory,
                                    chain * std::ceil(per_multiprocessor / resident_threads));
    }
    const double strays =
        (!s_.a.regular * tile_.block_m + !s_.b.regular * tile_.block_n) * tile_.block_k;
    const double math = (element_bytes(plan_.b) > 2) * outputs * tile_.block_k * kWaveFma;
    const double store = outputs / 32 * (kWaveValueStore + !only_rounds() * kWaveValueFinish);
    const double work = kWaveStart +
                        steps_ * (loads * kWaveElementLoad + strays * kWaveStrayLoad + math) +
                        kWaveStoreShare * store;
    const double chain = steps_ * (kWaveStep + strays * kWaveStrayLatency) + store;
    return kSmallLaunch + longest(per_multiprocessor * work, memory,
                                  chain * std::ceil(per_multiprocessor * 32 / resident_threads));
  }

  const Plan& plan_;
  const Signature& s_;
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

// The product that a real tile runs for a complex one.
Plan in_parts(Plan plan) {
  Signature& s = plan.signature;
  s.type = s.a.type = s.b.type = real_type(s.type);
  s.d_type = real_type(s.d_type);
  s.d_column_major = false;
  for (int64_t* size : {&s.n, &s.k, &plan.slice.n, &plan.slice.k, &plan.split_depth}) *size *= 2;
  return plan;
}

}  // namespace

double least_microseconds(const Tile& tile, double tiles, const Signature& s,
                          const Device& device) {
  // Of one tile, for each unit of K.
  const double loads = tile.block_m + tile.block_n, outputs = tile.block_m * tile.block_n;
  const auto bound = [&](double start, double each) {
    return (start + each * tiles * s.k / device.multiprocessors) / (1000 * device.gigahertz);
  };
  const double instructions = tile.math == Math::kSplit ? 6 : size_of(s.type) / 2.0;
  switch (tile.family) {
    case Family::kWgmma:
      return bound(kHopperLaunch + kTileStart + kValueStore * outputs / tile.threads,
                   kMathFactor * kPingpongFactor * instructions * tile.block_m / 64 *
                       wgmma_clocks(tile) / 16);
    case Family::kUnaligned:
      return bound(kLaneLaunch + kLaneCachedStep, kPairedElementIssue * loads / 32);
    case Family::kSmall:
      return bound(kSmallLaunch,
                   (tile.block_k == 1 ? kThreadElementLoad : kWaveElementLoad) * loads);
    case Family::kFma: return bound(kBlockLaunch + kBlockStart, outputs / kFmaRate);
    default: return bound(kBlockLaunch + kBlockStart, instructions * outputs / kMatrixRate);
  }
}

double predict_microseconds(const Plan& plan, const Device& device) {
  const Triangle triangle = plan.triangle(plan.slice.m);
  const double clocks = plan.parts > 1 ? Model(in_parts(plan), triangle, device).clocks()
                                       : Model(plan, triangle, device).clocks();
  return clocks / (1000 * device.gigahertz);
}

}  // namespace tilegemm::detail
