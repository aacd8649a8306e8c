"""Borrows the caller's modules for an attack, and hands them back as they were."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robustkernels._utils.modules import is_training, set_mode
from robustkernels._utils.torch_private import BatchNorm, buffer_table


@dataclass
class _Original:
    """A module before its first borrower. Its last borrower, in any thread, puts this back."""

    training: bool
    buffers: dict[str, Tensor] | None = None
    borrowers: int = 0
    eval_borrowers: int = 0


_lock = threading.RLock()
_originals: dict[int, _Original] = {}


class Loan:
    """Sets the mode and shields the buffers of each module that it borrows.

    Weights are not frozen. Autograd skips their gradients anyway, and with a frozen weight
    `matmul` takes a much slower path on a transposed input, as in `nn.MultiheadAttention`.
    """

    def __init__(self, eval_mode: bool) -> None:
        self.eval_mode = eval_mode
        self.modules: dict[int, nn.Module] = {}
        self._trees: list[list[nn.Module]] = []

    def borrow(self, root: nn.Module) -> None:
        with _lock:
            self._trees.append(tree := list(root.modules()))
            for module in tree:
                if id(module) not in self.modules:
                    self.modules[id(module)] = module
                    original = _originals.setdefault(id(module), _Original(is_training(module)))
                    original.borrowers += 1
                    original.eval_borrowers += self.eval_mode
            if self.eval_mode and any(map(is_training, tree)):
                set_mode(root, False)
            for module in tree:
                self._shield(module)

    def close(self) -> None:
        with _lock:
            for key in self.modules:
                _originals[key].borrowers -= 1
                _originals[key].eval_borrowers -= self.eval_mode
            # Parents come first, so each module ends in its own mode.
            for module in itertools.chain(*self._trees):
                original = _originals[id(module)]
                if is_training(module) != original.training and not original.eval_borrowers:
                    set_mode(module, original.training)
            for key, module in self.modules.items():
                if not _originals[key].borrowers:
                    for name, buffer in (_originals.pop(key).buffers or {}).items():
                        buffer_table(module)[name] = buffer

    def _shield(self, module: nn.Module) -> None:
        """Copying values back instead would bump versions that a pending backward pass checks."""
        original = _originals[id(module)]
        is_fixed = isinstance(module, BatchNorm) and not module.training
        if original.buffers is None and not (
            is_fixed and (self.eval_mode or not original.training)
        ):
            table = buffer_table(module)
            original.buffers = {name: b for name, b in table.items() if b is not None}
            for name, buffer in original.buffers.items():
                table[name] = buffer.clone()


@contextmanager
def catching_strangers(loan: Loan) -> Iterator[None]:
    """Also borrows each module with weights or buffers that this thread calls in the block.

    One without them is left alone: a Dropout that is made inside a forward pass is meant to act.
    """
    thread = threading.get_ident()

    def catch(module: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or id(module) in loan.modules:
            return
        state = itertools.chain(module.parameters(), module.buffers())
        if threading.get_ident() == thread and next(state, None) is not None:
            loan.borrow(module)

    vars(catch)["is_harmless"] = True  # It does not stand in the way of a fast copy.
    with nn.modules.module.register_module_forward_pre_hook(catch):
        yield
