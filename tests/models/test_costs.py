import torch
from torch import nn

from robustkernels.models import measure_costs
from robustkernels.models.costs import ensemble_like


def test_counts_are_exact_and_the_ensemble_keeps_three_sets_of_weights():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8 * 6 * 6, 50))
    models = {"one": model, "three": ensemble_like(model)}
    one, three = measure_costs(models, torch.rand(4, 3, 8, 8), seconds=0.01).values()
    assert one.parameters == 8 * 28 + 50 * 289
    assert one.multiply_adds == 8 * 27 * 36 + 50 * 288
    assert (three.parameters, three.multiply_adds) == (3 * one.parameters, 3 * one.multiply_adds)
    assert 4 * three.parameters < three.file_bytes < 5 * three.parameters
    assert one.latency > 0
