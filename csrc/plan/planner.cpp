#include "plan/planner.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <stdexcept>

namespace tilegemm::detail {
namespace {

constexpr int64_t kMostSplits = 1 << 24;

[[noreturn]] void refuse(std::string_view forced, const std::string& reason) {
  throw std::invalid_argument("tile='" + std::string(forced) + "' " + reason);
}

// Why `tile` can't run this call at all, or nothing if it can.
std::optional<std::string> objection(const Signature& s, const Tile& tile) {
  if (!operand_type(s, tile)) {
    std::string types;
    for (int bit = 0; bit <= static_cast<int>(DType::kInt64); ++bit) {
      if (tile.types >> bit & 1) types += std::string(" ") + name_of(DType(bit));
    }
    return std::string("can't multiply ") + name_of(s.type) + "; its types are" + types;
  }
  if (tile.math == Math::kTf32 && s.precision != Precision::kTf32) {
    return "rounds to tf32, so it needs precision='tf32'";
  }
  if (tile.math == Math::kSplit && s.precision == Precision::kIeee) {
    return "splits float32 for the tensor cores, which precision='ieee' rules out";
  }
  if (tile.math == Math::kSplit && s.tiny_alpha) return "needs an alpha of at least 2^-76 in size";
  if (s.grouped() && (tile.math == Math::kSplit || tile.family == Family::kSmall ||
                      (tile.k_major_only && s.group_axis == Groups::Axis::kDepth))) {
    return "can't run these groups";
  }
  return std::nullopt;
}

// Tensor cores before FMA, the newest instructions first, and an operand's own type before a wider.
int merit(const Signature& s, const Tile& tile) {
  if (tile.family == Family::kSmall) return 0;
  if (tile.family == Family::kFma) return 1;
  return 2 + 2 * (tile.family == Family::kWgmma) + (operand_type(s, tile) == s.type);
}

std::vector<const Tile*> eligible_tiles(const Signature& s, const Target& target) {
  std::vector<const Tile*> tiles;
  for (const Tile* tile : target.tiles) {
    if (!objection(s, *tile)) tiles.push_back(tile);
  }
  const auto keep_if_any = [&](auto wanted) {
    if (std::ranges::any_of(tiles, wanted)) std::erase_if(tiles, std::not_fn(wanted));
  };

  // A precision that was asked for is used, except that tiny matrices in bulk stay more exact.
  if (s.precision == Precision::kTf32 || s.precision == Precision::kSplit) {
    const Math math = s.precision == Precision::kTf32 ? Math::kTf32 : Math::kSplit;
    const bool bulk = s.outer * s.inner >= 256;
    if (std::ranges::any_of(tiles, [&](const Tile* tile) { return tile->math == math; })) {
      keep_if_any([&](const Tile* tile) {
        return tile->math == math || (bulk && tile->family == Family::kSmall);
      });
    }
  }

  // wgmma tiles of one depth all add in one order. Elsewhere only one tile is sure to.
  if (s.batch_invariant && !tiles.empty()) {
    const Tile* best =
        *std::ranges::max_element(tiles, {}, [&](const Tile* tile) { return merit(s, *tile); });
    keep_if_any([&](const Tile* tile) {
      return tile == best ||
             (best->family == Family::kWgmma && merit(s, *tile) == merit(s, *best) &&
              tile->math == best->math && tile->block_k == best->block_k);
    });
  }
  return tiles;
}

bool can_swap(const Signature& s, const Tile& tile) {
  // Split float32 and complex products order their terms by operand.
  const bool symmetric = tile.family == Family::kWgmma && tile.math != Math::kSplit;
  return !s.grouped() && (symmetric || !s.batch_invariant);
}

bool can_split(const Signature& s, const Tile& tile) {
  return !s.grouped() && !s.batch_invariant && tile.family != Family::kSmall;
}

// The splits that fill one, two or three waves, for a problem with too few tiles to.
std::vector<int64_t> splits_to_try(const Signature& s, const Tile& tile, double tiles,
                                   const Device& device) {
  std::vector<int64_t> splits{1};
  if (!can_split(s, tile)) return splits;
  const int64_t most = s.k / (2 * tile.block_k);
  for (const double waves : {0.25, 0.5, 1.0, 2.0, 3.0}) {
    const int64_t count = std::min(most, int64_t(waves * device.multiprocessors / tiles));
    if (count > splits.back()) splits.push_back(count);
  }
  return splits;
}

void add_plans(const Signature& s, const Tile& tile, const Device& device,
               std::vector<Plan>& plans) {
  for (const bool swap : {false, true}) {
    if (swap && !can_swap(s, tile)) continue;
    const int64_t tiles_m = ceil_div(swap ? s.n : s.m, tile.block_m);
    const int64_t tiles_n = ceil_div(swap ? s.m : s.n, tile.block_n);
    const double tiles = double(tiles_m) * tiles_n * s.outer * s.inner;
    for (const int64_t splits : splits_to_try(s, tile, tiles, device)) {
      const auto add = [&](int cluster_m, int cluster_n) {
        const auto plan = make_plan(s, {&tile, swap, splits, cluster_m, cluster_n}, device);
        if (plan) plans.push_back(*plan);
      };
      add(1, 1);
      if (tile.family != Family::kWgmma) continue;
      if (tiles_m > 1) add(2, 1);
      if (tiles_n > 1) add(1, 2);
    }
  }
}

const Tile& find_tile(std::string_view forced, const Target& target) {
  std::string names;
  for (const Tile* tile : target.tiles) {
    if (forced.substr(0, forced.find('/')) == tile->name) return *tile;
    names += std::string(names.empty() ? "" : ", ") + tile->name;
  }
  refuse(forced, "is not built for " + target.device.architecture + "; the tiles are " + names);
}

Choice parse_choice(std::string_view forced, const Signature& s, const Tile& tile) {
  Choice choice{&tile};
  std::string_view rest = forced.substr(forced.find('/'));
  const auto take = [&](std::string_view word) {
    const bool found = rest.starts_with(word);
    if (found) rest.remove_prefix(word.size());
    return found;
  };
  choice.swap = take("/swap");
  if (take("/split=")) {
    const char* end = std::from_chars(rest.data(), rest.data() + rest.size(), choice.splits).ptr;
    rest.remove_prefix(end - rest.data());
  }
  if (take("/cluster=2x1")) {
    choice.cluster_m = 2;
  } else if (take("/cluster=1x2")) {
    choice.cluster_n = 2;
  }
  if (!rest.empty() || choice.splits < 1 || choice.splits > kMostSplits) {
    refuse(forced, "is not a plan; one reads TILE[/swap][/split=COUNT][/cluster=2x1 or 1x2]");
  }
  if (choice.swap && !can_swap(s, tile)) refuse(forced, "can't swap the operands of this call");
  // With batch_invariant the splits are fixed, and the count is only a report of them.
  if (choice.splits > 1 && !can_split(s, tile) && !s.batch_invariant) {
    refuse(forced, "can't split K in this call");
  }
  if (choice.cluster_m * choice.cluster_n > 1 && tile.family != Family::kWgmma) {
    refuse(forced, "asks for a cluster, which only wgmma tiles have");
  }
  return choice;
}

}  // namespace

std::vector<Plan> rank_plans(const Signature& s, std::string_view forced, const Target& target) {
  if (s.grouped() && !s.usual_epilogue) {
    throw std::invalid_argument("the result and bias of a grouped product of " +
                                std::string(name_of(s.type)) + " can't have these types");
  }
  std::vector<Plan> plans;
  if (forced.empty()) {
    for (const Tile* tile : eligible_tiles(s, target)) add_plans(s, *tile, target.device, plans);
  } else {
    const Tile& tile = find_tile(forced, target);
    if (const auto reason = objection(s, tile)) refuse(forced, *reason);
    if (forced == tile.name) {
      add_plans(s, tile, target.device, plans);
    } else if (const auto plan = make_plan(s, parse_choice(forced, s, tile), target.device)) {
      plans.push_back(*plan);
    }
  }
  if (plans.empty()) {
    throw std::invalid_argument("no tile built for " + target.device.architecture +
                                " can run this product: " + to_key(s));
  }
  std::ranges::stable_sort(plans, {}, &Plan::microseconds);
  return plans;
}

std::string to_string(const Choice& choice) {
  std::string text = choice.tile->name;
  if (choice.swap) text += "/swap";
  text += "/split=" + std::to_string(choice.splits);
  if (choice.cluster_m == 2) text += "/cluster=2x1";
  if (choice.cluster_n == 2) text += "/cluster=1x2";
  return text;
}

}  // namespace tilegemm::detail
