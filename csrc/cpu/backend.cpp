// Chooses a group for each call and shares the samples out over the threads. The choice depends on
// the length of a row alone, so a sample's result does not depend on its batch or the thread count.
#include "core/backend.h"

#include <iterator>
#include <new>

#include "cpu/groups.h"

namespace rk::RK_ISA {
namespace {

constexpr int64_t kWorkPerThread = 1 << 16;
constexpr int64_t kChunkWidth = 1 << 15;
// A row with reductions is faster whole while it stays in cache from one pass to the next.
constexpr int64_t kWidestWholeRow = 1 << 18;
// Sample lanes add up a row in float32 from end to end.
constexpr int64_t kWidestSampleLaneSide = 128;
// In a smaller batch, one more row would be a fair part of the input's memory.
constexpr int64_t kFewestToShareRow = 16;
// Setting up a row takes as long as stepping through this many features.
constexpr int64_t kShortRow = 256;

class ScratchMemory {
 public:
  explicit ScratchMemory(size_t bytes)
      : data(bytes ? static_cast<char*>(::operator new(bytes, kAlignment)) : nullptr) {}
  ScratchMemory(const ScratchMemory&) = delete;
  ~ScratchMemory() { ::operator delete(data, kAlignment); }

  static constexpr std::align_val_t kAlignment{64};
  char* const data;
};

// Calls `task(index, scratch)` for every index below `count`.
template <class Task>
void run_tasks(Host& host, int64_t count, int64_t work_per_task, size_t scratch_bytes, Task task) {
  auto range = [&](int64_t begin, int64_t end) {
    const ScratchMemory scratch(scratch_bytes);
    for (int64_t i = begin; i < end; ++i) task(i, scratch.data);
  };
  const int64_t grain = ceil_div(kWorkPerThread, work_per_task + 64);
  if (count <= grain) return range(0, count);
  const auto call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<decltype(range)*>(context))(begin, end);
  };
  host.parallel_for(count, grain, call, &range);
}

// A row that every sample reads, such as per-channel bounds or a mask, is written out once as plain
// floats. Broadcasting it anew for each sample would cost many times the op itself.
void write_out_shared_row(Operand& operand, Host& host) {
  auto* row = static_cast<float*>(host.workspace(operand.width * sizeof(float)));
  const int64_t length = operand.dense ? operand.width : operand.sizes[0];
  const int64_t stride = operand.dense ? 1 : operand.strides[0];
  with_storage(operand.dtype, [&](auto stored) {
    for (int64_t first = 0; first < operand.width; first += length) {
      const auto* run = static_cast<const decltype(stored)*>(operand.data) +
                        (operand.dense ? 0 : operand.offset_of(first));
      for (int64_t i = 0; i < length; ++i) row[first + i] = run[i * stride];
    }
  });
  operand.data = row;
  operand.dtype = Dtype::f32;
  operand.dense = true;
  operand.rank = 0;
}

// A Linf step treats all features alike, so short rows that share their settings can be one row.
template <class Kernel>
void join_short_rows(Kernel& op) {
  if constexpr (std::is_same_v<Kernel, LinfStep>) {
    const int64_t width = op.span();
    const Region& region = op.region;
    if (width >= kShortRow || op.momentum.data || op.eps.stride || op.step_size.stride) return;
    if (region.lower.data || region.upper.data || region.mask.data) return;
    Operand* const rows[] = {&op.adversarial, &op.clean, &op.gradient};
    for (const Operand* row : rows) {
      if (!row->dense || row->sample_stride != width) return;
    }
    for (Operand* row : rows) row->width *= op.samples;
    op.samples = 1;
  }
}

bool is_transposed(const Operand& operand) {
  return operand.data && operand.dtype == Dtype::f32 && !operand.dense && operand.rank == 1 &&
         operand.sample_stride == 1;
}

