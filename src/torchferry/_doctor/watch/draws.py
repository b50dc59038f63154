"""Follow the generators that a worker finds on its dataset, by reading their states. Nothing is drawn."""

import random
from typing import Any

import numpy as np
import torch

from torchferry._doctor.records import Draws
from torchferry._doctor.watch.digests import digest
from torchferry._loader.reading.generators import find_generators
from torchferry._loader.reading.recipe import Recipe


def _read(generator: Any) -> tuple[int, int]:
    """Digests of the whole state, and of the part that drawing changes seldom or never but seeding does."""
    if isinstance(generator, torch.Generator):
        return digest(generator.get_state()), digest(generator.initial_seed())
    if isinstance(generator, random.Random):
        words = np.array(generator.getstate()[1])
        return digest(words), digest(words[:-1])
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    inner = state["state"]
    return digest(state), digest(inner.get("inc", inner.get("key", inner)))


class DrawWatch:
    def __init__(self, recipe: Recipe) -> None:
        self._generators = dict(find_generators(recipe.dataset) + find_generators(recipe.collate_fn, "collate_fn"))
        self.draws = {path: Draws(_read(generator)[0]) for path, generator in self._generators.items()}

    def look(self) -> None:
        for path, generator in self._generators.items():
            state, mark = _read(generator)
            if state != self.draws[path].first_state:
                self.draws[path].marks.add(mark)
