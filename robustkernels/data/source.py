"""One way to read every kind of labelled data."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
)

from robustkernels._utils.checks import check_counts
from robustkernels._utils.seeds import seeded
from robustkernels.data.classes import (
    are_in_place,
    as_names,
    check_sorted_order_is_clear,
    class_names_of,
    goes_on_with,
    labels_of,
    listed,
    preprocessing_of,
)
from robustkernels.data.conversion import LABEL_KEYS, Batch, as_batch, as_inputs, collate, unpack
from robustkernels.data.fingerprint import digest, fingerprint_of_batches, fingerprint_of_samples
from robustkernels.data.image_folder import ImageFolder
from robustkernels.data.image_set import ImageSet, Splits, split_indices

_MOST_WORKERS = 8
_PLAIN_SAMPLERS = (SequentialSampler, RandomSampler, SubsetRandomSampler, DistributedSampler)


class DataSource:
    """Labelled data of any kind, read as ``(x, y)`` batches of tensors.

    Args:
        data: ``(inputs, labels)`` as tensors or arrays, or a dict of the two; a ``Dataset``, or
            anything else whose samples can be indexed; a ``DataLoader``, or another list or
            iterable of batches; or a ``DataSource``.
        dtype: what NumPy inputs become; by default, torch's default dtype.

    Attributes:
        data: what was given, with tensors and arrays as an ``ImageSet``.
        is_indexed: whether samples can be picked, by ``take``, ``subset`` and ``split``.
        class_names: the name of each label, or None.
        preprocessing: how image files became inputs, as JSON, or None.
    """

    def __init__(self, data: "Data", dtype: torch.dtype | None = None) -> None:
        self.dtype: torch.dtype | None = dtype
        if isinstance(data, DataSource):
            vars(self).update(vars(data), dtype=dtype or data.dtype)
            return
        self.data: Any = _checked(data, dtype)
        self.is_indexed = _is_indexed(self.data)
        self.class_names = _class_names(_origin(self.data))
        self.preprocessing = preprocessing_of(_origin(self.data))
        self._labels: Tensor | None = None  # What each of the data's own labels becomes.

    @property
    def length(self) -> int | None:
        """The number of samples, if it is known without reading them."""
        data = self.data
        if isinstance(data, DataLoader):
            plain = type(data.batch_sampler) is BatchSampler and not data.drop_last
            data = data.sampler if plain and not isinstance(data.dataset, IterableDataset) else None
        elif not self.is_indexed and not isinstance(data, IterableDataset):
            is_list = isinstance(data, list | tuple)
            return sum(len(unpack(batch)[0]) for batch in data) if is_list else None
        return len(data) if isinstance(data, Sized) else None

    @property
    def is_repeatable(self) -> bool:
        """False for an iterator, such as a generator, which one pass uses up."""
        return not isinstance(self.data, Iterator) or isinstance(self.data, Dataset)

    def batches(self, size: int, workers: int = 0, pin_memory: bool = False) -> Iterator[Batch]:
        """The samples in order, on their own device. Torch's global generator does not move.

        Args:
            size: of every batch but the last, whatever a loader's own batches are.
            workers: processes that load indexed data which is not in memory.
            pin_memory: whether such data is loaded into page-locked memory.
        """
        check_counts("data", 1, batch_size=size)
        if isinstance(self.data, ImageSet):
            starts = range(0, len(self.data), size)
            return (self._relabelled(self.data[start : start + size]) for start in starts)
        if not self.is_indexed:
            return _with_own_generator(_recut(self.own_batches(size), size))
        rows = range(len(self.data))
        cuts = [rows[start : start + size] for start in rows[::size]]
        return _with_own_generator(self.take(cuts, workers, pin_memory))

    def batches_in_memory(self, size: int) -> Iterator[Batch]:
        """All samples that are held as tensors, and none of data that is made as it is read.

        Args:
            size: of the batches, unless the data is a list of batches.
        """
        data: Any = self.data
        if type(self.data) is DataLoader and data.collate_fn is default_collate:
            sampler = getattr(data.batch_sampler, "sampler", None)
            if type(sampler) in _PLAIN_SAMPLERS and _is_indexed(data := data.dataset):
                every = range(len(getattr(sampler, "data_source", data)))
                data = Subset(data, getattr(sampler, "indices", every))
                yield from self._with(data=data, is_indexed=True).batches_in_memory(size)
        elif isinstance(data, list | tuple) and not self.is_indexed:
            yield from self.own_batches(size)
        elif self.is_indexed and all(
            isinstance(part, ImageSet) or type(part) is TensorDataset for part in _parts(data)
        ):
            yield from self.batches(size)

    def loading_for(
        self, device: torch.device | None, workers: int | None = None
    ) -> tuple[int, bool]:
        """The ``workers`` and ``pin_memory`` that keep a device fed with image files.

        Args:
            device: where the batches will go.
            workers: the caller's choice, if any.
        """
        origin = self.data
        while isinstance(origin, Subset):
            origin = origin.dataset
        # Other data sets may hold what a worker cannot share, such as tensors on a GPU.
        decodes_files = isinstance(origin, ImageFolder) or hasattr(origin, "loader")
        pins = decodes_files and device is not None and device.type == "cuda"
        if workers is None:
            workers = min(_MOST_WORKERS, (os.cpu_count() or 1) // 2) if pins else 0
        check_counts("data", 0, workers=workers)
        return workers, pins

    def take(
        self, rows: Iterable[Sequence[int] | Tensor], workers: int = 0, pin_memory: bool = False
    ) -> Iterator[Batch]:
        """Batches of indexed data. Random transforms draw from the global generators.

        Args:
            rows: the indices of each batch.
            workers: processes that load data which is not in memory.
            pin_memory: whether such data is loaded into page-locked memory.
        """
        if isinstance(self.data, ImageSet):
            yield from (self.data[torch.as_tensor(batch, dtype=torch.long)] for batch in rows)
            return
        loader = DataLoader(
            self.data,
            batch_sampler=[torch.as_tensor(batch).tolist() for batch in rows],
            num_workers=workers,
            collate_fn=partial(collate, dtype=self.dtype),
            pin_memory=pin_memory,
        )
        yield from map(self._relabelled, loader)

    def own_batches(self, size: int) -> Iterator[Batch]:
        """The batches of data that is not indexed. Shuffling draws from the global generators.

        Args:
            size: of the batches of an ``IterableDataset`` of samples, which has none of its own.
        """
        return map(self._relabelled, _own_batches(self.data, size, self.dtype))

    def matched_to(self, model: object, outputs: int | Callable[[Tensor], int]) -> "DataSource":
        """The data as a model knows it: with its labels, and files read as in its training.

        Args:
            model: has ``class_names`` and ``preprocessing`` after ``fit`` or a checkpoint.
            outputs: its number of classes, or a function that finds it from a batch of inputs. The
                function is called only if the data's class names are not the model's.
        """
        source, names, trained = self, class_names_of(model), preprocessing_of(model)
        origin = _origin(self.data)
        if trained and {"size", "shape"} <= set(self.preprocessing or ()):
            if isinstance(self.data, ImageFolder):
                source = self._with(data=self.data.read_as(trained))
                source.preprocessing = source.data.preprocessing
            _check_read_alike(source.preprocessing, trained)
        has_given_order = getattr(origin, "has_given_order", None)  # None unless from a folder.
        if has_given_order or source.class_names in (None, names):
            return source
        if names is None and has_given_order is None:
            return source
        if callable(outputs):
            outputs = outputs(next(source.batches(2))[0])
        if names is None or len(names) > outputs:  # The second, once its last layer is replaced.
            if has_given_order is False:
                check_sorted_order_is_clear(origin.class_names, outputs)
            return source
        return source.with_classes(names)

    def to_train(self, model: object, outputs: Callable[[Tensor], int]) -> "DataSource":
        """The data with a model's labels if its classes are the model's, and else as it is.

        Args:
            model: has ``class_names`` after ``fit`` or a checkpoint.
            outputs: finds the model's number of classes from a batch of inputs.
        """
        own, names = self.class_names, class_names_of(model)
        if not own or not names or own == names or self.length == 0:
            return self
        if getattr(_origin(self.data), "has_given_order", None):
            return self
        used, classes = [own[n] for n in self._used_labels()], outputs(next(self.batches(2))[0])
        return self.with_classes(names) if goes_on_with(used, names, classes) else self

    def with_classes(self, class_names: Sequence[str]) -> "DataSource":
        """Labels the samples by their classes' names. Data without names stays as it is.

        Args:
            class_names: the name of each new label.
        """
        own = self.class_names
        if own is None or own == list(class_names):
            return self
        used, labels = self._used_labels(), torch.full((len(own),), -1)
        labels[used] = torch.tensor(labels_of([own[n] for n in used], class_names))
        if isinstance(data := self.data, ImageSet):
            relabelled = labels.to(data.labels.device)[data.labels]
            data = ImageSet(data.images, relabelled, class_names, data.preprocessing)
            return DataSource(data, self.dtype)
        chained = labels if self._labels is None else labels[self._labels]
        return self._with(_labels=chained, class_names=list(class_names))

    def subset(self, rows: Sequence[int] | Tensor) -> "DataSource":
        """Some samples of indexed data.

        Args:
            rows: their indices.
        """
        if not self.is_indexed:
            raise ValueError("cannot pick samples out of a loader or a stream; pass its data set")
        index = torch.as_tensor(rows, dtype=torch.long)
        if isinstance(self.data, ImageSet):
            return self._with(data=self.data.subset(index))
        return self._with(data=Subset(self.data, index.tolist()))

    def split(self, held_out: int, *, seed: int = 0) -> tuple["DataSource", "DataSource"]:
        """The rest of indexed data, and some samples drawn at random.

        Args:
            held_out: how many to draw.
            seed: the same seed draws the same samples.
        """
        if not self.is_indexed:
            raise ValueError("cannot hold samples out of a loader or a stream; pass its data set")
        rest, drawn = split_indices(len(self.data), held_out, seed)
        return self.subset(rest), self.subset(drawn)

    def to(self, device: torch.device | str) -> "DataSource":
        """Moves data that is in memory. Other data stays, and its reader moves each batch.

        Args:
            device: where to.
        """
        return self._with(data=self.data.to(device)) if isinstance(self.data, ImageSet) else self

    def fingerprint(self) -> str:
        """A digest of the content, which shuffling and random augmentation leave unchanged.

        It covers all of tensors, arrays and image folders. Of other data it covers the arrays that
        the data set holds and a spread of samples; of an iterator, nothing.
        """
        content = self._fingerprint_of_content()
        return content if self._labels is None else digest([content, self._labels])

    def _with(self, **changes: Any) -> "DataSource":
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def _used_labels(self) -> list[int]:
        """Those that samples may have. An empty folder may have any name."""
        if isinstance(self.data, ImageSet):
            return self.data.labels.unique().tolist()
        parts = _parts(self.data)
        if self._labels is None and all(isinstance(part, ImageFolder) for part in parts):
            return sorted({label for part in parts for _, label in part.files})
        return list(range(len(self.class_names or ())))

    def _relabelled(self, batch: Batch) -> Batch:
        x, y = batch
        return x, y if self._labels is None else self._labels.to(y.device)[y]

    def _fingerprint_of_content(self) -> str:
        data = self.data
        if isinstance(data, DataLoader) and _is_map(data.dataset):
            rows = getattr(data.sampler, "indices", None)  # As in SubsetRandomSampler.
            samples = data.dataset if rows is None else Subset(data.dataset, rows)
            if data.batch_sampler is not None:
                return fingerprint_of_samples(samples, lambda s: as_batch(data.collate_fn(s)))
        if self.is_indexed:
            return fingerprint_of_samples(data, collate)
        if not self.is_repeatable:
            return "an iterator"
        return fingerprint_of_batches(partial(self.own_batches, 1), isinstance(data, list | tuple))


Data = DataSource | tuple[Any, Any] | Mapping[str, Any] | Dataset[Any] | Iterable[Any]


def _checked(data: Any, dtype: torch.dtype | None) -> Any:
    if isinstance(data, Splits) or (isinstance(data, Mapping) and {"train", "test"} <= set(data)):
        raise TypeError("data holds a training and a test set: pass data.train or data.test")
    starts_with_array = isinstance(data, tuple | list) and data and hasattr(data[0], "shape")
    if starts_with_array or isinstance(data, Mapping):
        if starts_with_array and len(data) > 3:
            raise TypeError("data is a list of inputs without labels: pass (inputs, labels)")
        return ImageSet(*as_batch(data, dtype))
    readable = isinstance(data, Iterable) or _is_map(data)
    if not readable or isinstance(data, str | bytes | Tensor | np.ndarray):
        raise TypeError(
            "data must be (inputs, labels), a Dataset, a DataLoader or an iterable of batches, "
            f"got {type(data).__name__}"
        )
    return data


def _is_map(data: Any) -> bool:
    can_index = hasattr(data, "__getitem__") and isinstance(data, Sized)
    return can_index and not isinstance(data, IterableDataset)


def _is_indexed(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and _is_sample(data[0], data)
    return _is_map(data)


def _is_sample(item: Any, data: Any) -> bool:
    """A batch has a label for each row. One row with one label is a sample only in a Dataset."""
    x, y = unpack(item)
    labels = np.shape(y)
    if not labels or not hasattr(x, "shape") or x.shape[:1] != labels[:1]:
        return len(labels) == 0 or labels == (1,)
    return labels == (1,) and isinstance(data, Dataset) and len(x.shape) == 3


def _parts(data: Any) -> list[Any]:
    """The data sets inside torch's wrappers."""
    if isinstance(data, ConcatDataset | ChainDataset) and isinstance(data.datasets, list | tuple):
        return [part for joined in data.datasets for part in _parts(joined)] or [data]
    return _parts(data.dataset) if isinstance(data, DataLoader | Subset) else [data]


