import pytest
import torch

from robustkernels.data import ImageSet


@pytest.fixture
def numbered():
    """Image n holds the value n, and has the label n."""
    return ImageSet(torch.arange(10.0).view(10, 1, 1, 1), torch.arange(10))


def labels_of(batches):
    return torch.cat([y for _, y in batches]).tolist()


def test_batches_keep_the_order_and_the_last_short_batch(numbered):
    batches = numbered.batches(4)
    assert [len(x) for x, _ in batches] == [4, 4, 2]
    assert len(batches) == 3
    assert labels_of(batches) == list(range(10))


def test_each_shuffled_pass_has_a_new_order_and_keeps_the_pairs(numbered):
    torch.manual_seed(0)
    batches = numbered.batches(4, shuffle=True)
    first, second = labels_of(batches), labels_of(batches)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(10))
    assert all(torch.equal(x.flatten().long(), y) for x, y in batches)


def test_a_split_is_disjoint_and_depends_on_its_seed_alone(numbered):
    rest, held_out = numbered.split(3)
    assert len(held_out) == 3
    assert sorted(rest.labels.tolist() + held_out.labels.tolist()) == list(range(10))
    assert torch.equal(numbered.split(3)[1].labels, held_out.labels)
    assert not torch.equal(numbered.split(3, seed=1)[1].labels, held_out.labels)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (torch.zeros(2, 3, dtype=torch.uint8), torch.zeros(2).long(), "divide bytes by 255"),
        (torch.zeros(2, 3), torch.eye(2), "one-hot labels, pass y.argmax"),
        (torch.zeros(2, 3), torch.zeros(3).long(), "2 inputs but 3 labels"),
        (torch.zeros(2, 3), ["cat", "dog"], "must be class indices"),
    ],
)
def test_bad_tensors_are_named(images, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ImageSet(images, labels)


def test_bad_requests_are_named(numbered):
    with pytest.raises(ValueError, match="held_out must be from 1 to 9"):
        numbered.split(10)
    with pytest.raises(ValueError, match="batch_size"):
        numbered.batches(0)


def test_any_dataset_can_be_read_into_memory():
    x, y = torch.rand(1030, 2), torch.arange(1030)
    data = ImageSet.from_dataset(torch.utils.data.TensorDataset(x, y))
    assert torch.equal(data.images, x) and torch.equal(data.labels, y)
    with pytest.raises(TypeError, match="pair of an image and its label"):
        ImageSet.from_dataset(torch.utils.data.TensorDataset(x))
    with pytest.raises(ValueError, match="empty"):
        ImageSet.from_dataset(torch.utils.data.TensorDataset(x[:0], y[:0]))
