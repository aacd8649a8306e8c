// Stands in for csrc/cuda/primitives.h, so that the real kernels and launcher run on the machine.
#pragma once

#include "core/scalar.h"
#include "machine.h"

#define RK_GLOBAL
#define RK_PARAMETER const
#define RK_NOINLINE __attribute__((noinline))
#define RK_ASSERT(condition, message) \
  ((condition) ? void() : emulator::fault("device-side assert: " message))

namespace rk::cuda {

constexpr int kMaxThreads = 256;

inline int thread_index() { return emulator::place.thread; }
inline int block_size() { return emulator::place.threads; }
inline int block_index() { return emulator::place.block; }
inline int grid_size() { return emulator::place.blocks; }

inline void sync_block(int line = __builtin_LINE()) { emulator::sync_block(line); }
inline void sync_warp(unsigned mask) { emulator::sync_warp(mask); }

template <class T>
T shuffle_xor(unsigned mask, T value, int distance) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = emulator::shuffle_xor(mask, bits, distance);
  memcpy(&value, &bits, sizeof(T));
  return value;
}

struct Global {
  template <class T>
  static T load(const T* from) {
    emulator::check_global(from, sizeof(T), alignof(T));
    T value;
    memcpy(&value, from, sizeof(T));
    return value;
  }
  template <class T>
  static void store(T* to, const T& value) {
    emulator::check_global(to, sizeof(T), alignof(T));
    memcpy(to, &value, sizeof(T));
  }
  template <class T>
  static T load_fresh(const T* from) {
    return load(from);
  }
};

struct Shared {
  template <class T>
  static T load(int offset) {
    T value;
    memcpy(&value, emulator::access_shared(offset, sizeof(T), false), sizeof(T));
    return value;
  }
  template <class T>
  static void store(int offset, T value) {
    memcpy(emulator::access_shared(offset, sizeof(T), true), &value, sizeof(T));
  }
};

inline unsigned take_ticket(unsigned* counter) {
  const unsigned ticket = Global::load(counter);
  Global::store(counter, ticket + 1);
  return ticket;
}

inline void clear(void* data, size_t bytes, void*) {
  emulator::check_global(data, bytes, 1);
  memset(data, 0, bytes);
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), int blocks, int threads, int shared_bytes, void*,
            const Parameters&... parameters) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "CUDA's limit on a kernel's parameters");
  emulator::launch(blocks, threads, shared_bytes, [&] { kernel(parameters...); });
}

}  // namespace rk::cuda
