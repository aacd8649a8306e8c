"""`rk.evaluate`."""

import hashlib
import itertools
import platform
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from robustkernels._utils.distributed import Ranks, joined_ranks
from robustkernels._utils.files import Location
from robustkernels._utils.modules import Model
from robustkernels._utils.seeds import seed_for, seeded
from robustkernels._utils.torch_private import untraced
from robustkernels.attacks import AttackContext, EngineOptions, ThreatModel, open_attack
from robustkernels.attacks.context import as_surrogate
from robustkernels.attacks.noise import Noise
from robustkernels.attacks.norms import norm_name
from robustkernels.attacks.threat import Bounds, Numbers, check_bytes
from robustkernels.data import Data, DataSource
from robustkernels.engine.backends import repeatable
from robustkernels.engine.classifier import MANY_CALLS, Classifier
from robustkernels.evaluation import fingerprint
from robustkernels.evaluation.checks import warnings_from, widest_radii
from robustkernels.evaluation.chunks import Chunk, ChunkResult, chunks, pools
from robustkernels.evaluation.fingerprint import Traits
from robustkernels.evaluation.pool import PoolRun
from robustkernels.evaluation.report import Report, Samples, Stage
from robustkernels.evaluation.resume import ChunkStore
from robustkernels.evaluation.settings import Settings
from robustkernels.evaluation.stages import Attack, read_attacks
from robustkernels.native import __version__

_ALONE = "or pass share=False to evaluate on each rank alone"
_OTHER_DATA = (
    "evaluate: the ranks see different data or settings. Give each the whole set in one order, "
    f"with no shuffling or DistributedSampler, {_ALONE}"
)


@untraced
def evaluate(
    model: Model,
    data: Data,
    *,
    eps: Numbers | Literal["minimal"],
    norm: str = "linf",
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
    scale: Numbers | None = None,
    levels: int | None = None,
    target: int | Sequence[int] | Tensor | None = None,
    surrogate: Model | None = None,
    attacks: Sequence[Attack] | None = None,
    protocol: str = "schedule",
    seed: int = 0,
    batch_size: int = 256,
    keep_examples: bool | int = False,
    resume: Location | None = None,
    share: bool = True,
    device: torch.device | str | None = None,
    workers: int | None = None,
    options: EngineOptions | None = None,
    progress: bool = True,
) -> Report:
    """Clean and robust accuracy, by the worst case for each sample over several attacks.

    Args:
        model: any callable from a batch to class scores.
        data: whatever ``rk.data.DataSource`` takes, such as ``(images, labels)`` or a loader.
        eps: the radius, or a list of radii for an accuracy curve. "minimal" finds each sample's
            smallest perturbation, and so the whole curve.
        norm: "linf", "l2", "l1", "l0" or "l0-pixels", in either case.
        bounds: None, or two sides: each None, a number, or one per channel or per feature.
        mask: broadcasts to one sample, or has a row for each. Features where it is 0 do not change.
        scale: broadcasts to one sample. Perturbations are measured after division by it.
        levels: examples take only so many values between the bounds: 256 for 8-bit images.
        target: a class, or one for each sample. The attacks then succeed only by reaching it.
        surrogate: a model of the same classes to take gradients from. Success is still the model's.
        attacks: what runs, in order: "default", the name of one of ``rk.attacks``, or any function
            ``attack(model, x, y, *, eps, norm, bounds, **more)``, whose results are verified.
        protocol: what "default" is: "schedule", our own, or "autoattack", the published standard.
        seed: keys all noise, together with each sample's place in the data.
        batch_size: the samples in a chunk, and the most that the model sees at once.
        keep_examples: whether to keep the adversarial examples, or for how many samples.
        resume: a folder that keeps each finished chunk. The same call then skips those.
        share: under torchrun or in a process group, every rank makes this call, works on its share
            of the chunks, and gets the whole report. False evaluates on this rank alone.
        device: where the chunks go. By default that of the model's weights, or else of the data.
        workers: processes that decode image files. By default a few for a GPU, and else none.
        options: how to run the model.
        progress: whether to show a progress bar.
    """
    from tqdm.auto import tqdm

    settings = Settings(
        protocol=protocol,
        attacks=read_attacks(attacks),
        eps=eps,
        target=target,
        has_surrogate=surrogate is not None,
        threat=ThreatModel(
            norm=norm_name("evaluate", norm), bounds=bounds, mask=mask, scale=scale, levels=levels
        ),
        seed=seed,
        batch_size=batch_size,
        keep_examples=keep_examples,
        options=options or EngineOptions(),
    )
    classifier = Classifier(model, "evaluate")
    source = DataSource(data, classifier.dtype)
    device = classifier.device if device is None else torch.device(device)
    other = None if surrogate is None else as_surrogate(surrogate, "evaluate")
    check_bytes("evaluate", data[0] if isinstance(data, tuple) and data else None, bounds)
    with joined_ranks(share) as ranks, torch.inference_mode(False), classifier.lent(), repeatable():
        source = classifier.matched(source, device)
        stream = chunks(source, batch_size, device, workers)
        hidden = not progress or ranks.rank > 0
        with tqdm(desc="evaluate", total=source.length, unit="image", disable=hidden) as bar:
            job = _Job(classifier, other, settings, device, ranks, bar)
            results = job.run(stream, source.length, resume)
    place = {"device": str(job.device), "ranks": ranks.count, "fast_copy": job.fast_copy}
    return _merged(results, settings, place)


