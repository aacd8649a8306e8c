import pytest
import torch

from tests.attacks.kit import ALL, Options, RowwiseNet, batch_for, each_attack
from tests.kernels import needs_gpu


@pytest.mark.cuda
@needs_gpu
@each_attack
def test_replay_changes_nothing(name):
    model = RowwiseNet().cuda()
    x, y = batch_for(model, 32, 12)
    replayed = ALL[name](model, x, y, options=Options(replay=True))
    torch.testing.assert_close(replayed, ALL[name](model, x, y))
