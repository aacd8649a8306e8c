"""The emulator is only worth something if it fails on broken kernels."""

import math

import pytest

_emulator = pytest.importorskip("robustkernels._emulator", reason="built without RK_EMULATOR")

pytestmark = pytest.mark.emulator
VALUES = list(range(1, 302))


@pytest.fixture(autouse=True, params=[0, 1, 2], ids=["ascending", "descending", "shuffled"])
def schedule(request):
    _emulator.set_schedule(request.param)


def test_sound_kernel_passes():
    assert _emulator.sum_with_fault(VALUES, "") == [sum(VALUES)] * 2


@pytest.mark.parametrize(
    "fault, message",
    [
        ("missing barrier", "race on shared memory"),
        ("warp barrier only", "race on shared memory"),
        ("overwrite while read", "race on shared memory"),
        ("divergent barrier", "divergent"),
        ("different barriers", "divergent"),
        ("divergent shuffle", "divergent"),
        ("narrow mask", "a shuffle reads a lane outside its mask"),
        ("foreign mask", "(outside its|missing from its own) mask"),
        ("bad tail", "global access out of bounds"),
        ("misaligned vector", "misaligned global access"),
        ("shared overrun", "shared access out of bounds"),
    ],
)
def test_fault_is_caught(fault, message):
    with pytest.raises(RuntimeError, match=message):
        _emulator.sum_with_fault(VALUES, fault)
    assert _emulator.sum_with_fault(VALUES, "") == [sum(VALUES)] * 2


@pytest.mark.parametrize("fault", ["unwritten shared", "unwritten output"])
def test_unwritten_memory_is_poison(fault):
    assert math.isnan(_emulator.sum_with_fault(VALUES, fault)[1])


def test_schedules_differ():
    last_writers = set()
    for schedule in range(6):
        _emulator.set_schedule(schedule)
        last_writers.add(_emulator.sum_with_fault(VALUES, "last writer wins")[0])
    assert {0, 63} < last_writers
