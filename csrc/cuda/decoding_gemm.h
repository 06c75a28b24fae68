// The GEMM kernel for a few rows times a 4-bit weight, on sm_80 and later. Memory is its limit.
//
// The weight is mma.sync's first operand, which has 16 lines, and the rows of a are its second,
// which has 8. Codes reach the registers as they are stored, and a table in shared memory turns
// each byte into two values. A lane thus gets eight neighbours along K where the instruction
// expects others. A sum does not care, so it reads a in that order too.
//
// The table is not scaled: each piece of K, which lies within a group, is summed apart and then
// scaled in float32. Waves share a stage along N and along K, and add up at the end.
#pragma once

#include "cuda/arch/ldmatrix.h"
#include "cuda/arch/mma.h"
#include "cuda/pair_table.h"
#include "kernels/pipeline.h"
#include "kernels/staging.h"

namespace tilegemm::detail {

template <class Config, class Program>
struct DecodingKernel {
  using Params = DecodingLaunch;
  static constexpr bool kOnTarget = Config::kOnTarget;
  static constexpr bool kAwaitsPriorKernel = true;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = Config::kBlocksPerSm;
  static constexpr int kSharedBytes = Config::kSharedBytes;
  static constexpr int kBlockM = Config::kBlockM;
  static constexpr int kBlockN = Config::kBlockN;
  static constexpr int kBlockK = Config::kBlockK;
  static constexpr int kStages = Config::kStages;
  static constexpr int kWaveN = Config::kWaveN, kWavesN = kBlockN / kWaveN;
  static constexpr int kWaveK = Config::kWaveK, kWavesK = kBlockK / kWaveK;

  static constexpr int kStepK = 2 * kChunkCodes;  // Of one ldmatrix.
  static constexpr int kSlabs = kWaveN / 16, kOctets = kBlockM / 8;
  using Sums = Array<float, 4>[kSlabs][kOctets];

  // The padding puts the lines that are read together in other banks.
  struct Stage {
    Chunk codes[kBlockN][kBlockK / kChunkCodes + 1];
    Chunk a[kBlockM][kBlockK / 8 + 4];
  };
  static constexpr int kSpanPieces = 16;  // Scales are staged for a span of several steps.
  using ScaleRow = float[kBlockN + 2];
  struct Shared {
    PairTable pairs;
    ScaleRow scales[2 * kSpanPieces];
    Stage stages[kStages];
  };
  using Partials = SharedTile<float, RowMajor<kBlockM, kBlockN, kBlockN + 4>>[kWavesK];
  static_assert(sizeof(Shared) <= kSharedBytes && sizeof(Partials) <= kSharedBytes);

  static TILEGEMM_DEVICE void run(const DecodingLaunch& params) {
    const Launch& launch = params.launch;
    WorkItem item;
    if (!find_item<Config>(launch, item)) return;

    Sums sums = {};
    with_listed_type<Config::kTypes>(launch.a.type, [&](auto tag) TILEGEMM_INLINE_LAMBDA {
      using T = typename decltype(tag)::Type;
      params.scales.group_bits == kLeastGroupBits ? main_loop<T, kChunkCodes>(params, item, sums)
                                                  : main_loop<T, kStepK>(params, item, sums);
    });
    finish(launch, item, sums);
  }

  template <class T, int kPiece>
  static TILEGEMM_DEVICE void main_loop(const DecodingLaunch& params, const WorkItem& item,
                                        Sums& sums) {
    const Matrix &a = params.launch.a, &b = params.launch.b;
    Shared& shared = *reinterpret_cast<Shared*>(arch::shared_memory());
    const int depth = item.k_end - item.k_begin;
    Lines<kBlockN, kBlockK / kChunkCodes> codes(
        origin<const char>(b, item) + item.column * b.column_stride + item.k_begin / 2,
        b.column_stride, item.columns, depth / kChunkCodes);
    Lines<kBlockM, kBlockK / 8> rows(
        origin<const T>(a, item) + item.row * a.row_stride + item.k_begin, a.row_stride * sizeof(T),
        item.rows, depth / 8);
    Scales<kPiece> scales(params.scales, item);
    const auto fetch = [&](Stage& stage) TILEGEMM_INLINE_LAMBDA {
      codes.copy_next(stage.codes), rows.copy_next(stage.a);
      arch::commit_copies();
    };

    arch::wait_for_prior_kernel();
    scales.load_next();
    TILEGEMM_NO_UNROLL
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(shared.stages[stage]);
    shared.pairs.template fill<T, kThreads>(params.encoding, arch::thread_index());

    int reading = 0, vacant = kStages - 1;
    TILEGEMM_NO_UNROLL
    for (uint32_t step = 0; int(step * kBlockK) < depth; ++step) {
      ScaleRow* const own = &shared.scales[step % (2 * scales.kSteps) * (kBlockK / kPiece)];
      if (step % scales.kSteps == 0) scales.put(own), scales.load_next();
      arch::wait_for_copies<kStages - 2>();
      arch::sync_block();
      fetch(shared.stages[vacant]);
      multiply<T, kPiece>(shared, shared.stages[reading], own, sums);
      vacant = reading;
      reading = reading == kStages - 1 ? 0 : reading + 1;
    }
    arch::wait_for_copies<0>();
  }

