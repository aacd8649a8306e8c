// The CPU's two kinds of group: a row spread over the SIMD lanes, or one sample in each lane.
#pragma once

#include "core/per_sample.h"
#include "cpu/rows.h"

namespace rk::RK_ISA {

// A distinct type per instruction set, which keeps the shared templates apart in the linker.
struct Memory : HostMemory {};

// What both kinds share: one thread runs the group, so nothing needs to be synchronised.
template <class RealType>
class SerialGroup {
 public:
  using Real = RealType;
  using Pack = RK_ISA::Pack<Real>;
  using WidePack = decltype(widen(Pack()));
  static constexpr bool kGathers = false;

  template <class T>
  struct Table {
    T* data;
    RK_INLINE const T& operator[](int64_t i) const { return data[i]; }
    RK_INLINE void set(int i, const T& value) const { data[i] = value; }
  };

  struct Memo {
    Pack* data;
    int64_t row_length;
  };

  struct Cursor {
    using Real = RealType;
    int64_t slot;
    RK_INLINE void remember(const Memo& memo, int row, Pack x) const {
      memo.data[row * memo.row_length + slot] = x;
    }
    template <class Recompute>
    RK_INLINE Pack recall(const Memo& memo, int row, Recompute) const {
      return memo.data[row * memo.row_length + slot];
    }
  };

  RK_INLINE explicit SerialGroup(char* scratch) : scratch(scratch) {}

  template <class T>
  RK_INLINE Table<T> table(int64_t count) {
    T* data = reinterpret_cast<T*>(scratch);
    scratch += ceil_div(count * sizeof(T), kVectorBytes) * kVectorBytes;
    return {data};
  }

  template <class Action>
  RK_INLINE void once(Action action) const {
    action();
  }
  template <class Action>
  RK_INLINE void share_out(int count, Action action) const {
    for (int i = 0; i < count; ++i) action(i);
  }
  RK_INLINE void sync() const {}
  RK_INLINE void require(bool) const {}  // The bindings have checked the values.
  RK_INLINE Real item(const PerSample& numbers, int64_t i) const {
    return read_number<Real, Memory>(numbers, i);
  }
  static RK_INLINE bool any(bool condition) { return condition; }
  static RK_INLINE bool any(typename Pack::Mask mask) { return any_lane(Words(mask)); }
  static RK_INLINE Pack narrow(const WidePack& x) { return narrowed(x); }

 private:
  char* scratch;
};

// The part of a row that one task works on, and the sums that the row's chunks exchange.
struct Chunk {
  int64_t begin = 0, end = INT64_MAX;
  int64_t index = 0, count = 1;
  int launch = 0;
  double* partials = nullptr;  // [pass][chunk][Op::kPartials], for this sample
};

template <class Real, class RowType>
class RowGroup : public SerialGroup<Real> {
  using Base = SerialGroup<Real>;

 public:
  using typename Base::Memo;
  using typename Base::Pack;
  using Stat = Real;
  using WideStat = double;
  using Index = int64_t;
  using Row = RowType;
  static constexpr int kLanes = Pack::kLanes;
  static constexpr bool kMayRound = !std::is_same_v<Row, PlainRow<Real>>;

  template <bool Full>
  struct At : Base::Cursor {
    using Integer = typename Pack::Integer;
    int64_t first;
    int remaining;

    RK_INLINE int count() const { return Full ? kLanes : remaining; }
    RK_INLINE Pack load(const Row& row) const { return row.load(first, count()); }
    RK_INLINE Pack load(const Row& row, Real fill) const { return within(load(row), fill); }
    RK_INLINE void store(const Row& row, Pack x) const { row.store(first, count(), x); }
    // Fetches a later row while this one keeps the processor busy.
    RK_INLINE void prefetch(const Row& row, int64_t ahead) const { row.prefetch(first + ahead); }
    RK_INLINE Pack within(Pack x, Real fill) const {
      return Full ? x : select(lane_numbers<typename Pack::Mask>() < remaining, x, Pack(fill));
    }
    RK_INLINE Pack position() const { return Pack(lane_numbers<Vector<Real>>()) + Real(first); }
    RK_INLINE typename Pack::Mask is(Index index) const {
      return lane_numbers<typename Pack::Mask>() ==
             Integer(rk::min<uint64_t>(index - first, kLanes));
    }
  };

