// A 4-bit weight: lines of codes, two to a byte, that each stand for table[code] * scale.
#pragma once

#include <cstdint>

#include "kernels/params.h"
#include "tile/numeric.h"

namespace tilegemm::detail {

inline constexpr int kCodes = 16;
inline constexpr int kLeastGroupBits = 5, kMostGroupBits = 8;

struct Encoding {
  float table[kCodes] = {};
  bool high_first = false;  // The first code of a byte is in its high bits.

  bool operator==(const Encoding&) const = default;
};

// bitsandbytes' scales of 8 bits: values[byte] * factors[the byte's place / 256] + offset.
struct Nesting {
  static constexpr int kRunBits = 8;

  const uint8_t* first_byte = nullptr;
  const float* values = nullptr;  // Null if the scales are not nested.
  const float* factors = nullptr;
  const float* offset = nullptr;
};

struct GroupScales {
  Matrix matrix;       // Lines by groups. Of kInt8, they are nested or else e8m0.
  int group_bits = 0;  // 2^bits neighbours in a line share one.
  Nesting nesting;
};

// Of code `along` in a line of the item's matrix.
template <class Item>
TILEGEMM_DEVICE const char* scale_address(const GroupScales& scales, const Item& item, int64_t line,
                                          int64_t along) {
  const Matrix& matrix = scales.matrix;
  return static_cast<const char*>(matrix.data) +
         size_of(matrix.type) *
             (item.outer * matrix.outer_stride + item.inner * matrix.inner_stride +
              line * matrix.row_stride + (along >> scales.group_bits) * matrix.column_stride);
}

// Scales on their way from memory. Nothing waits for them before values(). They share the branches
// on their type, which cost more than the loads.
template <int kCount>
class LoadedScales {
 public:
  // Where address(i) is null, the value is some finite one.
  template <class Address>
  TILEGEMM_DEVICE void load(const GroupScales& scales, Address address) {
    const Nesting& nesting = scales.nesting;
    const auto load_each = [&]<class Stored>(Stored) TILEGEMM_INLINE_LAMBDA {
      TILEGEMM_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const auto* stored = reinterpret_cast<const Stored*>(address(i));
        bits_[i] = stored ? *stored : 0;
        if constexpr (sizeof(Stored) == 1) {
          const bool has_factor = stored && nesting.values;
          factors_[i] =
              has_factor ? nesting.factors[(stored - nesting.first_byte) >> nesting.kRunBits] : 0;
        }
      }
    };
    const DType type = scales.matrix.type;
    type == DType::kFloat32 ? load_each(uint32_t{})
    : type == DType::kInt8  ? load_each(uint8_t{})
                            : load_each(uint16_t{});
  }

  TILEGEMM_DEVICE Array<float, kCount> values(const GroupScales& scales) const {
    const DType type = scales.matrix.type;
    if (type == DType::kFloat32) return each([&](int i) { return bit_cast<float>(bits_[i]); });
    if (type == DType::kBFloat16)
      return each([&](int i) { return bit_cast<float>(bits_[i] << 16); });
    if (type == DType::kFloat16)
      return each([&](int i) { return convert<float>(Half{uint16_t(bits_[i])}); });
    if (const Nesting& nesting = scales.nesting; nesting.values) {
      return each([&](int i) {  // It rounds twice, as bitsandbytes does.
        return multiply_add(nesting.values[bits_[i]], factors_[i], 0.f) + *nesting.offset;
      });
    }
    return each([&](int i) {  // The least power of two is a subnormal, and the last is NaN.
      return bit_cast<float>(bits_[i] << 23 | uint32_t{bits_[i] == 0 || bits_[i] == 255} << 22);
    });
  }

 private:
  template <class Value>
  static TILEGEMM_DEVICE Array<float, kCount> each(Value value) {
    Array<float, kCount> values;
    TILEGEMM_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = value(i);
    return values;
  }

  uint32_t bits_[kCount] = {};
  float factors_[kCount] = {};
};

// For the family that decodes. Its b is the codes.
struct DecodingLaunch {
  Launch launch;
  GroupScales scales;
  Encoding encoding;
};

}  // namespace tilegemm::detail
