"""What a resumed run must share with the saved one."""

import ast
import hashlib
from dataclasses import fields
from typing import Any

from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, IterableDataset

from robustkernels._utils.identity import check_same, identity_of
from robustkernels.data import ImageSet
from robustkernels.training.loop.options import FitOptions
from robustkernels.training.loop.setup import Setup

# What a scheduler changes as it goes, and what only chooses an optimizer's kernels.
_PROGRESS = {"optimizer", "last_epoch", "T_cur", "T_i", "_step_count", "_last_lr", "_is_initial"}
_NO_SETTINGS = {"params", "param_names", "lr", "initial_lr", "fused", "foreach", "capturable"}


class RunIdentity:
    def __init__(self, setup: Setup) -> None:
        self.options, self.model, self.optimizer = setup.options, setup.network, setup.optimizer
        self.schedule, self.loader, self.held_out = setup.schedule, setup.loader, setup.held_out
        self._identities = setup.identities

    def record(self) -> dict[str, Any]:
        """As JSON. A model's first weights do not count, as a checkpoint replaces them."""
        given = {f.name: getattr(self.options, f.name) for f in fields(FitOptions) if f.compare}
        if not self.loader.source.is_indexed:
            given["batch_size"] = self._own_batches()
        given |= dict(
            lr=self._rates(),
            schedule=self.schedule,
            optimizer={"class": type(self.optimizer), "groups": self._groups()},
            scheduler=_settings_of(self.options.scheduler),
            data=self.loader.source.fingerprint(),
            class_names=self.loader.source.class_names,
            validation=self.held_out and self.held_out.fingerprint(),
            model=identity_of(self.model, weights=False),
        )
        return self._identities(given)

    def check_version_1(self, saved: dict[str, Any], describe: str) -> None:
        """Version 1 kept less, and kept objects as the text of their `repr`."""
        options, groups = self.options, self.optimizer.param_groups
        wanted = {name: getattr(options, name) for name in ("epochs", "eps_ramp", "ema", "seed")}
        wanted |= dict(
            optimizer=type(self.optimizer).__name__,
            lr=self._rates(),
            schedule=self.schedule or type(options.scheduler).__name__.replace("NoneType", "None"),
            weight_decay=[group.get("weight_decay") for group in groups],
            data=self._data_in_version_1(),
            validated=self.held_out is not None,
        )
        for name, value in (("method", options.method), ("augment", options.augment)):
            wanted[name] = saved[name] if _is_described(value, saved[name]) else repr(value)
        check_same(saved, identity_of(wanted), describe)

    def _own_batches(self) -> str:
        data, described = self.loader.source.data, f"{len(self.loader)} batches"
        if isinstance(data, DataLoader):
            size, sampler = (
                getattr(data.batch_sampler, n, None) for n in ("batch_size", "sampler")
            )
            return f"{described} of {size} from a {type(sampler).__name__}" if size else described
        is_cut_by_fit = isinstance(data, IterableDataset)
        return f"{described} of {self.options.batch_size}" if is_cut_by_fit else described

    def _rates(self) -> list[float]:
        return [float(g.get("initial_lr", g["lr"])) for g in self.optimizer.param_groups]

    def _groups(self) -> dict[int, dict[str, Any]]:
        names, groups = {weight: name for name, weight in self.model.named_parameters()}, {}
        for number, group in enumerate(self.optimizer.param_groups):
            cycled = ("momentum", "betas") if "max_momentum" in group else ()
            ignored = {*_NO_SETTINGS, *cycled}
            # What is switched off does not count, as versions of torch add such keys.
            switched_on = {k: v for k, v in group.items() if v is not None and v is not False}
            groups[number] = {k: v for k, v in switched_on.items() if k not in ignored}
            trained = [(names.get(w), w.shape) for w in group["params"] if w.requires_grad]
            groups[number]["trains"] = hashlib.sha256(repr(trained).encode()).hexdigest()[:16]
        return groups

    def _data_in_version_1(self) -> str:
        data = self.loader.source.data
        if not self.loader.source.is_indexed:
            return f"{len(self.loader)} batches"
        described = f"{len(data)} images in batches of {self.options.batch_size}"
        if not isinstance(data, ImageSet):
            return described
        digest = hashlib.sha256(data.labels.cpu().contiguous().numpy().tobytes())
        digest.update(data.images[:16].detach().float().cpu().numpy().tobytes())
        return f"{described}, digest {digest.hexdigest()[:12]}"


def _settings_of(value: object) -> Any:
    """A scheduler, and those that it holds, without their progress."""
    if isinstance(value, LRScheduler):
        names = [name for name in vars(value) if name not in _PROGRESS and "_called" not in name]
        return {"class": type(value), **{name: _settings_of(vars(value)[name]) for name in names}}
    return [_settings_of(item) for item in value] if isinstance(value, list | tuple) else value


def _is_described(value: Any, text: str | ast.expr) -> bool:
    """Whether text such as `Standard(attack=PGD(eps=0.1), teacher=SmallCNN)` fits `value`."""
    try:
        node = ast.parse(text, mode="eval").body if isinstance(text, str) else text
    except SyntaxError:  # It holds an address.
        return str(text).startswith(type(value).__name__)
    if isinstance(node, ast.Name):
        return node.id in (type(value).__name__, str(value))
    if isinstance(node, ast.Tuple | ast.List):
        is_as_long = isinstance(value, tuple | list) and len(value) == len(node.elts)
        return is_as_long and all(map(_is_described, value, node.elts))
    if isinstance(node, ast.Call) and not node.args:
        # Recipes built a Standard for each of its subclasses.
        name, kinds = ast.unparse(node.func).split(".")[-1], type(value).__mro__
        fits = name in [kind.__name__ for kind in (kinds if name == "Standard" else kinds[:1])]
        is_newer = any(getattr(value, new, None) is not None for new in ("mask", "scale", "levels"))
        held = ((getattr(value, str(k.arg), None), k.value) for k in node.keywords)
        return fits and not is_newer and all(_is_described(*pair) for pair in held)
    return ast.unparse(node) == repr(value) or getattr(node, "value", node) == value
