"""Which of a model's outputs each named class of the data belongs to."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from robustkernels.data.limits import MOST_CLASSES

ORDERS = ("sorted", "numeric")
_OPTION = "--classes (in Python, ImageFolder's classes= or model.class_names)"


def class_order(folders: Sequence[str], classes: str | Sequence[str] | None) -> list[str]:
    """The name of each label, for sorted ``folders`` and ``ImageFolder``'s ``classes``."""
    if classes is None or classes == "sorted":
        return list(folders)
    if not isinstance(classes, str):
        return [str(name) for name in classes]
    if classes != "numeric":
        raise ValueError(f"classes must be one of {ORDERS} or a list of names, not {classes!r}")
    found = [re.findall(r"[0-9]+", name) for name in folders]
    named = {int(n[0]): name for n, name in zip(found, folders, strict=True) if len(n) == 1}
    if len(named) < len(folders) or max(named, default=0) >= MOST_CLASSES:
        raise ValueError(
            f"numeric classes need a number of their own, below {MOST_CLASSES:,}, in each folder's "
            f"name; the folders are {listed(folders)}"
        )
    return [named.get(label, str(label)) for label in range(max(named, default=-1) + 1)]


def class_names_of(owner: Any) -> list[str] | None:
    """The ``class_names`` of a data set, or of a model or the network inside it."""
    return as_names(_attribute(owner, "class_names"))


def preprocessing_of(owner: Any) -> dict[str, Any] | None:
    record = _attribute(owner, "preprocessing")
    return record if isinstance(record, dict) else None


def as_names(names: object) -> list[str] | None:
    if isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names):
        return list(names)
    return None


def fitting_labels(names: Sequence[str], class_names: Sequence[str]) -> list[list[int]]:
    """For each name. Case and punctuation count only where they tell two classes apart."""
    forms: list[Callable[[str], str]] = [str, _folded, lambda n: re.sub(r"[\W_]+", "", _folded(n))]
    known = defaultdict(list)
    for label, name in enumerate(class_names):
        for form in forms:
            known[form, form(name)].append(label)
    return [
        next(filter(None, (known[form, form(name)] for form in forms if form(name))), [])
        for name in names
    ]


def are_in_place(names: Sequence[str], class_names: Sequence[str]) -> bool:
    """Whether each name fits the class that has its own label."""
    return all(n in fits for n, fits in enumerate(fitting_labels(names, class_names)))


def goes_on_with(names: Sequence[str], class_names: Sequence[str], outputs: int) -> bool:
    """Whether data with these names trains a model's own classes further, and not new ones."""
    fits = fitting_labels(names, class_names)
    if not any(fits) or len(class_names) > outputs:  # The second, once its last layer is replaced.
        return False
    if all(fits):
        return True
    keeps_labels = all(label in found for label, found in enumerate(fits) if found)
    if len(names) == outputs > len(class_names) or (
        keeps_labels and len(names) >= len(class_names)
    ):
        return False
    others = [name for name, found in zip(names, fits, strict=True) if not found]
    raise ValueError(
        f"some of the data's classes are among the model's, {listed(class_names)}, but not "
        f"{listed(others)}. Rename those; or, to train the data's classes as new ones, give "
        "--classes sorted (in Python, ImageFolder's classes='sorted' or model.class_names = None)"
    )


def labels_of(names: Sequence[str], class_names: Sequence[str]) -> list[int]:
    labels = []
    for name, fits in zip(names, fitting_labels(names, class_names), strict=True):
        if len(fits) != 1:
            raise ValueError(
                f"the data's class {name!r} fits {'several' if fits else 'none'} of the classes "
                f"{listed(class_names)}. Rename it, or give {_OPTION} the data's names in the "
                "order of the model's outputs"
            )
        labels.append(fits[0])
    return labels


def check_sorted_order_is_clear(folders: Sequence[str], outputs: int) -> None:
    """For a model that does not know its classes' names."""
    if len(folders) != outputs:
        raise ValueError(
            f"the model has {outputs} classes, but the data has {len(folders)} subfolders, so "
            f"their labels are unknown. Give {_OPTION} the name of each output, or 'numeric' if a "
            "folder's number is its label, or 'sorted' if the folders are the first outputs"
        )
    parts = [re.split(r"([0-9]+)", name) for name in folders]
    numbers = [[int(part) for part in name[1::2]] for name in parts]
    if len({tuple(name[::2]) for name in parts}) == 1 and numbers != sorted(numbers):
        raise ValueError(
            f"the order of the subfolders {listed(folders)} is ambiguous. Give {_OPTION} 'numeric' "
            "if a folder's number is its label, or 'sorted' if the model was trained in this "
            "order, as with torchvision's ImageFolder"
        )


def listed(names: Sequence[object], most: int = 6) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def _attribute(owner: Any, name: str) -> Any:
    """Of a module, the outermost layer that has one."""
    if not isinstance(owner, nn.Module):
        return getattr(owner, name, None)
    return next((getattr(layer, name) for layer in owner.modules() if hasattr(layer, name)), None)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
