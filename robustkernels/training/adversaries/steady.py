"""A training attack as a run on a GPU needs it: the host never waits, and one graph serves."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from robustkernels.attacks import ThreatModel
from robustkernels.engine.classifier import Classifier
from robustkernels.engine.outputs import OutputForm
from robustkernels.engine.replay import Replays
from robustkernels.training.adversaries.adversary import Adversary, opened


class SteadyAttack:
    """Attacks one model, batch after batch. Whatever changes between batches lives on the device.

    It makes no fast copy, as checking one would wait. Its checks of the data wait for `check`.
    """

    def __init__(self, adversary: Adversary, example: Tensor, replay: bool) -> None:
        self._adversary, self._name = adversary, type(adversary).__name__
        self._options = replace(adversary.options, fast=False, replay=False)
        self._replays = Replays() if replay else None
        like = example.new_empty(0, dtype=torch.promote_types(example.dtype, torch.float32))
        self._threat = _on_device(adversary.threat, like)
        self._least, self._most = like.new_empty(2)
        self._share: float | None = None
        self._form: OutputForm | None = None
        self._loss_scale: Tensor | None = None
        self._extremes: dict[torch.Size, Tensor] = {}  # The least and the most of each feature.
        self.needs_loss_scale = False  # Then the next call waits while it finds one for float16.

    def __getattr__(self, name: str) -> Any:
        """A user's `objective` may read its attack's settings."""
        return getattr(vars(self).get("_scaled"), name)

    def scale(self, share: float) -> None:
        """Attacks within this share of the radius from now on."""
        if share != self._share:
            self._share, self._scaled = share, self._adversary.scaled(share)
            self._least.fill_(self._scaled.eps_range[0])
            self._most.fill_(self._scaled.eps_range[1])

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        if self._replays is None or self.needs_loss_scale:
            return self._attack(model, x, y)
        return self._replays.run(None, lambda x, y: (self._attack(model, x, y),), x, y)[0]

    def begin_epoch(self) -> None:
        """The loss scale only falls from batch to batch, while the model may have got flatter."""
        self.needs_loss_scale = self._loss_scale is not None

    def check(self) -> None:
        """Raises what the attack would have, had it checked each batch so far."""
        threat = ThreatModel(bounds=self._adversary.bounds)
        for extremes in self._extremes.values():
            threat.around(extremes, None, self._name)

    def drop_graphs(self) -> None:
        if self._replays:
            self._replays.clear()

    def _attack(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        self._note_extremes(x.detach())
        (least, most), eps = self._adversary.eps_range, self._most
        if least != most:
            shares = eps.new_empty(len(x), *[1] * (x.dim() - 1)).uniform_()
            eps = torch.lerp(self._least, self._most, shares)
        classifier = Classifier(model, self._name)
        classifier.form = classifier.form or self._form
        threat = self._threat | {"eps": eps}
        with opened(
            self._adversary, classifier, x, y, threat, self._options, checked=False
        ) as context:
            context.engine.loss_scale = None if self.needs_loss_scale else self._loss_scale
            x_adv, found = (
                context.result(self._adversary.perturb(context)),
                context.engine.loss_scale,
            )
        if found is not None and found is not self._loss_scale:
            # In place, as a graph may point here.
            self._loss_scale = found if self._loss_scale is None else self._loss_scale.copy_(found)
        self._form, self.needs_loss_scale = classifier.form, False
        return x_adv

    def _note_extremes(self, x: Tensor) -> None:
        least, most = x.aminmax(dim=0)
        if (extremes := self._extremes.get(least.shape)) is None:
            self._extremes[least.shape] = torch.stack([least, most])
        else:
            torch.minimum(extremes[0], least, out=extremes[0])
            torch.maximum(extremes[1], most, out=extremes[1])


def _on_device(threat: dict[str, Any], like: Tensor) -> dict[str, Any]:
    def moved(value: Any) -> Tensor | None:
        if value is None:
            return None
        return torch.as_tensor(value, dtype=like.dtype).to(like.device)

    parts: dict[str, Any] = {name: moved(threat[name]) for name in ("mask", "scale")}
    if threat["bounds"] is not None:
        sides = threat["bounds"]
        parts["bounds"] = [side if isinstance(side, int | float) else moved(side) for side in sides]
    return threat | parts
