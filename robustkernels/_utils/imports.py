"""A user's own code, named as module:name."""

import importlib
import os
import re
import sys
from typing import Any


def is_import_name(text: str) -> bool:
    return re.fullmatch(r"\w[\w.]*:\w+", text) is not None


def import_named(text: str) -> Any:
    """The function or class that module:name names. The module may be in the working folder."""
    module, name = text.split(":")
    if os.getcwd() not in sys.path:  # As under `python -m`.
        sys.path.insert(0, os.getcwd())
    try:
        found = getattr(importlib.import_module(module), name, None)
    except Exception as error:
        raise ValueError(f"cannot import {module}: {type(error).__name__}: {error}") from error
    if not callable(found):
        raise ValueError(f"the module {module} has no function or class {name}")
    return found
