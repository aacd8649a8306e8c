"""What the real launcher asks of a GPU, seen through the emulator."""

import pytest
import torch

import robustkernels as rk
from tests.kernels import running_on
from tests.ops import test_branch_average, test_diversity, test_feature_kl, test_step
from tests.ops.tester import assert_identical, placed, value_and_gradients

_emulator = pytest.importorskip("robustkernels._emulator", reason="built without RK_EMULATOR")

pytestmark = pytest.mark.emulator
AVERAGE = test_branch_average.TestBranchAverage()
ENSEMBLE = test_diversity.TestEnsembleDiversityLoss()
KL = test_feature_kl.TestFeatureKl()
BOTTLENECK = test_feature_kl.TestInformationBottleneckLoss()
each_op = pytest.mark.parametrize(
    "tester",
    [AVERAGE, test_diversity.TestLogdetDiversity(), ENSEMBLE, KL, BOTTLENECK],
    ids=lambda tester: tester.name,
)
MULTIPROCESSORS = 132  # Of an H100.


@pytest.fixture(autouse=True)
def emulated():
    torch.manual_seed(0)
    with running_on("emulator"):
        yield


@each_op
@pytest.mark.parametrize("batch, width", [(1, 10), (70, 10), (9, 600), (2, 20_000)])
def test_one_launch_each_way_and_the_same_bits_in_any_order(tester, batch, width):
    inputs = tester.make(batch, width)
    first = tester.compare(inputs)
    assert len(_emulator.take_launches()) == 2
    for schedule in (0, 1, 7):
        _emulator.set_schedule(schedule)
        assert_identical(value_and_gradients(tester.fused, inputs), first)


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_aligned_rows_move_16_bytes_at_a_time(tester, dtype):
    tester.compare(placed(tester.make(2, 64), "cpu", dtype), **tester.per_sample)
    assert _emulator.take_launches()[0].widest_access == 16
    tester.compare(placed(tester.make(2, 64), "cpu", dtype, "offset"), **tester.per_sample)
    assert _emulator.take_launches()[0].widest_access < 16


def geometry(launches):
    return [(launch.blocks, launch.threads, launch.shared_bytes) for launch in launches]


@pytest.mark.parametrize(
    "dtype, lanes", [(torch.float32, 4), (torch.bfloat16, 8), (torch.float64, 1)]
)
def test_both_sides_of_every_change_of_geometry(dtype, lanes):
    """A team doubles at these lengths, or becomes a block, or a row is split."""
    for packs in (2, 4, 8, 16, 32, 128, 512, 1024, 4096):
        batch = 129 if packs <= 32 else 2
        seen = []
        for width in (packs * lanes, (packs + 1) * lanes):
            KL.compare(placed(KL.make(batch, width), "cpu", dtype))
            seen.append(geometry(_emulator.take_launches()))
            if packs <= 512:
                ENSEMBLE.compare(placed(ENSEMBLE.make(5, width), "cpu", dtype))
                AVERAGE.compare(placed(AVERAGE.make(5, width), "cpu", dtype))
                _emulator.take_launches()
        assert seen[0] != seen[1], packs


def test_teams_grow_until_their_matrices_fit_in_shared_memory():
    blocks = []
    for branches in (3, 4, 7, 10, 15, 24, 35, 64):
        ENSEMBLE.compare(ENSEMBLE.make(5, 2, branches))
        launch = _emulator.take_launches()[0]
        assert launch.shared_bytes <= 48 * 1024
        blocks.append(launch.blocks)
    assert blocks[0] == 1 and blocks[-1] == 5


def test_blocks_loop_over_more_rows_than_the_grid_holds():
    BOTTLENECK.compare(BOTTLENECK.make(8192 * 4 + 5, 33))
    assert _emulator.take_launches()[0].blocks == 8192


def test_rows_with_more_chunks_than_threads_to_collect_them():
    width = 256 * 1024 + 1
    KL.compare(KL.make(1, width))
    assert _emulator.take_launches()[0].blocks == 129
    test_step.compare("l2_step_", test_step.make(1, width))


def test_few_long_rows_fill_the_chip():
    test_step.compare("l2_step_", test_step.make(4, 3, 512, 512))
    launches = _emulator.take_launches()
    assert all(launch.blocks >= 4 * MULTIPROCESSORS for launch in launches)
    assert launches[0].widest_access == 16


def test_many_short_rows_share_warps():
    rk.ensemble_diversity_loss(**ENSEMBLE.make(1024, 10))
    (launch,) = _emulator.take_launches()
    assert launch.blocks * launch.threads == 1024 * 8


def test_wrong_values_in_tensors_trip_a_device_side_assert():
    with pytest.raises(RuntimeError, match="linf_step_: device-side assert"):
        rk.linf_step_(**test_step.make(2, 5), step_size=0.1, eps=torch.tensor([0.1, -0.1]))
    for weights in ([1.0, -1.0, 1.0], [0.0, 0.0, 0.0]):
        with pytest.raises(RuntimeError, match="ensemble_diversity_loss: device-side assert"):
            ENSEMBLE.fused(**ENSEMBLE.make(2, 5), weights=torch.tensor(weights))
