import pytest
import torch
from torch import nn

from robustkernels.models import Ensemble


def test_branches_are_the_members_and_the_output_is_their_mean_probability():
    members, x = [nn.Linear(4, 5) for _ in range(3)], torch.rand(2, 4)
    model = Ensemble(members)
    assert model.branches(x).shape == (2, 3, 5)
    assert torch.equal(model.branches(x)[:, 1], members[1](x))
    torch.testing.assert_close(model(x).exp(), sum(member(x).softmax(1) for member in members) / 3)


def test_bad_members_are_named():
    with pytest.raises(ValueError, match="at least one"):
        Ensemble([])
    with pytest.raises(ValueError, match="listed twice"):
        Ensemble([nn.Linear(4, 5)] * 3)
    with pytest.raises(TypeError, match="got one Sequential"):
        Ensemble(nn.Sequential(nn.Linear(4, 5), nn.ReLU()))
