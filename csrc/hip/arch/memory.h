// The matrix kernel's loads: of 16-byte chunks from global memory, and transposing ones from LDS.
#pragma once

#include <cstdint>

#include "hip/arch/vector.h"

namespace tilegemm::arch {

// A chunk is aligned, and so lies in one page. If its first byte is the caller's, it can be loaded
// whole, whatever the others hold.
template <class Chunk>
TILEGEMM_DEVICE Chunk load_chunk(uintptr_t address) {
  using Global = const __attribute__((address_space(1))) detail::NativeVector<uint32_t, 4>;
  const auto words = *(Global*)address;
  return bit_cast<Chunk>(words);
}

// Global memory with a range that the hardware checks: a chunk at or past `bytes` reads as zeros,
// and touches nothing. The whole wave has the same one.
struct Buffer {
  uintptr_t address;
  uint32_t bytes;

  // The last word of its descriptor: 32-bit data, and on Radeon a check of the offset alone.
#if defined(__GFX9__)
  static constexpr uint32_t kFlags = 0x00020000;
#else
  static constexpr uint32_t kFlags = 0x31004000;
#endif
};

template <class Chunk>
TILEGEMM_DEVICE Chunk load_chunk(Buffer buffer, uint32_t offset) {
  const auto descriptor =
      __builtin_amdgcn_make_buffer_rsrc((void*)buffer.address, 0, buffer.bytes, Buffer::kFlags);
  return bit_cast<Chunk>(__builtin_amdgcn_raw_buffer_load_b128(descriptor, offset, 0, 0));
}

// gfx950 only. Starts loading each lane's chunk to shared[lane], where the whole wave has the same
// `shared`. Only wait_for_loads() completes it.
//
// With the builtin, the compiler would wait for every such load before any read of LDS. It sees no
// hazard inside assembly, though, so the s_nop lets the scalar operands settle.
template <class Chunk>
TILEGEMM_DEVICE void load_to_shared(Chunk* shared, Buffer buffer, uint32_t offset) {
  const detail::NativeVector<uint32_t, sizeof(Chunk) / 4> descriptor = {
      uint32_t(buffer.address), uint32_t(buffer.address >> 32) & 0xffff, buffer.bytes,
      Buffer::kFlags};
  const uint32_t place = (uintptr_t)(__attribute__((address_space(3))) Chunk*)shared;
  asm volatile("s_nop 4\n\tbuffer_load_dwordx4 %0, %1, 0 offen lds"
               :
               : "v"(offset), "s"(descriptor), "{m0}"(place)
               : "memory");
}

// For all but the wave's newest kPending loads. Other waves need a barrier after it.
template <int kPending>
TILEGEMM_DEVICE void wait_for_loads() {
  asm volatile("s_waitcnt vmcnt(%0)" : : "n"(kPending) : "memory");
}

// gfx950 only. Each 16 lanes point at a 4 x 16 matrix of 16-bit values, four lanes to a row, and
// each gets one of its columns. The whole wave must call it.
template <class T>
TILEGEMM_DEVICE Array<T, 4> read_transposed(const T* shared) {
  using Run = __attribute__((address_space(3))) detail::NativeVector<short, 8 / sizeof(T)>;
  return bit_cast<Array<T, 4>>(__builtin_amdgcn_ds_read_tr16_b64_v4i16((Run*)shared));
}

// The low or the high halves of two words. Unlike shifts, it never makes the compiler narrow a
// load.
TILEGEMM_DEVICE uint32_t join_halves(uint32_t first, uint32_t second, bool high) {
  return __builtin_amdgcn_perm(second, first, high ? 0x07060302 : 0x05040100);
}

}  // namespace tilegemm::arch
