import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robustkernels as rk
from robustkernels.models import CifarResNet, MultiExit, SmallCNN

STAGES = ["layer1", "layer2", "layer3"]
X = torch.rand(4, 3, 12, 12, generator=torch.Generator().manual_seed(0))


def three_exits(**options):
    return MultiExit(CifarResNet(8, width=4), taps=STAGES, num_classes=5, example=X, **options)


class TwoConvs(nn.Module):
    """``between(self, x)`` stands for whatever a user's forward does."""

    def __init__(self, between):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
        self.between = between

    def forward(self, x):
        return self.second(self.between(self, self.first(x)))


def test_the_output_is_the_log_of_the_mean_probability():
    model = three_exits()
    branches = model.branches(X)
    assert branches.shape == (4, 3, 5)
    torch.testing.assert_close(model(X), branches.softmax(dim=2).mean(dim=1).log())


@pytest.mark.parametrize("fusion", [False, True])
def test_every_parameter_is_used_and_no_hook_is_left(fusion):
    model = three_exits(fusion=fusion)
    model(X).sum().backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.parametrize("fusion", [False, True])
def test_only_fusion_lets_the_shallow_exit_see_deep_layers(fusion):
    model = three_exits(fusion=fusion)
    model.branches(X)[:, 0].sum().backward()
    assert any(weight.grad.any() for weight in model.trunk.layer3.parameters()) == fusion


@pytest.mark.parametrize(("size", "compressed"), [(32, 8), (28, 7)])
def test_fused_exits_pool_maps_of_the_papers_size(size, compressed):
    model, shapes = three_exits(), []
    for module in model.modules():
        if isinstance(module, nn.AdaptiveAvgPool2d):
            module.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[1:]))
    model(torch.rand(2, 3, size, size))
    assert shapes == [(128, compressed, compressed)] * 3


def test_the_backbone_is_left_as_it_was():
    backbone = CifarResNet(8, width=4)
    before = copy.deepcopy(backbone.state_dict())
    model = MultiExit(backbone, STAGES, 5, X)
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in (*backbone.modules(), *model.modules()))


def test_traces_copies_and_reloaded_weights_give_the_same_output():
    model, reloaded = three_exits().eval(), three_exits().eval()
    reloaded.load_state_dict(model.state_dict())
    for twin in (torch.fx.symbolic_trace(model), copy.deepcopy(model), reloaded):
        assert torch.equal(twin(X[:3]), model(X[:3]))


def test_attacks_take_it():
    model = three_exits().eval()
    y = model(X).argmax(dim=1)
    attacked = rk.attacks.pgd(model, X, y, eps=0.1, steps=3)
    assert F.nll_loss(model(attacked), y) > F.nll_loss(model(X), y)


def test_new_layers_follow_the_backbones_dtype():
    model = MultiExit(CifarResNet(8, width=4).double(), STAGES, 5, X.double())
    assert model(X.double()).dtype == torch.float64


def test_in_place_steps_still_run_and_do_not_change_a_tap():
    def rectify(_, x):
        x.relu_()
        return x

    backbone = TwoConvs(rectify)
    first, second = MultiExit(backbone, ["first", "second"], 5, X).trunk(X)
    assert torch.equal(first, backbone.first(X))
    assert torch.equal(second, backbone(X))


def test_taps_may_be_nested_in_a_backbone_whose_other_layers_cannot_be_traced():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    inner = SmallCNN((3, 12, 12))
    model = MultiExit(nn.Sequential(Branching(), inner), ["1.layer1.0", "1.layer2"], 5, X)
    first, second = model.trunk(-X)
    assert torch.equal(first, inner.layer1[0](X))
    assert torch.equal(second, inner.layer2(inner.layer1(X)))


@pytest.mark.parametrize(
    ("taps", "message"),
    [
        (["layer9"], "no layer 'layer9'; it has stem, layer1"),
        (["layer2", "layer1"], "from shallow to deep"),
        (["layer1", "layer1"], "each run once"),
        (["classifier"], r"'classifier' must give \[B, C, H, W\]"),
        ("layer1", "list of layer names"),
        ([], "list of layer names"),
    ],
)
def test_bad_taps_are_named(taps, message):
    with pytest.raises(ValueError, match=message):
        MultiExit(CifarResNet(8, width=4), taps, 5, X)


@pytest.mark.parametrize(
    ("between", "message"),
    [
        (lambda self, x: F.dropout(x, training=self.training), r"reads self\.training"),
        (lambda self, x: x if x.sum() > 0 else -x, r"cannot trace TwoConvs\.forward"),
        (lambda self, x: self.first(x), "each run once"),
    ],
)
def test_a_forward_that_a_trace_would_get_wrong_is_refused(between, message):
    with pytest.raises(ValueError, match=message):
        MultiExit(TwoConvs(between), ["first", "second"], 5, X)


def test_an_example_that_does_not_fit_is_named():
    with pytest.raises(ValueError, match=r"must accept the example.*3 channels"):
        MultiExit(CifarResNet(8, width=4), STAGES, 5, X[:, :1])