  // An operand's lines on their way to the stages. What lies outside them becomes zero.
  template <int kLines, int kChunks>
  class Lines {
    static constexpr int kDown = kThreads / kChunks;
    static_assert(kThreads % kChunks == 0);

   public:
    TILEGEMM_DEVICE Lines(const void* first, int64_t pitch, int lines, int chunks)
        : next_(static_cast<const char*>(first) + line() * pitch + chunk() * sizeof(Chunk)),
          pitch_(pitch),
          lines_left_(lines - line()),
          chunks_left_(chunks - chunk()) {}

    template <class Stored>
    TILEGEMM_DEVICE void copy_next(Stored& stored) {
      TILEGEMM_UNROLL
      for (int down = 0; down < kLines; down += kDown) {
        if (kLines % kDown != 0 && line() + down >= kLines) break;
        const bool is_inside = down < lines_left_ && chunks_left_ > 0;
        arch::copy_async<16>(&stored[line() + down][chunk()], next_ + down * pitch_,
                             16 * is_inside);
      }
      next_ += kChunks * sizeof(Chunk), chunks_left_ -= kChunks;
    }

   private:
    static TILEGEMM_DEVICE int line() { return uint32_t(arch::thread_index()) / kChunks; }
    static TILEGEMM_DEVICE int chunk() { return uint32_t(arch::thread_index()) % kChunks; }

    const char* next_;
    const int64_t pitch_;
    const int lines_left_;
    int chunks_left_;
  };

  // They may have any type and strides, so they pass through the registers, a span ahead.
  template <int kPiece>
  class Scales {
    static constexpr int kDown = kThreads / kSpanPieces, kEach = kBlockN / kDown;
    static constexpr int kSpanK = kSpanPieces * kPiece;
    static_assert(kBlockN % kDown == 0);

   public:
    static constexpr int kSteps = kSpanK / kBlockK;

    TILEGEMM_DEVICE Scales(const GroupScales& scales, const WorkItem& item)
        : scales_(scales),
          next_(scale_address(scales, item, item.column + line(), item.k_begin + piece() * kPiece)),
          lines_left_(item.columns - line()),
          depth_left_(item.k_end - item.k_begin - piece() * kPiece) {}

    TILEGEMM_DEVICE void load_next() {
      const Matrix& matrix = scales_.matrix;
      const int size = size_of(matrix.type);
      loaded_.load(scales_, [&](int i) TILEGEMM_INLINE_LAMBDA {
        const bool is_inside = i * kDown < lines_left_ && depth_left_ > 0;
        return is_inside ? next_ + i * kDown * size * matrix.row_stride : nullptr;
      });
      next_ += (kSpanK >> scales_.group_bits) * size * matrix.column_stride, depth_left_ -= kSpanK;
    }

    TILEGEMM_DEVICE void put(ScaleRow* stored) const {
      const auto values = loaded_.values(scales_);
      TILEGEMM_UNROLL
      for (int i = 0; i < kEach; ++i) stored[piece()][line() + i * kDown] = values[i];
    }

   private:
    static TILEGEMM_DEVICE int line() { return uint32_t(arch::thread_index()) / kSpanPieces; }
    static TILEGEMM_DEVICE int piece() { return uint32_t(arch::thread_index()) % kSpanPieces; }

