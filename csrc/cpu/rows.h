// Reading and writing one sample's row, a register at a time.
#pragma once

#include "cpu/pack.h"

namespace rk::RK_ISA {

RK_INLINE bool is_plain_floats(const Operand& operand) {
  return operand.dense && operand.dtype == Dtype::f32;
}

// Contiguous and already in the working precision.
template <class Real>
struct PlainRow {
  Real* data;

  static RK_INLINE PlainRow of(const Operand& operand, int64_t sample) {
    return {static_cast<Real*>(operand.data) + sample * operand.sample_stride};
  }
  RK_INLINE PlainRow from(int64_t offset) const { return {data + offset}; }
  RK_INLINE Pack<Real> load(int64_t i, int count) const {
    return Pack<Real>::load(data + i, count);
  }
  RK_INLINE void store(int64_t i, int count, Pack<Real> x) const { x.store(data + i, count); }
  RK_INLINE Real item(int64_t i) const { return data[i]; }
  RK_INLINE void prefetch(int64_t i) const { __builtin_prefetch(data + i, 0, 2); }
};

template <class Real, class Stored>
RK_INLINE Pack<Real> decode(const Stored* from) {
  constexpr bool single = sizeof(Real) == 4;
  using Raw = Values<Stored, Pack<Real>::kLanes>;
  Raw raw;
  __builtin_memcpy(&raw, from, sizeof(raw));
  if constexpr (single && std::is_same_v<Stored, BFloat16>) {
    return from_bfloat16(bit_cast<Shorts>(raw));
  } else if constexpr (single && std::is_same_v<Stored, Float16>) {
    return from_float16(bit_cast<Shorts>(raw));
  } else {
    Values<Real, Pack<Real>::kLanes> lanes;
    for (int i = 0; i < Pack<Real>::kLanes; ++i) lanes[i] = raw[i];
    return bit_cast<Pack<Real>>(lanes);
  }
}

template <class Real, class Stored>
RK_INLINE void encode(Stored* to, Pack<Real> x) {
  constexpr bool single = sizeof(Real) == 4;
  using Raw = Values<Stored, Pack<Real>::kLanes>;
  Raw raw;
  if constexpr (single && std::is_same_v<Stored, BFloat16>) {
    raw = bit_cast<Raw>(to_bfloat16(x.v));
  } else if constexpr (single && std::is_same_v<Stored, Float16>) {
    raw = bit_cast<Raw>(to_float16(x.v));
  } else {
    for (int i = 0; i < Pack<Real>::kLanes; ++i) raw[i] = Stored(x.v[i]);
  }
  __builtin_memcpy(to, &raw, sizeof(raw));
}

// The nearest value of a half type.
template <class Real>
RK_INLINE Pack<Real> round_to(Dtype dtype, Pack<Real> x) {
  const auto through = [&](auto stored) {
    decltype(stored) raw[Pack<Real>::kLanes];
    encode(raw, x);
    return decode<Real>(raw);
  };
  if constexpr (sizeof(Real) == 4) {
    if (dtype == Dtype::bf16) return Floats(bfloat16_bits(x.v) << 16);
  }
  return dtype == Dtype::bf16 ? through(BFloat16{}) : through(Float16{});
}

// Any dtype and any strides. Whole registers within the contiguous run at its start, which for the
// usual layouts is all that an op reads, need no call and no division.
template <class Real>
struct AnyRow {
  static constexpr int kLanes = Pack<Real>::kLanes;

  const Operand* operand;
  int64_t origin;  // Of the sample, in stored elements.
  int64_t start;   // Within the row.
  int64_t run_origin, run_length;
  // The last stretch of one repeated value that was read, as in a bound for each channel.
  mutable int64_t flat_begin = 0, flat_end = 0;
  mutable Real flat_value = 0;

  static RK_INLINE AnyRow of(const Operand& operand, int64_t sample) {
    return AnyRow{&operand, sample * operand.sample_stride, 0, 0, 0}.from(0);
  }
  RK_INLINE AnyRow from(int64_t offset) const {
    const int64_t first = start + offset;
    if (operand->dense) return {operand, origin, first, origin + first, INT64_MAX};
    if (operand->strides[0] != 1) return {operand, origin, first, 0, 0};
    const int64_t length = operand->sizes[0] - first % operand->sizes[0];
    return {operand, origin, first, origin + operand->offset_of(first), length};
  }

