"""Loads the compiled kernels, and says which are built and in use."""

import ctypes
import os
from pathlib import Path

import torch

try:
    import robustkernels._kernels as _kernels
except ModuleNotFoundError as error:
    raise ImportError(
        f"robustkernels has no compiled kernels in {Path(__file__).parent}. If that is a checkout, "
        "it hides any installed copy: start Python elsewhere, or build it with `pip install -e .`"
    ) from error

__version__ = "0.1.0"

_INSTRUCTION_SETS = _kernels.instruction_sets()
_instruction_set = ""


def instruction_sets() -> list[str]:
    """The CPU builds that this processor can run, fastest first."""
    return list(_INSTRUCTION_SETS)


def instruction_set() -> str:
    """The CPU build in use."""
    return _instruction_set


def use_instruction_set(name: str) -> None:
    """Run all CPU kernels with one of `instruction_sets()` from now on.

    Args:
        name: such as "avx2".
    """
    global _instruction_set
    if name not in _INSTRUCTION_SETS:
        raise ValueError(
            f"instruction set {name!r} is not one that this processor runs: "
            + ", ".join(_INSTRUCTION_SETS)
        )
    _kernels.set_cpu_backend(_INSTRUCTION_SETS[name])
    _instruction_set = name


def _load_cuda() -> bool:
    if not (_kernels.cuda_version and torch.version.cuda):
        return False
    library = ctypes.CDLL(str(Path(_kernels.__file__).with_name("librobustkernels_cuda.so")))
    library.rk_cuda_backend.restype = ctypes.c_void_p
    _kernels.set_cuda_backend(library.rk_cuda_backend())
    return True


use_instruction_set(os.environ.get("ROBUSTKERNELS_ISA") or instruction_sets()[0])
CUDA_LOADED = _load_cuda()


def build_info() -> dict[str, str]:
    """What was built, and what is in use."""
    built = f"CUDA {_kernels.cuda_version} for {_kernels.cuda_architectures}"
    if not _kernels.cuda_version:
        cuda = "not built (reinstall with nvcc on PATH to build them)"
    else:
        cuda = f"{built}; " + ("loaded" if CUDA_LOADED else "not loaded, as torch has no CUDA")
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    return {
        "robustkernels": __version__,
        "torch": str(torch.__version__),
        "compiler": _kernels.compiler,
        "cpu kernels in use": _instruction_set,
        "cpu kernels available": ", ".join(_INSTRUCTION_SETS),
        "cpu threads": str(torch.get_num_threads()),
        "cuda kernels": cuda,
        "gpus": ", ".join(gpus) or "none",
    }
