"""Workers that raise, die and hang."""

import ctypes
import dataclasses
import errno
import itertools
import math
import multiprocessing
import os
import random
import signal
import threading
import time
import traceback

import numpy as np
import pytest
import torch
from support import QUICK_START
from torch.utils.data import IterableDataset, get_worker_info

import torchferry
from torchferry import TorchferryWarning, _errors
from torchferry._patches import Patch

METHODS = pytest.mark.parametrize("method", ["fork", "spawn"])


class Faulty:
    def __init__(self, fault, length=24):
        self.fault, self.length = fault, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == 13:
            self.fault()
        return index


def loader_of(dataset, method=QUICK_START, **options):
    return torchferry.DataLoader(dataset, 4, collate_fn=list, num_workers=2, multiprocessing_context=method, **options)


def kill_myself():
    os.kill(os.getpid(), signal.SIGKILL)


def read_null():
    ctypes.string_at(0)


class Corrupt(Exception):
    def __init__(self, path, *, code):
        super().__init__(f"cannot read {path}")
        self.code, self.rest = code, (line for line in "ab")


@METHODS
def test_an_exception_arrives_whole_and_iteration_goes_on(method):
    def fail():
        try:
            open("/no/such/file")  # noqa: SIM115
        except OSError as error:
            raise Corrupt("cat.jpg", code=7) from error

    batches = iter(loader_of(Faulty(fail), method))
    assert len(list(itertools.islice(batches, 3))) == 3
    with pytest.raises(Corrupt) as caught:
        next(batches)
    error, text = caught.value, "".join(traceback.format_exception(caught.value))
    assert (error.args, error.code) == (("cannot read cat.jpg",), 7)
    assert (error.__cause__.errno, error.__cause__.filename) == (errno.ENOENT, "/no/such/file")
    assert "in fail" in text
    assert "[12, 13, 14, 15]" in "".join(error.__notes__)
    assert list(batches) == [[16, 17, 18, 19], [20, 21, 22, 23]]


def test_an_error_in_worker_init_fn_is_raised():
    with pytest.raises(ZeroDivisionError):
        list(loader_of(range(8), worker_init_fn=lambda _: 1 / 0))


@pytest.mark.signals
@METHODS
def test_a_killed_worker_is_replaced(method, tmp_path):
    def once():
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            kill_myself()

    loader = loader_of(Faulty(once), method)
    with pytest.warns(TorchferryWarning, match=r"^DataLoader worker \(pid \d+\) is killed by signal.*replaced"):
        assert [index for batch in loader for index in batch] == list(range(24))
    assert loader.stats()["restarts"] == 1


@pytest.mark.signals
@pytest.mark.filterwarnings("ignore:DataLoader worker")
@pytest.mark.parametrize(
    ("fault", "name"), [(kill_myself, "SIGKILL"), (read_null, "SIGSEGV"), (lambda: os._exit(3), "exit code 3")]
)
def test_a_batch_that_kills_twice_is_an_error_with_the_stack(fault, name):
    with pytest.raises(RuntimeError, match=r"^DataLoader worker \(pid\(s\) \d+\) exited unexpectedly") as caught:
        list(loader_of(Faulty(fault)))
    assert all(part in str(caught.value) for part in (name, "Worker 1", "[12, 13, 14, 15]", f"in {fault.__name__}"))


@pytest.mark.signals
@pytest.mark.filterwarnings("ignore:DataLoader worker")
def test_a_worker_that_never_starts_is_not_restarted_for_ever():
    with pytest.raises(RuntimeError, match="as it was starting"):
        list(loader_of(range(8), worker_init_fn=lambda _: kill_myself()))


@pytest.mark.signals
def test_a_streams_worker_is_not_replaced():
    class Dying(IterableDataset):
        def __iter__(self):
            yield from torchferry.shard(range(20))
            kill_myself()

    with pytest.raises(RuntimeError, match=r"(?s)SIGKILL.*cannot be replayed"):
        list(loader_of(Dying()))


