"""What a worker was doing, in a file that outlives it: its task, and its Python stack when it crashed or hung.

A crash or a request from the parent makes faulthandler append the stack. SIGKILL allows no last words, so a task that
has killed a worker once is run again with its stack kept up to date at every call.
"""

import contextlib
import faulthandler
import os
import signal
import struct
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torchferry import _platform

STARTING, IDLE = -1, -2
#: The task, and the depth of the traced stack.
_HEADER = struct.Struct("qq")
_LINE, _MOST_LINES = 256, 120
_DUMPS_START = _HEADER.size + _LINE * _MOST_LINES
#: Programs use SIGUSR1 and SIGUSR2 themselves. By default this one is ignored, so it is harmless if it comes early.
_SHOW_STACK = getattr(signal, "SIGURG", None)
_DUMP_SECONDS = 0.5


class Logbook:
    def __init__(self, fd: int | None = None) -> None:
        self.fd = _platform.anonymous_file("logbook", _DUMPS_START) if fd is None else fd
        self._page = memoryview(_platform.map_file(self.fd, _DUMPS_START))
        if fd is None:
            os.lseek(self.fd, _DUMPS_START, os.SEEK_SET)
            self.note(STARTING)

    def note(self, task: int) -> None:
        _HEADER.pack_into(self._page, 0, task, 0)

    def catch_crashes(self) -> None:
        faulthandler.enable(self.fd, all_threads=False)
        if _SHOW_STACK:
            faulthandler.register(_SHOW_STACK, self.fd, all_threads=True)

    @contextlib.contextmanager
    def tracing(self, task: int) -> Iterator[None]:
        frames: list[FrameType] = []

        def write(depth: int) -> None:
            code, start = frames[depth].f_code, _HEADER.size + min(depth, _MOST_LINES - 1) * _LINE
            line = f'  File "{code.co_filename[-160:]}", line {frames[depth].f_lineno} in {code.co_name}'
            self._page[start : start + _LINE] = line.encode(errors="replace")[:_LINE].ljust(_LINE)

        def follow(frame: FrameType, event: str, _argument: Any) -> None:
            if event == "call":
                if frames:
                    write(len(frames) - 1)
                frames.append(frame)
            elif event == "return" and frames:
                frames.pop()
            if frames and event in ("call", "c_call"):
                write(len(frames) - 1)
            _HEADER.pack_into(self._page, 0, task, min(len(frames), _MOST_LINES))

        previous = sys.getprofile()
        sys.setprofile(follow)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)

    @property
    def task(self) -> int:
        return int(_HEADER.unpack_from(self._page)[0])

    def _dumps(self, start: int) -> str:
        return bytes(_platform.map_file(self.fd, os.fstat(self.fd).st_size)[start:]).decode(errors="replace").strip()

    def last_stack(self) -> str:
        """Of a worker that has died. Empty if it left none."""
        if "Fatal Python error" in (dumps := self._dumps(_DUMPS_START)):
            return dumps[dumps.rindex("Fatal Python error") :].partition("\nExtension modules")[0].strip()
        starts = [_HEADER.size + depth * _LINE for depth in range(_HEADER.unpack_from(self._page)[1])]
        lines = [bytes(self._page[start : start + _LINE]).decode(errors="replace").rstrip() for start in starts]
        return "\n".join(["Stack (most recent call first):", *reversed(lines)]) if lines else ""

    def current_stack(self, pid: int) -> str:
        """Of a worker that is alive. Empty if it gives none."""
        start = size = os.fstat(self.fd).st_size
        if _SHOW_STACK is None or self.task == STARTING:
            return ""
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, _SHOW_STACK)
        deadline = time.monotonic() + _DUMP_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.02)
            before, size = size, os.fstat(self.fd).st_size
            if start < before == size:
                break
        return self._dumps(start)

    def close(self) -> None:
        os.close(self.fd)
