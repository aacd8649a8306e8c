"""Checks what one pair of gloo processes, running two_ranks.py, ends with."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.training.kit import METHODS

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def run_two_ranks(folder):
    def start(rank):
        return subprocess.Popen(
            [sys.executable, "-m", "tests.training.two_ranks", str(rank), str(folder)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK},
            stdout=subprocess.PIPE,
            text=True,
        )

    with start(0) as first, start(1) as second:
        try:
            said = [process.communicate(timeout=300)[0] for process in (first, second)]
        finally:
            first.kill()
            second.kill()
    assert (first.returncode, second.returncode) == (0, 0)
    return [
        SimpleNamespace(said=said[r], got=load_file(folder / f"{r}.safetensors")) for r in (0, 1)
    ]


# One test, as parallel test workers would each start the pair again.
@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch has no distributed")
def test_two_ranks_train_as_one(tmp_path):
    first, second = run_two_ranks(tmp_path)
    assert_close(first.got, second.got, rtol=0, atol=0)  # With BatchNorm's statistics.
    got = first.got
    wrapped, by_hand = (
        {m: got[f"{m}: {kind}"] for m in METHODS} for kind in ("wrapped", "by hand")
    )
    assert_close(wrapped, by_hand)
    assert_close(got["shared"], got["alone"])
    assert_close(got["shared: epoch"], got["alone: epoch"])
    assert_close(got["resumed"], got["whole"], rtol=0, atol=0)
    for rank in (first, second):
        assert "holds a run already" in rank.said and "DistributedSampler" in rank.said
        assert "nan on one rank: fit: the loss is nan by batch 1" in rank.said
        for case, name in {"own shards": "data", "other models": "model"}.items():
            assert f"{case}: fit: unlike rank 1, rank 0 has {name} = " in rank.said
        assert "has method = FastAT(attack=FastStep(eps=0.1)), not" in rank.said
        assert "same batches: fit: every rank's" in rank.said
        assert "bad on one rank: fit: labels span [1, 10]" in rank.said
    assert "The model is in" in first.said and "The model is in" not in second.said
