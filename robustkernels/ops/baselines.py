"""The fastest plain PyTorch formulas that we found, as yardsticks for the kernels' speed.

They stay in the inputs' precision and guard against nothing, so they are wrong on inputs that the
ops and `reference` handle. Use them for timing only.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def branch_average(logits: Tensor) -> Tensor:
    return logits.softmax(2).mean(1).log()


def _logdet(probabilities: Tensor, labels: Tensor, jitter: float) -> Tensor:
    _, branches, classes = probabilities.shape
    keep = torch.arange(classes, device=labels.device) != labels[:, None, None]
    rows = probabilities * keep
    # Normalising the small Gram matrix is cheaper than normalising the rows.
    gram = rows @ rows.mT
    scale = gram.diagonal(dim1=1, dim2=2).rsqrt()
    identity = torch.eye(branches, device=gram.device, dtype=gram.dtype)
    cosines = gram * scale[:, :, None] * scale[:, None, :] + jitter * identity
    return torch.linalg.slogdet(cosines).logabsdet


def logdet_diversity(logits: Tensor, labels: Tensor, *, jitter: float = 1e-6) -> Tensor:
    return _logdet(logits.softmax(2), labels, jitter).mean()


def ensemble_diversity_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    weights: Tensor | None = None,
    gamma: float = 1.0,
    mu: float = 0.01,
    output_weight: float = 1.0,
    jitter: float = 1e-6,
) -> Tensor:
    p = logits.softmax(2)
    at_label = p.gather(2, labels[:, None, None].expand(-1, p.shape[1], 1)).squeeze(2)
    log_at_label = at_label.log() if weights is None else at_label.log() * weights
    mixture = (p if weights is None else p * weights[:, None]).mean(1)
    loss = gamma * (mixture * mixture.log()).sum(1) - log_at_label.sum(1)
    return (loss - output_weight * at_label.mean(1).log() - mu * _logdet(p, labels, jitter)).mean()


def feature_kl(features: Tensor, reference: Tensor, *, temperature: float = 1.0) -> Tensor:
    if temperature != 1:
        features, reference = features / temperature, reference / temperature
    log_p, log_q = features.flatten(1).log_softmax(1), reference.flatten(1).log_softmax(1)
    return (log_p.exp() * (log_p - log_q)).sum() / len(features)


def information_bottleneck_loss(
    logits: Tensor,
    labels: Tensor,
    features: Tensor,
    reference: Tensor,
    *,
    beta: float,
    temperature: float = 1.0,
) -> Tensor:
    kl = feature_kl(features, reference, temperature=temperature)
    return torch.add(F.cross_entropy(logits, labels), kl, alpha=beta)


def linf_step_(x_adv: Tensor, x: Tensor, grad: Tensor, *, step_size: float, eps: float) -> Tensor:
    return x_adv.add_(grad.sign(), alpha=step_size).sub_(x).clamp_(-eps, eps).add_(x).clamp_(0, 1)


def l2_step_(x_adv: Tensor, x: Tensor, grad: Tensor, *, step_size: float, eps: float) -> Tensor:
    def norm(values: Tensor) -> Tensor:
        return torch.linalg.vector_norm(values, dim=tuple(range(1, x.dim())), keepdim=True)

    delta = x_adv.addcdiv_(grad, norm(grad).clamp_(1e-12, math.inf), value=step_size).sub_(x)
    return delta.mul_((eps / norm(delta)).clamp_(max=1)).add_(x).clamp_(0, 1)
