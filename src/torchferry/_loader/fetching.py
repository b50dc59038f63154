"""Indices to samples, and samples to a batch. The same code runs in a worker and in the training process."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import default_collate

from torchferry import _torch_private as private
from torchferry._collate.batching import collate, collate_indexed
from torchferry._collate.gathering import batch_gatherer


class EndOfStream(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What a worker needs of a loader. It travels in one pickle, so that its parts share their globals."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    is_stream: bool
    is_batched: bool
    drop_last: bool
    #: False when the samples go back as they are, to be collated in the training process.
    collates: bool = True

    @classmethod
    def of(cls, loader: Any) -> "Recipe":
        return cls(
            loader.dataset,
            loader.collate_fn,
            loader.worker_init_fn,
            private.is_stream(loader),
            private.is_batched(loader),
            loader.drop_last,
        )

    @property
    def roots(self) -> dict[str, Any]:
        return {"dataset": self.dataset, "collate_fn": self.collate_fn, "worker_init_fn": self.worker_init_fn}

    @property
    def has_default_collate(self) -> bool:
        return self.is_batched and (self.collate_fn is default_collate or self.collate_fn is collate)

    def collate(self, samples: Any, indices: Any) -> Any:
        if self.has_default_collate:
            return collate_indexed(samples, None if self.is_stream else indices)
        return self.collate_fn(samples)


class Fetcher:
    """One epoch of one reader."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._stream: Iterator[Any] | None = iter(recipe.dataset) if recipe.is_stream else None
        gathers = recipe.has_default_collate and recipe.collates and not recipe.is_stream
        self._gather = batch_gatherer(recipe.dataset) if gathers else None

    def fetch(self, indices: Any) -> Any:
        recipe, dataset = self._recipe, self._recipe.dataset
        if recipe.is_stream:
            return self._read(indices)
        if self._gather:
            return self._gather(indices)
        if not recipe.is_batched:
            return dataset[indices]
        if getattr(dataset, "__getitems__", None):
            return dataset.__getitems__(indices)
        return [dataset[index] for index in indices]

    def _read(self, indices: Any) -> Any:
        wanted = len(indices) if self._recipe.is_batched else 1
        samples = list(itertools.islice(_Steps(self._stream), wanted)) if self._stream is not None else []
        if len(samples) < wanted:
            self._stream = None  # Some iterators start again when they are asked past their end.
            if not samples or self._recipe.drop_last:
                raise EndOfStream
        return samples if self._recipe.is_batched else samples[0]

    def collate(self, samples: Any, indices: Any) -> Any:
        return samples if self._gather or not self._recipe.collates else self._recipe.collate(samples, indices)


class _Steps:
    """Iterates without calling the iterator's own __iter__, which in many datasets starts over."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Iterator[Any]:
        return self._iterator
