"""Why samples could not be batched: the field, what differs, and in which samples.

An explained error has the type that torch raised and starts with torch's words, for programs that catch it.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

#: The way from a sample to a field, in steps such as (ITEM, "image") or (ATTRIBUTE, "label").
Path = tuple[tuple[str, Any], ...]
ITEM, ATTRIBUTE = "[{!r}]", ".{}"

_PAD = "Give every sample the same size there (pad, crop or resize), or pass a collate_fn that pads."
_ALIKE = "Give every sample the same structure, or pass a collate_fn of your own."
_SKIP = (
    "Return a sample for every index, or leave such samples out with\n"
    "      collate_fn=lambda samples: torchferry.collate([s for s in samples if s is not None])"
)


class Refusal(Exception):
    """Carries an error from the field that caused it up to where the samples' indices are known.

    With no `values`, the error is passed on as it is.
    """

    def __init__(self, error: Exception, path: Path, values: Sequence[Any] | None) -> None:
        self.error, self.path, self.values = error, path, values

    def explained(self, indices: Sequence[Any] | None) -> Exception:
        kind = type(self.error)
        if self.values is None or kind.__module__ != "builtins" or len(self.error.args) != 1:
            return self.error
        message = f"{self.error}\n\n  {_detail(self.path, self.values, indices)}"
        return kind(_Verbatim(message) if kind is KeyError else message).with_traceback(self.error.__traceback__)


def _detail(path: Path, values: Sequence[Any], indices: Sequence[Any] | None) -> str:
    def name(position: int) -> str:
        if indices is None or len(indices) != len(values):  # __getitems__ may return any number of samples.
            return f"sample {position} of the batch"
        index = indices[position]
        return f"dataset[{index.tolist() if isinstance(index, torch.Tensor | np.generic) else index!r}]"

    field = "sample" + "".join(step.format(key) for step, key in path)
    for position, value in enumerate(values):
        if value is None:
            return f"{name(position)} is None, while other samples of its batch are not.\n  {_SKIP}"
    for position, other in enumerate(values):
        for within, mine, theirs, remedy in _differences(values[0], other):
            return f"{field}{within} {mine} in {name(0)}, but {theirs} in {name(position)}.\n  {remedy}"
    return f"This is about {field}, in the batch that starts with {name(0)}."


class _Verbatim(str):
    """A KeyError prints the repr of its message, which would put it all on one line."""

    def __repr__(self) -> str:
        return str(self)


def is_graph(value: object) -> bool:
    """Whether this is a PyG graph, without importing PyG."""
    module = sys.modules.get("torch_geometric.data.data")
    return module is not None and isinstance(value, module.BaseData)


def _differences(first: Any, other: Any) -> Iterator[tuple[str, str, str, str]]:
    """Yield (path below the field, what the first value has, what the other has, remedy)."""
    arrays = torch.Tensor | np.ndarray
    if isinstance(first, arrays) and isinstance(other, arrays):
        if not getattr(first, "is_nested", False) and not getattr(other, "is_nested", False):
            yield from _shape_difference("", first, other, lambda value: list(value.shape))
    elif isinstance(first, Mapping) and isinstance(other, Mapping):
        yield from (("", f"has the key {key!r}", "lacks it", _ALIKE) for key in first if key not in other)
    elif isinstance(first, list | tuple) and isinstance(other, list | tuple):
        if len(first) != len(other):
            yield "", f"has length {len(first)}", f"length {len(other)}", _PAD
    elif is_graph(first) and type(other) is type(first):
        yield from _graph_differences(first, other)
    elif type(first) is not type(other) and not (isinstance(first, int | float) and isinstance(other, int | float)):
        yield "", f"is of type {type(first).__name__}", type(other).__name__, _ALIKE


def _shape_difference(
    within: str, first: Any, other: Any, must_agree: Callable[[Any], list[int]]
) -> Iterator[tuple[str, str, str, str]]:
    if must_agree(first) != must_agree(other):
        yield within, f"has shape {list(first.shape)}", f"shape {list(other.shape)}", _PAD


def _graph_differences(first: Any, other: Any) -> Iterator[tuple[str, str, str, str]]:
    others = {store._key: store for store in other.stores}
    for store in first.stores:
        within = "" if store._key is None else f"[{store._key!r}]"
        for key, mine in store.items():
            theirs = others.get(store._key, {}).get(key)
            if theirs is None:
                yield within, f"has the attribute {key!r}", "lacks it", _ALIKE
            elif isinstance(mine, torch.Tensor) and isinstance(theirs, torch.Tensor):
                joined = first.__cat_dim__(key, mine, store)

                def other_sizes(value: torch.Tensor, joined: Any = joined) -> list[int]:
                    return [size for axis, size in enumerate(value.shape) if joined not in (axis, axis - value.ndim)]

                if mine.layout is torch.strided:
                    yield from _shape_difference(f"{within}.{key}", mine, theirs, other_sizes)
