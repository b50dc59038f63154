"""Indices to samples, and samples to a batch. The same code runs in a worker and in the training process."""

from typing import Any

from torchferry._collate.gathering import batch_gatherer
from torchferry._loader.protocol import Begin, Notes, Role
from torchferry._loader.reading import generators
from torchferry._loader.reading.recipe import Recipe
from torchferry._loader.reading.streams import Place, PlainStream, Stream


class Fetcher:
    """One epoch of one reader."""

    def __init__(self, recipe: Recipe, begin: Begin | None, place: Place | None = None) -> None:
        """Without `begin`, a stream is read with no notes, as torch reads it."""
        self._recipe = recipe
        self.stream: PlainStream | None = None
        if recipe.is_stream:
            self.stream = Stream(recipe, begin, place) if begin else PlainStream(recipe)
        elif begin and begin.reseed:
            generators.seed_all(
                recipe.stored_generators(), begin.seed, begin.epoch, begin.rank, place[0] if place else 0
            )
        gathers = recipe.has_default_collate and recipe.collates and not recipe.is_stream
        self._gather = batch_gatherer(recipe.dataset) if gathers else None

    def fetch(self, indices: Any) -> Any:
        dataset = self._recipe.dataset
        if self.stream:
            return self.stream.read(len(indices) if self._recipe.is_batched else 1)
        if self._gather:
            return self._gather(indices)
        if not self._recipe.is_batched:
            return dataset[indices]
        if getattr(dataset, "__getitems__", None):
            return dataset.__getitems__(indices)
        return [dataset[index] for index in indices]

    def assume(self, role: Role) -> None:
        if isinstance(self.stream, Stream):
            self.stream.assume(role)

    def notes(self) -> Notes | None:
        return self.stream.notes() if isinstance(self.stream, Stream) else None

    def collate(self, samples: Any, indices: Any) -> Any:
        return samples if self._gather or not self._recipe.collates else self._recipe.collate(samples, indices)
