"""Runs someone's attack function as a stage. Nothing that it returns or changes is trusted."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from robustkernels._utils.modules import in_mode
from robustkernels._utils.seeds import seed_for, seeded
from robustkernels._utils.torch_private import hook_tables
from robustkernels.attacks import AttackContext
from robustkernels.data import as_inputs
from robustkernels.engine.classifier import Classifier
from robustkernels.evaluation.settings import Settings


def run_outside(
    name: str,
    attack: Callable[..., Any],
    context: AttackContext,
    settings: Settings,
    eps: float | None,
) -> Tensor:
    """Gives it the remaining samples of one chunk at a time. Flags those that left the ball."""
    region, engine, keys = context.region, context.engine, context.noise.keys
    assert keys is not None
    model: nn.Module = engine.classifier.as_module()
    has_strayed = torch.zeros_like(keys, dtype=torch.bool)

    def count(_: object, inputs: tuple[Tensor, ...]) -> None:
        engine.sample_passes += len(inputs[0]) if inputs else 0

    if engine.surrogate:
        model = _WithSurrogate(model, engine.surrogate.classifier)
    model.register_forward_pre_hook(count)
    remaining = context.remaining()
    numbers = keys[remaining] // settings.batch_size
    for number in numbers.unique().tolist():
        samples = remaining[numbers == number]
        x, y = engine.x[samples], context.labels[samples]
        radii = region.eps[samples].view(-1, *[1] * (x.dim() - 1)) if eps is None else eps
        shared = {"eps": radii, **settings.threat_for(keys[samples], x)}
        shared |= {"targeted": True} if context.targeted else {}
        with (
            _guarded(name, engine.classifier),
            seeded(seed_for(settings.seed, name, number), x.device),
            torch.enable_grad(),
        ):
            result = attack(model, x.clone(), y, **_accepted(name, attack, shared))
        if not hasattr(result, "shape") or tuple(result.shape) != x.shape:
            found = (
                f"shape {tuple(result.shape)}"
                if hasattr(result, "shape")
                else f"a {type(result).__name__}"
            )
            raise ValueError(
                f"evaluate: the attack {name} must return examples of shape {tuple(x.shape)}, "
                f"but returned {found}"
            )
        rows = as_inputs(result).detach().to(region.inputs).reshape(len(x), -1)
        context.verify_inputs(samples, rows)
        has_strayed[samples] = region[samples].is_outside(rows)
    return has_strayed


class _WithSurrogate(nn.Module):
    """The model's logits, with the surrogate's gradient."""

    def __init__(self, model: nn.Module, surrogate: Classifier) -> None:
        super().__init__()
        self.model, self.surrogate, self.training = model, surrogate, False

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            logits = self.model(x.detach())
        if not x.requires_grad:
            return logits
        other = self.surrogate(x)
        return logits + (other - other.detach()).nan_to_num(0)


def _accepted(name: str, attack: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords that it takes. Projection makes up for any other, but not for these two."""
    function = attack.forward if isinstance(attack, torch.nn.Module) else attack
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return keywords
    is_set = "epsilon" in getattr(attack, "keywords", ())  # By a partial.
    if "epsilon" in parameters and "eps" not in parameters and not is_set:
        raise TypeError(f"evaluate: the attack {name} gets its radius as eps, but names it epsilon")
    for key in {"scale", "targeted"} & keywords.keys() - parameters.keys():
        raise TypeError(f"evaluate: the attack {name} takes no {key}, which this run needs")
    return {key: value for key, value in keywords.items() if key in parameters}


@contextmanager
def _guarded(name: str, classifier: Classifier) -> Iterator[None]:
    """Gives the model back its modes, hooks, gradients and weights. A changed weight raises."""
    tensors = [each for each in dict.fromkeys(classifier.tensors()) if each.layout == torch.strided]
    before = [(each.detach().clone(), each.requires_grad, each.grad) for each in tensors]
    for tensor in tensors:
        tensor.grad = None
    hooks = [(table, dict(table)) for each in classifier.modules for table in hook_tables(each)]
    has_changed = False
    try:
        with in_mode(classifier.as_module(), training=False):
            yield
    finally:
        for table, own in hooks:
            for key in table.keys() - own.keys():
                del table[key]
        for tensor, (values, requires_grad, grad) in zip(tensors, before, strict=True):
            if not torch.equal(tensor.nan_to_num(), values.nan_to_num()):
                tensor.data.copy_(values)
                has_changed |= isinstance(tensor, torch.nn.Parameter)
            tensor.requires_grad_(requires_grad).grad = grad
    now = dict.fromkeys(classifier.tensors())
    if has_changed or any(isinstance(t, torch.nn.Parameter) and t not in now for t in tensors):
        raise ValueError(f"evaluate: the attack {name} changed the model's weights")
