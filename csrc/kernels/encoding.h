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

// A scale on its way from memory. Nothing waits for it before value(). One that is never loaded is
// finite.
class LoadedScale {
 public:
  // Of code `along` in a line of the item's matrix.
  template <class Item>
  TILEGEMM_DEVICE static const char* address(const GroupScales& scales, const Item& item,
                                             int64_t line, int64_t along) {
    const Matrix& matrix = scales.matrix;
    return static_cast<const char*>(matrix.data) +
           size_of(matrix.type) *
               (item.outer * matrix.outer_stride + item.inner * matrix.inner_stride +
                line * matrix.row_stride + (along >> scales.group_bits) * matrix.column_stride);
  }

  TILEGEMM_DEVICE void load(const GroupScales& scales, const char* address) {
    if (scales.matrix.type == DType::kFloat32) {
      bits_ = *reinterpret_cast<const uint32_t*>(address);
    } else if (scales.matrix.type != DType::kInt8) {
      bits_ = *reinterpret_cast<const uint16_t*>(address);
    } else {
      const Nesting& nesting = scales.nesting;
      const auto* byte = reinterpret_cast<const uint8_t*>(address);
      bits_ = *byte;
      if (nesting.values)
        factor_ = nesting.factors[(byte - nesting.first_byte) >> nesting.kRunBits];
    }
  }

  TILEGEMM_DEVICE float value(const GroupScales& scales) const {
    const DType type = scales.matrix.type;
    if (type == DType::kFloat32) return bit_cast<float>(bits_);
    if (type == DType::kBFloat16) return convert<float>(BFloat16{uint16_t(bits_)});
    if (type == DType::kFloat16) return convert<float>(Half{uint16_t(bits_)});
    if (const Nesting& nesting = scales.nesting; nesting.values) {
      return multiply_add(nesting.values[bits_], factor_, 0.f) + *nesting.offset;  // Rounds twice.
    }
    // The least power of two is a subnormal, and the last is NaN.
    return bit_cast<float>(bits_ << 23 | uint32_t{bits_ == 0 || bits_ == 255} << 22);
  }

 private:
  uint32_t bits_ = 0;
  float factor_ = 0;
};

// For the family that decodes. Its b is the codes.
struct DecodingLaunch {
  Launch launch;
  GroupScales scales;
  Encoding encoding;
};

}  // namespace tilegemm::detail
