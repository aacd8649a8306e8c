"""Runs ONNX models, with packages that only the ``export`` extra installs."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

_PACKAGES = ("onnx", "onnx_ir", "onnxscript", "onnxruntime")


def require_onnx() -> None:
    """Call before anything imports onnxruntime, which reads its telemetry switch only once."""
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise ImportError(
            f"ONNX export needs {', '.join(missing)}: pip install 'robustkernels[export]'"
        )
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def runner(onnx_model: bytes, threads: int = 1) -> Callable[[Any], Any]:
    """The model as a function from one NumPy array to another, on the CPU."""
    require_onnx()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(onnx_model, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda images: session.run(None, {name: images})[0]
