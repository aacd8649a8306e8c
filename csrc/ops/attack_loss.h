// What an attack needs from the logits, in one launch: the value that it ascends, that value's
// gradient, and how far it has succeeded. Nothing is sorted and no autograd graph is built.
#pragma once

#include "ops/ranking.h"
#include "ops/softmax.h"
#include "ops/verdict.h"

namespace rk {

struct AttackLoss : Op {
  static constexpr int kSampleLaneSpan = 32;
  static constexpr int kCost = 4;

  enum class Kind { log_odds, margin, dlr };

  Operand logits, gradient;
  PerSample labels, rivals, confidence, verdict;
  Kind kind = Kind::margin;
  bool targeted = false;
  double tolerance = 0;

  RK_INLINE int64_t span() const { return logits.width; }
  RK_INLINE Values<const Operand*, 2> operands() const { return {&logits, &gradient}; }

  template <class G>
  RK_KERNEL void run(G& g) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    using Stat = typename G::Stat;
    constexpr Real infinity = Limits<Real>::infinity;
    const Pack zero = Real(0), one = Real(1);
    const auto z = g.read(logits), out = g.write(gradient);
    const auto label = g.label(labels, span());
    const auto rival = rivals.data ? g.label(rivals, span()) : label;
    const auto others = [&](auto at) { return LabelledSoftmax<G>::others(at, z, label); };
    const Real sign = targeted ? -1 : 1;

    const Leader<G> best(g, span(), -infinity, others);
    // Ranking skips a NaN, which must not pass for a small logit.
    const auto facts = g.template sums<2>(span(), [&](auto at, auto& sums) {
      const Pack logit = at.load(z);
      sums[0] += select(logit == logit, zero, logit);
      sums[1] += select(at.is(label), at.position(), zero);
    });
    const Stat own = g.pick(z, label) + facts[0];
    const Stat size = max(abs(own), abs(best.value));
    const Stat slack = select(size < infinity, size * Real(tolerance), Stat(Real(0)));
    const Stat lead = (best.value - own) * sign, needed = g.get(confidence);
    const auto grade = [](int level) { return Stat(Real(level)); };
    // Of equal logits, argmax takes the first.
    const Stat on_tie =
        select((facts[1] - best.position) * sign > Real(0), grade(kMarginal), grade(kRobust));
    const Stat ordinary = select(
        lead > needed + slack, grade(kFooled),
        select(lead > needed, grade(kMarginal), select(lead == needed, on_tie, grade(kRobust))));
    g.put(verdict, select(facts[0] == facts[0], ordinary, grade(targeted ? kRobust : kNotANumber)));

    const bool is_soft = kind == Kind::log_odds && !rivals.data;
    const auto weight = [&](auto at) { return exp(others(at) - best.value); };
    Stat gap = (rivals.data ? g.pick(z, rival) : best.value) - own, inverse_sum = Real(1);
    if (is_soft) {
      const Stat sum = sum_of(g, span(), weight);
      gap += log(sum);
      inverse_sum = Real(1) / sum;
    }

    // DLR divides by the spread: the sum of share[i] times the logit of rank i.
    const int ranks = kind != Kind::dlr || span() == 2          ? 0
                      : (targeted || rivals.data) && span() > 3 ? 4
                                                                : 3;
    const Values<Real, 4> share = {1, 0, Real(ranks == 4 ? -0.5 : -1), -0.5};
    Values<Stat, 4> places = {};
    Stat spread = Real(ranks ? 0 : 1), first = Real(0);
    RK_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i >= ranks) continue;
      const Leader<G> next(g, span(), -infinity, [&](auto at) {
        Pack logit = load_logits(at, z);
        RK_UNROLL
        for (int j = 0; j < i; ++j)
          logit = select(at.position() == places[j], Pack(-infinity), logit);
        return logit;
      });
      if (i == 0) first = next.value;
      places[i] = next.position;
      spread += (next.value - first) * share[i];
    }
    if (ranks) spread += Real(1e-12);

    const Stat scale = sign / spread, result = gap * scale;
    g.report(*this, result);
    g.each(span(), [&](auto at) {
      const Pack against = is_soft       ? weight(at) * inverse_sum
                           : rivals.data ? select(at.is(rival), one, zero)
                                         : best.choose(at, one, zero);
      Pack slope = (against - select(at.is(label), one, zero)) * scale;
      RK_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (i >= ranks) continue;
        slope -= select(at.position() == places[i], Pack(result / spread * share[i]), zero);
      }
      at.store(out, slope);
    });
  }
};

}  // namespace rk
