#include "plan/planner.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <functional>
#include <stdexcept>

#include "plan/cost/model.h"

namespace tilegemm::detail {
namespace {

constexpr int64_t kMostSplits = 1 << 24;
constexpr int64_t kUsualRows = 4096;
constexpr double kMostWaves = 12;  // Of splits, that the search tries.

[[noreturn]] void refuse(std::string_view forced, const std::string& reason) {
  throw std::invalid_argument("tile='" + std::string(forced) + "' " + reason);
}

// Only a kernel that is compiled at run time takes a sum, so the tile must be one for programs.
bool takes_terms(const PlanKey& s, const Tile& tile) {
  if (tile.fused_products == 0 || tile.family == Family::kDecoding) return false;
  if (quantizes(s, tile)) return tile.takes_wide_terms && size_of(s.type) == 2;
  return !s.has_block_scales() || !tile.takes_block_scales ||
         (tile.takes_wide_terms && size_of(s.tail[0].a.type) == 2);
}

bool decodes_in_loop(const PlanKey& s, const Tile& tile) {
  return s.b.encoded && s.b.regular && s.group_axis != Groups::Axis::kDepth &&
         (s.b.major == Major::kK || !tile.k_major_only);
}

// Why `tile` can't run this call at all, or nothing if it can.
std::optional<std::string> objection(const PlanKey& s, const Tile& tile) {
  if (!operand_type(s, tile)) {
    if (s.has_block_scales() && !tile.takes_block_scales) return "takes no block scales";
    std::string types;
    for (int bit = 0; bit <= static_cast<int>(DType::kInt64); ++bit) {
      if (tile.types >> bit & 1) types += std::string(" ") + name_of(DType(bit));
    }
    const bool mixes = size_of(s.type) == 1 && s.a.type != s.b.type;
    const std::string other = mixes ? std::string(" by ") + name_of(s.b.type) : "";
    return std::string("can't multiply ") + name_of(s.type) + other + "; its types are" + types;
  }
  if (tile.math == Math::kTf32 && s.precision != Precision::kTf32) {
    return "rounds to tf32, so it needs precision='tf32'";
  }
  if (tile.math == Math::kSplit && s.precision == Precision::kIeee) {
    return "splits float32 for the tensor cores, which precision='ieee' rules out";
  }
  if (tile.math == Math::kSplit && s.tiny_alpha && !is_complex(s.type))
    return "needs an alpha of at least 2^-76 in size";
  if (s.grouped() && (!tile.takes_groups || ((tile.k_major_only || quantizes(s, tile)) &&
                                             s.group_axis == Groups::Axis::kDepth))) {
    return "can't run these groups";
  }
  if (!s.tail.empty() && !takes_terms(s, tile)) return "can't add up these terms";
  if (tile.decodes_a && s.program.is_present) return "swaps the operands, and so runs no program";
  if (tile.decodes() && !decodes_in_loop(s, tile))
    return "needs a QuantizedWeight that it can decode where it lies";
  if (s.has_codes() && (tile.math == Math::kSplit || quantizes(s, tile)))
    return "takes no QuantizedWeight";
  return std::nullopt;
}

// The tile's own, and then an operand's own type before a wider. Decoding into registers rounds a
// weight in its own way.
int merit(const PlanKey& s, const Tile& tile) {
  return 2 * (tile.merit - tile.decodes_a) + (operand_type(s, tile) == s.type);
}

std::vector<const Tile*> eligible_tiles(const PlanKey& s, const Gpu& gpu) {
  std::vector<const Tile*> tiles;
  for (const Tile& tile : gpu.tiles) {
    if (!objection(s, tile)) tiles.push_back(&tile);
  }
  const auto keep_if_any = [&](auto wanted) {
    if (std::ranges::any_of(tiles, wanted)) std::erase_if(tiles, std::not_fn(wanted));
  };

  // A precision that was asked for is used, except that tiny matrices in bulk stay more exact.
  if (s.precision == Precision::kTf32 || s.precision == Precision::kSplit) {
    const Math math = s.precision == Precision::kTf32 ? Math::kTf32 : Math::kSplit;
    const bool bulk = s.outer * s.inner >= 256;
    if (std::ranges::any_of(tiles, [&](const Tile* tile) { return tile->math == math; })) {
      keep_if_any(
          [&](const Tile* tile) { return tile->math == math || (bulk && !tile->splits_k); });
    }
  }

  // With M unknown, quantising pays only where both of the other sizes are large.
  if (s.batch_invariant && s.precision == Precision::kFloat8) {
    const bool pays = std::min(s.n, s.k) >= 2048;
    keep_if_any([&](const Tile* tile) { return quantizes(s, *tile) == pays; });
  }

  // wgmma tiles of one depth all add in one order. Elsewhere only one tile is sure to.
  if (s.batch_invariant && !tiles.empty()) {
    const Tile* best =
        *std::ranges::max_element(tiles, {}, [&](const Tile* tile) { return merit(s, *tile); });
    keep_if_any([&](const Tile* tile) {
      return tile == best || (best->persistent && merit(s, *tile) == merit(s, *best) &&
                              tile->math == best->math && tile->block_k == best->block_k);
    });
  }
  return tiles;
}

bool can_swap(const PlanKey& s, const Tile& tile) {
  if (tile.decodes_a) return true;
  // Split float32 and complex products order their terms by operand, and only a is quantised by
  // line.
  const bool symmetric = tile.persistent && tile.math != Math::kSplit;
  return !s.grouped() && !s.program.is_present && !quantizes(s, tile) && !s.b.encoded &&
         (symmetric || !s.batch_invariant);
}

bool can_split(const PlanKey& s, const Tile& tile) {
  return !s.grouped() && !s.batch_invariant && tile.splits_k;
}

bool can_place(const Choice& choice, const PlanKey& s) {
  return choice.tile->persistent && choice.tile->blocks_per_sm == 1 && choice.cluster_size() == 1 &&
         !s.grouped() && !choice.tile->decodes();
}

// Why the tile's blocks can't form this cluster, or null if they can.
const char* cluster_objection(const Choice& choice, const PlanKey& s, const Device& device) {
  const Tile& tile = *choice.tile;
  const auto is_side = [](int blocks) { return blocks == 1 || blocks == 2 || blocks == 4; };
  if (choice.cluster_size() == 1) return nullptr;
  if (!tile.persistent) return "asks for a cluster, which only wgmma tiles have";
  if (!is_side(choice.cluster_m) || !is_side(choice.cluster_n) ||
      choice.cluster_size() > kLargestCluster) {
    return "needs a cluster of 1, 2 or 4 blocks along m and n, and of at most 8 in all";
  }
  if (device.resident_clusters[choice.cluster_size()] == 0) {
    return "asks for a larger cluster than this GPU can run";
  }
  // Each block loads an equal share of a common operand, in whole swizzles of 8 lines.
  if (tile.block_n % (8 * choice.cluster_m) != 0) return "is too narrow for that cluster";
  if (tile.decoders > 0 && choice.cluster_m > 1) return "decodes b, and so can't share it";
  if (choice.cluster_k > 1 &&
      (choice.cluster_k != choice.splits || tile.pingpong || !can_split(s, tile))) {
    return "can have a cluster along k only of all its splits, and not in ping-pong";
  }
  return nullptr;
}

// Tries each tile alone, and then the most promising ones with all their clusters and splits.
class Search {
 public:
  // A new shape waits for a hurried search. That keeps only the best plan, and passes over those
  // with little chance.
  Search(const PlanKey& key, const Device& device, bool is_hurried)
      : s_(key), device_(device), is_hurried_(is_hurried) {}