// Copies `samples` samples of a transposed matrix to contiguous rows, or back.
void copy_transposed(const Operand& matrix, int64_t first, int samples, float* rows, bool back) {
  for (int64_t column = 0; column < matrix.width; column += kFloatLanes) {
    const int columns = min<int64_t>(kFloatLanes, matrix.width - column);
    struct {
      float* data;
      int64_t stride;
      int lines, length;
    } from{static_cast<float*>(matrix.data) + column * matrix.strides[0] + first, matrix.strides[0],
           columns, samples},
        to{rows + column, matrix.width, samples, columns};
    if (back) std::swap(from, to);
    Square square;
    RK_UNROLL
    for (int i = 0; i < kFloatLanes; ++i) {
      square[i] = Pack<float>::load(from.data + min(i, from.lines - 1) * from.stride, from.length);
    }
    transpose(square);
    RK_UNROLL
    for (int i = 0; i < kFloatLanes; ++i) {
      if (i < to.lines) square[i].store(to.data + i * to.stride, to.length);
    }
  }
}

template <class Kernel>
class Launcher {
 public:
  static void launch(const Op& arguments, Host& host) {
    Kernel op = static_cast<const Kernel&>(arguments);
    join_short_rows(op);
    const auto operands = op.operands();
    for (const Operand* operand : operands.item) {
      const bool is_shared = operand->data && operand->sample_stride == 0;
      if (is_shared && op.samples >= kFewestToShareRow && !op.is_double &&
          !is_plain_floats(*operand)) {
        write_out_shared_row(*const_cast<Operand*>(operand), host);
      }
    }
    if (op.reduction == Reduction::none) return Launcher(op, host).run();

    auto* losses = static_cast<double*>(host.workspace(op.samples * sizeof(double)));
    Kernel per_sample = op;
    per_sample.loss = {losses, Dtype::f64, 1};
    Launcher(per_sample, host).run();
    double sum = 0;
    for (int64_t i = 0; i < op.samples; ++i) sum += losses[i];
    write_number<Memory>(op.loss, 0, op.reduction == Reduction::mean ? sum / op.samples : sum);
  }

 private:
  const Kernel& op;
  Host& host;
  int64_t elements = 0, widest_side = 0;
  bool is_plain = true, is_plain_or_transposed = true;

  Launcher(const Kernel& op, Host& host) : op(op), host(host) {
    const auto operands = op.operands();
    for (const Operand* operand : operands.item) {
      if (!operand->data) continue;
      elements += operand->width;
      is_plain &= is_plain_floats(*operand);
      is_plain_or_transposed &= is_plain_floats(*operand) || is_transposed(*operand);
      if (operand->side) widest_side = max(widest_side, operand->width);
    }
  }

  void run() const {
    if (op.is_double) return run_rows<RowGroup<double, AnyRow<double>>>();
    if constexpr (Kernel::kSampleLaneSpan > 0) {
      if (op.span() <= Kernel::kSampleLaneSpan && widest_side <= kWidestSampleLaneSide) {
        return run_sample_lanes();
      }
    }
    if (is_plain) return run_rows<RowGroup<float, PlainRow<float>>>();
    if constexpr (Kernel::kInputs > 0) {
      if (is_plain_or_transposed && op.span() <= kChunkWidth) return run_transposed();
    }
    run_rows<RowGroup<float, AnyRow<float>>>();
  }

