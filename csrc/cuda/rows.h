// Reading and writing one sample's row, a pack at a time.
#pragma once

#include "cuda/pack.h"

namespace rk::cuda {

// Whole words with this alignment make the compiler emit 16-byte loads and stores.
template <int Bytes>
struct alignas(Bytes < 16 ? Bytes : 16) Transfer {
  uint32_t words[Bytes / 4];
};

template <class Real, int Lanes, class Stored>
RK_KERNEL Pack<Real, Lanes> load_pack(const Stored* from) {
  using Raw = Pack<Stored, Lanes>;
  const auto* source = reinterpret_cast<const Transfer<sizeof(Raw)>*>(from);
  return convert<Real>(bit_cast<Raw>(Global::load(source)));
}

template <class Stored, class Real, int Lanes>
RK_KERNEL void store_pack(Stored* to, const Pack<Real, Lanes>& x) {
  using Words = Transfer<sizeof(Stored) * Lanes>;
  Global::store(reinterpret_cast<Words*>(to), bit_cast<Words>(convert<Stored>(x)));
}

// Contiguous, aligned float32.
struct FloatRow {
  using Real = float;
  static constexpr int kLanes = 4;

  float* data;

  static RK_KERNEL FloatRow of(const Operand& operand, int64_t sample) {
    return {static_cast<float*>(operand.data) + sample * operand.sample_stride};
  }
  RK_KERNEL FloatRow from(int64_t offset) const { return {data + offset}; }
  RK_KERNEL Pack<float, 4> load(int64_t i) const { return load_pack<float, 4>(data + i); }
  RK_KERNEL void store(int64_t i, const Pack<float, 4>& x) const { store_pack(data + i, x); }
  RK_KERNEL float item(int64_t i) const { return Global::load(data + i); }
};

// Contiguous and aligned, in any dtype up to float32: 16 bytes of a half type at a time.
struct MixedRow {
  using Real = float;
  static constexpr int kLanes = 8;

  const Operand* operand;
  int64_t start;

  static RK_KERNEL MixedRow of(const Operand& operand, int64_t sample) {
    return {&operand, sample * operand.sample_stride};
  }
  RK_KERNEL MixedRow from(int64_t offset) const { return {operand, start + offset}; }
  RK_KERNEL Pack<float, 8> load(int64_t i) const {
    if (operand->dtype == Dtype::u8) return load_pack<float, 8>(address<uint8_t>(i));
    return at(i, [](auto* from) { return load_pack<float, 8>(from); });
  }
  RK_KERNEL void store(int64_t i, const Pack<float, 8>& x) const {
    if (operand->dtype == Dtype::u8) return store_pack(address<uint8_t>(i), x);
    at(i, [&](auto* to) { store_pack(to, x); });
  }
  RK_KERNEL float item(int64_t i) const {
    return at(i, [](auto* from) { return float(Global::load(from)); });
  }

 private:
  template <class Stored>
  RK_KERNEL Stored* address(int64_t i) const {
    return static_cast<Stored*>(operand->data) + start + i;
  }
  template <class Access>
  RK_KERNEL auto at(int64_t i, Access access) const -> decltype(access(address<float>(i))) {
    if (operand->dtype == Dtype::bf16) return access(address<BFloat16>(i));
    if (operand->dtype == Dtype::f16) return access(address<Float16>(i));
    return access(address<float>(i));
  }
};

// Any dtype, strides and alignment. Neighbouring threads still read neighbouring elements.
template <class RealType>
struct AnyRow {
  using Real = RealType;
  static constexpr int kLanes = 1;

  const Operand* operand;
  int64_t origin;  // Of the sample, in stored elements.
  int64_t start;   // Within the row.

  static RK_KERNEL AnyRow of(const Operand& operand, int64_t sample) {
    return {&operand, sample * operand.sample_stride, 0};
  }
  RK_KERNEL AnyRow from(int64_t offset) const { return {operand, origin, start + offset}; }
  RK_KERNEL Pack<Real, 1> load(int64_t i) const { return item(i); }
  RK_KERNEL Real item(int64_t i) const {
    return is_plain() ? Global::load(plain(i)) : gather(operand, origin, start + i);
  }
  RK_KERNEL void store(int64_t i, const Pack<Real, 1>& x) const {
    if (is_plain()) return Global::store(plain(i), x.v[0]);
    scatter(operand, origin, start + i, x.v[0]);
  }

 private:
  RK_KERNEL bool is_plain() const {
    return operand->dense && operand->dtype == (sizeof(Real) == 4 ? Dtype::f32 : Dtype::f64);
  }
  RK_KERNEL Real* plain(int64_t i) const {
    return static_cast<Real*>(operand->data) + origin + start + i;
  }

  // Out of line, or every load in an op would carry the divisions and five conversions.
  static RK_NOINLINE Real gather(const Operand* operand, int64_t origin, int64_t i) {
    const int64_t offset = origin + (operand->dense ? i : operand->offset_of(i));
    return with_storage(operand->dtype, [&](auto stored) {
      return Real(Global::load(static_cast<const decltype(stored)*>(operand->data) + offset));
    });
  }
  static RK_NOINLINE void scatter(const Operand* operand, int64_t origin, int64_t i, Real x) {
    const int64_t offset = origin + (operand->dense ? i : operand->offset_of(i));
    with_storage(operand->dtype, [&](auto stored) {
      using Stored = decltype(stored);
      Global::store(static_cast<Stored*>(operand->data) + offset, Stored(x));
    });
  }
};

}  // namespace rk::cuda
