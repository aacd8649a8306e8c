from robustkernels.data import load_digits


def test_digits_fill_the_unit_range_and_both_parts_hold_every_class():
    train, test = load_digits()
    assert train.images.shape == (1437, 1, 8, 8)
    assert test.images.shape == (360, 1, 8, 8)
    assert (train.images.min(), train.images.max()) == (0, 1)
    assert set(train.labels.tolist()) == set(test.labels.tolist()) == set(range(10))