  // Reading a transposed matrix by rows would use one number of each cache line.
  void run_transposed() const {
    const size_t row_bytes = scratch_bytes(ceil_div(op.span(), kFloatLanes), 0);
    const auto run_some = [&](int64_t tile, char* scratch) {
      const int64_t first = tile * kFloatLanes;
      const int samples = min<int64_t>(kFloatLanes, op.samples - first);
      Kernel staged = op;
      const auto originals = op.operands(), copies = staged.operands();
      const auto each_matrix = [&](auto visit) {
        auto* rows = reinterpret_cast<float*>(scratch + row_bytes);
        for (size_t i = 0; i < std::size(originals.item); ++i) {
          if (!is_transposed(*originals[i])) continue;
          visit(i, rows);
          rows += kFloatLanes * originals[i]->width;
        }
      };
      each_matrix([&](int i, float* rows) {
        if (i < Kernel::kInputs) copy_transposed(*originals[i], first, samples, rows, false);
      });
      for (int sample = 0; sample < samples; ++sample) {
        each_matrix([&](int i, float* rows) {
          auto& copy = const_cast<Operand&>(*copies[i]);
          copy.data = rows + sample * copy.width;
          copy.sample_stride = 0;
        });
        run_row<RowGroup<float, PlainRow<float>>>(staged, scratch, first + sample, Chunk{});
      }
      each_matrix([&](int i, float* rows) {
        if (i >= Kernel::kInputs) copy_transposed(*originals[i], first, samples, rows, true);
      });
    };
    run_tasks(host, ceil_div(op.samples, kFloatLanes), kFloatLanes * elements * Kernel::kCost,
              row_bytes + kVectorBytes * elements, run_some);
  }

  // Tables are rounded up to whole registers, which a register per entry always covers.
  size_t scratch_bytes(int64_t registers_per_row, int64_t staged) const {
    const Scratch needs = op.scratch();
    return kVectorBytes *
           (needs.stats + 2 * needs.wide_stats + needs.memo_rows * registers_per_row + staged);
  }

  __attribute__((flatten, noinline)) static void run_tile(const Kernel& op, char* scratch,
                                                          int64_t first) {
    SampleGroup group(scratch, first, min<int64_t>(kFloatLanes, op.samples - first));
    op.run(group);
    group.flush();
  }

  void run_sample_lanes() const {
    run_tasks(host, ceil_div(op.samples, kFloatLanes), kFloatLanes * elements * Kernel::kCost,
              scratch_bytes(op.span(), elements),
              [&](int64_t tile, char* scratch) { run_tile(op, scratch, tile * kFloatLanes); });
  }

  template <class Group>
  __attribute__((flatten, noinline)) static void run_row(const Kernel& op, char* scratch,
                                                         int64_t sample, const Chunk& chunk) {
    Group group(scratch, sample, Kernel::kSplit == Split::passes ? chunk : Chunk{});
    op.run(group);
  }

  template <class Group>
  void run_rows() const {
    const size_t bytes = scratch_bytes(ceil_div(op.span(), Group::kLanes), 0);
    const int64_t work = elements * Kernel::kCost;
    const int passes = op.passes();
    if (Kernel::kSplit != Split::passes ||
        op.span() <= (passes == 1 ? kChunkWidth : kWidestWholeRow)) {
      return run_tasks(host, op.samples, work, bytes, [&](int64_t sample, char* scratch) {
        run_row<Group>(op, scratch, sample, Chunk{});
      });
    }
    // At most 256 chunks, since each one adds up all the others' sums.
    const int64_t chunks = min<int64_t>(256, ceil_div(op.span(), kChunkWidth));
    const int64_t width = ceil_div(op.span(), chunks * kFloatLanes) * kFloatLanes;
    const int64_t per_sample = (passes - 1) * chunks * Op::kPartials;
    auto* partials = static_cast<double*>(host.workspace(op.samples * per_sample * sizeof(double)));
    for (int launch = 0; launch < passes; ++launch) {
      run_tasks(host, op.samples * chunks, work / chunks, bytes, [&](int64_t task, char* scratch) {
        const int64_t sample = task / chunks, i = task % chunks;
        run_row<Group>(
            op, scratch, sample,
            {i * width, (i + 1) * width, i, chunks, launch, partials + sample * per_sample});
      });
    }
  }
};

}  // namespace

extern const ConvolutionKernels convolution;
extern const Backend backend;
const Backend backend = make_backend<Launcher>(AllOps{}, false, nullptr, &convolution);

}  // namespace rk::RK_ISA
