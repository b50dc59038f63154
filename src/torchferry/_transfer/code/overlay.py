"""Globals that were defined or changed at run time, laid over the ones that a child's imports give it.

A global travels if travelling code uses it, and either the child lacks it or late code assigns to it or into it.
One that merely differs between processes, or that cannot travel, keeps the value that the import gave it.
Globals that hold the same tensors, as a model and its optimizer do, travel together or not at all.
"""

import contextlib
import dis
import functools
import multiprocessing
import os
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from torchferry._errors import repaired
from torchferry._torch_private import storage_identity
from torchferry._transfer.code.changes import Changes, Writer, is_users
from torchferry._transfer.code.modules import PLAIN
from torchferry._transfer.code.reach import definitions_behind, tensors_behind
from torchferry._transfer.code.script import Script
from torchferry._transfer.memory.sharing import is_shared_on_purpose

#: The flag of a class that is not built in.
HEAP_TYPE = 1 << 9

#: Functions that went to a child as it started, such as a pool's initializer. What they assign is the child's own.
_launched: set[tuple[int, str]] = set()
#: In a pool's worker: the revision of each global that a task has brought.
_revisions: dict[tuple[int, str], Hashable] = {}


class Trials(NamedTuple):
    """What the pickler can find out about a value without sending it."""

    can_travel: Callable[[Any], bool]
    digest: Callable[[Any], int]


class Assignment(NamedTuple):
    #: A module, class or function, or the private globals of a function that was copied.
    owner: Any
    name: str
    value: Any
    #: The child's object is filled in, not replaced, since its other names must see the change.
    in_place: bool = False
    #: Tensors of the value that nobody asked to share. A child whose import made tensors of its own copies them.
    unshared: tuple[torch.Tensor, ...] = ()
    #: With a task: differs once the sender has changed the value. Until then the child goes on with what it made of it.
    revision: Hashable = None

    @property
    def step(self) -> str:
        return f".<global {self.owner.__name__}.{self.name}>" if callable(self.owner) else f".<global {self.name}>"


def _fill(target: Any, source: Any) -> bool:
    cls = type(target)
    built_in = next(base for base in cls.__mro__ if not base.__flags__ & HEAP_TYPE)
    if cls is not type(source) or built_in not in (object, types.SimpleNamespace, dict, list, set):
        return False
    if getattr(cls, "__slots__", ()) or hasattr(cls, "__del__"):  # The source's end would close what it handed over.
        return False
    if built_in is list:
        list.__setitem__(target, slice(None), source)
    elif built_in in (dict, set):
        built_in.clear(target)  # type: ignore[attr-defined]
        built_in.update(target, source)  # type: ignore[attr-defined]
    if hasattr(target, "__dict__") and vars(target) is not target:
        vars(target).update(vars(source))
        with contextlib.suppress(AttributeError, TypeError):  # What arrives holding the source sees the same state.
            object.__setattr__(source, "__dict__", vars(target))
    return True


def _make_private(tensors: tuple[torch.Tensor, ...], copies: dict[int, torch.UntypedStorage]) -> None:
    """Views of one storage stay views of its one copy."""
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if (identity := storage_identity(storage)) not in copies:
            copy = storage.clone()
            copies[identity] = copies[storage_identity(copy)] = copy
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        tensor.data = view.set_(copies[identity], tensor.storage_offset(), tensor.shape, tensor.stride())


def apply(assignments: list[Assignment], sender: int | None = None) -> None:
    """A process that is not the sender's child only takes the names that it lacks."""
    overwrite = sender is None or sender == getattr(multiprocessing.parent_process(), "pid", None)
    copies: dict[int, torch.UntypedStorage] = {}
    # Held to the end, so that no copy is given the identity of a storage that was freed.
    originals = [tensor.untyped_storage() for assignment in assignments for tensor in assignment.unshared]
    for owner, name, value, in_place, unshared, revision in assignments:
        namespace = owner if isinstance(owner, dict) else vars(owner)
        if name in namespace and (not overwrite or namespace[name] is value):
            continue
        if revision is not None and name in namespace and _revisions.get((id(owner), name)) == revision:
            continue
        _revisions[id(owner), name] = revision
        if unshared and tensors_behind(namespace.get(name)):
            _make_private(unshared, copies)
        if in_place and name in namespace and _fill(namespace[name], value):
            continue
        if isinstance(owner, dict):
            owner[name] = value
        else:
            setattr(owner, name, value)
    originals.clear()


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


def _name_to_call(function: types.FunctionType) -> str | None:
    """A method travels with its class, whether or not the child has any use for it."""
    owner, name = ["<locals>", *function.__qualname__.split(".")][-2:]
    if owner == "<locals>" or name == "run":
        return None
    return owner if name == "__init__" else None if name.startswith("__") else name


