#include "cuda/wgmma_params.h"

#include <stdexcept>
#include <string>
#include <utility>

#include "cuda/runtime.cuh"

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
};

// Looked up at run time, so that the library loads on a machine with no driver.
auto find_encoder() {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault, &found),
        "finding the tensor map encoder");
  if (found != cudaDriverEntryPointSuccess) {
    throw std::runtime_error("tilegemm: this driver has no tensor maps; CUDA 12 or later has");
  }
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

void encode(CUtensorMap& map, const MapRequest& request, int device) {
  static const auto encoder = find_encoder();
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
  const auto attempt = [&] {
    return encoder(&map, type, 5, matrix.data, extents, strides, box, dense,
                   CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = attempt();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {  // A thread, such as autograd's, that is new to CUDA.
    check(cudaSetDevice(device), "selecting the GPU");
    status = attempt();
  }
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("tilegemm: making a tensor map failed with driver error " +
                             std::to_string(status));
  }
}

Batch batch_of(const Launch& launch) {
  return launch.groups.axis == Groups::Axis::kNone ? launch.batch : Batch{1, launch.groups.count};
}

// `matrix` is extent x k: a, or the transpose of b. `parts` blocks of a cluster share it.
void describe_operand(OperandLoad& load, const Launch& launch, const WgmmaShape& shape,
                      const Matrix& matrix, Major major, int64_t extent, int block_extent,
                      int64_t plane_stride, int parts, bool strays, bool padded, int device) {
  const bool k_major = major == Major::kK;
  const int planes = plane_stride ? 3 : 1;
  const int box_length = k_major ? shape.block_k : span_of(block_extent, size_of(matrix.type));
  // Lines past the matrix cost TMA time. What the stage holds instead reaches no stored result.
  const int box_lines =
      k_major ? smaller<int64_t>(block_extent, round_up(extent, 8 * parts)) : shape.block_k;
  const int boxes = k_major ? 1 : ceil_div(block_extent, box_length);
  load.part_lines = box_lines / parts;
  load.stage_bytes = planes * boxes * box_lines * box_length * size_of(matrix.type);
  load.varies_inner = matrix.inner_stride != 0;
  load.varies_outer = matrix.outer_stride != 0;
  load.has_map = launch.k > 0 && !strays;
  if (!load.has_map) return;
  // Lines that end within a sector are slow, and wait for each other over the whole GPU.
  const int granule = padded ? kSectorBytes / size_of(matrix.type) : 1;
  encode(load.map,
         {.lines = k_major ? matrix : transposed(matrix),
          .length = round_up(k_major ? launch.k : extent, granule),
          .count = k_major ? extent : launch.k,
          .batch = batch_of(launch),
          .planes = planes,
          .plane_stride = plane_stride,
          .box_length = box_length,
          .box_lines = load.part_lines,
          .swizzled = true,
          .rounds_to_tf32 = shape.rounds_to_tf32},
         device);
}

// `matrix` is extent x k: a, or the transpose of b.
Prefetch prefetch_of(const Launch& launch, const Matrix& matrix, Major major, int64_t extent) {
  // About what memory delivers while a kernel starts. More delays the first stages, on an H100.
  constexpr int64_t kBytes = 3'000'000;
  if (batch_of(launch).count() > 1) return {};
  const int size = size_of(matrix.type);
  const int64_t depth = smaller(launch.k, kBytes / ((launch.m + launch.n) * size) / 64 * 64);
  const bool k_major = major == Major::kK;
  const uint32_t pieces_per_line = ceil_div((k_major ? depth : extent) * size, kPrefetchBytes);
  return {.data = static_cast<const char*>(matrix.data),
          .line_stride = (k_major ? matrix.row_stride : matrix.column_stride) * size,
          .pieces_per_line = pieces_per_line,
          .pieces = uint32_t(pieces_per_line * (k_major ? extent : depth))};
}

void describe_output(OutputStore& output, const Launch& launch, const WgmmaShape& shape,
                     const Matrix& matrix, int device) {
  const bool by_column = is_column_major(matrix);
  // A box must start on 16 bytes, and a group starts on any row.
  output.has_maps = matrix.data && has_aligned_lines(matrix) &&
                    !(by_column && launch.groups.axis == Groups::Axis::kRows);
  if (!output.has_maps) return;
  const int slab_columns = kSlabLineBytes / size_of(matrix.type);
  const int widths[] = {slab_columns, shape.block_n % slab_columns};
  for (int is_last = 0; is_last < 2 && widths[is_last]; ++is_last) {
    encode(output.maps[is_last],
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
}

bool can_skip_formula(const Launch& launch) {
  Epilogue epilogue = launch.epilogue;
  epilogue.bias = {};
  if (std::exchange(epilogue.activation, {}) != Transform::kNone) epilogue.pre_activation = {};
  return is_plain(epilogue) && is_one(epilogue.alpha) && size_of(epilogue.d.type) == 2 &&
         (is_column_major(epilogue.d) ? launch.m : launch.n) % 8 == 0 &&
         launch.groups.axis != Groups::Axis::kRows;
}

// Gradient accumulation. The L2 cache rounds a float32 sum as the formula would, subnormals too.
bool only_adds_to_d(const Launch& launch) {
  Epilogue epilogue = launch.epilogue;
  const Matrix c = std::exchange(epilogue.c, {}), &d = epilogue.d;
  return c.data == d.data && c.type == DType::kFloat32 && d.type == c.type &&
         c.row_stride == d.row_stride && c.column_stride == d.column_stride &&
         is_one(epilogue.beta) && is_plain(epilogue) &&
         (is_column_major(d) ? launch.m : launch.n) % 4 == 0;
}

}  // namespace

void fill_wgmma_params(WgmmaParams& params, const Launch& launch, const WgmmaShape& shape,
                       int device) {
  params.launch = launch;
  describe_operand(params.a, launch, shape, launch.a, launch.a_major, launch.m, shape.block_m,
                   launch.a_plane_stride, launch.cluster_n, launch.a_strays, launch.a_padded,
                   device);
  describe_operand(params.b, launch, shape, transposed(launch.b), launch.b_major, launch.n,
                   shape.block_n, launch.b_plane_stride, launch.cluster_m, launch.b_strays,
                   launch.b_padded, device);
  describe_output(params.d, launch, shape, launch.epilogue.d, device);
  describe_output(params.pre_activation, launch, shape, launch.epilogue.pre_activation, device);
  params.adds_to_d = params.d.has_maps && only_adds_to_d(launch);
  if (params.adds_to_d) params.launch.epilogue.c = {};
  params.c_has_chunks = !params.adds_to_d && launch.epilogue.c.data &&
                        launch.epilogue.c.column_stride == 1 &&
                        has_aligned_lines(launch.epilogue.c);
  params.skips_formula = params.d.has_maps && can_skip_formula(launch);
  params.prefetches[0] = prefetch_of(launch, launch.a, launch.a_major, launch.m);
  params.prefetches[1] = prefetch_of(launch, transposed(launch.b), launch.b_major, launch.n);
}

}  // namespace tilegemm::detail
