"""What the user is told when a worker raises, dies or hangs. Each message begins as torch's does."""

import pickle
import signal
import sys
import textwrap
from typing import Any

from torchferry._errors import TransferError
from torchferry._process.failures import Failure
from torchferry._process.ranks import signal_name

#: Enough to find the samples of any usual batch.
_MOST_INDICES = 128


class WorkerError(Exception):
    """Carries the note on Python 3.10, which does not print notes."""


def describe_samples(indices: bytes, is_stream: bool) -> str:
    if is_stream:
        return "the next records of its stream"
    values: Any = pickle.loads(indices)
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple):
        return f"sample index {values!r}"
    shown = [str(value) for value in values]
    if len(shown) > _MOST_INDICES:
        shown[_MOST_INDICES // 2 : -_MOST_INDICES // 2] = ["..."]
    return f"sample indices [{', '.join(shown)}]"


def raised_in_worker(failure: Failure, worker_id: int, samples: str) -> BaseException:
    error = failure.rebuild()
    # Ours ends with its remedy, and a second mention of its name would read as a second error.
    opening = "This happened" if isinstance(error, TransferError) else f"Caught {type(error).__name__}"
    note = f"{opening} in DataLoader worker process {worker_id}, while it was loading {samples}."
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]
    if sys.version_info < (3, 11) and error.__cause__ is None:
        cause = WorkerError(note)
        cause.__context__ = error.__context__
        object.__setattr__(error, "__cause__", cause)
    return error


def describe_death(pid: int, code: int) -> str:
    if code >= 0:
        return f"DataLoader worker (pid {pid}) exited unexpectedly with exit code {code}."
    return f"DataLoader worker (pid {pid}) is killed by signal: {signal.strsignal(-code)} ({signal_name(-code)})."


def death_error(pid: int, code: int, worker_id: int, circumstance: str, stack: str) -> RuntimeError:
    lines = [f"DataLoader worker (pid(s) {pid}) exited unexpectedly", describe_death(pid, code)]
    lines.append(f"Worker {worker_id} {circumstance}.")
    if stack:
        lines.append(textwrap.indent(stack, "  "))
    if signal_name(-code) == "SIGKILL":
        lines.append(
            "SIGKILL usually means that the job ran out of memory. Lower batch_size, num_workers or prefetch_factor, "
            "or look for an oversized sample."
        )
    return RuntimeError("\n".join(lines))


def timeout_error(timeout: float, pid: int, worker_id: int, activity: str, stack: str) -> RuntimeError:
    where = f"\n{textwrap.indent(stack, '  ')}" if stack else ""
    return RuntimeError(
        f"DataLoader timed out after {timeout} seconds\nWorker {worker_id} (pid {pid}) is {activity}.{where}"
    )
