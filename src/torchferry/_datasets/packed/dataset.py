"""The public face of packed samples."""

import contextlib
import operator
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from torchferry._collate.batching import collate_indexed, uses_stock_rules
from torchferry._collate.gathering import Gather
from torchferry._collate.refusals import Refusal
from torchferry._datasets.packed.buffers import Rows
from torchferry._datasets.packed.gather import Gatherer
from torchferry._datasets.packed.image import Image
from torchferry._datasets.packed.store import Store
from torchferry._datasets.packed.writers import pack
from torchferry._datasets.selection import Selection

_Self = TypeVar("_Self", bound="PackedDataset")

# How many samples stand for a store whose bytes cannot. They are read once for each loader.
_PROBES = 8


class PackedDataset(Selection):
    """Samples stored by column, in one mapping that all workers and ranks on a machine share.

    `samples` is any iterable or map-style dataset. It is read once, and may be larger than memory. `dataset[i]` is a
    fresh copy of the sample that went in, and `dataset[a:b]` is a view of some of them.
    """

    def __init__(self, samples: Iterable[Any] | Dataset[Any]) -> None:
        self._store = _packed(*_each_sample(samples))
        self._positions = range(self._store.image.header.length)

    @classmethod
    def open(cls: type[_Self], path: str | os.PathLike[str], allow_pickle: bool = False) -> _Self:
        """Map a file that `save` wrote, at once whatever its size.

        The file can run no code and import no module, so import the samples' own classes first. Pass
        `allow_pickle=True`, for a file that you trust, if it holds objects that only pickle can store.
        """
        dataset = object.__new__(cls)
        dataset._store = Store(Image.open(os.fsdecode(path)), None, allow_pickle)
        dataset._positions = range(dataset._store.image.header.length)
        return dataset

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the samples to one safetensors file. If that fails, an earlier file of that name is left whole."""
        store, target = self._store, os.fsdecode(path)
        if self._positions != range(store.image.header.length):
            store = _packed(map(self._read, self._positions), len(self._positions))
        store.image.save(target)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} samples>"

    def _read(self, position: int) -> Any:
        return self._store.read(position)

    def _content_mark(self) -> object:
        if self._store.has_stable_bytes:
            return self._store.image.header.fingerprint
        shown = self._positions
        return [self._read(position) for position in (*shown[:: len(shown) // _PROBES + 1], *shown[-1:])]

    def _batch_gatherer(self) -> Gather | None:
        is_overridden = type(self).__getitem__ is not Selection.__getitem__ or getattr(self, "__getitems__", None)
        if is_overridden or not uses_stock_rules() or not torch.empty(0).is_cpu:
            return None
        gatherer = Gatherer()

        def gather(indices: Sequence[int], named: Sequence[int]) -> Any:
            if (rows := self._rows(indices)) is None:
                return collate_indexed([self[index] for index in indices], named)
            self._store.image.check_unchanged()
            try:
                return gatherer.gather(self._store.root, rows, ())
            except Refusal as refusal:
                error = refusal.explained(named)
            raise error

        return gather

    def _rows(self, indices: Sequence[int]) -> Rows | None:
        """Return the positions of these indices, or None unless they are all plain and in range."""
        length = len(self._positions)
        try:
            picked = np.asarray(indices)
        except (TypeError, ValueError):
            return None
        if picked.ndim != 1 or picked.dtype.kind not in "iu" or not len(picked):
            return None
        if picked.min() < -length or picked.max() >= length:
            return None
        return picked.astype(np.int64) % length * self._positions.step + self._positions.start


def _packed(samples: Iterable[Any], total: int | None) -> Store:
    with _showing_progress(samples, total) as counted:
        fd, classes = pack(counted)
    image = Image(fd)
    image.touch_pages()
    return Store(image, classes, allow_pickle=True)


def _each_sample(samples: Any) -> tuple[Iterable[Any], int | None]:
    """Return the samples as an iterable, and their number if it is known."""
    if isinstance(samples, str | bytes | os.PathLike):
        raise TypeError("PackedDataset takes samples, not a path. To read a saved one, use PackedDataset.open(path).")
    is_table = hasattr(samples, "iloc") and hasattr(samples, "columns")
    if is_table or (isinstance(samples, Mapping) and not all(index in samples for index in range(len(samples)))):
        raise TypeError(
            f"iterating over this {type(samples).__name__} gives its keys, not samples. Pass the samples themselves: "
            "mapping.values(), zip(*columns.values()) or frame.to_dict('records')."
        )
    is_indexed = isinstance(samples, Dataset | Mapping) or not isinstance(samples, Iterable)
    if is_indexed and isinstance(samples, Sized) and hasattr(samples, "__getitem__"):
        if not isinstance(samples, IterableDataset):  # By index, as a loader reads it: it may never raise IndexError.
            return map(samples.__getitem__, range(len(samples))), len(samples)
    elif not isinstance(samples, Iterable):
        raise TypeError(
            f"PackedDataset takes an iterable, or a dataset with __len__ and __getitem__, not {type(samples).__name__}."
        )
    return samples, operator.length_hint(samples) or None


@contextlib.contextmanager
def _showing_progress(samples: Iterable[Any], total: int | None) -> Iterator[Iterable[Any]]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield samples
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("Packing samples", total=total)

        def counted() -> Iterator[Any]:
            for sample in samples:
                yield sample
                progress.advance(task)

        yield counted()
