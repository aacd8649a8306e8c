import pytest
import torch

import robustkernels as rk
from benches.measure import peak_bytes, replay_seconds


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cpu or cuda")


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["robustkernels"] = rk.build_info() | {"device": config.getoption("--device")}


def pytest_benchmark_update_json(config, benchmarks, output_json):
    for entry in output_json["benchmarks"]:
        del entry["stats"]["data"]  # Megabytes of single timings.


@pytest.fixture
def device(request):
    torch.manual_seed(0)
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def measure(benchmark, device):
    """`measure(call, op, shape, contender, **facts)` records wall time and peak memory."""

    def run(call, op, shape, contender, **facts):
        for _ in range(3):
            call()
        shape = "x".join(map(str, shape))
        benchmark.group = f"{op} {shape}"
        # A GPU works behind the host, so time a run of calls and wait once.
        calls = 10 if device.type == "cuda" else 1
        benchmark.extra_info.update(
            facts,
            op=op,
            shape=shape,
            contender=contender,
            calls=calls,
            peak=peak_bytes(call, device),
        )

        def run_and_wait():
            for _ in range(calls):
                call()
            torch.cuda.synchronize()

        benchmark(run_and_wait if device.type == "cuda" else call)
        if device.type == "cuda":
            benchmark.extra_info["replay_seconds"] = replay_seconds(call)

    return run
