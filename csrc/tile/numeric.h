// Number types and conversions that are the same on both vendors and on the host.
#pragma once

#include <cstdint>
#include <type_traits>

#include "tile/config.h"

#if defined(TILEGEMM_NVIDIA_CODE)
#include "cuda/arch/convert.h"
#elif defined(TILEGEMM_AMD_CODE)
#include "hip/arch/convert.h"
#endif

namespace tilegemm {

template <class T, int N>
struct Array {
  using Element = T;
  static constexpr int kSize = N;

  T values[N];

  TILEGEMM_HOST_DEVICE constexpr T& operator[](int index) { return values[index]; }
  TILEGEMM_HOST_DEVICE constexpr const T& operator[](int index) const { return values[index]; }
};

template <class To, class From>
TILEGEMM_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast needs two types of one size");
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

// Storage formats, laid out as PyTorch's. They have no arithmetic: convert<float> them first.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
struct Float8E4M3 {
  uint8_t bits;
};
struct Float8E5M2 {
  uint8_t bits;
};
// MI300's own float8: half the value for the same bits, no infinity, and NaN in place of -0.
struct Float8E4M3Fnuz {
  uint8_t bits;
};
struct Float8E5M2Fnuz {
  uint8_t bits;
};

template <class T>
struct alignas(2 * sizeof(T)) Complex {
  using Part = T;

  T real;
  T imaginary;

  friend TILEGEMM_HOST_DEVICE constexpr Complex operator-(Complex x) {
    return {-x.real, -x.imaginary};
  }
  friend TILEGEMM_HOST_DEVICE constexpr Complex operator+(Complex x, Complex y) {
    return {x.real + y.real, x.imaginary + y.imaginary};
  }
  friend TILEGEMM_HOST_DEVICE constexpr Complex operator-(Complex x, Complex y) { return x + -y; }
  friend TILEGEMM_HOST_DEVICE constexpr Complex operator*(Complex x, Complex y) {
    return {x.real * y.real - x.imaginary * y.imaginary,
            x.real * y.imaginary + x.imaginary * y.real};
  }
  friend TILEGEMM_HOST_DEVICE constexpr bool operator==(Complex x, Complex y) {
    return x.real == y.real && x.imaginary == y.imaginary;
  }
  friend TILEGEMM_HOST_DEVICE constexpr bool operator!=(Complex x, Complex y) { return !(x == y); }
};

template <class T>
inline constexpr bool kIsComplex = false;
template <class T>
inline constexpr bool kIsComplex<Complex<T>> = true;

template <class T>
inline constexpr bool kIsFnuz =
    std::is_same_v<T, Float8E4M3Fnuz> || std::is_same_v<T, Float8E5M2Fnuz>;

template <class T>
inline constexpr bool kIsNarrowFloat =
    std::is_same_v<T, Half> || std::is_same_v<T, BFloat16> || std::is_same_v<T, Float8E4M3> ||
    std::is_same_v<T, Float8E5M2> || kIsFnuz<T>;

// The type in which products of T are summed.
template <class T>
using SumOf = std::conditional_t<kIsNarrowFloat<T>, float,
                                 std::conditional_t<std::is_same_v<T, int8_t>, int32_t, T>>;

namespace detail {

template <class T>
inline constexpr bool kIsE5M2 = std::is_same_v<T, Float8E5M2> || std::is_same_v<T, Float8E5M2Fnuz>;

// A binary format with fewer exponent bits than float32, converted in software.
template <int kExponentBits, int kFractionBits, bool kHasInfinity, bool kFnuz = false>
struct SmallFormat {
  static constexpr int kSignBit = kExponentBits + kFractionBits;
  static constexpr int kDroppedBits = 23 - kFractionBits;
  static constexpr uint32_t kRebias = 128 - (1 << (kExponentBits - 1)) - kFnuz;
  static constexpr uint32_t kMagnitude = (1u << kSignBit) - 1;
  static constexpr uint32_t kNan = kMagnitude + kFnuz;
  static constexpr uint32_t kOverflow =
      kHasInfinity ? kNan >> kFractionBits << kFractionBits : kNan;
  // The float32 whose last place is worth one of this format's subnormal steps.
  static constexpr uint32_t kSubnormalAnchor = (kRebias + 1 + kDroppedBits) << 23;

