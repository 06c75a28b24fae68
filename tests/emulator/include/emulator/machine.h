// A GPU on the host: a fiber for each thread, barriers, shared memory and asynchronous copies.
//
// It is as unhelpful as the hardware is allowed to be. Shared memory starts as NaN. A copy spoils
// its destination when it starts, and lands only at its wait. One wave runs as far as it can before
// another starts, in an order that changes at every barrier.
#pragma once

#include <cstdint>
#include <vector>

#pragma GCC visibility push(default)

namespace tilegemm::emulator {

struct Grid {
  int64_t blocks;
  int threads;
  int wave_size;
  int shared_bytes;
};

// Runs kernel(argument) on every thread. Throws std::runtime_error for a deadlock, a fault, or a
// report of either sanitizer.
void launch(const Grid& grid, void (*kernel)(const void*), const void* argument);

// Lines of memory that a kernel may touch.
struct Line {
  const char* begin;
  const char* end;
};

// While one of these lives, its thread's launches fault on the bytes just outside the lines.
class Fence {
 public:
  Fence();
  ~Fence();

  std::vector<Line> lines;
};

// The rest is for kernels.

struct Place {
  int thread;
  int threads;
  int block;
  int blocks;
  char* shared_memory;
};
extern Place place;

[[noreturn]] void fault(const char* cause);
void require_access(const void* address, int bytes, int alignment, bool shared);

void sync_block();

// Waits for the whole wave, then runs `instruction` once, on every lane's `operands`.
using Instruction = void (*)(void* const* operands_of_lane);
void execute_across_wave(Instruction instruction, void* operands);

void start_copy(void* shared, const void* global, int bytes, int valid_bytes);
void commit_copies();
void land_copies(int groups_to_leave);

// AMD's aligned load of 16 bytes. The first must be a matrix's, and any that are not become NaN.
void read_chunk(void* chunk, const char* global);

// A copy of 16 bytes that is a group of its own, and that its thread must wait for before it ends.
void start_direct_load(void* shared, const void* chunk);

}  // namespace tilegemm::emulator

#pragma GCC visibility pop
