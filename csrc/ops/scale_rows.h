// The backward pass of a loss whose forward pass made the gradient. The product is taken in the
// working precision and rounded afterwards, so a loss scale reaches float16 before it underflows.
#pragma once

#include "core/scalar.h"

namespace rk {

struct ScaleRows : Op {
  static constexpr Split kSplit = Split::passes;

  Operand rows, scaled;
  PerSample scale;

  RK_INLINE int64_t span() const { return rows.width; }
  RK_INLINE Values<const Operand*, 2> operands() const { return {&rows, &scaled}; }

  template <class G>
  RK_KERNEL void run(G& g) const {
    const auto in = g.read(rows), out = g.write(scaled);
    const auto factor = g.get(scale);
    if (rows.data == scaled.data && factor == 1) return;
    g.finish(span(), [&](auto at) { at.store(out, at.load(in) * factor); });
  }
};

}  // namespace rk
