"""The processes that a loader's worker starts with multiprocessing end when the worker does, however it ends."""

import functools
import multiprocessing.process
import sys
import weakref
from typing import Any

from torchferry import _platform
from torchferry._process import channel, handles


@functools.cache
def tie_to_this_process() -> None:
    """A ProcessPoolExecutor's workers would otherwise wait for tasks for ever."""
    if not _platform.LINUX:
        return
    original = multiprocessing.process.BaseProcess.start

    @functools.wraps(original)
    def start(process: Any) -> None:
        original(process)
        for end in channel.private_pair():  # Whichever closes first fires the other.
            handles.kill_when_link_closes(end, process.pid)
            weakref.finalize(process, end.close).atexit = False

    multiprocessing.process.BaseProcess.start = start  # type: ignore[method-assign, assignment]


def stop_executors() -> None:
    """Before Python 3.12, multiprocessing waits for an executor's processes first, and only then tells them to end."""
    if executors := sys.modules.get("concurrent.futures.process"):
        executors._python_exit()
