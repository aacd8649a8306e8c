#include <cmath>

#include "branches.h"

namespace rk::binding {
namespace {

using LossAndGradient = std::tuple<Tensor, Tensor>;

LossAndGradient run(Call& call, Diversity& op, const Tensor& labels, const std::string& reduction,
                    bool autocast, bool with_gradient) {
  call.check(op.jitter > 0 && std::isfinite(op.jitter), "jitter must be positive and finite, not ",
             op.jitter);
  op.labels = call.labels("labels", labels, op.classes);
  Tensor loss =
      call.loss(op, call.reduction(reduction), call.result_dtype({call.lead().dtype}, autocast));
  Tensor gradient = call.empty({with_gradient ? call.samples() : 0, op.branches, op.classes},
                               call.working_dtype());
  if (with_gradient) op.gradient = call.rows(call.output(gradient));
  if (op.reduction == Reduction::mean) op.gradient_scale = 1.0 / call.samples();
  call.launch(op);
  return {std::move(loss), std::move(gradient)};
}

LossAndGradient logdet(const Tensor& logits, const Tensor& labels, double jitter,
                       std::string reduction, bool autocast, bool with_gradient) {
  Call call("logdet_diversity", "logits", logits);
  Diversity op;
  take_branches(call, op);
  op.mu = -1;
  op.jitter = jitter;
  return run(call, op, labels, reduction, autocast, with_gradient);
}

void take_weights(Call& call, Diversity& op, const OptionalTensor& tensor,
                  const std::vector<double>& list) {
  if (!tensor && list.empty()) return void(std::fill_n(op.weights, op.branches, 1.0));
  const int64_t count = tensor ? tensor->numel() : list.size();
  call.check(count == op.branches, "weights must have one entry for each of the ", op.branches,
             " branches, but has ", count);
  double heaviest = -1;  // Stays so if the values are on a GPU.
  const auto check_weight = [&](double weight) {
    call.check(weight >= 0 && std::isfinite(weight), "weights must be finite and >= 0, not ",
               weight);
    heaviest = max(heaviest, weight);
  };
  if (tensor) {
    op.weight_tensor = call.per_sample("weights", tensor, 0, count);
    call.check_values(op.weight_tensor, count, check_weight);
  } else {
    std::for_each(list.begin(), list.end(), check_weight);
    std::copy(list.begin(), list.end(), op.weights);
  }
  call.check(heaviest != 0, "weights must not all be 0");
}

LossAndGradient ensemble(const Tensor& logits, const Tensor& labels, OptionalTensor weight_tensor,
                         std::vector<double> weights, double gamma, double mu, double output_weight,
                         double jitter, std::string reduction, bool autocast, bool with_gradient) {
  Call call("ensemble_diversity_loss", "logits", logits);
  Diversity op;
  take_branches(call, op);
  take_weights(call, op, weight_tensor, weights);
  call.check(std::isfinite(gamma), "gamma must be finite, not ", gamma);
  call.check(std::isfinite(mu), "mu must be finite, not ", mu);
  call.check(std::isfinite(output_weight) && output_weight >= 0,
             "output_weight must be finite and >= 0, not ", output_weight);
  op.gamma = gamma;
  op.mu = mu;
  op.output_weight = output_weight;
  op.jitter = jitter;
  return run(call, op, labels, reduction, autocast, with_gradient);
}

void scale(Call& call, const Tensor& grad_output, const Argument& gradient,
           const Argument& scaled) {
  ScaleRows op;
  op.rows = call.rows(gradient);
  op.scaled = call.rows(scaled);
  op.scale = call.upstream(grad_output, grad_output.dim() == 0 ? Reduction::sum : Reduction::none);
  if (call.samples() > 0 && op.scale.stride == 0 && gradient.tensor->is_contiguous()) {
    // One scale serves all, so one long row avoids a ragged end per sample.
    op.samples = 1;
    op.rows.width = op.scaled.width = call.lead().numel();
    op.rows.sample_stride = op.scaled.sample_stride = 0;
  }
  call.launch(op);
}

Tensor backward(const Tensor& grad_output, const Tensor& logits, const Tensor& gradient) {
  Call call("diversity_backward", "logits", logits);
  const Argument saved = call.floats_like_lead("gradient", gradient);
  Tensor scaled = call.empty(call.lead().sizes, call.lead().dtype);
  scale(call, grad_output, saved, call.output(scaled));
  return scaled;
}

void backward_in_place(const Tensor& gradient, const Tensor& grad_output) {
  Call call("diversity_backward_", "gradient", gradient, true);
  scale(call, grad_output, call.lead(), call.lead());
}

}  // namespace

RK_REGISTER(logdet, "logdet_diversity",
            "(Tensor logits, Tensor labels, float jitter, str reduction, bool autocast,"
            " bool with_gradient) -> (Tensor, Tensor)")
RK_REGISTER(ensemble, "ensemble_diversity_loss",
            "(Tensor logits, Tensor labels, Tensor? weight_tensor, float[] weights, float gamma,"
            " float mu, float output_weight, float jitter, str reduction, bool autocast,"
            " bool with_gradient) -> (Tensor, Tensor)")
RK_REGISTER(backward, "diversity_backward",
            "(Tensor grad_output, Tensor logits, Tensor gradient) -> Tensor")
RK_REGISTER(backward_in_place, "diversity_backward_",
            "(Tensor(a!) gradient, Tensor grad_output) -> ()")

}  // namespace rk::binding
