"""The handwritten digits that come with scikit-learn."""

import torch

from robustkernels.data.image_set import ImageSet, Splits

_WHITE = 16
_TEST_IMAGES = 360


def load_digits() -> Splits:
    """Alpaydin and Kaynak's 1,797 digits, 1x8x8 in [0, 1]; a fixed random fifth is the test set."""
    from sklearn import datasets

    digits = datasets.load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / _WHITE
    return Splits(*ImageSet(images, digits.target, list("0123456789")).split(_TEST_IMAGES))
