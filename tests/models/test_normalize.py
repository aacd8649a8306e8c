import pytest
import torch

from robustkernels.models import Normalize


def test_each_channel_has_its_own_mean_and_std():
    x = torch.rand(2, 3, 3, 3)
    mean, std = (0.1, 0.2, 0.3), (0.5, 0.25, 2.0)
    expected = torch.stack([(x[:, c] - mean[c]) / std[c] for c in range(3)], dim=1)
    torch.testing.assert_close(Normalize(mean, std)(x), expected)


def test_numbers_serve_every_channel_and_nothing_is_trained():
    layer, x = Normalize(0.5, 0.25), torch.rand(2, 3, 4, 4)
    torch.testing.assert_close(torch.fx.symbolic_trace(layer)(x), (x - 0.5) * 4)
    assert not list(layer.parameters())


@pytest.mark.parametrize(
    ("mean", "std", "message"),
    [
        (0.5, 0.0, "std must be positive"),
        (float("nan"), 1.0, "mean must be finite"),
        ((0.1, 0.2), (1.0, 1.0, 1.0), "mean has 2 channels, std has 3"),
    ],
)
def test_bad_statistics_are_named(mean, std, message):
    with pytest.raises(ValueError, match=message):
        Normalize(mean, std)


@pytest.mark.parametrize("shape", [(3, 3), (3, 3, 3), (3, 3, 3, 3, 3)])
def test_rows_signals_and_volumes_are_normalised_along_dimension_1(shape):
    x, layer = torch.rand(shape), Normalize((0.1, 0.2, 0.3), 0.5)
    expected = torch.stack([2 * x[:, c] - 0.2 * (c + 1) for c in range(3)], dim=1)
    for form in (layer, torch.fx.symbolic_trace(layer)):
        torch.testing.assert_close(form(x), expected)
