#include "iterate.h"
#include "region.h"

namespace rk::binding {
namespace {

Tensor square_step(const Tensor& x_adv, const Tensor& x, const Tensor& best, const Tensor& accepted,
                   const Tensor& eps, const Tensor& pattern, OptionalTensor donor, int64_t channels,
                   double lower, OptionalTensor lowers, double upper, OptionalTensor uppers,
                   OptionalTensor mask) {
  Call call("square_step_", "x_adv", x_adv, true);
  SquareStep op;
  op.adversarial = take_iterate(call);
  const int64_t features = op.adversarial.width;
  call.check(channels >= 1 && channels <= INT32_MAX && features % channels == 0,
             "channels must divide the ", features, " features, but is ", channels);
  op.channels = channels;
  op.pixels = features / channels;
  op.clean = call.rows(call.floats_like_lead("x", x));
  const Argument kept = call.mutable_like_lead("best", best);
  op.best = call.rows(kept);
  call.check(op.clean.dtype == op.adversarial.dtype && kept.dtype == op.adversarial.dtype,
             "x and best must have the same dtype as x_adv");
  const OptionalTensor flags = accepted, radii = eps;
  op.accepted = call.per_sample("accepted", flags, 0, call.samples());
  op.eps = call.per_sample("eps", radii, 0, call.samples());
  call.check_values(op.eps, call.samples(),
                    [&](double value) { call.check(value >= 0, "eps must be >= 0, not ", value); });
  op.pattern = call.rows(call.numbers("pattern", pattern));
  if (donor) op.donor = call.rows(call.numbers("donor", *donor));
  op.region = take_region(call, lower, lowers, upper, uppers, mask);
  call.check_unaliased(call.lead());
  call.check_unaliased(kept);
  Tensor changed = call.empty({call.samples()}, Dtype::u8);
  op.changed = {changed.data_ptr(), Dtype::u8, 1};
  if (call.samples() > 0) call.launch(op);
  return changed;
}

}  // namespace

RK_REGISTER(square_step, "square_step_",
            "(Tensor(a!) x_adv, Tensor x, Tensor(b!) best, Tensor accepted, Tensor eps,"
            " Tensor pattern, Tensor? donor, int channels, float lower, Tensor? lowers,"
            " float upper, Tensor? uppers, Tensor? mask) -> Tensor")

}  // namespace rk::binding
