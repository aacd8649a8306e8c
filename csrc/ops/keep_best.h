// Keeps each run's best iterate: the one with the highest verdict, and then the highest value.
#pragma once

#include "ops/verdict.h"

namespace rk {

// The numbers are read from one set of tensors and written to another, as several groups may share
// a row.
struct Tracking : Op {
  static constexpr Split kSplit = Split::passes;

  Operand adversarial, best;
  PerSample value, verdict, best_value, best_verdict, running;
  PerSample next_best_value, next_best_verdict, next_running;
  bool prefers_latest = false;

  RK_INLINE int64_t span() const { return adversarial.width; }

 protected:
  template <class Real>
  struct Standing {
    Real best_value;
    bool improved, running;
  };

  template <class G>
  RK_KERNEL Standing<typename G::Real> rank(G& g) const {
    using Real = typename G::Real;
    const Real now = g.get(value), before = g.get(best_value);
    const Real grade = g.get(verdict), old_grade = g.get(best_verdict);
    const bool was_running = g.get(running) != 0;
    const bool improved = was_running && (grade > old_grade ||
                                          (grade == old_grade && (prefers_latest || now > before)));
    const Standing<Real> standing = {improved ? now : before, improved,
                                     was_running && grade < Real(kFooled)};
    if (g.is_first_chunk()) {
      g.put(next_best_value, standing.best_value);
      g.put(next_best_verdict, improved ? grade : old_grade);
      g.put(next_running, Real(standing.running));
    }
    return standing;
  }
};

struct KeepBest : Tracking {
  RK_INLINE Values<const Operand*, 2> operands() const { return {&adversarial, &best}; }

  template <class G>
  RK_KERNEL void run(G& g) const {
    if (!rank(g).improved) return;
    const auto x_adv = g.read(adversarial), kept = g.write(best);
    g.finish(span(), [&](auto at) { at.store(kept, at.load(x_adv)); });
  }
};

}  // namespace rk
