#include "branches.h"

namespace rk::binding {
namespace {

Tensor forward(const Tensor& logits, bool autocast) {
  Call call("branch_average", "logits", logits);
  BranchAverage op;
  take_branches(call, op);
  Tensor average =
      call.empty({call.samples(), op.classes}, call.result_dtype({call.lead().dtype}, autocast));
  op.average = call.own_rows(call.output(average));
  call.launch(op);
  return average;
}

Tensor backward(const Tensor& grad_output, const Tensor& logits) {
  Call call("branch_average", "logits", logits);
  BranchAverageBackward op;
  take_branches(call, op);
  const Argument upstream = call.floats("grad_output", grad_output);
  call.check(upstream.sizes.equals({call.samples(), op.classes}),
             "grad_output must have shape [batch, classes], not ", upstream.sizes);
  Tensor gradient = call.empty(call.lead().sizes, call.lead().dtype);
  op.upstream = call.own_rows(upstream);
  op.gradient = call.rows(call.output(gradient));
  call.launch(op);
  return gradient;
}

}  // namespace

RK_REGISTER(forward, "branch_average", "(Tensor logits, bool autocast) -> Tensor")
RK_REGISTER(backward, "branch_average_backward", "(Tensor grad_output, Tensor logits) -> Tensor")

}  // namespace rk::binding