def _origin(data: Any) -> Any:
    """The part whose class names hold for all of the data."""
    named = [(part, _class_names(part) or []) for part in _parts(data)]
    origin, names = max(named, key=lambda pair: len(pair[1]))
    for _, other in named:
        if other != names and not are_in_place(other, names):
            raise ValueError(
                f"the data joins sets that number their classes differently: {listed(names)}; and "
                f"{listed(other)}. Give each the same list as ImageFolder's classes=, in the "
                "order of the model's outputs"
            )
    return origin


def _class_names(data: Any) -> list[str] | None:
    if isinstance(columns := getattr(data, "features", None), Mapping):  # As in Hugging Face.
        labels = next((columns[key] for key in LABEL_KEYS if key in columns), None)
        return as_names(getattr(labels, "names", None))
    if getattr(data, "target_transform", None) is not None:  # The names are not its labels'.
        return None
    names = class_names_of(data) or as_names(getattr(data, "classes", None))
    if names and names[:2] == ["0 - zero", "1 - one"]:  # torchvision's MNIST.
        return [name[0] for name in names]
    return names


def _check_read_alike(used: Any, trained: Mapping[str, Any]) -> None:
    """Another size is the user's choice, and none at all an oversight."""
    shape = trained.get("shape", used["shape"])
    if used["size"] is None and used["shape"][1:] != shape[1:]:
        raise ValueError(
            f"the model was trained on images of shape {shape}, and these have {used['shape']}: "
            "give the size to read them at (--size, or size= of ImageFolder)"
        )


