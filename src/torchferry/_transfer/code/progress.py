"""How far the user's program has got: which of its functions have run, and which of its lines are still ahead.

Functions are known by their names alone. In doubt, code is not ahead.
"""

import functools
import types
from collections import defaultdict
from collections.abc import Iterable, Mapping

from torchferry._transfer.code.script import running_frames
from torchferry._transfer.code.source import Source

#: Lines of a function (None for the guard) that is running for the first time, and has not reached them.
_Rest = tuple[Source, str | None, range]


def _rests(frames: list[tuple[types.FrameType, Source]], sources: tuple[Source, ...]) -> Iterable[_Rest]:
    """From the script's top level inwards, for as long as each call can only be the first."""
    for depth, (frame, source) in enumerate(frames):
        code, line = frame.f_code, frame.f_lineno
        if depth == 0:
            is_first = code.co_name == "<module>" and source is sources[0]
        else:
            is_first = sum(call.name == code.co_name for each in sources for call in each.calls) == 1
        if not is_first or line is None:
            return
        spans = [span for span in source.spans if line in span.entered]
        last = max(number or 0 for _, _, number in code.co_lines())
        reached = max([line, *(span.last for span in spans)])
        yield source, code.co_name if depth else None, range(reached + 1, last + 1)
        if any(span.repeats for span in spans):
            return


def _is_among(rests: tuple[_Rest, ...], source: Source, function: str | None, line: int) -> bool:
    return any(source is home and function == name and line in lines for home, name, lines in rests)


@functools.lru_cache(maxsize=32)  # A pool asks for each of its tasks.
def _called(sources: tuple[Source, ...], running: frozenset[str], left_out: tuple[_Rest, ...]) -> set[str | None]:
    reached: set[str | None] = {None, *running}
    entry_points = {name for source in sources for name in source.entry_points}
    calls: dict[str | None, set[str]] = defaultdict(set)
    for source in sources:
        for caller, name, line in source.calls:
            # Another module's guard has not run.
            if (caller is not None or source is sources[0]) and not _is_among(left_out, source, caller, line):
                calls[caller].add(name)
    pending = list(reached)
    while pending:
        new = calls[pending.pop()] - reached - entry_points
        reached |= new
        pending += new
    return reached


class Progress:
    def __init__(self, sources: Mapping[int, Source]) -> None:
        """`sources` is keyed by the id of each module's globals, and begins with the script's."""
        everything = tuple(sources.values())
        frames = [(f, sources[id(f.f_globals)]) for f in reversed(running_frames()) if id(f.f_globals) in sources]
        running = frozenset(frame.f_code.co_name for frame, _ in frames)
        self._rests = tuple(_rests(frames, everything))
        self._called = _called(everything, running, ())
        self._called_so_far = _called(everything, running, self._rests)

    def is_called(self, function: str | None) -> bool:
        """Whether it is running, or the guard leads to it by calls, now or later."""
        return function in self._called

    def is_ahead(self, source: Source, function: str | None, line: int) -> bool:
        only_later = function in self._called and function not in self._called_so_far
        return only_later or _is_among(self._rests, source, function, line)