@dataclass
class _Job:
    classifier: Classifier
    surrogate: Classifier | None
    settings: Settings
    device: torch.device | None
    ranks: Ranks
    bar: Any
    traits: Traits = Traits()  # noqa: RUF009
    fast_copy: str = "not used: nothing was left to attack"

    def run(
        self, stream: Iterator[Chunk], length: int | None, resume: Location | None
    ) -> list[ChunkResult]:
        first: list[Chunk] = []

        def look() -> tuple[object, fingerprint.Fingerprint]:
            """Most mistakes show in the first chunk, before any work is wasted."""
            first.extend(itertools.islice(stream, 1))
            if not first:
                raise ValueError("evaluate: the data is empty")
            _, x, y = first[0]
            self.device = self.device or x.device
            self.settings.check_against(x, length)
            identity = self.ranks.count > 1 and (first[0].digest(), self.settings.identity())
            with self._opened(
                [Chunk(0, x[: fingerprint.SAMPLES], y[: fingerprint.SAMPLES])]
            ) as context:
                model, self.traits = fingerprint.first_look(context, x.to(self.device))
            return identity, model

        looks = self.ranks.each(look)
        for identity, model in looks[1:]:
            if identity != looks[0][0]:
                raise ValueError(_OTHER_DATA)
            if part := model.without_source().difference(looks[0][1]):
                raise ValueError(
                    f"evaluate: the ranks' models differ in their {part}. Make them equal, "
                    + _ALONE
                )
        shares = self.ranks.each(
            lambda: self._share(itertools.chain(first, stream), resume, looks[0][1])
        )
        if any(seen != shares[0][0] for seen, _ in shares):
            raise ValueError(_OTHER_DATA)
        return [result for _, results in shares for result in results]

    def _share(
        self, stream: Iterator[Chunk], resume: Location | None, model: fingerprint.Fingerprint
    ) -> tuple[bytes, list[ChunkResult]]:
        """A digest of all the data if there are other ranks, and this rank's results."""
        store = None if resume is None else ChunkStore(resume, self.settings, model)
        seen, results = hashlib.blake2b(), []

        def unfinished() -> Iterator[Chunk]:
            for number, chunk in enumerate(stream):
                if self.ranks.count > 1:
                    seen.update(chunk.digest().encode())
                if number % self.ranks.count == self.ranks.rank:
                    if store is None or not (result := self._stored(store, chunk)):
                        yield chunk
                        continue
                    results.append(result)
                self.bar.update(len(chunk.y))

        for pool in pools(unfinished(), store is not None, self.traits.mixes_samples):
            for chunk, result in zip(pool, self._attack(pool), strict=True):
                results.append(result)
                if store:
                    store.save(chunk, result)
        self.bar.set_postfix_str("")
        return seen.digest(), results

    def _stored(self, store: ChunkStore, chunk: Chunk) -> ChunkResult | None:
        with self._opened([chunk]) as context:
            return store.load(chunk, context.clean_logits, self.traits.is_random)

    def _attack(self, pool: list[Chunk]) -> list[ChunkResult]:
        counted = 0

        def announce(stage: str, finished: int) -> None:
            nonlocal counted
            self.bar.set_postfix_str(stage)
            self.bar.update(max(finished - counted, 0))
            counted = max(counted, finished)

        self.settings.check_traits(*self.traits)
        with self._opened(pool) as context:
            labels = torch.cat([chunk.y for chunk in pool]).to(context.labels)
            ledger = PoolRun(context, labels, self.settings, announce).run(self.traits)
            self.classifier.check_labels(labels)
            was_missed = not any(self.traits) and _turns_out_random(context, pool)
            if context.engine.copy_status:
                self.fast_copy = str(context.engine.copy_status)
        if was_missed:
            self.traits = Traits(is_random=True)
            self.bar.update(-counted)
            return self._attack(pool)
        announce("", len(labels))
        protocol = self.settings.record()["protocol"]
        if self.traits.is_random:
            protocol = protocol.replace("AutoAttack (standard)", "AutoAttack (rand)")
        results = list(ledger.results(pool, self.settings.examples_kept))
        for result in results:
            result.record["protocol"] = protocol
        return results

    @contextmanager
    def _opened(self, pool: list[Chunk]) -> Iterator[AttackContext]:
        settings, indices = self.settings, torch.cat([chunk.indices for chunk in pool])
        x = torch.cat([chunk.x.to(self.device, non_blocking=chunk.x.is_cpu) for chunk in pool])
        y = torch.cat([chunk.y for chunk in pool])
        if settings.target is not None:
            classes = self.classifier.classes or self.classifier.predict(x)[0].shape[1]
            y = settings.targets_for(indices, classes)
        with ExitStack() as stack:
            # For a randomised model.
            stack.enter_context(seeded(seed_for(settings.seed, pool[0].first_index) >> 1, x.device))
            stack.enter_context(torch.autocast(x.device.type, enabled=False))
            context = stack.enter_context(
                open_attack(
                    "evaluate",
                    self.classifier,
                    x,
                    y,
                    eps=None if settings.is_minimal else settings.radii[0],
                    targeted=settings.target is not None,
                    surrogate=self.surrogate,
                    options=settings.options,
                    batch_size=None if self.traits.mixes_samples else settings.batch_size,
                    **settings.threat_for(indices, x),
                )
            )
            context.noise = Noise(
                context.region.clean, keys=indices.to(x.device), seed=settings.seed
            )
            if settings.is_minimal:
                context.set_radius(widest_radii(context.region).cpu().double())
            yield context


