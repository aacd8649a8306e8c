"""The places where an op's kernel can run, for the `kernel` fixture."""

import contextlib
import importlib.util
from dataclasses import dataclass

import pytest
import torch

import robustkernels as rk
from robustkernels import _kernels


@dataclass(frozen=True)
class Kernel:
    name: str

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    @property
    def checks_values(self):
        """CUDA kernels meet a bad label or budget with a device-side assert instead."""
        return self.name not in ("cuda", "emulator")


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
needs_emulator = pytest.mark.skipif(
    importlib.util.find_spec("robustkernels._emulator") is None,
    reason="built without the CUDA emulator (RK_EMULATOR)",
)
CUDA = pytest.param("cuda", marks=[pytest.mark.cuda, needs_gpu])
EMULATOR = pytest.param("emulator", marks=[pytest.mark.emulator, needs_emulator])


@contextlib.contextmanager
def running_on(name):
    previous = rk.build_info()["cpu kernels in use"]
    if name == "emulator":
        from robustkernels import _emulator

        _emulator.set_schedule(2)
        _emulator.take_launches()
        _kernels.set_cpu_backend(_emulator.backend)
    elif name == "cuda":
        assert rk.native.CUDA_LOADED, "there is a GPU, but the CUDA kernels were not built"
    else:
        rk.use_instruction_set(name)
    try:
        yield Kernel(name)
    finally:
        rk.use_instruction_set(previous)
