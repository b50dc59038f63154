"""A worker's own memory, and how much of it is copies of pages that it shared with its parent."""

import time

import psutil

#: The kernel walks every page for this figure, so the next look waits this many times as long as the last one took.
#: It waits less where a finding may rest on the figure.
_THRIFT, _THRIFT_WITH_COPIES = 1000, 200


class MemoryWatch:
    def __init__(self, *, follows_copies: bool) -> None:
        self._process = psutil.Process()
        self._due, self._thrift = 0.0, _THRIFT_WITH_COPIES if follows_copies else _THRIFT
        self._inherited = self._look()[1] if follows_copies else 0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def _look(self) -> tuple[int, int]:
        """The bytes that are this process's alone, and the anonymous ones that it still shares."""
        start = time.thread_time()
        info = self._process.memory_full_info()
        self._due = time.monotonic() + self._thrift * (time.thread_time() - start)
        return info.uss, info.rss - getattr(info, "shared", 0) - info.uss

    def measure(self) -> tuple[int, int]:
        """The bytes that are its own, and those of them that were shared at the start."""
        own, inherited = self._look()
        return own, max(self._inherited - inherited, 0)
