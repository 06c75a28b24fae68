// What the planner knows of a tile, and how to launch it.
#pragma once

#include <span>

#include "launch/operands.h"
#include "launch/runtime.h"

namespace tilegemm::detail {

enum class Family : uint8_t {
  kFma,
  kSmall,
  kMma,
  kUnaligned,
  kWgmma,
  kMfma,
  kWmma,
  kDecoding,
  kEpilogue
};

struct Tile;

// `compiled` is the tile's kernel for a program. If it is null, the tile's own runs the formula.
// The launch has the operands of the first term.
using Launcher = void(const Tile&, const KernelHandle* compiled, const Launch&, Terms,
                      const Stream&);
Launcher launch_blocks, launch_by_orders, launch_by_threads, launch_by_waves, launch_decoding,
    launch_wgmma;

// A row of the table that is generated from the spec. _spec/tile.py explains the abilities.
struct Tile {
  const char* name;
  Family family;
  const char* architectures;  // Those it was built for, separated by spaces: "sm_80 sm_90".
  uint32_t types;             // A type_bit for each type of call that it runs.
  Math math;
  int block_m;
  int block_n;
  int block_k;
  int stages;
  int threads;
  int shared_bytes;
  int blocks_per_sm;

  int merit;
  bool takes_any_strides;
  bool k_major_only;
  bool loads_chunks;
  bool loads_pairs;
  bool realigns;
  bool mixes_float8;
  bool reads_a_itself;
  bool takes_groups;
  bool splits_k;
  bool persistent;
  bool pingpong;
  int matrices_at_once;
  int store_run_bytes;
  int fused_products;
  int reduced_rows;
  bool takes_block_scales;
  bool quantizes_results;
  bool takes_wide_terms;
  int decoders;
  bool decodes_a;

  Launcher* launch;
  const KernelHandle& (*kernel)(int variant);

  bool decodes() const { return decoders > 0 || decodes_a; }
};

// Defined by the generated table.
std::span<const Tile> built_tiles();

// The epilogue kernel, as a tile with no main loop.
inline constexpr Tile kEpilogueTile{.name = "epilogue",
                                    .family = Family::kEpilogue,
                                    .types = ~0u,
                                    .block_m = kEpilogueRows,
                                    .block_n = kEpilogueColumns,
                                    .block_k = 1,
                                    .threads = kEpilogueThreads,
                                    .blocks_per_sm = 1,
                                    .takes_any_strides = true,
                                    .takes_groups = true,
                                    .reduced_rows = kEpilogueRows,
                                    .launch = launch_blocks};

}  // namespace tilegemm::detail
