"""Whole batches from datasets that can cut them faster than sample by sample.

A dataset offers this with a method `_batch_gatherer()`. It returns None, or a function of (its own indices, the
indices to name in errors) that gives what `collate` would give for those samples.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

Gather = Callable[[Sequence[int], Sequence[int]], Any]


def batch_gatherer(dataset: object) -> Callable[[Sequence[int]], Any] | None:
    """Return a function from a batch's indices to the finished batch, or None if the dataset offers none."""
    subsets = []
    while type(dataset) is Subset:  # A subclass may change the samples.
        subsets.append(dataset)
        dataset = dataset.dataset
    # Asked of the class: a wrapper that forwards attributes to the dataset inside it must not be bypassed.
    offer = getattr(type(dataset), "_batch_gatherer", None)
    gather: Gather | None = offer(dataset) if offer else None
    if gather is None:
        return None

    def gather_batch(indices: Sequence[int]) -> Any:
        inner = indices
        for subset in subsets:
            inner = _pick(subset.indices, inner)
        return gather(inner, indices)

    return gather_batch


def _pick(table: Any, indices: Sequence[int]) -> Sequence[int]:
    if isinstance(table, torch.Tensor | np.ndarray) and isinstance(indices, list):
        picked: list[int] = table[indices].tolist()
        return picked
    return list(map(table.__getitem__, indices))
