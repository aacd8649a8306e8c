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
    // A class this far below the first branch's peak may be too unlikely for plain probabilities.
    static constexpr Real kRemote = 40;

    const int branches;
    const int64_t classes;
    const typename G::Row logits;
    const typename G::Memo weights;
    typename G::template Table<Stat> peak, inverse_sum;

    RK_KERNEL Softmaxes(const BranchMixture& op, G& g)
        : branches(op.branches),
          classes(op.classes),
          logits(g.read(op.logits)),
          weights(g.memo(branches, classes)),
          peak(g.template table<Stat>(branches)),
          inverse_sum(g.template table<Stat>(branches)) {
      for (int n = 0; n < branches; ++n) {
        const auto row = logits.from(n * classes);
        const Stat top = peak_of(g, classes, [&](auto at) { return load_logits(at, row); });
        g.once([&] { peak.set(n, top); });
      }
      g.sync();
      for (int n = 0; n < branches; ++n) {
        const auto row = logits.from(n * classes);
        const Stat top = peak[n];
        const Stat sum = sum_of(g, classes, [&](auto at) {
          at.prefetch(row, branches * classes);
          const Pack weight = exp(load_logits(at, row) - top);
          at.remember(weights, n, weight);
          return weight;
        });
        g.once([&] { inverse_sum.set(n, Real(1) / sum); });
      }
      g.sync();
    }

    template <class At>
    RK_KERNEL Pack gap(int n, const At& at) const {
      return load_logits(at, logits.from(n * classes)) - peak[n];
    }

    template <class At>
    RK_KERNEL Pack weight(int n, const At& at) const {
      return at.recall(weights, n, [&] { return exp(gap(n, at)); });
    }

    template <class At>
    RK_KERNEL Pack remoteness(const At& at) const {
      return -at.within(gap(0, at), 0);
    }

    // A remote class's largest gap, relative to which it keeps its digits; 0 for the others.
    template <class At>
    RK_KERNEL Pack shift(const At& at) const {
      Pack top = -Limits<Real>::largest;
      for (int n = 0; n < branches; ++n) top = max(top, gap(n, at));
      return select(remoteness(at) > kRemote, top, Pack(Real(0)));
    }

    // The sum over the branches of weight_of(n), normalised.
    template <class Weight>
    RK_KERNEL Pack mix(Weight weight_of) const {
      Pack sum = Real(0);
      for (int n = 0; n < branches; ++n) sum += weight_of(n) * inverse_sum[n];
      return sum;
    }
  };
};

struct BranchAverage : BranchMixture {
  Operand average;

  RK_INLINE Values<const Operand*, 2> operands() const { return {&logits, &average}; }
  RK_INLINE Scratch scratch() const { return {2 * branches, 0, branches}; }

  template <class G>
  RK_KERNEL void run(G& g) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    const Softmaxes<G> softmaxes(*this, g);
    const auto out = g.write(average);
    const Real per_branch = Real(1) / branches;
    g.each(classes, [&](auto at) {
      Pack shift = Real(0), sum;
      if (G::any(softmaxes.remoteness(at) > softmaxes.kRemote)) {
        shift = softmaxes.shift(at);
        sum = softmaxes.mix([&](int n) { return exp(softmaxes.gap(n, at) - shift); });
      } else {
        sum = softmaxes.mix([&](int n) { return softmaxes.weight(n, at); });
      }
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
    const Softmaxes<G> softmaxes(*this, g);
    const auto up = g.read(upstream), out = g.write(gradient);
    const auto ratios = g.memo(1, classes);

    // The weights relative to each class's shift, which are the weights if no class is remote.
    const bool has_remote = G::any(
        peak_of(g, classes, [&](auto at) { return softmaxes.remoteness(at); }) > softmaxes.kRemote);
    const auto shares = has_remote ? g.memo(branches, classes) : softmaxes.weights;
    const auto compute_share = [&](int n, auto at) {
      return exp(softmaxes.gap(n, at) - (has_remote ? softmaxes.shift(at) : Pack(Real(0))));
    };
    for (int n = 0; has_remote && n < branches; ++n) {
      g.memorise(shares, n, classes, [&](auto at) { return compute_share(n, at); });
    }
    const auto share = [&](int n, auto at) {
      return at.recall(shares, n, [&] { return compute_share(n, at); });
    };

    // A class that every branch masks passes no gradient on.
    const auto ratio = [&](auto at) {
      at.prefetch(up, classes);
      const Pack sum = softmaxes.mix([&](int n) { return share(n, at); });
      return select(sum == Real(0), Pack(Real(0)), at.load(up) / sum);
    };
    g.memorise(ratios, 0, classes, ratio);

    for (int n = 0; n < branches; ++n) {
      const auto routed = [&](auto at) {
        return at.recall(ratios, 0, [&] { return ratio(at); }) * share(n, at);
      };
      const auto inverse_sum = softmaxes.inverse_sum[n];
      const auto mean = sum_of(g, classes, routed) * inverse_sum;
      const auto row = out.from(n * classes);
      g.each(classes, [&](auto at) {
        at.prefetch(row, branches * classes);
        at.store(row, (routed(at) - softmaxes.weight(n, at) * mean) * inverse_sum);
      });
    }
  }
};

}  // namespace rk