  static TILEGEMM_HOST_DEVICE float decode(uint32_t bits) {
    const uint32_t magnitude = bits & kMagnitude;
    uint32_t wide = (magnitude << kDroppedBits) + (kRebias << 23);
    if (kFnuz ? bits == kNan : magnitude >= kOverflow) {
      wide = kHasInfinity && magnitude == kOverflow ? 0x7f800000 : 0x7fc00000;
    } else if (magnitude >> kFractionBits == 0) {
      wide = bit_cast<uint32_t>(bit_cast<float>(kSubnormalAnchor + magnitude) -
                                bit_cast<float>(uint32_t{kSubnormalAnchor}));
    }
    return bit_cast<float>(wide | bits >> kSignBit << 31);
  }

  static TILEGEMM_HOST_DEVICE uint32_t encode(float value) {
    const uint32_t sign = bit_cast<uint32_t>(value) >> 31 << kSignBit;
    const uint32_t wide = bit_cast<uint32_t>(value) & 0x7fffffff;
    if (wide > 0x7f800000) return sign | kNan;
    if (wide < (kRebias + 1) << 23) {
      const float rounded = bit_cast<float>(wide) + bit_cast<float>(uint32_t{kSubnormalAnchor});
      const uint32_t steps = bit_cast<uint32_t>(rounded) - kSubnormalAnchor;
      return kFnuz && steps == 0 ? 0 : sign | steps;
    }
    const uint32_t to_even = (1u << (kDroppedBits - 1)) - 1 + (wide >> kDroppedBits & 1);
    const uint32_t magnitude = (wide - (kRebias << 23) + to_even) >> kDroppedBits;
    return sign | (magnitude < kOverflow ? magnitude : kHasInfinity ? kOverflow : kNan - 1);
  }
};

template <class T>
struct FormatOf : SmallFormat<4, 3, false, kIsFnuz<T>> {};
template <>
struct FormatOf<Half> : SmallFormat<5, 10, true> {};
template <>
struct FormatOf<Float8E5M2> : SmallFormat<5, 2, true> {};
template <>
struct FormatOf<Float8E5M2Fnuz> : SmallFormat<5, 2, false, true> {};

template <class T>
TILEGEMM_HOST_DEVICE float widen(T value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return bit_cast<float>(uint32_t{value.bits} << 16);
#if defined(TILEGEMM_NVIDIA_CODE)
  } else if constexpr (std::is_same_v<T, Half>) {
    return arch::half_to_float(value.bits);
#elif defined(TILEGEMM_AMD_CODE)
  } else if constexpr (std::is_same_v<T, Half>) {
    return static_cast<float>(bit_cast<_Float16>(value));
#endif
  } else {
    return FormatOf<T>::decode(value.bits);
  }
}

template <class T>
TILEGEMM_HOST_DEVICE T narrow(float value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(TILEGEMM_NVIDIA_CODE)
    return {arch::float_to_bfloat16(value)};
#else
    const uint32_t wide = bit_cast<uint32_t>(value);
    return {
        static_cast<uint16_t>(value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16)};
#endif
#if defined(TILEGEMM_NVIDIA_CODE)
  } else if constexpr (std::is_same_v<T, Half>) {
    return {arch::float_to_half(value)};
#elif defined(TILEGEMM_AMD_CODE)
  } else if constexpr (std::is_same_v<T, Half>) {
    return bit_cast<Half>(static_cast<_Float16>(value));
#endif
  } else {
    return {static_cast<decltype(T::bits)>(FormatOf<T>::encode(value))};
  }
}

// Truncates, and sets the last bit if anything was lost: a second, coarser rounding of the result
// then gives what one rounding of `value` would.
TILEGEMM_HOST_DEVICE float round_to_odd(double value) {
  const float nearest = static_cast<float>(value);
  if (nearest == value || value != value) return nearest;
  const bool overshot = value > 0 ? nearest > value : nearest < value;
  return bit_cast<float>((bit_cast<uint32_t>(nearest) - overshot) | 1);
}

}  // namespace detail