  void add_tiles(const std::vector<const Tile*>& tiles) {
    struct Entrant {
      Choice choice;
      double microseconds;
    };
    std::vector<Entrant> entrants;
    entrants.reserve(2 * tiles.size());
    for (const Tile* tile : tiles) {
      for (const bool swap : {false, true}) {
        if (swap ? !can_swap(s_, *tile) : tile->decodes_a) continue;
        const Choice choice{tile, swap};
        entrants.push_back({choice, least_microseconds(*tile, count_tiles(choice), s_, device_)});
      }
    }
    std::ranges::stable_sort(entrants, {}, &Entrant::microseconds);
    double best = HUGE_VAL;
    for (auto& [choice, microseconds] : entrants) {
      microseconds = is_hurried_ && microseconds > best ? HUGE_VAL : estimate(choice);
      best = std::min(best, microseconds);
    }
    if (is_hurried_)
      std::erase_if(entrants, [&](const Entrant& it) { return it.microseconds > 1.25 * best; });
    std::ranges::stable_sort(entrants, {}, &Entrant::microseconds);
    entrants.resize(std::min<size_t>(entrants.size(), is_hurried_ ? 8 : 14));
    for (const Entrant& finalist : entrants) add_clusters(finalist.choice);
  }

  std::vector<Plan> plans;

