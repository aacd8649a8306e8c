// Winograd's F(4x4, 3x3), after Lavin and Gray (2016): a tile of 4x4 outputs takes 36 products for
// each pair of channels, where the plain way takes 144.
//
// The filters are transformed on the way, a few at a time. Stored, they would be four times the
// size, and reading them from memory would take longer than transforming them does.
#pragma once

#include "convolution/epilogue.h"

namespace rk::RK_ISA {

// The polynomials are evaluated at 0, +-kA, +-kB and infinity. These round less than 1 and 2 do.
constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;

RK_INLINE void transform_inputs(const Floats (&d)[6], Floats (&t)[6]) {
  const Floats even_a = d[4] - kBB * d[2], odd_a = d[3] - kBB * d[1];
  const Floats even_b = d[4] - kAA * d[2], odd_b = d[3] - kAA * d[1];
  t[0] = d[4] - (kAA + kBB) * d[2] + kAA * kBB * d[0];
  t[1] = even_a + kA * odd_a;
  t[2] = even_a - kA * odd_a;
  t[3] = even_b + kB * odd_b;
  t[4] = even_b - kB * odd_b;
  t[5] = d[5] - (kAA + kBB) * d[3] + kAA * kBB * d[1];
}

RK_INLINE void transform_taps(const Floats (&g)[3], Floats (&t)[6]) {
  const Floats even_a = g[0] + kAA * g[2], even_b = g[0] + kBB * g[2];
  t[0] = g[0];
  t[1] = even_a + kA * g[1];
  t[2] = even_a - kA * g[1];
  t[3] = even_b + kB * g[1];
  t[4] = even_b - kB * g[1];
  t[5] = g[2];
}

// Lagrange's denominators are applied here, where they cost least.
RK_INLINE void transform_products(const Floats (&m)[6], Floats (&y)[4]) {
  constexpr double a = kA, b = kB;
  constexpr double at_a = 1 / (2 * a * a * (a * a - b * b)),
                   at_b = 1 / (2 * b * b * (b * b - a * a));
  const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  y[0] = float(1 / (a * a * b * b)) * m[0] + float(at_a) * even_a + float(at_b) * even_b;
  y[1] = float(at_a * a) * odd_a + float(at_b * b) * odd_b;
  y[2] = float(at_a * a * a) * even_a + float(at_b * b * b) * even_b;
  y[3] = m[5] + float(at_a * a * a * a) * odd_a + float(at_b * b * b * b) * odd_b;
}

template <int Vectors>
class Winograd {
  using P = Product<Vectors>;
  // Up to this many pairs of channels, a thread transforms the filters once for all of its blocks.
  static constexpr int64_t kMostKeptPairs = 160 * 160;

 public:
  static void run(const Convolution& c, Host& host) {
    const Winograd self(c);
    run_ranges(host, self.tasks.count, self.tasks.threads,
               [&](int64_t begin, int64_t end) { self.run_tasks(begin, end); });
  }

 private:
  const Convolution& c;
  const int64_t tiles_down, tiles_across, pairs;
  const Depth depth;
  const Tasks tasks;
  // From one of a tile's 36 points to the next. The odd line keeps them in different cache sets.
  const int64_t group_floats, input_step, filter_step, product_step;

  explicit Winograd(const Convolution& c)
      : c(c),
        tiles_down(ceil_div(c.out.height, 4)),
        tiles_across(ceil_div(c.out.width, 4)),
        pairs(c.in.channels * c.panels * P::kWidth),
        depth(1, c.in.channels, P::kWidth),
        tasks(tiles(), most_tiles(), P::kRows, c.panels, useful_threads(c, 36 * tiles() * pairs)),
        group_floats(P::group_floats(depth)),
        input_step(odd_lines(tasks.block_rows / P::kRows * group_floats)),
        filter_step(odd_lines(depth.per_chunk * kLanes * P::kWidth)),
        product_step(odd_lines(tasks.block_rows * P::kWidth)) {}

  static int64_t odd_lines(int64_t floats) {
    return (ceil_div(floats, kLineFloats) | 1) * kLineFloats;
  }
  int64_t tiles() const { return c.samples * tiles_down * tiles_across; }
  // Small blocks stay in cache, and large ones share the work of transforming the filters.
  int64_t most_tiles() const { return pairs > kMostKeptPairs ? 132 : c.in.channels > 16 ? 24 : 48; }

