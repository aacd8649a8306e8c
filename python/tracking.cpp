// The ops that keep a run's best iterate: on its own, and within a step of APGD.
#include <tuple>

#include "iterate.h"
#include "region.h"

namespace rk::binding {
namespace {

using Standing = std::tuple<Tensor, Tensor, Tensor>;

Operand take_written(Call& call, const char* name, const Tensor& tensor) {
  const Argument argument = call.mutable_like_lead(name, tensor);
  call.check(argument.dtype == call.lead().dtype, name, " must have the same dtype as x_adv");
  call.check_unaliased(argument);
  return call.rows(argument);
}

Standing take_tracking(Call& call, Tracking& op, const Tensor& best, const Tensor& value,
                       const Tensor& verdict, const Tensor& best_value, const Tensor& best_verdict,
                       const Tensor& running) {
  const auto numbers = [&](const char* name, const Tensor& tensor) {
    return call.per_sample(name, tensor, 0, call.samples());
  };
  const auto result = [&](PerSample& slot, Dtype dtype) {
    Tensor tensor = call.empty({call.samples()}, dtype);
    slot = {tensor.data_ptr(), dtype, 1};
    return tensor;
  };
  op.best = take_written(call, "best", best);
  op.value = numbers("value", value);
  op.verdict = numbers("verdict", verdict);
  op.best_value = numbers("best_value", best_value);
  op.best_verdict = numbers("best_verdict", best_verdict);
  op.running = numbers("running", running);
  return {result(op.next_best_value, call.lead().dtype), result(op.next_best_verdict, Dtype::u8),
          result(op.next_running, Dtype::u8)};
}

Standing keep_best(const Tensor& x_adv, const Tensor& best, const Tensor& value,
                   const Tensor& verdict, const Tensor& best_value, const Tensor& best_verdict,
                   const Tensor& running, bool latest) {
  Call call("keep_best_", "x_adv", x_adv);
  KeepBest op;
  op.adversarial = take_iterate(call);
  op.prefers_latest = latest;
  const Standing standing =
      take_tracking(call, op, best, value, verdict, best_value, best_verdict, running);
  if (call.samples() > 0) call.launch(op);
  return standing;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> apgd_step(
    const Tensor& x_adv, const Tensor& x, const Tensor& grad, const Tensor& previous,
    const Tensor& best, const Tensor& best_grad, const Tensor& value, const Tensor& verdict,
    const Tensor& best_value, const Tensor& best_verdict, const Tensor& running,
    const Tensor& progress, const Tensor& eps, std::string norm, bool first, int64_t interval,
    double lower, OptionalTensor lowers, double upper, OptionalTensor uppers, OptionalTensor mask) {
  Call call("apgd_step_", "x_adv", x_adv, true);
  call.check(norm == "linf" || norm == "l2", "norm must be 'linf' or 'l2', not '", norm, "'");
  call.check(interval >= 0, "interval must be >= 0, not ", interval);
  ApgdStep op;
  op.is_l2 = norm == "l2";
  op.is_first = first;
  op.interval = interval;
  op.adversarial = take_iterate(call);
  op.clean = call.rows(call.floats_like_lead("x", x));
  op.gradient = call.rows(call.floats_like_lead("grad", grad));
  op.eps = call.per_sample("eps", eps, 0, call.samples());
  call.check_values(op.eps, call.samples(), [&](double radius) {
    call.check(radius >= 0, "eps must be >= 0, not ", radius);
  });
  op.region = take_region(call, lower, lowers, upper, uppers, mask);
  const Argument before = call.floats("progress", progress);
  call.check(before.rank() == 2 && before.sizes[0] == call.samples() &&
                 before.sizes[1] == ApgdStep::kSlots,
             "progress must have shape [batch, 5], not ", before.sizes);
  op.previous = take_written(call, "previous", previous);
  op.best_gradient = take_written(call, "best_grad", best_grad);
  const Standing standing =
      take_tracking(call, op, best, value, verdict, best_value, best_verdict, running);
  call.check_unaliased(call.lead());

  const Dtype dtype = call.lead().dtype;
  Tensor after = call.empty({call.samples(), int64_t{ApgdStep::kSlots}}, dtype);
  if (call.samples() > 0) {
    for (int slot = 0; slot < ApgdStep::kSlots; ++slot) {
      const int64_t offset = slot * before.strides[1] * size_of(before.dtype);
      op.progress[slot] = {static_cast<char*>(before.data) + offset, before.dtype,
                           before.strides[0]};
      op.next_progress[slot] = {static_cast<char*>(after.data_ptr()) + slot * size_of(dtype), dtype,
                                ApgdStep::kSlots};
    }
    call.launch(op);
  }
  return std::tuple_cat(standing, std::make_tuple(after));
}

}  // namespace

RK_REGISTER(keep_best, "keep_best_",
            "(Tensor x_adv, Tensor(a!) best, Tensor value, Tensor verdict, Tensor best_value,"
            " Tensor best_verdict, Tensor running, bool latest) -> (Tensor, Tensor, Tensor)")
RK_REGISTER(apgd_step, "apgd_step_",
            "(Tensor(a!) x_adv, Tensor x, Tensor grad, Tensor(b!) previous, Tensor(c!) best,"
            " Tensor(d!) best_grad, Tensor value, Tensor verdict, Tensor best_value,"
            " Tensor best_verdict, Tensor running, Tensor progress, Tensor eps, str norm,"
            " bool first, int interval, float lower, Tensor? lowers, float upper, Tensor? uppers,"
            " Tensor? mask) -> (Tensor, Tensor, Tensor, Tensor)")

}  // namespace rk::binding
