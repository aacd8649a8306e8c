"""The stronger attacks that follow the schedule when a model shows signs of masked gradients."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robustkernels.attacks import AttackContext
from robustkernels.attacks.apgd import run_apgd
from robustkernels.attacks.region import clip
from robustkernels.engine.classifier import Classifier
from robustkernels.engine.passes import Engine
from robustkernels.evaluation.random_models import RandomContext
from robustkernels.evaluation.stages import PlannedStage, standard_stages

Plan = Callable[[bool], Iterable[PlannedStage]]  # The stages for a model with or without gradients.

_FLOOR_DIVISIONS = frozenset(["__floordiv__", "floor_divide"])
_ROUNDINGS = frozenset(["round", "floor", "ceil", "trunc", "fix"])
_BLUR_DRAWS, _BLUR_STEPS, _BLUR_TARGETS = 8, 30, 3
_MOST_REPEATS = 4


def escalated_stages(
    context: AttackContext, has_gradients: bool, schedule: Plan
) -> Iterator[PlannedStage]:
    """Two cures for the gradient, the standard protocol, and more of it while that still pays."""
    is_random = isinstance(context, RandomContext)
    if context.engine.surrogate is None:
        if _rounds_its_values(context.engine):
            yield PlannedStage(
                "straight-through", "gradient", partial(_past_rounding, context, schedule)
            )
        if has_gradients:
            blurred = partial(_on_blurred_gradients, context, schedule if is_random else None)
            yield PlannedStage("blurred", "gradient", blurred)
    if is_random:  # The standard attacks would stop at the first draw that is wrong.
        yield from schedule(False) if has_gradients else ()
        return
    standard = [
        stage for stage in standard_stages(context) if has_gradients or stage.kind == "black-box"
    ]
    yield from (stage._replace(name=f"full {stage.name}") for stage in standard)
    yield PlannedStage("repeats", "other", partial(_repeat, context, standard))


def _repeat(context: AttackContext, stages: list[PlannedStage]) -> None:
    """On a rough surface a run succeeds by luck, so one set of runs does not match another's."""
    noise = context.noise
    for number in range(_MOST_REPEATS):
        context.noise, before = (
            noise.reseeded(noise.seed, "repeat", number),
            len(context.remaining()),
        )
        for stage in stages:
            if stage.name != "fab-t":  # It draws no noise.
                stage.run()
        if len(context.remaining()) == before:
            break
    context.noise = noise


def _past_rounding(context: AttackContext, schedule: Plan) -> None:
    classifier = context.engine.classifier

    def model(x: Tensor) -> Tensor:
        with _StraightThroughRounding():
            return classifier(x)

    with context.engine.using(surrogate=_engine_for(model, context.engine)):
        _follow_gradients(schedule)


def _follow_gradients(schedule: Plan) -> None:
    for stage in schedule(True):
        if stage.kind != "black-box":
            stage.run()


def _on_blurred_gradients(context: AttackContext, schedule: Plan | None) -> None:
    """The mean gradient around a point sees the trend of jumps that the gradient there cannot."""
    engine, region = context.engine, context.region
    radius = region.eps.median() / region.norm.diameter(region.clean.shape[1])
    width = radius if region.scale is None else radius * region.scale

    def model(x: Tensor) -> Tensor:
        rows = x.reshape(len(x), -1)
        nearby = clip(rows.detach() + width * (2 * torch.rand_like(rows) - 1), region.input_bounds)
        return engine.classifier((nearby.to(x.dtype) + (rows - rows.detach())).view(x.shape))

    with engine.using(surrogate=_engine_for(model, engine), draws=_BLUR_DRAWS):
        if schedule:
            _follow_gradients(schedule)
            return
        run_apgd(context, "ce", 0, _BLUR_STEPS)
        if not context.targeted:
            run_apgd(context, "margin", _BLUR_TARGETS, _BLUR_STEPS)


def _engine_for(model: Callable[[Tensor], Tensor], like: Engine) -> Engine:
    classifier = Classifier.of_logits(model, like.classifier.classes, like.classifier.owner)
    return Engine(classifier, like.x, replace(like.options, fast=False), 0, like.batch_size)


def _rounds_its_values(engine: Engine) -> bool:
    with _StraightThroughRounding() as mode:
        gradient = engine.classifier.input_gradient(engine.x[:1], torch.sum)
    return mode.has_acted and gradient is not None


class _StraightThroughRounding(TorchFunctionMode):
    """Gives rounding the derivative 1."""

    has_acted = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_division = name in _FLOOR_DIVISIONS
        is_rounding = is_division or name.removesuffix("_") in _ROUNDINGS
        if not (is_rounding and args and getattr(args[0], "requires_grad", False)):
            return func(*args, **kwargs)
        self.has_acted, (x, *others) = True, args
        smooth = x / others[0] if is_division else x
        rounded = func(x.detach().clone(), *others, **kwargs).detach() + (smooth - smooth.detach())
        return x.copy_(rounded) if name.endswith("_") and not is_division else rounded
