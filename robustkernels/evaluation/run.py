"""`rk.evaluate`."""

import dataclasses
import hashlib
import itertools
import platform
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from robustkernels._utils.distributed import joined_ranks
from robustkernels._utils.files import Location
from robustkernels._utils.modules import Model
from robustkernels._utils.seeds import seeded
from robustkernels._utils.torch_private import untraced
from robustkernels.attacks.engine import EngineOptions, open_engine
from robustkernels.attacks.keyed_noise import derived_seed
from robustkernels.attacks.problem import Bounds, Budget
from robustkernels.data import Data
from robustkernels.evaluation.checks import warnings_from
from robustkernels.evaluation.chunk import ChunkResult, ChunkRun
from robustkernels.evaluation.report import Report, Samples, Stage
from robustkernels.evaluation.resume import ChunkStore
from robustkernels.evaluation.settings import Settings, read_example_count, read_radii
from robustkernels.evaluation.stream import Chunk, chunks, known_length
from robustkernels.native import __version__

_OTHER_DATA = (
    "evaluate: the ranks see different data or settings. Give each the whole set in one order, "
    "with no shuffling or DistributedSampler, or pass share=False to evaluate on each rank alone"
)
_PASSES_PER_SAMPLE = 100  # Roughly, for the engine to weigh its set-up against.


@untraced
def evaluate(
    model: Model,
    data: Data,
    *,
    eps: Budget,
    norm: str = "linf",
    bounds: Bounds = (0, 1),
    protocol: str = "schedule",
    seed: int = 0,
    batch_size: int = 256,
    keep_examples: bool | int = False,
    resume: Location | None = None,
    share: bool = True,
    device: torch.device | str | None = None,
    options: EngineOptions | None = None,
    progress: bool = True,
) -> Report:
    """Clean and robust accuracy, by the worst case for each sample over several attacks.

    Args:
        data: ``(images, labels)``, a ``Dataset`` or a ``DataLoader``. It is read a chunk at a time.
        eps: the radius, or a list of radii for an accuracy curve.
        protocol: "schedule", our own, or "autoattack", the published standard one.
        batch_size: the samples in a chunk, and the most that the model sees at once.
        keep_examples: whether to keep the adversarial examples, or for how many samples.
        resume: a folder that keeps each finished chunk. The same call then skips those.
        share: under torchrun or in a process group, every rank must make this call, works on its
            share of the chunks, and gets the whole report. False evaluates on this rank alone.
        device: where the chunks go. By default that of the model's weights, or else of the data.
    """
    from tqdm.auto import tqdm

    radii, kept = read_radii(eps), read_example_count(keep_examples)
    settings = Settings(
        protocol, radii, norm, bounds, seed, batch_size, kept, options or EngineOptions()
    )
    stream, results = chunks(data, batch_size), []
    store = None if resume is None else ChunkStore(resume, settings)
    device = _device_of(model) if device is None else torch.device(device)
    with joined_ranks(share) as ranks:
        seen = hashlib.blake2b(repr(settings.record()).encode() if ranks.count > 1 else b"")
        hidden = not progress or ranks.rank > 0
        with tqdm(desc="evaluate", total=known_length(data), unit="image", disable=hidden) as bar:
            for number, chunk in enumerate(stream):
                if ranks.count > 1:
                    seen.update(chunk.digest().encode())
                if number == 0:  # Most mistakes show at once, before any work is wasted.
                    ranks.check_same(seen.digest(), _OTHER_DATA)
                if number % ranks.count == ranks.rank:
                    results.append(
                        _evaluate_chunk(model, chunk, settings, device, store, bar.set_postfix_str)
                    )
                bar.update(len(chunk.y))
            bar.set_postfix_str("")
        ranks.check_same(seen.digest(), _OTHER_DATA)
        results = list(itertools.chain(*ranks.gather(results)))
    if not results:
        raise ValueError("evaluate: the data is empty")
    return _merged(
        results, settings, {"device": str(device or chunk.x.device), "ranks": ranks.count}
    )


def _device_of(model: Model) -> torch.device | None:
    owner = getattr(model, "__self__", model)
    if not isinstance(owner, nn.Module):
        return None
    return next((t.device for t in itertools.chain(owner.parameters(), owner.buffers())), None)


def _evaluate_chunk(
    model: Model,
    chunk: Chunk,
    settings: Settings,
    device: torch.device | None,
    store: ChunkStore | None,
    announce: Callable[[str], object],
) -> ChunkResult:
    x = chunk.x.to(device)
    region: dict[str, Any] = {"bounds": settings.bounds, "mask": None, "options": settings.options}
    with (
        seeded(derived_seed(settings.seed, chunk.first_index), x.device),  # For a randomised model.
        torch.autocast(x.device.type, enabled=False),
        open_engine("evaluate", model, x, chunk.y, passes=_PASSES_PER_SAMPLE, **region) as engine,
    ):
        run = ChunkRun(model, engine, settings, chunk.first_index, announce)
        if store and (result := store.load(chunk, run.search.clean_logits)):
            return result
        result = run.run()
    if store:
        store.save(chunk, run.search.clean_logits, result)
    return result


def _merged(results: list[ChunkResult], settings: Settings, place: dict[str, Any]) -> Report:
    results.sort(key=lambda result: result.record["first_index"])
    records = [result.record for result in results]
    samples = Samples(
        *([v for r in records for v in r["samples"][f.name]] for f in dataclasses.fields(Samples))
    )
    totals: dict[tuple[float, str], Counter[str]] = {}
    for row in (row for record in records for row in record["stages"]):
        total = totals.setdefault((row["eps"], row["name"]), Counter())
        total.update({name: row[name] for name in ("fooled", "seconds", "passes")})
    stages, standing = [], dict.fromkeys(settings.radii, len(samples))
    for (eps, name), total in totals.items():
        standing[eps] -= total["fooled"]
        stages.append(Stage(eps, name, accuracy=standing[eps] / len(samples), **total))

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
    warnings = warnings_from(evidence, stages)
    return Report(settings.record() | place, versions, stages, samples, warnings, **examples)