// Rounds once, to nearest even. The float8 types that have no infinity saturate.
template <class To, class From>
TILEGEMM_HOST_DEVICE To convert(From from) {
  if constexpr (std::is_same_v<To, From>) {
    return from;
  } else if constexpr (kIsComplex<From>) {
    static_assert(kIsComplex<To>, "this would drop an imaginary part: take .real to mean it");
    return {convert<typename To::Part>(from.real), convert<typename To::Part>(from.imaginary)};
  } else if constexpr (kIsComplex<To>) {
    return {convert<typename To::Part>(from), 0};
  } else if constexpr (kIsNarrowFloat<From>) {
    return convert<To>(detail::widen(from));
  } else if constexpr (!kIsNarrowFloat<To>) {
    return static_cast<To>(from);
  } else if constexpr (std::is_same_v<From, float> || sizeof(From) <= 2) {
    return detail::narrow<To>(static_cast<float>(from));
  } else {
    return detail::narrow<To>(detail::round_to_odd(static_cast<double>(from)));
  }
}

// Two values rounded to Half or BFloat16 and packed in a word: one instruction on NVIDIA and
// gfx950.
template <class To>
TILEGEMM_HOST_DEVICE uint32_t convert_pair(float low, float high) {
  static_assert(kIsNarrowFloat<To> && sizeof(To) == 2, "a pair is of Half or of BFloat16");
#if defined(TILEGEMM_NVIDIA_CODE)
  return std::is_same_v<To, Half> ? arch::floats_to_half_pair(low, high)
                                  : arch::floats_to_bfloat16_pair(low, high);
#else
#if defined(TILEGEMM_AMD_CODE)
  if constexpr (std::is_same_v<To, BFloat16>) return arch::floats_to_bfloat16_pair(low, high);
#endif
  return convert<To>(low).bits | uint32_t{convert<To>(high).bits} << 16;
#endif
}

template <class To, class From, int N>
TILEGEMM_HOST_DEVICE Array<To, N> convert_each(const Array<From, N>& from) {
  if constexpr (std::is_same_v<From, float> && kIsNarrowFloat<To> && sizeof(To) == 2 &&
                N % 2 == 0) {
    Array<uint32_t, N / 2> pairs;
    TILEGEMM_UNROLL
    for (int i = 0; i < N / 2; ++i) pairs[i] = convert_pair<To>(from[2 * i], from[2 * i + 1]);
    return tilegemm::bit_cast<Array<To, N>>(pairs);
#if defined(TILEGEMM_NVIDIA_CODE) && __CUDA_ARCH__ >= 890
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, Float8E4M3> &&
                       N % 2 == 0) {
    Array<uint16_t, N / 2> pairs;
    TILEGEMM_UNROLL
    for (int i = 0; i < N / 2; ++i)
      pairs[i] = arch::floats_to_e4m3_pair(from[2 * i], from[2 * i + 1]);
    return tilegemm::bit_cast<Array<To, N>>(pairs);
  } else if constexpr (std::is_same_v<From, Float8E4M3> && std::is_same_v<To, float> &&
                       N % 2 == 0) {
    const auto pairs = tilegemm::bit_cast<Array<uint16_t, N / 2>>(from);
    Array<uint32_t, N / 2> halves;
    TILEGEMM_UNROLL
    for (int i = 0; i < N / 2; ++i) halves[i] = arch::e4m3_pair_to_half_pair(pairs[i]);
    return convert_each<To>(tilegemm::bit_cast<Array<Half, N>>(halves));
#endif
  } else {
    Array<To, N> to;
    TILEGEMM_UNROLL
    for (int i = 0; i < N; ++i) to[i] = convert<To>(from[i]);
    return to;
  }
}

// a * b + c. Floating types fuse it, whatever the compiler's flags; int32 wraps.
TILEGEMM_HOST_DEVICE float multiply_add(float a, float b, float c) {
  return __builtin_fmaf(a, b, c);
}
TILEGEMM_HOST_DEVICE double multiply_add(double a, double b, double c) {
  return __builtin_fma(a, b, c);
}
TILEGEMM_HOST_DEVICE int32_t multiply_add(int32_t a, int32_t b, int32_t c) {
  return static_cast<int32_t>(static_cast<uint32_t>(a) * static_cast<uint32_t>(b) +
                              static_cast<uint32_t>(c));
}
template <class T>
TILEGEMM_HOST_DEVICE Complex<T> multiply_add(Complex<T> a, Complex<T> b, Complex<T> c) {
  return {multiply_add(-a.imaginary, b.imaginary, multiply_add(a.real, b.real, c.real)),
          multiply_add(a.imaginary, b.real, multiply_add(a.real, b.imaginary, c.imaginary))};
}

}  // namespace tilegemm
