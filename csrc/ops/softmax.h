// The pieces of a softmax that several ops share.
#pragma once

#include "core/scalar.h"

namespace rk {

// Loads logits. Lanes past the end of the row act as masked classes.
template <class At, class Row>
RK_KERNEL auto load_logits(const At& at, const Row& row) {
  return at.load(row, -Limits<typename At::Real>::infinity);
}

// The largest of `logit(at)`. It is finite for a fully masked row, so that exp(z - peak) is 0.
template <class G, class Logit>
RK_KERNEL typename G::Stat peak_of(G& g, int64_t width, Logit logit) {
  typename G::Pack peak = -Limits<typename G::Real>::largest;
  g.each(width, [&](auto at) { peak = max(peak, logit(at)); });
  return g.peak(peak);
}

template <class G, class Term>
RK_KERNEL typename G::Stat sum_of(G& g, int64_t width, Term term) {
  return g.template sums<1>(width, [&](auto at, auto& sums) { sums[0] += term(at); })[0];
}

// A row's softmax, kept as the true class against all the others. Neither side underflows or
// cancels, however confident the prediction is.
template <class G>
struct LabelledSoftmax {
  using Real = typename G::Real;
  using Pack = typename G::Pack;
  using Stat = typename G::Stat;

  Stat other_peak;   // The largest logit besides the label's.
  Stat other_scale;  // p_c = exp(z_c - other_peak) * other_scale for every other class c.
  Stat label_gap;    // z_y minus the largest logit of all: exact, where its exp may underflow.
  Stat inverse_sum;  // p_y = exp(label_gap) * inverse_sum.
  Stat label_mass;   // p_y
  Stat other_mass;   // 1 - p_y
  Stat cross_entropy;

  template <class At, class Row, class Index>
  static RK_KERNEL Pack others(const At& at, const Row& row, const Index& label) {
    return select(at.is(label), Pack(-Limits<Real>::infinity), load_logits(at, row));
  }

  // `keep(at, exp(z - other_peak))` sees each unnormalised probability, with 0 at the label.
  template <class Row, class Index, class Keep>
  RK_KERNEL LabelledSoftmax(G& g, const Row& row, int64_t classes, const Index& label, Keep keep) {
    other_peak = peak_of(g, classes, [&](auto at) { return others(at, row, label); });
    const Stat other_sum = sum_of(g, classes, [&](auto at) {
      const Pack weight = exp(others(at, row, label) - other_peak);
      at.prefetch(row, classes);
      keep(at, weight);
      return weight;
    });
    const Stat label_logit = g.pick(row, label);
    const Stat peak = max(other_peak, label_logit);
    label_gap = label_logit - peak;
    const Stat shrink = exp(other_peak - peak), own = exp(label_gap);
    const Stat rest = shrink * other_sum, sum = own + rest;
    inverse_sum = Real(1) / sum;
    other_scale = shrink * inverse_sum;
    label_mass = own * inverse_sum;
    other_mass = rest * inverse_sum;
    // The second term restores what 1 + rest rounded away, as log1p would.
    cross_entropy = log(sum) + (rest - (sum - own)) * inverse_sum - label_gap;
  }
};

}  // namespace rk
