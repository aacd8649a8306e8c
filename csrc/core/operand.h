// The plain structs that pass from the bindings to the kernels. Nothing here knows PyTorch.
#pragma once

#include <cstddef>
#include <cstdint>

// Shared helpers are always inlined. An out-of-line copy built for AVX-512 could otherwise be the
// one that the linker keeps for every instruction set.
#ifdef __CUDACC__
#define RK_INLINE __host__ __device__ __forceinline__
#define RK_KERNEL __device__ __forceinline__
#define RK_UNROLL _Pragma("unroll")
#define RK_NO_UNROLL _Pragma("unroll 1")
#else
#define RK_INLINE inline __attribute__((always_inline))
#define RK_KERNEL inline
#define RK_UNROLL _Pragma("GCC unroll 16")
#define RK_NO_UNROLL
#endif

namespace rk {

enum class Dtype : int { f32, f64, f16, bf16, u8, i32, i64 };

RK_INLINE int size_of(Dtype dtype) {
  if (dtype == Dtype::f64 || dtype == Dtype::i64) return 8;
  if (dtype == Dtype::f32 || dtype == Dtype::i32) return 4;
  return dtype == Dtype::u8 ? 1 : 2;
}

RK_INLINE bool is_half(Dtype dtype) { return dtype == Dtype::f16 || dtype == Dtype::bf16; }

RK_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr int kMaxRank = 8;

// A tensor seen as one row of `width` elements per sample. An absent one has no data.
struct Operand {
  void* data = nullptr;
  Dtype dtype = Dtype::f32;
  bool dense = true;  // The row is contiguous, so `sizes` and `strides` are not needed.
  bool side = false;  // Read through Group::side(): its width does not limit vector access.
  int rank = 0;
  int64_t width = 0;
  int64_t sample_stride = 0;
  int64_t sizes[kMaxRank] = {};  // Innermost first.
  int64_t strides[kMaxRank] = {};

  RK_INLINE int64_t offset_of(int64_t element) const {
    int64_t offset = 0;
    for (int d = 0; d + 1 < rank; ++d) {
      offset += element % sizes[d] * strides[d];
      element /= sizes[d];
    }
    return offset + element * strides[rank - 1];
  }
};

// One number per sample: data[sample * stride] * factor, or `factor` alone without data.
struct PerSample {
  void* data = nullptr;
  Dtype dtype = Dtype::f32;
  int64_t stride = 0;
  double factor = 1;
};

// A few numbers per sample in the working precision, kept between kernels.
struct Saved {
  void* data = nullptr;
};

template <class T, int N>
struct Values {
  T item[N];
  RK_INLINE T& operator[](int i) { return item[i]; }
  RK_INLINE const T& operator[](int i) const { return item[i]; }
};

enum class Reduction : int { none, mean, sum };

// How several groups may share one very long row.
enum class Split {
  never,
  passes,  // The op uses only Group::pass and Group::finish; each pass is its own launch.
  merge,   // The op reduces its chunk, then merges the chunks through Group::gather.
};

// Working memory for one sample.
struct Scratch {
  int stats = 0;
  int wide_stats = 0;
  int memo_rows = 0;  // Each is span() long. The CPU keeps them; a GPU recomputes.
};

// The base of every op. An op adds its arguments, `span()` (the length of its loops), `operands()`
// and `run(group)`, and overrides what it needs of the rest. docs/architecture.md describes groups.
struct Op {
  static constexpr Split kSplit = Split::never;
  static constexpr int kSampleLaneSpan = 0;  // Up to this span, the CPU puts a sample in each lane.
  static constexpr int kCost = 1;            // Work per element, which decides when threads pay.
  // If not 0, so many operands are only read and the others only written. The CPU then turns
  // transposed matrices into rows, a few at a time.
  static constexpr int kInputs = 0;
  static constexpr int kPartials = 5;  // The most numbers that chunks exchange at a time.

  int64_t samples = 0;
  bool is_double = false;
  PerSample loss;
  Reduction reduction = Reduction::none;

  RK_INLINE Scratch scratch() const { return {}; }
  RK_INLINE int passes() const { return 1; }
};

}  // namespace rk
