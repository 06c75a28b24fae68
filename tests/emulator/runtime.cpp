// The emulated device, whose facts come from the command line, and the library's entry point.
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <utility>

#include "emulator/machine.h"
#include "launch/formula.h"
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

void allow(emulator::Fence& fence, const BlockScales& scales, int64_t lines, int64_t k,
           Batch batch) {
  allow(fence, scales.matrix, ceil_div(lines, 1 << scales.line_bits), ceil_div(k, kScaleBlock),
        batch);
}

void allow_list(emulator::Fence& fence, const void* data, DType type, int64_t count) {
  allow(fence, {.data = const_cast<void*>(data), .row_stride = 1, .type = type}, count, 1, {});
}

void allow_weight(emulator::Fence& fence, const Matrix& codes, const GroupScales& scales,
                  int64_t lines, int64_t length, Batch batch) {
  allow(fence, codes, lines, length / 2, batch);
  allow(fence, scales.matrix, lines, length >> scales.group_bits, batch);
  const Nesting& nesting = scales.nesting;
  const int64_t count = batch.count() * lines * (length >> scales.group_bits);
  allow_list(fence, nesting.values, DType::kFloat32, 256);
  allow_list(fence, nesting.factors, DType::kFloat32, ceil_div(count, 1 << nesting.kRunBits));
  allow_list(fence, nesting.offset, DType::kFloat32, 1);
}

void allow(emulator::Fence& fence, const Term& term, int64_t m, int64_t n, Batch batch) {
  allow(fence, term.a.matrix, m, term.k, batch);
  allow(fence, term.a.scales, m, term.k, batch);
  for (const auto& [matrix, scales, encoded] : term.b) {
    if (!encoded) {
      allow(fence, matrix, term.k, n, batch);
      allow(fence, scales, n, term.k, batch);
    } else if (encoded.major == Major::kK) {
      allow_weight(fence, transposed(matrix), encoded.scales, n, term.k, batch);
    } else {
      allow_weight(fence, matrix, encoded.scales, term.k, n, batch);
    }
  }
}

// Scratch starts as NaN, so a kernel that reads what no other wrote shows in the result.
struct FencedScratch : ScratchSource {
  ScratchSource& source;
  emulator::Fence& fence;

  FencedScratch(ScratchSource& source, emulator::Fence& fence) : source(source), fence(fence) {}

  void* allocate(int64_t bytes) override { return admit(source.allocate(bytes), bytes); }
  void* allocate_if_room(int64_t bytes) override {
    void* data = source.allocate_if_room(bytes);
    return data ? admit(data, bytes) : nullptr;
  }

  void* admit(void* memory, int64_t bytes) {
    char* data = static_cast<char*>(memory);
    if (bytes > 0) std::memset(data, 0xff, bytes);
    fence.lines.push_back({data, data + bytes});
    return data;
  }
};

// A fence poisons the heap beside its matrices, where another thread's planner may have its data.
std::mutex call_mutex;

// The real back end, with a fence around the memory of each call.
class FencedBackend final : public Backend {
 public:
  void run(const Problem& problem, const Stream& stream, ScratchSource& source) const override {
    const std::lock_guard lock(call_mutex);
    const Groups& groups = problem.groups;
    const Batch batch = groups.axis == Groups::Axis::kNone ? problem.batch : Batch{1, groups.count};
    emulator::Fence fence;
    allow(fence, problem, problem.m, problem.n, batch);
    for (const Term& term : problem.tail) allow(fence, term, problem.m, problem.n, batch);
    allow(
        fence,
        {.data = const_cast<void*>(groups.ends), .row_stride = groups.stride, .type = groups.type},
        groups.count, 1, {});
    for_each_matrix(problem.epilogue, [&](const Matrix& matrix) {
      allow(fence, matrix, problem.m, problem.n, batch);
    });
    FencedScratch scratch(source, fence);
    real_.run(problem, stream, scratch);
  }

