// The emulated device, whose facts come from the command line, and the library's entry point.
#include "emulator/runtime.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "plan/backend.h"

// plan/backend.cpp is compiled with its entry point renamed to this.
extern "C" const tilegemm::detail::Backend* tilegemm_unfenced_backend();

namespace tilegemm::detail {
namespace {

// Lets kernels touch a matrix line by line, or as one span where it has too many lines.
void allow(emulator::Fence& fence, const Matrix& matrix, int64_t rows, int64_t columns,
           Batch batch) {
  if (!matrix.data || rows == 0 || columns == 0 || batch.count() == 0) return;
  struct Mode {
    int64_t stride_bytes, extent;
  };
  const int64_t size = size_of(matrix.type);
  std::array<Mode, 4> modes = {{{matrix.row_stride * size, rows},
                                {matrix.column_stride * size, columns},
                                {matrix.inner_stride * size, batch.inner},
                                {matrix.outer_stride * size, batch.outer}}};
  std::ranges::sort(modes, {}, &Mode::stride_bytes);

  constexpr int64_t kMostLines = 1 << 16;
  int64_t line_bytes = size, lines = rows * columns * batch.count();
  for (Mode& mode : modes) {
    if (mode.stride_bytes > line_bytes && lines <= kMostLines) break;
    line_bytes += (mode.extent - 1) * mode.stride_bytes;
    lines /= std::exchange(mode.extent, 1);
  }
  for (int64_t line = 0; line < lines; ++line) {
    const char* begin = static_cast<const char*>(matrix.data);
    int64_t digits = line;
    for (const Mode& mode : modes) {
      begin += digits % mode.extent * mode.stride_bytes;
      digits /= mode.extent;
    }
    fence.lines.push_back({begin, begin + line_bytes});
  }
}

// Scratch starts as NaN, so a kernel that reads what no other wrote shows in the result.
struct FencedScratch : ScratchSource {
  ScratchSource& source;
  emulator::Fence& fence;

  FencedScratch(ScratchSource& source, emulator::Fence& fence) : source(source), fence(fence) {}

  void* allocate(int64_t bytes) override {
    char* data = static_cast<char*>(source.allocate(bytes));
    if (bytes > 0) std::memset(data, 0xff, bytes);
    fence.lines.push_back({data, data + bytes});
    return data;
  }
};

// The real back end, with a fence around the memory of each call.
class FencedBackend final : public Backend {
 public:
  void run(const Problem& problem, const Stream& stream, ScratchSource& source) const override {
    const Groups& groups = problem.groups;
    const Epilogue& epilogue = problem.epilogue;
    const Batch batch = groups.axis == Groups::Axis::kNone ? problem.batch : Batch{1, groups.count};
    emulator::Fence fence;
    allow(fence, problem.a, problem.m, problem.k, batch);
    allow(fence, problem.b, problem.k, problem.n, batch);
    allow(
        fence,
        {.data = const_cast<void*>(groups.ends), .row_stride = groups.stride, .type = groups.type},
        groups.count, 1, {});
    for (const Matrix& matrix : {epilogue.d, epilogue.pre_activation, epilogue.c, epilogue.bias,
                                 epilogue.a_scale, epilogue.b_scale}) {
      allow(fence, matrix, problem.m, problem.n, batch);
    }
    FencedScratch scratch(source, fence);
    real_.run(problem, stream, scratch);
  }

  void activation_backward(const ActivationBackward& pass, const Stream& stream,
                           ScratchSource& source) const override {
    emulator::Fence fence;
    for (const void* data : {pass.gradient, pass.point, (const void*)pass.result}) {
      const Matrix flat{.data = const_cast<void*>(data), .row_stride = 1, .type = pass.type};
      allow(fence, flat, pass.rows * pass.columns, 1, {});
    }
    allow(fence, pass.sums, 1, pass.columns, {});
    FencedScratch scratch(source, fence);
    real_.activation_backward(pass, stream, scratch);
  }

  bool covers(int device) const override { return real_.covers(device); }
  std::vector<TileSummary> tiles(int device) const override { return real_.tiles(device); }
  Explanation explain(const Problem& problem, int device) const override {
    return real_.explain(problem, device);
  }
  std::vector<Explanation> candidates(const Problem& problem, int device) const override {
    return real_.candidates(problem, device);
  }
  void set_tuned(int device, const std::string& key, const std::string& plan,
                 bool beats_vendor) const override {
    real_.set_tuned(device, key, plan, beats_vendor);
  }
  Advice advise(const Problem& problem, int device) const override {
    return real_.advise(problem, device);
  }
  DeviceSummary summary(int device) const override {
    DeviceSummary summary = real_.summary(device);
    summary.is_fitted = std::string_view(EMULATED_ARCHITECTURE) == "sm_90";
    return summary;
  }

 private:
  const Backend& real_ = *tilegemm_unfenced_backend();
};

}  // namespace

// Apart from its architecture and its size, the device has the speeds of an H100.
Device query_device(int) {
  return {.architecture = EMULATED_ARCHITECTURE,
          .multiprocessors = EMULATED_MULTIPROCESSORS,
          .shared_bytes = EMULATED_SHARED_BYTES,
          .l2_bytes = 50 << 20,
          .gigahertz = 1.98,
          .gigabytes_per_second = 3352};
}

void launch_entry(void (*entry)(const void*), int64_t blocks, int threads, int shared_bytes,
                  const void* params) {
  emulator::launch({blocks, threads, EMULATED_WAVE_SIZE, shared_bytes}, entry, params);
}

}  // namespace tilegemm::detail

const tilegemm::detail::Backend* tilegemm_backend() {
  static const auto* backend = new tilegemm::detail::FencedBackend;
  return backend;
}
