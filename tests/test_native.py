import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

import robustkernels as rk
from robustkernels.ops import dispatch
from tests.kernels import running_on


def python(program, *flags, **environment):
    command = [sys.executable, *flags, "-c", program]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_import_is_light_and_the_environment_picks_the_instruction_set():
    program = """
import sys, torch
before = set(sys.modules)
import robustkernels as rk
heavy = {"sklearn", "scipy", "matplotlib", "PIL", "torchvision", "sympy", "triton", "torch._dynamo"}
print(rk.build_info()["cpu kernels in use"], heavy & (set(sys.modules) - before))
"""
    assert python(program, ROBUSTKERNELS_ISA="portable").stdout == "portable set()\n"


def test_source_folder_without_kernels_says_what_to_do(tmp_path):
    ignore = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(rk.__file__).parent, tmp_path / "robustkernels", ignore=ignore)
    # -S keeps an editable install from supplying the kernels.
    path = os.pathsep.join([str(tmp_path), str(Path(torch.__file__).parents[1])])
    result = python("import sys; del sys.path[0]; import robustkernels", "-S", PYTHONPATH=path)
    assert "has no compiled kernels" in result.stderr


def test_instruction_sets_are_different_code():
    features, reference = torch.randn(2, 64, 1000, generator=torch.Generator().manual_seed(0))
    results = set()
    for name in rk.instruction_sets():
        with running_on(name):
            assert rk.build_info()["cpu kernels in use"] == name
            results.add(tuple(rk.feature_kl(features, reference, reduction="none").tolist()))
    assert len(results) == len(rk.instruction_sets())  # Each adds up in its own order.


def test_unknown_instruction_set():
    with pytest.raises(ValueError, match=r"'avx1024'.*portable"):
        rk.use_instruction_set("avx1024")


def test_cuda_tensor_without_cuda_kernels_warns_once(monkeypatch):
    monkeypatch.setattr(rk.native, "CUDA_LOADED", False)
    dispatch._warn_without_cuda_kernels.cache_clear()
    with FakeTensorMode(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tensor = torch.empty(2, 3, device="cuda")
        assert not dispatch.has_kernel(tensor) and not dispatch.has_kernel(tensor)
    assert sum("put nvcc on PATH" in str(warning.message) for warning in caught) == 1
