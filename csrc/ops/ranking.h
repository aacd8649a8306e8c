// The largest entry of a row, and where it is.
#pragma once

#include "core/scalar.h"

namespace rk {

// Positions are kept as floats, which count exactly up to here.
constexpr int64_t kWidestRankedRow = 1 << 24;

template <class G>
struct Leader {
  using Real = typename G::Real;
  using Pack = typename G::Pack;
  static constexpr Real kInfinity = Limits<Real>::infinity;

  typename G::Stat value, position;

  // The first largest `score(at)` above `floor`. If there is none, the position is infinite.
  template <class Score>
  RK_KERNEL Leader(G& g, int64_t width, Real floor, Score score) {
    Pack tops = floor, places = kInfinity;
    g.each(width, [&](auto at) {
      const Pack candidate = score(at);
      places = select(candidate > tops, at.position(), places);
      tops = max(tops, candidate);
    });
    value = g.peak(tops);
    position = -g.peak(select(tops == value, -places, Pack(-kInfinity)));
  }

  template <class At>
  RK_KERNEL Pack choose(const At& at, const Pack& here, const Pack& elsewhere) const {
    return select(at.position() == position, here, elsewhere);
  }
};

}  // namespace rk
