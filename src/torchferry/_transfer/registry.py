"""The rules by which objects and process-wide state travel: users' and our own, in one table.

A built-in rule file is imported once the program has imported its library, and never before.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
Reducer = Callable[[Any], Any]
#: Runs in the parent at each launch. Returns what the child calls to get the same state, or None.
Capture = Callable[[], Callable[[], object] | None]

#: Rule file in `rules`, and the module whose import wakes it.
_RULE_FILES = {
    "exceptions": "builtins",
}

#: A subclass that defines one of these knows better than a rule written for its base.
_OWN_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__")

_built_in: dict[type, Reducer] = {}
_users: dict[type, Reducer] = {}
_captures: list[Capture] = []
_asleep = dict(_RULE_FILES)


def register(cls: type[T], reducer: Callable[[T], Any]) -> None:
    """Say how instances of `cls` and its subclasses cross a process boundary, here and in every child.

    `reducer(obj)` returns what `__reduce__` would: `(rebuild, args)`, and the receiver calls `rebuild(*args)`.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register expects a class, not an instance of {type(cls).__name__}: register(type(obj), ...)")
    if not callable(reducer):
        raise TypeError(f"the reducer must be a function, such as lambda obj: ({cls.__name__}, (obj.path,))")
    _users[cls] = reducer


def rule(*classes: type) -> Callable[[Reducer], Reducer]:
    """Register a built-in reducer. It may return NotImplemented for the default, or raise CannotTravel."""

    def add(reducer: Reducer) -> Reducer:
        _built_in.update(dict.fromkeys(classes, reducer))
        return reducer

    return add


def process_state(capture: Capture) -> Capture:
    """Register state to carry to each child that is not a fork. It is restored after the script's re-import."""
    _captures.append(capture)
    return capture


def wake_rules() -> None:
    for name in [name for name, library in list(_asleep.items()) if sys.modules.get(library)]:
        importlib.import_module(f"torchferry._transfer.rules.{name}")
        _asleep.pop(name, None)


def find_rule(cls: type) -> Reducer | None:
    for base in cls.__mro__:
        if reducer := _users.get(base) or _built_in.get(base):
            return reducer
        if any(name in vars(base) for name in _OWN_PICKLING):
            break
    return next((_users[base] for base in cls.__mro__ if base in _users), None)


def capture_process_state() -> list[Callable[[], object]]:
    wake_rules()
    restorers: list[Callable[[], object]] = [functools.partial(register, *pair) for pair in _users.items()]
    return restorers + [restore for capture in _captures if (restore := capture())]
