// What a call may be. Sizes may be symbolic, so real and fake tensors pass the same checks.
#pragma once

#include <c10/core/SymIntArrayRef.h>

#include "torch/call.h"

// Both need `call` in scope. The message is built only on failure.
#define TILEGEMM_REQUIRE(condition, ...) \
  TORCH_CHECK(condition, "tilegemm.", call.name(), ": ", __VA_ARGS__)
#define TILEGEMM_REQUIRE_EQUAL(left, right, ...) \
  TORCH_SYM_CHECK((left).sym_eq(right), "tilegemm.", call.name(), ": ", __VA_ARGS__)

namespace tilegemm::detail {

struct NamedTensor {
  const char* name;
  const Tensor& tensor;
};

struct Outline {
  at::SymDimVector shape{};  // Of the result.
  ScalarType operand_type;   // What a and b are promoted to; a's own for float8.
  ScalarType result_type;
};

// Raises an error that names the first wrong argument.
Outline check(const Call& call);

void check_shape(const Call& call, const NamedTensor& input, c10::SymIntArrayRef target);
void check_broadcast(const Call& call, const NamedTensor& input, c10::SymIntArrayRef target);
void check_offsets(const Call& call);

// Whether a scale has one value for each block of K, rather than being a factor of the result.
bool has_a_block_scales(const Call& call);
bool has_b_block_scales(const Call& call);
inline c10::SymInt count_scale_blocks(const c10::SymInt& extent) {
  return (extent + (kScaleBlock - 1)) / kScaleBlock;
}

// A storage can shrink under its tensor, as FSDP's do. `check` includes this.
void check_storage(const char* op, const char* name, const Tensor& tensor);
void check_storages(const Call& call);

// The further rules of gemm_ that hold for fake tensors too.
void check_in_place_shape(const Call& call, const Outline& outline);
// Those that need addresses.
void check_in_place_memory(const Call& call);

// CPU tensors have no tiles to force.
void check_tile_has_backend(const Call& call, bool has_backend);

// The back end's name for a type, if it has one.
std::optional<DType> to_dtype(ScalarType type);
std::optional<DType> to_epilogue_dtype(ScalarType type);  // Only a and b can be of a fnuz type.
ScalarType to_scalar_type(DType type);
// Such as "bfloat16".
std::string python_name(ScalarType type);

// For a symbolic size without a hint, false: it is then taken not to broadcast.
inline bool is_one(const c10::SymInt& size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); }

}  // namespace tilegemm::detail
