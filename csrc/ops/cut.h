// Spends a budget on the highest scores of a row, without sorting it.
#pragma once

#include "core/scalar.h"

namespace rk {

// `level` is the least number >= 0 for which the costs of the higher scores fit the budget. It is 0
// or one of the scores, so the entries that tie with it are found by ==.
template <class G>
struct Cut {
  using Real = typename G::Real;
  using Pack = typename G::Pack;
  static constexpr int kMostBisections = 80;  // A double has fewer bits.

  Real level = 0, spent = 0;

  // Scores are finite, and 0 past the end of the row.
  template <class Score, class Cost>
  RK_KERNEL Cut(G& g, int64_t width, Real budget, Score score, Cost cost) {
    constexpr Real infinity = Limits<Real>::infinity;
    const Pack zero = Real(0);
    Real low = 0, pivot = 0;
    level = infinity;
    // Each end of the bracket moves on to the nearest score, so about log2(width) rounds close it.
    for (int round = 0; round < kMostBisections && low < level; ++round) {
      Pack below = zero, above = infinity, top = zero;
      const Real total = g.template sums<1>(width, [&](auto at, auto& sums) {
        const Pack value = score(at);
        const auto is_above = value > pivot;
        sums[0] += select(is_above, cost(at), zero);
        below = max(below, select(is_above, zero, value));
        above = min(above, select(is_above, value, Pack(infinity)));
        top = max(top, value);
      })[0];
      if (total <= budget) {
        level = g.peak(below);
        spent = total;
      } else {
        low = -g.peak(-above);
        if (round == 0) level = g.peak(top);
      }
      const Real middle = sqrt(low) * sqrt(level);
      pivot = middle > low && middle < level ? middle : low;
    }
  }
};

}  // namespace rk