 private:
  // With K whole or filling the GPU, and with the operands shared if the tile can.
  double estimate(Choice choice) const {
    const Tile& tile = *choice.tile;
    if (shares_well(tile) && shareable_rows(choice) % 2 == 0) choice.cluster_m = 2;
    if (cluster_objection(choice, s_, device_)) choice.cluster_m = 1;
    const auto time = [&] {
      const auto plan = make_plan(s_, choice, device_);
      return plan ? plan->microseconds : HUGE_VAL;
    };
    const auto unsplit = make_plan(s_, choice, device_);
    const double whole = unsplit ? unsplit->microseconds : HUGE_VAL;
    // Slices of K need splits of their own.
    const double waves = unsplit && unsplit->slices > 1 ? kMostWaves : 1;
    choice.splits = std::min(most_splits(tile), int64_t(waves * fills(choice)));
    if (choice.splits < 2) return whole;
    const double split = time();
    choice.splits = choice.cluster_k =
        std::min<int64_t>(choice.splits, kLargestCluster / choice.cluster_m);
    return std::min({whole, split, cluster_objection(choice, s_, device_) ? whole : time()});
  }

  void add_clusters(Choice choice) {
    constexpr int kClusters[][2] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 1}, {1, 4}, {2, 4}, {4, 2}};
    for (const auto [m, n] : kClusters) {
      if (m * n > 1 &&
          (!shares_well(*choice.tile) || m > shareable_rows(choice) || n > tiles_n(choice)))
        continue;
      choice.cluster_m = m, choice.cluster_n = n;
      if (add(choice)) add_splits(choice);
    }
  }

  // For a problem with too few clusters of tiles to fill the GPU.
  void add_splits(Choice choice) {
    const Tile& tile = *choice.tile;
    const int size = choice.cluster_size();
    const double gpu_fills = fills(choice);
    for (const double waves : {0.25, 0.5, 1.0, 2.0, 3.0, 6.0, kMostWaves}) {
      const int64_t count = std::min(most_splits(tile), int64_t(waves * gpu_fills));
      if (count <= choice.splits || size > 2) continue;
      choice.splits = count;
      add(choice);
    }
    for (int count = 2; count * size <= kLargestCluster && count <= most_splits(tile); ++count) {
      choice.splits = choice.cluster_k = count;
      if (fills(choice) >= 1) add(choice);
    }
  }

  // False if the tile can't form the cluster.
  bool add(Choice choice) {
    if (cluster_objection(choice, s_, device_)) return false;
    const auto plan = make_plan(s_, choice, device_);
    // Rounding can turn a choice into another one.
    if (plan && plan->choice.cluster_k == choice.cluster_k) keep(*plan);
    // Placing pays for tiles that the L2 cache holds back, in one wave: in more, blocks drift
    // apart.
    const bool is_small = choice.tile->block_m * choice.tile->block_n <= 128 * 64;
    if (!choice.placed && can_place(choice, s_) && is_small && fills(choice) >= choice.splits) {
      choice.placed = true;
      add(choice);
    }
    return true;
  }