  void run_tasks(int64_t begin, int64_t end) const {
    const bool keeps_filters = pairs <= kMostKeptPairs && tasks.splits == 1 && end - begin > 1;
    const int64_t input_floats = depth.chunks * 36 * input_step;
    const int64_t filter_floats = (keeps_filters ? c.panels * depth.chunks * 36 : 6) * filter_step;
    float* const inputs = scratch_floats(input_floats + 36 * product_step + filter_floats);
    float* const products = inputs + input_floats;
    for (int64_t i = begin; i < end; ++i) {
      const Tasks::Task task = tasks[i];
      transform_tiles(task, inputs);
      Prefetcher images = images_after(task);
      float* filters = products + 36 * product_step;
      for (int64_t panel = task.first_panel; panel < task.end_panel; ++panel) {
        for (int64_t index = 0; index < depth.chunks; ++index) {
          const DepthChunk chunk(depth, index);
          Prefetcher taps;
          if (!keeps_filters) taps = taps_after(panel, chunk, ceil_div(task.rows, P::kRows));
          for (int point = 0; point < 36; ++point) {
            if (point % 6 == 0 && (!keeps_filters || i == begin)) {
              transform_filters(taps_at(panel, chunk.first_row), chunk.rows, point / 6, filters);
            }
            P::run(inputs + (index * 36 + point) * input_step, task.rows, group_floats,
                   filters + point % 6 * filter_step, chunk, products + point * product_step,
                   P::kWidth, taps, images);
            if (point % 6 == 5 && keeps_filters) filters += 6 * filter_step;
          }
        }
        finish_tiles(task, panel, products);
      }
    }
  }

  // This task's outputs and the next one's inputs.
  Prefetcher images_after(const Tasks::Task& task) const {
    const auto pixel_above = [&](int64_t tile, ImageShape image, int64_t shift) {
      const Cursor at(min(tile, tiles()), tiles_down, tiles_across);
      const int64_t line = at.sample * image.height + min(4 * at.y + shift, image.height);
      return min(line, c.samples * image.height) * image.width;
    };
    const int64_t end = task.first_row + task.rows + tiles_across - 1;
    const int64_t first = pixel_above(task.first_row + tiles_across - 1, c.out, 0);
    Prefetcher images = prefetcher_for(c, first, pixel_above(end, c.out, 0) - first);
    const int64_t next = pixel_above(end, c.in, 1);
    images.add(c.input + next * c.in.channels,
               (pixel_above(end + task.rows, c.in, 1) - next) * c.in.channels);
    images.spread_over(32 * (task.end_panel - task.first_panel) * depth.chunks *
                       ceil_div(task.rows, P::kRows));
    return images;
  }

  Prefetcher taps_after(int64_t panel, const DepthChunk& chunk, int64_t groups) const {
    const int64_t channel = (chunk.first_row + chunk.rows) % c.in.channels;
    const float* first = taps_at((panel + (channel == 0)) % c.panels, channel);
    const int64_t channels = min(depth.per_chunk * kLanes, c.in.channels - channel);
    Prefetcher taps;
    for (int i = 0; i < 9; ++i) taps.add(first + i * tap_floats(), channels * P::kWidth);
    taps.spread_over(27 * groups);
    return taps;
  }

  int64_t tap_floats() const { return c.in.channels * P::kWidth; }
  const float* taps_at(int64_t panel, int64_t channel) const {
    return c.filters + panel * 9 * tap_floats() + channel * P::kWidth;
  }

  // One row of the 6x6 points, for `channels` input channels.
  __attribute__((noinline)) void transform_filters(const float* taps, int64_t channels, int row,
                                                   float* to) const {
    const int64_t tap = tap_floats(), step = filter_step;
    const auto each = [&](auto column) __attribute__((always_inline)) {
      for (int64_t i = 0; i < channels * P::kWidth; i += kLanes) {
        Floats t[6];
        transform_taps({column(taps + i), column(taps + tap + i), column(taps + 2 * tap + i)}, t);
        RK_UNROLL
        for (int j = 0; j < 6; ++j) store(to + j * step + i, t[j]);
      }
    };
    if (row == 0 || row == 5) {
      taps += row == 5 ? 6 * tap : 0;
      return each([](const float* top) { return load(top); });
    }
    const float point = (row < 3 ? kA : kB) * (row % 2 ? 1 : -1);
    each([&](const float* top) {
      return load(top) + point * (load(top + 3 * tap) + point * load(top + 6 * tap));
    });
  }

