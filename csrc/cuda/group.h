// The group that an op runs on under CUDA: a team of threads on one row, or on one chunk of it.
#pragma once

#include "core/per_sample.h"
#include "cuda/rows.h"
#include "cuda/team.h"

namespace rk::cuda {

// How a launch is laid out.
struct Plan {
  int team_size = 1;
  int scratch_bytes = 0;  // For each team.
  int chunks = 1;         // For each row. With several, a team is a whole block.
  int64_t chunk_width = INT64_MAX;
  int launch = 0;
  void* partials = nullptr;      // Real [sample][pass][chunk][Op::kPartials]
  int64_t sample_partials = 0;   // The Reals in one sample's part of `partials`.
  double* losses = nullptr;      // One for each block, or for each sample of split rows.
  unsigned* counters = nullptr;  // One for the grid, then one for each sample of split rows.
};

template <class RowType, Split kSplit>
class Group {
 public:
  using Row = RowType;
  using Real = typename Row::Real;
  static constexpr int kLanes = Row::kLanes;
  using Pack = cuda::Pack<Real, kLanes>;
  using WidePack = cuda::Pack<double, kLanes>;
  using Stat = Real;
  using WideStat = double;
  using Index = int64_t;
  static constexpr bool kGathers = true;
  static constexpr bool kMayRound = !std::is_same_v<Row, FloatRow>;

  template <class T>
  struct Table {
    int offset;
    RK_KERNEL T operator[](int i) const { return Shared::load<T>(offset + i * sizeof(T)); }
    RK_KERNEL void set(int i, T value) const { Shared::store(offset + i * sizeof(T), value); }
  };

  // An exp costs a GPU less than the memory to keep it in.
  struct Memo {};

  // A row is always whole packs, so no lane needs filling.
  struct At {
    using Real = typename Row::Real;
    int64_t first;

    RK_KERNEL Pack load(const Row& row, Real = 0) const { return row.load(first); }
    RK_KERNEL void store(const Row& row, const Pack& x) const { row.store(first, x); }
    RK_KERNEL void prefetch(const Row&, int64_t) const {}
    RK_KERNEL Pack within(const Pack& x, Real) const { return x; }
    RK_KERNEL Pack position() const {
      return Pack::of([&](int i) { return Real(first) + i; });
    }
    RK_KERNEL typename Pack::Mask is(Index index) const {
      const int lane = rk::min<uint64_t>(index - first, kLanes);
      return Pack::Mask::of([&](int i) { return i == lane; });
    }
    RK_KERNEL void remember(Memo, int, const Pack&) const {}
    template <class Recompute>
    RK_KERNEL Pack recall(Memo, int, Recompute recompute) const {
      return recompute();
    }
  };

  RK_KERNEL Group(const Plan& plan, const Team& team, int64_t sample, int chunk, int scratch,
                  double& team_loss)
      : plan(plan),
        team(team),
        sample(sample),
        chunk(chunk),
        scratch(scratch),
        team_loss(team_loss) {}

  // The same threads on a whole row of any width.
  RK_KERNEL Group<AnyRow<Real>, Split::never> side() const {
    return {plan, team, sample, 0, scratch, team_loss};
  }
  RK_KERNEL bool is_split() const { return kSplit != Split::never && plan.chunks > 1; }
  RK_KERNEL bool is_first_chunk() const { return chunk == 0; }

  RK_KERNEL Row read(const Operand& operand) const { return Row::of(operand, sample); }
  RK_KERNEL Row write(const Operand& operand) const { return read(operand); }
  RK_KERNEL Real item(const PerSample& numbers, int64_t i) const {
    return read_number<Real, Global>(numbers, i);
  }
  RK_KERNEL Stat get(const PerSample& numbers) const { return item(numbers, sample); }
  RK_KERNEL void put(const PerSample& numbers, Stat value) const {
    once([&] { write_number<Global>(numbers, sample, value); });
  }
  RK_KERNEL void report(const Op& op, Stat loss) const {
    if (op.reduction == Reduction::none) return put(op.loss, loss);
    // Which block ends a split row varies from run to run, so its loss gets a place of its own.
    once([&] {
      is_split() ? Global::store(plan.losses + sample, double{loss}) : void(team_loss += loss);
    });
  }
  RK_KERNEL Index label(const PerSample& labels, int64_t classes) const {
    const Index index = read_index<Global>(labels, sample);
    RK_ASSERT(index >= 0 && index < classes, "labels must be from 0 to classes - 1");
    return index;
  }
  RK_KERNEL void require(bool condition) const {
    RK_ASSERT(condition, "a tensor of weights, eps or step sizes holds a value out of range");
  }
  RK_KERNEL Stat pick(const Row& row, Index index) const { return row.item(index); }
  RK_KERNEL void save(Saved saved, int slots, int slot, Stat value) const {
    once([&] { Global::store(static_cast<Real*>(saved.data) + sample * slots + slot, value); });
  }
  RK_KERNEL Stat restore(Saved saved, int slots, int slot) const {
    return Global::load(static_cast<const Real*>(saved.data) + sample * slots + slot);
  }

