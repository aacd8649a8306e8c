// The check that every op on [batch, branches, classes] logits makes.
#pragma once

#include "call.h"

namespace rk::binding {

template <class Kernel>
void take_branches(Call& call, Kernel& op) {
  const Shape sizes = call.lead().sizes;
  call.check(sizes.size() == 3, "logits must have shape [batch, branches, classes], not ", sizes);
  call.check(sizes[1] >= 1 && sizes[1] <= kMaxBranches, "logits must have 1 to ", kMaxBranches,
             " branches, but has shape ", sizes);
  call.check(sizes[2] >= 2, "logits must have at least 2 classes, but has shape ", sizes);
  op.logits = call.rows(call.lead());
  op.branches = sizes[1];
  op.classes = sizes[2];
}

}  // namespace rk::binding
