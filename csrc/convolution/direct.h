// Convolutions of any size and stride, and linear layers, as plain products.
#pragma once

#include "convolution/epilogue.h"

namespace rk::RK_ISA {

// Enough rows to repay reading the filters, and few enough to stay in cache.
constexpr int64_t kBlockRows = 96;

// The patches of a block of pixels, copied into the layout that `Product` reads.
template <int Vectors>
class Patches {
  using P = Product<Vectors>;

 public:
  Patches(const Convolution& c, Window vertical, Window horizontal, ImageShape grid)
      : c(c),
        vertical(vertical),
        horizontal(horizontal),
        grid(grid),
        depth(vertical.size, horizontal.size * c.in.channels, P::kWidth),
        group_floats(P::group_floats(depth)) {}

  int64_t panel_floats() const { return vertical.size * depth.length * P::kWidth; }
  int64_t floats(int64_t rows) const { return depth.chunks * chunk_floats(rows); }

  __attribute__((noinline)) void copy(int64_t first, int64_t rows, float* patches) const {
    const ImageShape in = c.in;
    const int64_t line = in.width * in.channels, length = depth.length;
    const int64_t per_chunk = depth.per_chunk;
    const int64_t to_next_chunk = chunk_floats(rows) - group_floats;
    Cursor pixel(first, grid.height, grid.width);
    for (int64_t row = 0; row < rows; ++row, pixel.advance()) {
      const int64_t top = pixel.y * vertical.stride - vertical.padding;
      const int64_t left = (pixel.x * horizontal.stride - horizontal.padding) * in.channels;
      float* to = patches + P::row_offset(row, group_floats);
      int64_t segment = 0;
      for (int64_t y = top, bottom = top + vertical.size; y < bottom; ++y) {
        const int64_t start = (pixel.sample * in.height + y) * line;
        const int64_t stop = y >= 0 && y < in.height ? line : 0;
        for (int64_t x = left; x < left + length; x += kLanes) {
          if (x >= 0 && x + kLanes <= stop) {
            store(to, load(c.input + start + x));
          } else if (x >= stop || x + kLanes <= 0 || stop == 0) {
            store(to, Floats{});
          } else if (x >= 0) {
            store(to, load(c.input + start + x, stop - x));
          } else {
            store(to, Floats{});
            const int count = min(x + kLanes, stop);
            store(to - x, load(c.input + start, count), count);
          }
          to += P::kSegmentFloats;
          if (++segment == per_chunk) segment = 0, to += to_next_chunk;
        }
      }
    }
  }

  // Adds the inputs of the block after these rows, and spreads all over this block's products.
  void prefetch_next(Prefetcher& images, int64_t first, int64_t rows, int64_t panels) const {
    const auto start_of = [&](int64_t row) {
      const Cursor at(row, grid.height, grid.width);
      const int64_t y = at.y * vertical.stride +
                        max<int64_t>(vertical.size - vertical.stride - vertical.padding, 0);
      const int64_t pixel =
          (at.sample * c.in.height + y) * c.in.width + at.x * horizontal.stride * vertical.stride;
      return min(pixel, c.samples * c.in.height * c.in.width) * c.in.channels;
    };
    const int64_t next = start_of(first + rows);
    images.add(c.input + next, start_of(first + 2 * rows) - next);
    images.spread_over(panels * depth.chunks * ceil_div(rows, P::kRows));
  }

  void multiply(const float* patches, int64_t rows, int64_t panel, float* out, int64_t out_stride,
                Prefetcher& images) const {
    const int64_t all = c.panels * panel_floats();
    for (int64_t index = 0; index < depth.chunks; ++index) {
      const DepthChunk chunk(depth, index);
      const int64_t start = panel * panel_floats() + chunk.first_row * P::kWidth;
      const int64_t size = chunk.rows * P::kWidth;
      Prefetcher filters;
      if (all > kChunkFloats) filters.add(c.filters + start + size, min(size, all - start - size));
      filters.spread_over(ceil_div(rows, P::kRows));
      P::run(patches + index * chunk_floats(rows), rows, group_floats, c.filters + start, chunk,
             out, out_stride, filters, images);
    }
  }

 private:
  int64_t chunk_floats(int64_t rows) const { return ceil_div(rows, P::kRows) * group_floats; }

