import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import robustkernels as rk
from robustkernels.engine.fast_copy import make_fast_copy
from tests.engine.kit import Wired, checked_copy, logits_and_gradient, randomised
from tests.kernels import running_on

X = torch.rand(7, 3, 6, 6, generator=torch.Generator().manual_seed(0))
META = torch.rand(7, 1, 1, 1, generator=torch.Generator().manual_seed(1))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.mul(8).round() / 8

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class ThroughNumpy(StraightThrough):
    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(gradient.numpy().clip(-1e9, 1e9))


def hooked(m, h):
    if h.requires_grad:
        h.register_hook(torch.sign)
    return m.norm(h)


def in_place(m, h):
    out = m.norm(m.conv(h))
    out += h
    return F.relu(out, inplace=True)


def twice_augmented(m, h):
    both = m.conv(torch.cat([h, h.flip(3)]))
    return both[: len(h)] + both[len(h) :]


def written_in_part(m, h):
    h = m.conv(h)
    h[:, 0] *= 2
    return h


def counting(m, h):
    m.norm.running_mean += 1e-9
    return h


def swallowing(m, h):
    try:
        return h * float(h.detach().sum() > -1e9)
    except Exception:
        return h


COPIED = {  # Each with how many BatchNorm layers fold.
    "plain": (lambda m, h: m.norm(m.conv(h)).relu(), 1),
    "in place": (in_place, 1),
    "in place, without a plain form": (lambda m, h: m.conv(h).clamp_(-0.2, 0.2), 0),
    "in place on a view": (lambda m, h: m.conv(h).contiguous().flatten(2).relu_(), 0),
    "pre-activation": (lambda m, h: m.conv(m.norm(h).relu()) + h, 0),
    "sum and activation are both read": (lambda m, h: m.norm(s := m.conv(h) + h).relu() * s, 0),
    "a sum that is broadcast": (lambda m, h: (m.conv(h) + h[:, :1]).relu(), 0),
    "a weighted sum": (lambda m, h: torch.add(h, m.conv(h), alpha=3).relu(), 0),
    "added to itself": (lambda m, h: ((c := m.conv(h)) + c).relu(), 0),
    "two activations": (lambda m, h: m.norm(m.conv(h).relu()).relu() + h, 0),
    "output is shared": (lambda m, h: m.norm(c := m.conv(h)) + c, 0),
    "layers run twice": (lambda m, h: m.norm(m.conv(m.conv(m.norm(m.conv(h))))), 2),
    "view": (lambda m, h: m.norm(m.conv(h)).view(len(h), -1), 1),
    "squeeze": (lambda m, h: h * h.mean((2, 3), keepdim=True).squeeze()[..., None, None], 0),
    "custom gradient": (lambda m, h: m.norm(m.conv(StraightThrough.apply(h))), 1),
    "tensor hook": (lambda m, h: hooked(m, m.conv(h)), 1),
    "detached": (lambda m, h: m.conv(h) * h.detach() + h.data, 0),
    "a path in grad mode": (lambda m, h: m.conv(h) + (h - h.detach()) * torch.is_grad_enabled(), 0),
    "group norm": (lambda m, h: F.group_norm(m.conv(h), 2), 0),
    "instance norm": (lambda m, h: F.instance_norm(m.conv(h)), 0),
    "new tensors": (lambda m, h: torch.zeros(h.shape).add_(h) * torch.tensor(2.0), 0),
    "reads a weight": (lambda m, h: h * m.norm.weight[0].item(), 0),
    "two views of each sample": (twice_augmented, 0),
}
REFUSED = {
    "depends on a value": (lambda m, h: h if h.max() > 0 else -h, "reads the values"),
    "depends on a list": (lambda m, h: h if h.flatten().tolist()[0] < 1e9 else -h, "reads the val"),
    "catches the refusal": (swallowing, "reads the values"),
    "NumPy in the gradient": (lambda m, h: ThroughNumpy.apply(h), "reads the values"),
    "batch mean": (lambda m, h: h - 1e-7 * h.detach().mean(0), "mixes the samples"),
    "batch statistics": (lambda m, h: F.batch_norm(h, None, None, training=True), "mixes"),
    "a neighbour": (lambda m, h: h + 1e-7 * h.roll(1, 0), "mixes the samples"),
    "a detached neighbour": (lambda m, h: h + h.detach().roll(1, 0), "mixes the samples"),
    "a second input by position": (lambda m, h: h + 1e-7 * META[: len(h)], "position in the batch"),
    "a second input for all": (lambda m, h: h + META, "could not be recorded"),
    "divides by the batch size": (lambda m, h: h / len(h), "depends on the batch size"),
    "a path for large batches": (lambda m, h: h if len(h) < 5 else 2 * h, "on the batch size"),
    "other weights for large batches": (
        lambda m, h: h * (m.norm.weight if len(h) < 5 else m.norm.bias).view(-1, 1, 1),
        "depends on the batch size",
    ),
    "chunks": (lambda m, h: torch.cat([m.conv(part) for part in h.split(4)]), "batch size"),
    "other logits in grad mode": (lambda m, h: h + torch.is_grad_enabled(), "without grad mode"),
    "torch's generator": (lambda m, h: h + 1e-9 * torch.rand_like(h), "random numbers"),
    "Python's generator": (lambda m, h: h * (1 + (random.random() > 2)), "random numbers"),
    "a log": (lambda m, h, sizes=[]: sizes.append(len(h)) or h, "counts or logs"),
    "state": (counting, "changes its own state"),
    "writes into a part": (written_in_part, "writes into a part"),
    "no gradient": (lambda m, h: h.detach(), "no gradient"),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("case", COPIED)
def test_the_copy_has_the_models_own_gradient(case):
    wiring, folded = COPIED[case]
    assert checked_copy(randomised(Wired(wiring)), X).summary.startswith(f"{folded} BatchNorm")


@pytest.mark.parametrize("case", REFUSED)
def test_a_model_that_cannot_be_copied_gets_the_reason(case):
    wiring, reason = REFUSED[case]
    assert reason in make_fast_copy(randomised(Wired(wiring)), X, None, 10**6)


def test_a_path_for_one_sample_is_not_replaced():
    model = randomised(Wired(lambda m, h: h if len(h) > 1 else h + 3 * (h - h.detach())))
    assert "gradient differs" in make_fast_copy(model, X[:1], None, 10**6)


def test_hooks_and_little_work_rule_it_out():
    model = randomised(Wired(in_place))
    assert "too little work" in make_fast_copy(model, X, None, len(X))

    def hook(*_):
        return None

    with nn.modules.module.register_module_forward_pre_hook(hook):
        assert "hooks" in make_fast_copy(model, X, None, 10**6)
        hook.is_harmless = True
        checked_copy(model, X)
    model.conv.register_forward_hook(hook)
    assert "hooks" in make_fast_copy(lambda x: model(x), X, None, 10**6)
    assert "hooks" in make_fast_copy(model, X, None, 10**6)


def test_a_function_that_writes_to_its_input():
    model, x = randomised(Wired(in_place)), X.clone()
    checked_copy(lambda x: model(x.sub_(0.5)), x)
    assert torch.equal(x, X)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_and_compiled_parts_are_recorded_and_stay_compiled():
    model, graphs = randomised(Wired(in_place)), []
    checked_copy(torch.jit.trace(model, X), X)
    model.conv = torch.compile(model.conv, backend=lambda graph, _: graphs.append(graph) or graph)
    assert not isinstance(make_fast_copy(model, X, None, 10**6), str) and not graphs
    model(X)
    assert graphs


def test_attention_over_tokens_and_over_the_batch():
    attention = nn.TransformerEncoderLayer(8, 2, 16, 0)
    head, x = nn.Linear(40, 3), torch.rand(6, 5, 8)
    checked_copy(lambda x: head(attention(x.transpose(0, 1)).transpose(0, 1).flatten(1)), x)
    across_the_batch = make_fast_copy(lambda x: head(attention(x).flatten(1)), x, None, 10**6)
    assert "mixes the samples" in across_the_batch


def test_other_layers():
    model = nn.Sequential(
        nn.Conv1d(4, 4, 1, groups=2, bias=False),
        nn.BatchNorm1d(4, affine=False),
        nn.Linear(4, 4),
        nn.BatchNorm1d(4),  # It scales the channels, and not the linear layer's outputs.
        nn.Flatten(),
        nn.utils.parametrizations.spectral_norm(nn.Linear(16, 4)),
        nn.BatchNorm1d(4),
        nn.Tanh(),
        nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    )
    assert checked_copy(randomised(model), torch.rand(5, 4, 4)).summary.startswith("2 BatchNorm")


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(3, 1, (4, 6), (6, 1), (4, 2)),
        lambda: nn.Conv2d(3, 9, 3, padding=4),
        lambda: nn.Conv2d(3, 9, 3, padding="same", dilation=2),
        lambda: nn.Conv2d(3, 9, 3, padding=1, padding_mode="reflect"),
        lambda: nn.ConvTranspose2d(3, 9, 3, 2),
    ],
)
def test_unusual_convolutions_on_a_narrow_image(layer):
    x, layer = torch.rand(5, 3, 14, 2), layer()
    checked_copy(nn.Sequential(layer, nn.Flatten(), nn.Linear(layer(x)[0].numel(), 2)).eval(), x)


