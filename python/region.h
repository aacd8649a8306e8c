// Bounds and masks of the attack ops.
#pragma once

#include "call.h"

namespace rk::binding {

// A side of the bounds is its tensor if it has one, and else its number. A tensor of one dimension
// holds a value per channel; any other is broadcast to the shape of the call's lead.
Region take_region(Call& call, double lower, const OptionalTensor& lowers, double upper,
                   const OptionalTensor& uppers, const OptionalTensor& mask);

}  // namespace rk::binding