  const Convolution& c;
  const Window vertical, horizontal;
  const ImageShape grid;
  const Depth depth;
  const int64_t group_floats;
};

template <int Vectors>
void run_gather(const Convolution& c, Host& host) {
  using P = Product<Vectors>;
  const Patches<Vectors> patches(c, c.vertical, c.horizontal, c.out);
  const int64_t pixels = c.samples * c.out.height * c.out.width;
  const Tasks tasks(pixels, kBlockRows, P::kRows, c.panels,
                    useful_threads(c, pixels * c.panels * patches.panel_floats()));
  run_ranges(host, tasks.count, tasks.threads, [&](int64_t begin, int64_t end) {
    const int64_t patch_floats = patches.floats(tasks.block_rows);
    float* const rows = scratch_floats(patch_floats + tasks.block_rows * P::kWidth);
    float* const products = rows + patch_floats;
    for (int64_t i = begin; i < end; ++i) {
      const Tasks::Task task = tasks[i];
      patches.copy(task.first_row, task.rows, rows);
      Prefetcher images = prefetcher_for(c, task.first_row, task.rows);
      patches.prefetch_next(images, task.first_row, task.rows, task.end_panel - task.first_panel);
      for (int64_t panel = task.first_panel; panel < task.end_panel; ++panel) {
        patches.multiply(rows, task.rows, panel, products, P::kWidth, images);
        finish_rows(c, products, P::kWidth, task.first_row, task.rows, panel * P::kWidth,
                    min((panel + 1) * P::kWidth, c.out.channels));
      }
    }
  });
}

// Adds the products of `rows` input pixels to those lines of the output that a task owns, counted
// through the batch. Each output takes its terms in the order of the input pixels.
__attribute__((noinline)) inline void add_patches(const Convolution& c, const float* products,
                                                  int64_t stride, int64_t first, int64_t rows,
                                                  int64_t first_line, int64_t end_line) {
  const ImageShape out = c.out;
  const Window vertical = c.vertical, horizontal = c.horizontal;
  const int64_t line = out.width * out.channels, length = horizontal.size * out.channels;
  float* const output = c.epilogue.output;
  Cursor pixel(first, c.in.height, c.in.width);
  for (int64_t row = 0; row < rows; ++row, pixel.advance()) {
    const int64_t image = pixel.sample * out.height;
    const int64_t top = image + pixel.y * vertical.stride - vertical.padding;
    const int64_t bottom = min(min(top + vertical.size, image + out.height), end_line);
    const int64_t left = (pixel.x * horizontal.stride - horizontal.padding) * out.channels;
    const int64_t begin = max<int64_t>(left, 0), count = min(left + length, line) - begin;
    if (count <= 0) continue;
    for (int64_t y = max(max(top, image), first_line); y < bottom; ++y) {
      const float* from = products + row * stride + (y - top) * length + (begin - left);
      float* to = output + y * line + begin;
      int64_t i = 0;
      for (; i + kLanes <= count; i += kLanes) store(to + i, load(to + i) + load(from + i));
      // A partial register that overlaps the last pixel's would wait for that store to finish.
      for (; i < count; ++i) to[i] += from[i];
    }
  }
}

template <int Vectors>
void run_scatter(const Convolution& c, Host& host) {
  using P = Product<Vectors>;
  const Patches<Vectors> patches(c, {1, 1, 0}, {1, 1, 0}, c.in);
  const int64_t pixels = c.in.height * c.in.width, lines = c.samples * c.out.height;
  const int64_t threads = useful_threads(c, c.samples * pixels * c.panels * patches.panel_floats());
  const int64_t stride = c.panels * P::kWidth + kLineFloats;
  // A task owns whole samples, or a band of one if there are too few.
  const int64_t whole = min(max<int64_t>(kBlockRows / pixels, 1), c.samples / threads);
  const int64_t task_lines = whole ? whole * c.out.height : ceil_div(lines, threads);
  // How many lines of the input, counted through the batch, start above `line` moved by `shift`.
  const auto lines_above = [&](int64_t line, int64_t shift) {
    const int64_t y = max<int64_t>(line % c.out.height + shift + c.vertical.padding, 0);
    return line / c.out.height * c.in.height + min(ceil_div(y, c.vertical.stride), c.in.height);
  };
  run_ranges(host, ceil_div(lines, task_lines), threads, [&](int64_t begin, int64_t end) {
    float* const rows = scratch_floats(patches.floats(kBlockRows) + kBlockRows * stride);
    float* const products = rows + patches.floats(kBlockRows);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first_line = i * task_lines, end_line = min(first_line + task_lines, lines);
      const int64_t first_pixel = first_line * c.out.width;
      const int64_t owned = (end_line - first_line) * c.out.width;
      float* const output = c.epilogue.output + first_pixel * c.out.channels;
      __builtin_memset(output, 0, owned * c.out.channels * sizeof(float));
      const int64_t stop = lines_above(end_line - 1, 1) * c.in.width;
      const int64_t start = lines_above(first_line, 1 - c.vertical.size) * c.in.width;
      for (int64_t first = start; first < stop; first += kBlockRows) {
        const int64_t count = min(kBlockRows, stop - first);
        patches.copy(first, count, rows);
        const int64_t done = (first - start) * owned / (stop - start);
        Prefetcher images = prefetcher_for(c, first_pixel + done, count * owned / (stop - start));
        patches.prefetch_next(images, first, count, c.panels);
        for (int64_t panel = 0; panel < c.panels; ++panel) {
          patches.multiply(rows, count, panel, products + panel * P::kWidth, stride, images);
        }
        add_patches(c, products, stride, first, count, first_line, end_line);
      }
      if (!does_nothing(c.epilogue)) {
        finish_rows(c, output, c.out.channels, first_pixel, owned, 0, c.out.channels);
      }
    }
  });
}

}  // namespace rk::RK_ISA
