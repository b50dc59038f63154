"""Batches cut straight from the columns, equal to `collate` of the same samples.

Where the rows of one field are not alike, that field alone is read sample by sample and given to `collate`, which
also words the errors.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchferry._collate.batching import collate_field, new_dataclass
from torchferry._collate.refusals import ATTRIBUTE, ITEM, Path
from torchferry._datasets.packed import objects
from torchferry._datasets.packed.buffers import Rows
from torchferry._datasets.packed.columns import (
    ArrayColumn,
    Column,
    DictColumn,
    ListColumn,
    NumberColumn,
    ObjectColumn,
    TupleColumn,
)
from torchferry._datasets.packed.graph_gather import GraphGatherer
from torchferry._datasets.packed.joining import NotAlike, stack


class Gatherer:
    """Serves one epoch in one process."""

    def __init__(self) -> None:
        self._graphs: dict[ObjectColumn, GraphGatherer] = {}

    def gather(self, column: Column, rows: Rows, path: Path, container: type = list) -> Any:
        """`container` is what `collate` would have the values in, which is what a batch of strings is."""
        column, rows = column.narrow(rows)
        try:
            return self._at_once(column, rows, path)
        except NotAlike:
            pass
        return collate_field(container(column.read_rows(rows)), path)

    def _at_once(self, column: Column, rows: Rows, path: Path) -> Any:
        match column:
            case ArrayColumn() if column.dtype is not None:
                return stack(column, rows)
            case NumberColumn():
                return torch.from_numpy(column.values.take(rows))
            case DictColumn():
                return {key: self.gather(part, rows, (*path, (ITEM, key))) for key, part in column.columns.items()}
            case TupleColumn():
                return [self.gather(part, rows, (*path, (ITEM, at)), tuple) for at, part in enumerate(column.columns)]
            case ListColumn():
                return self._lists(column, rows, path)
            case ObjectColumn():
                return self._objects(column, rows, path)
        raise NotAlike

    def _lists(self, column: ListColumn, rows: Rows, path: Path) -> list[Any]:
        starts = column.offsets.take(rows)
        lengths = column.offsets.take(rows + 1) - starts
        if (lengths != lengths[0]).any():
            raise NotAlike
        if isinstance(column.items, NumberColumn):
            return list(map(torch.from_numpy, column.items.values.take(np.arange(lengths[0])[:, None] + starts)))
        return [self.gather(column.items, starts + at, (*path, (ITEM, at)), tuple) for at in range(lengths[0])]

    def _objects(self, column: ObjectColumn, rows: Rows, path: Path) -> Any:
        codec, cls = column.spec["codec"], column.cls
        if codec == objects.GRAPH:
            if column not in self._graphs:
                self._graphs[column] = GraphGatherer(column, rows)
            return self._graphs[column].gather(rows)
        state, rows = column.state.narrow(rows)
        if codec == objects.ORDERED_DICT and isinstance(state, DictColumn):
            return column.build(self._at_once(state, rows, path))
        if codec == objects.NAMEDTUPLE and isinstance(state, TupleColumn):
            parts = zip(cls._fields, state.columns, strict=True)
            return cls(*(self.gather(part, rows, (*path, (ATTRIBUTE, name)), tuple) for name, part in parts))
        is_plain_dataclass = codec == objects.DATACLASS and not issubclass(cls, Mapping | Sequence)
        if is_plain_dataclass and isinstance(state, DictColumn) and state.columns.keys() == set(column.spec["fields"]):
            fields = state.columns.items()
            return new_dataclass(
                cls, [(name, self.gather(part, rows, (*path, (ATTRIBUTE, name)))) for name, part in fields]
            )
        raise NotAlike
