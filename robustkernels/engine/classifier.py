"""The one way in for a user's model."""

import itertools
import random
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustkernels._utils.modules import Model, in_mode, is_training, unwrap_model
from robustkernels._utils.torch_private import compiled_original
from robustkernels.data import DataSource
from robustkernels.engine import backends
from robustkernels.engine.discovery import modules_behind
from robustkernels.engine.lending import Loan, catching_strangers
from robustkernels.engine.outputs import (
    OutputForm,
    find_form,
    heads_in,
    logits_and_scores,
    read_scores,
    scores_in,
)

MANY_CALLS = 300  # Enough to see a model that is random on one call in fifty.
NO_CLASS = -1  # The prediction of a model that returns NaN.
# How far, relative to their size, logits may move with their batch: in float32, and in a half type
# or under dynamic quantisation.
_ROUNDING, _COARSE_ROUNDING = 1e-3, 0.05


def lacks_gradient(error: RuntimeError) -> bool:
    """The model hands its input to NumPy, or runs an operation that has no derivative."""
    return re.search("requires grad|derivative for .* is not implemented", str(error)) is not None


class Logits(nn.Module):
    """A model that has any usual output, as a module that gives logits [B, C].

    It shares the model's weights and attributes, and never lets it write to the input.
    """

    def __init__(self, model: Model, form: OutputForm, roots: list[nn.Module]) -> None:
        super().__init__()
        self.model, self.form = model, form
        self.hidden = nn.ModuleList(root for root in roots if root is not model)
        self.training = any(map(is_training, roots))

    def forward(self, x: Tensor) -> Tensor:
        read = partial(read_scores, "model", self.model, self.form.columns, self.form.main_head)
        return logits_and_scores(read, x, self.form, is_training(self.model))[0]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "model" or name.startswith("_"):
                raise
            return getattr(self.model, name)