  RK_INLINE RowGroup(char* scratch, int64_t sample, const Chunk& chunk)
      : Base(scratch), sample(sample), chunk(chunk) {}

  RK_INLINE RowGroup side() const { return RowGroup(nullptr, sample, Chunk{}); }
  RK_INLINE bool is_first_chunk() const { return chunk.index == 0; }

  RK_INLINE Row read(const Operand& operand) const { return Row::of(operand, sample); }
  RK_INLINE Row write(const Operand& operand) const { return read(operand); }
  RK_INLINE Stat get(const PerSample& numbers) const { return this->item(numbers, sample); }
  RK_INLINE void put(const PerSample& numbers, Stat value) const {
    write_number<Memory>(numbers, sample, value);
  }
  RK_INLINE void report(const Op& op, Stat loss) const { put(op.loss, loss); }
  RK_INLINE Index label(const PerSample& labels, int64_t) const {
    return read_index<Memory>(labels, sample);
  }
  RK_INLINE Stat pick(const Row& row, Index index) const { return row.item(index); }
  RK_INLINE void save(Saved saved, int slots, int slot, Stat value) const {
    static_cast<Real*>(saved.data)[sample * slots + slot] = value;
  }
  RK_INLINE Stat restore(Saved saved, int slots, int slot) const {
    return static_cast<const Real*>(saved.data)[sample * slots + slot];
  }

  RK_INLINE Memo memo(int rows, int64_t width) {
    const int64_t length = ceil_div(width, kLanes);
    return {this->template table<Pack>(rows * length).data, length};
  }
  template <class Compute>
  RK_INLINE void memorise(const Memo& memo, int row, int64_t width, Compute compute) const {
    each(width, [&](auto at) { at.remember(memo, row, compute(at)); });
  }

  template <class Visit>
  RK_INLINE void each(int64_t width, Visit visit) const {
    sweep(chunk.begin, rk::min(width, chunk.end), visit);
  }

  // Short runs are added in the working precision and their totals in float64, so the error does
  // not grow with the length of the row.
  template <int K, class Add>
  RK_INLINE Values<Stat, K> sums(int64_t width, Add add) const {
    constexpr int64_t kRun = 32 * kLanes;
    const int64_t end = rk::min(width, chunk.end);
    Values<Pack, K> run;
    Values<typename Base::WidePack, K> wide;
    Values<Stat, K> result;
    RK_UNROLL
    for (int k = 0; k < K; ++k) wide[k] = 0.0;
    for (int64_t first = chunk.begin;; first += kRun) {
      RK_UNROLL
      for (int k = 0; k < K; ++k) run[k] = Real(0);
      sweep(first, rk::min(first + kRun, end), [&](auto at) { add(at, run); });
      if (end - chunk.begin <= kRun) break;
      RK_UNROLL
      for (int k = 0; k < K; ++k) wide[k] += widen(run[k]);
      if (first + kRun >= end) {
        RK_UNROLL
        for (int k = 0; k < K; ++k) result[k] = total(wide[k]);
        return result;
      }
    }
    RK_UNROLL
    for (int k = 0; k < K; ++k) result[k] = total(run[k]);
    return result;
  }

  // Sums over the whole row. False means that the other chunks' parts come with the next launch.
  template <int K, class Add>
  RK_INLINE bool pass(int64_t width, Values<Stat, K>& result, Add add) {
    double* partials = chunk.partials + passes_done * chunk.count * Op::kPartials;
    if (chunk.count == 1 || passes_done == chunk.launch) {
      result = sums<K>(width, add);
      if (chunk.count == 1) return true;
      for (int k = 0; k < K; ++k) partials[chunk.index * Op::kPartials + k] = result[k];
      return false;
    }
    for (int k = 0; k < K; ++k) {
      double sum = 0;
      for (int64_t i = 0; i < chunk.count; ++i) sum += partials[i * Op::kPartials + k];
      result[k] = sum;
    }
    ++passes_done;
    return true;
  }