@pytest.mark.signals
def test_a_timeout_says_where_the_worker_is(monkeypatch):
    def wait_for_the_disk():
        time.sleep(600)

    monkeypatch.setattr("torchferry._process.status_page._DUMP_SECONDS", 30)  # For a busy machine.
    with pytest.raises(RuntimeError, match=r"(?s)^DataLoader timed out after 5 seconds.*13.*in wait_for_the_disk"):
        list(loader_of(Faulty(wait_for_the_disk), timeout=5))


class SlowToUnpickle:
    def __init__(self, seconds, dataset):
        self.seconds, self.dataset = seconds, dataset

    def __setstate__(self, state):
        vars(self).update(state)
        time.sleep(self.seconds)

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


@pytest.mark.parametrize("is_on", [True, False])
def test_a_timeout_begins_when_the_spawned_workers_have_started(is_on, monkeypatch):
    monkeypatch.setattr(Patch.SLOW_START, "is_on", is_on)
    recorded = set()
    monkeypatch.setattr("torchferry._patches.listeners", [lambda patch, _topic, _detail: recorded.add(patch)])
    loader = loader_of(SlowToUnpickle(7, range(8)), "spawn", timeout=5)
    if is_on:
        assert list(loader) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    else:
        with pytest.raises(RuntimeError, match=r"(?s)^DataLoader timed out after 5 seconds.*still starting"):
            list(loader)
    assert (Patch.SLOW_START in recorded) is is_on


@pytest.mark.parametrize("place", ["unpickling", "worker_init_fn", "sample"])
def test_a_timeout_still_ends_the_wait_for_a_spawned_worker_that_hangs(place, monkeypatch):
    def hang_in(here):
        time.sleep(600 if here == place else 0)

    # Only a hang in unpickling may have to wait for this limit.
    limit = 2 if place == "unpickling" else math.inf
    monkeypatch.setattr("torchferry._loader.workers.handle._MOST_IMPORT_SECONDS", limit)
    monkeypatch.setattr("torchferry._loader.workers.handle._EXIT_SECONDS", 0.1)
    dataset = SlowToUnpickle(600 if place == "unpickling" else 0, Faulty(lambda: hang_in("sample")))
    activity = "loading.*13" if place == "sample" else "still starting"
    with pytest.raises(RuntimeError, match=rf"(?s)^DataLoader timed out after 4 seconds.*{activity}"):
        list(loader_of(dataset, "spawn", timeout=4, worker_init_fn=lambda _: hang_in("worker_init_fn")))


@pytest.mark.signals
@pytest.mark.filterwarnings("ignore:DataLoader worker")
@pytest.mark.parametrize(("method", "kills"), [("fork", 200), ("spawn", 40)])
def test_soak_of_kills_at_random_moments(method, kills):
    class Mixed:
        def __getitem__(self, index):
            return torch.full((70_000 if index % 3 else 7,), index), "x" * (index % 5 * 9000)

    rng, seen = random.Random(0), 0
    loader = torchferry.DataLoader(
        Mixed(), None, sampler=itertools.count(), num_workers=2, multiprocessing_context=method
    )
    batches = iter(loader)

    def consume():
        nonlocal seen
        tensor, text = next(batches)
        assert (tensor.min(), tensor.max(), len(text)) == (seen, seen, seen % 5 * 9000)
        seen += 1

    for kill in range(kills):
        killer = threading.Timer(rng.random() / 200, os.kill, (rng.choice(batches._workers).pid, signal.SIGKILL))
        killer.start()
        while loader.stats()["restarts"] == kill:
            consume()
        for _ in range(6):  # Past the batches that were made again: a second death on one of those is an error.
            consume()
    assert loader.stats()["restarts"] == kills


def use_cuda():
    """What torch raises in a forked child. There need be no GPU to test what the loader does about it."""
    if multiprocessing.current_process().start_method == "fork":
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, ...")


class CudaStream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        for first in range(4 * info.id, 24, 8):
            yield from (Faulty(use_cuda)[index] for index in range(first, first + 4))