class Overlay:
    """Finds the assignments for one pickle. Each is given out once."""

    def __init__(self, script: Script, trials: Trials, *, at_launch: bool) -> None:
        self._script, self._at_launch = script, at_launch
        self._can_travel, self._digest = trials
        self._changes = Changes(script)
        self._main = sys.modules["__main__"]
        self._visited: dict[int, Any] = {}
        self._used: set[tuple[int, str]] = set()
        #: For each function that travels, the names by which code would call it. None stands for a sure call.
        self._travelling: dict[tuple[int, str], set[str | None]] = {}
        self._mentioned: set[str | None] = {None}
        self._unchanged: list[Assignment] = []
        self._sent_tensors: dict[int, torch.Tensor] = {}
        self._held: dict[int, dict[int, torch.Tensor]] = {}
        #: What the child is passed by other means. Its tensors are shared, whichever global holds them too.
        self.arguments: Any = None
        #: To apply once more when all is loaded: a value that leads to the code that reads it is unfinished at first.
        self.fills: list[Assignment] = []

    def settings(self) -> list[Assignment]:
        """Plain values that the script gave to other modules, whose own code reads them: `Image.MAX_PIXELS = None`."""
        return [
            Assignment(module, name, vars(module)[name])
            for module, name in self._changes.set_by_script
            if type(vars(module).get(name, ...)) in PLAIN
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
                    pending.extend(definitions_behind(value))
                candidates.append((owner, name, value))
        # Judged only now, when all the code that travels with the definition is known.
        assignments = [found for candidate in candidates if (found := self._judge(*candidate))]
        for assignment in assignments:  # The list grows as it is read.
            repaired("global", f"{assignment.owner.__name__}.{assignment.name}, set at run time, was sent along")
            self._sent_tensors |= tensors_behind(assignment.value)
            assignments += self._take_companions()
        assignments += self._take_companions()
        self.fills += [assignment for assignment in assignments if assignment.in_place]
        assignments = [assignment._replace(unshared=self._unshared(assignment.value)) for assignment in assignments]
        return assignments if self._at_launch else self._with_revisions(assignments)

    def _with_revisions(self, assignments: list[Assignment]) -> list[Assignment]:
        """Those that hold tensors have one revision, so that a model is never replaced without its optimizer."""
        own = {id(found.value): (id(found.value), self._digest(found.value)) for found in assignments}
        tied = {id(found.value): own[id(found.value)] for found in assignments if tensors_behind(found.value)}
        revisions = own | dict.fromkeys(tied, tuple(tied.values()))
        return [found._replace(revision=revisions[id(found.value)]) for found in assignments]

    def _take_companions(self) -> list[Assignment]:
        """Unchanged globals that hold a tensor which is being sent."""
        if not self._sent_tensors:
            return []
        for _, _, value, *_ in self._unchanged:
            if id(value) not in self._held:
                self._held[id(value)] = tensors_behind(value)
        tied = {key for key, held in self._held.items() if not held.keys().isdisjoint(self._sent_tensors.keys())}
        taken = [found for found in self._unchanged if id(found.value) in tied]
        self._unchanged = [found for found in self._unchanged if id(found.value) not in tied]
        return [found for found in taken if self._can_travel(found.value)]

    def _unshared(self, value: Any) -> tuple[torch.Tensor, ...]:
        held = tensors_behind(value) if self._sent_tensors else {}
        passed = tensors_behind(self.arguments) if held else {}
        return tuple(
            tensor
            for key, tensor in held.items()
            if key not in passed and type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu
            if tensor.layout is torch.strided and not is_shared_on_purpose(tensor.untyped_storage())
        )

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
        if any(map(self._sets_up_child, writers)):
            return None
        volatile = self._changes.is_volatile(owner, name, value)
        # Code that travels, and that nothing here is known to have called, is there for the child to run.
        behind = [writer for writer in writers if not writer.is_ahead]
        if not any(writer.is_called or not (volatile or writer.function in self._travelling) for writer in behind):
            self._unchanged.append(Assignment(owner, name, value, in_place=True))
            return None
        return Assignment(owner, name, value, in_place=not rebinding) if self._can_travel(value) else None

    def _sets_up_child(self, writer: Writer) -> bool:
        """Whether the child gets its own value by running the writer, as it does under plain Python."""
        if writer.function is None or writer.function not in self._travelling:
            return False
        is_called = not self._mentioned.isdisjoint(self._travelling[writer.function])
        return writer.lazy or (is_called and not writer.in_script)

    def _belongs_to_child(self, writer: Writer) -> bool:
        return not writer.is_called or writer.function in self._travelling or writer.function in _launched

    def _uses(self, definition: Any, pending: list[Any]) -> Iterator[tuple[Any, str, Any]]:
        if id(definition) in self._visited:
            return
        self._visited[id(definition)] = definition
        if isinstance(definition, type):
            pending.extend(base for base in definition.__bases__ if is_users(base.__module__))
        else:
            held = (definition.__closure__, definition.__defaults__, definition.__kwdefaults__)
            pending.extend(definitions_behind(held))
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
        self._travelling.setdefault(identity, set()).add(_name_to_call(function))
        if self._at_launch:
            _launched.add(identity)
        reads, mentions = names_in(function.__code__)
        self._mentioned |= mentions
        if {"globals", "eval"} & set(reads):
            reads = (*reads, *sorted(mentions))
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if mutable := {id(value) for value in defaults if type(value) not in PLAIN}:  # As in `def f(cfg=CONFIG)`.
            reads = (*reads, *(name for name, value in namespace.copy().items() if id(value) in mutable))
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
