"""One rank of the torchrun test."""

import os
import sys
from pathlib import Path

import pytest
import torch

from tests.attacks.kit import RowwiseNet, Spy, batch_for
from tests.evaluation.kit import evaluate

if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    torch.manual_seed(0)
    model = RowwiseNet()
    x, y = batch_for(model, 20, 12)
    spy = Spy(model)
    evaluate(spy, (x, y), batch_size=8).save(folder / f"{rank}.json")
    (folder / f"{rank}.passes").write_text(str(sum(spy.sizes)))
    with pytest.raises(ValueError, match="ranks see different data"):
        evaluate(model, (x[rank::2], y[rank::2]))
    if rank == 0:
        assert evaluate(model, (x[:2], y[:2]), share=False).settings["ranks"] == 1
    with pytest.raises(ValueError, match="ranks' models differ"):
        evaluate(lambda rows: (1 + rank) * model(rows), (x, y))
    with pytest.raises(ValueError, match="labels span"):  # Only the second rank meets it.
        evaluate(model, (x, torch.cat([y[:10], y[10:] + 4])), batch_size=10, attacks=["fgsm"])
