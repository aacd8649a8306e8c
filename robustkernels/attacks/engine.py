"""The model's passes, which are most of an attack's time. Every attack runs them through here."""

import math
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robustkernels._utils.modules import Model, unwrap_model
from robustkernels.attacks.problem import Bounds, Problem
from robustkernels.attacks.working_set import WorkingSet
from robustkernels.engine.fast_copy import make_fast_copy
from robustkernels.engine.lending import borrowed
from robustkernels.engine.outputs import are_probabilities, checked_scores, logits_behind
from robustkernels.engine.replay import Batched, Replay

# From logits and per-sample tensors to: a value to ascend, its gradient, and success flags.
Objective = Callable[..., tuple[Tensor, Tensor, Tensor]]

_GPU_POLL_INTERVAL = 8


@dataclass(frozen=True)
class EngineOptions:
    """How an attack runs the model.

    eval_mode: False leaves each module in its own mode. Its statistics are still restored.
    fast: False always runs the model itself, never a private copy with BatchNorm folded.
    precision: torch.bfloat16 or torch.float16 runs the model under autocast.
    replay: runs each pass as a CUDA graph. It has not yet run on a GPU.
    poll_interval: steps between looks at which samples have finished, each of which makes the host
        wait for the device. By default 1 on a CPU and 8 elsewhere.
    """

    eval_mode: bool = True
    fast: bool = True
    precision: torch.dtype | None = None
    replay: bool = False
    poll_interval: int | None = None

    def __post_init__(self) -> None:
        if self.precision not in (None, torch.bfloat16, torch.float16):
            raise ValueError(
                f"precision must be None, torch.bfloat16 or torch.float16, not {self.precision!r}"
            )
        if self.poll_interval is not None and self.poll_interval < 1:
            raise ValueError(f"poll_interval must be at least 1, not {self.poll_interval}")


class Ascent(NamedTuple):
    value: Tensor
    gradient: Tensor  # Of the value, with respect to the input. Always finite.
    success: Tensor


