// gemm's own program, which comes with the build and switches its steps on and off at run time:
//   d = activation(alpha * a_scale * b_scale * sum + bias + beta * c)
//
// Every step is an explicit multiply_add, which the compiler can't fuse with the next one: all
// kernels then round alike.
#pragma once

#include <type_traits>

#include "epilogue/program.h"
#include "tile/transforms.h"

namespace tilegemm::detail {

template <class Value>
TILEGEMM_DEVICE Value plus(Value x, Value y) {
  if constexpr (kIsComplex<Value>) {
    return x + y;
  } else {
    return multiply_add(Value{1}, y, x);
  }
}

// c and the outputs have one of Types, and that form. With kResumes, the kernel has already called
// scale() and add_bias(), on a larger subtile.
template <class Types = UsualTypes, Form kForm = Form::kAny, bool kResumes = false>
struct Formula : ProgramBase {
  static constexpr bool kHasAnyOrder = kForm == Form::kAny;
  static constexpr uint32_t kStagedVectors = 1 << slot::kBias;
  static constexpr uint32_t kStagedMatrices = kHasAnyOrder ? 0 : 1 << slot::kC;

  template <class Subtile>
  static TILEGEMM_DEVICE void run(Subtile& subtile) {
    using Sum = typename Subtile::Sum;
    if constexpr (std::is_integral_v<Sum>) {
      if (subtile.epilogue.outputs[slot::kD].type != DType::kInt32) return run_as<float>(subtile);
    }
    run_as<Sum>(subtile);
  }

  template <class T, class Subtile>
  static TILEGEMM_DEVICE void run_as(Subtile& subtile) {
    const Epilogue& epilogue = subtile.epilogue;
    auto&& values = subtile.sums(T{}, 0);
    if (!subtile.blank) {
      if constexpr (!kResumes) {
        scale(subtile, values);
        add_bias(subtile, values);
      }
      if (epilogue.inputs[slot::kC].data) [[unlikely]]
        add_c(subtile, values);
    }

    // A loop, so that the two outputs share one copy of the store code.
    static_assert(slot::kD == 0 && slot::kPreActivation == 1);
    TILEGEMM_NO_UNROLL
    for (int output = epilogue.outputs[slot::kPreActivation].data ? 1 : 0; output >= 0; --output) {
      if constexpr (!std::is_integral_v<T>) {
        if (output == slot::kD && !subtile.blank && epilogue.activation != Transform::kNone) {
          apply(epilogue.activation, values, subtile.needed_values());
        }
      }
      subtile.write(Slot<Types, kForm>{output}, values);
    }
  }

  template <bool kIsStaged = false, class Subtile, class T>
  static TILEGEMM_DEVICE void scale(Subtile& subtile, Array<T, Subtile::kCount>& values) {
    const Epilogue& epilogue = subtile.epilogue;
    const auto times = [](T value, T factor) { return multiply_add(factor, value, T{}); };
    // Not as a double: that comparison would wait for the tensor cores.
    if (const T alpha = value_of<T>(epilogue.numbers[slot::kAlpha]); alpha != T{1}) [[unlikely]] {
      TILEGEMM_UNROLL
      for (int i = 0; i < Subtile::kCount; ++i) values[i] = times(values[i], alpha);
    }
    if constexpr (std::is_floating_point_v<T>) {
      if (!epilogue.inputs[slot::kAScale].data && !epilogue.inputs[slot::kBScale].data) [[likely]]
        return;
      TILEGEMM_NO_UNROLL
      for (int index = slot::kAScale; index <= slot::kBScale; ++index) {
        if (epilogue.inputs[index].data)
          subtile.read(Slot<float, Form::kVector, kIsStaged>{index}, values, times);
      }
    }
  }

  template <class Subtile, class T>
  static TILEGEMM_DEVICE void add_bias(Subtile& subtile, Array<T, Subtile::kCount>& values) {
    if (!subtile.epilogue.inputs[slot::kBias].data) return;
    subtile.read(Slot<Types, Form::kVector, true>{slot::kBias}, values,
                 [](T value, T term) { return plus(value, term); });
  }

  template <class Subtile, class T>
  static TILEGEMM_DEVICE void add_c(Subtile& subtile, Array<T, Subtile::kCount>& values) {
    const T beta = value_of<T>(subtile.epilogue.numbers[slot::kBeta]);
    subtile.read(Slot<Types, kForm, !kHasAnyOrder>{slot::kC}, values, [beta](T value, T term) {
      // A complex product with 1 + 0i would turn an infinite part into NaN.
      if constexpr (kIsComplex<T>) {
        if (beta == T{1, 0}) return value + term;
      }
      return multiply_add(beta, term, value);
    });
  }
};

// The formula where it only adds a bias and rounds, as in most calls. With so little to do, and
// with d's form known, it takes a tenth of the instructions.
template <class Stored, int kRunLength, Form kBiasForm = Form::kPerColumn>
struct Rounding : ProgramBase {
  static constexpr int kRun = kRunLength;
  static constexpr bool kIsShort = true;

  template <class Subtile>
  static TILEGEMM_DEVICE void run(Subtile& subtile) {
    using Sum = typename Subtile::Sum;
    auto&& values = subtile.sums(Sum{}, 0);
    if constexpr (kBiasForm != Form::kAbsent) {
      if (subtile.epilogue.inputs[slot::kBias].data && !subtile.blank) {
        subtile.read(Slot<UsualTypes, kBiasForm>{slot::kBias}, values,
                     [](Sum value, Sum term) { return plus(value, term); });
      }
    }
    subtile.write(Slot<Stored, Form::kAligned>{slot::kD}, values);
  }
};

// For a kernel that is compiled to leave its sums to the passes after it.
struct StoringSums : ProgramBase {
  template <class Subtile>
  static TILEGEMM_DEVICE void run(Subtile& subtile) {
    using Sum = typename Subtile::Sum;
    subtile.write(Slot<Sum, Form::kAny>{slot::kD}, subtile.sums(Sum{}, 0));
  }
};

template <class Program>
inline constexpr bool kIsFormula = std::is_same_v<Program, Formula<>>;

}  // namespace tilegemm::detail
