// A plan takes the time of its passes, one after another. A pass takes a launch, and then the
// longest of a few limits: arithmetic, latency, and the bandwidth of the L2 cache and of memory.
//
// The constants are fitted to an H100 (docs/architecture.md has the method). Other GPUs use them
// with their own clock, bandwidth and multiprocessors, and `tune` corrects what that gets wrong.
#include "plan/cost_model.h"

#include <algorithm>
#include <cmath>

namespace tilegemm::detail {
namespace {

// Any pass. Times are in clocks.
constexpr double kPassLaunch = 5000;
constexpr double kPackShare = 1.17;  // Of the peak bandwidth of memory, as are the next three.
constexpr double kReadShare = 0.859;
constexpr double kWriteShare = 0.804;
constexpr double kPartialsShare = 0.965;
constexpr double kSlowPackFactor = 2.46;      // For a transposition, a conversion or a transform.
constexpr double kCacheBytesPerClock = 35.6;  // For each multiprocessor, when all are loading.
constexpr double kReduceLaunch = 5330;
constexpr double kPartialLatency = 23.5;
constexpr double kIdleGain = 0.142;  // Multiprocessors that idle leave their power to the others.

// The wgmma kernel.
constexpr double kHopperLaunch = 2220;
constexpr double kSoleBlockLaunch = 193;  // It can't set up beside the last kernel's block.
constexpr double kThreadLaunch = 0.0928;
constexpr double kClusterLaunch = 11.5;
constexpr double kClusterBlockLaunch = 67.8;
constexpr double kMathFactor = 1.21;  // Busy tensor cores run below the peak clock.
constexpr double kOperandReadFactor = 0.12;
constexpr double kPromotionFactor = 1.11;
constexpr double kStep = 156;
constexpr double kInstruction = 5.41;
constexpr double kLineRequest = 1.18;
constexpr double kStraddleFactor = 1.78;
constexpr double kLineArrival = 0.179;
constexpr double kStrayStep = 342;
constexpr double kStrayLine = 11.1;
constexpr double kStrayLaunch = 1510;
constexpr double kLoadLatency = 1530;
constexpr double kClusterLatency = 754;
constexpr double kFirstLine = 0.0975;
constexpr double kTileStart = 1070;
constexpr double kValueStore = 8.27;  // These are for each value that a thread holds.
constexpr double kValueWide = 13.7;
constexpr double kValueTransposed = 0.198;
constexpr double kValueUnaligned = 40.6;
constexpr double kValueUnalignedTransposed = 40.3;
constexpr double kValueOfC = 25.3;
constexpr double kValueActivation = 42.2;
constexpr double kValueBias = 2.94;
constexpr double kEpilogueCrowding = 0.228;
constexpr double kClusterSum = 827;
constexpr double kValueShared = 9.15;
constexpr double kValueGathered = 11.9;

// The families whose threads load their own tiles.
constexpr double kBlockLaunch = 4350;
constexpr double kBlockStart = 1550;
constexpr double kBlockLatency = 1260;
constexpr double kFmaRate = 56.3;  // Multiply-adds for each clock and multiprocessor.
constexpr double kMatrixRate = 794;
constexpr double kFloat64MatrixRate = 123;
constexpr double kBlockByteLoad = 0.0178;
constexpr double kBlockElementLoad = 0.208;
constexpr double kBlockValueStore = 37.1;

// The small family.
constexpr double kSmallLaunch = 3910;
constexpr double kThreadElementLoad = 0.0791;
constexpr double kThreadElementStore = 0.129;
constexpr double kThreadStart = 0.0907;
constexpr double kThreadStep = 138;
constexpr double kThreadStepLoad = 79.8;
constexpr double kWaveStart = 90.1;
constexpr double kWaveStep = 1600;
constexpr double kWaveElementLoad = 0.103;
constexpr double kWaveStrayLoad = 0.199;
constexpr double kWaveStrayLatency = 1.53;
constexpr double kWaveValueStore = 9.58;

// Limits overlap, but not perfectly: two equal ones take a fifth longer than either.
template <class... Clocks>
double longest(Clocks... clocks) {
  return std::sqrt(std::sqrt((... + (clocks * clocks * clocks * clocks))));
}

int element_bytes(const Feed& feed) { return size_of(feed.type) * feed.planes; }

class Model {
 public:
  Model(const Plan& plan, const Device& device)
      : plan_(plan),
        s_(plan.signature),
        choice_(plan.choice),
        tile_(*choice_.tile),
        device_(device) {
    const Slice& slice = plan.slice;
    m_ = slice.m, n_ = slice.n, k_ = slice.k;
    matrices_ = double(slice.outer) * slice.inner;
    double tiles_m = ceil_div(slice.m, tile_.block_m * choice_.cluster_m);
    // On average, a group wastes half a tile or half a step.
    if (s_.group_axis == Groups::Axis::kRows) tiles_m += s_.groups / 2.0;
    if (s_.group_axis == Groups::Axis::kDepth) {
      matrices_ = std::max<int64_t>(1, s_.groups);
      k_ = k_ / matrices_ + tile_.block_k / 2;
    }
    splits_ = std::max(1.0, std::ceil(k_ / plan.split_depth));
    steps_ = std::ceil(std::min<double>(k_, plan.split_depth) / tile_.block_k);
    clusters_ = matrices_ * tiles_m * ceil_div(slice.n, tile_.block_n * choice_.cluster_n) *
                splits_ / choice_.cluster_k;
    result_bytes_ = size_of(plan.reduces ? sum_type(s_.type) : s_.d_type);
  }

