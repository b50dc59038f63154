"""Globals that belong together, as a model and its optimizer do. They travel together or not at all.

Two are tied if they hold the same memory, or if the top level made one model or tensor from the other.
"""

from collections.abc import Callable, Hashable

import torch

from torchferry._errors import warn_once
from torchferry._transfer.code.assignments import Assignment
from torchferry._transfer.code.reach import memory_behind, parameters_behind


class Ties:
    def __init__(self, can_travel: Callable[[object], bool], statements: Callable[[object, str], list[int]]) -> None:
        """`statements` gives the lines of a module's top level that mention one of its globals."""
        self._can_travel, self._statements = can_travel, statements
        self._kept: list[Assignment] = []
        self._sent: set[Hashable] = set()
        self._links: dict[tuple[int, str], set[Hashable]] = {}

    def keep(self, assignment: Assignment) -> None:
        """A global that the child uses, and that stays as the import made it unless it is tied to one that is sent."""
        self._kept.append(assignment)

    def _links_of(self, found: Assignment) -> set[Hashable]:
        if found.key not in self._links:
            links = self._links[found.key] = memory_behind(found.value)
            if issubclass(type(found.value), torch.nn.Module | torch.Tensor):
                links.update((id(found.owner), line) for line in self._statements(found.owner, found.name))
        return self._links[found.key]

    def _take_tied(self, links: set[Hashable], *pools: list[Assignment]) -> list[Assignment]:
        """Move all that the links lead to out of the pools. The links grow by those of what is taken."""
        taken: list[Assignment] = []
        while links and (tied := [found for pool in pools for found in pool if links & self._links_of(found)]):
            taken += tied
            links.update(*map(self._links_of, tied))
            keys = {found.key for found in tied}
            for pool in pools:
                pool[:] = [found for found in pool if found.key not in keys]
        return taken

    def groups(self, changed: list[Assignment], missing: list[Assignment]) -> list[list[Assignment]]:
        """What to send, in tied groups. The child has a value of its own for what is `changed`."""
        waiting = [*missing, *changed]
        wanted, needed = {found.key for found in waiting}, {found.key for found in missing}
        groups = [self._sorted_out(self._take_tied(self._sent, waiting, self._kept), wanted)[0]]
        while waiting:
            first = waiting.pop(0)
            links = set(self._links_of(first))
            group, stuck = self._sorted_out([first, *self._take_tied(links, waiting, self._kept)], wanted)
            if stuck and not any(found.key in needed for found in group):
                self._kept += group
                _warn_of(first, stuck[0])
            else:
                self._sent |= links
                groups.append(group)
        return [group for group in groups if group]

    def _sorted_out(
        self, tied: list[Assignment], wanted: set[tuple[int, str]]
    ) -> tuple[list[Assignment], list[Assignment]]:
        """Return those to send, and those among them that cannot travel whole and would go with stand-ins.

        One that cannot travel and only shares data may stay. One that would train the wrong parameters may not.
        """
        stuck = {found.key for found in tied if found.key not in wanted and not self._can_travel(found.value)}
        group = [found for found in tied if found.key not in stuck or parameters_behind(found.value)]
        return group, [found for found in group if found.key in stuck]


def _warn_of(changed: Assignment, stuck: Assignment) -> None:
    warn_once(
        f"children do not see what the program has changed in the global `{changed.name}`. It is tied to the global "
        f"`{stuck.name}`, which cannot be sent (torchferry.check says why), so both keep the values that the import "
        "gives them. Make the change in the child, or at the top level."
    )