def _turns_out_random(context: AttackContext, pool: list[Chunk]) -> bool:
    """A model that is seldom random may have passed the first look. Its failures do not repeat."""
    found, engine = context.findings, context.engine
    logits, predictions = engine.predict(found.examples, context.samples)
    again = engine.predict(found.examples, context.samples)[0]
    is_odd = (predictions != found.predictions) | ((logits - again).nan_to_num(0, 0, 0) != 0).any(1)
    if context.unconfirmed is not None:
        is_odd[context.unconfirmed] = True
    rows = found.examples[is_odd][: min(fingerprint.SAMPLES, engine.batch_size or 1)]
    x = rows.view(len(rows), *engine.x.shape[1:]).to(engine.x.dtype)
    if not len(rows) or engine.classifier.is_random(x, MANY_CALLS):
        return len(rows) > 0
    batches = engine.x.split([len(chunk.y) for chunk in pool])
    if any(len(batch) > 1 and engine.classifier.mixes_samples(batch) for batch in batches):
        raise ValueError(
            "evaluate: in some batches, a sample's logits depend on the others. Pass batch_size=1 "
            "to score each sample alone"
        )
    return False


def _merged(results: list[ChunkResult], settings: Settings, place: dict[str, Any]) -> Report:
    results.sort(key=lambda result: result.record["first_index"])
    records = [result.record for result in results]
    columns = [record["samples"] for record in records]
    if any("expected_accuracy" in each for each in columns):  # It was noticed only after some.
        for each in columns:
            radii = 0.0, *sorted(settings.radii)
            sure = [[float(d is None or d > eps) for eps in radii] for d in each["distance"]]
            each.setdefault("expected_accuracy", sure)
    samples = Samples(**{name: [v for each in columns for v in each[name]] for name in columns[0]})
    totals: dict[tuple[float | None, str], Counter[str]] = {}
    for row in (row for record in records for row in record["stages"]):
        total = totals.setdefault((row["eps"], row["name"]), Counter())
        total.update({name: row[name] for name in ("fooled", "seconds", "passes")})
    stages, fooled = [], Counter[float | None]()
    for (eps, name), total in sorted(totals.items(), key=lambda item: -(item[0][0] or 0)):
        fooled[eps] += total["fooled"]
        accuracy = (len(samples) - fooled[eps]) / len(samples)
        stages.append(
            Stage(eps, name, round(total["fooled"]), accuracy, total["seconds"], total["passes"])
        )

    place["protocol"] = " and ".join(sorted({record["protocol"] for record in records}))
    variance = sum(record.get("draw_variance", 0.0) for record in records) / len(samples) ** 2
    evidence = sum((Counter(record["evidence"]) for record in records), Counter[str]())
    kept = [result.examples for result in results if result.examples]
    examples = {
        name: torch.cat([each[name] for each in kept]) for name in (kept[0] if kept else ())
    }
    versions = {
        "robustkernels": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    warnings = warnings_from(evidence)
    return Report(
        settings.record() | place, versions, stages, samples, warnings, variance, **examples
    )
