"""What only a real GPU can show: streams, graphs, synchronisation and asserts."""

import subprocess
import sys

import pytest
import torch

import robustkernels as rk
from tests.kernels import needs_gpu
from tests.ops.tester import assert_identical, placed, value_and_gradients

pytestmark = [pytest.mark.cuda, needs_gpu]


def make(device):
    inputs = {
        "logits": torch.randn(300, 3, 10),
        "labels": torch.randint(10, (300,)),
        "features": torch.randn(300, 512),
        "reference": torch.randn(300, 512),
        "images": torch.rand(4, 3, 128, 128),
    }
    return placed(inputs, device)


def every_op(logits, labels, features, reference, images):
    branches = {"logits": logits, "labels": labels}
    pair = {"features": features, "reference": reference}
    first = {"logits": logits[:, 0], "labels": labels}
    budget = {"step_size": 0.1, "eps": images[:, 0, 0, 0], "bounds": ([0, 0.1, 0.2], 1)}
    return [
        *value_and_gradients(rk.branch_average, {"logits": logits}),
        *value_and_gradients(rk.logdet_diversity, branches),
        *value_and_gradients(rk.ensemble_diversity_loss, branches, weights=[1, 2, 3]),
        *value_and_gradients(rk.feature_kl, pair),
        *value_and_gradients(rk.feature_kl, {"features": images, "reference": images.flip(0)}),
        *value_and_gradients(rk.information_bottleneck_loss, first | pair, beta=0.1),
        rk.linf_step_(images.clone(), images, images - 0.5, **budget),
        rk.l2_step_(images.clone(), images, images - 0.5, **budget, momentum=images.clone()),
    ]


def test_no_host_synchronisation():
    inputs = make("cuda")
    expected = every_op(**inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = every_op(**inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(results, expected)


def test_runs_on_the_current_stream():
    inputs = make("cuda")
    expected = every_op(**inputs)
    late = {name: torch.zeros_like(value) for name, value in inputs.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # A kernel on another stream would read the zeros.
        for name, value in inputs.items():
            late[name].copy_(value)
        results = every_op(**late)
    torch.cuda.synchronize()
    assert_identical(results, expected)


def test_graph_replay_follows_new_inputs():
    inputs = make("cuda")
    every_op(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = every_op(**inputs)
    for _ in range(3):
        for name, value in make("cuda").items():
            inputs[name].copy_(value)
        graph.replay()
        assert_identical(results, every_op(**inputs))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    inputs = make("cuda:0")
    results = every_op(**placed(inputs, "cuda:1"))
    assert torch.cuda.current_device() == 0
    assert_identical([result.to("cuda:0") for result in results], every_op(**inputs))


def test_bad_label_trips_a_device_side_assert():
    program = (
        "import torch, robustkernels as rk\n"
        "rk.logdet_diversity(torch.zeros(1, 2, 3).cuda(), torch.tensor([3]).cuda()).item()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert "labels must be from 0 to classes - 1" in result.stdout + result.stderr
