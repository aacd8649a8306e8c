"""The package's layers, its private uses of torch, and its public docstrings."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import robustkernels as rk

PACKAGE = Path(rk.__file__).parent
SOURCES = sorted(
    path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or "__" not in path.name
)
# Each imports only from itself and from those before it.
LAYERS = [
    "_utils",
    "_kernels",
    "native",
    "reference",
    "ops",
    "nn",
    "data",
    "models",
    "engine",
    "attacks",
    "evaluation",
    "training",
    "reproduction",
    "cli",
]


def layers_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "robustkernels")


def test_imports_go_one_way():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {layer}"
        for path in SOURCES
        for layer in layers_imported_by(path)
        if LAYERS.index(layer)
        > LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    ]
    assert len(SOURCES) > 100 and upward == []


def test_private_torch_names_live_in_one_file():
    private = re.compile(r"\b(?:torch|distributed|nn)(?:\.\w+)*\._[a-zA-Z]|from torch\S* import _")
    found = [path.name for path in SOURCES if private.search(path.read_text())]
    assert found == ["torch_private.py"]


def test_a_torch_without_its_private_names_gives_the_same_results():
    """The module looks each name up through importlib, which here finds nothing."""
    script = """
import importlib, sys, torch
real = importlib.import_module
def without_private_names(name, package=None):
    caller = sys._getframe(1).f_globals["__name__"]
    return object() if caller.endswith("torch_private") else real(name, package)
importlib.import_module = without_private_names
import robustkernels as rk
from robustkernels._utils import torch_private
assert torch_private.transforms_active() is True
model, x = torch.nn.Linear(6, 2), torch.rand(300, 6)
model.weight.data[0], y = 0, torch.zeros(300).long()
expected = (x + 0.1 * model.weight[1].sign()).clamp(0, 1)
torch.testing.assert_close(rk.attacks.bim(model, x, y, eps=0.1), expected)
rk.feature_kl(model(x), model(expected)).backward()
assert model.weight.grad.any()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def public_callables():
    for package in (rk, rk.attacks, rk.data, rk.evaluation, rk.models, rk.training):
        members = ((name, getattr(package, name)) for name in package.__all__)
        yield from (
            pytest.param(each, id=name) for name, each in members if inspect.isfunction(each)
        )


@pytest.mark.parametrize("function", list(public_callables()))
def test_every_public_function_describes_its_arguments(function):
    described = re.findall(
        r"^ +\**(\w+): \S", (inspect.getdoc(function) or "").partition("Args:")[2], re.M
    )
    assert set(inspect.signature(function).parameters) <= set(described)
