// log(mean over branches of softmax). The softmaxes are never stored: backward recomputes them.
#pragma once

#include "ops/softmax.h"

namespace rk {

struct BranchMixture : Op {
  static constexpr int kSampleLaneSpan = 48;
  static constexpr int kCost = 3;

  Operand logits;  // [branches * classes]
  int branches = 0;
  int64_t classes = 0;

  RK_INLINE int64_t span() const { return classes; }

 protected:
  template <class G>
  struct Softmaxes {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    using Stat = typename G::Stat;

    const BranchMixture& op;
    typename G::Row logits;
    typename G::template Table<Stat> peak, inverse_sum;

    // `keep(n, at, exp(z - peak))` sees each unnormalised probability.
    template <class Keep>
    RK_KERNEL Softmaxes(const BranchMixture& op, G& g, Keep keep)
        : op(op),
          logits(g.read(op.logits)),
          peak(g.template table<Stat>(op.branches)),
          inverse_sum(g.template table<Stat>(op.branches)) {
      for (int n = 0; n < op.branches; ++n) {
        const auto row = logits.from(n * op.classes);
        const Stat top = peak_of(g, op.classes, [&](auto at) { return load_logits(at, row); });
        const Stat sum = sum_of(g, op.classes, [&](auto at) {
          const Pack weight = exp(load_logits(at, row) - top);
          keep(n, at, weight);
          return weight;
        });
        g.once([&] {
          peak.set(n, top);
          inverse_sum.set(n, Real(1) / sum);
        });
      }
      g.sync();
    }

    template <class At>
    RK_KERNEL Pack gap(int n, const At& at) const {
      return load_logits(at, logits.from(n * op.classes)) - peak[n];
    }

    // Each class's largest gap. Relative to it, a class that all branches rule out keeps its
    // digits.
    template <class At>
    RK_KERNEL Pack shift(const At& at) const {
      Pack top = -Limits<Real>::largest;
      for (int n = 0; n < op.branches; ++n) top = max(top, gap(n, at));
      return top;
    }

    // p_n / exp(shift)
    template <class At>
    RK_KERNEL Pack share(int n, const At& at, const Pack& shift) const {
      return exp(gap(n, at) - shift) * inverse_sum[n];
    }
  };
};

struct BranchAverage : BranchMixture {
  Operand average;

  RK_INLINE Values<const Operand*, 2> operands() const { return {&logits, &average}; }
  RK_INLINE Scratch scratch() const { return {2 * branches, 0, 0}; }

  template <class G>
  RK_KERNEL void run(G& g) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    const Softmaxes<G> softmaxes(*this, g, [](int, auto, auto) {});
    const auto out = g.write(average);
    const Real per_branch = Real(1) / branches;
    g.each(classes, [&](auto at) {
      const Pack shift = softmaxes.shift(at);
      Pack sum = Real(0);
      for (int n = 0; n < branches; ++n) sum += softmaxes.share(n, at, shift);
      at.store(out, min(shift + log(sum * per_branch), Pack(Real(0))));
    });
  }
};

// With r_n = p_n / sum_k p_k per class: d z_n = u r_n - p_n sum_c(u r_n), for upstream u.
struct BranchAverageBackward : BranchMixture {
  Operand upstream, gradient;

  RK_INLINE Values<const Operand*, 3> operands() const { return {&logits, &upstream, &gradient}; }
  RK_INLINE Scratch scratch() const { return {2 * branches, 0, 2 * branches + 1}; }

  template <class G>
  RK_KERNEL void run(G& g) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    const auto weights = g.memo(branches, classes), shares = g.memo(branches, classes);
    const auto ratios = g.memo(1, classes);
    const Softmaxes<G> softmaxes(
        *this, g, [&](int n, auto at, const Pack& weight) { at.remember(weights, n, weight); });
    const auto up = g.read(upstream);
    const auto out = g.write(gradient);

    // u / sum of the shares. A class that every branch masks passes no gradient on.
    const auto ratio = [&](auto at) {
      const Pack shift = softmaxes.shift(at);
      Pack sum = Real(0);
      for (int n = 0; n < branches; ++n) {
        const Pack share = softmaxes.share(n, at, shift);
        at.remember(shares, n, share);
        sum += share;
      }
      return select(sum == Real(0), Pack(Real(0)), at.load(up) / sum);
    };
    g.memorise(ratios, 0, classes, ratio);

    for (int n = 0; n < branches; ++n) {
      const auto routed = [&](auto at) {
        return at.recall(ratios, 0, [&] { return ratio(at); }) *
               at.recall(shares, n, [&] { return softmaxes.share(n, at, softmaxes.shift(at)); });
      };
      const auto scale = sum_of(g, classes, routed) * softmaxes.inverse_sum[n];
      const auto row = out.from(n * classes);
      g.each(classes, [&](auto at) {
        const Pack weight = at.recall(weights, n, [&] { return exp(softmaxes.gap(n, at)); });
        at.store(row, routed(at) - weight * scale);
      });
    }
  }
};

}  // namespace rk
