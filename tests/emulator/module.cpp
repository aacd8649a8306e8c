#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/backend.h"
#include "machine.h"
#include "planted_faults.h"

extern "C" const rk::Backend* rk_cuda_backend();

namespace {

// A call's buffers are valid for that call alone.
template <class Kernel>
struct Watched {
  static void launch(const rk::Op& op, rk::Host& host) {
    struct Forget {
      ~Forget() { emulator::forget_buffers(); }
    } forget;
    rk_cuda_backend()->launch[rk::AllOps::index_of<Kernel>()](op, host);
  }
};

const rk::Backend backend = rk::make_backend<Watched>(rk::AllOps{}, true, emulator::watch);

}  // namespace

PYBIND11_MODULE(_emulator, module) {
  using emulator::Launch;
  pybind11::class_<Launch>(module, "Launch")
      .def_readonly("blocks", &Launch::blocks)
      .def_readonly("threads", &Launch::threads)
      .def_readonly("shared_bytes", &Launch::shared_bytes)
      .def_readonly("widest_access", &Launch::widest_access);
  module.attr("backend") = reinterpret_cast<uintptr_t>(&backend);
  module.def("set_schedule", emulator::set_schedule);
  module.def("take_launches", [] { return std::exchange(emulator::launches, {}); });
  module.def("sum_with_fault", emulator::sum_with_fault);
}