  template <class T>
  RK_KERNEL Table<T> table(int count) {
    const int offset = (scratch + sizeof(T) - 1) / sizeof(T) * sizeof(T);
    scratch = offset + count * sizeof(T);
    return {offset};
  }
  RK_KERNEL Memo memo(int, int64_t) const { return {}; }
  template <class Compute>
  RK_KERNEL void memorise(Memo, int, int64_t, Compute) const {}

  RK_KERNEL void sync() const { team.sync(); }
  template <class Action>
  RK_KERNEL void once(Action action) const {
    if (team.rank == 0) action();
  }
  // Every thread has finished its earlier reads before an action starts, and sees them all after.
  template <class Action>
  RK_KERNEL void share_out(int count, Action action) const {
    sync();
    for (int i = team.rank; i < count; i += team.size) action(i);
    sync();
  }

  template <class Visit>
  RK_KERNEL void each(int64_t width, Visit visit) const {
    const int64_t begin = is_split() ? chunk * plan.chunk_width : 0;
    const int64_t end = is_split() ? rk::min(width, begin + plan.chunk_width) : width;
    RK_NO_UNROLL
    for (int64_t i = begin + team.rank * kLanes; i < end; i += team.size * kLanes) visit(At{i});
  }

  template <int K, class Add>
  RK_KERNEL Values<Stat, K> sums(int64_t width, Add add) const {
    Values<Pack, K> own = {};
    each(width, [&](At at) { add(at, own); });
    Values<Stat, K> result;
    RK_UNROLL
    for (int k = 0; k < K; ++k) result[k] = total(own[k]);
    return result;
  }

  // Sums over the whole row. False means that the other chunks' parts come with the next launch.
  template <int K, class Add>
  RK_KERNEL bool pass(int64_t width, Values<Stat, K>& result, Add add) {
    if (passes_done == plan.launch) {
      result = sums<K>(width, add);
      if (is_split()) publish(result);
      return !is_split();
    }
    result = collect(Values<Stat, K>{});
    RK_UNROLL
    for (int k = 0; k < K; ++k) result[k] = team.sum(result[k]);
    ++passes_done;
    return true;
  }

  template <class Visit>
  RK_KERNEL void finish(int64_t width, Visit visit) const {
    if (passes_done == plan.launch) each(width, visit);
  }

  // True in the row's last chunk to finish, where thread i then holds chunk i's values or
  // `neutral`.
  template <int K>
  RK_KERNEL bool gather(Values<Stat, K>& values, const Values<Stat, K>& neutral) const {
    publish(values);
    if (!team.arrives_last(plan.counters + 1 + sample, plan.chunks)) return false;
    values = collect(neutral);
    return true;
  }

  RK_KERNEL Stat total(Stat x) const { return team.sum(x); }
  template <class T>
  RK_KERNEL T total(const cuda::Pack<T, kLanes>& x) const {
    T sum = x.v[0];
    RK_UNROLL
    for (int i = 1; i < kLanes; ++i) sum += x.v[i];
    return team.sum(sum);
  }
  RK_KERNEL Stat peak(Stat x) const {
    return team.reduce(x, [](Stat a, Stat b) { return rk::max(a, b); });
  }
  RK_KERNEL Stat peak(const Pack& x) const {
    Stat top = x.v[0];
    RK_UNROLL
    for (int i = 1; i < kLanes; ++i) top = rk::max(top, x.v[i]);
    return peak(top);
  }
  static RK_KERNEL bool any(bool condition) { return condition; }
  static RK_KERNEL bool any(const typename Pack::Mask& mask) {
    bool found = false;
    RK_UNROLL
    for (int i = 0; i < kLanes; ++i) found |= mask.v[i];
    return found;
  }
  static RK_KERNEL Pack narrow(const WidePack& x) { return convert<Real>(x); }
  static RK_KERNEL Stat narrow(double x) { return x; }

 private:
  RK_KERNEL Real* partials_of(int which_chunk) const {
    return static_cast<Real*>(plan.partials) + sample * plan.sample_partials +
           (passes_done * plan.chunks + which_chunk) * Op::kPartials;
  }

  template <int K>
  RK_KERNEL void publish(const Values<Stat, K>& values) const {
    static_assert(K <= Op::kPartials);
    once([&] {
      RK_UNROLL
      for (int k = 0; k < K; ++k) Global::store(partials_of(chunk) + k, values[k]);
    });
  }

  template <int K>
  RK_KERNEL Values<Stat, K> collect(Values<Stat, K> values) const {
    if (team.rank < plan.chunks) {
      RK_UNROLL
      for (int k = 0; k < K; ++k) values[k] = Global::load_fresh(partials_of(team.rank) + k);
    }
    return values;
  }

  const Plan& plan;
  const Team team;
  const int64_t sample;
  const int chunk;
  int scratch;
  double& team_loss;
  int passes_done = 0;
};

}  // namespace rk::cuda
