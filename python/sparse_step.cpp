#include <cmath>

#include "iterate.h"
#include "region.h"

namespace rk::binding {
namespace {

PerSample take_size(Call& call, const char* name, const Tensor& tensor, bool may_be_infinite) {
  const PerSample sizes = call.per_sample(name, tensor, 0, call.samples());
  call.check_values(sizes, call.samples(), [&](double size) {
    call.check(size >= 0, name, " must be >= 0, not ", size);
    call.check(may_be_infinite || std::isfinite(size), name, " must be finite");
  });
  return sizes;
}

void take_step(Call& call, SparseStep& op, const Tensor& x, const Tensor& grad,
               const Tensor& step_size, const Tensor& eps) {
  op.adversarial = take_iterate(call);
  op.clean = call.rows(call.floats_like_lead("x", x));
  call.check(op.clean.dtype == op.adversarial.dtype, "x must have the same dtype as x_adv");
  op.gradient = call.rows(call.floats_like_lead("grad", grad));
  op.step_size = take_size(call, "step_size", step_size, false);
  op.eps = take_size(call, "eps", eps, true);
}

void l1_step(const Tensor& x_adv, const Tensor& x, const Tensor& grad, const Tensor& step_size,
             const Tensor& eps, const Tensor& stride, double lower, OptionalTensor lowers,
             double upper, OptionalTensor uppers, OptionalTensor mask) {
  Call call("l1_step_", "x_adv", x_adv, true);
  L1Step op;
  take_step(call, op, x, grad, step_size, eps);
  op.stride = take_size(call, "stride", stride, true);
  op.region = take_region(call, lower, lowers, upper, uppers, mask);
  call.check_unaliased(call.lead());
  if (call.samples() > 0) call.launch(op);
}

void l0_step(const Tensor& x_adv, const Tensor& x, const Tensor& grad, const Tensor& step_size,
             const Tensor& eps, int64_t channels, double lower, OptionalTensor lowers, double upper,
             OptionalTensor uppers, OptionalTensor mask) {
  Call call("l0_step_", "x_adv", x_adv, true);
  L0Step op;
  take_step(call, op, x, grad, step_size, eps);
  const int64_t width = op.adversarial.width;
  call.check(width <= kWidestRankedRow, "a sample may have at most 2^24 features");
  call.check(channels > 0 && width % channels == 0, "channels must divide the ", width,
             " features, but is ", channels);
  op.channels = channels;
  op.pixels = width / channels;
  op.region = take_region(call, lower, lowers, upper, uppers, mask);
  call.check_unaliased(call.lead());
  if (call.samples() > 0) call.launch(op);
}

}  // namespace

RK_REGISTER(l1_step, "l1_step_",
            "(Tensor(a!) x_adv, Tensor x, Tensor grad, Tensor step_size, Tensor eps, Tensor stride,"
            " float lower, Tensor? lowers, float upper, Tensor? uppers, Tensor? mask) -> ()")
RK_REGISTER(l0_step, "l0_step_",
            "(Tensor(a!) x_adv, Tensor x, Tensor grad, Tensor step_size, Tensor eps, int channels,"
            " float lower, Tensor? lowers, float upper, Tensor? uppers, Tensor? mask) -> ()")

}  // namespace rk::binding
