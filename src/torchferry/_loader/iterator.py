"""The iterator that takes the place of torch's, on our DataLoader and, under `run`, on any other."""

import dataclasses
import multiprocessing
import time
from multiprocessing import util
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe

from torchferry import _torch_private as private
from torchferry._loader.devices import Mover, resolve_device
from torchferry._loader.epochs import LocalEpoch, WorkerEpoch
from torchferry._loader.fetching import Recipe
from torchferry._loader.options import Options, options_of
from torchferry._loader.pool import WorkerPool
from torchferry._loader.stats import stats_of


def _close(pool: WorkerPool | None, mover: Mover | None) -> None:
    if mover:
        mover.close()
    if pool is not None:
        pool.close()


class LoaderIterator(private.BaseIterator):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        options, self._stats = options_of(loader), stats_of(loader)
        device = None if options.device is None else resolve_device(options.device)
        self._mover = Mover(device, self.pins_memory) if device or self.pins_memory else None
        self._pool: WorkerPool | None = None
        self._epoch: LocalEpoch | WorkerEpoch | None = None
        self._persistent = loader.persistent_workers
        if loader.num_workers == 0:
            self._epoch = LocalEpoch(Recipe.of(loader), self.indices, self._mover, self._stats)
            return
        self._pool = self._start_workers(loader, options)
        # Runs when the iterator is dropped, and at exit before multiprocessing ends its daemons.
        self._close = util.Finalize(self, _close, (self._pool, self._mover), exitpriority=10)
        self.start_epoch(loader)

    def _start_workers(self, loader: Any, options: Options) -> WorkerPool:
        if loader.prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0 when there are workers")
        loader.check_worker_number_rationality()
        recipe = dataclasses.replace(Recipe.of(loader), collates=options.collate_in == "worker")
        start_method = (loader.multiprocessing_context or multiprocessing).get_start_method()
        return WorkerPool(recipe, loader.num_workers, self.base_seed, start_method, loader.timeout, self._stats)

    def start_epoch(self, loader: Any) -> None:
        assert self._pool is not None, "only persistent workers are reset"
        if self._pool.closed:  # They ended in an error, and the user goes on.
            self._pool = self._start_workers(loader, options_of(loader))
            self._close = util.Finalize(self, _close, (self._pool, self._mover), exitpriority=10)
        elif isinstance(self._epoch, WorkerEpoch):
            self._epoch.settle()
        self.restart_sampler(loader)
        in_order = getattr(loader, "in_order", True)
        self._epoch = WorkerEpoch(self._pool, self.indices, self._mover, self._stats, loader.prefetch_factor, in_order)

    def next_batch(self) -> Any:
        if self._epoch is None:
            raise StopIteration
        start = time.perf_counter()
        try:
            batch = next(self._epoch)
        except StopIteration:
            if isinstance(self._epoch, WorkerEpoch) and self._epoch.is_over and not self._persistent:
                self._shutdown_workers()
            raise
        finally:
            self._stats.wait_seconds += time.perf_counter() - start
        self._stats.batches += 1
        return batch

    # Programs use these two of torch's private names to end workers early.

    @property
    def _workers(self) -> list[Any]:
        return [] if self._pool is None else self._pool.processes

    def _shutdown_workers(self) -> None:
        if self._pool is not None:
            self._epoch = None
            self._close()


def make_iterator(loader: Any) -> Any:
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe) or not private.loader_is_supported():
        options_of(loader).refuse_unless_default("torch's own iterator, which runs DataPipes,")
        return private.torch_iterator(loader)
    return LoaderIterator(loader)
