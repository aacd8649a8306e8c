import torch
from torch import nn

from robustkernels.engine.fast_copy import make_fast_copy


class Wired(nn.Module):
    """Between a stem and a head: a convolution and a BatchNorm, connected by `wiring`."""

    def __init__(self, wiring):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 10, 1), nn.Linear(360, 4)
        self.conv, self.norm, self.wiring = nn.Conv2d(10, 10, 3, 1, 1), nn.BatchNorm2d(10), wiring

    def forward(self, x):
        return self.head(self.wiring(self, self.stem(x)).flatten(1))


@torch.no_grad()
def randomised(model):
    """In eval mode, with BatchNorm layers that are far from the identity."""
    for layer in model.modules():
        if getattr(layer, "running_var", None) is not None:
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.5, 2)
            if layer.weight is not None:
                layer.weight.uniform_(0.5, 1.5)[::3].neg_()
                layer.bias.normal_(0, 0.1)
    return model.eval()


def logits_and_gradient(model, x):
    leaf = x.detach().requires_grad_()
    logits = model(leaf)
    grad_output = torch.arange(logits.numel()).cos().view_as(logits).to(logits)
    return logits.detach(), torch.autograd.grad(logits, leaf, grad_output)[0]


def checked_copy(model, x, logit_error=1e-4, gradient_error=1e-4):
    """The copy, once it has matched the model on the whole batch and on one sample."""
    copy = make_fast_copy(model, x, None, 10**6)
    assert not isinstance(copy, str), copy
    for batch in (x, x[-1:]):
        logits, gradient = logits_and_gradient(lambda x: model(x.clone()), batch)
        found = logits_and_gradient(copy.model, batch)
        with torch.no_grad():
            assert torch.equal(copy.model(batch), found[0])
        assert (found[0] - logits).norm() <= logit_error * logits.norm()
        assert (found[1] - gradient).norm() <= gradient_error * gradient.norm() > 0
    return copy
