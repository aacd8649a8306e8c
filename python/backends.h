// The backends that serve CPU and CUDA tensors. Python sets them through the native module.
#pragma once

#include "core/backend.h"

namespace rk::binding {

inline const Backend* cpu_backend = nullptr;
inline const Backend* cuda_backend = nullptr;

}  // namespace rk::binding
