"""nvcc's own account of the kernels, which needs no GPU."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(shutil.which("nvcc") is None, reason="no nvcc")
SOURCES = Path(__file__).parents[2] / "csrc"


def local_memory(source, folder):
    """Each function's bytes of stack and of spills on sm_90. The PTX is left in `folder`."""
    command = ["nvcc", "-std=c++17", "-O3", "-arch=sm_90", "-cubin", "--keep", "-Xptxas=-v"]
    report = subprocess.run(
        [*command, f"-I{SOURCES}", source], cwd=folder, capture_output=True, text=True, check=True
    ).stderr
    pattern = r"properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores"
    return {name: int(stack) + int(spills) for name, stack, spills in re.findall(pattern, report)}


def test_kernels_stay_in_registers_and_load_16_bytes(tmp_path):
    used = local_memory(SOURCES / "cuda/backend.cu", tmp_path)
    assert sum("run_rows" in name for name in used) >= 32
    assert {name: size for name, size in used.items() if size} == {}

    kernels = (tmp_path / "backend.ptx").read_text().split(".entry ")[1:]
    vectorised = [code for code in kernels if re.match(r"\w+(FloatRow|MixedRow)", code)]
    assert len(vectorised) == len(kernels) / 2
    for code in vectorised:
        assert re.search(r"ld\.global(\.nc)?\.v4\.", code), code.split("(")[0]


def test_a_kernel_that_leaves_registers_is_noticed(tmp_path):
    (tmp_path / "bad.cu").write_text("""
        __global__ void bad(int* data) {
          int table[500];
          for (int i = 0; i < 500; ++i) table[i] = data[i];
          data[0] = table[data[0]];
        }""")
    assert sum(local_memory("bad.cu", tmp_path).values()) > 0
