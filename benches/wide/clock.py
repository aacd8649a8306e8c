import contextlib
import time

import torch


def fastest(device, *calls, seconds=0.06, least=2):
    """The least wall time of each call, in ms. They take turns, so that noise hits all alike."""
    best, rounds, started = [float("inf")] * len(calls), 0, time.perf_counter()
    while rounds < least or time.perf_counter() - started < seconds:
        for n, call in enumerate(calls):
            before = time.perf_counter()
            call()
            torch.get_device_module(device).synchronize()
            best[n] = min(best[n], 1000 * (time.perf_counter() - before))
        rounds += 1
    return best


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
