"""What we ask of cuDNN and cuBLAS. The flags are the process's, so a CPU can watch them."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.backends import cuda, cudnn

import robustkernels as rk
from tests.attacks.kit import Options, RowwiseNet, batch_for
from tests.evaluation.kit import answers, evaluate
from tests.kernels import needs_gpu


def allows_tf32():
    return "tf32" in (cudnn.conv.fp32_precision, cuda.matmul.fp32_precision)


@pytest.fixture(autouse=True)
def fast_flags(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(cudnn, "benchmark", True)
    cuda.matmul.allow_tf32 = True
    yield
    cuda.matmul.allow_tf32 = False


class RoundsOtherwiseInTf32(RowwiseNet):
    """Under TF32 it leans away from class 0, far more than a GPU's rounding would."""

    def forward(self, x):
        return super().forward(x) - 0.3 * allows_tf32() * torch.eye(4)[0]


def test_only_what_fools_in_float32_counts():
    exact, model = RowwiseNet(), RoundsOtherwiseInTf32()
    model.load_state_dict(exact.state_dict())
    x, y = batch_for(exact, 64, 12)
    x_adv = rk.attacks.deepfool(model, x, y)
    assert torch.equal(exact(x_adv).argmax(1) != y, (x_adv != x).any(1))
    report = evaluate(model, (x, y), attacks=["pgd"], keep_examples=True)
    right = exact(report.adversarial).argmax(1) == y
    assert report.clean_accuracy == 1 and report.robust_accuracy == right.float().mean() < 1


def test_a_run_resumes_whatever_tf32_is_set_to(tmp_path):
    model = RoundsOtherwiseInTf32()
    data = batch_for(model, 8, 12)
    first = evaluate(model, data, attacks=["pgd"], resume=tmp_path)
    with cudnn.flags(enabled=True, allow_tf32=False):
        cuda.matmul.allow_tf32 = False
        assert not allows_tf32()
        assert answers(evaluate(model, data, attacks=["pgd"], resume=tmp_path)) == answers(first)


def test_evaluate_asks_cudnn_to_repeat_itself():
    model, seen = RowwiseNet(), set()
    data = batch_for(model, 8, 12)
    model.register_forward_hook(lambda *_: seen.add((cudnn.deterministic, cudnn.benchmark)))
    evaluate(model, data, attacks=["pgd"])
    assert seen == {(True, False)}


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.had_cudnn = layer(3, 4, batch_first=True), []

    def forward(self, x):
        if x.requires_grad:
            self.had_cudnn.append(cudnn.enabled)
        return self.layer(x)[0][:, -1]


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers_are_attacked_without_cudnn(device, layer):
    model = Recurrent(layer).to(device)
    x, y = batch_for(model, 8, 5, 3)
    assert not torch.equal(rk.attacks.pgd(model, x, y, eps=0.1), x)
    evaluate(model, (x, y), attacks=["pgd"])
    assert set(model.had_cudnn) == {False} and cudnn.enabled


_FLAGS_COME_BACK = """
import itertools, torch, robustkernels as rk
from torch import backends as b

def flags():
    owners = [b, b.cudnn, b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn.matmul, b.mkldnn.conv]
    reads = [lambda o=o: o.fp32_precision for o in owners] + [torch.get_float32_matmul_precision]
    reads += [lambda: b.cudnn.allow_tf32, lambda: b.cuda.matmul.allow_tf32]
    found = [b.cudnn.enabled, b.cudnn.benchmark, b.cudnn.deterministic]
    for read in reads:
        try:
            found.append(read())
        except RuntimeError:  # The older flags cannot be read once the newer have been set.
            found.append(None)
    return found

def model(x):
    if next(calls) == failing:
        raise KeyboardInterrupt
    return x

for change in [
    "pass",
    "b.cudnn.benchmark = True",
    "torch.set_float32_matmul_precision('medium')",
    "b.cuda.matmul.allow_tf32 = b.cudnn.allow_tf32 = False",
    "b.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'ieee'",
]:
    exec(change)
    for failing in (None, 3):
        before, calls = flags(), itertools.count()
        try:
            data = torch.eye(2), torch.arange(2)
            rk.evaluate(model, data, eps=0.6, attacks=["pgd"], progress=False)
            assert failing is None
        except KeyboardInterrupt:
            pass
        assert flags() == before, (change, before, flags())
"""


def test_the_users_flags_come_back_however_they_were_set():
    """In a process of its own, as PyTorch cannot undo the setting of some of them."""
    result = subprocess.run(
        [sys.executable, "-c", _FLAGS_COME_BACK], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("replay", [False, True])
def test_evaluation_repeats_on_a_gpu(replay):
    model, x = rk.models.CifarResNet(8).cuda(), torch.rand(64, 3, 32, 32, device="cuda")
    torch.optim.swa_utils.update_bn([x], model)
    data = x, model.eval()(x).argmax(1)
    first, second = (
        evaluate(model, data, eps=1 / 255, keep_examples=True, options=Options(replay=replay))
        for _ in range(2)
    )
    assert answers(first) == answers(second) and torch.equal(first.adversarial, second.adversarial)
