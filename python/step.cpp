#include <cmath>

#include "region.h"

namespace rk::binding {
namespace {

template <class Kernel>
void step(const Tensor& x_adv, const Tensor& x, const Tensor& grad, double step_size,
          OptionalTensor step_sizes, double eps, OptionalTensor epses, double lower,
          OptionalTensor lowers, double upper, OptionalTensor uppers, OptionalTensor mask,
          OptionalTensor momentum, double decay) {
  Call call(std::is_same_v<Kernel, LinfStep> ? "linf_step_" : "l2_step_", "x_adv", x_adv, true);
  Kernel op;
  call.order_rows_by_memory();
  op.adversarial = call.rows(call.lead());
  op.clean = call.rows(call.floats_like_lead("x", x));
  call.check(op.clean.dtype == op.adversarial.dtype, "x must have the same dtype as x_adv");
  op.gradient = call.rows(call.floats_like_lead("grad", grad));
  op.region = take_region(call, lower, lowers, upper, uppers, mask);

  op.step_size = call.per_sample("step_size", step_sizes, step_size, call.samples());
  call.check_values(op.step_size, call.samples(), [&](double value) {
    call.check(std::isfinite(float(value)), "step_size must be finite, not ", value);
  });
  op.eps = call.per_sample("eps", epses, eps, call.samples());
  call.check_values(op.eps, call.samples(),
                    [&](double value) { call.check(value >= 0, "eps must be >= 0, not ", value); });
  call.check(decay >= 0 && std::isfinite(decay), "decay must be finite and >= 0, not ", decay);
  op.decay = decay;

  if (momentum) {
    const Argument argument = call.mutable_like_lead("momentum", *momentum);
    call.check_unaliased(argument);
    op.momentum = call.rows(argument);
  }
  call.check_unaliased(call.lead());
  if (call.lead().numel() > 0) call.launch(op);
}

}  // namespace

#define RK_STEP_SIGNATURE                                                                     \
  "(Tensor(a!) x_adv, Tensor x, Tensor grad, float step_size, Tensor? step_sizes, float eps," \
  " Tensor? epses, float lower, Tensor? lowers, float upper, Tensor? uppers, Tensor? mask,"   \
  " Tensor(b!)? momentum, float decay) -> ()"

RK_REGISTER(step<LinfStep>, "linf_step_", RK_STEP_SIGNATURE)
RK_REGISTER(step<L2Step>, "l2_step_", RK_STEP_SIGNATURE)

}  // namespace rk::binding
