"""FGSM, BIM, PGD and MIM: one loop of projected gradient steps.

docs/attacks.md describes the keywords that they share.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustkernels._utils.modules import Model
from robustkernels._utils.torch_private import untraced
from robustkernels.attacks.engine import Engine, EngineOptions, open_engine
from robustkernels.attacks.objectives import Loss, make_objective
from robustkernels.attacks.problem import Bounds, Budget
from robustkernels.attacks.working_set import WorkingSet
from robustkernels.ops.step import l2_step_, linf_step_

# The KL divergence is flat at the clean input, so it starts from this share of the ball.
_KL_START = 1 / 32


@untraced
def fgsm(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    eps: Budget,
    norm: str = "linf",
    loss: Loss = "ce",
    targeted: bool = False,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
    generator: torch.Generator | None = None,
    options: EngineOptions | None = None,
) -> Tensor:
    """One step of length `eps` (Goodfellow et al., 2015)."""
    plan = _Plan(eps, 1, eps, norm, loss, targeted, generator)
    return _attack("fgsm", model, x, y, plan, bounds, mask, options)


@untraced
def bim(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    eps: Budget,
    steps: int = 10,
    step_size: Budget | None = None,
    norm: str = "linf",
    stop_on_success: bool = False,
    loss: Loss = "ce",
    targeted: bool = False,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
    generator: torch.Generator | None = None,
    options: EngineOptions | None = None,
) -> Tensor:
    """Projected steps from the clean input (Kurakin et al., 2017)."""
    plan = _Plan(eps, steps, step_size, norm, loss, targeted, generator, stop_on_success)
    return _attack("bim", model, x, y, plan, bounds, mask, options)


@untraced
def pgd(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    eps: Budget,
    steps: int = 10,
    step_size: Budget | None = None,
    norm: str = "linf",
    restarts: int = 1,
    random_start: bool = True,
    stop_on_success: bool = False,
    loss: Loss = "ce",
    targeted: bool = False,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
    generator: torch.Generator | None = None,
    options: EngineOptions | None = None,
) -> Tensor:
    """Projected steps from a uniformly random point of the ball (Madry et al., 2018).

    Of the `restarts` runs, a sample keeps the first that succeeds, or else the highest loss.
    `stop_on_success` ends a sample at its first adversarial iterate, or when its iterates repeat.
    """
    plan = _Plan(eps, steps, step_size, norm, loss, targeted, generator, stop_on_success)
    plan.restarts, plan.random_start = restarts, random_start
    return _attack("pgd", model, x, y, plan, bounds, mask, options)


@untraced
def mim(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    eps: Budget,
    steps: int = 10,
    step_size: Budget | None = None,
    norm: str = "linf",
    decay: float = 1.0,
    stop_on_success: bool = False,
    loss: Loss = "ce",
    targeted: bool = False,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
    generator: torch.Generator | None = None,
    options: EngineOptions | None = None,
) -> Tensor:
    """BIM along the momentum of the normalised gradient (Dong et al., 2018)."""
    plan = _Plan(eps, steps, step_size, norm, loss, targeted, generator, stop_on_success)
    plan.decay = decay
    return _attack("mim", model, x, y, plan, bounds, mask, options)


@dataclass
class _Plan:
    eps: Budget
    steps: int
    step_size: Budget | None
    norm: str
    loss: Loss
    targeted: bool
    generator: torch.Generator | None
    stop_on_success: bool = False
    restarts: int = 1
    random_start: bool = False
    decay: float | None = None


def _attack(
    name: str,
    model: Model,
    x: Tensor,
    y: Tensor | None,
    plan: _Plan,
    bounds: Bounds,
    mask: Tensor | None,
    options: EngineOptions | None,
) -> Tensor:
    with open_engine(
        name, model, x, y, bounds=bounds, mask=mask, options=options, passes=plan.steps
    ) as engine:
        return engine.problem.result(_Ascender(engine, plan).run())


def ball_noise(
    like: Tensor, norm: str, mask: Tensor | None, generator: torch.Generator | None
) -> Tensor:
    """Rows drawn uniformly from the unit ball of the features that `mask` allows."""
    noise = torch.empty_like(like, device=generator.device if generator else like.device)
    if norm == "linf":
        noise = noise.uniform_(-1, 1, generator=generator).to(like.device)
        return noise if mask is None else noise.mul_(mask)
    share = noise.new_empty(len(like), 1).uniform_(generator=generator).to(like.device)
    noise = noise.normal_(generator=generator).to(like.device)
    if mask is not None:
        noise *= mask
    features = like.shape[1] if mask is None else mask.sum(1, keepdim=True)
    return noise.mul_(share ** (1 / features) / noise.norm(dim=1, keepdim=True).clamp_min(1e-12))


class _Ascender:
    def __init__(self, engine: Engine, plan: _Plan) -> None:
        self.engine, self.problem, self.plan = engine, engine.problem, plan
        self.problem.check_counts(0, steps=plan.steps)
        self.problem.check_counts(1, restarts=plan.restarts)
        self.problem.check_sizes(decay=plan.decay or 0)
        self.objective = make_objective(engine, plan.loss, plan.targeted)
        self.eps = self.problem.radius(plan.eps, plan.norm)
        if plan.step_size is None:  # Enough to cross the ball, with some to spare.
            self.step_size = self.eps * max(0.25, 2.5 / max(plan.steps, 1))
        elif plan.step_size is plan.eps:
            self.step_size = self.eps
        else:
            self.step_size = self.problem.per_sample("step_size", plan.step_size)

    def run(self) -> Tensor:
        clean, plan = self.problem.clean, self.plan
        if not clean.numel():
            return clean.clone()
        self.labels = self.engine.labels(plan.targeted)
        self.clean_logits = self.engine.logits(clean) if plan.loss == "kl" else None
        if plan.restarts == 1 and not plan.stop_on_success:
            batch = self._start()
            for _ in range(plan.steps):
                self._step(
                    batch, self.engine.ascent(self.objective, *self._arguments(batch)).gradient
                )
            result: Tensor = batch.x_adv
            return result

        best, best_value = clean, torch.full_like(self.eps, -torch.inf)
        fooled = torch.zeros_like(self.eps, dtype=torch.bool)
        for _ in range(plan.restarts):
            batch = self._start()
            batch.finish(fooled)
            if not batch.shrink(now=True):
                break
            found, value, success = best.clone(), best_value.clone(), torch.zeros_like(fooled)
            self._run_once(batch, found, value, success)
            best = torch.where((success | (value > best_value))[:, None], found, best)
            best_value, fooled = torch.maximum(best_value, value), fooled | success
        return best

    def _start(self) -> WorkingSet:
        """Noise is drawn for every sample, so none depends on whether the others have finished."""
        problem, plan = self.problem, self.plan
        if plan.random_start or plan.loss == "kl":
            noise = ball_noise(problem.clean, plan.norm, problem.mask, plan.generator)
            radius = self.eps[:, None] * (1 if plan.random_start else _KL_START)
            x_adv = problem.clip(noise.mul_(radius).add_(problem.clean))
        else:
            x_adv = problem.clean.clone()
        return self.engine.working_set(
            x_adv=x_adv,
            clean=problem.clean,
            mask=problem.mask,
            labels=self.labels,
            clean_logits=self.clean_logits,
            eps=self.eps,
            step_size=self.step_size,
            momentum=None if plan.decay is None else torch.zeros_like(x_adv),
        )

    def _run_once(self, batch: WorkingSet, found: Tensor, value: Tensor, success: Tensor) -> None:
        """Fills in each running sample's last iterate, its loss and whether it is adversarial."""
        engine, plan = self.engine, self.plan
        # A repeat proves a cycle only if a step depends on nothing but the iterate.
        seeks_cycles = (
            plan.stop_on_success
            and plan.decay is None
            and engine.is_deterministic(self.objective, *self._arguments(batch))
        )
        batch.recent, batch.recent_value = None, None
        for step in range(plan.steps):
            ascent = engine.ascent(self.objective, *self._arguments(batch))
            if not plan.stop_on_success:
                self._step(batch, ascent.gradient)
                continue
            outcome = (found, batch.x_adv), (value, ascent.value), (success, ascent.success)
            batch.finish(ascent.success, *outcome)
            if seeks_cycles and step % 2 == 0:
                batch.older, batch.older_value = batch.recent, batch.recent_value
                batch.recent, batch.recent_value = batch.x_adv.clone(), ascent.value
            self._step(batch, ascent.gradient)
            if seeks_cycles and step % 2 == 1:
                _finish_cycles(batch, found, value)
            if not batch.shrink():
                return
        x_adv, *per_sample = self._arguments(batch)
        last_value, _, last_success = self.objective(engine.logits(x_adv), *per_sample)
        batch.finish(batch.running, (found, x_adv), (value, last_value), (success, last_success))

    def _arguments(self, batch: WorkingSet) -> tuple[Tensor, ...]:
        """The iterate as the caller would get it, and what the objective takes besides logits."""
        x_adv = self.problem.representable(batch.x_adv, batch.clean).to(batch.x_adv.dtype)
        extra = () if batch.clean_logits is None else (batch.clean_logits,)
        return x_adv, batch.labels, *extra

    def _step(self, batch: WorkingSet, gradient: Tensor) -> None:
        (linf_step_ if self.plan.norm == "linf" else l2_step_)(
            batch.x_adv,
            batch.clean,
            gradient,
            step_size=batch.step_size,
            eps=batch.eps,
            bounds=self.problem.bounds,
            mask=batch.mask,
            momentum=batch.momentum,
            decay=self.plan.decay or 0.0,
        )


def _finish_cycles(batch: WorkingSet, found: Tensor, value: Tensor) -> None:
    """Ends samples that are back where they were two or four steps ago: the usual periods."""
    for earlier, its_value in (batch.recent, batch.recent_value), (batch.older, batch.older_value):
        if earlier is not None:
            # On a CPU this is several times faster than `==` and `all`.
            is_back = (batch.x_adv - earlier).abs_().amax(1) == 0
            batch.finish(is_back, (found, earlier), (value, its_value))
