"""Each method as its users write it today: plain PyTorch, with torchattacks if it is installed.

Each function takes the model and gives one that yields a batch's losses.
"""

import copy
import importlib.util

import torch
import torch.nn.functional as F
from torch import nn

from robustkernels.ops import baselines

EPS = 8 / 255
if importlib.util.find_spec("torchattacks"):
    import torchattacks as attacks
else:
    from benches.attacks import plain as attacks


class Branches(nn.Module):
    """A model with exits or members, without our kernel for their average."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, each=False):
        logits = self.model.branches(x)
        return logits if each else baselines.branch_average(logits)


class Features(nn.Module):
    """Also gives the input of the last linear layer."""

    def __init__(self, model):
        super().__init__()
        name, self.last = [m for m in model.named_modules() if isinstance(m[1], nn.Linear)][-1]
        model.set_submodule(name, nn.Identity())
        self.model = model

    def forward(self, x, both=False):
        features = self.model(x)
        return (self.last(features), features) if both else self.last(features)


def standard(model):
    def losses(x, y):
        yield F.cross_entropy(model(x), y)

    return losses


def _diversity(model, x, y, **settings):
    return baselines.ensemble_diversity_loss(model(x, each=True), y, **settings)


def _weights(model):
    return torch.tensor([1.0, 2.0, 3.0], device=next(model.parameters()).device)


def diversity(model):
    def losses(x, y):
        yield _diversity(model, x, y, weights=weights)

    weights = _weights(model)
    return losses


def adp(model):
    def losses(x, y):
        yield _diversity(model, x, y, gamma=2, mu=0.5, output_weight=0)

    return losses


def adversarial_diversity(model):
    def losses(x, y):
        attack.eps = float(torch.empty(()).uniform_(0.01, 0.05))
        attack.alpha = attack.eps / 4
        yield sum(_diversity(model, batch, y, weights=weights) for batch in (attack(x, y), x))

    attack, weights = attacks.PGD(model, steps=10), _weights(model)
    return losses


def _fast_step(model):
    attack = attacks.FFGSM(model, EPS, 1.25 * EPS)
    attack.set_model_training_mode(True, True, True)
    return attack


def _trained_on(model, attack):
    def losses(x, y):
        yield F.cross_entropy(model(attack(x, y)), y)

    return losses


def fast_at(model):
    return _trained_on(model, _fast_step(model))


def pgd_at(model):
    return _trained_on(model, attacks.PGD(model, EPS, EPS / 4, 10))


def trades(model):
    def losses(x, y):
        x_adv, logits = attack(x, y), model(x)
        divergence = F.kl_div(model(x_adv).log_softmax(1), logits.softmax(1), reduction="batchmean")
        yield F.cross_entropy(logits, y) + 6 * divergence

    attack = attacks.TPGD(model, EPS, EPS / 4, 10)
    return losses


def information_bottleneck(model):
    def losses(x, y):
        with torch.no_grad():
            _, reference = teacher(x, both=True)
        for batch in (attack(x, y), x):
            logits, features = model(batch, both=True)
            yield baselines.information_bottleneck_loss(logits, y, features, reference, beta=1e-5)

    attack, teacher = _fast_step(model), copy.deepcopy(model).eval()
    return losses


def adt(model):
    def attack(x, y):
        mean, spread = (torch.zeros_like(x, requires_grad=True) for _ in range(2))
        optimizer = torch.optim.Adam([mean, spread], 0.3, betas=(0.0, 0.0))

        def draw():
            deviation = F.softplus(spread)
            squashed = torch.tanh(mean + deviation * torch.randn_like(x))
            entropy = (deviation.log() + (1 - squashed.square() + 1e-8).log()).mean()
            return (x + EPS * squashed).clamp(0, 1), entropy

        model.eval()
        for _ in range(7):
            optimizer.zero_grad()
            for _ in range(5):
                x_adv, entropy = draw()
                (-F.cross_entropy(model(x_adv), y) - 0.01 * entropy).backward(inputs=[mean, spread])
            optimizer.step()
        model.train()
        return draw()[0].detach()

    return _trained_on(model, attack)


def feature_scatter(model):
    def losses(x, y):
        model.eval()
        start = (x + torch.empty_like(x).uniform_(-EPS, EPS)).clamp(0, 1).requires_grad_()
        with torch.no_grad():
            anchors = F.normalize(model(x))
        cost = 1 - F.normalize(model(start)) @ anchors.T
        kernel = (cost.detach().double() / -0.01).exp()
        rows = torch.ones_like(kernel[0])
        for _ in range(50):
            columns = 1 / (rows @ kernel)
            rows = 1 / (kernel @ columns)
        (slope,) = torch.autograd.grad((rows[:, None] * kernel * columns * cost).sum(), start)
        x_adv = (start.detach() + EPS * slope.sign()).clamp(x - EPS, x + EPS).clamp(0, 1)
        model.train()
        yield F.cross_entropy(model(x_adv), y, label_smoothing=5 / 9)

    return losses


# By the name of our recipe: what wraps the model, and the method.
METHODS = {
    "standard": (None, standard),
    "f+d": (Branches, diversity),
    "adp": (Branches, adp),
    "ib": (Features, information_bottleneck),
    "fast-at": (None, fast_at),
    "feature-scatter": (None, feature_scatter),
    "pgd-at": (None, pgd_at),
    "trades": (None, trades),
    "advt+f+d": (Branches, adversarial_diversity),
    "adt": (None, adt),
}
