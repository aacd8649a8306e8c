// Access to per-sample numbers. `Memory` does the loads and stores, so the emulator can watch them.
#pragma once

#include "core/scalar.h"

namespace rk {

struct HostMemory {
  template <class T>
  static RK_INLINE T load(const T* from) {
    return *from;
  }
  template <class T>
  static RK_INLINE void store(T* to, const T& value) {
    *to = value;
  }
};

template <class Real, class Memory = HostMemory>
RK_KERNEL Real read_number(const PerSample& numbers, int64_t i) {
  if (!numbers.data) return Real(numbers.factor);
  return Real(numbers.factor) * with_storage(numbers.dtype, [&](auto stored) {
           using Stored = decltype(stored);
           return Real(Memory::load(static_cast<const Stored*>(numbers.data) + i * numbers.stride));
         });
}

template <class Memory = HostMemory, class Real>
RK_KERNEL void write_number(const PerSample& numbers, int64_t i, Real value) {
  with_storage(numbers.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    Memory::store(static_cast<Stored*>(numbers.data) + i * numbers.stride, Stored(value));
  });
}

template <class Memory = HostMemory>
RK_KERNEL int64_t read_index(const PerSample& indices, int64_t i) {
  return with_index_storage(indices.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    return int64_t{Memory::load(static_cast<const Stored*>(indices.data) + i * indices.stride)};
  });
}

}  // namespace rk
