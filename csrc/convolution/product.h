// The matrix product that every route ends in, and how its work is shared out.
#pragma once

#include <new>

#include "convolution/convolution.h"
#include "core/backend.h"
#include "cpu/pack.h"

namespace rk::RK_ISA {

constexpr int kLanes = kFloatLanes;
constexpr int kLineFloats = 16;
// This many floats of the filters stay in the first cache while all rows of a block pass by.
constexpr int kChunkFloats = 4096;
// Fewer multiplications than this do not repay waking another thread.
constexpr int64_t kProductsPerThread = 1 << 19;

RK_INLINE Floats load(const float* from, int count = kLanes) {
  return Pack<float>::load(from, count).v;
}
RK_INLINE void store(float* to, Floats x, int count = kLanes) { Pack<float>(x).store(to, count); }
RK_INLINE int64_t round_up(int64_t x, int64_t unit) { return ceil_div(x, unit) * unit; }

// The calling thread's memory, kept between calls: fresh pages would cost more than a small layer.
inline float* scratch_floats(int64_t count) {
  constexpr std::align_val_t kAlignment{64};
  struct Memory {
    float* data = nullptr;
    int64_t size = 0;
    ~Memory() { ::operator delete(data, kAlignment); }
  };
  thread_local Memory memory;
  if (memory.size < count) {
    void* larger = ::operator new(count * sizeof(float), kAlignment);
    ::operator delete(memory.data, kAlignment);
    // Rows that fill up a group are multiplied too, and subnormal rubbish in them would be slow.
    memory.data = static_cast<float*>(__builtin_memset(larger, 0, count * sizeof(float)));
    memory.size = count;
  }
  return memory.data;
}

// Calls `range(begin, end)` once on each thread.
template <class Range>
void run_ranges(Host& host, int64_t count, int64_t threads, Range range) {
  if (threads == 1 || count == 1) return range(0, count);
  const auto call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<Range*>(context))(begin, end);
  };
  host.parallel_for(count, ceil_div(count, threads), call, &range);
}

inline int64_t useful_threads(const Convolution& c, int64_t products) {
  return max<int64_t>(1, min(c.threads, products / kProductsPerThread));
}

// The inner dimension of a product: `runs` runs of `length` floats. Each run is cut into segments
// of at most one register, and the segments are grouped into chunks.
struct Depth {
  int64_t length, per_run, segments, chunks, per_chunk;

  Depth(int64_t runs, int64_t length, int panel_width)
      : length(length),
        per_run(ceil_div(length, kLanes)),
        segments(runs * per_run),
        chunks(ceil_div(segments, kChunkFloats / (panel_width * kLanes))),
        per_chunk(ceil_div(segments, chunks)) {}

  int64_t first_segment(int64_t chunk) const { return min(chunk * per_chunk, segments); }
  // The row of the filters at which a chunk starts.
  int64_t first_row(int64_t chunk) const {
    const int64_t segment = first_segment(chunk);
    return segment / per_run * length + segment % per_run * kLanes;
  }
};

// One chunk of a `Depth`: how many floats each of its segments has.
struct DepthChunk {
  int segments;
  int64_t first_row, rows = 0;
  uint8_t lengths[kChunkFloats / (kLanes * kLanes)];

  DepthChunk(const Depth& depth, int64_t index)
      : segments(depth.first_segment(index + 1) - depth.first_segment(index)),
        first_row(depth.first_row(index)) {
    int64_t done = first_row % depth.length;
    for (int s = 0; s < segments; ++s) {
      rows += lengths[s] = min<int64_t>(kLanes, depth.length - done);
      done = done + kLanes < depth.length ? done + kLanes : 0;
    }
  }
};

// Fetches memory into the second cache a little at a time, while a product keeps the core busy.
class Prefetcher {
 public:
  void add(const float* data, int64_t floats) {
    if (!data || floats <= 0 || floats > kMostFloats) return;
    ranges[count++] = {data, data + floats};
    total += floats;
  }
  // Everything is fetched after this many calls of `step`.
  void spread_over(int64_t steps) {
    rate = total ? round_up(ceil_div(total, steps), kLineFloats) : 0;
  }

  RK_INLINE void step() {
    if (count == 0) return;
    const float* next = ranges[count - 1].next;
    const float* const end = ranges[count - 1].end;
    for (const float* stop = next + min<int64_t>(rate, end - next); next < stop;
         next += kLineFloats) {
      __builtin_prefetch(next, 0, 2);
    }
    ranges[count - 1].next = next;
    count -= next >= end;
  }

