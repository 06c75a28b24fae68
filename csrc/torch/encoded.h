// 4-bit weights in a call. torch_tilegemm/_ops/quantized_weight.py takes them apart for the ops.
#pragma once

#include "torch/call.h"

namespace tilegemm::detail {

// What an op's `encodings` say of one b: "plain", or its flags and then its table.
struct Format {
  Encoding encoding;
  bool is_transposed = false;  // b is the transpose of the weight.
  bool is_nested = false;
};

// It lives as long as the process. There is an entry for each b, term by term.
const std::vector<std::optional<Format>>& formats_of(const std::string& encodings);

// b holds codes, and `parts` starts with its scales and any nesting. Afterwards its matrix is a
// meta tensor of the shape that it stands for, in a's type. Returns the parts that are left.
c10::ArrayRef<Tensor> attach_format(Call::Operand& b, const Format& format, ScalarType type,
                                    c10::ArrayRef<Tensor> parts);

// The scales become a type that kernels read.
void make_readable(Call::Weight& weight);

// Without the batch strides of its scales.
Encoded encoded_of(const Call::Weight& weight);

// The values of b, on any device.
Tensor decoded(const Call::Operand& b);

}  // namespace tilegemm::detail
