"""Where the doctor puts its subclasses in place of the iterator and the fetcher."""

from collections.abc import Callable
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)

#: Each takes a class and returns it or a subclass. Empty unless the doctor is watching.
substitutes: list[Callable[[type], Any]] = []


def watched(cls: _Class) -> _Class:
    for substitute in substitutes:
        cls = substitute(cls)
    return cls