    const GroupScales& scales_;
    const char* next_;
    const int lines_left_;
    int depth_left_;
    LoadedScales<kEach> loaded_;
  };

  struct Place {
    int lane, first_line, first_k;

    TILEGEMM_DEVICE Place() {
      const uint32_t thread = arch::thread_index(), wave = thread / arch::kWaveSize;
      lane = thread % arch::kWaveSize;
      first_line = wave % kWavesN * kWaveN, first_k = wave / kWavesN * kWaveK;
    }
  };

  template <class T, int kPiece>
  static TILEGEMM_DEVICE void multiply(const Shared& shared, const Stage& stage,
                                       const ScaleRow* scales, Sums& sums) {
    constexpr int kChunks = kPiece / kChunkCodes;
    const auto [lane, first_line, first_k] = Place();
    TILEGEMM_UNROLL
    for (int step = 0; step < kWaveK / kStepK; ++step) {
      const int first_chunk = first_k / kChunkCodes + 2 * step;

      // For each slab, chunk and instruction: the two lines' first bytes, and then their second.
      Array<uint32_t, 4> weights[kSlabs][2][2];
      TILEGEMM_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        const auto words = arch::ldmatrix<4, false>(
            &stage.codes[first_line + 16 * slab + lane % 16][first_chunk + lane / 16]);
        TILEGEMM_UNROLL
        for (int i = 0; i < 16; ++i) {
          const int chunk = i / 8, byte = i / 2 % 4, line = i % 2;
          weights[slab][chunk][byte / 2][i % 4] = bit_cast<uint32_t>(
              shared.pairs.template look_up<T>(words[2 * chunk + line], byte, lane));
        }
      }

      TILEGEMM_UNROLL
      for (int i = 0; i < kOctets * (2 / kChunks); ++i) {
        const int octet = i % kOctets, piece = i / kOctets;
        Array<float, 4> parts[kSlabs] = {};
        TILEGEMM_UNROLL
        for (int chunk = piece * kChunks; chunk < (piece + 1) * kChunks; ++chunk) {
          const Chunk row = stage.a[8 * octet + lane / 4][4 * (first_chunk + chunk) + lane % 4];
          const auto halves = bit_cast<Array<Array<T, 4>, 2>>(row);
          TILEGEMM_UNROLL
          for (int j = 0; j < 2 * kSlabs; ++j) {
            arch::mma(parts[j % kSlabs],
                      bit_cast<Array<T, 8>>(weights[j % kSlabs][chunk][j / kSlabs]),
                      halves[j / kSlabs]);
          }
        }
        TILEGEMM_UNROLL
        for (int j = 0; j < 4 * kSlabs; ++j) {
          const int slab = j / 4, line = first_line + 16 * slab + j / 2 % 2 * 8 + lane / 4;
          float& sum = sums[slab][octet][j % 4];
          sum = multiply_add(scales[first_chunk / kChunks + piece][line], parts[slab][j % 4], sum);
        }
      }
    }
  }

  static TILEGEMM_DEVICE void finish(const Launch& launch, const WorkItem& item, const Sums& sums) {
    arch::allow_next_kernel();
    Partials& partials = *reinterpret_cast<Partials*>(arch::shared_memory());
    const auto [lane, first_line, first_k] = Place();
    arch::sync_block();
    TILEGEMM_UNROLL
    for (int i = 0; i < 4 * kSlabs * kOctets; ++i) {
      const int slab = i / 4 / kOctets, octet = i / 4 % kOctets;
      partials[first_k / kWaveK].view()(8 * octet + lane % 4 * 2 + i % 2,
                                        first_line + 16 * slab + i / 2 % 2 * 8 + lane / 4) =
          sums[slab][octet][i % 4];
    }
    arch::sync_block();

    using Tile = RegisterTile<float, BlockRaked<kBlockM, kBlockN, kThreads, 1>>;
    Tile totals[1] = {};
    TILEGEMM_UNROLL
    for (auto& partial : partials) {
      Tile part;
      load(part, partial.view());
      TILEGEMM_UNROLL
      for (int i = 0; i < Tile::kSize; ++i) totals[0][i] += part[i];
    }
    finish_tile<Program, kThreads, kSharedBytes>(launch, item, totals);
  }
};

}  // namespace tilegemm::detail
