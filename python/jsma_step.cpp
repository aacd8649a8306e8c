#include <cmath>

#include "iterate.h"
#include "region.h"

namespace rk::binding {
namespace {

Tensor jsma_step(const Tensor& x_adv, const Tensor& x, const Tensor& grad, double theta,
                 double lower, OptionalTensor lowers, double upper, OptionalTensor uppers,
                 OptionalTensor mask) {
  Call call("jsma_step_", "x_adv", x_adv, true);
  JsmaStep op;
  op.adversarial = take_iterate(call);
  call.check(op.span() <= kWidestRankedRow, "a sample may have at most 2^24 features");
  op.clean = call.rows(call.floats_like_lead("x", x));
  call.check(op.clean.dtype == op.adversarial.dtype, "x must have the same dtype as x_adv");
  op.gradient = call.rows(call.floats_like_lead("grad", grad));
  op.region = take_region(call, lower, lowers, upper, uppers, mask);
  call.check(theta != 0 && std::isfinite(theta), "theta must be finite and not 0, but is ", theta);
  op.theta = theta;
  call.check_unaliased(call.lead());
  Tensor moved = call.empty({call.samples()}, Dtype::u8);
  op.moved = {moved.data_ptr(), Dtype::u8, 1};
  if (call.samples() > 0) call.launch(op);
  return moved;
}

}  // namespace

RK_REGISTER(jsma_step, "jsma_step_",
            "(Tensor(a!) x_adv, Tensor x, Tensor grad, float theta, float lower, Tensor? lowers,"
            " float upper, Tensor? uppers, Tensor? mask) -> Tensor")

}  // namespace rk::binding
