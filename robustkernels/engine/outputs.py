"""Turns what a model returns into logits."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from robustkernels._utils.modules import Model

_LOGIT_KEYS = ("logits", "out", "output", "outputs", "pred", "scores", "probs")
# The exp of log-probabilities is their softmax too.
_SOFTMAXES = (
    *(torch.softmax, Tensor.softmax, functional.softmax, torch.special.softmax),
    *(torch.exp, Tensor.exp),
)
_SIGMOIDS = (torch.sigmoid, Tensor.sigmoid, functional.sigmoid, torch.special.expit)
_LAYERS = (functional.linear, torch.conv1d, torch.conv2d)


@dataclass(frozen=True)
class OutputForm:
    """What one pass has shown of a model's output."""

    columns: int
    is_probability: bool
    is_plain: bool  # A tensor of logits [B, C] already.
    differs_in_training: bool = False  # Probabilities in one mode, and logits in the other.
    main_head: int = 0  # Its place among the heads that train mode gives.

    @property
    def classes(self) -> int:
        return max(self.columns, 2)


def scores_in(
    owner: str, output: Any, x: Tensor, columns: int | None = None, head: int | None = None
) -> Tensor:
    """The class scores in `output`, as [B, columns].

    Of several candidates, `head` picks one. Without it they are an error.
    """
    samples = len(x)
    if not isinstance(output, Tensor):
        output = _picked(owner, output, samples, columns, head)
        if isinstance(output, np.ndarray):
            output = torch.tensor(output, device=x.device)
    if not output.is_floating_point():
        raise TypeError(f"{owner}: the model must return floating-point logits, not {output.dtype}")
    if not _fits(output, samples):
        raise ValueError(
            f"{owner}: the model must return logits of shape ({samples}, classes), or one for "
            f"each sample, but returned {tuple(output.shape)}"
        )
    return output if output.dim() == 2 else output.reshape(samples, -1)


def _fits(scores: Any, samples: int) -> bool:
    if samples == 1 and scores.ndim <= 1:  # The model squeezed a batch of one.
        return True
    shape = tuple(scores.shape)
    return shape[:1] == (samples,) and 0 not in shape[1:] and set(shape[2:]) <= {1}


def heads_in(output: Any, samples: int, columns: int | None) -> dict[Any, Any]:
    """The entries that could be the logits, by their key or place."""
    if isinstance(output, Tensor | np.ndarray):
        return {0: output}
    if getattr(output, "logits", None) is not None:
        return {0: output.logits}
    items = dict(enumerate(output)) if isinstance(output, list | tuple) else {}
    heads = {
        key: item
        for key, item in (output if isinstance(output, Mapping) else items).items()
        if isinstance(item, Tensor | np.ndarray)
        and _fits(item, samples)
        and torch.as_tensor(item[None][:0]).is_floating_point()
    }
    names: list[Any] = [
        key for key in heads if "logit" in str(key).lower() and "aux" not in str(key).lower()
    ]
    if "logits" in heads or not names:
        names = [key for key in _LOGIT_KEYS if key in heads][:1] or list(heads)
    if len(names) > 1 and columns:
        names = [key for key in names if np.prod(heads[key].shape) == samples * columns]
    return {key: heads[key] for key in names}


def _picked(owner: str, output: Any, samples: int, columns: int | None, head: int | None) -> Any:
    heads = heads_in(output, samples, columns)
    if len(heads) == 1 or len(heads) > (math.inf if head is None else head):
        return list(heads.values())[(head or 0) % len(heads)]
    key = next(iter(heads), "logits" if isinstance(output, Mapping) else 0)
    raise TypeError(
        f"{owner}: the model returned a {type(output).__name__} with {len(heads) or 'no'} "
        f"tensors that could be its logits. Pick them out, as in lambda x: model(x)[{key!r}]"
    )


def find_form(
    output: Any, scores: Tensor, read: Callable[[Tensor], Tensor], x: Tensor
) -> OutputForm:
    """`scores` were in the `output` for `x`, and `read` gives those of any other batch."""
    is_probability = _look_like_probabilities(scores) and _stay_probabilities(read, x)
    is_plain = output is scores and scores.shape[1] > 1 and not is_probability
    return OutputForm(scores.shape[1], is_probability, is_plain)


def _look_like_probabilities(scores: Tensor) -> bool:
    """True also if every row holds a NaN."""
    rows = scores.detach().float()
    tolerance = max(1e-4, 2 * torch.finfo(scores.dtype).eps)
    excess = rows.sum(1) - 1
    is_off = (rows < 0).any(1) | ((excess if rows.shape[1] == 1 else excess.abs()) > tolerance)
    return not is_off.any()


@torch.no_grad()
def _stay_probabilities(read: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    """Logits can sum to 1 by chance. Then the last operation, or a far input, gives them away."""
    with _Watch() as watch:
        scores = read(x)
    if watch.input_behind(scores) is not None:
        return True
    if _same_memory(scores, watch.last_layer_output) or scores.isnan().any(1).all():
        return False
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
    for reach in (1, -30, 30):
        try:
            if not _look_like_probabilities(read(x + reach * (x.abs() + 1) * noise)):
                return False
        except Exception:  # The model refuses inputs outside its range.
            break
    return True


def logits_and_scores(
    read: Callable[[Tensor], Tensor], x: Tensor, form: OutputForm, training: bool
) -> tuple[Tensor, Tensor]:
    """Both [B, classes]. The scores are the model's own numbers, whose argmax it predicts."""
    if form.is_probability == (training and form.differs_in_training):
        scores = read(x)
        return (scores, scores) if form.columns > 1 else (_with_zero(scores),) * 2
    # The input of the last softmax is better than a logarithm, as it does not saturate.
    with _Watch() as watch:
        scores = read(x)
    logits = watch.input_behind(scores)
    if form.columns == 1:
        scores = torch.cat([1 - scores, scores], 1)
        logits = None if logits is None else _with_zero(logits)
    if logits is None:
        wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
        logits = (wide.clamp_min(0) + torch.finfo(wide.dtype).tiny).log()
    return logits, scores


def _with_zero(logit: Tensor) -> Tensor:
    return functional.pad(logit, (1, 0))


def _same_memory(scores: Tensor, other: Tensor | None) -> bool:
    if other is None or other is scores:
        return other is scores
    is_dense = scores.is_contiguous() and other.is_contiguous()
    return is_dense and scores.numel() == other.numel() and scores.data_ptr() == other.data_ptr()


class _Watch(TorchFunctionMode):
    """Notes the last softmax, sigmoid and layer of a forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self._last: dict[bool, tuple[Tensor, Tensor]] = {}  # By whether it is a sigmoid.
        self.last_layer_output: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _SOFTMAXES or func in _SIGMOIDS:
            self._last[func in _SIGMOIDS] = args[0] if args else kwargs["input"], result
        elif func in _LAYERS:
            self.last_layer_output = result
        return result

    def input_behind(self, scores: Tensor) -> Tensor | None:
        logits, output = self._last.get(scores.shape[1] == 1, (scores, None))
        return logits.reshape(scores.shape) if _same_memory(scores, output) else None


def read_scores(
    owner: str, model: Model, columns: int | None, head: int | None, x: Tensor
) -> Tensor:
    """The model gets a copy of `x`, as it may preprocess in place."""
    return scores_in(owner, model(x.clone()), x, columns, head)