  double clocks() const {
    const double multiply = tile_.family == Family::kWgmma   ? wgmma()
                            : tile_.family == Family::kSmall ? small()
                                                             : blocks();
    return plan_.slices * (pack() + multiply + reduce());
  }

 private:
  double memory(double bytes, double share) const {
    return bytes * device_.gigahertz / (device_.gigabytes_per_second * share);
  }

  double elements(const OperandSignature& operand, double extent) const {
    if (s_.grouped()) {
      const bool per_group = s_.group_axis == Groups::Axis::kRows && operand.varies_inner;
      return extent * plan_.slice.k * (per_group ? s_.groups : 1);
    }
    return extent * k_ * (operand.varies_outer ? plan_.slice.outer : 1) *
           (operand.varies_inner ? plan_.slice.inner : 1);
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
    // Split float32 also clears its flags, and looks at them afterwards.
    const int launches = tile_.math == Math::kSplit ? 3 : 1;
    return launches * kPassLaunch + copy(s_.a, plan_.a, m_) + copy(s_.b, plan_.b, n_);
  }

  double reduce() const {
    if (!plan_.reduces) return 0;
    const double bytes = splits_ * result_bytes_ + size_of(s_.d_type) * s_.outputs + s_.c_bytes;
    return kReduceLaunch + kPartialLatency * std::min(splits_, 32.0) +
           memory(matrices_ * m_ * n_ * bytes, kPartialsShare);
  }

