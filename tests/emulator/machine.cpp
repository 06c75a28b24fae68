// The emulator's scheduler. It is built without instrumentation, and talks to the sanitizers
// itself.
#include "emulator/machine.h"

#include <pthread.h>
#include <sanitizer/asan_interface.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <mutex>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>

extern "C" void __ubsan_get_current_report_data(const char** kind, const char** message,
                                                const char** file, unsigned* line, unsigned* column,
                                                char** address);

namespace tilegemm::emulator {

Place place;

namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxWaveSize = 64;
constexpr size_t kStackBytes = 256 << 10;
constexpr size_t kSharedBytes = 1 << 20;
constexpr uintptr_t kPageBytes = 4096;
constexpr uintptr_t kFenceBytes = 256;
constexpr int kNanByte = 0xff;  // Repeated, it is a NaN in every floating type.

struct Copy {
  void* destination;
  int bytes;
  int group;
  char data[16];
  bool must_land = false;
};

struct Fiber {
  jmp_buf context;
  const void* stack = nullptr;
  size_t stack_bytes = kStackBytes;
  bool started = false;
  std::deque<Copy> copies;
  int open_group = 0;
};

struct Wave {
  int arrived = 0;
  Instruction instruction = nullptr;
  void* operands[kMaxWaveSize];
};

char* map_with_guards(size_t bytes) {
  void* all = mmap(nullptr, bytes + 2 * kPageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (all == MAP_FAILED) throw std::bad_alloc();
  char* usable = static_cast<char*>(all) + kPageBytes;
  mprotect(usable, bytes, PROT_READ | PROT_WRITE);
  return usable;
}

// One block runs at a time in the whole process, so all of this is guarded by `device_mutex`.
std::mutex device_mutex;
Grid grid;
void (*kernel)(const void*);
const void* kernel_argument;
Fiber host, fibers[kMaxThreads];
Fiber* running = &host;
Fiber* previous = nullptr;
std::vector<Wave> waves;
std::vector<int> runnable;  // A stack of threads.
int threads_at_barrier, threads_finished;
std::minstd_rand wave_order;
std::string failure;
bool in_launch = false;

thread_local Fence* fence = nullptr;

// Each margin stays within its line's page, beyond which may lie the kernel's own constants.
template <class Visit>
void for_each_margin(Visit visit) {
  if (!fence) return;
  for (const Line& line : fence->lines) {
    const size_t before = std::min(kFenceBytes, uintptr_t(line.begin) % kPageBytes);
    visit(line.begin - before, before);
    visit(line.end, std::min(kFenceBytes, -uintptr_t(line.end) % kPageBytes));
  }
}

void raise_fence() {
  for_each_margin(__asan_poison_memory_region);
  if (!fence) return;
  for (const Line& line : fence->lines) {
    __asan_unpoison_memory_region(line.begin, line.end - line.begin);
  }
}

void lower_fence() { for_each_margin(__asan_unpoison_memory_region); }

void record_failure(const std::string& cause) {
  if (!failure.empty()) return;
  failure = cause;
  if (!in_launch) return;
  failure +=
      " (block " + std::to_string(place.block) + ", thread " + std::to_string(place.thread) + ")";
  // The thread runs on to its next barrier, and one report is enough.
  lower_fence();
  __asan_unpoison_memory_region(place.shared_memory, kSharedBytes);
}

void after_switch() {
  __sanitizer_finish_switch_fiber(nullptr, previous == &host ? &host.stack : nullptr,
                                  previous == &host ? &host.stack_bytes : nullptr);
}

void fiber_main();

// makecontext starts a fiber. _longjmp resumes one, without swapcontext's system call.
[[gnu::noinline]] void switch_to(Fiber& next) {
  if (&next == running) return;
  if (_setjmp(running->context)) return after_switch();
  previous = running;
  running = &next;
  if (&next != &host) place.thread = &next - fibers;
  if (!next.stack && &next != &host) next.stack = map_with_guards(kStackBytes);
  void* no_fake_stack;
  __sanitizer_start_switch_fiber(&no_fake_stack, next.stack, next.stack_bytes);
  if (next.started || &next == &host) _longjmp(next.context, 1);

  next.started = true;
  __asan_unpoison_memory_region(next.stack, kStackBytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {
      .ss_sp = const_cast<void*>(next.stack), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

void yield() {
  if (runnable.empty() && threads_finished < grid.threads) {
    record_failure("deadlock: a barrier or a wave's instruction that some threads never reach");
  }
  if (runnable.empty() || !failure.empty()) return switch_to(host);
  const int next = runnable.back();
  runnable.pop_back();
  switch_to(fibers[next]);
}

void fiber_main() {
  after_switch();
  for (;;) {
    kernel(kernel_argument);
    if (!running->copies.empty() && running->copies.back().must_land) {
      record_failure("a load to shared memory was never waited for");
    }
    ++threads_finished;
    yield();
  }
}

void release_all_threads() {
  std::vector<int> order(waves.size());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), wave_order);
  for (const int wave : order) {
    const int first = wave * grid.wave_size;
    const int lanes = std::min(grid.wave_size, grid.threads - first);
    const bool backwards = wave_order() / 2 % 2;
    for (int i = 0; i < lanes; ++i) runnable.push_back(first + (backwards ? lanes - 1 - i : i));
  }
  threads_at_barrier = 0;
}

void run_block(int block) {
  place.block = block;
  std::memset(place.shared_memory, kNanByte, grid.shared_bytes);
  for (int thread = 0; thread < grid.threads; ++thread) fibers[thread].copies.clear();
  waves.assign((grid.threads + grid.wave_size - 1) / grid.wave_size, Wave{});
  runnable.clear();
  threads_finished = 0;
  release_all_threads();
  yield();
}

// The sanitizer does not see exceptions, so the frames that one unwinds would stay poisoned.
[[noreturn]] void throw_to_caller(const std::string& cause) {
  pthread_attr_t attributes;
  void* stack;
  size_t bytes;
  pthread_getattr_np(pthread_self(), &attributes);
  pthread_attr_getstack(&attributes, &stack, &bytes);
  pthread_attr_destroy(&attributes);
  const char* frame = static_cast<const char*>(__builtin_frame_address(0));
  __asan_unpoison_memory_region(frame, static_cast<const char*>(stack) + bytes - frame);
  throw std::runtime_error("emulator: " + cause);
}

}  // namespace

Fence::Fence() { fence = this; }
Fence::~Fence() { fence = nullptr; }

void launch(const Grid& shape, void (*function)(const void*), const void* argument) {
  if (shape.blocks < 1 || shape.blocks > INT32_MAX || shape.threads < 1 ||
      shape.threads > kMaxThreads) {
    throw_to_caller("no GPU could launch " + std::to_string(shape.blocks) + " blocks of " +
                    std::to_string(shape.threads) + " threads");
  }
  const std::lock_guard lock(device_mutex);
  static char* const shared_memory = map_with_guards(kSharedBytes);
  __asan_set_error_report_callback([](const char* report) { record_failure(report); });
  __asan_poison_memory_region(shared_memory, kSharedBytes);
  __asan_unpoison_memory_region(shared_memory, shape.shared_bytes);
  grid = shape, kernel = function, kernel_argument = argument;
  place = {0, grid.threads, 0, static_cast<int>(grid.blocks), shared_memory};
  wave_order.seed();

  raise_fence();
  in_launch = true;
  for (int block = place.blocks - 1; block >= 0 && failure.empty(); --block) run_block(block);
  in_launch = false;
  lower_fence();

  if (failure.empty()) return;
  for (Fiber& fiber : fibers) fiber.started = false;  // They are stuck somewhere in the kernel.
  throw_to_caller(std::exchange(failure, {}));
}

void fault(const char* cause) {
  record_failure(cause);
  switch_to(host);
  __builtin_unreachable();
}

void require_access(const void* address, int bytes, int alignment, bool shared) {
  if (uintptr_t(address) % alignment != 0) fault("misaligned address");
  const uintptr_t offset = uintptr_t(address) - uintptr_t(place.shared_memory);
  if (shared && (offset > kSharedBytes || offset + bytes > uintptr_t(grid.shared_bytes))) {
    fault("access out of bounds of shared memory");
  }
  if (!shared && __asan_region_is_poisoned(const_cast<void*>(address), bytes)) {
    fault("access out of bounds of a matrix");
  }
}

void sync_block() {
  if (++threads_at_barrier == grid.threads) release_all_threads();
  yield();
}

void execute_across_wave(Instruction instruction, void* operands) {
  const int lane = place.thread % grid.wave_size, first = place.thread - lane;
  Wave& wave = waves[first / grid.wave_size];
  if (wave.arrived > 0 && wave.instruction != instruction) fault("a wave's lanes have diverged");
  wave.instruction = instruction;
  wave.operands[lane] = operands;
  if (++wave.arrived < grid.wave_size) return yield();

  wave.arrived = 0;
  instruction(wave.operands);
  for (int other = 0; other < grid.wave_size; ++other) {
    if (other != lane) runnable.push_back(first + other);
  }
}

void start_copy(void* shared, const void* global, int bytes, int valid_bytes) {
  if (valid_bytes < 0 || valid_bytes > bytes) fault("a copy's valid bytes exceed its size");
  require_access(shared, bytes, bytes, true);
  Copy copy = {shared, bytes, running->open_group, {}};
  if (valid_bytes > 0) {
    require_access(global, valid_bytes, bytes, false);
    std::memcpy(copy.data, global, valid_bytes);
  }
  std::memset(shared, kNanByte, bytes);
  running->copies.push_back(copy);
}

void commit_copies() { ++running->open_group; }

void land_copies(int groups_to_leave) {
  auto& copies = running->copies;
  while (!copies.empty() && copies.front().group < running->open_group - groups_to_leave) {
    std::memcpy(copies.front().destination, copies.front().data, copies.front().bytes);
    copies.pop_front();
  }
}

void read_chunk(void* chunk, const char* global) {
  require_access(global, 1, 16, false);
  const auto* end =
      static_cast<const char*>(__asan_region_is_poisoned(const_cast<char*>(global), 16));
  std::memset(chunk, kNanByte, 16);
  std::memcpy(chunk, global, end ? end - global : 16);
}

void start_direct_load(void* shared, const void* chunk) {
  start_copy(shared, chunk, 16, 16);
  running->copies.back().must_land = true;
  commit_copies();
}

}  // namespace tilegemm::emulator

// The runtimes are loaded with this library, not ahead of Python, and a report becomes an
// exception.
extern "C" const char* __asan_default_options() {
  return "verify_asan_link_order=0:detect_leaks=0:halt_on_error=0:suppress_equal_pcs=0:"
         "detect_stack_use_after_return=0:protect_shadow_gap=0:handle_segv=0:handle_sigbus=0:"
         "handle_sigfpe=0:use_sigaltstack=0:print_legend=0";
}

extern "C" void __ubsan_on_report() {
  const char *kind, *message, *file;
  unsigned line, column;
  char* address;
  __ubsan_get_current_report_data(&kind, &message, &file, &line, &column, &address);
  tilegemm::emulator::record_failure("undefined behaviour at " + std::string(file) + ":" +
                                     std::to_string(line) + ": " + message);
}
