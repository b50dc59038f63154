"""Rows of an array column, stacked or concatenated in one copy from the mapping to the batch."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchferry._collate.stacking import new_batch, tensor_dtype
from torchferry._datasets.packed.buffers import Rows
from torchferry._datasets.packed.columns import ArrayColumn


class NotAlike(Exception):
    """These rows cannot be batched at once, and have to be read one by one."""


def stack(column: ArrayColumn, rows: Rows) -> torch.Tensor:
    shape = _common_shape(column, rows, None)
    batch, items = new_batch([len(rows), *shape], column.dtype), math.prod(shape)
    if items and column.is_ragged:
        piece = _piece(column, 0)
        counts = np.full(len(rows), items // piece)
        column.values.copy_runs(piece, _starts(column, rows, piece), counts, _bits(batch, column))
    elif items:
        column.values.copy_pieces(items, rows, _bits(batch, column))
    return batch


def concatenate(column: ArrayColumn, rows: Rows, axis: int) -> tuple[torch.Tensor, Rows]:
    """Return the rows joined along an axis, and the bounds of each along it."""
    shape, sizes = _common_shape(column, rows, axis), column.sizes(rows, axis)
    bounds = np.zeros(len(rows) + 1, np.int64)
    shape[axis] = int(sizes.cumsum(out=bounds[1:])[-1])
    batch = new_batch(shape, column.dtype)
    if 0 in shape:
        return batch, bounds
    runs = math.prod(shape[:axis])
    if runs == 1 and not column.is_ragged:
        column.values.copy_pieces(math.prod(column.shape), rows, _bits(batch, column))
        return batch, bounds
    piece = _piece(column, axis + 1)
    starts, counts = _starts(column, rows, piece), sizes * (math.prod(shape[axis + 1 :]) // piece)
    if runs > 1:  # A row has a run for each index before the axis. All rows' first runs come first, and so on.
        starts = (starts + np.arange(runs)[:, None] * counts).ravel()
        counts = counts[None].repeat(runs, axis=0).ravel()
    column.values.copy_runs(piece, starts, counts, _bits(batch, column))
    return batch, bounds


def _common_shape(column: ArrayColumn, rows: Rows, free_axis: int | None) -> list[int]:
    shape = column.shape.copy()
    for axis, size in enumerate(shape):
        if size is None and axis != free_axis:
            sizes = column.sizes(rows, axis)
            if (sizes != sizes[0]).any():
                raise NotAlike
            shape[axis] = int(sizes[0])
    return shape


def _piece(column: ArrayColumn, first_axis: int) -> int:
    """Return how many items lie together in every row of the column: those of its last axes that never vary."""
    return math.prod(itertools.takewhile(bool, reversed(column.shape[first_axis:])))


def _starts(column: ArrayColumn, rows: Rows, piece: int) -> Rows:
    if column.is_ragged:
        return column.offsets.take(rows) // (piece * column.carrier.itemsize)
    return rows * int(math.prod(column.shape) // piece)


def _bits(batch: torch.Tensor, column: ArrayColumn) -> NDArray[Any]:
    carrier = tensor_dtype(column.carrier)
    return (batch if carrier is batch.dtype else batch.view(carrier)).numpy()
