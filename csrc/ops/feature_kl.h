// beta KL(softmax(f / T) || softmax(r / T)), plus the cross-entropy of `logits` where given: that
// is the information bottleneck loss. Forward saves a few numbers per sample, and backward
// recomputes the softmaxes from them.
#pragma once

#include "ops/softmax.h"

namespace rk {

struct KlArguments : Op {
  static constexpr int kSampleLaneSpan = 32;
  static constexpr int kCost = 2;
  static constexpr int kInputs = 3;

  enum Slot {
    kFeaturePeak,
    kReferencePeak,
    kFeatureSum,
    kReferenceSum,
    kGapSum,  // sum of exp(a) (a - b), for a = (f - its peak) / T and b likewise from r
    kOtherPeak,
    kOtherScale,
    kOtherMass,
    kSlots
  };

  Operand features, reference, logits;
  PerSample labels;
  Saved saved;
  double inverse_temperature = 1, beta = 1;

  RK_INLINE int64_t span() const { return features.width; }

 protected:
  // weight * gap, where a masked feature adds nothing although its gap is not finite.
  template <class Real, class T>
  static RK_KERNEL T weighted(const T& weight, const T& gap) {
    const T infinity = Limits<Real>::infinity;
    return select(weight == Real(0), select(gap == infinity, infinity, weight), weight * gap);
  }
};

struct FeatureKl : KlArguments {
  static constexpr Split kSplit = Split::merge;

  RK_INLINE Values<const Operand*, 3> operands() const { return {&features, &reference, &logits}; }

  template <class G>
  RK_KERNEL void run(G& g) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    using Stat = typename G::Stat;
    const auto f = g.read(features), r = g.read(reference);
    const Real cool = inverse_temperature;

    Pack f_peaks = -Limits<Real>::largest, r_peaks = f_peaks;
    g.each(span(), [&](auto at) {
      f_peaks = max(f_peaks, load_logits(at, f));
      r_peaks = max(r_peaks, load_logits(at, r));
    });
    const Stat f_peak = g.peak(f_peaks), r_peak = g.peak(r_peaks);
    const auto sums = g.template sums<3>(span(), [&](auto at, auto& sums) {
      const Pack a = (load_logits(at, f) - f_peak) * cool, b = (load_logits(at, r) - r_peak) * cool;
      at.prefetch(f, span());
      at.prefetch(r, span());
      const Pack weight = exp(a);
      sums[0] += weight;
      sums[1] += exp(b);
      sums[2] += weighted<Real>(weight, a - b);
    });
    Values<Stat, 5> row = {f_peak, r_peak, sums[0], sums[1], sums[2]};
    if constexpr (G::kGathers) {
      if (g.is_split() && !merge_chunks(g, row)) return;
    }
    RK_UNROLL
    for (int slot = 0; slot <= kGapSum; ++slot) g.save(saved, kSlots, slot, row[slot]);

    const Stat kl = row[kGapSum] / row[kFeatureSum] + log(row[kReferenceSum] / row[kFeatureSum]);
    // Without weight, an infinite KL must vanish, but a NaN must still show.
    Stat loss = Real(beta) * clamp(kl, Stat(Real(0)), Stat(beta != 0 ? Limits<Real>::infinity : 1));
    Values<Stat, 3> classifier = {};
    if (logits.data) {
      auto&& side = g.side();
      const LabelledSoftmax<std::decay_t<decltype(side)>> softmax(
          side, side.read(logits), logits.width, side.label(labels, logits.width),
          [](auto, auto) {});
      classifier = {softmax.other_peak, softmax.other_scale, softmax.other_mass};
      loss += softmax.cross_entropy;
    }
    RK_UNROLL
    for (int i = 0; i < 3; ++i) g.save(saved, kSlots, kOtherPeak + i, classifier[i]);
    g.report(*this, loss);
  }

 private:
  // The last chunk to arrive moves every chunk's sums to the common peaks, one chunk a lane.
  template <class G, class Real>
  RK_KERNEL bool merge_chunks(G& g, Values<Real, 5>& row) const {
    const Real lowest = -Limits<Real>::largest, cool = inverse_temperature;
    if (!g.gather(row, {lowest, lowest, 0, 0, 0})) return false;
    const Real f_peak = g.peak(row[kFeaturePeak]), r_peak = g.peak(row[kReferencePeak]);
    const Real a = (row[kFeaturePeak] - f_peak) * cool, b = (row[kReferencePeak] - r_peak) * cool;
    const Real f_sum = row[kFeatureSum] * exp(a);
    row = {f_peak, r_peak, g.total(f_sum), g.total(row[kReferenceSum] * exp(b)),
           g.total(weighted<Real>(exp(a), row[kGapSum]) + (f_sum > 0 ? f_sum * (a - b) : 0))};
    return true;
  }
};

struct FeatureKlBackward : KlArguments {
  static constexpr Split kSplit = Split::passes;

  Operand features_gradient, reference_gradient, logits_gradient;  // Each is optional.
  PerSample upstream;

  RK_INLINE Values<const Operand*, 6> operands() const {
    return {&features,          &reference,          &logits,
            &features_gradient, &reference_gradient, &logits_gradient};
  }

  template <class G>
  RK_KERNEL void run(G& g) const {
    const auto up = g.get(upstream);
    if (features_gradient.data || reference_gradient.data) differentiate_kl(g, up);
    if (logits_gradient.data && g.is_first_chunk()) {
      auto&& side = g.side();
      differentiate_cross_entropy(side, up);
    }
  }

 private:
  template <class G>
  RK_KERNEL void differentiate_kl(G& g, const typename G::Stat& up) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    const auto stat = [&](int slot) { return g.restore(saved, kSlots, slot); };
    const Real cool = inverse_temperature;
    const auto f_peak = stat(kFeaturePeak), r_peak = stat(kReferencePeak);
    const auto scale = up * Real(beta * inverse_temperature);
    const auto f_scale = scale / stat(kFeatureSum), r_scale = scale / stat(kReferenceSum);
    const auto mean_gap = stat(kGapSum) / stat(kFeatureSum);
    const auto f = g.read(features), r = g.read(reference);
    const auto f_out = g.write(features_gradient), r_out = g.write(reference_gradient);
    const bool wants_f = features_gradient.data, wants_r = reference_gradient.data;
    g.finish(span(), [&](auto at) {
      const Pack a = (load_logits(at, f) - f_peak) * cool, b = (load_logits(at, r) - r_peak) * cool;
      const Pack p = exp(a) * f_scale;
      if (wants_f) at.store(f_out, select(p == Real(0), p, p * (a - b - mean_gap)));
      if (wants_r) at.store(r_out, exp(b) * r_scale - p);
    });
  }

  template <class G>
  RK_KERNEL void differentiate_cross_entropy(G& g, const typename G::Stat& up) const {
    using Pack = typename G::Pack;
    const auto label = g.label(labels, logits.width);
    const auto z = g.read(logits), out = g.write(logits_gradient);
    const auto peak = g.restore(saved, kSlots, kOtherPeak);
    const auto scale = g.restore(saved, kSlots, kOtherScale) * up;
    const Pack at_label = -g.restore(saved, kSlots, kOtherMass) * up;
    g.each(logits.width, [&](auto at) {
      const Pack weight = exp(LabelledSoftmax<G>::others(at, z, label) - peak);
      at.store(out, select(at.is(label), at_label, weight * scale));
    });
  }
};

}  // namespace rk
