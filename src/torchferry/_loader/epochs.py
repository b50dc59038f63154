"""One pass over a loader's data, in this process or through its workers, in torch's order."""

import collections
import itertools
import pickle
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from torchferry._loader import explanations, repeats
from torchferry._loader.devices import Mover, Staged
from torchferry._loader.fetching import EndOfStream, Fetcher, Recipe
from torchferry._loader.pool import Job, WorkerPool
from torchferry._loader.protocol import Begin
from torchferry._loader.stats import Stats
from torchferry._loader.transport import Arrival
from torchferry._process.failures import Failure

#: Batches on the device beside the one in use. Each costs device memory.
_STAGED_AHEAD = 2


class LocalEpoch:
    def __init__(self, recipe: Recipe, indices: Iterator[Any], mover: Mover | None, stats: Stats) -> None:
        self._fetcher, self._indices, self._mover, self._stats = Fetcher(recipe), indices, mover, stats

    def __next__(self) -> Any:
        indices, start = next(self._indices), time.perf_counter()
        try:
            samples = self._fetcher.fetch(indices)
        except EndOfStream:
            raise StopIteration from None
        fetched = time.perf_counter()
        batch = self._fetcher.collate(samples, indices)
        self._stats.fetch_seconds += fetched - start
        self._stats.collate_seconds += time.perf_counter() - fetched
        return self._mover.finish(self._mover.stage(batch)) if self._mover else batch


class WorkerEpoch:
    """Each consumed batch frees one place, and the next indices are drawn then: samplers see torch's timing."""

    def __init__(
        self, pool: WorkerPool, indices: Iterator[Any], mover: Mover | None, stats: Stats, prefetch: int, in_order: bool
    ) -> None:
        self._pool, self._indices, self._mover, self._stats = pool, indices, mover, stats
        self._recipe, self._prefetch, self._in_order = pool.recipe, prefetch, in_order
        self._jobs: collections.deque[Job] = collections.deque()
        self._staged: dict[Job, Future[Staged]] = {}
        self._turns = itertools.cycle(range(len(pool)))
        compare = self._recipe.is_stream and len(pool) > 1
        pool.begin_epoch(Begin(compare=compare))
        self._fill(1 if compare else prefetch)
        #: Until these have been compared, no worker reads further: it may yet be told that it is alone.
        self._firsts = list(self._jobs) if compare else []

    @property
    def is_over(self) -> bool:
        return not self._jobs and not self._firsts

    def _fill(self, rounds: int) -> None:
        for _ in range(rounds):
            for worker_id in range(len(self._pool)):
                self._submit(worker_id)

    def _submit(self, worker_id: int) -> None:
        try:
            indices = next(self._indices)
        except StopIteration:
            return
        if self._in_order and not self._recipe.is_stream:
            worker_id = next(self._turns)
        self._jobs.append(self._pool.submit(worker_id, indices))

    def settle(self, *, wait: bool = True) -> None:
        """Compare the workers' first batches, then let them read on."""
        verdict, firsts = None, []
        for job in self._firsts:
            if not (job.done or wait):
                return
            firsts.append(self._pool.wait([job]).first)
            if verdict := repeats.judge(firsts, len(self._firsts)):
                break
        if verdict is None:
            return
        taken = [job.worker_id for job in self._firsts if job not in self._jobs]
        self._firsts = []
        if repeats.act_on(verdict, self._recipe.dataset, len(self._pool), self._recipe.worker_init_fn is not None):
            self._pool.keep_one_worker()
            self._jobs.clear()
        self._fill(self._prefetch - 1)
        for worker_id in taken:
            self._submit(worker_id)

    def _next_job(self) -> Job:
        if self._firsts and self._firsts[0] not in self._jobs:
            self.settle()
        if not self._jobs:
            raise StopIteration
        job = self._pool.wait([self._jobs[0]] if self._in_order or self._firsts else self._jobs)
        self._jobs.remove(job)
        if self._firsts:
            self.settle(wait=False)
        elif job.outcome is not None:
            self._submit(job.worker_id)
        return job

    def __next__(self) -> Any:
        while (job := self._next_job()).outcome is None:  # That worker's stream has ended.
            pass
        outcome, job.outcome = job.outcome, None
        if isinstance(outcome, Failure):
            raise explanations.raised_in_worker(outcome, job.worker_id, self._pool.describe(job))
        if self._mover is None:
            return self._open(outcome, job)
        future = self._staged.pop(job, None)
        self._stage_ahead(self._mover)
        return self._mover.finish(future.result() if future else self._mover.stage(self._open(outcome, job)))

    def _open(self, arrival: Arrival, job: Job) -> Any:
        start = time.perf_counter()
        batch = arrival.open()
        opened = time.perf_counter()
        self._stats.transport_seconds += opened - start
        if not self._recipe.collates:
            batch = self._recipe.collate(batch, pickle.loads(job.indices))
            self._stats.collate_seconds += time.perf_counter() - opened
        return batch

    def _stage_ahead(self, mover: Mover) -> None:
        if not self._recipe.collates:  # The user's collate_fn runs in the user's thread, when its batch is asked for.
            return
        self._pool.exchange(0)
        for job in itertools.islice(self._jobs, _STAGED_AHEAD):
            if isinstance(job.outcome, Arrival) and job not in self._staged:
                self._staged[job] = mover.stage_ahead(job.outcome.open)