  RK_INLINE Pack<Real> load(int64_t i, int count) const {
    if (is_in_run(i, count)) {
      if (operand->dtype == kWorking) return Pack<Real>::load(in_run<Real>(i), count);
      if (kSingle && count == kLanes && operand->dtype == Dtype::bf16) {
        return decode<Real>(in_run<BFloat16>(i));
      }
#ifdef __F16C__
      if (kSingle && count == kLanes && operand->dtype == Dtype::f16) {
        return decode<Real>(in_run<Float16>(i));
      }
#endif
    }
    if (count == kLanes && operand->rank > 0 && operand->strides[0] == 0) {
      if (i < flat_begin || i >= flat_end) {
        flat_begin = i - (start + i) % operand->sizes[0];
        flat_end = flat_begin + operand->sizes[0];
        flat_value = item(i);
      }
      if (i + kLanes <= flat_end) return flat_value;
    }
    return gather(operand, origin, start + i, count);
  }

  RK_INLINE void store(int64_t i, int count, Pack<Real> x) const {
    if (is_in_run(i, count)) {
      if (operand->dtype == kWorking) return x.store(in_run<Real>(i), count);
      if (kSingle && count == kLanes && operand->dtype == Dtype::bf16) {
        return encode(in_run<BFloat16>(i), x);
      }
    }
    scatter(operand, origin, start + i, count, x);
  }

  RK_INLINE Real item(int64_t i) const { return gather(operand, origin, start + i, 1).v[0]; }
  RK_INLINE void prefetch(int64_t) const {}

 private:
  static constexpr bool kSingle = sizeof(Real) == 4;
  static constexpr Dtype kWorking = kSingle ? Dtype::f32 : Dtype::f64;

  RK_INLINE bool is_in_run(int64_t i, int count) const { return i + count <= run_length; }
  template <class Stored>
  RK_INLINE Stored* in_run(int64_t i) const {
    return static_cast<Stored*>(operand->data) + run_origin + i;
  }

  // Calls `visit(lane, offset, length, stride)` for each run along the innermost dimension.
  template <class Visit>
  static RK_INLINE void runs(const Operand& operand, int64_t first, int count, Visit visit) {
    if (operand.dense) return visit(0, first, count, 1);
    if (operand.rank == 1) return visit(0, first * operand.strides[0], count, operand.strides[0]);
    int64_t position = first % operand.sizes[0];
    for (int lane = 0; lane < count; position = 0) {
      const int length = rk::min<int64_t>(count - lane, operand.sizes[0] - position);
      visit(lane, operand.offset_of(first + lane), length, operand.strides[0]);
      lane += length;
    }
  }

  __attribute__((noinline)) static Pack<Real> gather(const Operand* operand, int64_t origin,
                                                     int64_t first, int count) {
    if (operand->rank == 1 && operand->dtype == kWorking && count == kLanes) {
      // A transposed matrix. Lanes that went through memory would stall the load of the register.
      const Real* data = static_cast<const Real*>(operand->data) + origin;
      Vector<Real> lanes;
      RK_UNROLL
      for (int i = 0; i < kLanes; ++i) lanes[i] = data[(first + i) * operand->strides[0]];
      return lanes;
    }
    return with_storage(operand->dtype, [&](auto stored) {
      const auto* data = static_cast<const decltype(stored)*>(operand->data) + origin;
      decltype(stored) raw[kLanes] = {};
      const auto* source = raw + 0;
      runs(*operand, first, count, [&](int lane, int64_t offset, int length, int64_t stride) {
        if (length == kLanes && stride == 1) {
          source = data + offset;
        } else if (length == kLanes && stride == 0) {
          for (auto& each : raw) each = data[offset];
        } else {
          for (int i = 0; i < length; ++i) raw[lane + i] = data[offset + i * stride];
        }
      });
      return decode<Real>(source);
    });
  }

  __attribute__((noinline)) static void scatter(const Operand* operand, int64_t origin,
                                                int64_t first, int count, Pack<Real> x) {
    with_storage(operand->dtype, [&](auto stored) {
      auto* data = static_cast<decltype(stored)*>(operand->data) + origin;
      if (operand->dense && count == kLanes) return encode(data + first, x);
      decltype(stored) raw[kLanes];
      encode(raw, x);
      runs(*operand, first, count, [&](int lane, int64_t offset, int length, int64_t stride) {
        for (int i = 0; i < length; ++i) data[offset + i * stride] = raw[lane + i];
      });
    });
  }
};

}  // namespace rk::RK_ISA
