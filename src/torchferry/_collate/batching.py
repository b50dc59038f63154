"""Samples to a batch: what torch's default_collate gives wherever that works, and more where it does not.

Torch's rules are tried first and in torch's order, so the extensions only ever replace an error.
"""

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from torchferry._collate.refusals import ATTRIBUTE, ITEM, Path, Refusal, is_graph
from torchferry._collate.stacking import stack_arrays, stack_tensors
from torchferry._torch_private.collation import ARRAY_RULE, STOCK_RULES, TENSOR_RULE, current_rules

_NUMERIC_KINDS = "biufc"


def collate(samples: Sequence[Any]) -> Any:
    """Merge samples into a batch, as torch's `default_collate` does.

    Beyond it, PyG graphs become a `Batch` at any depth, and a dataclass becomes one whose fields are batched.
    A field that holds any other object, or None in some samples, becomes a list.
    """
    return collate_indexed(samples, None)


def collate_indexed(samples: Sequence[Any], indices: Sequence[Any] | None) -> Any:
    """Collate, naming the samples in errors by their dataset indices where these are known."""
    try:
        samples[0]
    except IndexError:
        raise IndexError("list index out of range: there is nothing to collate, as the batch has no samples") from None
    try:
        return collate_field(samples, ())
    except Refusal as refusal:
        error = refusal.explained(indices)
    raise error


def collate_field(values: Sequence[Any], path: Path) -> Any:
    """Collate what the samples hold at one path. Raises Refusal where they do not fit together."""
    first = values[0]
    registered = _registered_for(first)
    try:
        if registered is None:
            return _collate_unregistered(values, path)
        if registered is TENSOR_RULE and first.layout is torch.strided and not first.is_nested:
            return stack_tensors(values)
        if registered is ARRAY_RULE:
            return _collate_arrays(values, path)
        return registered(values, collate_fn_map=current_rules())
    except Refusal:
        raise
    except Exception as error:
        if any(value is None for value in values):  # Only looked for now, so that other batches do not pay.
            return _with_gaps(values, path)
        if registered is not None and registered not in STOCK_RULES.values():
            raise Refusal(error, path, None) from None  # The user's own function speaks for itself.
        raise Refusal(error, path, values) from None


def uses_stock_rules() -> bool:
    """Whether the program has left torch's table of collate functions as it was."""
    rules = current_rules()
    return rules.keys() <= STOCK_RULES.keys() and all(rules[kind] is STOCK_RULES[kind] for kind in rules)


def _registered_for(value: Any) -> Callable[..., Any] | None:
    rules = current_rules()
    if (exact := rules.get(type(value))) is not None:
        return exact
    for kind, function in rules.items():
        if isinstance(value, kind):
            return function
    return None


def _collate_arrays(arrays: Sequence[Any], path: Path) -> Any:
    if arrays[0].dtype.kind not in _NUMERIC_KINDS:
        return list(arrays)
    is_stacked = current_rules().get(torch.Tensor) is TENSOR_RULE
    if is_stacked and (batch := stack_arrays(arrays)) is not None:
        return batch
    return collate_field([torch.as_tensor(array) for array in arrays], path)


def _collate_unregistered(values: Sequence[Any], path: Path) -> Any:
    first = values[0]
    if type(first) is dict or isinstance(first, Mapping):
        fields = {key: collate_field([value[key] for value in values], (*path, (ITEM, key))) for key in first}
        return fields if type(first) is dict else _mapping_like(first, fields)
    if isinstance(first, tuple) and hasattr(first, "_fields"):
        columns = zip(first._fields, *values, strict=False)
        return type(first)(*(collate_field(column[1:], (*path, (ATTRIBUTE, column[0]))) for column in columns))
    if isinstance(first, Sequence):
        if len(set(map(len, values))) > 1:
            raise RuntimeError("each element in list of batch should be of equal size")
        items = [collate_field(column, (*path, (ITEM, at))) for at, column in enumerate(zip(*values, strict=False))]
        return items if type(first) is list or isinstance(first, tuple) else _sequence_like(first, items)
    if is_graph(first):
        from torch_geometric.data import Batch

        return Batch.from_data_list(list(values))
    if dataclasses.is_dataclass(type(first)):
        return _collate_dataclasses(values, path)
    return _with_gaps(values, path) if any(value is None for value in values) else list(values)


#: Torch 2.2 makes a batch's container by calling its class, and later releases copy the first sample's.
_COPIES_CONTAINERS = type(default_collate([collections.defaultdict(list)])) is collections.defaultdict


def _mapping_like(model: Any, fields: dict[Any, Any]) -> Any:
    try:
        if not (_COPIES_CONTAINERS and isinstance(model, MutableMapping)):
            return type(model)(fields)
        batch = copy.copy(model)  # Keeps what else the mapping carries, such as a default factory.
        batch.update(fields)
    except TypeError:
        return fields
    return batch


def _sequence_like(model: Any, items: list[Any]) -> Any:
    try:
        if not (_COPIES_CONTAINERS and isinstance(model, MutableSequence)):
            return type(model)(items)
        batch = copy.copy(model)
        for at, item in enumerate(items):
            batch[at] = item
    except TypeError:
        return items
    return batch


def _collate_dataclasses(values: Sequence[Any], path: Path) -> Any:
    first = values[0]
    cls = type(first)
    if any(type(value) is not cls for value in values):
        raise TypeError("dataclass samples must all be of one class to be batched")
    # What __post_init__ added is batched too. What a cached_property left is not, as only some samples may have it.
    names = dict.fromkeys([*(field.name for field in dataclasses.fields(cls)), *getattr(first, "__dict__", ())])
    kept = [
        name
        for name in names
        if hasattr(first, name) and not isinstance(getattr(cls, name, None), functools.cached_property)
    ]
    columns = (collate_field([getattr(value, name) for value in values], (*path, (ATTRIBUTE, name))) for name in kept)
    return new_dataclass(cls, zip(kept, columns, strict=True))


def new_dataclass(cls: type, attributes: Iterable[tuple[str, Any]]) -> Any:
    """Build one without __init__ or __post_init__, which have already run once and expect a single sample."""
    instance: Any = object.__new__(cls)
    for name, value in attributes:
        object.__setattr__(instance, name, value)
    return instance


def _with_gaps(values: Sequence[Any], path: Path) -> list[Any]:
    # Torch lets None through among strings. Among other samples, a loop would unpack the list as if it were fields.
    if not path and not all(value is None or isinstance(value, str | bytes) for value in values):
        error = TypeError(
            "default_collate: batch must contain tensors, numpy arrays, numbers, dicts or lists; "
            "found <class 'NoneType'>"
        )
        raise Refusal(error, path, values)
    return list(values)