 private:
  // More would push out what the product itself needs.
  static constexpr int64_t kMostFloats = 1 << 16;
  struct {
    const float *next, *end;
  } ranges[9];
  int count = 0;
  int64_t total = 0, rate = 0;
};

// The product of a block of rows with a panel of `Vectors` registers.
//
// The rows are laid out as [group][segment][kRows][kLanes]. Each output is one chain of additions
// in the order of the depth, so it does not depend on the blocks, the threads or the other rows.
template <int Vectors>
struct Product {
  static constexpr int kWidth = Vectors * kLanes;
  static constexpr int kRows = (kLanes == 16 ? Vectors == 4 : Vectors == 2) ? 6 : 12;
  static constexpr int kSegmentFloats = kRows * kLanes;

  static int64_t group_floats(const Depth& depth) { return depth.per_chunk * kSegmentFloats; }
  static int64_t row_offset(int64_t row, int64_t group_floats) {
    return row / kRows * group_floats + row % kRows * kLanes;
  }

  __attribute__((noinline)) static void run(const float* rows, int64_t count, int64_t group_floats,
                                            const float* panel, const DepthChunk& chunk, float* out,
                                            int64_t out_stride, Prefetcher& filters,
                                            Prefetcher& images) {
    for (; count > 0; count -= kRows) {
      filters.step();
      images.step();
      if (count > 2 * kRows / 3) {
        run_group<kRows>(rows, panel, chunk, out, out_stride);
      } else if (count > kRows / 3) {
        run_group<2 * kRows / 3>(rows, panel, chunk, out, out_stride);
      } else {
        run_group<kRows / 3>(rows, panel, chunk, out, out_stride);
      }
      rows += group_floats;
      out += kRows * out_stride;
    }
  }

 private:
  template <int Rows>
  static RK_INLINE void run_group(const float* rows, const float* panel, const DepthChunk& chunk,
                                  float* out, int64_t out_stride) {
#define RK_EACH_SUM                        \
  RK_UNROLL                                \
  for (int r = 0; r < Rows; ++r) RK_UNROLL \
  for (int v = 0; v < Vectors; ++v)
    Floats sums[Rows][Vectors];
    if (chunk.first_row == 0) {
      RK_EACH_SUM sums[r][v] = Floats{};
    } else {
      RK_EACH_SUM sums[r][v] = load(out + r * out_stride + v * kLanes);
    }
    int segment = 0;
    do {
      const float *column = rows, *end = rows + chunk.lengths[segment];
      do {
        Floats weights[Vectors];
        RK_UNROLL
        for (int v = 0; v < Vectors; ++v) weights[v] = load(panel + v * kLanes);
        RK_EACH_SUM sums[r][v] += weights[v] * column[r * kLanes];
        panel += kWidth;
      } while (++column != end);
      rows += kSegmentFloats;
    } while (++segment < chunk.segments);
    RK_EACH_SUM store(out + r * out_stride + v * kLanes, sums[r][v]);
#undef RK_EACH_SUM
  }
};

// Cuts a product into tasks: blocks of rows and, where those are too few, ranges of panels.
struct Tasks {
  int64_t rows, panels, threads, block_rows, splits, count;

  Tasks(int64_t rows, int64_t most_rows, int group, int64_t panels, int64_t threads)
      : rows(rows), panels(panels), threads(threads) {
    int64_t blocks = ceil_div(rows, most_rows);
    splits = max<int64_t>(1, min(panels, threads / blocks));
    blocks = round_up(blocks, threads / splits);
    block_rows = round_up(ceil_div(rows, blocks), group);
    count = ceil_div(rows, block_rows) * splits;
  }

  struct Task {
    int64_t first_row, rows, first_panel, end_panel;
  };
  Task operator[](int64_t i) const {
    const int64_t first = i / splits * block_rows, split = i % splits;
    return {first, min(block_rows, rows - first), split * panels / splits,
            (split + 1) * panels / splits};
  }
};

// Counts through the cells of a batch of grids without dividing.
struct Cursor {
  int64_t height, width, sample, y, x;

  Cursor(int64_t index, int64_t height, int64_t width)
      : height(height),
        width(width),
        sample(index / (height * width)),
        y(index / width % height),
        x(index % width) {}

  RK_INLINE void advance() {
    if (++x < width) return;
    x = 0;
    if (++y < height) return;
    y = 0;
    ++sample;
  }
};

}  // namespace rk::RK_ISA