  template <class Visit>
  RK_INLINE void finish(int64_t width, Visit visit) const {
    if (passes_done == chunk.launch) each(width, visit);
  }

  template <class T>
  static RK_INLINE T total(RK_ISA::Pack<T> x) {
    return fold(x, [](auto a, auto b) { return a + b; });
  }
  static RK_INLINE double total(const WideFloats& x) { return total(x.low + x.high); }
  static RK_INLINE Stat peak(Pack x) {
    return fold(x, [](Pack a, Pack b) { return max(a, b); });
  }
  using Base::narrow;
  static RK_INLINE Stat narrow(double x) { return x; }

 private:
  template <class Visit>
  static RK_INLINE void sweep(int64_t begin, int64_t end, Visit visit) {
    int64_t i = begin, slot = begin / kLanes;
    for (; i + kLanes <= end; i += kLanes, ++slot) visit(At<true>{{slot}, i, kLanes});
    if (i < end) visit(At<false>{{slot}, i, int(end - i) & (kLanes - 1)});
  }

  const int64_t sample;
  const Chunk chunk;
  int passes_done = 0;
};

// Rows are transposed into scratch memory, so a reduction over a row is a plain vertical operation
// and the small matrix algebra runs for a register of samples at once.
class SampleGroup : public SerialGroup<float> {
 public:
  using Stat = Pack;
  using WideStat = WidePack;
  using Index = Words;
  static constexpr int kLanes = kFloatLanes;

  struct Row {
    Pack* data;
    // Memory that a transposition will soon touch. A tile of contiguous samples is as long as its
    // staged rows, so a sweep over those can prefetch all of it.
    const Pack* upcoming;
    RK_INLINE Row from(int64_t offset) const { return {data + offset, upcoming + offset}; }
  };

  struct At : Cursor {
    RK_INLINE Pack load(const Row& row, float = 0) const { return row.data[slot]; }
    RK_INLINE void store(const Row& row, Pack x) const { row.data[slot] = x; }
    RK_INLINE void prefetch(const Row& row, int64_t) const {
      __builtin_prefetch(row.upcoming + slot, 0, 2);
    }
    RK_INLINE Pack within(Pack x, float) const { return x; }
    RK_INLINE Pack::Mask is(const Index& index) const { return index == int32_t(slot); }
    RK_INLINE Pack position() const { return float(slot); }
  };

  RK_INLINE SampleGroup(char* scratch, int64_t first, int count)
      : SerialGroup(scratch), first(first), count(count) {}

  RK_INLINE SampleGroup& side() { return *this; }
  RK_INLINE bool is_first_chunk() const { return true; }

  RK_INLINE Row read(const Operand& operand) {
    const Row row = stage(operand, first + kLanes);
    if (is_plain_floats(operand)) {
      transpose_in<PlainRow<float>>(operand, row);
    } else {
      transpose_in<AnyRow<float>>(operand, row);
    }
    return row;
  }

  RK_INLINE Row write(const Operand& operand) {
    if (!operand.data) return {};
    outputs[output_count] = {&operand, stage(operand, first)};
    return outputs[output_count++].row;
  }

  RK_INLINE void flush() const {
    for (int i = 0; i < output_count; ++i) {
      if (is_plain_floats(*outputs[i].operand)) {
        transpose_out<PlainRow<float>>(*outputs[i].operand, outputs[i].row);
      } else {
        transpose_out<AnyRow<float>>(*outputs[i].operand, outputs[i].row);
      }
    }
  }

