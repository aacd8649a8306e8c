// The one kernel that runs every op, then its launcher. The geometry depends on the length of a row
// and not on the batch or the card, so neither changes a sample's result.
#include "core/backend.h"
#include "cuda/group.h"

namespace rk::cuda {

// The last block to finish adds up all the losses in a fixed order, so one launch is enough.
RK_KERNEL void reduce_losses(const Op& op, const Plan& plan, double team_loss) {
  const Team block(block_size());
  const bool per_sample = plan.chunks > 1;
  double sum = block.sum(team_loss);
  if (per_sample || grid_size() > 1) {
    if (!per_sample && block.rank == 0) Global::store(plan.losses + block_index(), sum);
    if (!block.arrives_last(plan.counters, grid_size())) return;
    sum = 0;
    for (int64_t i = block.rank; i < (per_sample ? op.samples : grid_size()); i += block.size) {
      sum += Global::load_fresh(plan.losses + i);
    }
    sum = block.sum(sum);
  }
  if (block.rank != 0) return;
  write_number<Global>(op.loss, 0, op.reduction == Reduction::mean ? sum / op.samples : sum);
}

template <class Kernel, class Row>
RK_GLOBAL void run_rows(RK_PARAMETER Kernel op, RK_PARAMETER Plan plan) {
  const Team team(plan.team_size);
  const int teams = block_size() / team.size, own = thread_index() / team.size;
  const int chunks = Kernel::kSplit == Split::never ? 1 : plan.chunks;
  double team_loss = 0;
  for (int64_t task = int64_t{block_index()} * teams + own; task < op.samples * chunks;
       task += int64_t{grid_size()} * teams) {
    const int64_t sample = chunks == 1 ? task : task / chunks;
    Group<Row, Kernel::kSplit> group(plan, team, sample, task - sample * chunks,
                                     kExchangeBytes + own * plan.scratch_bytes, team_loss);
    op.run(group);
    if (plan.scratch_bytes) team.sync();  // The next sample overwrites the scratch memory.
  }
  if (op.reduction != Reduction::none) reduce_losses(op, plan, team_loss);
}

// Several blocks for every multiprocessor of the largest cards; blocks loop over what is left.
constexpr int kMaxBlocks = 8192;
constexpr int kThreadsOfSmallTeams = 128;
constexpr int kMaxSharedBytes = 48 * 1024;  // What a launch gets without asking for more.
constexpr int64_t kPacksPerChunk = 4 * kMaxThreads;

template <class Kernel>
class Launcher {
 public:
  static void launch(const Op& arguments, Host& host) {
    const auto& op = static_cast<const Kernel&>(arguments);
    if (op.samples == 0 && op.reduction == Reduction::none) return;
    if (op.is_double) return run<AnyRow<double>>(op, host);
    if (fits(op, FloatRow::kLanes, true)) return run<FloatRow>(op, host);
    if (fits(op, MixedRow::kLanes, false)) return run<MixedRow>(op, host);
    run<AnyRow<float>>(op, host);
  }

 private:
  // Whether every row is whole, aligned packs.
  static bool fits(const Kernel& op, int lanes, bool needs_float) {
    const auto operands = op.operands();
    for (const Operand* operand : operands.item) {
      if (!operand->data || operand->side) continue;
      const int alignment = min(16, lanes * size_of(operand->dtype));
      if (!operand->dense || operand->sample_stride % lanes != 0 ||
          reinterpret_cast<uintptr_t>(operand->data) % alignment != 0 ||
          operand->dtype == Dtype::f64 || (needs_float && operand->dtype != Dtype::f32)) {
        return false;
      }
    }
    return op.span() % lanes == 0;
  }

  template <class Row>
  static Plan plan_for(const Kernel& op) {
    Plan plan;
    const Scratch needs = op.scratch();
    // Floats count as doubles, which leaves room to align the tables.
    plan.scratch_bytes = (needs.stats + needs.wide_stats) * sizeof(double);

    // About two packs a thread within a warp; beyond that, a block pays for its barriers.
    int64_t packs = op.span() / Row::kLanes;
    const auto operands = op.operands();
    for (const Operand* operand : operands.item) {
      if (operand->data && operand->side) packs = max(packs, min(operand->width, kPacksPerChunk));
    }
    const auto shared_bytes = [&] {
      return kExchangeBytes + kThreadsOfSmallTeams / plan.team_size * plan.scratch_bytes;
    };
    while (plan.team_size < kWarpSize &&
           (2 * plan.team_size < packs || shared_bytes() > kMaxSharedBytes)) {
      plan.team_size *= 2;
    }
    if (packs > 4 * kWarpSize || shared_bytes() > kMaxSharedBytes) {
      plan.team_size = packs > 4 * kThreadsOfSmallTeams ? kMaxThreads : kThreadsOfSmallTeams;
    }

    // Chunks that exchange sums cost more, and are at most as many as the threads that collect
    // them.
    const bool exchanges = Kernel::kSplit == Split::merge || op.passes() > 1;
    if (Kernel::kSplit != Split::never && packs > (exchanges ? 4 : 1) * kPacksPerChunk) {
      const int64_t fewest_packs = ceil_div(packs, exchanges ? kMaxThreads : kMaxBlocks);
      const int64_t chunk_packs = ceil_div(fewest_packs, kPacksPerChunk) * kPacksPerChunk;
      plan.chunks = ceil_div(packs, chunk_packs);
      plan.chunk_width = chunk_packs * Row::kLanes;
      const int rounds = Kernel::kSplit == Split::merge ? 1 : op.passes() - 1;
      plan.sample_partials = int64_t{rounds} * plan.chunks * Op::kPartials;
    }
    return plan;
  }

  template <class Row>
  static void run(const Kernel& op, Host& host) {
    Plan plan = plan_for<Row>(op);
    const int threads = max(plan.team_size, kThreadsOfSmallTeams), teams = threads / plan.team_size;
    const int blocks = clamp<int64_t>(ceil_div(op.samples * plan.chunks, teams), 1, kMaxBlocks);
    const bool is_split = plan.chunks > 1;
    const bool reduces = op.reduction != Reduction::none && (is_split || blocks > 1);
    const int64_t losses = !reduces ? 0 : is_split ? op.samples : blocks;
    const int64_t partials = op.samples * plan.sample_partials;
    const int64_t counters = is_split && Kernel::kSplit == Split::merge ? 1 + op.samples : reduces;

    void* stream = host.stream();
    if (losses + partials + counters > 0) {
      plan.losses = static_cast<double*>(
          host.workspace((losses + partials) * sizeof(double) + counters * sizeof(unsigned)));
      plan.partials = plan.losses + losses;
      plan.counters = reinterpret_cast<unsigned*>(plan.losses + losses + partials);
      // Counters that outlived the call would be shared by streams and by replays of a graph.
      if (counters > 0) clear(plan.counters, counters * sizeof(unsigned), stream);
    }
    for (; plan.launch < (is_split ? op.passes() : 1); ++plan.launch) {
      cuda::launch(run_rows<Kernel, Row>, blocks, threads,
                   kExchangeBytes + teams * plan.scratch_bytes, stream, op, plan);
    }
  }
};

}  // namespace rk::cuda

extern "C" __attribute__((visibility("default"))) const rk::Backend* rk_cuda_backend() {
  static const rk::Backend backend = rk::make_backend<rk::cuda::Launcher>(rk::AllOps{}, true);
  return &backend;
}