@pytest.mark.fork
@pytest.mark.parametrize(("dataset", "restarts"), [(Faulty(use_cuda), 2), (CudaStream(), 1)])
def test_workers_that_use_cuda_are_started_again_without_fork(dataset, restarts, monkeypatch):
    monkeypatch.setattr("torchferry._loader.workers.fork_faults._cannot_fork", set())
    _errors._warned.clear()
    loader = loader_of(dataset)
    with pytest.warns(TorchferryWarning, match="without fork") as caught:
        assert [[index for batch in loader for index in batch] for _ in range(2)] == [list(range(24))] * 2
    assert (sum(w.category is TorchferryWarning for w in caught), loader.stats()["restarts"]) == (1, restarts)


@pytest.mark.fork
@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
def test_a_forked_worker_is_not_replaced_from_a_dataset_that_has_changed(make):
    rows = make(range(24))
    batches = iter(loader_of(torch.utils.data.Subset(rows, range(24))))
    rows[:] = make(range(24)[::-1])
    batches._workers[0].kill()
    with pytest.raises(RuntimeError, match="dataset has changed since the workers started"):
        list(batches)


SPLIT = "train"


class Switched:
    def __init__(self):
        self.transform, self.steps = None, [abs]

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return SPLIT, index


@pytest.mark.fork
@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda data, patch: setattr(data, "transform", str), "dataset.transform"),
        (lambda data, patch: data.steps.append(str), "dataset.steps"),
        (lambda data, patch: patch.setitem(globals(), "SPLIT", "test"), "SPLIT"),
    ],
)
def test_a_forked_worker_is_not_replaced_after_an_attribute_or_a_global_has_changed(change, path, monkeypatch):
    batches = iter(loader_of(dataset := Switched()))
    change(dataset, monkeypatch)
    batches._workers[0].kill()
    with pytest.raises(RuntimeError, match=f"dataset has changed since the workers started.*{path}"):
        list(batches)


@pytest.mark.signals
@pytest.mark.filterwarnings("ignore:DataLoader worker")
def test_a_lock_that_a_dead_worker_held_gives_an_error_and_no_hang(monkeypatch):
    lock = multiprocessing.Lock()
    monkeypatch.setattr("torchferry._loader.workers.replacement._STUCK_SECONDS", 0.5)
    monkeypatch.setattr("torchferry._loader.workers.handle._EXIT_SECONDS", 3600)  # A stuck worker is not waited for.
    with pytest.raises(RuntimeError, match="lock that the dead worker held") as caught:
        list(loader_of(Faulty(lambda: lock.acquire() and kill_myself())))
    assert "status_thread" not in str(caught.value)


@pytest.mark.filterwarnings("ignore:DataLoader worker")
def test_the_time_that_a_replacement_takes_to_start_does_not_count_as_stuck(monkeypatch, tmp_path):
    def connect(_worker_id):
        if (tmp_path / "died").exists():
            time.sleep(6)

    def collate(rows):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(3)
        time.sleep(1.2)
        return rows

    monkeypatch.setattr("torchferry._loader.workers.replacement._STUCK_SECONDS", 4)
    options = {"collate_fn": collate, "worker_init_fn": connect, "multiprocessing_context": QUICK_START}
    assert list(torchferry.DataLoader(range(2), 2, num_workers=1, **options)) == [[0, 1]]


def shared_zeros():
    return torch.from_numpy(np.ctypeslib.as_array(multiprocessing.RawArray("d", 24)))


@pytest.mark.fork
@pytest.mark.parametrize("make_cache", [lambda: [None] * 24, shared_zeros])
def test_a_cache_that_was_filled_is_no_change_of_the_dataset(make_cache):
    dataset = torch.utils.data.Subset(list(range(24)), range(24))
    dataset.cache = make_cache()
    batches = iter(loader_of(dataset))
    dataset.cache[0] = 1
    batches._workers[0].kill()
    with pytest.warns(TorchferryWarning, match="replace"):
        assert [index for batch in batches for index in batch] == list(range(24))


@pytest.mark.fork
def test_a_tensor_can_grow_after_workers_were_forked():
    rows = torch.zeros(24)
    list(loader_of(rows))
    assert len(list(loader_of(rows.resize_(48)))) == 12


def test_a_frozen_exception_keeps_its_type():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    def fail():
        raise Frozen(3)

    batches = iter(loader_of(Faulty(fail)))
    try:  # pytest.raises would assign to it.
        list(batches)
    except Frozen as error:
        code = error.code
    assert code == 3