  void move_tokens(const TokenMove& move, const Stream& stream) const override {
    const std::lock_guard lock(call_mutex);
    emulator::Fence fence;
    allow(fence, move.tokens, move.count, move.width, {});
    allow(fence, move.rows, move.count * move.choices, move.width, {});
    allow_list(fence, move.row_of_choice, DType::kInt64, move.count * move.choices);
    real_.move_tokens(move, stream);
  }

  void add_tokens(const TokenSum& sum, const Stream& stream) const override {
    const std::lock_guard lock(call_mutex);
    emulator::Fence fence;
    allow(fence, sum.tokens, sum.count, sum.width, {});
    allow(fence, sum.rows, sum.row_count, sum.width, {});
    allow_list(fence, sum.factors, sum.rows.type, sum.count);
    allow_list(fence, sum.order, DType::kInt64, sum.count);
    allow_list(fence, sum.sorted_keys, DType::kInt32, sum.count);
    real_.add_tokens(sum, stream);
  }

  void quantize(const Quantize& job, const Stream& stream) const override {
    const std::lock_guard lock(call_mutex);
    emulator::Fence fence;
    allow(fence, job.source, job.rows, job.columns, job.batch);
    allow(fence, job.source_scales, job.rows, ceil_div(job.columns, kScaleBlock), job.batch);
    const auto allow_form = [&](const QuantizedForm& form, int64_t lines, int64_t k) {
      allow(fence, form.values, lines, k, job.batch);
      allow(fence, form.scales, lines, k, job.batch);
    };
    allow_form(job.rows_form, job.rows, job.columns);
    allow_form(job.columns_form, job.columns, job.rows);
    real_.quantize(job, stream);
  }

  void decode(const Decode& job, const Stream& stream) const override {
    const std::lock_guard lock(call_mutex);
    emulator::Fence fence;
    allow_weight(fence, job.codes, job.scales, job.lines, job.length, job.batch);
    allow(fence, job.target, job.lines, job.length, job.batch);
    real_.decode(job, stream);
  }

  bool covers(int device) const override {
    const std::lock_guard lock(call_mutex);
    return real_.covers(device);
  }
  std::vector<TileSummary> tiles(int device) const override {
    const std::lock_guard lock(call_mutex);
    return real_.tiles(device);
  }
  Explanation explain(const Problem& problem, int device) const override {
    const std::lock_guard lock(call_mutex);
    return real_.explain(problem, device);
  }
  std::vector<Explanation> candidates(const Problem& problem, int device) const override {
    const std::lock_guard lock(call_mutex);
    return real_.candidates(problem, device);
  }
  void set_tuned(int device, const std::string& key, const std::string& plan,
                 bool beats_vendor) const override {
    const std::lock_guard lock(call_mutex);
    real_.set_tuned(device, key, plan, beats_vendor);
  }
  Advice advise(const Problem& problem, int device) const override {
    const std::lock_guard lock(call_mutex);
    return real_.advise(problem, device);
  }
  DeviceSummary summary(int device) const override {
    const std::lock_guard lock(call_mutex);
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

void start(const KernelHandle& kernel, const Grid& grid, const Stream&, const void* params) {
  emulator::launch({grid.blocks, kernel.threads, EMULATED_WAVE_SIZE, kernel.shared_bytes},
                   reinterpret_cast<void (*)(const void*)>(kernel.entry), params);
}

// The emulator's images are paths of libraries.
const void* load_entry(const std::string& image, int) {
  void* library = dlopen(image.c_str(), RTLD_NOW | RTLD_LOCAL);
  const void* entry = library ? dlsym(library, "tilegemm_program") : nullptr;
  if (!entry) throw std::runtime_error(dlerror());
  return entry;
}

}  // namespace tilegemm::detail

const tilegemm::detail::Backend* tilegemm_backend() {
  static const auto* backend = new tilegemm::detail::FencedBackend;
  return backend;
}
