// All-pairs shortest paths, for CUDA and HIP. A matrix product in which (min, +) stands for (+, *)
// joins every two paths, so squaring the distances log2(n) times finds them all.
// shortest_paths.py builds and runs it.
#include "tile/tile.h"

using namespace tilegemm;

struct MinPlus {
  TILEGEMM_DEVICE float operator()(float first_leg, float second_leg, float best) const {
    return fminf(best, first_leg + second_leg);
  }
};

constexpr int kSide = 128;  // Of each block's square of distances.
constexpr int kStops = 32;  // Intermediate vertices at a time.
using Relax = Tiling<Fma<float, MinPlus>, kSide, kSide, 16, 16>;

struct Shared {
  SharedTile<float, RowMajor<kSide, kStops, kStops + 4>> to_stop;  // Padded against bank conflicts.
  SharedTile<float, RowMajor<kStops, kSide>> from_stop;
};

TILEGEMM_KERNEL(Relax::kThreads)
void square_kernel(const float* known_data, float* better_data, int64_t vertices, int tiles) {
  const auto known = make_tensor(known_data, row_major(vertices, vertices));
  const auto better = make_tensor(better_data, row_major(vertices, vertices));
  Shared& shared = *reinterpret_cast<Shared*>(arch::shared_memory());
  const int i = arch::block_index() / tiles;
  const int j = arch::block_index() % tiles;

  Relax::C best;
  load(best, tile<kSide, kSide>(known, i, j));
  for (int k = 0; k * kStops < vertices; ++k) {
    const auto to_stop = tile<kSide, kStops>(known, i, k);
    cooperative_copy<Relax::kThreads>(to_stop, shared.to_stop.view());
    cooperative_copy<Relax::kThreads>(tile<kStops, kSide>(known, k, j), shared.from_stop.view());
    arch::sync_block();

    // Zeros past the last vertex would be free short cuts, so the product stops before them.
    const int stops = to_stop.extent<1>();
    cooperative_gemm<Relax>(crop(shared.to_stop.view(), Int<kSide>{}, stops),
                            crop(transpose(shared.from_stop.view()), Int<kSide>{}, stops), best);
    arch::sync_block();
  }
  store(best, tile<kSide, kSide>(better, i, j));
}

// better[i][j] = the least of known[i][j] and of every known[i][k] + known[k][j].
extern "C" const char* square_distances(const float* known, float* better, int64_t vertices,
                                        void* stream) {
  const int tiles = static_cast<int>((vertices + kSide - 1) / kSide);
  return launch(square_kernel, tiles * tiles, Relax::kThreads, sizeof(Shared), stream, known,
                better, vertices, tiles);
}
