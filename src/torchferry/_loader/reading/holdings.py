"""Look through what a dataset holds, without running its code and without touching each of its samples."""

import collections
import contextlib
import functools
import itertools
import logging
import types
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch

from torchferry._transfer.code.changes import is_users
from torchferry._transfer.code.overlay import names_in

#: Of a container longer than this only the first few items are opened: it holds samples, not parts.
_LONGEST_OPENED, _OPENED_OF_LONG = 1000, 4
_MOST_OBJECTS = 50_000
_LEAVES = (str, bytes, int, float, type(None), type, types.ModuleType, torch.Tensor, np.ndarray, logging.Logger)


def _members(obj: Any) -> Iterator[tuple[str, Any]]:
    cls = type(obj)
    if issubclass(cls, dict | list | tuple | collections.deque):
        base: Any = next(base for base in (dict, list, tuple, collections.deque) if issubclass(cls, base))
        pairs = dict.items(obj) if base is dict else enumerate(base.__iter__(obj))
        count = _LONGEST_OPENED if base.__len__(obj) <= _LONGEST_OPENED else _OPENED_OF_LONG
        yield from ((f"[{key!r}]", value) for key, value in itertools.islice(pairs, count))
    elif cls is types.FunctionType:
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield f".<closure {name}>", cell.cell_contents
        yield from ((".__defaults__", obj.__defaults__), (".__kwdefaults__", obj.__kwdefaults__))
    elif cls in (types.MethodType, types.BuiltinMethodType):
        yield from ((".__self__", obj.__self__), (".__func__", getattr(obj, "__func__", None)))
    elif issubclass(cls, functools.partial):
        yield from ((f".{name}", getattr(obj, name)) for name in ("func", "args", "keywords"))
    yield from ((f".{name}", value) for name, value in attributes(obj).items())


def attributes(obj: Any) -> dict[str, Any]:
    found = {}
    for cls in reversed(type(obj).__mro__):
        for name, member in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(obj)
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(obj, "__dict__"))
    return found


def _class_attributes(cls: type) -> Iterator[tuple[str, Any]]:
    for base in cls.__mro__:
        if is_users(base.__module__):
            yield from ((f".{name}", value) for name, value in vars(base).items() if not name.startswith("__"))


def walk(root: Any, name: str, skip: Collection[Any] = ()) -> Iterator[tuple[str, Any]]:
    """Yield (path, object) for the root and what it holds, in an order that is the same in every process."""
    pending, seen = collections.deque([(name, root)]), {id(obj): obj for obj in skip}
    while pending and len(seen) < _MOST_OBJECTS:
        path, obj = pending.popleft()
        if issubclass(type(obj), _LEAVES) or id(obj) in seen:
            continue
        seen[id(obj)] = obj
        yield path, obj
        pending.extend((path + step, member) for step, member in _members(obj))
        if id(type(obj)) not in seen:
            seen[id(type(obj))] = type(obj)
            pending.extend((path + step, member) for step, member in _class_attributes(type(obj)))


def _functions_of(obj: Any) -> list[Any]:
    if type(obj) is types.FunctionType:
        return [obj]
    members = [member for base in type(obj).__mro__ for member in vars(base).values()]
    unwrapped = (member.fget if type(member) is property else getattr(member, "__func__", member) for member in members)
    return [function for function in unwrapped if type(function) is types.FunctionType]


def words_in_code(root: Any, *, users_only: bool) -> set[str]:
    """The names and strings in the code of all that `root` holds, and of the user's functions that this code names."""
    holders = {id(obj) if type(obj) is types.FunctionType else id(type(obj)): obj for _, obj in walk(root, "")}
    pending = [function for obj in holders.values() for function in _functions_of(obj)]
    words: set[str] = set()
    seen = set()
    while pending:
        function = pending.pop()
        if function in seen or (users_only and not is_users(function.__module__)):
            continue
        seen.add(function)
        reads, mentions = names_in(function.__code__)
        words |= mentions
        if is_users(function.__module__):
            named = [function.__globals__.get(name) for name in reads]
            named += [vars(m).get(word) for m in named if type(m) is types.ModuleType for word in mentions]
            helpers = [helper for helper in named if type(helper) is types.FunctionType]
            words.update(word for h in helpers for word in (h.__name__, f"{h.__module__}.{h.__name__}"))
            pending += [helper for helper in helpers if is_users(helper.__module__)]
    return words