  void keep(const Plan& plan) {
    if (!is_hurried_ || plans.empty()) return plans.push_back(plan);
    if (plan.microseconds < plans[0].microseconds) plans[0] = plan;
  }

  // Blocks that share a multiprocessor have too few stages to wait for a cluster.
  static bool shares_well(const Tile& tile) { return tile.persistent && tile.blocks_per_sm == 1; }

  int64_t tiles_m(const Choice& choice) const {
    return ceil_div(choice.swap ? s_.n : s_.m, choice.tile->block_m);
  }
  // Groups of rows may end anywhere, and would leave whole blocks of a cluster idle.
  int64_t shareable_rows(const Choice& choice) const {
    return s_.group_axis == Groups::Axis::kRows ? 1 : tiles_m(choice);
  }
  int64_t tiles_n(const Choice& choice) const {
    const int products =
        s_.program.products <= choice.tile->fused_products ? s_.program.products : 1;
    const int parts = is_complex(s_.type) && operand_type(s_, *choice.tile) != s_.type ? 2 : 1;
    return ceil_div((choice.swap ? s_.m : s_.n) * parts, choice.tile->block_n / products);
  }
  double count_tiles(const Choice& choice) const {
    return double(tiles_m(choice)) * tiles_n(choice) * s_.outer * s_.inner /
           (s_.gram == Gram::kNo ? 1 : 2);
  }
  int64_t most_splits(const Tile& tile) const {
    return can_split(s_, tile) ? s_.depth() / (2 * tile.block_k) : 1;
  }

  // How many times over the GPU has room for the problem's clusters.
  double fills(const Choice& choice) const {
    const double down = ceil_div(tiles_m(choice), choice.cluster_m);
    const double across = ceil_div(tiles_n(choice), choice.cluster_n);
    // A Gram matrix needs half of its tiles, and the rest of those on its diagonal.
    const double needed = s_.gram == Gram::kNo ? 1 : 0.5 + 0.5 / std::min(down, across);
    return resident_clusters(*choice.tile, choice.cluster_size(), device_) /
           std::max(1.0, needed * down * across * s_.outer * s_.inner);
  }

  const PlanKey& s_;
  const Device& device_;
  const bool is_hurried_;
};

const Tile& find_tile(std::string_view forced, const Gpu& gpu) {
  std::string names;
  for (const Tile& tile : gpu.tiles) {
    if (forced.substr(0, forced.find('/')) == tile.name) return tile;
    names += std::string(names.empty() ? "" : ", ") + tile.name;
  }
  refuse(forced, "is not built for " + gpu.device.architecture + "; the tiles are " + names);
}

Choice parse_choice(std::string_view forced, const PlanKey& s, const Tile& tile,
                    const Device& device) {
  Choice choice{&tile};
  std::string_view rest = forced.substr(forced.find('/'));
  const auto take = [&](std::string_view word) {
    const bool found = rest.starts_with(word);
    if (found) rest.remove_prefix(word.size());
    return found;
  };
  bool valid = true;
  const auto take_count = [&](std::string_view label, auto& count, int64_t most) {
    if (!take(label)) return false;
    const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), count);
    rest.remove_prefix(end - rest.data());
    valid &= error == std::errc() && count >= 1 && count <= most;
    return true;
  };
  choice.swap = take("/swap") || tile.decodes_a;
  take_count("/split=", choice.splits, kMostSplits);
  if (take_count("/cluster=", choice.cluster_m, kLargestCluster)) {
    if (!take_count("x", choice.cluster_n, kLargestCluster)) valid = false;
    take_count("x", choice.cluster_k, kLargestCluster);
  }
  choice.placed = take("/placed");
  if (!valid || !rest.empty()) {
    refuse(forced, "is not a plan; one reads TILE[/swap][/split=COUNT][/cluster=MxNxK][/placed]");
  }
  if (choice.swap && !can_swap(s, tile)) refuse(forced, "can't swap the operands of this call");
  // With batch_invariant the splits are fixed, and the count is only a report of them.
  if (choice.splits > 1 && !can_split(s, tile) && !s.batch_invariant) {
    refuse(forced, "can't split K in this call");
  }
  if (const char* reason = cluster_objection(choice, s, device)) refuse(forced, reason);
  if (choice.placed && !can_place(choice, s)) {
    refuse(forced,
           "can be placed only with no cluster or groups, on a wgmma tile that has a "
           "multiprocessor to itself");
  }
  return choice;
}