class Engine:
    """Logits and input gradients, for rows in the form of `Problem.clean`.

    `passes` is about how many passes each sample will take.
    """

    def __init__(
        self, model: Model, problem: Problem, options: EngineOptions, passes: int, training: bool
    ) -> None:
        self.problem, self.options = problem, options
        self.classes = 0  # Known after the first pass.
        self.sample_passes = 0
        self._own_model = self._model = model
        self._training = training
        self._device = device = problem.clean.device
        self._poll_interval = options.poll_interval or (
            1 if device.type == "cpu" else _GPU_POLL_INTERVAL
        )
        self._returns_probabilities = False
        self._is_float16 = torch.float16 in (problem.dtype, self._autocast_type())
        self._loss_scale: Tensor | None = None
        self._replays: dict[Batched, Replay] = {}
        self._slice = max(len(problem.clean), 1)
        if options.replay and device.type != "cuda":
            raise ValueError(f"{problem.name}: replay needs a CUDA device, but x is on {device}")

        self.fast_copy = None
        if options.fast and not training:
            x = self._as_input(problem.clean)
            copy = make_fast_copy(model, x, options.precision, passes * len(x))
            self.fast_copy = None if isinstance(copy, str) else copy
        if self.fast_copy:
            self._model = self.fast_copy.model
        # How many class gradients one vectorised backward pass may make.
        self._most_at_once = math.inf if self.fast_copy and not self._is_float16 else 0
        if self.fast_copy and self.fast_copy.slice_size:
            self._slice = self.fast_copy.slice_size
            self._most_at_once = min(self._most_at_once, 2 * self._slice)

    @property
    def tolerance(self) -> float:
        """How far, relative to its size, a logit may move when it is scored in another batch."""
        types = (self.problem.dtype, self._autocast_type() or self.problem.dtype)
        rounding = max(torch.finfo(dtype).eps for dtype in types)
        if self._device.type == "cuda" and rounding > 1e-10:
            rounding = max(rounding, 2.0**-11)  # Convolutions use TF32 by default.
        return min(256 * rounding, max(2 * rounding, 2.0**-10))

    def working_set(self, **state: Tensor | None) -> WorkingSet:
        # In training mode BatchNorm mixes the samples, so none of them may leave.
        return WorkingSet(self._poll_interval, not self._training, **state)

    def labels(self, targeted: bool, clean_logits: Tensor | None = None) -> Tensor:
        """The caller's labels, or else the model's predictions."""
        if self.problem.labels is not None:
            return self.problem.labels
        if targeted:
            raise ValueError(f"{self.problem.name}: a targeted attack needs target classes")
        if clean_logits is None:
            clean_logits = self.exact_logits(self.problem.clean)
        return clean_logits.argmax(1)

    def exact_logits(self, x: Tensor) -> Tensor:
        """In the model's own precision, by the fastest way."""
        return self.logits(x) if self.options.precision is None else self.own_logits(x)

    def logits(self, x: Tensor) -> Tensor:
        self.sample_passes += len(x)
        with self._autocast():
            return self._in_slices(lambda rows: (self._forward(self._model, rows.clone()),), x)[0]

    def own_logits(self, x: Tensor) -> Tensor:
        """From the caller's own model, in its own precision."""
        self.sample_passes += len(x)
        return self._in_slices(lambda rows: (self._forward(self._own_model, rows.clone()),), x)[0]

    def ascent(self, objective: Objective, x: Tensor, *per_sample: Tensor) -> Ascent:
        """One forward and one backward pass for `objective(logits, *per_sample)`."""
        self.sample_passes += len(x)
        return Ascent(*self._run(self._ascent, objective, x, *per_sample))

    def batch_gradient(self, slope: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
        """For a value that couples the samples: `slope(logits, *others)` is its gradient."""
        self.sample_passes += len(x)
        passes = [self._record(rows) for rows in x.split(self._slice)]
        seeds = slope(torch.cat([logits.detach() for _, logits in passes]), *others)
        pairs = zip(passes, seeds.split(self._slice), strict=True)
        return torch.cat([self._backward(*recorded, seed) for recorded, seed in pairs])

    def class_gradients(
        self, choose: Batched, x: Tensor, *per_sample: Tensor
    ) -> tuple[Tensor, ...]:
        """The gradients [B, K, D] of K combinations of each sample's logits, from one forward pass.

        `choose(logits, *per_sample)` gives the combinations [B, K, C], and then any per-sample
        tensors, which are returned after the gradients.
        """
        results = self._run(self._class_gradients, choose, x, *per_sample)
        self.sample_passes += len(x) * results[0].shape[1]
        return results

    def raw_gradient(self, objective: Objective, x: Tensor, *per_sample: Tensor) -> Tensor | None:
        """The own model's gradient with any NaN left in, or None if its output has no gradient."""

        def run(rows: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
            leaf = rows.detach().requires_grad_()
            with torch.enable_grad():
                logits = self._forward(self._own_model, leaf.clone())
            if not logits.requires_grad:
                return ()
            seed = objective(logits.detach(), *others)[1]
            (gradient,) = torch.autograd.grad(logits, leaf, seed, allow_unused=True)
            return () if gradient is None else (gradient,)

        self.sample_passes += len(x)
        return next(iter(self._in_slices(run, x, *per_sample)), None)

    def is_deterministic(self, objective: Objective, x: Tensor, *per_sample: Tensor) -> bool:
        """Whether two passes agree exactly, and draw no random numbers."""
        if self._training:
            return False
        before = self._random_states()
        few = [tensor[:2] for tensor in (x, *per_sample)]
        first, second = self._ascent(objective, *few), self._ascent(objective, *few)
        return all(map(torch.equal, first, second)) and before == self._random_states()

    def _random_states(self) -> tuple[object, ...]:
        states = [torch.get_rng_state()]
        if self._device.type == "cuda":
            states.append(torch.cuda.get_rng_state(self._device))
        return random.getstate(), *(state.tolist() for state in states)

    def _run(self, method: Batched, function: Batched, *tensors: Tensor) -> tuple[Tensor, ...]:
        if function in self._replays:
            return self._replays[function](*tensors)
        run = partial(method, function)
        # The first pass is not replayed, as it may inspect the model's output.
        if self.options.replay and not self._training:
            self._replays[function] = Replay(run)
        return self._in_slices(run, *tensors)

    def _in_slices(self, run: Batched, *tensors: Tensor) -> tuple[Tensor, ...]:
        if len(tensors[0]) <= self._slice:
            return run(*tensors)
        wholes: list[Tensor] = []
        for start in range(0, len(tensors[0]), self._slice):
            rows = slice(start, start + self._slice)
            parts = run(*(tensor[rows] for tensor in tensors))
            wholes = wholes or [part.new_empty(len(tensors[0]), *part.shape[1:]) for part in parts]
            for whole, part in zip(wholes, parts, strict=True):
                whole[rows] = part
        return tuple(wholes)

    def _ascent(self, objective: Objective, x: Tensor, *per_sample: Tensor) -> tuple[Tensor, ...]:
        leaf, logits = self._record(x)
        value, seed, success = objective(logits.detach(), *per_sample)
        return value, self._backward(leaf, logits, seed), success

    def _class_gradients(
        self, choose: Batched, x: Tensor, *per_sample: Tensor
    ) -> tuple[Tensor, ...]:
        leaf, logits = self._record(x)
        seeds, *others = choose(logits.detach(), *per_sample)
        if self._poll_interval == 1 and not self.options.replay and not seeds.any():
            return x.new_zeros(*seeds.shape[:2], x.shape[1]), *others
        backward = partial(self._backward, leaf, logits, keep=True)
        if len(x) < len(x) * seeds.shape[1] <= self._most_at_once:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    gradients = torch.func.vmap(backward, in_dims=1, out_dims=1)(seeds)
                return gradients.contiguous(), *others
            except RuntimeError:  # Not every backward formula can be vectorised.
                self._most_at_once = 0
        gradients = x.new_empty(*seeds.shape[:2], x.shape[1])
        for k, seed in enumerate(seeds.unbind(1)):
            try:
                gradients[:, k] = backward(seed)
            except RuntimeError:  # A compiled function may allow only one backward pass.
                gradients[:, k] = self._backward(*self._record(x), seed)
        return gradients, *others

    def _record(self, x: Tensor) -> tuple[Tensor, Tensor]:
        leaf = x.detach().requires_grad_()
        with torch.enable_grad(), self._autocast():
            logits = self._forward(self._model, leaf)
        return leaf, logits

    def _input_gradient(self, leaf: Tensor, logits: Tensor, seed: Tensor, keep: bool) -> Tensor:
        gradient = None
        if logits.requires_grad:
            (gradient,) = torch.autograd.grad(logits, leaf, seed, keep, allow_unused=True)
        if gradient is None:
            raise ValueError(
                f"{self.problem.name}: the model's output has no gradient with respect to its "
                "input. Look for torch.no_grad(), .detach() or NumPy in its forward pass"
            )
        return gradient

    def _scaled_gradient(
        self, leaf: Tensor, logits: Tensor, seed: Tensor, scale: float | Tensor, keep: bool
    ) -> Tensor:
        factor = scale / seed.abs().amax(1, keepdim=True).clamp_min(1e-30)
        return self._input_gradient(leaf, logits, seed * factor, keep) / factor

    def _backward(self, leaf: Tensor, logits: Tensor, seed: Tensor, keep: bool = False) -> Tensor:
        if not self._is_float16:
            return self._input_gradient(leaf, logits, seed, keep).contiguous().nan_to_num_(0)
        # float16 loses small gradients, so each seed is made as large as the model can take.
        if self._loss_scale is None:
            self._loss_scale = self._largest_safe_scale(leaf, seed)
        gradient = self._scaled_gradient(leaf, logits, seed, self._loss_scale, keep)
        overflowed = ~gradient.isfinite().all() & (self._loss_scale > 2.0**-4)
        self._loss_scale *= torch.where(overflowed, 0.5, 1.0)
        return gradient.nan_to_num_(0).contiguous()

    def _largest_safe_scale(self, x: Tensor, seed: Tensor) -> Tensor:
        for exponent in range(15, -10, -4):
            if self._scaled_gradient(*self._record(x), seed, 2.0**exponent, False).isfinite().all():
                return seed.new_tensor(2.0 ** (exponent - 2))  # Later steps may be steeper.
        return seed.new_tensor(1.0)  # The size of the seed is not what makes it non-finite.

    def _forward(self, model: Model, x: Tensor) -> Tensor:
        batch = self._as_input(x)
        output = logits_behind(model, batch) if self._returns_probabilities else model(batch)
        scores = checked_scores(self.problem.name, output, len(x))
        if not self.classes:
            self.classes = scores.shape[1]
            self._check_labels()
            if are_probabilities(scores):
                self._returns_probabilities = True
                return self._forward(model, x)
        return scores.to(x.dtype)

    def _check_labels(self) -> None:
        if self.problem.labels is None:
            return
        least, most = torch.stack(self.problem.labels.aminmax()).tolist()
        if least < 0 or most >= self.classes:
            raise ValueError(
                f"{self.problem.name}: labels span [{least}, {most}], "
                f"but the model has {self.classes} classes"
            )

    def _as_input(self, x: Tensor) -> Tensor:
        return x.view(len(x), *self.problem.shape[1:]).to(self.problem.dtype)

    def _autocast(self) -> AbstractContextManager[Any]:
        if self.options.precision is None:
            return nullcontext()
        return torch.autocast(self._device.type, self.options.precision)

    def _autocast_type(self) -> torch.dtype | None:
        kind = self._device.type
        ambient = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return self.options.precision or ambient


@contextmanager
def _no_autocast_cache() -> Iterator[None]:
    """A weight that was cast without grad mode must not be left for the caller's training step."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


@contextmanager
def open_engine(
    name: str,
    model: Model,
    x: Tensor,
    y: Tensor | None,
    *,
    bounds: Bounds,
    mask: Tensor | None,
    options: EngineOptions | None,
    passes: int,
) -> Iterator[Engine]:
    """Checks the arguments and borrows the model. Inside, grad mode and inference mode are off."""
    if not callable(model):
        raise TypeError(f"{name}: the model must be callable, but is a {type(model).__name__}")
    options = options or EngineOptions()
    with torch.inference_mode(False), torch.no_grad():
        if isinstance(x, Tensor) and x.is_inference():
            x = x.clone()  # Autograd refuses tensors made in inference mode.
        problem = Problem(name, x, y, bounds, mask)
        model = unwrap_model(model)
        on_device = torch.cuda.device(x.device) if x.is_cuda else nullcontext()
        with on_device, _no_autocast_cache(), borrowed(model, options.eval_mode) as modules:
            training = not options.eval_mode and any(module.training for module in modules)
            yield Engine(model, problem, options, passes, training)
