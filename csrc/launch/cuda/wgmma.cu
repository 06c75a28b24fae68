// The wgmma family's launcher, which makes the kernel's tensor maps.
#include <utility>

#include "cuda/wgmma/params.h"
#include "launch/cuda/driver.h"
#include "launch/formula.h"
#include "launch/tile.h"

namespace tilegemm::detail {
namespace {

// Lines of contiguous elements, as TMA sees a matrix.
struct MapRequest {
  Matrix lines;
  int64_t length;
  int64_t count;
  Batch batch;
  int64_t planes;
  int64_t plane_stride;
  int box_length;
  int box_lines;
  bool swizzled;
  bool rounds_to_tf32;
  bool reads_ahead;  // The L2 cache fetches 256 bytes of a line at a time, not 128.
};

void encode(TensorMap& map, const MapRequest& request, int device) {
  static const auto encoder = TILEGEMM_DRIVER(cuTensorMapEncodeTiled);
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  const Matrix& matrix = request.lines;
  const int size = size_of(matrix.type);

  // An axis that broadcasts has extent 1, and the kernel stays at its coordinate 0.
  const int64_t steps[] = {matrix.row_stride, matrix.inner_stride, matrix.outer_stride,
                           request.plane_stride};
  const int64_t counts[] = {request.count, request.batch.inner, request.batch.outer,
                            request.planes};
  cuuint64_t extents[5] = {cuuint64_t(request.length)}, strides[4];
  for (int axis = 0; axis < 4; ++axis) {
    extents[axis + 1] = steps[axis] ? counts[axis] : 1;
    strides[axis] =
        extents[axis + 1] > 1 ? steps[axis] * size : round_up(request.length * size, 16);
  }
  const cuuint32_t box[] = {cuuint32_t(request.box_length), cuuint32_t(request.box_lines), 1, 1, 1};
  const cuuint32_t dense[] = {1, 1, 1, 1, 1};

  const CUtensorMapDataType type = request.rounds_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                   : matrix.type == DType::kFloat32
                                       ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                   : size == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                   : size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                               : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  const int line_bytes = request.box_length * size;
  const CUtensorMapSwizzle swizzle = !request.swizzled   ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : line_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : line_bytes == 64  ? CU_TENSOR_MAP_SWIZZLE_64B
                                                         : CU_TENSOR_MAP_SWIZZLE_32B;
  const CUtensorMapL2promotion promotion =
      request.reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  call_driver(device, "making a tensor map", [&] {
    return encoder(reinterpret_cast<CUtensorMap*>(&map), type, 5, matrix.data, extents, strides,
                   box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  });
}

Batch batch_of(const Launch& launch) {
  return launch.groups.axis == Groups::Axis::kNone ? launch.batch : Batch{1, launch.groups.count};
}

// a, or the transpose of b.
struct LoadRequest {
  Matrix matrix;  // extent x k
  void* second;   // The other matrix of a pair, or null.
  Major major;
  int64_t extent;
  int64_t k;
  int block_extent;
  int block_k;
  int64_t plane_stride;
  int parts;  // The blocks of a cluster that share it.
  bool unaligned;
  bool padded;
  bool is_encoded;
};

OperandLoad describe_operand(TensorMap* maps, const LoadRequest& operand, const Launch& launch,
                             const Tile& tile, int device) {
  const Matrix& matrix = operand.matrix;
  const bool k_major = operand.major == Major::kK;
  const int size = size_of(matrix.type), planes = operand.plane_stride ? 3 : 1;
  const int packing = operand.is_encoded ? 2 : 1;
  const int box_length = k_major ? smaller(operand.block_k, 128 / size * packing)
                                 : span_of(operand.block_extent, size * packing);
  // Lines past the matrix cost TMA time. What the stage holds instead reaches no stored result.
  const int box_lines =
      k_major ? smaller<int64_t>(operand.block_extent, round_up(operand.extent, 8 * operand.parts))
              : operand.block_k;
  const int boxes = ceil_div(k_major ? operand.block_k : operand.block_extent, box_length) *
                    (operand.second ? 2 : planes);
  const OperandLoad load{.part_lines = box_lines / operand.parts,
                         .stage_bytes = boxes * box_lines * box_length * size / packing,
                         .has_map = operand.k > 0 && !operand.unaligned,
                         .varies_inner = matrix.inner_stride != 0,
                         .varies_outer = matrix.outer_stride != 0,
                         .is_encoded = operand.is_encoded};
  if (!load.has_map) return load;
  // Lines that end within a sector are slow, and wait for each other over the whole GPU.
  const int granule = operand.padded ? kSectorBytes / size : 1;
  // Each expert's weights come from memory, for only a few rows of tiles.
  const bool is_experts = launch.groups.axis == Groups::Axis::kRows && load.varies_inner;
  MapRequest request{.lines = k_major ? matrix : transposed(matrix),
                     .length = round_up(k_major ? operand.k : operand.extent, granule) / packing,
                     .count = k_major ? operand.extent : operand.k,
                     .batch = batch_of(launch),
                     .planes = planes,
                     .plane_stride = operand.plane_stride,
                     .box_length = box_length / packing,
                     .box_lines = load.part_lines,
                     .swizzled = !operand.is_encoded || tile.decodes_a,
                     .rounds_to_tf32 = tile.math == Math::kTf32,
                     .reads_ahead = (is_experts || operand.is_encoded) && k_major};
  encode(maps[0], request, device);
  if ((request.lines.data = operand.second)) encode(maps[1], request, device);
  return load;
}

// `loads` is the kernel's parameters, or one of their terms.
void describe_term(auto& loads, const Term& term, int block_k, const Launch& launch,
                   const Tile& tile, int device) {
  const bool is_first = term.k_begin == 0;
  loads.a =
      describe_operand(&loads.a_map,
                       {term.a.matrix, nullptr, launch.a_major, launch.m, term.k, tile.block_m,
                        block_k, launch.a_plane_stride, launch.cluster_n, launch.a_unaligned,
                        is_first && launch.a_padded, bool(term.a.encoded)},
                       launch, tile, device);
  loads.b = describe_operand(
      loads.b_maps,
      {transposed(term.b[0].matrix), term.b[1].matrix.data, launch.b_major, launch.n, term.k,
       tile.block_n / (term.is_pair() ? 2 : 1), block_k, launch.b_plane_stride, launch.cluster_m,
       launch.b_unaligned, is_first && launch.b_padded, bool(term.b[0].encoded)},
      launch, tile, device);
}

const Encoded& weight_of(const Term& term) {
  return term.a.encoded ? term.a.encoded : term.b[0].encoded;
}

void describe_terms(WgmmaParamsWithTerms<kMostTerms>& params, Terms terms, const Launch& launch,
                    const Tile& tile, int device) {
  params.count = 0;
  for (const Term& term : terms) {
    WgmmaTerm& own = params.terms[params.count++];
    own.k = term.k;
    own.step_depth = tile.block_k * size_of(launch.a.type) / size_of(term.a.matrix.type);
    own.first_step = term.k_begin / tile.block_k;
    own.end_step = own.first_step + ceil_div(term.k, own.step_depth);
    own.scales[0] = weight_of(term).scales, own.scales[1] = term.b[1].encoded.scales;
    describe_term(own, term, own.step_depth, launch, tile, device);
  }
  if (const Encoded& weight = weight_of(terms[0])) params.encoding = *weight.encoding;
  params.a = {.part_lines = params.terms[0].a.part_lines};
  params.b = {.part_lines = params.terms[0].b.part_lines};
}

// `matrix` is extent x k: a, or the transpose of b.
Prefetch prefetch_of(const Launch& launch, const Matrix& matrix, Major major, int64_t extent,
                     int64_t k) {
  // About what memory delivers while a kernel starts. More delays the first stages, on an H100.
  constexpr int64_t kBytes = 3'000'000;
  if (batch_of(launch).count() > 1) return {};
  const int size = size_of(matrix.type);
  const int64_t depth = smaller(k, kBytes / ((launch.m + launch.n) * size) / 64 * 64);
  const bool k_major = major == Major::kK;
  const uint32_t pieces_per_line = ceil_div((k_major ? depth : extent) * size, kPrefetchBytes);
  return {.data = static_cast<const char*>(matrix.data),
          .line_stride = (k_major ? matrix.row_stride : matrix.column_stride) * size,
          .pieces_per_line = pieces_per_line,
          .pieces = uint32_t(pieces_per_line * (k_major ? extent : depth))};
}

// False if TMA can't store the matrix.
bool describe_output(TensorMap* maps, const Matrix& matrix, const Launch& launch, int tile_n,
                     int device) {
  const bool by_column = is_column_major(matrix);
  // A box must start on 16 bytes, and a group starts on any row.
  if (!has_slabs(matrix.type) || !has_aligned_lines(matrix) ||
      (by_column && launch.groups.axis == Groups::Axis::kRows))
    return false;
  const int slab_columns = kSlabLineBytes / size_of(matrix.type);
  const int widths[] = {slab_columns, tile_n % slab_columns};
  for (int is_last = 0; is_last < 2 && widths[is_last]; ++is_last) {
    encode(maps[is_last],
           {.lines = by_column ? transposed(matrix) : matrix,
            .length = by_column ? launch.m : launch.n,
            .count = by_column ? launch.n : launch.m,
            .batch = batch_of(launch),
            .planes = launch.splits,
            .plane_stride = launch.split_stride,
            .box_length = by_column ? kSlabRows : widths[is_last],
            .box_lines = by_column ? widths[is_last] : kSlabRows,
            .swizzled = by_column || !is_last},
           device);
  }
  return true;
}

bool ends_on_chunks(const Launch& launch, const Matrix& d) {
  return (is_column_major(d) ? launch.m : launch.n) * size_of(d.type) % 16 == 0;
}

// Gradient accumulation. The L2 cache rounds a float32 sum as the formula would, subnormals too.
bool only_adds_to_d(const Epilogue& epilogue) {
  const Matrix *inputs = epilogue.inputs, &c = inputs[slot::kC], &d = epilogue.outputs[slot::kD];
  return c.data == d.data && c.type == DType::kFloat32 && d.type == c.type &&
         c.row_stride == d.row_stride && c.column_stride == d.column_stride &&
         is_one(epilogue.numbers[slot::kBeta]) && epilogue.activation == Transform::kNone &&
         !inputs[slot::kBias].data && !inputs[slot::kAScale].data && !inputs[slot::kBScale].data &&
         !epilogue.outputs[slot::kPreActivation].data;
}

// Given that TMA can store all of d.
FormulaKind kind_of(const Epilogue& epilogue, const Launch& launch) {
  const auto has_rows_of_halves = [&](const Matrix& matrix) {
    return !matrix.data || (size_of(matrix.type) == 2 && whole_run(matrix, launch.n) == 8);
  };
  const Matrix& d = epilogue.outputs[slot::kD];
  if (size_of(d.type) == 2 && ends_with_bias(epilogue)) return FormulaKind::kRounding;
  if (d.type == DType::kFloat32 && !is_column_major(d) && ends_with_bias(epilogue))
    return FormulaKind::kStoring;
  const bool has_halves = has_rows_of_halves(d) && has_rows_of_halves(epilogue.inputs[slot::kC]) &&
                          has_rows_of_halves(epilogue.outputs[slot::kPreActivation]);
  return has_halves ? FormulaKind::kHalves : FormulaKind::kAny;
}

void describe_epilogue(WgmmaParams& params, bool is_formula, int tile_n, int device) {
  Launch& launch = params.launch;
  Epilogue& epilogue = launch.epilogue;
  params.mapped_outputs = params.streamed_inputs = params.aligned_inputs = 0;
  for (int slot = 0; slot < kOutputSlots && epilogue.outputs[slot].data; ++slot) {
    if (launch.reduced_outputs >> slot & 1) continue;
    params.mapped_outputs |=
        describe_output(params.output_maps[slot], epilogue.outputs[slot], launch, tile_n, device)
        << slot;
  }
  params.has_one_output = !epilogue.outputs[1].data;

  const Matrix& d = epilogue.outputs[slot::kD];
  const bool has_boxes = is_formula && (params.mapped_outputs & 1) && ends_on_chunks(launch, d) &&
                         launch.groups.axis != Groups::Axis::kRows;
  params.has_factors = has_factors(epilogue);
  params.adds_to_d = has_boxes && only_adds_to_d(epilogue);
  if (params.adds_to_d) epilogue.inputs[slot::kC] = {};
  const bool copies =
      is_formula && !has_aligned_lines(d) && d.column_stride == 1 && ends_with_bias(epilogue);
  params.formula = has_boxes ? kind_of(epilogue, launch)
                   : copies  ? FormulaKind::kCopying
                             : FormulaKind::kAny;
  params.has_bias = epilogue.inputs[slot::kBias].data != nullptr;
  params.only_rounds = params.formula == FormulaKind::kRounding && !params.has_factors;

  for (int slot = 0; slot < kInputSlots; ++slot) {
    const Matrix& input = epilogue.inputs[slot];
    if (!input.data) continue;
    const bool is_matrix = input.row_stride != 0 || (is_formula && slot == slot::kC);
    params.streamed_inputs |= (is_matrix && input.column_stride == 1) << slot;
    params.aligned_inputs |= (whole_run(input, launch.n) >= 2) << slot;
  }
}

}  // namespace

void launch_wgmma(const Tile& tile, const KernelHandle* compiled, const Launch& launch, Terms terms,
                  const Stream& stream) {
  const auto finish_and_start = [&](WgmmaParams& params) {
    const Term& first = terms[0];
    params.launch = launch;
    describe_epilogue(params, !compiled, tile.block_n / (first.is_pair() ? 2 : 1), stream.device);
    params.prefetches[0] =
        prefetch_of(launch, launch.a, launch.a_major, launch.m, first.a.encoded ? 0 : first.k);
    params.prefetches[1] = prefetch_of(launch, transposed(launch.b), launch.b_major, launch.n,
                                       first.b[0].encoded ? 0 : first.k);
    start(compiled ? *compiled : tile.kernel(0),
          {launch.blocks, launch.cluster_m * launch.cluster_n * launch.cluster_k, launch.placed},
          stream, &params);
  };
  if (terms.size() > 1 || tile.decodes()) {
    WgmmaParamsWithTerms<kMostTerms> params;
    describe_terms(params, terms, launch, tile, stream.device);
    return finish_and_start(params);
  }
  WgmmaParams params;
  describe_term(params, terms[0], tile.block_k, launch, tile, stream.device);
  finish_and_start(params);
}

}  // namespace tilegemm::detail
