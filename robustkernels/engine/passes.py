"""The model's passes, which are most of an attack's time. Every attack runs them through here."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robustkernels._utils.seeds import seeded
from robustkernels._utils.torch_private import copy_all_
from robustkernels.engine import replay, status
from robustkernels.engine.classifier import Classifier, lacks_gradient
from robustkernels.engine.fast_copy import FastCopy, make_fast_copy
from robustkernels.engine.options import EngineOptions
from robustkernels.engine.replay import Batched
from robustkernels.reference.attack_loss import MARGINAL

# From logits, their samples and any other per-sample tensors to: the value to ascend, its gradient
# with respect to the logits, and the verdict.
Objective = Callable[..., tuple[Tensor, Tensor, Tensor]]

_ACCELERATOR_POLL_INTERVAL = 8
_PADDED_SHARES = (1, 2, 4, 16)  # The batch size over each of these.
_FEWEST_PASSES_FOR_A_COPY = 8


class Ascent(NamedTuple):
    """What one forward and backward pass gives for each sample."""

    value: Tensor
    gradient: Tensor  # Of the value, with respect to the input. Always finite.
    verdict: Tensor


class Engine:
    """Logits and input gradients, for rows that stand in for some samples of a batch.

    Args:
        classifier: already lent.
        x: the whole batch, as the model takes it.
        options: how to run the model.
        passes: about how many passes each sample will take.
        batch_size: the most samples that the model may see at once. Giving it promises that the
            model treats each sample alone, and a sample may then have several rows in a pass.
        labels: to check against the model's classes, once the first pass has shown them.
    """

    def __init__(
        self,
        classifier: Classifier,
        x: Tensor,
        options: EngineOptions,
        passes: int,
        batch_size: int | None = None,
        labels: Tensor | None = None,
    ) -> None:
        if options.replay and not replay.can_capture(x.device):
            raise ValueError(f"{classifier.owner}: replay needs a CUDA device, not {x.device}")
        self.classifier, self.options = classifier, options
        self.sample_passes, self.draws = 0, options.draws or 1
        self.surrogate: Engine | None = None  # Its backward pass stands in for the model's.
        self._draw_seed: int | None = None
        self.copy_status: status.FastCopyStatus | None = None  # Known from the first search on.
        self.poll_interval = options.poll_interval or (
            1 if x.is_cpu else _ACCELERATOR_POLL_INTERVAL
        )
        self.x, self._passes, self.batch_size = x, passes, batch_size
        self._unchecked_labels = labels
        self._is_float16 = torch.float16 in (x.dtype, self._autocast_type())
        self.loss_scale: Tensor | None = None
        self._replays = replay.Replays()
        self._can_vectorise = not self._is_float16
        self._latest: Tensor | None = None  # Each sample's last input, if the model needs them all.
        # A model in train mode needs the whole batch. Of others, it is found out when it matters.
        self._needs_whole_batch = False if batch_size else classifier.is_training or None

    def close(self) -> None:
        self._replays.clear()

    @contextmanager
    def using(
        self,
        *,
        surrogate: "Engine | None" = None,
        draws: int | None = None,
        draw_seed: int | None = None,
    ) -> Iterator[None]:
        """With a `draw_seed`, every score and ascent meets the same global random draws."""
        before = self.surrogate, self.draws, self._draw_seed
        self._draw_seed = draw_seed
        self.surrogate, self.draws = surrogate or self.surrogate, draws or self.draws
        try:
            yield
        finally:
            self.surrogate, self.draws, self._draw_seed = before

    @cached_property
    def fast_copy(self) -> FastCopy | str:
        """Or the reason why there is none."""
        copy = self._make_fast_copy()
        is_used = isinstance(copy, FastCopy)
        self.copy_status = status.FastCopyStatus(is_used, getattr(copy, "summary", str(copy)))
        status.latest.set(self.copy_status)
        return copy

    def _make_fast_copy(self) -> FastCopy | str:
        classifier, x = self.classifier, self.x[: self.batch_size]
        sample_passes = self._passes * len(self.x)
        if not self.options.fast:
            return "it was turned off, with fast=False"
        if classifier.is_training:
            return "the model runs in train mode"
        if sample_passes < _FEWEST_PASSES_FOR_A_COPY:
            return "there is too little work to repay it"
        try:
            if classifier.form is None:
                classifier(x[:1])
        except Exception as error:  # If the model is at fault, it raises again on the whole batch.
            return f"the model fails on a part of the batch: {error}"
        is_plain = classifier.form and classifier.form.is_plain
        model = classifier.model if is_plain else classifier.as_module()
        return make_fast_copy(model, x, self.options.precision, sample_passes)

    @property
    def tolerance(self) -> float:
        """How far, relative to its size, a logit may move when it is scored in another batch."""
        types = (self.x.dtype, self._autocast_type() or self.x.dtype)
        rounding = max(torch.finfo(dtype).eps for dtype in types)
        return min(256 * rounding, max(2 * rounding, 2.0**-10))

    def padded(self, rows: int) -> int:
        """How many rows to run for so many. On a GPU, each new size costs a plan or a graph."""
        if self.x.is_cpu or not self.batch_size:
            return rows
        whole, rest = divmod(rows, self.batch_size)
        sizes = (-(-self.batch_size // share) for share in _PADDED_SHARES)
        return whole * self.batch_size + (rest and min(size for size in sizes if size >= rest))

    def predict(self, rows: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the classes that the caller's own model gives, in its own precision."""
        if not len(rows):
            return rows.new_zeros(0, max(self.classifier.classes, 2)), samples.clone()
        logits, classes = self._in_slices(self._predict, rows, samples, searching=False)
        return logits, classes

    def own_gradient(self, objective: Objective, rows: Tensor, *per_row: Tensor) -> Tensor | None:
        """The own model's or the surrogate's, with any NaN left in. None if there is none."""

        def run(rows: Tensor, *per_row: Tensor) -> tuple[Tensor, ...]:
            def total(logits: Tensor) -> Tensor:
                return (logits * objective(logits.detach(), *per_row)[1]).sum()

            gradient = (self.surrogate or self).classifier.input_gradient(
                self._as_input(rows, per_row[0])[0], total
            )
            return () if gradient is None else (gradient.reshape(rows.shape).to(rows.dtype),)

        return next(iter(self._in_slices(run, rows, *per_row, searching=False)), None)

    def logits(self, rows: Tensor, samples: Tensor) -> Tensor:
        return self._search(self._logits, None, rows, samples)[0]

    def score(self, objective: Objective, rows: Tensor, *per_row: Tensor) -> tuple[Tensor, Tensor]:
        """The value and the verdict of `objective(logits, *per_row)`. Samples come first there."""
        value, verdict = self._averaged(self._score, objective, rows, *per_row)
        return value, verdict

    def ascent(self, objective: Objective, rows: Tensor, *per_row: Tensor) -> Ascent:
        """As `score`, with one backward pass."""
        return Ascent(*self._averaged(self._ascent, objective, rows, *per_row))

    def class_gradients(
        self, choose: Batched, rows: Tensor, *per_row: Tensor
    ) -> tuple[Tensor, ...]:
        """The gradients [B, K, D] of K combinations of each row's logits, from one forward pass.

        `choose(logits, *per_row)` gives the combinations [B, K, C], and then any per-row tensors,
        which are returned after the gradients.
        """
        results = self._search(self._class_gradients, choose, rows, *per_row)
        self.sample_passes += len(rows) * (results[0].shape[1] - 1)
        return results

    def batch_gradient(self, slope: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """For a value that couples all the samples: `slope(logits)` is its gradient."""
        self.sample_passes += len(rows)
        size, samples = (
            self._slice_size(searching=True),
            torch.arange(len(rows), device=rows.device),
        )
        parts = zip(rows.split(size), samples.split(size), strict=True)
        passes = [self._record(*part) for part in parts]
        grad_outputs = slope(torch.cat([recorded.logits for recorded in passes]))
        pairs = zip(passes, grad_outputs.split(size), strict=True)
        return torch.cat([self._backward(*pair) for pair in pairs])

    def _averaged(self, method: Batched, *arguments: Any) -> tuple[Tensor, ...]:
        """Means over the draws, and last a verdict. Some draws are no proof of success."""
        if (seed := self._draw_seed) is not None:
            with seeded(seed, self.x.device), self.using():
                return self._averaged(method, *arguments)
        *totals, verdict = self._search(method, *arguments)
        if self.draws == 1:
            return *totals, verdict
        for _ in range(self.draws - 1):
            *parts, another = self._search(method, *arguments)
            totals, verdict = list(map(torch.add, totals, parts)), verdict.minimum(another)
        return *((total / self.draws).nan_to_num_() for total in totals), verdict.clamp_max(
            MARGINAL
        )

    def _search(self, method: Batched, function: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        run: Batched = partial(method, function)
        is_capturable = self.surrogate is None and not getattr(function, "may_wait", False)
        if self.options.replay and is_capturable and not self._is_whole_batch_pass(tensors[1]):
            run = partial(self._replays.run, (method.__name__, function), run)
        return self._in_slices(run, *tensors, searching=True)

    def _slice_size(self, searching: bool) -> int:
        copy = self.fast_copy if searching else vars(self).get("fast_copy")
        in_cache = copy.slice_size if isinstance(copy, FastCopy) else None
        return min(in_cache or 2**62, self.batch_size or 2**62)

    def _in_slices(self, run: Batched, *tensors: Tensor, searching: bool) -> tuple[Tensor, ...]:
        count, size = len(tensors[0]), self._slice_size(searching)
        self.sample_passes += (padded := self.padded(count))
        if padded > count:
            rows = torch.arange(padded, device=tensors[0].device).clamp_max_(count - 1)
            tensors = tuple(tensor.index_select(0, rows) for tensor in tensors)
        if padded <= size:
            results = run(*tensors)
            return results if padded == count else tuple(result[:count] for result in results)
        wholes: list[Tensor] = []
        for start in range(0, padded, size):
            parts = run(*(tensor[start : start + size] for tensor in tensors))
            wholes = wholes or [part.new_empty(padded, *part.shape[1:]) for part in parts]
            if parts:
                copy_all_([whole[start : start + size] for whole in wholes], list(parts))
        return tuple(whole[:count] for whole in wholes)

    def needs_whole_batch(self) -> bool:
        """Whether the model mixes the samples, or holds something for each of them."""
        if isinstance(vars(self).get("fast_copy"), FastCopy):
            return False
        if self._needs_whole_batch is None:
            self._needs_whole_batch = len(self.x) > 1 and self.classifier.mixes_samples(self.x)
        return self._needs_whole_batch

    def _is_whole_batch_pass(self, samples: Tensor) -> bool:
        """Whether the other samples must be put back around these before the model sees them."""
        return len(samples) != len(self.x) and self.needs_whole_batch()

    def _as_input(self, rows: Tensor, samples: Tensor) -> tuple[Tensor, Tensor | None]:
        """The model's batch, and which of its results to keep if not all."""
        x = rows.view(len(rows), *self.x.shape[1:]).to(self.x.dtype)
        if not self._is_whole_batch_pass(samples):
            return x, None
        x = (self.x if self._latest is None else self._latest).index_copy(0, samples, x)
        self._latest = x.detach()
        return x, samples

    def _predict(self, rows: Tensor, samples: Tensor) -> tuple[Tensor, ...]:
        x, kept = self._as_input(rows, samples)
        logits, classes = self.classifier.predict(x)
        logits = logits.to(rows.dtype)
        self._check_labels()
        return (logits, classes) if kept is None else (logits[kept], classes[kept])

    def _forward(self, rows: Tensor, samples: Tensor) -> Tensor:
        copy = self.fast_copy
        x, kept = self._as_input(rows, samples)
        with self._autocast():
            logits = copy.model(x) if isinstance(copy, FastCopy) else self.classifier(x)
        self._check_labels()
        logits = (
            logits if logits.dim() == 2 else logits.view(len(x), -1)
        )  # A squeezed batch of one.
        return (logits if kept is None else logits[kept]).to(rows.dtype)

    def _check_labels(self) -> None:
        if (labels := self._unchecked_labels) is not None:
            self._unchecked_labels = None
            self.classifier.check_labels(labels)

    def _logits(self, _: None, rows: Tensor, samples: Tensor) -> tuple[Tensor, ...]:
        return (self._forward(rows, samples),)

    def _score(self, objective: Objective, rows: Tensor, *per_row: Tensor) -> tuple[Tensor, ...]:
        value, _, verdict = objective(self._forward(rows, per_row[0]), *per_row)
        return value, verdict

    def _ascent(self, objective: Objective, rows: Tensor, *per_row: Tensor) -> tuple[Tensor, ...]:
        recorded = self._record(rows, per_row[0])
        value, grad_output, verdict = objective(recorded.logits, *per_row)
        return value, self._backward(recorded, grad_output), verdict

    def _class_gradients(
        self, choose: Batched, rows: Tensor, *per_row: Tensor
    ) -> tuple[Tensor, ...]:
        recorded = self._record(rows, per_row[0])
        grad_outputs, *others = choose(recorded.logits, *per_row)
        shape = (*grad_outputs.shape[:2], rows.shape[1])
        if self.poll_interval == 1 and not self.options.replay and not grad_outputs.any():
            return rows.new_zeros(shape), *others
        backward = partial(self._backward, recorded, keep=True)
        copy = (self.surrogate or self).fast_copy
        most = 2 * (copy.slice_size or math.inf) if isinstance(copy, FastCopy) else 0
        if self._can_vectorise and len(rows) < shape[0] * shape[1] <= most:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    gradients = torch.func.vmap(backward, in_dims=1, out_dims=1)(grad_outputs)
                return gradients.contiguous(), *others
            except RuntimeError:  # Not every backward formula can be vectorised.
                self._can_vectorise = False
        gradients = rows.new_empty(shape)
        for k, grad_output in enumerate(grad_outputs.unbind(1)):
            try:
                gradients[:, k] = backward(grad_output)
            except RuntimeError:  # A compiled function may allow only one backward pass.
                gradients[:, k] = self._backward(self._record(rows, per_row[0]), grad_output)
        return gradients, *others

    def _record(self, rows: Tensor, samples: Tensor) -> "_Recorded":
        leaf = rows.detach().requires_grad_()
        try:
            with torch.enable_grad():
                output = (self.surrogate or self)._forward(leaf, samples)
        except RuntimeError as error:
            if lacks_gradient(error):
                raise self._no_gradient() from error
            raise
        logits = (
            output.detach() if self.surrogate is None else self._forward(rows.detach(), samples)
        )
        return _Recorded(leaf, samples, output, logits)

    def _no_gradient(self) -> ValueError:
        return ValueError(
            f"{self.classifier.owner}: the model's output has no gradient with respect to its "
            "input. Look for torch.no_grad(), .detach() or NumPy in its forward pass, and wrap "
            "that step in rk.nn.StraightThrough, pass a surrogate, or use rk.attacks.square"
        )

    def _gradient(self, recorded: "_Recorded", grad_output: Tensor, keep: bool) -> Tensor:
        leaf, _, output, _ = recorded
        gradient = None
        if output.requires_grad:
            (gradient,) = torch.autograd.grad(output, leaf, grad_output, keep, allow_unused=True)
        if gradient is None:
            raise self._no_gradient()
        return gradient

    def _scaled_gradient(
        self, recorded: "_Recorded", grad_output: Tensor, scale: float | Tensor, keep: bool
    ) -> Tensor:
        factor = scale / grad_output.abs().amax(1, keepdim=True).clamp_min(1e-30)
        return self._gradient(recorded, grad_output * factor, keep) / factor

    def _backward(self, recorded: "_Recorded", grad_output: Tensor, keep: bool = False) -> Tensor:
        if not self._is_float16:
            return self._gradient(recorded, grad_output, keep).contiguous().nan_to_num_(0)
        # float16 loses small gradients, so each row's is made as large as the model can take.
        if self.loss_scale is None:
            self.loss_scale = self._largest_safe_scale(recorded, grad_output)
        gradient = self._scaled_gradient(recorded, grad_output, self.loss_scale, keep)
        overflowed = ~gradient.isfinite().all() & (self.loss_scale > 2.0**-4)
        self.loss_scale *= torch.where(overflowed, 0.5, 1.0)
        return gradient.nan_to_num_(0).contiguous()

    def _largest_safe_scale(self, recorded: "_Recorded", grad_output: Tensor) -> Tensor:
        for exponent in range(15, -10, -4):
            again = self._record(recorded.leaf, recorded.samples)
            if self._scaled_gradient(again, grad_output, 2.0**exponent, False).isfinite().all():
                return grad_output.new_full(
                    (), 2.0 ** (exponent - 2)
                )  # Later steps may be steeper.
        return grad_output.new_ones(())  # Its size is not what makes the gradient non-finite.

    def _autocast(self) -> AbstractContextManager[Any]:
        if self.options.precision is None:
            return nullcontext()
        return torch.autocast(self.x.device.type, self.options.precision)

    def _autocast_type(self) -> torch.dtype | None:
        kind = self.x.device.type
        ambient = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return self.options.precision or ambient


class _Recorded(NamedTuple):
    leaf: Tensor
    samples: Tensor
    output: Tensor  # What the backward pass starts from.
    logits: Tensor
