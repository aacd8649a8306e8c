#include <cmath>
#include <tuple>

#include "iterate.h"
#include "region.h"

namespace rk::binding {
namespace {

struct State {
  const char* name;
  const Tensor& tensor;
  Operand& operand;
};

void check_size(const Call& call, const char* name, double value) {
  call.check(value >= 0 && std::isfinite(value), name, " must be finite and >= 0, not ", value);
}

// Takes what C&W and EAD share, and launches.
template <class Kernel>
std::tuple<Tensor, Tensor> step(Call& call, Kernel& op, std::initializer_list<State> states,
                                const Tensor& x, const Tensor& grad,
                                const OptionalTensor& best_size, const OptionalTensor& success,
                                const OptionalTensor& c, double lr) {
  check_size(call, "lr", lr);
  op.rate = lr;
  op.clean = call.rows(call.floats_like_lead("x", x));
  op.gradient = call.rows(call.floats_like_lead("grad", grad));
  op.best_size = call.per_sample("best_size", best_size, 0, call.samples());
  op.success = call.per_sample("success", success, 0, call.samples());
  op.c = call.per_sample("c", c, 0, call.samples());
  for (const State& state : states) {
    const Argument argument = call.mutable_like_lead(state.name, state.tensor);
    call.check(argument.dtype == call.lead().dtype, state.name, " must have the dtype of x_adv");
    call.check_unaliased(argument);
    state.operand = call.rows(argument);
  }
  call.check_unaliased(call.lead());

  const Dtype dtype = call.lead().dtype;
  Tensor next_best_size = call.empty({call.samples()}, dtype);
  Tensor distance = call.empty({call.samples()}, dtype);
  op.next_best_size = {next_best_size.data_ptr(), dtype, 1};
  op.distance = {distance.data_ptr(), dtype, 1};
  if (call.samples() > 0) call.launch(op);
  return {next_best_size, distance};
}

std::tuple<Tensor, Tensor> carlini_wagner(const Tensor& x_adv, const Tensor& x, const Tensor& grad,
                                          const Tensor& latent, const Tensor& mean,
                                          const Tensor& square, const Tensor& best,
                                          const Tensor& best_size, const Tensor& success,
                                          const Tensor& c, double lr, int64_t steps_taken,
                                          double lower, OptionalTensor lowers, double upper,
                                          OptionalTensor uppers, OptionalTensor mask) {
  Call call("carlini_wagner_step_", "x_adv", x_adv, true);
  CarliniWagnerStep op;
  op.adversarial = take_iterate(call);
  op.region = take_region(call, lower, lowers, upper, uppers, mask);
  call.check(steps_taken >= 0, "step must be >= 0, not ", steps_taken);
  op.mean_correction = 1 - std::pow(op.kMeanDecay, steps_taken + 1);
  op.square_correction = 1 - std::pow(op.kSquareDecay, steps_taken + 1);
  return step(call, op,
              {{"latent", latent, op.latent},
               {"mean", mean, op.mean},
               {"square", square, op.square},
               {"best", best, op.best}},
              x, grad, best_size, success, c, lr);
}

std::tuple<Tensor, Tensor> ead(const Tensor& x_adv, const Tensor& x, const Tensor& grad,
                               const Tensor& shrunk, const Tensor& best, const Tensor& best_size,
                               const Tensor& success, const Tensor& c, double lr, double beta,
                               double momentum, std::string rule, double lower,
                               OptionalTensor lowers, double upper, OptionalTensor uppers,
                               OptionalTensor mask) {
  Call call("ead_step_", "x_adv", x_adv, true);
  EadStep op;
  op.adversarial = take_iterate(call);
  op.region = take_region(call, lower, lowers, upper, uppers, mask);
  check_size(call, "beta", beta);
  check_size(call, "momentum", momentum);
  call.check(rule == "elastic_net" || rule == "l1", "rule must be 'elastic_net' or 'l1', not '",
             rule, "'");
  op.beta = beta;
  op.momentum = momentum;
  op.ranks_by_l1 = rule == "l1";
  return step(call, op, {{"shrunk", shrunk, op.shrunk}, {"best", best, op.best}}, x, grad,
              best_size, success, c, lr);
}

}  // namespace

RK_REGISTER(carlini_wagner, "carlini_wagner_step_",
            "(Tensor(a!) x_adv, Tensor x, Tensor grad, Tensor(b!) latent, Tensor(c!) mean,"
            " Tensor(d!) square, Tensor(e!) best, Tensor best_size, Tensor success, Tensor c,"
            " float lr, int step, float lower, Tensor? lowers, float upper, Tensor? uppers,"
            " Tensor? mask) -> (Tensor, Tensor)")
RK_REGISTER(ead, "ead_step_",
            "(Tensor(a!) x_adv, Tensor x, Tensor grad, Tensor(b!) shrunk, Tensor(c!) best,"
            " Tensor best_size, Tensor success, Tensor c, float lr, float beta, float momentum,"
            " str rule, float lower, Tensor? lowers, float upper, Tensor? uppers, Tensor? mask)"
            " -> (Tensor, Tensor)")

}  // namespace rk::binding