  RK_INLINE Stat get(const PerSample& numbers) const {
    if (numbers.stride == 0) return item(numbers, 0);
    return collect<Floats>([&](int lane) { return item(numbers, sample(lane)); });
  }
  RK_INLINE void put(const PerSample& numbers, Stat value) const {
    for (int lane = 0; lane < count; ++lane) {
      write_number<Memory>(numbers, first + lane, value.v[lane]);
    }
  }
  RK_INLINE void report(const Op& op, Stat loss) const { put(op.loss, loss); }
  RK_INLINE Index label(const PerSample& labels, int64_t) const {
    return collect<Words>([&](int lane) { return read_index<Memory>(labels, sample(lane)); });
  }
  RK_INLINE Stat pick(const Row& row, const Index& index) const {
    return collect<Floats>([&](int lane) { return row.data[index[lane]].v[lane]; });
  }
  RK_INLINE void save(Saved saved, int slots, int slot, Stat value) const {
    float* data = static_cast<float*>(saved.data) + slot;
    for (int lane = 0; lane < count; ++lane) data[(first + lane) * slots] = value.v[lane];
  }
  RK_INLINE Stat restore(Saved saved, int slots, int slot) const {
    const float* data = static_cast<const float*>(saved.data) + slot;
    return collect<Floats>([&](int lane) { return data[sample(lane) * slots]; });
  }

  RK_INLINE Memo memo(int rows, int64_t width) { return {table<Pack>(rows * width).data, width}; }
  template <class Compute>
  RK_INLINE void memorise(const Memo& memo, int row, int64_t width, Compute compute) const {
    each(width, [&](At at) { at.remember(memo, row, compute(at)); });
  }

  template <class Visit>
  RK_INLINE void each(int64_t width, Visit visit) const {
    for (int64_t i = 0; i < width; ++i) visit(At{{i}});
  }
  template <class Visit>
  RK_INLINE void finish(int64_t width, Visit visit) const {
    each(width, visit);
  }
  template <int K, class Add>
  RK_INLINE Values<Stat, K> sums(int64_t width, Add add) const {
    Values<Stat, K> result = {};
    each(width, [&](At at) { add(at, result); });
    return result;
  }
  template <class T>
  static RK_INLINE T total(const T& x) {
    return x;
  }
  static RK_INLINE Stat peak(Pack x) { return x; }

 private:
  // Spare lanes repeat the last sample, so they read valid memory.
  RK_INLINE int64_t sample(int lane) const { return first + rk::min(lane, count - 1); }
  RK_INLINE Row stage(const Operand& operand, int64_t upcoming_sample) {
    const int64_t offset = upcoming_sample * operand.sample_stride * size_of(operand.dtype);
    return {table<Pack>(operand.width).data,
            reinterpret_cast<const Pack*>(static_cast<char*>(operand.data) + offset)};
  }

  template <class V, class Lane>
  static RK_INLINE V collect(Lane value_of) {
    V lanes{};
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = value_of(lane);
    return lanes;
  }

  template <class Source>
  __attribute__((noinline)) void transpose_in(const Operand& operand, Row row) const {
    for (int64_t column = 0; column < operand.width; column += kLanes) {
      const int columns = rk::min<int64_t>(kLanes, operand.width - column);
      Square square;
      RK_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        square[lane] = Source::of(operand, sample(lane)).load(column, columns);
      }
      transpose(square);
      RK_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (i < columns) row.data[column + i] = square[i];
      }
    }
  }

  template <class Target>
  __attribute__((noinline)) void transpose_out(const Operand& operand, Row row) const {
    for (int64_t column = 0; column < operand.width; column += kLanes) {
      const int columns = rk::min<int64_t>(kLanes, operand.width - column);
      Square square;
      RK_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = row.data[column + rk::min(i, columns - 1)];
      transpose(square);
      RK_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        if (lane < count) Target::of(operand, first + lane).store(column, columns, square[lane]);
      }
    }
  }

  const int64_t first;
  const int count;
  struct Output {
    const Operand* operand;
    Row row;
  } outputs[3];
  int output_count = 0;
};

}  // namespace rk::RK_ISA
