#include "cuda/wgmma_params.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

#include "cuda/runtime.cuh"

namespace tilegemm::detail {
namespace {

// Lines of contiguous elements, as TMA sees a matrix.
struct MapRequest {
  Matrix lines;
  int64_t length;
  int64_t count;
  Batch batch;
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
  const int64_t counts[] = {request.count, request.batch.inner, request.batch.outer, 3};
  cuuint64_t extents[5] = {cuuint64_t(request.length)}, strides[4];
  for (int axis = 0; axis < 4; ++axis) {
    extents[axis + 1] = steps[axis] ? counts[axis] : 1;
    strides[axis] =
        extents[axis + 1] > 1 ? steps[axis] * size : round_up(request.length * size, 16);
  }
  const cuuint32_t box[] = {cuuint32_t(request.box_length), cuuint32_t(request.box_lines), 1, 1, 1};
  const cuuint32_t dense[] = {1, 1, 1, 1, 1};

  const CUtensorMapDataType type = request.rounds_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                   : size == 2            ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                          : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  const int line_bytes = request.box_length * size;
  const CUtensorMapSwizzle swizzle = !request.swizzled   ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : line_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : line_bytes == 64  ? CU_TENSOR_MAP_SWIZZLE_64B
                                                         : CU_TENSOR_MAP_SWIZZLE_32B;
  static const int promotion = getenv("TG_PROMO") ? atoi(getenv("TG_PROMO")) : 3;
  const auto attempt = [&] {
    return encoder(
        &map, type, 5, matrix.data, extents, strides, box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzle,
        CUtensorMapL2promotion(getenv("TG_EXP") && (atoi(getenv("TG_EXP")) & 2) ? 2 : promotion),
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

// `matrix` is extent x k: a, or the transpose of b.
void describe_operand(OperandLoad& load, const Launch& launch, const WgmmaShape& shape,
                      const Matrix& matrix, Major major, int64_t extent, int block_extent,
                      int64_t plane_stride, bool shared, int device) {
  const bool k_major = major == Major::kK;
  const int box_length = k_major ? shape.block_k : span_of(block_extent);
  const int box_lines = k_major ? block_extent : shape.block_k;
  load.boxes = k_major ? 1 : ceil_div(block_extent, box_length);
  load.box_bytes = box_length * box_lines * size_of(matrix.type);
  load.half_lines = shared ? box_lines / 2 : 0;
  load.span = k_major ? 0 : box_length;
  load.varies_inner = matrix.inner_stride != 0;
  load.varies_outer = matrix.outer_stride != 0;
  if (launch.k == 0) return;
  encode(load.map,
         {.lines = k_major ? matrix : transposed(matrix),
          .length = k_major ? launch.k : extent,
          .count = k_major ? extent : launch.k,
          .batch = batch_of(launch),
          .plane_stride = shape.math == Math::kSplit ? plane_stride : 0,
          .box_length = box_length,
          .box_lines = shared ? box_lines / 2 : box_lines,
          .swizzled = true,
          .rounds_to_tf32 = shape.math == Math::kTf32},
         device);
}

bool describe_output(CUtensorMap (&maps)[2], const Launch& launch, const WgmmaShape& shape,
                     const Matrix& matrix, int device) {
  if (!matrix.data || size_of(matrix.type) != 2 || !has_aligned_lines(matrix)) return false;
  const bool by_column = is_column_major(matrix);
  const int widths[] = {shape.slab_columns, shape.block_n % shape.slab_columns};
  for (int is_last = 0; is_last < 2 && widths[is_last]; ++is_last) {
    encode(maps[is_last],
           {.lines = by_column ? transposed(matrix) : matrix,
            .length = by_column ? launch.m : launch.n,
            .count = by_column ? launch.n : launch.m,
            .batch = batch_of(launch),
            .box_length = by_column ? kSlabRows : widths[is_last],
            .box_lines = by_column ? widths[is_last] : kSlabRows,
            .swizzled = by_column || !is_last},
           device);
  }
  return true;
}

}  // namespace

void fill_wgmma_params(WgmmaParams& params, const Launch& launch, const WgmmaShape& shape,
                       int device) {
  params.launch = launch;
  describe_operand(params.operands[0], launch, shape, launch.a, launch.a_major, launch.m,
                   shape.block_m, launch.a_plane_stride, launch.cluster_n > 1, device);
  describe_operand(params.operands[1], launch, shape, transposed(launch.b), launch.b_major,
                   launch.n, shape.block_n, launch.b_plane_stride, launch.cluster_m > 1, device);

  const Epilogue& epilogue = launch.epilogue;
  params.has_maps[0] = describe_output(params.output_maps[0], launch, shape, epilogue.d, device);
  params.has_maps[1] =
      describe_output(params.output_maps[1], launch, shape, epilogue.pre_activation, device);
  Epilogue unbiased = epilogue;
  unbiased.bias = {};
  params.plain = params.has_maps[0] && is_plain(unbiased) && is_one(epilogue.alpha);
  params.experiment = getenv("TG_EXP") ? atoi(getenv("TG_EXP")) : 0;
}

}  // namespace tilegemm::detail
