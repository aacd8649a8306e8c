import pytest
import torch
from torch import nn

from robustkernels.models import logits_and_features


class HeadDeclaredFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(5, 3)
        self.body = nn.Linear(4, 5)

    def forward(self, x):
        return self.head(input=self.body(x).tanh())


def test_features_are_the_input_of_the_last_linear_layer_to_run():
    model, x = HeadDeclaredFirst(), torch.rand(2, 4)
    logits, features = logits_and_features(model, x)
    assert torch.equal(logits, model(x))
    assert torch.equal(features, model.body(x).tanh())
    features.sum().backward()
    assert model.body.weight.grad.any()


def test_a_1x1_convolution_can_be_the_classifier():
    model = nn.Sequential(
        nn.Linear(4, 5), nn.Unflatten(1, (5, 1, 1)), nn.Conv2d(5, 3, 1), nn.Flatten()
    )
    x = torch.rand(2, 4)
    assert torch.equal(logits_and_features(model, x)[1], model[:2](x))


def test_no_hook_is_left_even_after_an_error():
    model = HeadDeclaredFirst()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        logits_and_features(model, torch.rand(2, 9))
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_model_without_a_linear_layer_is_refused():
    with pytest.raises(ValueError, match=r"Flatten ran no nn\.Linear"):
        logits_and_features(nn.Flatten(), torch.rand(2, 4))


def test_a_compiled_model_shows_its_features():
    model, x = nn.Sequential(nn.ReLU(), nn.Linear(4, 2)), torch.randn(2, 4)
    compiled = torch.compile(model, backend="eager")
    compiled(x)
    assert torch.equal(logits_and_features(compiled, x)[1], x.relu())
