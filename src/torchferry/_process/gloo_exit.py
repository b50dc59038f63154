"""Let gloo's threads finish before the interpreter ends.

A thread frees a collective after it has woken the caller, and needs the GIL for that. If it is still waiting when the
interpreter ends, Python stops it inside a C++ destructor, and a program that has done all its work dies of SIGABRT with
"terminate called without an active exception". `destroy_process_group` does not prevent it while DDP holds the group.
"""

import atexit
import contextlib
import functools
import pathlib
import time

#: Freeing takes microseconds, once the thread has a core. One that runs for longer is inside a collective.
_MOST_SECONDS = 2
_PAUSE_SECONDS = 0.002
_THREADS = pathlib.Path("/proc/self/task")
_ASLEEP = b"S"


def _thread_states() -> set[bytes]:
    """Linux's letter for each gloo thread's state. Other systems, and a torch that names no thread, give none."""
    states = set()
    for thread in _THREADS.iterdir() if _THREADS.is_dir() else ():
        with contextlib.suppress(OSError):  # The thread has just ended.
            states.add((thread / "stat").read_bytes().partition(b" (pt_gloo_runloop) ")[2][:1])
    return states - {b""}


def _wait_for_threads() -> None:
    deadline = time.monotonic() + _MOST_SECONDS
    busy = bool(_thread_states())
    while busy and time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)
        busy = bool(_thread_states() - {_ASLEEP})


@functools.cache
def wait_at_exit() -> None:
    atexit.register(_wait_for_threads)