def test_the_copy_is_never_stale():
    model = randomised(Wired(in_place))
    for edit in (
        lambda: None,
        lambda: model.conv.weight.data.mul_(2),
        lambda: model.norm.running_mean.data.add_(1),
        lambda: setattr(model.norm, "eps", 0.5),
        lambda: setattr(model, "wiring", COPIED["pre-activation"][0]),
    ):
        edit()
        checked_copy(model, X)


def test_backward_runs_again_and_a_nan_stays_in_its_sample():
    model = randomised(Wired(in_place))
    copy, leaf = checked_copy(model, X), X.clone()
    leaf[1] = torch.nan
    logits = copy.model(leaf.requires_grad_())
    first, second = (torch.autograd.grad(logits.sum(), leaf, retain_graph=True) for _ in range(2))
    assert logits.isnan().any(1).tolist() == [False, True] + [False] * 5
    assert torch.equal(first[0][2:], second[0][2:])


OWN = {
    "resnet": lambda: rk.models.CifarResNet(8),
    "resnet18": lambda: rk.models.ResNet18(width=8),
    "pre-activation": lambda: rk.models.ResNet18(width=8, preactivation=True),
    "vgg": lambda: rk.models.VGG16(width=8),
    "exits": lambda: rk.models.build_named("resnet8", (3, 16, 16), 10, variant="F+D"),
}


@pytest.mark.parametrize("instruction_set", rk.instruction_sets())
@pytest.mark.parametrize("name", OWN)
def test_own_models_use_winograd(name, instruction_set):
    model = randomised(OWN[name]())
    with running_on(instruction_set):
        copy = checked_copy(model, torch.rand(5, 3, 16, 16))
    assert not copy.summary.endswith(" 0 by Winograd")


@pytest.mark.parametrize("name", ["resnet", "exits"])
def test_other_devices_types_and_layouts(name, device):
    model, x = randomised(OWN[name]()).to(device), torch.rand(5, 3, 16, 16, device=device)
    checked_copy(model.to(memory_format=torch.channels_last), x)
    copy = make_fast_copy(model, x, torch.bfloat16, 10**6)
    with torch.autocast(device, torch.bfloat16):
        (logits, _), (expected, _) = (logits_and_gradient(f, x) for f in (copy.model, model))
    assert logits.dtype == expected.dtype and (logits - expected).norm() < 0.05 * expected.norm()
    checked_copy(model.double(), x.double())