class Classifier:
    """Any callable from a batch to class scores, as a function to logits [B, C].

    It takes logits, probabilities or one logit for two classes, as a tensor or an array, also
    inside a tuple, a dict or ``.logits``. Call it inside ``with classifier.lent():``.

    Args:
        model: a module, wrapped or not, or any function or object that calls one.
        owner: the name that errors begin with.
    """

    def __init__(self, model: Model, owner: str = "model") -> None:
        if not callable(model):
            raise TypeError(f"{owner}: the model must be callable, but is a {type(model).__name__}")
        self.owner = owner
        self.form: OutputForm | None = None  # Known after the first pass.
        model = unwrap_model(model)
        if isinstance(model, Logits):
            self.form, model = model.form, model.model
        self.model = unwrap_model(model)
        self.roots = modules_behind(self.model)
        self.is_training = False
        self._loan = Loan(eval_mode=True)
        self._is_watchful, self._named_modules = False, 0

    @staticmethod
    def of_logits(model: Model, columns: int, owner: str) -> "Classifier":
        """For a function that is known to give plain logits, from modules that are lent already.

        Args:
            model: the function.
            columns: of its output.
            owner: the name that errors begin with.
        """
        classifier = Classifier(model, owner)
        classifier.form = OutputForm(columns, is_probability=False, is_plain=True)
        return classifier

    @property
    def classes(self) -> int:
        return self.form.classes if self.form else 0

    @property
    def modules(self) -> list[nn.Module]:
        """All that are known to run: while it is lent, also those that only a pass has shown."""
        known = (module for root in self.roots for module in root.modules())
        return list(dict.fromkeys([*known, *self._loan.modules.values()]))

    def tensors(self) -> Iterator[Tensor]:
        """The weights and buffers, and perhaps some of them twice."""
        for module in self.modules:
            yield from itertools.chain(module.parameters(False), module.buffers(False))

    @property
    def device(self) -> torch.device | None:
        return next((tensor.device for tensor in self.tensors()), None)

    @property
    def dtype(self) -> torch.dtype | None:
        weights = (weight for root in self.roots for weight in root.parameters())
        return next((weight.dtype for weight in weights if weight.is_floating_point()), None)

    @contextmanager
    def lent(self, eval_mode: bool = True) -> Iterator["Classifier"]:
        """Borrows the modules. They come back with their modes and buffers as they were.

        Args:
            eval_mode: False leaves each module in its own mode.
        """
        with ExitStack() as stack:
            stack.callback(setattr, self, "_loan", self._loan)
            self._loan = Loan(eval_mode)
            stack.callback(self._loan.close)
            for root in self.roots:
                self._loan.borrow(root)
            modules = self._loan.modules.values()
            self._named_modules = len(modules)
            self.is_training = not eval_mode and any(map(is_training, modules))
            # A hook on every module would make a compiled one compile again.
            self._is_watchful = all(compiled_original(module) is None for module in modules)
            if any(isinstance(m, nn.RNNBase) and not m.training for m in modules):
                stack.enter_context(backends.without_cudnn())
            yield self

    def __call__(self, x: Tensor) -> Tensor:
        return self._run(x)[0]

    def predict(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the class that the model itself gives: ``NO_CLASS`` for a NaN.

        Args:
            x: a batch.
        """
        with backends.true_float32(), torch.no_grad():
            logits, scores = self._run(x)
        return logits, scores.argmax(1).masked_fill_(scores.isnan().any(1), NO_CLASS)

    def check_labels(self, labels: Tensor) -> None:
        """Raises unless each is one of the classes that a pass has shown.

        Args:
            labels: class indices.
        """
        least, most = torch.stack(labels.aminmax()).tolist()
        if least < 0 or most >= self.classes:
            one_logit = self.form and self.form.columns == 1
            raise ValueError(
                f"{self.owner}: labels span [{least}, {most}], but the model has {self.classes} "
                "classes" + (", as it gives one logit" if one_logit else "")
            )

    def matched(self, source: DataSource, device: torch.device | None) -> DataSource:
        """The data with the labels that the model gives its classes, and read as in its training.

        Args:
            source: the data.
            device: where the model takes its batches.
        """
        return source.matched_to(
            nn.ModuleList(self.roots), lambda x: self.predict(x.to(device))[0].shape[1]
        )

    def as_module(self) -> Logits:
        """The same function as a module, once a pass has shown the form of the output."""
        assert self.form is not None
        return Logits(self.model, self.form, self.roots)

    def is_random(self, x: Tensor, calls: int = 12) -> bool:
        """Whether passes on one batch differ by more than rounding.

        Args:
            x: a batch.
            calls: how many passes to compare. A model that draws from a global generator gets
                more, as it may use its draws only now and then.
        """
        before, first = random_states(x.device), self.predict(x)[0]
        calls = calls if before == random_states(x.device) else max(calls, MANY_CALLS)
        rounding = (
            max(2.0**-15, 2 * torch.finfo(first.dtype).eps) * first.nan_to_num(0, 0, 0).abs().max()
        )
        return any(
            (self.predict(x)[0] - first).nan_to_num(0, 0, 0).abs().max() > rounding
            for _ in range(calls)
        )

    def mixes_samples(self, x: Tensor) -> bool:
        """Whether a sample's logits depend on its batch, or on its place there.

        Args:
            x: a batch of at least two samples that the model accepts.
        """
        rows = torch.linspace(0, len(x) - 1, min(len(x), 4), device=x.device).long()
        few = x[rows]
        try:
            with backends.true_float32(), torch.no_grad():
                logits, moved = self(x)[rows], self(few[1:].flip(0)).flip(0)
        except Exception:  # It holds something for each sample of the whole batch.
            return True
        weights = torch.linspace(1, 2, self.classes, device=x.device).square()
        gradient = self.input_gradient(few, lambda logits: (logits[0] * weights).sum())
        if gradient is not None and gradient[1:].nan_to_num(0, 0, 0).any():
            return True
        is_fine = min(x.itemsize, logits.itemsize) > 2 and not torch.is_autocast_enabled(
            x.device.type
        )
        rounding = _ROUNDING if is_fine and gradient is not None else _COARSE_ROUNDING
        change, size = (
            each.nan_to_num(0, 0, 0).abs().max() for each in (moved - logits[1:], logits)
        )
        return bool(change > rounding * size) and not self.is_random(few)

    def input_gradient(self, x: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor | None:
        """The gradient with any NaN left in, or None if the model has none.

        Args:
            x: a batch that the model accepts.
            total: from the logits to the number to differentiate.
        """
        leaf = x.detach().requires_grad_()
        with torch.enable_grad():
            try:
                if not (value := total(self(leaf))).requires_grad:
                    return None
                return torch.autograd.grad(value, leaf, allow_unused=True)[0]
            except RuntimeError as error:
                if lacks_gradient(error):
                    return None
                raise

    def _run(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self._is_watchful:
            return self._read(x)
        with catching_strangers(self._loan):
            result = self._read(x)
        # A model that hid one module from the search by name may call another one later.
        self._is_watchful = len(self._loan.modules) > self._named_modules
        return result

    def _read(self, x: Tensor) -> tuple[Tensor, Tensor]:
        columns = self.form.columns if self.form else None
        head = (self.form.main_head if self.form else 0) if self.is_training else None
        read = partial(read_scores, self.owner, self.model, columns, head)
        if self.form is not None:
            return logits_and_scores(read, x, self.form, self.is_training)
        output = self.model(x.clone())
        scores = scores_in(self.owner, output, x, None, head)
        self.form = find_form(output, scores, read, x.detach())
        return logits_and_scores(
            read if self.form.is_probability else lambda _: scores, x, self.form, False
        )


def as_logits(model: nn.Module, x: Tensor, owner: str = "model") -> nn.Module:
    """``model`` if it gives plain logits in both modes, and otherwise a module around it that does.

    Args:
        model: comes back untouched.
        x: a batch that it accepts in eval mode.
        owner: the name that errors begin with.
    """
    if isinstance(model, Logits):
        return model
    classifier, few = Classifier(model, owner), x.detach()
    with torch.no_grad(), classifier.lent(), backends.no_autocast_cache():
        classifier(few)
        classifier.model(given := few.clone())
    form = _form_in_both_modes(classifier, few)
    return model if form.is_plain and torch.equal(given, few) else Logits(model, form, [model])


def _form_in_both_modes(classifier: Classifier, x: Tensor) -> OutputForm:
    form, owner, model = classifier.form, classifier.owner, classifier.model
    assert form is not None
    x = torch.cat([x, x]) if len(x) == 1 else x  # As BatchNorm needs.
    with ExitStack() as stack:
        devices = [] if x.is_cpu else [x.device]
        stack.enter_context(torch.random.fork_rng(devices, device_type=x.device.type))
        stack.enter_context(backends.no_autocast_cache())
        for root in classifier.roots:
            stack.enter_context(in_mode(root, training=True))
        with classifier.lent(eval_mode=False), torch.no_grad():
            output = model(x.clone())
            head = 0
            if len(heads_in(output, len(x), form.columns)) > 1:
                head = _main_head(classifier, x, form.columns)
            read = partial(read_scores, owner, model, form.columns, head)
            trained = find_form(output, scores_in(owner, output, x, form.columns, head), read, x)
    return replace(
        form,
        is_plain=form.is_plain and trained.is_plain,
        differs_in_training=trained.is_probability != form.is_probability,
        main_head=head,
    )


@torch.enable_grad()
def _main_head(classifier: Classifier, x: Tensor, columns: int) -> int:
    """Of the heads in train mode, the first that depends on the weights that eval mode uses."""
    weights = [tensor for tensor in classifier.tensors() if tensor.requires_grad]

    def used(scores: Any) -> set[int]:
        if not (weights and getattr(scores, "requires_grad", False)):
            return set()
        gradients = torch.autograd.grad(scores.sum(), weights, allow_unused=True, retain_graph=True)
        return {place for place, gradient in enumerate(gradients) if gradient is not None}

    heads = list(map(used, heads_in(classifier.model(x.clone()), len(x), columns).values()))
    with ExitStack() as stack:
        for root in classifier.roots:
            stack.enter_context(in_mode(root, training=False))
        stack.enter_context(backends.without_cudnn())
        wanted = used(read_scores(classifier.owner, classifier.model, columns, None, x))
    return min(range(len(heads)), key=lambda place: len(heads[place] ^ wanted))


def random_states(device: torch.device) -> tuple[object, ...]:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    numpy_state: Any = np.random.get_state()
    streams = (state.numpy().tobytes() for state in states)
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], *streams
