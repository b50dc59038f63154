"""Globals that were defined or changed at run time, laid over the ones that a child's imports give it.

A global travels if travelling code uses it, and either the child lacks it or late code assigns to it or into it.
One that merely differs between processes, or that cannot travel, keeps the value that the import gave it.
"""

import dis
import functools
import gc
import itertools
import multiprocessing
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchferry._errors import repaired
from torchferry._transfer.changes import Changes, Writer, is_users
from torchferry._transfer.script import Script

#: How many objects are looked at, behind one unchanged global, for functions and classes of the user's.
_REACH = 2000
_PLAIN = (bool, int, float, str, bytes, type(None))
_HEAP_TYPE = 1 << 9

#: Functions that went to a child as it started, such as a pool's initializer. What they assign is the child's own.
_launched: set[tuple[int, str]] = set()


class Assignment(NamedTuple):
    #: A module, class or function, or the private globals of a function that was copied.
    owner: Any
    name: str
    value: Any
    #: The child's object is filled in, not replaced, since its other names must see the change.
    in_place: bool = False

    @property
    def step(self) -> str:
        return f".<global {self.owner.__name__}.{self.name}>" if callable(self.owner) else f".<global {self.name}>"


def _fill(target: Any, source: Any) -> bool:
    cls = type(target)
    built_in = next(base for base in cls.__mro__ if not base.__flags__ & _HEAP_TYPE)
    has_hidden_state = hasattr(cls, "__slots__") and bool(cls.__slots__)
    if cls is not type(source) or has_hidden_state or built_in not in (object, types.SimpleNamespace, dict, list, set):
        return False
    if built_in is list:
        list.__setitem__(target, slice(None), source)
    elif built_in in (dict, set):
        built_in.clear(target)  # type: ignore[attr-defined]
        built_in.update(target, source)  # type: ignore[attr-defined]
    if hasattr(target, "__dict__") and vars(target) is not target:
        vars(target).update(vars(source))
    return True


def apply(assignments: list[Assignment], sender: int | None = None) -> None:
    """A process that is not the sender's child only takes the names that it lacks."""
    overwrite = sender is None or sender == getattr(multiprocessing.parent_process(), "pid", None)
    for owner, name, value, in_place in assignments:
        namespace = owner if isinstance(owner, dict) else vars(owner)
        if name in namespace and (not overwrite or namespace[name] is value):
            continue
        if in_place and name in namespace and _fill(namespace[name], value):
            continue
        if isinstance(owner, dict):
            owner[name] = value
        else:
            setattr(owner, name, value)


