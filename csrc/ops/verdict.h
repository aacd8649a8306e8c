// How far a sample is fooled. robustkernels/reference/attack_loss.py describes the grades.
#pragma once

namespace rk {

constexpr int kRobust = 0, kMarginal = 1, kFooled = 2, kNotANumber = 3;

}  // namespace rk
