"""Keeps torch.compile out of an attack that is called from a compiled training step."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch._compile import _disable_dynamo

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """One graph break, where tracing would make dozens and compile again for each private copy."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # The compiler takes a second to import, and nothing is being traced before it is.
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        return hidden(*args, **kwargs)

    hidden = _disable_dynamo(function)
    return cast(Function, call)