std::vector<Plan> find_plans(const PlanKey& s, std::string_view forced, const Gpu& gpu,
                             bool is_hurried) {
  if (s.grouped() && !s.usual_epilogue) {
    throw std::invalid_argument("the result and bias of a grouped product of " +
                                std::string(name_of(s.type)) + " can't have these types");
  }
  const Device& device = gpu.device;
  Search search(s, device, is_hurried);
  std::vector<Plan>& plans = search.plans;
  if (s.program.products == 0) {
    if (const auto plan = make_plan(s, {&kEpilogueTile}, device)) plans.push_back(*plan);
  } else if (forced.empty()) {
    search.add_tiles(eligible_tiles(s, gpu));
  } else {
    const Tile& tile = find_tile(forced, gpu);
    if (const auto reason = objection(s, tile)) refuse(forced, *reason);
    if (forced == tile.name) {
      search.add_tiles({&tile});
    } else if (const auto plan = make_plan(s, parse_choice(forced, s, tile, device), device)) {
      plans.push_back(*plan);
    }
  }
  if (plans.empty()) {
    throw std::invalid_argument("no tile built for " + gpu.device.architecture +
                                " can run this product: " + text_of(s));
  }
  return std::move(plans);
}

}  // namespace

Plan choose_plan(const PlanKey& s, std::string_view forced, const Gpu& gpu) {
  const Plan best = find_plans(s, forced, gpu, true).front();
  const bool is_compiled = s.program.is_present && s.program.products > 0;
  const Tile* own = best.choice.tile;
  if (!is_compiled || !forced.empty() || s.batch_invariant || s.gram != Gram::kNo ||
      s.m >= kUsualRows || !own->persistent || best.choice.splits > 1)
    return best;

  // Each tile is one more kernel to compile, in the middle of a run whose lengths vary. So fewer
  // rows keep the usual tile where that costs little, and sums in the same order.
  PlanKey longer = s;
  longer.m = kUsualRows;
  const Tile* usual = find_plans(longer, "", gpu, true).front().choice.tile;
  if (usual == own || !usual->persistent || usual->math != own->math ||
      quantizes(s, *usual) != quantizes(s, *own)) {
    return best;
  }
  Search search(s, gpu.device, true);
  search.add_tiles({usual});
  if (search.plans.empty() || search.plans[0].choice.splits > 1) return best;
  // One group is how a product is made conditional, like the loss's repair, and it seldom runs.
  const bool is_as_good = s.groups == 1 || search.plans[0].microseconds <= 1.08 * best.microseconds;
  return is_as_good ? search.plans[0] : best;
}

std::vector<Plan> rank_plans(const PlanKey& s, std::string_view forced, const Gpu& gpu) {
  std::vector<Plan> plans = find_plans(s, forced, gpu, false);
  std::ranges::stable_sort(plans, {}, &Plan::microseconds);
  const Plan chosen = choose_plan(s, forced, gpu);
  std::erase_if(plans, [&](const Plan& plan) { return plan.choice == chosen.choice; });
  plans.insert(plans.begin(), chosen);
  return plans;
}

std::string to_string(const Choice& choice) {
  std::string text = choice.tile->name;
  if (choice.swap) text += "/swap";
  text += "/split=" + std::to_string(choice.splits);
  if (choice.cluster_size() > 1) {
    text += "/cluster=" + std::to_string(choice.cluster_m) + "x" +
            std::to_string(choice.cluster_n) + "x" + std::to_string(choice.cluster_k);
  }
  if (choice.placed) text += "/placed";
  return text;
}

}  // namespace tilegemm::detail
