"""Checks a call of `rk.fit`, without changing a weight or a file."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from robustkernels._utils.distributed import Ranks
from robustkernels._utils.identity import check_same, digest, identity_of
from robustkernels._utils.modules import device_of, unwrap_model
from robustkernels._utils.seeds import seed_for, seeded
from robustkernels.attacks import ThreatModel
from robustkernels.data import Augment, Data, DataSource
from robustkernels.data.conversion import Batch
from robustkernels.data.npz import layout_hint
from robustkernels.engine import replay
from robustkernels.engine.classifier import Classifier
from robustkernels.training.adversaries.adversary import Adversary
from robustkernels.training.loop.acceleration import autocast_type
from robustkernels.training.loop.frozen import trained_weights
from robustkernels.training.loop.loader import Loader
from robustkernels.training.loop.options import FitOptions
from robustkernels.training.loop.validation import Validator, hold_out
from robustkernels.training.methods.passes import logits_model
from robustkernels.training.schedules import make_optimizer

_DEFAULT_RATE = 1e-3
_VALUES_AT_ONCE = 1 << 22


class Setup:
    """The parts of a run. It needs no other rank, so an error on one leaves none waiting."""

    def __init__(self, model: nn.Module, data: Data, options: FitOptions, ranks: Ranks) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"fit: the model must be an nn.Module, not a {type(model).__name__}")
        if not any(weight.requires_grad for weight in model.parameters()):
            raise ValueError("fit: the model has no weight that requires a gradient")
        self.options, self.ranks = options, ranks
        self.network, self.device = unwrap_model(model), device_of(model)
        self.half = autocast_type(options.precision, self.device)
        if options.replay and not replay.can_capture(self.device):
            raise ValueError(f"fit: replay needs a CUDA device, but the model is on {self.device}")
        dtype = next(w.dtype for w in model.parameters() if w.requires_grad)
        source = self._with_known_labels(DataSource(data, dtype))
        source, self.held_out = hold_out(source, options.validation, self.device)
        if self.held_out and not source.class_names:
            self.held_out = self._with_known_labels(self.held_out)
        self.loader = Loader(
            source, options.batch_size, ranks, options.seed, self.device, options.workers
        )
        with seeded(seed_for(options.seed, "example", ranks.rank), self.device):
            self._first_batch = self.loader.example()
        self.example, self.classes = self._rehearse(source, self._first_batch)
        logits_model(self.network, self.example, anew=True)

        self.batch_size = options.batch_size // ranks.count  # On this rank.
        if isinstance(source.data, DataLoader | list | tuple) and not source.is_indexed:
            self.batch_size = len(self._first_batch[1])
        self.validator = None
        if self.held_out:
            attack = options.method.attack
            self.validator = Validator(self.held_out, attack, self.batch_size, ranks, options.seed)
            self._rehearse(self.held_out, self.validator.example)

        self.schedule = options.schedule
        if options.optimizer is None:
            rate = _DEFAULT_RATE if options.lr is None else options.lr
            self.schedule = "cosine" if options.schedule is None else options.schedule
        self.optimizer = options.optimizer or make_optimizer(model, "adam", rate)
        if trained_weights(self.optimizer).isdisjoint(model.parameters()):
            raise ValueError("fit: the optimizer holds none of the weights that this model trains")

    def identities(self, values: dict[str, Any]) -> dict[str, Any]:
        """A function that reads the model or the optimizer stays the same as those change."""
        model, optimizer = self.network, self.optimizer
        apart: list[object] = [*model.modules(), *model.parameters(), *model.buffers(), optimizer]
        apart += [*trained_weights(optimizer), *filter(None, [self.options.scheduler])]
        return {name: identity_of(value, apart=apart) for name, value in values.items()}

    def check_ranks_agree(self) -> None:
        """They may start from other weights, as all take those of rank 0."""
        if self.ranks.count == 1:
            return
        shared = self.ranks.each(self._shared)
        for rank, other in enumerate(shared):
            try:
                check_same(shared[0], other, f"fit: unlike rank {rank}, rank 0")
            except ValueError as error:
                raise ValueError(
                    f"{error}. Give every rank the same model, method and whole data, which fit "
                    "divides; or pass distributed=False to train each alone"
                ) from None
        first_batches = set(self.ranks.gather(digest(*self._first_batch)))
        if len(first_batches) == 1 and not self.loader.source.is_indexed:
            raise ValueError("fit: every rank's data gives the same batches; give each its own")

    def _shared(self) -> dict[str, object]:
        options, source, method = self.options, self.loader.source, self.options.method
        is_divided = source.is_indexed or hasattr(getattr(source.data, "sampler", 0), "set_epoch")
        held_out = self.held_out if self.held_out and self.held_out.is_indexed else None
        found = dict(
            model=identity_of(self.network, weights=False),
            shapes=str([(w.shape, w.requires_grad) for w in self.network.parameters()]),
            method=method,
            data=is_divided and source.fingerprint(),
            validation=held_out.fingerprint() if held_out else self.held_out is not None,
            batches=len(self.loader),
            lr=[float(group["lr"]) for group in self.optimizer.param_groups],
            schedule=self.schedule,
            out=options.out is not None,
        )
        names = ("epochs", "batch_size", "eps_ramp", "ema", "keep", "stop_on_overfitting")
        found |= {name: getattr(options, name) for name in names}
        return self.identities(found)

    def _with_known_labels(self, source: DataSource) -> DataSource:
        """Classes that the model knows, or the teacher that it starts from, keep their labels."""
        method = self.options.method
        teacher = (
            getattr(method, "teacher", None) if getattr(method, "from_teacher", True) else None
        )
        for owner in (teacher, self.network):
            if (matched := source.to_train(owner, self._count_classes)) is not source:
                return matched
        return source

    def _count_classes(self, x: Tensor) -> int:
        with Classifier(self.network, "fit").lent() as classifier:
            try:
                return classifier.predict(x.to(self.device))[0].shape[1]
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError) or not (
                    hint := layout_hint(x.shape[1:])
                ):
                    raise
                raise ValueError(
                    f"fit: the model fails on samples of shape {list(x.shape[1:])}: {error}{hint}"
                ) from error

    def _rehearse(self, source: DataSource, batch: Batch) -> tuple[Tensor, int]:
        """Finds now what would fail late, or on a GPU without a message."""
        x, y = (tensor[:2].to(self.device) for tensor in batch)
        classes = self._count_classes(x)
        attack, threat = self.options.method.attack, None
        # A user's own augmentation may bring the inputs within the bounds.
        is_as_given = source is self.held_out or isinstance(self.options.augment, Augment | None)
        if isinstance(attack, Adversary) and is_as_given:
            threat = ThreatModel(bounds=attack.bounds)
        for inputs, labels in source.batches_in_memory(1 + _VALUES_AT_ONCE // x.numel()):
            check_labels(labels, classes)
            if threat:
                threat.around(inputs, None, type(attack).__name__)
        check_labels(batch[1], classes)
        if isinstance(attack, Adversary):
            attack(self.network, x, y)  # At the whole radius, which a ramp reaches late.
        return x, classes


def check_labels(labels: Tensor, classes: int) -> None:
    least, most = torch.stack(labels.aminmax()).tolist()
    if least < 0 or most >= classes:
        raise ValueError(f"fit: labels span [{least}, {most}], but the model has {classes} classes")
