"""Evaluates a pool of chunks together, at every radius."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from torch import Tensor

from robustkernels.attacks import AttackContext
from robustkernels.evaluation import random_models, stages, whole_batches
from robustkernels.evaluation.checks import Probes
from robustkernels.evaluation.escalation import escalated_stages
from robustkernels.evaluation.exits import Exits
from robustkernels.evaluation.fingerprint import Traits
from robustkernels.evaluation.ledger import Ledger
from robustkernels.evaluation.minimal import MinimalSearch
from robustkernels.evaluation.outside import run_outside
from robustkernels.evaluation.random_models import RandomContext
from robustkernels.evaluation.schedule import Schedule
from robustkernels.evaluation.settings import Settings
from robustkernels.evaluation.sparse_schedule import SparseSchedule
from robustkernels.evaluation.stages import Attack, PlannedStage
from robustkernels.evaluation.whole_batches import WholeBatchContext

_BOOKKEEPING = ("clean", "checks", "reused", "fresh draws", "tighten")


class PoolRun:
    """`announce` hears of each stage, and of how many samples are fooled so far."""

    def __init__(
        self,
        context: AttackContext,
        labels: Tensor,
        settings: Settings,
        announce: Callable[[str, int], object],
    ) -> None:
        self.context, self.settings, self.announce = context, settings, announce
        self.eps = None if settings.is_minimal else settings.radii[0]
        self.exits: Exits | None = None
        self.ledger = Ledger(labels)
        self._closing = ExitStack()

    def run(self, traits: Traits) -> Ledger:
        with self._closing:
            with self._measured("clean"):
                if traits.is_random:
                    self.context = RandomContext(self.context, self.settings.radii[0])
                elif traits.mixes_samples:
                    self.context = WholeBatchContext(self.context, self.settings.radii[0])
                elif self.context.targeted:  # To be put in its own class is no failure.
                    self.context.spare(self.context.labels == self.ledger.labels)
            if self.settings.is_minimal:
                self._seek_the_smallest()
            else:
                self._at_each_radius()
        self.ledger.close(self.context, self.probes.evidence)
        return self.ledger

    def _at_each_radius(self) -> None:
        """From the largest down. A failed search is the costly kind, and this way a sample has at
        most one: what withstands a ball is not attacked in a smaller one.
        """
        self._look()
        for number, eps in enumerate(self.settings.radii):
            if number:
                self.eps = eps
                self.ledger.begin_radius()
                with self._measured("reused"):
                    self.context.shrink_radius(eps)
            self._attack()
            if isinstance(self.context, RandomContext):
                with self._measured("fresh draws"):
                    self.context.score()

    def _seek_the_smallest(self) -> None:
        context, search = self.context, MinimalSearch(self.context)
        few = context.samples[:1]
        gradient = context.engine.own_gradient(
            context.objective(), context.region.inputs[few], few, context.labels[few]
        )
        uses_gradients = stages.DEFAULT in self.settings.attacks and gradient is not None
        if uses_gradients:
            with self._measured("fmn"):
                search.estimate()
        with self._measured("tighten"):
            search.tighten(uses_gradients)
        is_open = search.next_round()
        self._look()
        while is_open:
            self._attack()
            with self._measured("tighten"):
                search.tighten(uses_gradients)
            is_open = search.next_round()

    def _look(self) -> None:
        context, settings = self.context, self.settings
        with self._measured("checks"):
            self.probes = Probes(context)
            is_scheduled = settings.protocol == "schedule" and stages.DEFAULT in settings.attacks
            if is_scheduled and type(context) is AttackContext and (exits := Exits.of(context)):
                self.exits = exits
                self._closing.enter_context(closing(exits.engine))

    def _attack(self) -> None:
        planned = (stage for attack in self.settings.attacks for stage in self._stages_of(attack))
        follows_gradients = False
        for stage in stages.with_distinct_names(planned, _BOOKKEEPING):
            with self._measured(stage.name):
                stage.run()
            self.probes.note(stage.kind, self.ledger.last_fooled, follows_gradients)
            follows_gradients |= stage.kind == "gradient"
        self._finish_probes()

    def _finish_probes(self) -> None:
        if not self.probes.is_finished:
            with self._measured("checks"):
                self.probes.finish()

    def _stages_of(self, attack: Attack) -> Iterator[PlannedStage]:
        """Each is planned only once those before it have run."""
        context, name, kind = self.context, stages.name_of(attack), stages.kind_of(attack)
        is_scheduled = attack == stages.DEFAULT and self.settings.protocol == "schedule"
        if isinstance(context, WholeBatchContext):
            given = {name: attack} if attack != stages.DEFAULT else {"autoattack": "autoattack"}
            for name, each in (whole_batches.DEFAULT_ATTACKS if is_scheduled else given).items():
                yield PlannedStage(name, "other", partial(self._run_function, each))
        elif is_scheduled:
            yield from self._default_stages()
        elif attack in (stages.DEFAULT, "autoattack") and isinstance(context, RandomContext):
            yield from random_models.standard_stages(context)
        elif attack in (stages.DEFAULT, "autoattack"):
            yield from stages.standard_stages(context)
        elif isinstance(attack, str) and attack in stages.SEARCHES:
            yield PlannedStage(name, kind, partial(stages.SEARCHES[attack], context))
        else:
            yield PlannedStage(name, kind, partial(self._run_function, attack))

    def _default_stages(self) -> Iterator[PlannedStage]:
        context, probes = self.context, self.probes
        has_gradients = probes.has_gradients
        if isinstance(context, RandomContext):
            has_gradients &= not probes.is_common("zero_gradient")

        def schedule(has_gradients: bool) -> Iterable[PlannedStage]:
            if isinstance(context, RandomContext):
                return random_models.schedule_stages(context, has_gradients)
            if context.region.norm.is_sparse:
                return SparseSchedule(context, has_gradients).stages()
            return Schedule(context, self.exits, has_gradients).stages()

        yield from schedule(has_gradients)
        self._finish_probes()
        if probes.shows_masking():
            before, errors = context.is_remaining(), self.ledger.errors
            yield from escalated_stages(context, has_gradients, schedule)
            if isinstance(context, RandomContext):
                probes.flag("escalated", self.ledger.errors - errors > 0.5)
            else:
                probes.flag("escalated", before & ~context.is_remaining())

    def _run_function(self, attack: Attack) -> None:
        name, function = stages.name_of(attack), stages.function_of(attack)
        has_strayed = run_outside(name, function, self.context, self.settings, self.eps)
        if callable(attack):  # Our minimal-norm attacks are known to need cutting back.
            self.probes.flag("strayed", has_strayed)

    @contextmanager
    def _measured(self, name: str) -> Iterator[None]:
        label = name if len(self.settings.radii) <= 1 else f"eps {self.eps:.3g}, {name}"
        self.announce(label, int(self.ledger.errors.sum()) if self.eps is not None else 0)
        started, passes = time.perf_counter(), self._passes()
        yield
        self.ledger.enter(
            self.context, self.eps, name, time.perf_counter() - started, self._passes() - passes
        )

    def _passes(self) -> int:
        return sum(each.engine.sample_passes for each in (self.context, self.exits) if each)
