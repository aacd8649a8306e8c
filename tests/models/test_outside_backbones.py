"""MultiExit, Ensemble and the feature tap on torchvision's and timm's networks, untrained."""

import pytest
import torch

from robustkernels._utils.torch_private import has_hooks
from robustkernels.engine.fast_copy import make_fast_copy
from robustkernels.models import MultiExit, build_named, logits_and_features

X = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
TAPS = {
    "torchvision/resnet18": ["layer2", "layer3", "layer4"],
    "torchvision/mobilenet_v3_small": ["features.1", "features.3", "features.12"],
    "torchvision/shufflenet_v2_x0_5": ["stage2", "stage3", "conv5"],
    "torchvision/regnet_x_400mf": ["trunk_output.block2", "trunk_output.block3"],
    "torchvision/efficientnet_b0": ["features.2", "features.3", "features.5"],
    "torchvision/densenet121": ["features.denseblock1", "features.denseblock2"],
    "timm/resnet10t": ["layer1", "layer2", "layer3"],
    "timm/mobilenetv3_small_050": ["blocks.1", "blocks.2", "blocks.4"],
    "timm/convnext_atto": ["stages.0", "stages.1", "stages.2"],
    "timm/dla46_c": ["level3", "level4"],
    "timm/regnety_002": ["s2", "s3", "s4"],
}


@pytest.fixture(scope="module", params=TAPS)
def case(request):
    library, name = request.param.split("/")
    package = pytest.importorskip(library)
    build = package.create_model if library == "timm" else package.models.get_model
    torch.manual_seed(0)
    return build(name, num_classes=5), TAPS[request.param]


def assert_fast_and_unhooked(model):
    assert not any(map(has_hooks, model.modules()))
    fast = make_fast_copy(model.eval(), X, None, 1000)
    assert not isinstance(fast, str), fast
    return int(fast.summary.split()[0])


def test_taps_are_what_the_backbone_computes(case):
    backbone, taps = case
    seen = []
    hooks = [
        backbone.get_submodule(tap).register_forward_hook(
            lambda *call: seen.append(call[2].clone())
        )
        for tap in taps
    ]
    backbone.eval()(X)
    for hook in hooks:
        hook.remove()
    torch.testing.assert_close(list(MultiExit(backbone, taps, 5, X).trunk(X)), seen, rtol=0, atol=0)


@pytest.mark.parametrize("fusion", [False, True])
def test_exits_use_every_parameter_and_keep_the_fast_path(case, fusion):
    backbone, taps = case
    model = MultiExit(backbone.train(), taps, 5, X, fusion=fusion)
    gradients = torch.autograd.grad(model(X).sum(), list(model.parameters()), allow_unused=True)
    assert all(gradient is not None for gradient in gradients)
    assert_fast_and_unhooked(model)


def test_the_feature_tap_reads_the_classifiers_input(case):
    backbone = case[0].eval()
    logits, features = logits_and_features(backbone, X)
    (classifier,) = [m for m in backbone.modules() if len(getattr(m, "weight", ())) == 5]
    assert torch.equal(classifier(features).flatten(1), logits)
    assert_fast_and_unhooked(backbone)


@pytest.mark.parametrize("options", [dict(variant="D"), dict(variant="F+D"), dict(members=2)])
def test_every_batch_norm_of_a_model_with_branches_is_folded(options):
    model = build_named("resnet8", X.shape[1:], 5, **options)
    norms = sum(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules())
    assert assert_fast_and_unhooked(model) == norms
