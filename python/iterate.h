// The check that the minimal-norm attacks' steps share.
#pragma once

#include "call.h"

namespace rk::binding {

// Their steps are too small for a half type to hold.
inline Operand take_iterate(Call& call) {
  const Argument& lead = call.lead();
  call.check(lead.rank() == 2 && lead.sizes[1] > 0, lead.name,
             " must have shape [batch, features], not ", lead.sizes);
  call.check(!is_half(lead.dtype), lead.name, " must be float32 or float64");
  return call.rows(lead);
}

}  // namespace rk::binding
