import torch
from torch import nn

from robustkernels.training import accuracy

LOGITS = torch.tensor([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0], [1.0, 0.0]])
LABELS = torch.tensor([0, 0, 1, 1])


def test_accuracy_counts_images_in_eval_mode_and_restores_the_mode():
    model = nn.Dropout(1.0)
    assert accuracy(model, (LOGITS, 1 - LABELS), batch_size=3) == 0.25
    assert model.training


def test_an_attack_cannot_turn_a_mistake_into_a_success():
    assert accuracy(nn.Identity(), (LOGITS, LABELS), attack=lambda model, x, y: x) == 0.75
    assert accuracy(nn.Identity(), (LOGITS, LABELS), attack=lambda model, x, y: -x) == 0


def test_nan_is_never_right():
    assert accuracy(nn.Identity(), (LOGITS * torch.nan, LABELS)) == 0


def test_a_batch_that_runs_folded_and_in_slices_is_scored_as_by_the_model(resnet, digits):
    x = nn.functional.interpolate(digits.test.images, size=64)
    resnet(x)  # Gives BatchNorm statistics that are worth folding.
    labels = resnet.eval()(x).argmax(1)
    labels[300:] = (labels[300:] + 1) % 10
    assert accuracy(resnet, (x, labels), batch_size=360) == 300 / 360
