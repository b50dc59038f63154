"""A loader's workers, seen from the training process: give them jobs, wait for replies, replace those that fail.

There is no thread and no signal handler. Everything happens inside `poll`.

    training process                                       worker
    Job --Task: indices, freed slabs--------------------->  fetch, collate, pack
        <--NewSlab + descriptor, Reply--------------------
        <==large tensors, in place========= slabs ========
"""

import contextlib
import functools
import os
import selectors
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from torchferry._errors import TransferError
from torchferry._introspection.rng import derive_seed
from torchferry._loader.jobs import Job, pickled_indices
from torchferry._loader.messages import NewSlab, PackedBatch, Reply, StartEpoch
from torchferry._loader.reading.fetch_config import FetchConfig
from torchferry._loader.stats import Stats
from torchferry._loader.stream_state import ShardPlan
from torchferry._loader.workers import explanations, fork_faults
from torchferry._loader.workers.dataset_snapshot import DatasetSnapshot, may_hold_shared_memory, shares_state
from torchferry._loader.workers.handle import WorkerHandle
from torchferry._loader.workers.transport import ReceivedBatch
from torchferry._loader.workers.worker import WorkerProcess
from torchferry._patches import Patch
from torchferry._process.children import Launcher
from torchferry._process.failures import Failure
from torchferry._process.status_page import NONE, Field, own_page

if TYPE_CHECKING:
    from torchferry._loader.workers.replacement import StuckAfterDeath

