#include <cmath>

#include "call.h"

namespace rk::binding {
namespace {

struct Inputs {
  Argument reference;
  std::optional<Argument> logits;
};

// With logits and labels, this is the information bottleneck loss.
Inputs take_inputs(Call& call, KlArguments& op, const Tensor& reference, const Tensor* logits,
                   const Tensor* labels, double beta, double temperature) {
  call.check(call.lead().rank() >= 2, "features must have shape [batch, ...], not ",
             call.lead().sizes);
  call.check(std::isnormal(float(1 / temperature)) && temperature > 0,
             "temperature must be positive and within the range of float32, not ", temperature);
  call.check(beta >= 0 && std::isfinite(beta), "beta must be finite and >= 0, not ", beta);
  Inputs inputs{call.floats_like_lead("reference", reference), {}};
  call.order_rows_by_memory();
  op.features = call.rows(call.lead());
  op.reference = call.rows(inputs.reference);
  call.check(op.features.width > 0, "features has nothing per sample: its shape is ",
             call.lead().sizes);
  op.inverse_temperature = 1 / temperature;
  op.beta = beta;
  if (logits) {
    inputs.logits = call.floats("logits", *logits);
    const Shape sizes = inputs.logits->sizes;
    call.check(sizes.size() == 2 && sizes[0] == call.samples() && sizes[1] >= 2,
               "logits must have shape [", call.samples(),
               ", classes] to go with features, and at least 2 classes, but has shape ", sizes);
    op.logits = call.own_rows(*inputs.logits);
    op.logits.side = true;
    op.labels = call.labels("labels", *labels, sizes[1]);
  }
  return inputs;
}

std::tuple<Tensor, Tensor> forward(const char* name, const Tensor& features,
                                   const Tensor& reference, const Tensor* logits,
                                   const Tensor* labels, double beta, double temperature,
                                   const std::string& reduction, bool autocast) {
  Call call(name, "features", features);
  FeatureKl op;
  const Inputs inputs = take_inputs(call, op, reference, logits, labels, beta, temperature);
  const Dtype dtype = call.result_dtype(
      {op.features.dtype, op.reference.dtype, inputs.logits.value_or(inputs.reference).dtype},
      autocast);
  Tensor loss = call.loss(op, call.reduction(reduction), dtype);
  Tensor saved = call.empty({call.samples(), FeatureKl::kSlots}, call.working_dtype());
  op.saved = {saved.data_ptr()};
  call.launch(op);
  return {std::move(loss), std::move(saved)};
}

std::tuple<Tensor, Tensor> kl(const Tensor& features, const Tensor& reference, double temperature,
                              std::string reduction, bool autocast) {
  return forward("feature_kl", features, reference, nullptr, nullptr, 1, temperature, reduction,
                 autocast);
}

std::tuple<Tensor, Tensor> bottleneck(const Tensor& logits, const Tensor& labels,
                                      const Tensor& features, const Tensor& reference, double beta,
                                      double temperature, std::string reduction, bool autocast) {
  return forward("information_bottleneck_loss", features, reference, &logits, &labels, beta,
                 temperature, reduction, autocast);
}

// The gradients of features, reference and logits. One whose bit in `wanted` is 0 is left empty.
std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad_output, const Tensor& saved,
                                            const Tensor& features, const Tensor& reference,
                                            OptionalTensor logits, OptionalTensor labels,
                                            double beta, double temperature, std::string reduction,
                                            int64_t wanted) {
  Call call("feature_kl_backward", "features", features);
  call.check(!logits == !labels && (logits || !(wanted & 4)), "logits or labels are missing");
  FeatureKlBackward op;
  const Inputs inputs = take_inputs(call, op, reference, logits ? &*logits : nullptr,
                                    labels ? &*labels : nullptr, beta, temperature);
  const Argument numbers = call.numbers("saved", saved);
  call.check(numbers.sizes.equals({call.samples(), FeatureKl::kSlots}) && saved.is_contiguous() &&
                 numbers.dtype == call.working_dtype(),
             "saved is not what the forward pass returned");
  op.saved = {numbers.data};
  op.upstream = call.upstream(grad_output, call.reduction(reduction));

  const auto gradient_for = [&](const Argument& input, bool is_wanted) {
    return is_wanted ? call.empty_like(input) : call.empty({0}, call.lead().dtype);
  };
  Tensor features_gradient = gradient_for(call.lead(), wanted & 1);
  Tensor reference_gradient = gradient_for(inputs.reference, wanted & 2);
  Tensor logits_gradient = gradient_for(inputs.logits.value_or(call.lead()), wanted & 4);
  if (wanted & 1) op.features_gradient = call.rows(call.output(features_gradient));
  if (wanted & 2) op.reference_gradient = call.rows(call.output(reference_gradient));
  if (wanted & 4) op.logits_gradient = call.own_rows(call.output(logits_gradient));
  op.logits_gradient.side = true;
  call.launch(op);
  return {std::move(features_gradient), std::move(reference_gradient), std::move(logits_gradient)};
}

}  // namespace

RK_REGISTER(kl, "feature_kl",
            "(Tensor features, Tensor reference, float temperature, str reduction, bool autocast)"
            " -> (Tensor, Tensor)")
RK_REGISTER(bottleneck, "information_bottleneck_loss",
            "(Tensor logits, Tensor labels, Tensor features, Tensor reference, float beta,"
            " float temperature, str reduction, bool autocast) -> (Tensor, Tensor)")
RK_REGISTER(backward, "feature_kl_backward",
            "(Tensor grad_output, Tensor saved, Tensor features, Tensor reference, Tensor? logits,"
            " Tensor? labels, float beta, float temperature, str reduction, int wanted)"
            " -> (Tensor, Tensor, Tensor)")

}  // namespace rk::binding
