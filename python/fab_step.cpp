#include <cmath>

#include "iterate.h"
#include "region.h"

namespace rk::binding {
namespace {

void fab_step(const Tensor& x_adv, const Tensor& x, const Tensor& normal, const Tensor& margin,
              std::string norm, double overshoot, double most_bias, double lower,
              OptionalTensor lowers, double upper, OptionalTensor uppers, OptionalTensor mask) {
  Call call("fab_step_", "x_adv", x_adv, true);
  FabStep op;
  op.adversarial = take_iterate(call);
  op.clean = call.rows(call.floats_like_lead("x", x));
  op.normal = call.rows(call.floats_like_lead("normal", normal));
  op.margin = call.per_sample("margin", margin, 0, call.samples());
  op.region = take_region(call, lower, lowers, upper, uppers, mask);
  call.check(norm == "l2" || norm == "linf", "norm must be 'l2' or 'linf', not '", norm, "'");
  call.check(overshoot >= 0 && std::isfinite(overshoot), "overshoot must be finite and >= 0");
  call.check(most_bias >= 0 && most_bias <= 1, "most_bias must be from 0 to 1, not ", most_bias);
  op.is_linf = norm == "linf";
  op.overshoot = overshoot;
  op.most_bias = most_bias;
  call.check_unaliased(call.lead());
  if (call.samples() > 0) call.launch(op);
}

}  // namespace

RK_REGISTER(fab_step, "fab_step_",
            "(Tensor(a!) x_adv, Tensor x, Tensor normal, Tensor margin, str norm, float overshoot,"
            " float most_bias, float lower, Tensor? lowers, float upper, Tensor? uppers,"
            " Tensor? mask) -> ()")

}  // namespace rk::binding