#: A long wait looks this often for a deadlock, and for a death that a worker's children hide by holding its channel.
_RECHECK_SECONDS = 0.5

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class WorkerPool:
    """Its methods raise TransferError when the workers need an object that cannot be sent to them."""

    #: Set when the next epoch will start new workers. Spares for them are started after the first reply.
    wants_spares = False

    def __init__(
        self, config: FetchConfig, workers: int, base_seed: int, start_method: str, timeout: float, stats: Stats
    ) -> None:
        self._config, self._base_seed, self._timeout, self._stats = config, base_seed, timeout, stats
        self._pid, self._selector = os.getpid(), _Selector()
        self._workers: list[WorkerHandle] = []
        self.closed = False
        #: The most bytes and the most seconds that a batch has taken.
        self.largest_batch, self._slowest_batch = 0, 0.0
        self._last_reply = self._last_importing = self._last_check = time.monotonic()
        self._after_death: StuckAfterDeath | None = None
        self._start: StartEpoch | None = None
        self._snapshot: DatasetSnapshot | None = None
        cannot_fork = start_method == "fork" and fork_faults.is_known_to_fail(config)
        self._launcher = self._new_launcher("spawn" if cannot_fork else start_method)
        try:
            self.grow(workers)
        except BaseException:
            self.join()
            raise
        stats.pools.add(self)

    def __len__(self) -> int:
        return len(self._workers)

    @property
    def processes(self) -> list[WorkerProcess]:
        return [worker.process for worker in self._workers]

    @property
    def shared_memory(self) -> int:
        return sum(worker.slabs.size for worker in self._workers)

    def note_dataset(self) -> None:
        """Call this once the workers have their first tasks, and before the user's code runs again."""
        if self._launcher.start_method == "fork":
            self._snapshot = self._snapshot or DatasetSnapshot(self._config.roots)

    @functools.cached_property
    def sees_shared_memory(self) -> bool:
        return may_hold_shared_memory(self._config.roots)

    def _dataset_change(self) -> str | None:
        """A later fork gets the dataset as it is then. Other children get it as it was when it was pickled."""
        if self._snapshot is None or self._launcher.start_method != "fork":
            return None
        return DatasetSnapshot(self._config.roots).change_since(self._snapshot)

    def _new_launcher(self, start_method: str) -> Launcher:
        may_rescue = Patch.PICKLING.is_on or not self._config.is_stock
        return Launcher(self._config, self._config.roots, start_method, may_rescue=may_rescue)

    def _start_worker(self, process: WorkerProcess) -> WorkerHandle:
        worker = WorkerHandle(self._launcher, process)
        self._selector.register(worker.channel.socket, selectors.EVENT_READ, worker)
        self._workers.insert(process.worker_id, worker)
        return worker

    def _end_worker(self, worker: WorkerHandle) -> None:
        self._selector.unregister(worker.channel.socket)
        self._workers.remove(worker)
        worker.join()

    def grow(self, workers: int) -> None:
        """Start workers until there are so many, unless new ones would read other samples than the old."""
        if workers > len(self) and not self._dataset_change():
            for worker_id in range(len(self), workers):
                worker = self._start_worker(WorkerProcess(worker_id, workers, self._base_seed))
                if self._start:
                    worker.start_epoch(self._start)

    def retire_down_to(self, workers: int) -> None:
        while len(self._workers) > workers and not self._workers[-1].jobs:
            self._end_worker(self._workers[-1])

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """An error or Ctrl-C within a message may lose it, and later replies would be taken for other jobs'."""
        if self.closed or os.getpid() != self._pid:
            raise RuntimeError(
                "this DataLoader iterator has no workers here any more. Call iter(loader) for a new one."
            )
        try:
            yield
        except BaseException:
            self._close()
            raise

    def start_epoch(self, starts: Sequence[StartEpoch]) -> None:
        """The tasks of an epoch that was broken off are still done first, as in torch, so the random draws agree."""
        self._start = starts[0] if starts else self._start
        if self._start and (self._config.is_stream or not self._start.is_seeded):
            for job in [worker.jobs[-1] for worker in self._workers if worker.jobs]:
                self.wait([job])
        for worker, start in zip(self._workers, starts, strict=True):
            worker.start_epoch(start)

    def assign(self, plan: ShardPlan) -> None:
        for worker in self._workers:
            worker.start = worker.start and worker.start._replace(plan=plan)
            worker.channel.post(plan)

    def submit(self, job: Job) -> Job:
        job.pickled = job.pickled or pickled_indices(job.drawn)
        with self._closing_on_error():
            self._workers[job.worker_id].post(job)
        return job

    def backlogs(self) -> list[int]:
        return [len(worker.jobs) for worker in self._workers]

    def withdraw(self, worker_id: int) -> list[Job]:
        return self._workers[worker_id].withdraw()

    def withdraw_all_but(self, wanted: Collection[Job]) -> None:
        for worker in self._workers:
            if any(job not in wanted for job in worker.jobs):
                for job in worker.withdraw():
                    if job in wanted:
                        self.submit(job)

    def wait(self, jobs: Collection[Job], meanwhile: Callable[[], None] = lambda: None) -> Job:
        start = time.monotonic()
        if len(jobs) > 1:
            self.poll()
        while not (done := [job for job in jobs if job.done]):
            meanwhile()
            self._wait_a_while(next(iter(jobs)), start)
        return done[0] if len(done) == 1 else min(done, key=lambda job: job.finished)

    def _wait_a_while(self, job: Job, start: float) -> None:
        status, worker = own_page().fields, self._workers[job.worker_id]
        was_importing = self._timeout > 0 and Patch.SLOW_START.is_on and any(w.is_importing for w in self._workers)
        deadline = max(start, self._last_reply, self._last_importing) + self._timeout
        status[Field.AWAITED_PID], status[Field.AWAITED_SINCE] = worker.pid, int(start * 1e9)
        try:
            self.poll(max(deadline - time.monotonic(), 0) if self._timeout > 0 else _RECHECK_SECONDS)
        finally:
            status[Field.AWAITED_PID] = NONE
        if was_importing:
            self._last_importing = time.monotonic()
        if job.done or worker not in self._workers:
            return
        # As in torch, the timeout counts from the last reply of any worker.
        if self._timeout > 0 and time.monotonic() > max(start, self._last_reply) + self._timeout:
            self._time_out_unless_importing(worker, job, was_importing)
        if self._after_death and time.monotonic() - start > _RECHECK_SECONDS:
            with self._closing_on_error():
                self._after_death.raise_if_stuck(worker, self._workers, self._slowest_batch)

    def _time_out_unless_importing(self, worker: WorkerHandle, job: Job, was_importing: bool) -> None:
        if not was_importing and time.monotonic() > self._last_importing + self._timeout:
            activity = "still starting" if worker.is_starting else f"loading {self._describe(worker.jobs[0])}"
            stack = worker.status.current_stack()
            raise explanations.timeout_error(self._timeout, worker.pid, job.worker_id, activity, stack)
        Patch.SLOW_START.record("slow start", f"timeout={self._timeout} did not count the workers' imports")

    def poll(self, timeout: float = 0) -> None:
        unsent = [worker.channel for worker in self._workers if worker.channel.has_unsent]
        can_wait = self._workers and not self.closed  # Windows refuses to wait on no socket.
        ready = self._selector.select(min(timeout, 0.001 if unsent else _RECHECK_SECONDS)) if can_wait else []
        with self._closing_on_error():
            for link in unsent:
                link.flush()
            for key, _ in ready:
                if key.data in self._workers:
                    self._read(key.data)
            if timeout and (now := time.monotonic()) - self._last_check > _RECHECK_SECONDS:
                self._last_check = now
                for worker in list(self._workers):
                    self._look_at(worker)

    def _look_at(self, worker: WorkerHandle) -> None:
        if worker not in self._workers:
            return
        if not worker.process.is_alive():
            self._read(worker, is_dead=True)
        elif self._may_stop_forking(worker) and (fault := fork_faults.in_deadlock(worker)):
            self._read(worker)  # Its last replies.
            if worker in self._workers:
                self._start_again_without_fork(worker, fault)

    def _read(self, worker: WorkerHandle, *, is_dead: bool = False) -> None:
        try:
            while True:
                worker.channel.read_some()
                while worker in self._workers and (taken := worker.channel.take()):
                    message, descriptors = taken
                    if isinstance(message, NewSlab):
                        worker.slabs.add(message, descriptors[0])
                    else:
                        self._accept(worker, Reply.from_plain(message))
                if not is_dead or worker not in self._workers:
                    return
        except BlockingIOError:
            pass
        except EOFError:
            is_dead = True
        if is_dead:
            self._replace_dead(worker)

    def _accept(self, worker: WorkerHandle, reply: Reply) -> None:
        outcome, job = reply.outcome, worker.jobs[0]
        if reply.missing_object and Patch.IN_PROCESS_FALLBACK.is_on:
            raise TransferError(reply.missing_object)
        for failure in (outcome, *(failure for _, failure in reply.errors)):
            fault = fork_faults.in_failure(failure) if isinstance(failure, Failure) else None
            if fault and self._may_stop_forking(worker):
                return self._start_again_without_fork(worker, fault)
        if isinstance(outcome, Failure):
            job.outcome = explanations.FailedBatch.of(job, outcome, reply.failed_sample, self._config)
        elif isinstance(outcome, PackedBatch):
            job.outcome = batch = ReceivedBatch(outcome, worker.slabs)
            self.largest_batch = max(self.largest_batch, batch.size if job.seeds else 0)
        job.done, job.report, job.warnings, job.finished = True, reply.report, reply.warnings, reply.timing.finished
        job.skipped = [(number, failure.rebuild()) for number, failure in reply.errors]
        worker.answer(reply)
        if self.wants_spares:
            self.wants_spares, start = False, time.monotonic()
            self._launcher.start_spares(len(self._workers))
            self._stats.spare_seconds += time.monotonic() - start
        self._stats.add(reply.timing)
        self._stats.needs_workers |= reply.needs_workers
        self._last_reply, self._slowest_batch = time.monotonic(), max(self._slowest_batch, sum(reply.timing[:3]))
        if self._after_death:
            self._after_death.answered.add(worker.pid)

    def _replace_dead(self, worker: WorkerHandle) -> None:
        from torchferry._loader.workers.replacement import StuckAfterDeath, why_not_replace

        process = worker.process
        process.join(_RECHECK_SECONDS)
        process.kill()  # In case it closed its channel and lives on.
        process.join()
        if self._may_stop_forking(worker) and (fault := fork_faults.in_death(worker)):
            return self._start_again_without_fork(worker, fault)
        death = worker.pid, process.exitcode or 0, process.worker_id
        if circumstance := why_not_replace(worker, self._config.is_stream, self._dataset_change):
            raise explanations.death_error(*death, circumstance, worker.status.last_stack())
        doing = explanations.describe_activity(job := worker.current_job, is_stream=False)
        if job:
            job.deaths += 1
        failed_starts = worker.failed_starts + 1 if worker.is_starting else 0
        self._restart(worker, replays=False).failed_starts = failed_starts
        self._after_death = StuckAfterDeath(*death)
        Patch.WORKER_RESTART.record("worker restart", f"worker {process.worker_id} died {doing} and was replaced")
        Patch.WORKER_RESTART.warn(
            f"{explanations.describe_death(*death[:2])} Worker {process.worker_id} died {doing}. "
            "It was replaced, and its batches are made again."
        )

    def _restart(self, old: WorkerHandle, *, replays: bool) -> WorkerHandle:
        """With `replays`, the new worker first does the old one's tasks again, so that it draws the same numbers."""
        base_seed, start = old.process.base_seed, old.start
        history = old.history if replays and not self._config.is_stream else None
        if history is None and old.answered and not self._config.is_stream and not (start and start.is_seeded):
            base_seed = derive_seed(base_seed, old.answered) >> 1  # The same seed would repeat the delivered draws.
            start = start and start._replace(seed=base_seed)
        self._end_worker(old)
        worker = self._start_worker(WorkerProcess(old.process.worker_id, old.process.workers, base_seed))
        if history is not None:
            worker.replay(history, old.answered)
        elif start:
            worker.start_epoch(start._replace(catches_up=True))
        for job in old.jobs:
            if not job.is_void:
                worker.post(job)
        self._stats.restarts += 1
        self._last_reply = time.monotonic()
        return worker

    def _may_stop_forking(self, worker: WorkerHandle) -> bool:
        return worker.is_forked and Patch.SPAWN_FALLBACK.is_on

    def _start_again_without_fork(self, faulty: WorkerHandle, fault: fork_faults.ForkFault) -> None:
        config = self._config
        faulty.process.kill()
        if config.is_stream and shares_state(config.dataset):
            raise RuntimeError(
                f"a forked DataLoader worker {fault.what}. It cannot be replaced, since it may have taken records from "
                f'a queue that the workers of {config.name} share. Pass multiprocessing_context="spawn".'
            )
        if self._launcher.start_method == "fork":
            fork_faults.report(fault, config)
            launcher, self._launcher = self._launcher, self._new_launcher("spawn")
            launcher.close()
        # A stream's other workers read on while they can, since not every stream can be read again up to its place.
        for worker in [faulty] if config.is_stream else [worker for worker in self._workers if worker.is_forked]:
            if worker is not faulty:
                fork_faults.kill_if_deadlocked(worker)
            self._restart(worker, replays=not shares_state(config.dataset, only_queues=True))

    def _describe(self, job: Job) -> str:
        return explanations.describe_samples(job.indices, self._config.is_stream)

    def _close(self) -> None:
        """Tell the workers to stop. They may finish the batch that they are making."""
        self.closed = True
        for worker in self._workers:
            worker.channel.close()

    def join(self) -> None:
        if os.getpid() == self._pid:
            self._close()
            with contextlib.ExitStack() as endings:  # Every worker is ended, even if Ctrl-C cuts the wait for one.
                endings.callback(self._launcher.close)
                endings.callback(self._selector.close)
                for worker in reversed(self._workers):
                    endings.callback(worker.join)
