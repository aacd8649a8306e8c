"""The features that a classifier's last linear layer reads."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from robustkernels._utils.torch_private import compiled_original


def logits_and_features(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """``model(x)``, and the input of the last linear layer that ran in it, from one pass.

    A 1x1 convolution counts as one: SqueezeNet and others classify with it. Both results carry
    gradients. The model is not wrapped, and no hook outlives the call.

    Args:
        model: a classifier. A ``torch.compile`` wrapper around it is bypassed.
        x: a batch of inputs.
    """
    if (original := compiled_original(model)) is not None:  # Compiled code would skip the hooks.
        model = original
    features: Tensor | None = None

    def keep(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal features
        features = args[0] if args else kwargs["input"]

    # The order in which layers were declared need not be the order in which they run.
    with ExitStack() as hooks:
        for module in model.modules():
            if _is_linear(module):
                hooks.enter_context(module.register_forward_pre_hook(keep, with_kwargs=True))
        logits = model(x)
    if features is None:
        raise ValueError(
            f"logits_and_features: {type(model).__name__} ran no nn.Linear layer, "
            "whose input would be its features"
        )
    return logits, features


def _is_linear(module: nn.Module) -> bool:
    if isinstance(module, nn.Conv2d):
        return module.kernel_size == (1, 1)
    return isinstance(module, nn.Linear)
