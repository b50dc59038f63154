"""What lies behind a value, by a bounded walk that calls none of the user's code."""

import gc
import itertools
import types
from collections.abc import Iterator
from typing import Any

import torch

from torchferry._transfer.code.changes import is_users

#: How many objects are looked at behind one value.
_REACH = 2000
_ENDS = (types.ModuleType, types.FunctionType, type)


def _behind(value: Any) -> Iterator[Any]:
    pending, seen = [value], set()
    for obj in itertools.islice(pending, _REACH):
        if id(obj) in seen:
            continue
        seen.add(id(obj))
        yield obj
        cls, room = type(obj), _REACH - len(pending)
        if room > 0 and cls in (list, tuple, dict, set):
            pending += list(itertools.islice(obj.values() if cls is dict else obj, room))
        elif room > 0 and not issubclass(cls, _ENDS):
            pending += gc.get_referents(obj)[:room]


def definitions_behind(value: Any) -> Iterator[Any]:
    """Functions, and the user's classes."""
    for obj in _behind(value):
        if type(obj) is types.FunctionType or (issubclass(type(obj), type) and is_users(obj.__module__)):
            yield obj


def tensors_behind(value: Any) -> dict[int, torch.Tensor]:
    """Tensors by their ids. Those of a model are all found, however large it is."""
    found: dict[int, torch.Tensor] = {}
    pending, seen = list(_behind(value)), set()
    for obj in pending:
        if issubclass(type(obj), torch.Tensor):
            found[id(obj)] = obj
        elif issubclass(type(obj), torch.nn.Module) and id(obj) not in seen:
            seen.add(id(obj))
            tables = (vars(obj).get(name, {}) for name in ("_parameters", "_buffers", "_modules"))
            pending += [member for table in tables for _, member in table.items()]
    return found
