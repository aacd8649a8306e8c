#include <cmath>
#include <tuple>

#include "call.h"

namespace rk::binding {
namespace {

std::tuple<Tensor, Tensor, Tensor> attack_loss(const Tensor& logits, const Tensor& labels,
                                               std::string kind, bool targeted,
                                               OptionalTensor rivals, double confidence,
                                               OptionalTensor confidences, double tolerance) {
  Call call("attack_loss", "logits", logits);
  const Shape shape = call.lead().sizes;
  call.check(shape.size() == 2 && shape[1] >= 2 && shape[1] <= kWidestRankedRow,
             "logits must have shape [batch, classes], with 2 to 2^24 classes, not ", shape);
  call.check(kind == "log_odds" || kind == "margin" || kind == "dlr",
             "kind must be 'log_odds', 'margin' or 'dlr', not '", kind, "'");
  call.check(tolerance >= 0 && std::isfinite(tolerance), "tolerance must be finite and >= 0, not ",
             tolerance);
  using Kind = AttackLoss::Kind;
  AttackLoss op;
  op.kind = kind == "dlr" ? Kind::dlr : kind == "margin" ? Kind::margin : Kind::log_odds;
  op.targeted = targeted;
  op.tolerance = tolerance;
  op.logits = call.rows(call.lead());
  op.labels = call.labels("labels", labels, shape[1]);
  if (rivals) op.rivals = call.labels("rivals", *rivals, shape[1]);
  op.confidence = call.per_sample("confidence", confidences, confidence, call.samples());

  Tensor value = call.loss(op, Reduction::none, call.working_dtype());
  Tensor gradient = call.empty(shape, call.working_dtype());
  Tensor verdict = call.empty({call.samples()}, Dtype::u8);
  op.gradient = call.rows(call.output(gradient));
  op.verdict = {verdict.data_ptr(), Dtype::u8, 1};
  if (call.samples() > 0) call.launch(op);
  return {value, gradient, verdict};
}

}  // namespace

RK_REGISTER(attack_loss, "attack_loss",
            "(Tensor logits, Tensor labels, str kind, bool targeted, Tensor? rivals,"
            " float confidence, Tensor? confidences, float tolerance) -> (Tensor, Tensor, Tensor)")

}  // namespace rk::binding
