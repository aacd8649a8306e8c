// All that the kernels use of CUDA. The emulator replaces this one file and keeps the rest.
#pragma once

#undef NDEBUG  // A bad label must stop a release build too.
#include <assert.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/scalar.h"

// Without the 1, ptxas spills a few registers to reach a round occupancy.
#define RK_GLOBAL __global__ __launch_bounds__(rk::cuda::kMaxThreads, 1)
#define RK_PARAMETER const __grid_constant__
#define RK_NOINLINE __device__ __noinline__
#define RK_ASSERT(condition, message) assert((condition) && message)

namespace rk::cuda {

constexpr int kMaxThreads = 256;

RK_KERNEL int thread_index() { return threadIdx.x; }
RK_KERNEL int block_size() { return blockDim.x; }
RK_KERNEL int block_index() { return blockIdx.x; }
RK_KERNEL int grid_size() { return gridDim.x; }

RK_KERNEL void sync_block() { __syncthreads(); }
RK_KERNEL void sync_warp(unsigned mask) { __syncwarp(mask); }

template <class T>
RK_KERNEL T shuffle_xor(unsigned mask, T value, int distance) {
  return __shfl_xor_sync(mask, value, distance);
}

// Counts one arrival and returns the earlier ones. Whoever arrives later sees what this thread
// wrote before.
RK_KERNEL unsigned take_ticket(unsigned* counter) {
  __threadfence();
  const unsigned ticket = atomicAdd(counter, 1u);
  __threadfence();
  return ticket;
}

struct Global {
  template <class T>
  static RK_KERNEL T load(const T* from) {
    return *from;
  }
  template <class T>
  static RK_KERNEL void store(T* to, const T& value) {
    *to = value;
  }
  // For what another block wrote during this launch: it bypasses this multiprocessor's cache.
  template <class T>
  static RK_KERNEL T load_fresh(const T* from) {
    return __ldcg(from);
  }
};

struct Shared {
  template <class T>
  static RK_KERNEL T load(int offset) {
    return *reinterpret_cast<const T*>(base() + offset);
  }
  template <class T>
  static RK_KERNEL void store(int offset, T value) {
    *reinterpret_cast<T*>(base() + offset) = value;
  }

 private:
  static RK_KERNEL char* base() {
    extern __shared__ __align__(16) char memory[];
    return memory;
  }
};

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::string message = std::string("CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInsufficientDriver ||
      status == cudaErrorUnsupportedPtxVersion) {
    message +=
        ". Install robustkernels again on this machine, with an nvcc that its driver supports";
  }
  throw std::runtime_error(message);
}

inline void clear(void* data, size_t bytes, void* stream) {
  check(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(stream)));
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), int blocks, int threads, int shared_bytes, void* stream,
            const Parameters&... parameters) {
  kernel<<<blocks, threads, shared_bytes, static_cast<cudaStream_t>(stream)>>>(parameters...);
  check(cudaGetLastError());
}

}  // namespace rk::cuda
