// Threads that work together: a power of two within one warp, or a whole block.
#pragma once

#include "cuda/primitives.h"

namespace rk::cuda {

constexpr int kWarpSize = 32;
// Shared memory starts with one double for each warp, through which a block reduces.
constexpr int kExchangeBytes = kMaxThreads / kWarpSize * sizeof(double);

class Team {
 public:
  const int size, rank;

  RK_KERNEL explicit Team(int size)
      : size(size),
        rank(thread_index() & (size - 1)),
        mask(size >= kWarpSize ? ~0u : ((1u << size) - 1) << (thread_index() % kWarpSize - rank)) {}

  RK_KERNEL void sync() const {
    if (size > kWarpSize) {
      sync_block();
    } else {
      sync_warp(mask);
    }
  }

  // The order is fixed, and every thread gets the same bits.
  template <class T, class Combine>
  RK_KERNEL T reduce(T value, Combine combine) const {
    RK_UNROLL
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      if (distance < size) value = combine(value, shuffle_xor(mask, value, distance));
    }
    if (size <= kWarpSize) return value;
    if (rank % kWarpSize == 0) Shared::store(rank / kWarpSize * sizeof(double), value);
    sync_block();
    value = Shared::load<T>(0);
    for (int warp = 1; warp < size / kWarpSize; ++warp) {
      value = combine(value, Shared::load<T>(warp * sizeof(double)));
    }
    sync_block();
    return value;
  }

  template <class T>
  RK_KERNEL T sum(T value) const {
    return reduce(value, [](T a, T b) { return a + b; });
  }

  // Whether this block is the last of `expected` to get here. If so, it may read what the first
  // thread of each of the others stored before.
  RK_KERNEL bool arrives_last(unsigned* counter, unsigned expected) const {
    return sum(int{rank == 0 && take_ticket(counter) == expected - 1}) != 0;
  }

 private:
  const unsigned mask;
};

}  // namespace rk::cuda
