import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from robustkernels.data import DataSource, ImageSet, Splits, as_batch, as_inputs, as_labels

X, Y = torch.arange(40.0).view(10, 1, 2, 2) / 64, torch.arange(10)


class Columns:
    """Indexed like a Hugging Face data set, with a field that cannot be collated."""

    def __len__(self):
        return len(Y)

    def __getitem__(self, n):
        return {"image": X[n].tolist(), "label": int(Y[n]), "path": None}


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y[:, None], strict=True)


class Noisy(Dataset):
    def __init__(self, labels, noise):
        self.held, self.noise = labels, noise

    def __len__(self):
        return len(X)

    def __getitem__(self, n):
        return X[n] + self.noise(), self.held[n]


def in_one_buffer():
    x, y = X[:1].clone(), Y[:1].clone()
    return ((x.copy_(X[n]), y.copy_(Y[n])) for n in range(10))


KINDS = {
    "tensors": lambda: (X, Y),
    "arrays": lambda: [X.double().numpy(), Y.float().numpy()[:, None]],
    "dict": lambda: {"x": X.numpy(), "y": Y.tolist()},
    "image set": lambda: ImageSet(X, Y),
    "data set": lambda: TensorDataset(X, Y, Y),
    "columns": Columns,
    "samples": lambda: list(zip(X.double().numpy(), Y.tolist(), strict=True)),
    "stream": Stream,
    "loader": lambda: DataLoader(TensorDataset(X, Y[:, None]), 3),
    "dict loader": lambda: DataLoader([dict(pixel_values=X[n], labels=n) for n in range(10)], 7),
    "two batches": lambda: [(X[:9], Y[:9]), (X[9:], Y[9:])],
    "generator": in_one_buffer,
    "source": lambda: DataSource((X, Y)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_gives_the_same_batches_and_leaves_the_generator(kind):
    state, source = torch.get_rng_state(), DataSource(KINDS[kind]())
    assert source.fingerprint() == DataSource(KINDS[kind]()).fingerprint()
    xs, ys = zip(*source.batches(4), strict=True)
    assert [len(x) for x in xs] == [4, 4, 2]
    torch.testing.assert_close((torch.cat(xs), torch.cat(ys)), (X, Y), rtol=0, atol=0)
    assert source.length == (None if kind in ("stream", "generator") else 10)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kind", ["tensors", "data set", "columns", "samples"])
def test_indexed_kinds_are_split_alike(kind):
    rest, held_out = DataSource(KINDS[kind]()).split(3)
    expected = ImageSet(X, Y).split(3)[1].labels
    assert rest.length == 7
    assert torch.equal(next(held_out.take([[2, 0]]))[1], expected[[2, 0]])


@pytest.mark.parametrize("noise", [lambda: torch.rand(()), np.random.default_rng(0).random])
def test_a_fingerprint_follows_the_labels_and_not_the_augmentation(noise):
    def of(labels):
        return DataSource(DataLoader(Noisy(labels, noise), 3, shuffle=True)).fingerprint()

    assert of(Y) == of(Y) != of(Y.clamp(max=8))


def test_a_fingerprint_sees_one_changed_value():
    other = X.clone()
    other[-1, 0, 1, 1] = 0
    for make in (lambda x: (x, Y), lambda x: Subset(TensorDataset(x, Y), [9]), lambda x: [(x, Y)]):
        assert DataSource(make(X)).fingerprint() != DataSource(make(other)).fingerprint()


def test_arrays_of_any_layout_are_copied():
    array = np.arange(6, dtype=">f8").reshape(2, 3)[:, ::-1]
    array.flags.writeable = False
    assert as_inputs(array).tolist() == [[2, 1, 0], [5, 4, 3]]
    assert as_inputs(array).dtype == torch.float32
    assert as_inputs(np.uint8([[255, 51]]), torch.float64).tolist() == [[1, 0.2]]
    assert as_labels([True, False], 2).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: as_inputs(np.arange(3)), "x / 255"),
        (lambda: as_labels([0.5, 1], 2), r"For soft or one-hot labels, pass y\.argmax\(1\)"),
        (lambda: as_labels([float("inf"), 1], 2), "fractions or NaN"),
        (lambda: as_batch({"x": X, "label": Y, "target": Y}), "exactly one of label"),
        (lambda: DataSource(Splits(*ImageSet(X, Y).split(1))), r"pass data\.train"),
        (lambda: DataSource("mnist"), "got str"),
        (lambda: DataSource(X), "got Tensor"),
        (lambda: DataSource((X, Y)).batches(0), "batch_size"),
        (lambda: DataSource(Stream()).split(1), "a loader or a stream"),
    ],
)
def test_bad_data_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_joined_sets_keep_their_class_names_or_are_refused():
    first, both = ImageSet(X[:1], [0], ["Bee"]), ImageSet(X[:2], [0, 1], ["bee", "cow"])
    model = torch.nn.Identity()
    model.class_names = ["ant", "bee", "cow"]
    joined = DataLoader(Subset(first + (both + Subset(both, [1])), range(4)), 3)
    assert next(DataSource(joined).matched_to(model, 3).batches(9))[1].tolist() == [1, 1, 2, 2]
    with pytest.raises(ValueError, match="number their classes differently: bee, cow; and cow"):
        DataSource(both + ImageSet(X[:1], [0], ["cow"]))


def test_a_loader_over_arrays_reads_them_as_arrays_and_tensors_as_they_are():
    def read(rows):
        loader = DataLoader(list(zip(rows, Y.numpy(), strict=True)), 4)
        return next(DataSource(loader, torch.float32).batches(10))[0]

    torch.testing.assert_close(read(X.double().numpy()), X)
    torch.testing.assert_close(read((X * 64).byte().numpy()), X * 64 / 255)
    torch.testing.assert_close(read(X.double()), X.double())
