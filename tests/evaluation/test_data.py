"""Data that would shift a figure if it were taken as it comes."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import robustkernels as rk
from tests.evaluation.kit import evaluate


def brightness_model():
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    model[1].load_state_dict(
        {"weight": torch.tensor([[0.0] * 4, [1.0] * 4]), "bias": torch.tensor([0, -2.0])}
    )
    return model


def test_folders_get_the_labels_that_the_model_has_for_their_names(tmp_path):
    for name, value in {"Day": 255, "night": 0}.items():
        (tmp_path / name).mkdir()
        Image.fromarray(np.full((2, 2), value, np.uint8)).save(tmp_path / name / "0.png")
    model, data = brightness_model(), rk.data.ImageFolder(tmp_path, grey=True)
    assert evaluate(model, data).clean_accuracy == 0
    model.class_names = ["night", "day"]
    assert evaluate(model, data).robust_accuracy == rk.training.accuracy(model, data) == 1


def test_bytes_are_not_attacked_with_a_radius_for_0_to_255():
    x, y, keywords = np.full((2, 1, 2, 2), 255, np.uint8), [1, 1], dict(eps=8, bounds=(0, 255))
    with pytest.raises(ValueError, match="divided by 255"):
        evaluate(brightness_model(), (x, y), **keywords)
    with pytest.raises(ValueError, match="divided by 255"):
        rk.attacks.pgd(brightness_model(), x, y, **keywords)
    with pytest.raises(ValueError, match="divided by 255"):
        evaluate(brightness_model(), (x, y), eps=8, bounds=None)
    assert evaluate(brightness_model(), (x, y)).robust_accuracy == 1