  __attribute__((noinline)) void transform_tiles(const Tasks::Task& task, float* inputs) const {
    const ImageShape in = c.in;
    const int64_t step = input_step;
    Cursor tile(task.first_row, tiles_down, tiles_across);
    for (int64_t row = 0; row < task.rows; ++row, tile.advance()) {
      // Padding reads the nearest pixel of the same sample, and clears it.
      const float* lines[6];
      int64_t columns[6];
      int32_t has_line[6], has_column[6];
      RK_UNROLL
      for (int i = 0; i < 6; ++i) {
        const int64_t y = 4 * tile.y - c.vertical.padding + i;
        const int64_t x = 4 * tile.x - c.horizontal.padding + i;
        const int64_t near_y = min(max<int64_t>(y, 0), in.height - 1);
        const int64_t near_x = min(max<int64_t>(x, 0), in.width - 1);
        lines[i] = c.input + (tile.sample * in.height + near_y) * in.width * in.channels;
        columns[i] = near_x * in.channels;
        has_line[i] = -(y == near_y);
        has_column[i] = -(x == near_x);
      }
      const auto transform = [&](int64_t channel, int count,
                                 float* to) __attribute__((always_inline)) {
        Floats across[6][6];
        RK_UNROLL
        for (int i = 0; i < 6; ++i) {
          Floats d[6];
          RK_UNROLL
          for (int j = 0; j < 6; ++j) {
            d[j] = Floats(Words(load(lines[i] + columns[j] + channel, count)) & has_column[j]);
          }
          transform_inputs(d, across[i]);
        }
        RK_UNROLL
        for (int j = 0; j < 6; ++j) {
          Floats d[6], t[6];
          RK_UNROLL
          for (int i = 0; i < 6; ++i) d[i] = Floats(Words(across[i][j]) & has_line[i]);
          transform_inputs(d, t);
          RK_UNROLL
          for (int i = 0; i < 6; ++i) store(to + (6 * i + j) * step, t[i]);
        }
      };
      float* chunk = inputs + P::row_offset(row, group_floats);
      for (int64_t channel = 0, segment = 0; channel < in.channels; channel += kLanes) {
        float* to = chunk + segment * P::kSegmentFloats;
        if (channel + kLanes <= in.channels) {
          transform(channel, kLanes, to);
        } else {
          transform(channel, in.channels - channel, to);
        }
        if (++segment == depth.per_chunk) segment = 0, chunk += 36 * step;
      }
    }
  }

  __attribute__((noinline)) void finish_tiles(const Tasks::Task& task, int64_t panel,
                                              const float* products) const {
    const Epilogue e = c.epilogue;
    const ImageShape out = c.out;
    const int64_t step = product_step;
    const int64_t begin = panel * P::kWidth, end = min(begin + P::kWidth, out.channels);
    Cursor tile(task.first_row, tiles_down, tiles_across);
    for (int64_t row = 0; row < task.rows; ++row, tile.advance()) {
      const int64_t corner = (tile.sample * out.height + 4 * tile.y) * out.width + 4 * tile.x;
      const int height = min<int64_t>(4, out.height - 4 * tile.y);
      const int width = min<int64_t>(4, out.width - 4 * tile.x);
      for (int64_t channel = begin; channel < end; channel += kLanes) {
        const float* from = products + row * P::kWidth + (channel - begin);
        Floats down[6][4];
        RK_UNROLL
        for (int j = 0; j < 6; ++j) {
          Floats m[6];
          RK_UNROLL
          for (int i = 0; i < 6; ++i) m[i] = load(from + (6 * i + j) * step);
          transform_products(m, down[j]);
        }
        for (int i = 0; i < height; ++i) {
          const int64_t pixel = corner + i * out.width;
          Floats y[4];
          transform_products(
              {down[0][i], down[1][i], down[2][i], down[3][i], down[4][i], down[5][i]}, y);
          if (width == 4 && channel + kLanes <= end) {
            finish<4>(e, out.channels, pixel, channel, kLanes, y);
            continue;
          }
          if (width == 4) {
            finish<4>(e, out.channels, pixel, channel, end - channel, y);
            continue;
          }
          RK_UNROLL
          for (int j = 0; j < 4; ++j) {
            if (j < width) finish_one(c.epilogue, out.channels, pixel + j, channel, y[j]);
          }
        }
      }
    }
  }
};

}  // namespace rk::RK_ISA
