"""One worker process as the training process sees it: its channel, its slabs and the jobs that it has not answered."""

import collections
import contextlib
import itertools
import time

from torchferry._loader.jobs import Job
from torchferry._loader.messages import Reply, StartEpoch, Task
from torchferry._loader.workers.slabs import SlabMappings
from torchferry._loader.workers.worker import WorkerProcess
from torchferry._platform import NativeHandle
from torchferry._process import channel
from torchferry._process.children import Launcher
from torchferry._process.status_page import NONE, STARTING, Field, StatusPage

#: As in torch, a worker gets this long to finish its batch and exit, and as long again after SIGTERM.
_EXIT_SECONDS = 5
#: Far longer than torch takes to import on Windows. It is a limit so that a timeout still ends an import that hangs.
_MOST_IMPORT_SECONDS = 60
#: A worker's tasks are kept for a replay until they take this many bytes, or have taken this many seconds.
_MOST_HISTORY_BYTES, _MOST_HISTORY_SECONDS = 4 << 20, 120


class WorkerHandle:
    def __init__(self, launcher: Launcher, process: WorkerProcess) -> None:
        self.process, self.slabs, self.is_forked = process, SlabMappings(), launcher.start_method == "fork"
        #: The jobs in the order of their tasks. The first has the task number `answered`.
        self.jobs: collections.deque[Job] = collections.deque()
        self.answered = 0
        self._numbers = itertools.count()
        #: The message that takes another worker to where this one is in its epoch.
        self.start: StartEpoch | None = None
        #: All that a forked worker has been sent, which brings the rngs of another worker to the same state.
        self.history: list[StartEpoch | bytes] | None = [] if self.is_forked else None
        self._history_bytes, self._history_seconds = 0, 0.0
        #: How many workers in this place died in a row before they had started their work.
        self.failed_starts = 0
        ours, theirs = channel.private_pair()
        self.channel = channel.Channel(ours)
        with theirs, contextlib.ExitStack() as on_error:
            on_error.callback(ours.close)
            self.status = StatusPage()
            on_error.callback(self.status.close)
            launcher.start(process, [NativeHandle(theirs.fileno()), self.status.fd])
            on_error.pop_all()
        ours.setblocking(False)
        self.pid, self._started = process.handle.pid, time.monotonic()

    @property
    def is_starting(self) -> bool:
        return self.status.fields[Field.TASK] == STARTING

    @property
    def is_importing(self) -> bool:
        """Whether it is spawned, is not yet past the script and the dataset's pickle, and has not been long at it."""
        has_run = self.is_forked or self.status.fields[Field.PID] != NONE
        return not has_run and time.monotonic() - self._started < _MOST_IMPORT_SECONDS

    @property
    def current_job(self) -> Job | None:
        """The job that the worker is in the middle of."""
        place = self.status.fields[Field.TASK] - self.answered
        return self.jobs[place] if 0 <= place < len(self.jobs) else None

    def start_epoch(self, start: StartEpoch) -> None:
        self.start = start
        self.channel.post(start)
        if start.is_seeded:
            self.history = None
        elif self.history is not None:
            self.history.append(start)

    def post(self, job: Job) -> None:
        self.jobs.append(job)
        task = Task(next(self._numbers), job.pickled, job.seeds, self.slabs.news(), job.deaths > 0)
        self.channel.post(task.as_plain())
        if self.history is not None:
            self.history.append(job.pickled)

    def answer(self, reply: Reply) -> None:
        """Note that the worker has answered its oldest job."""
        self._history_bytes += len(self.jobs.popleft().pickled)
        self._history_seconds += sum(reply.timing[:3])
        if self._history_bytes > _MOST_HISTORY_BYTES or self._history_seconds > _MOST_HISTORY_SECONDS:
            self.history = None
        self.answered += 1
        self.slabs.drop(reply.dropped_slabs)
        if reply.report and self.start:
            self.start = self.start._replace(reader=self.start.reader.after(reply.report, reply.outcome is not None))

    def replay(self, history: list[StartEpoch | bytes], tasks: int) -> None:
        """Send another worker's messages, up to its first unanswered task."""
        for message in history:
            if isinstance(message, StartEpoch):
                self.start_epoch(message)
            elif len(self.jobs) == tasks:
                break
            else:
                self.post(Job(None, message, is_void=True))

    def withdraw(self) -> list[Job]:
        """Take back the jobs after the one that the worker is on. It may yet begin one of them, which is harmless."""
        first = max(self.status.fields[Field.TASK] - self.answered, 0) + 1
        withdrawn = [job for job in itertools.islice(self.jobs, first, None) if not job.is_void]
        if withdrawn:
            self.status.fields[Field.FIRST_WITHDRAWN] = self.answered + first
            self.status.fields[Field.LAST_WITHDRAWN] = self.answered + len(self.jobs) - 1
        for place in range(first, len(self.jobs)):
            self.jobs[place] = Job(None, self.jobs[place].pickled, is_void=True)
        return withdrawn

    def join(self) -> None:
        """End the worker as torch would. The end of its channel tells it to stop after its current batch."""
        self.channel.close()
        try:
            self.process.join(_EXIT_SECONDS)
            self.process.terminate()
            self.process.join(_EXIT_SECONDS)
        finally:
            self.process.kill()
        self.process.join()
        self.process.handle.close()
        self.slabs.close()
        self.status.close()