def _own_batches(data: Iterable[Any], size: int, dtype: torch.dtype | None) -> Iterator[Batch]:
    if isinstance(data, DataLoader):
        yield from _loader_batches(data, dtype)
        return
    samples = []
    for item in data:
        if not _is_sample(item, data):
            yield as_batch(item, dtype)
            continue
        samples.append(item)
        if len(samples) == size:
            yield collate(samples, dtype)
            samples = []
    if samples:
        yield collate(samples, dtype)


def _loader_batches(loader: DataLoader[Any], dtype: torch.dtype | None) -> Iterator[Batch]:
    """Its collation makes tensors of NumPy samples, which are still read as any array is."""
    has_arrays = cache(partial(_collates_arrays, loader))
    for x, y in (as_batch(batch, dtype) for batch in loader):
        is_other = x.dtype != (dtype or torch.get_default_dtype())
        yield as_inputs(x.numpy(), dtype) if is_other and x.is_cpu and has_arrays() else x, y


def _collates_arrays(loader: DataLoader[Any]) -> bool:
    if loader.collate_fn is not default_collate or not _is_map(loader.dataset):
        return False
    with seeded(0, torch.device("cpu")):
        return isinstance(unpack(loader.dataset[0])[0], np.ndarray)


def _recut(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    waiting: list[Batch] = []
    count = 0
    for x, y in batches:
        while count + len(y) >= size:
            room = size - count
            yield _joined([*waiting, (x[:room], y[:room])])
            x, y, waiting, count = x[room:], y[room:], [], 0
        if len(y):  # Copies, as a loader may write its next batch into the same memory.
            waiting.append((x.clone(), y.clone()))
            count += len(y)
    if waiting:
        yield _joined(waiting)


def _joined(batches: Sequence[Batch]) -> Batch:
    if len(shapes := {tuple(x.shape[1:]) for x, _ in batches}) > 1:
        raise ValueError(f"the samples differ in shape, such as {sorted(shapes)[:2]}: resize them")
    return torch.cat([x for x, _ in batches]), torch.cat([y for _, y in batches])


def _with_own_generator(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Loaders and transforms draw from a copy of torch's generator, which goes on between reads."""
    state = torch.get_rng_state()
    while True:
        with torch.random.fork_rng([]):
            torch.set_rng_state(state)
            batch, state = next(batches, None), torch.get_rng_state()
        if batch is None:
            return
        yield batch
