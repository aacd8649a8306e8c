import itertools

import pytest
import torch

from robustkernels.data import Augment

IMAGE = torch.arange(1.0, 41).view(2, 4, 5)


def moved(image, down, right):
    result = torch.zeros_like(image)
    for row, column in itertools.product(range(4), range(5)):
        if 0 <= row + down < 4 and 0 <= column + right < 5:
            result[:, row + down, column + right] = image[:, row, column]
    return result


@pytest.mark.parametrize(("shift", "flip"), [(0, True), (1, False), (2, True)])
def test_each_shift_and_flip_is_equally_likely_and_nothing_else_appears(shift, flip, device):
    offsets = range(-shift, shift + 1)
    views = [IMAGE, IMAGE.flip(2)] if flip else [IMAGE]
    expected = torch.stack([moved(*each) for each in itertools.product(views, offsets, offsets)])
    x = IMAGE.repeat(400 * len(expected), 1, 1, 1).to(device)
    result = Augment(shift=shift, flip=flip)(x, torch.Generator().manual_seed(0))
    assert result.is_contiguous()
    found, counts = result.cpu().unique(dim=0, return_counts=True)
    assert torch.equal(found, expected.unique(dim=0))
    assert (counts - 400).abs().max() < 80  # Four standard deviations.
    assert (x.cpu() == IMAGE).all()


def test_images_keep_their_places_in_the_batch():
    x = torch.arange(1.0, 9).view(8, 1, 1, 1).expand(8, 3, 4, 4)
    assert torch.equal(Augment(shift=1, flip=True)(x).amax((1, 2, 3)), x[:, 0, 0, 0])


def test_a_generator_decides_the_result_and_spares_torchs_own():
    augment, x = Augment(shift=2, flip=True), torch.rand(16, 1, 8, 8)
    state = torch.get_rng_state()
    first, again, other = (augment(x, torch.Generator().manual_seed(seed)) for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_the_default_changes_nothing():
    assert Augment()(IMAGE) is IMAGE


def test_bad_arguments_are_named():
    for shift in (-1, 0.125):
        with pytest.raises(ValueError, match="count of pixels"):
            Augment(shift=shift)
    with pytest.raises(ValueError, match=r"must be \[B, C, H, W\]"):
        Augment(flip=True)(IMAGE)
    with pytest.raises(ValueError, match="nothing of a 4x5 image"):
        Augment(shift=4)(IMAGE[None])
