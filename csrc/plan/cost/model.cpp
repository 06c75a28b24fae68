// The cost models of the families whose threads load their own tiles, and the choice among models.
#include "plan/cost/model.h"

#include "plan/cost/passes.h"
#include "plan/cost/wgmma.h"

namespace tilegemm::detail {
namespace {

class PortableModel : PlanModel {
 public:
  using PlanModel::PlanModel;

  double clocks() const {
    switch (tile_.family) {
      case Family::kEpilogue: return plan_.slices * (kPassLaunch + traffic() + combine());
      case Family::kSmall: return with_passes(small());
      case Family::kUnaligned: return with_passes(unaligned());
      case Family::kDecoding: return with_passes(few_rows());
      default: return with_passes(blocks());
    }
  }

 private:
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
    const auto load = [&](const OperandKey& operand, const Feed& feed, double lines) {
      // Most FMA tiles keep their operands MN-major, and transpose others element by element.
      const bool in_vectors =
          !is_fma || feed.packed ||
          (operand.regular && operand.type == sum_type(s_.type) && operand.major == Major::kMN);
      return lines * tile_.block_k *
             (in_vectors ? element_bytes(feed) * kBlockByteLoad : kFmaElementLoad);
    };
    const double rows = std::min<double>(m_, tile_.block_m),
                 columns = std::min<double>(n_, tile_.block_n);
    const double outputs = tile_.block_m * tile_.block_n, values = outputs / tile_.threads;
    const double reads = (is_fma ? kFmaOperandRead : kMatrixOperandRead) / std::sqrt(values);
    const double math = outputs * tile_.block_k * (1 + reads) / multiply_adds_per_clock();
    const double loads = load(s_.a, plan_.a, tile_.block_m) + load(s_.b, plan_.b, tile_.block_n);
    const double value = (is_fma ? kFmaValueStore : kBlockValueStore) +
                         !only_rounds() * (is_fma ? kFmaValueFinish : kBlockValueFinish) +
                         s_.d_column_major * (1 + c_bytes_) * kBlockValueTransposed;
    const double few_waves = (is_fma ? kFmaFewWavesFactor : kFewWavesFactor) * 128 / tile_.threads;
    const double crowding = (is_fma ? kFmaCrowding : kBlockCrowding) * tile_.threads / 128;
    const auto round_of = [&](double blocks) {  // On one multiprocessor.
      const double step = longest((blocks + few_waves) * (math + loads),
                                  kBlockLatency / std::max(1, tile_.stages - 1));
      return (is_fma ? kFmaStart : kBlockStart) + steps_ * step +
             (is_fma && tile_.stages == 2) * (steps_ + 1) * kTwoStageStep +
             value * values * (1 + crowding * blocks);
    };
    const double last = std::ceil(clusters_ / device_.multiprocessors) - (rounds - 1) * sharing;
    return (is_fma ? kFmaLaunch : kBlockLaunch) +
           longest(
               (rounds - 1) * round_of(sharing) + round_of(last),
               traffic() * (s_.grouped() ? kBlockGroupFactor : 1) + partial_sectors(run_bytes()),
               cache_traffic((rows + columns) * tile_.block_k * element_bytes(plan_.b)));
  }

