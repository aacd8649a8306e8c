import pytest
import torch
from torch import nn

from robustkernels.training import WeightAverage


def test_the_average_warms_up_to_its_decay_and_follows_the_statistics():
    model = nn.BatchNorm1d(1)
    average, expected = WeightAverage(model, 0.2), 1.0
    for value, decay in enumerate([1 / 10, 2 / 11, 0.2, 0.2], start=5):
        for tensor in model.state_dict().values():
            tensor.fill_(value)
        average.update()
        expected = decay * expected + (1 - decay) * value
    for tensor in (average.model.weight, average.model.running_var):
        torch.testing.assert_close(tensor, torch.tensor([expected]))
    assert average.model.num_batches_tracked == 8
    with pytest.raises(ValueError, match="decay must be between 0 and 1"):
        WeightAverage(model, 1)
