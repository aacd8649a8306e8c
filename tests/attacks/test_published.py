"""Other libraries' results on trained models, and the robustness that has been proved of them."""

import json

import pytest
import torch

from benches.attacks.outside import load_images, load_model
from tests.attacks.kit import attacks


def load(folder, name, count):
    return load_model(folder, name), *load_images(folder, name, count)


@torch.no_grad()
def correct(model, x, y):
    return int((model(x).argmax(1) == y).sum())


@pytest.mark.parametrize(
    "name, eps, count, fgsm, bim, pgd",
    [
        ("mnist_cnn_a_adv", 0.3, 1000, 827, 766, 762),
        ("cifar10_resnet2b_adv", 2 / 255, 1000, 575, 571, 572),
        ("cifar10_resnet20", 1 / 255, 128, 61, 27, 25),
    ],
)
def test_leaves_no_more_images_correct_than_other_libraries(
    shared_dir, name, eps, count, fgsm, bim, pgd
):
    model, x, y = load(shared_dir, name, count)
    # Fewer is possible, as the others' cross-entropy rounds away part of a confident gradient.
    assert fgsm - 5 <= correct(model, attacks.fgsm(model, x, y, eps=eps), y) <= fgsm + 2
    assert correct(model, attacks.bim(model, x, y, eps=eps), y) == pytest.approx(bim, abs=2)
    x_adv = attacks.pgd(model, x, y, eps=eps, steps=20, stop_on_success=True)
    assert pgd - 10 <= correct(model, x_adv, y) <= pgd + 2


def test_counts_do_not_depend_on_the_batch_size(shared_dir):
    model, x, y = load(shared_dir, "mnist_cnn_a_adv", 200)
    parts = [
        attacks.bim(model, *pair, eps=0.3) for pair in zip(x.split(7), y.split(7), strict=True)
    ]
    whole = correct(model, attacks.bim(model, x, y, eps=0.3), y)
    assert correct(model, torch.cat(parts), y) == pytest.approx(whole, abs=1)


def test_scaled_logits_leave_no_more_images_correct(shared_dir):
    model, x, y = load(shared_dir, "mnist_cnn_a_adv", 300)
    plain, scaled = (attacks.bim(f, x, y, eps=0.3) for f in (model, lambda x: 1000 * model(x)))
    assert correct(model, scaled, y) <= correct(model, plain, y) + 3


@pytest.mark.parametrize(
    "name, eps, verified", [("mnist_cnn_a_adv", 0.3, 152), ("cifar10_cnn_a_adv", 2 / 255, 97)]
)
def test_never_beats_a_proof(shared_dir, name, eps, verified):
    model, x, y = load(shared_dir, name, 10_000)
    indices = json.loads((shared_dir / "data/models/sdp200_test_indices.json").read_text())
    chosen = indices[name.split("_")[0]]
    x, y = x[chosen], y[chosen]
    x_adv = attacks.pgd(model, x, y, eps=eps, steps=50, restarts=3, stop_on_success=True)
    assert verified <= correct(model, x_adv, y) <= verified + 8


@pytest.mark.parametrize(
    "name, settings, order, median",
    [
        ("deepfool", {}, 2, 1.82),
        ("carlini_wagner", {"steps": 100, "search_steps": 5, "c": 1, "lr": 0.1}, 2, 1.65),
        ("ead", {"steps": 100, "search_steps": 5, "c": 0.01}, 1, 12.3),
    ],
)
def test_norms_are_as_small_as_other_libraries(shared_dir, name, settings, order, median):
    model, x, y = load(shared_dir, "mnist_conv_small_nat", 100)
    x_adv = getattr(attacks, name)(model, x, y, **settings)
    assert correct(model, x_adv, y) == 0
    assert (x_adv - x).flatten(1).norm(p=order, dim=1).median() <= 1.02 * median
