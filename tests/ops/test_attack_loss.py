import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robustkernels.ops.attack_loss import attack_loss
from robustkernels.reference.attack_loss import KINDS
from robustkernels.reference.attack_loss import attack_loss as reference
from tests.ops.tester import DTYPES, LAYOUTS, WIDTHS, assert_close, laid_out, seeds


def compare(logits, labels, **options):
    value, gradient, success = attack_loss(logits, labels, **options)
    expected = reference(logits.double(), labels, **options)
    assert_close(value, expected[0])
    assert_close(gradient, expected[1])
    assert torch.equal(success, expected[2])


def test_matches_the_reference(kernel):
    @given(
        seed=seeds,
        batch=st.sampled_from([0, 1, 5, 17]),
        classes=st.sampled_from(WIDTHS),
        dtype=st.sampled_from(DTYPES),
        layout=st.sampled_from(LAYOUTS),
        kind=st.sampled_from(KINDS),
        targeted=st.booleans(),
        has_rivals=st.booleans(),
    )
    def check(seed, batch, classes, dtype, layout, kind, targeted, has_rivals):
        torch.manual_seed(seed)
        logits = laid_out(3 * torch.randn(batch, classes).to(kernel.device, dtype), layout)
        labels = torch.randint(classes, (batch,), device=kernel.device)
        labels[::2] = logits.argmax(1)[::2]
        rivals = (labels + 1) % classes if has_rivals else None
        confidence = torch.rand(batch, device=kernel.device)
        options = {"rivals": rivals, "confidence": confidence, "tolerance": 0.1}
        compare(logits, labels, kind=kind, targeted=targeted, **options)

    check()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("classes", [2, 3, 4, 33, 5000])
def test_ties_go_to_the_first_class(kernel, kind, classes):
    torch.manual_seed(0)
    logits = torch.randint(3, (6, classes)).float().to(kernel.device)
    logits[:, classes // 2] = 4
    for targeted in (False, True):
        compare(
            logits, torch.arange(6, device=kernel.device) % classes, kind=kind, targeted=targeted
        )


def test_known_values(kernel):
    logits = torch.tensor([[5.0, 1.0, 3.0, -1.0]], device=kernel.device)
    first, second = torch.tensor([[0], [1]], device=kernel.device)
    assert attack_loss(logits, first)[0].item() == -2
    assert attack_loss(logits, first, kind="dlr")[0].item() == pytest.approx(-2 / 4)
    assert attack_loss(logits, first, kind="dlr", rivals=second)[0].item() == pytest.approx(-4 / 5)
    assert attack_loss(logits, second, targeted=True)[1].tolist() == [[-1, 1, 0, 0]]


def test_log_odds_keep_the_direction_of_cross_entropy_where_it_underflows(kernel):
    logits = torch.tensor([[0.0, 1.0, 2.0], [500.0, 1.0, 2.0]], device=kernel.device)
    labels = torch.tensor([0, 0], device=kernel.device)
    gradient = attack_loss(logits, labels, kind="log_odds")[1]
    cross_entropy = logits[0].softmax(0) - torch.eye(3, device=kernel.device)[0]
    torch.testing.assert_close(gradient, (cross_entropy / -cross_entropy[0]).expand(2, 3))


@pytest.mark.parametrize("classes", [4, 100])
def test_ties_and_nans_are_no_success_and_masked_classes_are_ignored(kernel, classes):
    logits = torch.full((4, classes), -math.inf, device=kernel.device)
    logits[:, :3] = torch.tensor([[1, 1, 0], [0, 1, math.nan], [math.nan, 1, 0], [0, 1, 0]])
    value, gradient, success = attack_loss(logits, logits.new_zeros(4).long(), kind="log_odds")
    assert success.tolist() == [False, False, False, True]
    assert value.isnan().tolist() == [False, True, True, False]
    assert (gradient[3, 3:] == 0).all()


def test_opcheck(device):
    logits, labels = torch.randn(4, 10, device=device), torch.arange(4, device=device)
    arguments = logits, labels, "dlr", False, None, 0.0, None, 0.0
    results = torch.library.opcheck(torch.ops.robustkernels.attack_loss.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "wrong, message",
    [
        ({"logits": torch.zeros(4, 1)}, "logits must have shape"),
        ({"labels": torch.full((4,), 10)}, r"labels\[0\] is 10"),
        ({"rivals": torch.full((4,), -1)}, r"rivals\[0\] is -1"),
        ({"kind": "hinge"}, "kind must be"),
        ({"confidence": torch.zeros(3)}, "confidence must hold"),
        ({"tolerance": -1.0}, "tolerance must be"),
    ],
)
def test_wrong_arguments_are_named(wrong, message):
    with pytest.raises(ValueError, match=f"^attack_loss: {message}"):
        attack_loss(**{"logits": torch.zeros(4, 10), "labels": torch.arange(4)} | wrong)
