"""Takes a run from its present batch to its end."""

import math
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from robustkernels._utils.modules import in_mode
from robustkernels._utils.seeds import seed_for, seeded
from robustkernels.data import ImageSet
from robustkernels.data.conversion import Batch
from robustkernels.evaluation.accuracy import run_attacks
from robustkernels.training.adversaries.adversary import Adversary
from robustkernels.training.loop.folder import LAST, RunFolder
from robustkernels.training.loop.setup import Setup
from robustkernels.training.loop.state import Epoch, EpochTotals, State
from robustkernels.training.loop.step import Step
from robustkernels.training.loop.undo import Undo
from robustkernels.training.loop.usefulness import skill_of
from robustkernels.training.loop.validation import Scores

# Reading the loss makes the host wait for an accelerator, so there it is read less often.
_BATCHES_PER_READ = 32
_IMAGES_TO_JUDGE = 256
_LEAST_ROBUST = 0.05  # Or half of chance, if that is less.


class CatastrophicOverfitting(UserWarning):
    """The model resists one gradient step, and no longer several."""


class UselessModel(UserWarning):
    """A run has ended with a model that is no better than a guess, or is not robust at all."""


class TrainingLoop:
    def __init__(
        self, model: nn.Module, setup: Setup, state: State, folder: RunFolder | None, undo: Undo
    ) -> None:
        self.model = model  # `state.model`, in any wrappers.
        self.state, self.folder, self.undo = state, folder, undo
        self.options, self.loader, self.validator = setup.options, setup.loader, setup.validator
        self.ranks, self.device, self.half = setup.ranks, setup.device, setup.half
        self.method, self.step = state.method, Step(model, setup, state)
        self._looks_at_epochs = any(
            self.ranks.gather(bool(self.validator or self.options.on_epoch))
        )
        self._batch_size, self._is_new = setup.batch_size, not self._done
        self._recent: list[Batch] = []  # To judge a run that has no validation data.

    def run(self) -> None:
        from tqdm.auto import tqdm

        self._saved_at, progress = time.monotonic(), self.options.progress
        label = progress if isinstance(progress, str) else type(self.method).__name__
        total, hidden = self.options.epochs * len(self.loader), not progress or self.ranks.rank > 0
        bar = tqdm(desc=label, total=total, initial=self._done, unit="batch", disable=hidden)
        with bar, closing(self.step):
            while not self._is_over():
                with self.undo.refusing_bad_data(self._is_new and self._epoch == 1):
                    self._train_epoch(bar)
                    self._check_weights()
                    self.undo.has_begun = True
                    scores = self.validator(self.state.final_model) if self.validator else Scores()
                self._close_epoch(scores)
                bar.set_postfix_str(self._status(self.state.history[-1].loss, closed=True))
        best = self.state.best_weights if self.options.keep == "best" else None
        self.state.model.load_state_dict(best or self.state.final_model.state_dict())
        self._warn_if_useless([e for e in self.state.history if e.best or not best][-1])

    @property
    def _epoch(self) -> int:
        return len(self.state.history) + 1

    @property
    def _done(self) -> int:
        return len(self.state.history) * len(self.loader) + self.state.totals.batches

    def _is_over(self) -> bool:
        overfitted = any(epoch.catastrophic_overfitting for epoch in self.state.history)
        return self._epoch > self.options.epochs or (
            self.options.stop_on_overfitting and overfitted
        )

    def _train_epoch(self, bar: Any) -> None:
        totals, batches = self.state.totals, self.loader.epoch(self._epoch)
        per_read = 1 if self.device.type == "cpu" else _BATCHES_PER_READ
        losses, images = [], 0
        self.step.begin_epoch()
        for index in range(len(self.loader) if totals.batches < len(self.loader) else 0):
            started = time.perf_counter()
            with seeded(
                seed_for(self.options.seed, self.ranks.rank, self._epoch, index), self.device
            ):
                x, y = self._next(batches)
                if index < totals.batches:  # Trained on before the run was resumed.
                    continue
                if not isinstance(self.loader.source.data, ImageSet):  # That was checked whole.
                    y = self.step.checked_labels(y)
                x, y = x.to(self.device, non_blocking=True), y.to(self.device, non_blocking=True)
                x = self.options.augment(x) if self.options.augment else x
                totals.data_seconds += time.perf_counter() - started
                losses += [self.step(x, y, self._fraction_of_eps(self._done + 1))]
            self._remember(x, y)
            totals.batches, images = totals.batches + 1, images + len(y)
            is_due = False
            if (
                len(losses) == per_read
                or not self.undo.has_begun
                or totals.batches == len(self.loader)
            ):
                is_due = self._read(losses, images)
                losses, images, self.undo.has_begun = [], 0, True
                bar.set_postfix_str(self._status(totals.loss / totals.batches), refresh=False)
            totals.seconds += time.perf_counter() - started
            bar.update()
            # Validation and callbacks may fail, and must not cost the epoch.
            is_last = totals.batches == len(self.loader)
            if is_due or (is_last and self._looks_at_epochs):
                self._check_weights()
                self._save()

    def _remember(self, x: Tensor, y: Tensor) -> None:
        left = self.options.epochs * len(self.loader) - self._done
        if not self.validator and (left - 1) * len(y) < _IMAGES_TO_JUDGE:
            self._recent.append((x.detach().clone(), y.clone()))

    def _next(self, batches: Iterator[Sequence[Tensor]]) -> Sequence[Tensor]:
        batch = next(batches, None)
        if batch is None:
            raise ValueError(f"fit: the data ended before its {len(self.loader)} batches")
        return batch

    def _fraction_of_eps(self, batch: int) -> float:
        return batch / max(batch, self.options.eps_ramp * self.options.epochs * len(self.loader))

    def _read(self, losses: list[Tensor], images: int) -> bool:
        """Adds the ranks' batches to the totals. All agree on whether a checkpoint is due."""
        if self.device.type != "cpu":
            with self.ranks.failing_together():
                self.step.check()
        totals, waited = self.state.totals, time.monotonic() - self._saved_at
        is_due = self.folder is not None and waited >= self.options.checkpoint_seconds
        loss, seen, due = self.ranks.sum([float(sum(losses)), images, is_due])
        if not math.isfinite(loss):
            raise self._diverged(f"the loss is {loss}")
        totals.loss += loss / self.ranks.count
        totals.images += int(seen)
        return bool(due)

    def _check_weights(self) -> None:
        if not self.state.is_finite():
            raise self._diverged("the weights are not finite")

    def _diverged(self, symptom: str) -> FloatingPointError:
        folder = self.folder if self.undo.has_begun else None
        kept = f". The last good checkpoint is {folder.path / LAST}" if folder else ""
        return FloatingPointError(
            f"fit: {symptom} by batch {self.state.totals.batches} of epoch {self._epoch}; "
            f"check the data for NaN, or lower the learning rate{kept}"
        )

    def _close_epoch(self, scores: Scores) -> None:
        state, totals, attack = self.state, self.state.totals, self.method.attack
        self.undo.keep_weights()
        fraction = self._fraction_of_eps(self._done)
        record = Epoch(
            epoch=self._epoch,
            loss=totals.loss / totals.batches,
            lr=float(state.optimizer.param_groups[0]["lr"]),
            eps=fraction * attack.largest_eps if isinstance(attack, Adversary) else None,
            images=totals.images,
            seconds=totals.seconds,
            data_seconds=totals.data_seconds,
            validation_accuracy=scores.clean,
            robust_accuracy=scores.robust,
            one_step_accuracy=scores.one_step,
            # Any model shows that gap in a wider ball than it has trained in.
            catastrophic_overfitting=fraction == 1 and self._has_overfitted(scores),
            best=scores.clean is not None and scores.merit >= state.best_score,
        )
        with self.ranks.failing_together(), in_mode(state.final_model, training=False):
            if self.options.on_epoch:
                self.options.on_epoch(record, state.final_model)
        is_news = not (state.history and state.history[-1].catastrophic_overfitting)
        state.history.append(record)
        state.totals = EpochTotals()
        if record.best:
            state.keep_as_best(scores.merit)
        self._save(as_best=record.best)
        if record.catastrophic_overfitting and is_news:
            warnings.warn(
                f"fit: catastrophic overfitting in epoch {record.epoch}: the model keeps "
                f"{scores.one_step:.0%} under FGSM but {scores.robust:.0%} under PGD. Train "
                "against an attack of more steps, or with a smaller eps",
                CatastrophicOverfitting,
                stacklevel=5,
            )

    def _has_overfitted(self, scores: Scores) -> bool:
        """A model that is not robust yet shows the gap too. Against several steps that passes."""
        peak = max((epoch.robust_accuracy or 0 for epoch in self.state.history), default=0)
        is_one_step = getattr(self.method.attack, "steps", 1) == 1
        return scores.shows_overfitting and (is_one_step or (scores.robust or 0) < peak / 2)

    def _warn_if_useless(self, kept: Epoch) -> None:
        data = self.validator.data if self.validator else iter(self._recent)
        with torch.autocast(self.device.type, self.half, enabled=self.half is not None):
            found = run_attacks(
                self.state.model,
                data,
                batch_size=self._batch_size,
                owner="fit",
                checked=False,
            )
        skill = skill_of(found, self.ranks)
        robust = 1.0 if kept.robust_accuracy is None else kept.robust_accuracy
        if skill.is_useless:
            fault = (
                f"is about as good as a constant answer: it gets {skill.balanced_accuracy:.0%} of "
                f"a class right on average, where chance gets {skill.chance:.0%}"
            )
        elif robust < min(_LEAST_ROBUST, skill.chance / 2):
            fault = f"is not robust: {robust:.1%} of the validation images withstand its attack"
        else:
            return
        ramp = ", a smaller eps or eps_ramp=0.3" if self.method.attack else ""
        advice = f"Try more epochs{ramp}, or another learning rate"
        warnings.warn(f"fit: the trained model {fault}. {advice}", UselessModel, stacklevel=5)

    def _save(self, as_best: bool = False) -> None:
        if self.folder:
            self.folder.save(self.state, as_best=as_best)
            self._saved_at = time.monotonic()

    def _status(self, loss: float, closed: bool = False) -> str:
        parts = [f"epoch {self._epoch - closed}/{self.options.epochs}", f"loss {loss:.3f}"]
        for last in self.state.history[-1:]:
            scores = {"clean": last.validation_accuracy, "robust": last.robust_accuracy}
            parts += [f"{name} {value:.1%}" for name, value in scores.items() if value is not None]
        return ", ".join(parts)