@functools.lru_cache(maxsize=8192)
def names_in(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that code reads, and every name that it mentions, its nested functions included."""
    reads = [step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    mentions = {*code.co_names, *(constant for constant in code.co_consts if type(constant) is str)}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_reads, inner_mentions = names_in(constant)
            reads += inner_reads
            mentions |= inner_mentions
    return tuple(dict.fromkeys(reads)), frozenset(mentions)


class Overlay:
    """Finds the assignments for one pickle. Each is given out once."""

    def __init__(self, script: Script, can_travel: Callable[[Any], bool], *, at_launch: bool) -> None:
        self._script, self._can_travel, self._at_launch = script, can_travel, at_launch
        self._changes = Changes(script)
        self._main = sys.modules["__main__"]
        self._visited: dict[int, Any] = {}
        self._used: set[tuple[int, str]] = set()
        self._travelling: set[tuple[int, str]] = set()

    def settings(self) -> list[Assignment]:
        """Plain values that the script gave to other modules, whose own code reads them: `Image.MAX_PIXELS = None`."""
        return [
            Assignment(module, name, vars(module)[name])
            for module, name in self._changes.set_by_script
            if type(vars(module).get(name, ...)) in _PLAIN
        ]

    def needed_by(self, definition: Any) -> list[Assignment]:
        """What a function or class needs, directly or through the unchanged globals that it uses."""
        candidates, pending = [], [definition]
        while pending:
            for owner, name, value in self._uses(pending.pop(), pending):
                if (id(owner), name) in self._used:
                    continue
                self._used.add((id(owner), name))
                if not self._is_missing(owner, name) or not self._at_launch:
                    pending.extend(self._definitions_behind(value))
                candidates.append((owner, name, value))
        # Judged only now, when all the code that travels with the definition is known.
        assignments = [found for candidate in candidates if (found := self._judge(*candidate))]
        for assignment in assignments:
            repaired("global", f"{assignment.owner.__name__}.{assignment.name}, set at run time, was sent along")
        return assignments

    def _is_missing(self, owner: Any, name: str) -> bool:
        if owner is not self._main or name.startswith("__"):
            return False
        if not self._script.code:
            return True
        return name not in self._script.source.early_names and self._changes.may_define(name)

    def _judge(self, owner: Any, name: str, value: Any) -> Assignment | None:
        rebinding, writing = self._changes.rebinding(owner, name), self._changes.writing_into(owner, value)
        writers = rebinding + writing
        if not self._at_launch and any(self._belongs_to_child(writer) for writer in writers):
            return None
        if self._is_missing(owner, name):
            return Assignment(owner, name, value)
        if owner is self._main and name in self._script.source.child_names:
            return None
        if any(writer.function in self._travelling and (writer.lazy or not writer.in_script) for writer in writers):
            return None  # The child sets it up for itself, as it does under plain Python.
        volatile = self._changes.is_volatile(owner, name, value)
        if not any(writer.has_run or not volatile for writer in writers) or not self._can_travel(value):
            return None
        return Assignment(owner, name, value, in_place=not rebinding)

    def _belongs_to_child(self, writer: Writer) -> bool:
        return not writer.has_run or writer.function in self._travelling or writer.function in _launched

    def _uses(self, definition: Any, pending: list[Any]) -> Iterator[tuple[Any, str, Any]]:
        if id(definition) in self._visited:
            return
        self._visited[id(definition)] = definition
        if isinstance(definition, type):
            pending.extend(base for base in definition.__bases__ if is_users(base.__module__))
        else:
            held = (definition.__closure__, definition.__defaults__, definition.__kwdefaults__)
            pending.extend(self._definitions_behind(held))
            yield from self._globals_of(definition)
        for name, value in list(vars(definition).items()):
            if not name.startswith("__") or callable(value):
                yield definition, name, value

    def _globals_of(self, function: types.FunctionType) -> Iterator[tuple[Any, str, Any]]:
        namespace = function.__globals__
        module = sys.modules.get(namespace.get("__name__", ""))
        if module is None or vars(module) is not namespace or not is_users(module.__name__):
            return
        identity = (id(namespace), function.__code__.co_name)
        self._travelling.add(identity)
        if self._at_launch:
            _launched.add(identity)
        reads, mentions = names_in(function.__code__)
        if {"globals", "eval"} & set(reads):
            reads = (*reads, *sorted(mentions))
        uses = [(module, name, namespace[name]) for name in reads if name in namespace]
        # A module imported inside the function is mentioned by its name.
        modules = [value for _, _, value in uses] + [sys.modules.get(name) for name in mentions]
        entered = set()
        while modules:
            inner = modules.pop()
            if type(inner) is types.ModuleType and id(inner) not in entered and is_users(inner.__name__):
                entered.add(id(inner))
                members = [(inner, name, vars(inner)[name]) for name in sorted(mentions & vars(inner).keys())]
                uses += members
                modules += [value for _, _, value in members]
        yield from (use for use in uses if use[2] is not os.environ)

    def _definitions_behind(self, value: Any) -> Iterator[Any]:
        pending, seen = [value], set()
        for obj in itertools.islice(pending, _REACH):
            cls = type(obj)
            if id(obj) in seen or issubclass(cls, types.ModuleType):
                continue
            seen.add(id(obj))
            if cls is types.FunctionType:
                yield obj
            elif issubclass(cls, type):
                if is_users(obj.__module__):
                    yield obj
            elif cls in (list, tuple, dict, set):
                pending.extend(itertools.islice(obj.values() if cls is dict else obj, _REACH - len(seen)))
            elif len(pending) < _REACH:
                pending.extend(gc.get_referents(obj)[:_REACH])
