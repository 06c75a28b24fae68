// y = relu(x @ w1.T) @ w2.T in one kernel, for CUDA and HIP. The hidden activations, which are most
// of the unfused version's memory traffic, never leave the chip. fused_mlp.py builds and runs it.
#include "tile/tile.h"

using namespace tilegemm;

constexpr int kThreads = 256;
constexpr int kRows = 128;  // Of x, for each block.
constexpr int kWidth = 64;  // Of x and of y.
constexpr int kChunk = 64;  // Hidden units at a time.

template <int kTileRows, int kTileColumns>
using Tile = SharedTile<BFloat16, RowMajor<kTileRows, kTileColumns>,
                        XorSwizzle<kTileColumns * sizeof(BFloat16)>>;

struct Shared {
  Tile<kRows, kWidth> x;
  Tile<kChunk, kWidth> w1;
  Tile<kWidth, kChunk> w2;
  Tile<kRows, kChunk> hidden;
};

// Eight waves of 32 lanes or four of 64, on the target's own matrix instruction.
template <int kColumns>
using Product = Tiling<MatrixAtom<BFloat16>, kRows, kColumns, kThreads / arch::kWaveSize / 2, 2>;

struct Relu {
  TILEGEMM_DEVICE float operator()(float value) const { return value < 0 ? 0 : value; }
};

TILEGEMM_KERNEL(kThreads)
void mlp_kernel(const BFloat16* x_data, const BFloat16* w1_data, const BFloat16* w2_data,
                BFloat16* y_data, int64_t rows, int64_t units) {
  const auto x = make_tensor(x_data, row_major(rows, Int<kWidth>{}));
  const auto w1 = make_tensor(w1_data, row_major(units, Int<kWidth>{}));
  const auto w2 = make_tensor(w2_data, row_major(Int<kWidth>{}, units));
  const auto y = make_tensor(y_data, row_major(rows, Int<kWidth>{}));
  Shared& shared = *reinterpret_cast<Shared*>(arch::shared_memory());
  const int64_t block = arch::block_index();

  // Tiles at an edge are smaller, and copies fill the rest with zeros.
  cooperative_copy<kThreads>(tile<kRows, kWidth>(x, block, 0), shared.x.view());
  Product<kWidth>::C sums = {};
  for (int chunk = 0; chunk * kChunk < units; ++chunk) {
    cooperative_copy<kThreads>(tile<kChunk, kWidth>(w1, chunk, 0), shared.w1.view());
    cooperative_copy<kThreads>(tile<kWidth, kChunk>(w2, 0, chunk), shared.w2.view());
    arch::sync_block();

    // The first layer's result goes to shared memory, through the activation.
    cooperative_gemm<Product<kChunk>>(1, shared.x.view(), shared.w1.view(), 0, shared.hidden.view(),
                                      Identity{}, Identity{}, Identity{}, Relu{});
    arch::sync_block();

    // The second layer's stays in registers from chunk to chunk.
    cooperative_gemm<Product<kWidth>>(shared.hidden.view(), shared.w2.view(), sums);
    arch::sync_block();
  }

  // By way of x's tile, so that whole rows go out together.
  arch::sync_block();
  store(sums, shared.x.view());
  arch::sync_block();
  cooperative_copy<kThreads>(shared.x.view(), tile<kRows, kWidth>(y, block, 0));
}

// With no torch header, this file compiles in seconds. Python calls it through ctypes.
extern "C" const char* fused_mlp(const BFloat16* x, const BFloat16* w1, const BFloat16* w2,
                                 BFloat16* y, int64_t rows, int64_t units, void* stream) {
  const int blocks = static_cast<int>((rows + kRows - 1) / kRows);
  return launch(mlp_kernel, blocks, kThreads, sizeof(Shared), stream, x, w1, w2, y, rows, units);
}
