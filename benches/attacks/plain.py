"""Linf attacks in plain PyTorch, for a machine without other libraries.

They are called as torchattacks' are, so that a benchmark can take either.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass
class PGD:
    model: torch.nn.Module
    eps: float = 8 / 255
    alpha: float = 2 / 255
    steps: int = 10
    random_start: bool = True
    in_train_mode = False

    def set_model_training_mode(self, in_train_mode, *_):
        self.in_train_mode = in_train_mode

    def start_and_loss(self, x, y):
        noise = torch.empty_like(x).uniform_(-self.eps, self.eps) if self.random_start else 0
        return (x + noise).clamp(0, 1), lambda logits: F.cross_entropy(logits, y)

    def __call__(self, x, y):
        was_training = self.model.training
        self.model.train(self.in_train_mode)
        x_adv, loss = self.start_and_loss(x, y)
        for _ in range(self.steps):
            (gradient,) = torch.autograd.grad(loss(self.model(x_adv.requires_grad_())), x_adv)
            shift = x_adv.detach() + self.alpha * gradient.sign() - x
            x_adv = (x + shift.clamp(-self.eps, self.eps)).clamp(0, 1)
        self.model.train(was_training)
        return x_adv


@dataclass
class FFGSM(PGD):
    steps: int = 1


class TPGD(PGD):
    def start_and_loss(self, x, y):
        with torch.no_grad():
            clean = self.model(x).softmax(1)
        start = x + 0.001 * torch.randn_like(x)
        return start, lambda logits: F.kl_div(logits.log_softmax(1), clean, reduction="sum")
