import pytest
import torch

from robustkernels.engine import replay
from tests.attacks.kit import ALL, Options, RowwiseNet, batch_for, each_attack
from tests.kernels import needs_gpu


def test_buffers_are_padded_reused_and_renewed(monkeypatch):
    captured = []

    def capture(run):
        """Like a graph, it writes each replay's results to the same tensors."""
        outputs = run()
        captured.append(len(outputs[0]))
        return lambda: torch._foreach_copy_(outputs, run()), outputs

    monkeypatch.setattr(replay, "capture", capture)
    replayed = replay.Replay(lambda x, y: (x * y[:, None], y + 1))
    inputs = [(torch.rand(count, 3), torch.rand(count)) for count in (8, 8, 5, 4, 3, 9)]
    results = [replayed(*pair) for pair in inputs]
    assert captured == [8, 4, 9]
    torch.testing.assert_close(results, [(x * y[:, None], y + 1) for x, y in inputs])


@pytest.mark.cuda
@needs_gpu
@each_attack
def test_replay_changes_nothing(name):
    model = RowwiseNet().cuda()
    x, y = batch_for(model, 32, 12)
    replayed = ALL[name](model, x, y, options=Options(replay=True))
    torch.testing.assert_close(replayed, ALL[name](model, x, y))