  // Of the GEMM kernel, if it read and wrote everything once.
  double traffic() const {
    const double results = matrices_ * m_ * n_;
    const double operands =
        elements(s_.a, m_) * element_bytes(plan_.a) + elements(s_.b, n_) * element_bytes(plan_.b);
    if (plan_.reduces) {
      return memory(operands, kReadShare) +
             memory(results * splits_ * result_bytes_, kPartialsShare);
    }
    return memory(operands + results * s_.c_bytes, kReadShare) +
           memory(results * result_bytes_ * s_.outputs, kWriteShare);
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

  // The 128-byte lines of an operand that TMA moves in a step.
  struct Lines {
    double arriving;
    double requested;
  };

  Lines lines(const Feed& feed, double extent, int block, int sharers) const {
    const bool along_k = feed.major == Major::kK;
    const double count =
        feed.planes * (along_k ? std::min<double>(block, extent)
                               : tile_.block_k * std::ceil(std::min<double>(block, extent) / 64));
    // The strides are not known here. Nearly always, they are those of a dense matrix.
    const int64_t pitch = int64_t(along_k ? k_ : extent) * size_of(feed.type);
    const bool straddles = (!feed.packed && pitch % 128 != 0 && pitch > 128) ||
                           (!along_k && block % 64 != 0 && block > 32 && extent > block);
    return {count, count / sharers * (straddles ? kStraddleFactor : 1)};
  }

  double wgmma_epilogue(int consumers) const {
    const bool aligned = s_.d_aligned || plan_.reduces;
    double value = kValueStore + (result_bytes_ == 4) * kValueWide;
    if (aligned) {
      value += s_.d_column_major * kValueTransposed;
    } else {
      value += (s_.d_column_major ? kValueUnalignedTransposed : kValueUnaligned) *
               std::min(1.0, n_ / tile_.block_n);
    }
    if (!plan_.reduces) {
      value = value * s_.outputs + (s_.has_bias + s_.has_scales) * kValueBias +
              s_.c_bytes / 2 * kValueOfC * (s_.d_column_major ? 8 : 1) +
              (s_.activation != Transform::kNone) * kValueActivation;
    }
    const double values = tile_.block_m * tile_.block_n / (128.0 * consumers);
    const double cluster_sum = kClusterSum + values * (kValueShared * consumers +
                                                       kValueGathered * (choice_.cluster_k - 1));
    return kTileStart + values * value * (1 + kEpilogueCrowding * (consumers - 1)) +
           (choice_.cluster_k > 1) * cluster_sum;
  }

  double wgmma() const {
    const auto [rounds, sharing] = occupancy();
    const int consumers = tile_.pingpong ? 1 : tile_.threads / 128 - 1;  // Of one tile.
    const int line_bytes = tile_.block_k * size_of(plan_.b.type);
    const bool in_cluster = choice_.cluster_size() > 1;
    const bool promotes =
        tile_.math == Math::kSplit || (element_bytes(plan_.b) == 1 && s_.type != DType::kInt8);

    // An instruction takes n / 2 clocks, unless reading its operands takes longer.
    const double instructions = tile_.block_m / 64 * line_bytes / 32 * (plan_.b.planes > 1 ? 6 : 1);
    const double reading = 16 + tile_.block_n / 4.0;
    const double math =
        instructions * (promotes ? kPromotionFactor : 1) *
        (kMathFactor * std::max(tile_.block_n / 2.0, reading) + kOperandReadFactor * reading);
    const double busy =
        clusters_ * choice_.cluster_size() / (rounds * sharing * device_.multiprocessors);

    const Lines a = lines(plan_.a, m_, tile_.block_m, choice_.cluster_n);
    const Lines b = lines(plan_.b, n_, tile_.block_n, choice_.cluster_m);
    const double requested = a.requested + b.requested, arriving = a.arriving + b.arriving;
    const double strays = plan_.a.strays * a.arriving + plan_.b.strays * b.arriving;
    const double step =
        longest(sharing * math * (1 - kIdleGain * (1 - busy)),
                sharing * (kLineRequest * requested + kLineArrival * (arriving - requested)),
                kStep + kInstruction * instructions / consumers + (strays > 0) * kStrayStep +
                    kStrayLine * strays,
                (kLoadLatency + in_cluster * kClusterLatency) / tile_.stages);

    // An epilogue hides behind the other consumer's main loop, or the other block's.
    const double loop = steps_ * step, epilogue = wgmma_epilogue(consumers);
    const double pace = tile_.pingpong ? longest(loop, (loop + epilogue) / 2)
                        : sharing > 1  ? longest(loop, loop / 2 + epilogue)
                                       : loop + epilogue;
    const double launch =
        kHopperLaunch + kThreadLaunch * tile_.threads + kFirstLine * requested +
        (strays > 0) * kStrayLaunch + (tile_.blocks_per_sm == sharing) * kSoleBlockLaunch +
        in_cluster * (kClusterLaunch + kClusterBlockLaunch * choice_.cluster_size());
    return launch + epilogue +
           longest((rounds - 1) * pace + loop, traffic(), cache_traffic(requested * line_bytes));
  }

  double multiply_adds_per_clock() const {
    const int size = size_of(sum_type(s_.type));
    if (tile_.family == Family::kFma) return kFmaRate * 4 / size / (is_complex(s_.type) ? 2 : 1);
    if (size == 8) return kFloat64MatrixRate;
    if (tile_.math == Math::kSplit) return kMatrixRate / 6;
    if (tile_.math == Math::kNative && element_bytes(plan_.b) == 4) return kFloat64MatrixRate;
    return kMatrixRate * 2 / element_bytes(plan_.b);
  }

  double blocks() const {
    const auto [rounds, sharing] = occupancy();
    const auto load = [&](const OperandSignature& operand, const Feed& feed, double lines) {
      const bool in_vectors =
          feed.packed ||
          (operand.regular && (tile_.family != Family::kFma || operand.type == sum_type(s_.type)));
      return lines * tile_.block_k *
             (in_vectors ? element_bytes(feed) * kBlockByteLoad : kBlockElementLoad);
    };
    const double rows = std::min<double>(m_, tile_.block_m),
                 columns = std::min<double>(n_, tile_.block_n);
    const double outputs = tile_.block_m * tile_.block_n;
    const double step =
        longest(sharing * outputs * tile_.block_k / multiply_adds_per_clock(),
                sharing * (load(s_.a, plan_.a, rows) + load(s_.b, plan_.b, columns)),
                kBlockLatency / std::max(1, tile_.stages - 1));
    const double item = steps_ * step + kBlockStart + kBlockValueStore * outputs / tile_.threads;
    return kBlockLaunch +
           longest(rounds * item, traffic(),
                   cache_traffic((rows + columns) * tile_.block_k * element_bytes(plan_.b)));
  }

  // Here the block is a thread's or a wave's, and `clusters_` counts those.
  double small() const {
    const double per_multiprocessor = clusters_ / device_.multiprocessors;
    const double loads = (tile_.block_m + tile_.block_n) * tile_.block_k;
    const double outputs = tile_.block_m * tile_.block_n;
    const double resident_threads = tile_.threads * tile_.blocks_per_sm;
    if (tile_.block_k == 1) {
      const double work =
          kThreadStart + steps_ * loads * kThreadElementLoad + outputs * kThreadElementStore;
      const double chain = steps_ * (kThreadStep + kThreadStepLoad * loads);
      return kSmallLaunch + longest(per_multiprocessor * work, traffic(),
                                    chain * std::ceil(per_multiprocessor / resident_threads));
    }
    const bool strays = !(s_.a.regular && s_.b.regular);
    const double work = kWaveStart + steps_ * loads * (strays ? kWaveStrayLoad : kWaveElementLoad);
    const double chain = steps_ * (kWaveStep + strays * kWaveStrayLatency * loads) +
                         kWaveValueStore * outputs / 32 * (s_.d_aligned ? 1 : 4);
    return kSmallLaunch + longest(per_multiprocessor * work, traffic(),
                                  chain * std::ceil(per_multiprocessor * 32 / resident_threads));
  }

  const Plan& plan_;
  const Signature& s_;
  const Choice& choice_;
  const Tile& tile_;
  const Device& device_;
  double m_, n_, k_, matrices_;  // Of a slice.
  double splits_, steps_, clusters_;
  int result_bytes_;
};

}  // namespace

double predict_microseconds(const Plan& plan, const Device& device) {
  return Model(plan, device).clocks() / (1000 * device.gigahertz);
}

bool predicts_win(const Plan& plan, const Device& device) {
  return device.architecture == "sm_90" && !(plan.signature.a.regular && plan.signature.b.regular);
}

}  // namespace tilegemm::detail
