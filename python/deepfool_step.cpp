#include <cmath>

#include "iterate.h"
#include "region.h"

namespace rk::binding {
namespace {

Tensor deepfool_step(const Tensor& x_adv, const Tensor& normals, const Tensor& gaps,
                     std::string norm, double overshoot, double extra, bool inward, double lower,
                     OptionalTensor lowers, double upper, OptionalTensor uppers,
                     OptionalTensor mask) {
  Call call("deepfool_step_", "x_adv", x_adv, true);
  DeepFoolStep op;
  op.adversarial = take_iterate(call);
  const Argument gap = call.floats("gaps", gaps), normal = call.floats("normals", normals);
  call.check(gap.rank() == 2 && gap.sizes[0] == call.samples() && gap.sizes[1] > 0,
             "gaps must have shape [batch, boundaries], not ", gap.sizes);
  call.check(normal.sizes.equals({call.samples(), gap.sizes[1], op.span()}),
             "normals must have shape [batch, boundaries, features], not ", normal.sizes);
  op.normals = call.own_rows(normal);
  op.gaps = call.own_rows(gap);
  op.gaps.side = true;
  op.region = take_region(call, lower, lowers, upper, uppers, mask);
  call.check(norm == "l2" || norm == "linf", "norm must be 'l2' or 'linf', not '", norm, "'");
  call.check(overshoot >= 0 && extra >= 0 && std::isfinite(overshoot + extra),
             "overshoot and extra must be finite and >= 0");
  op.is_linf = norm == "linf";
  op.overshoot = overshoot;
  op.extra = extra;
  op.inward = inward;
  call.check_unaliased(call.lead());
  Tensor lengths = call.empty(gap.sizes, call.working_dtype());
  op.lengths = {lengths.data_ptr()};
  if (call.samples() > 0) call.launch(op);
  return lengths;
}

}  // namespace

RK_REGISTER(deepfool_step, "deepfool_step_",
            "(Tensor(a!) x_adv, Tensor normals, Tensor gaps, str norm, float overshoot,"
            " float extra, bool inward, float lower, Tensor? lowers, float upper, Tensor? uppers,"
            " Tensor? mask) -> Tensor")

}  // namespace rk::binding
