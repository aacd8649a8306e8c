"""A first look at the model: whether it can be evaluated, and how to know it again."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robustkernels._utils.identity import digest, identity_of
from robustkernels._utils.seeds import seeded
from robustkernels.attacks import AttackContext
from robustkernels.data.npz import layout_hint
from robustkernels.engine.backends import true_float32

SAMPLES = 4
_REPEATS, _CALLS_ON_ONE_SAMPLE = 20, 60
# Another device rounds the logits otherwise, and a ReLU's slope can turn on that rounding.
_TOLERANCES = {"logits": 1e-3, "nearby logits": 1e-3, "gradient": 0.05}
_PLUMBING = frozenset(["__get__", "clone", "contiguous", "cpu", "cuda", "detach", "to"])
_WAY_ROUND = (
    "evaluate passes subsets of the samples, in any order. If the model holds other inputs for "
    "each sample, join them to x and keep them fixed with mask="
)


class Fingerprint(NamedTuple):
    """A model may be any function, so it is known by what it does, whatever wraps it."""

    digests: dict[str, str]  # Of its weights, and of the operations that it runs.
    responses: dict[str, Tensor]

    def without_source(self) -> "Fingerprint":
        """For another rank, whose code may read its own rank or device."""
        return self._replace(digests={k: v for k, v in self.digests.items() if k != "source"})

    def difference(self, other: "Fingerprint") -> str | None:
        """The first of its own parts that `other` does not share."""
        for name, value in self.digests.items():
            if other.digests.get(name) != value:
                return name
        for name, before in self.responses.items():
            now = other.responses.get(name)
            if now is None or before.shape != now.shape:
                return name
            before, now = before.nan_to_num(0, 0, 0).double(), now.nan_to_num(0, 0, 0).double()
            if (now - before).norm() > _TOLERANCES[name] * before.norm():
                return name
        return None


class Traits(NamedTuple):
    is_random: bool = False
    mixes_samples: bool = False


def first_look(context: AttackContext, batch: Tensor) -> tuple[Fingerprint, Traits]:
    """For a context of the first few samples of `batch`."""
    engine, classifier, samples = context.engine, context.engine.classifier, context.samples
    try:
        context.remaining()
    except (RuntimeError, IndexError) as error:
        raise ValueError(
            f"evaluate: the model fails on a batch of {engine.x.dtype} of shape "
            f"{list(engine.x.shape)}: {error}{layout_hint(engine.x.shape[1:])}\n{_WAY_ROUND}"
        ) from error
    mixes = len(samples) > 1 and classifier.mixes_samples(batch)
    is_random = classifier.is_random(engine.x, 4) or classifier.is_random(
        engine.x if mixes else engine.x[:1], _CALLS_ON_ONE_SAMPLE
    )
    if mixes and not is_random and _depends_on_order(context):
        raise ValueError(
            f"evaluate: a sample's logits depend on its place in the batch. {_WAY_ROUND}"
        )
    first = _fingerprint(context)
    others = [_fingerprint(context) for _ in range(_REPEATS if is_random else 0)]
    if any(map(first.difference, others)):  # It has a generator of its own.
        steady = [
            name
            for name in first.digests
            if all(other.digests[name] == first.digests[name] for other in others)
        ]
        first = Fingerprint({name: first.digests[name] for name in steady}, {})
    if not len(first.responses.get("gradient", ())):  # Part of what it does is hidden from torch.
        first.digests["source"] = _hashed(identity_of(classifier.model, weights=False))
    return first, Traits(is_random, mixes)


def _depends_on_order(context: AttackContext) -> bool:
    engine, logits = context.engine, context.clean_logits
    flipped = engine.predict(context.region.inputs.flip(0), context.samples)[0].flip(0)
    return bool((flipped - logits).abs().max() > 8 * engine.tolerance * logits.abs().max())


def _fingerprint(context: AttackContext) -> Fingerprint:
    engine, samples = context.engine, context.samples
    nearby = context.region.searched_inputs(context.random_start(samples, "fingerprint"))
    with seeded(0, samples.device), true_float32():
        with _Operations() as operations:
            engine.classifier(engine.x)
        gradient = engine.own_gradient(context.objective("ce"), nearby, samples, context.labels)
        responses = {
            "nearby logits": engine.predict(nearby, samples)[0].cpu(),
            "gradient": torch.zeros(0) if gradient is None else gradient.cpu(),
        }
    tensors = (t for each in (engine, engine.surrogate) if each for t in each.classifier.tensors())
    weights = sorted({digest(tensor) for tensor in tensors if tensor.is_floating_point()})
    return Fingerprint({"weights": _hashed(weights), "code": _hashed(operations.seen)}, responses)


def _hashed(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class _Operations(TorchFunctionMode):
    """The operations that make a tensor, with the numbers that they are given."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[object] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if isinstance(result, Tensor) and name not in _PLUMBING:
            given = (*args, *(kwargs or {}).values())
            self.seen.append((name, [value for value in given if isinstance(value, int | float)]))
        return result
