// A wave's share of one operand for one step of K: read from LDS, and cut up for the atom.
//
// Where K is contiguous, a lane's 16-byte read feeds one instruction or more. Where M or N is,
// gfx950 can transpose as it reads. Otherwise a lane reads neighbouring rows at once and gives one
// to each atom, so the places of the sums depend on the operand's order too.
#pragma once

#include <cstdint>
#include <type_traits>

#include "hip/arch/memory.h"
#include "kernels/params.h"
#include "tile/copy.h"

namespace tilegemm::detail {

// Two swizzles, neither of which moves a bit that the other goes by.
template <class Fine, class Coarse>
struct BothSwizzles : Coarse {
  static constexpr int kChunkBytes = Fine::kChunkBytes;

  static TILEGEMM_HOST_DEVICE constexpr int apply(int byte_offset) {
    return Fine::apply(Coarse::apply(byte_offset));
  }
};

template <class T, class Order>
class MatrixFragment {
  using Read = typename Order::Read;
  static constexpr bool kAlongK = Order::kMajor == Major::kK;

 public:
  static constexpr int kDepth = kAlongK ? Read::kColumns : Read::kRows;
  static constexpr int kLaneDepth = Read::kRegisters / Order::kAtoms;

  template <class Shared>
  TILEGEMM_DEVICE void read(Shared& shared, int step) {
    TILEGEMM_UNROLL
    for (int i = 0; i < kReads; ++i) {
      const T* source = address(shared, step, i);
      if constexpr (Order::kTransposes) {
        reads_[i] = bit_cast<Bits>(arch::read_transposed(source));
      } else {
        reads_[i] = *reinterpret_cast<const Bits*>(source);
      }
    }
  }

  // The lane's values for one instruction: those of its row `atom`, from its `k`th on.
  template <int kLength>
  TILEGEMM_DEVICE Array<T, kLength> values(int atom, int k) const {
    constexpr bool kDepthFirst = kAlongK || Order::kTransposes;
    constexpr int kPerWord = sizeof(Word) / sizeof(T);
    const auto index = [&](int i) TILEGEMM_INLINE_LAMBDA {
      return kDepthFirst ? atom * kLaneDepth + k + i : (k + i) * Order::kAtoms + atom;
    };
    const auto word = [&](int i) TILEGEMM_INLINE_LAMBDA {
      return reads_[index(i) / kVector][index(i) % kVector / kPerWord];
    };
    Array<Word, kLength / kPerWord> words;
    TILEGEMM_UNROLL
    for (int i = 0; i < kLength; i += kPerWord) {
      if constexpr (kDepthFirst || kPerWord == 1) {
        words[i / kPerWord] = word(i);
      } else {
        words[i / 2] = arch::join_halves(word(i), word(i + 1), atom % 2);
      }
    }
    return bit_cast<Array<T, kLength>>(words);
  }

  static constexpr int kVector = smaller<int>(Read::kColumnRun & -Read::kColumnRun, 16 / sizeof(T));
  static constexpr int kReads = Read::kRegisters / kVector;

  template <class Shared>
  static TILEGEMM_DEVICE const T* address(Shared& shared, int step, int read) {
    const Coordinate of_lane = Read::origin(this_thread());
    const Coordinate of_read = Read::step(read * kVector) +
                               Coordinate{kAlongK ? 0 : step * kDepth, kAlongK ? step * kDepth : 0};
    if constexpr (Order::kTransposes) {
      // The two parts can pass through an XOR apart. What it leaves alone of the second then
      // becomes the instruction's offset, and needs no register.
      const auto swizzled = [](Coordinate at) TILEGEMM_INLINE_LAMBDA {
        return Order::Swizzle::apply((at.row * Read::kColumns + at.column) * sizeof(T));
      };
      constexpr int kMoved = Order::Swizzle::apply(0x7fffffff) ^ 0x7fffffff;
      const int bytes =
          (swizzled(of_lane) ^ (swizzled(of_read) & kMoved)) + (swizzled(of_read) & ~kMoved);
      return reinterpret_cast<const T*>(reinterpret_cast<const char*>(shared.elements) + bytes);
    } else {
      return &partition<Read>(shared.view(), this_thread())
                  .from_origin(of_read.row, of_read.column);
    }
  }

 private:
  // One value of whole words. The compiler would cut a read of anything else into pieces.
  using Word =
      std::conditional_t<sizeof(T) == 8, uint64_t, typename Words<kVector * sizeof(T)>::Word>;
  typedef Word Bits __attribute__((vector_size(kVector * sizeof(T))));

  Bits reads_[kReads];
};

}  // namespace tilegemm::detail
