// What needs no tensor: build facts, and which backend serves each device.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "backends.h"

namespace rk {
namespace portable {
extern const Backend backend;
}
#ifdef __x86_64__
namespace avx2 {
extern const Backend backend;
}
namespace avx512 {
extern const Backend backend;
}
#endif
}  // namespace rk

namespace py = pybind11;

namespace {

// Addresses of the backends that this processor can run, fastest first.
py::dict instruction_sets() {
  py::dict sets;
  const auto add = [&](const char* name, const rk::Backend& backend) {
    sets[name] = reinterpret_cast<uintptr_t>(&backend);
  };
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    add("avx512", rk::avx512::backend);
  }
  // Every processor with these two also converts float16.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    add("avx2", rk::avx2::backend);
  }
#endif
  add("portable", rk::portable::backend);
  return sets;
}

}  // namespace

PYBIND11_MODULE(_kernels, module) {
  module.attr("compiler") = RK_COMPILER;
  module.attr("cuda_version") = RK_CUDA_VERSION;
  module.attr("cuda_architectures") = RK_CUDA_ARCHITECTURES;
  module.def("instruction_sets", instruction_sets);
  module.def("set_cpu_backend", [](uintptr_t address) {
    rk::binding::cpu_backend = reinterpret_cast<const rk::Backend*>(address);
  });
  module.def("set_cuda_backend", [](uintptr_t address) {
    rk::binding::cuda_backend = reinterpret_cast<const rk::Backend*>(address);
  });
}