  double few_rows() const {
    const double weights = tile_.block_n * tile_.block_k;
    const double step = kFewRowsStep + weights * (kFewRowsCode + kFewRowsProduct * tile_.block_m) +
                        kFewRowsElement * tile_.block_m * tile_.block_k;
    const double rows = std::min<double>(m_, tile_.block_m);
    return kFewRowsLaunch * occupancy().rounds +
           longest(std::ceil(clusters_ / device_.multiprocessors) * steps_ * step,
                   kFewRowsReadFactor * traffic(),
                   cache_traffic(weights * kCodeBytes + 2 * rows * tile_.block_k));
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
    const double busiest = std::ceil(clusters_ / device_.multiprocessors) * work;
    return (pairs ? kPairedLaunch : kLaneLaunch) + kLaneSerialShare * busiest +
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
                     !is_short * kThreadElementFinish + s_.d_column_major * kThreadTransposedStore);
      const double chain = steps_ * (kThreadStep + kThreadStepLoad * loads);
      return kSmallLaunch + longest(per_multiprocessor * work, memory,
                                    chain * std::ceil(per_multiprocessor / resident_threads));
    }
    const double unaligned =
        (!s_.a.regular * tile_.block_m + !s_.b.regular * tile_.block_n) * tile_.block_k;
    const double math = (element_bytes(plan_.b) > 2) * outputs * tile_.block_k * kWaveFma;
    const double store = outputs / 32 * (kWaveValueStore + !only_rounds() * kWaveValueFinish);
    const double work =
        kWaveStart + steps_ * (loads * kWaveElementLoad + unaligned * kWaveUnalignedLoad + math) +
        kWaveStoreShare * store;
    const double chain = steps_ * (kWaveStep + unaligned * kWaveUnalignedLatency) + store;
    return kSmallLaunch + longest(per_multiprocessor * work, memory,
                                  chain * std::ceil(per_multiprocessor * 32 / resident_threads));
  }
};

// Some plans must win by more than the model errs. A second launch costs the host, for which a few
// rows wait. Rounding to float8 costs accuracy, and a split sum one more kernel to compile.
double handicap(const Plan& plan) {
  if (plan.choice.tile->family == Family::kDecoding && plan.reduces) return 1.12;
  return plan.quantizes() || (plan.reduces && !plan.tail.empty()) ? 1.08 : 1;
}

// The product that a real tile runs for a complex one.
Plan in_parts(Plan plan) {
  PlanKey& s = plan.key;
  s.type = s.a.type = s.b.type = real_type(s.type);
  s.d_type = real_type(s.d_type);
  s.d_column_major = false;
  for (int64_t* size : {&s.n, &s.k, &plan.slice.n, &plan.slice.k, &plan.split_depth}) *size *= 2;
  return plan;
}

}  // namespace

double least_microseconds(const Tile& tile, double tiles, const PlanKey& s, const Device& device) {
  // Of one tile, for each unit of K.
  const double loads = tile.block_m + tile.block_n, outputs = tile.block_m * tile.block_n;
  const auto bound = [&](double start, double each) {
    return (start + each * tiles * s.k / device.multiprocessors) / (1000 * device.gigahertz);
  };
  const double instructions = tile.math == Math::kSplit ? 6
                              : quantizes(s, tile)      ? 0.5
                                                        : size_of(s.type) / 2.0;
  switch (tile.family) {
    case Family::kWgmma:
      return bound(kHopperLaunch + kTileStart + kValueStore * outputs / tile.threads,
                   kMathFactor * kPingpongFactor * instructions * tile.block_m / 64 *
                       wgmma_clocks(tile) / 16);
    case Family::kUnaligned:
      return bound(std::min(kLaneLaunch, kPairedLaunch) + kLaneCachedStep,
                   kPairedElementIssue * loads / 32);
    case Family::kSmall:
      return bound(kSmallLaunch,
                   (tile.block_k == 1 ? kThreadElementLoad : kWaveElementLoad) * loads);
    case Family::kDecoding: return bound(kFewRowsLaunch, kFewRowsCode * tile.block_n);
    case Family::kFma: return bound(kFmaLaunch + kFmaStart, outputs / kFmaRate);
    default: return bound(kBlockLaunch + kBlockStart, instructions * outputs / kMatrixRate);
  }
}

double predict_microseconds(const Plan& plan, const Device& device) {
  const Triangle triangle = plan.triangle(plan.slice.m);
  const auto clocks = [&](const Plan& real) {
    return plan.choice.tile->family == Family::kWgmma
               ? WgmmaModel(real, triangle, device).clocks()
               : PortableModel(real, triangle, device).clocks();
  };
  return handicap(plan) * (plan.parts > 1 ? clocks(in_parts(plan)) : clocks(plan)) /
         (1000 * device.gigahertz);
}

}  // namespace tilegemm::detail
