"""Many small tensors across a process boundary: to bytes and back, and to two ranks."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import torch

import torchferry
from benchmarks.checksums import checksum
from benchmarks.graphs import graph_pairs, pairs_checksum
from benchmarks.workload import Figure, Result, Setting, Workload

_RANKS = 2
# A rank's check is on the clock, so it reads only one pair in this many.
_CHECK_STRIDE = 20


def _round_trip(dumps: Callable[[Any], bytes], loads: Callable[[bytes], Any], setting: Setting) -> Result:
    pairs = graph_pairs(setting.scaled(5_000))
    start = time.perf_counter()
    copy = loads(dumps(pairs))
    return Result([time.perf_counter() - start], pairs_checksum(copy))


def _rank(rank: int, pairs: list[Any], folder: Path) -> None:
    (folder / f"rank{rank}").write_text(f"{len(pairs)} {pairs_checksum(pairs[rank::_CHECK_STRIDE])}")


def _rank_given_bytes(rank: int, pickled: bytes, folder: Path) -> None:
    _rank(rank, cloudpickle.loads(pickled), folder)


def _time_call(call: Callable[[list[Any]], object], setting: Setting) -> tuple[float, int]:
    pairs = graph_pairs(setting.scaled(10_000))
    start = time.perf_counter()
    call(pairs)
    seconds = time.perf_counter() - start
    reports = [setting.folder / f"rank{rank}" for rank in range(_RANKS)]
    digest = checksum(report.read_text() for report in reports)
    for report in reports:
        report.unlink()
    return seconds, digest


def _our_spawn(setting: Setting) -> Result:
    def call(pairs: list[Any]) -> None:
        torchferry.spawn(_rank, args=(pairs, setting.folder), nprocs=_RANKS)

    (first, first_digest), (later, later_digest) = _time_call(call, setting), _time_call(call, setting)
    return Result([first, later], checksum([first_digest, later_digest]))


def _torch_spawn(setting: Setting) -> Result:
    def call(pairs: list[Any]) -> None:
        torch.multiprocessing.spawn(_rank_given_bytes, args=(cloudpickle.dumps(pairs), setting.folder), nprocs=_RANKS)

    # torch keeps nothing from one call to the next, so one call stands for both figures.
    seconds, digest = _time_call(call, setting)
    return Result([seconds, seconds], checksum([digest, digest]))


WORKLOADS = [
    Workload(
        "dumps",
        [Figure("dumps + loads of 5,000 PyG graph pairs", "s", target=8)],
        ours=lambda setting: _round_trip(torchferry.dumps, torchferry.loads, setting),
        peers={"cloudpickle": lambda setting: _round_trip(cloudpickle.dumps, cloudpickle.loads, setting)},
    ),
    Workload(
        "ranks",
        [
            Figure("10,000 graph pairs to two ranks, from the call to the join: first call", "s", target=2),
            Figure("10,000 graph pairs to two ranks: a later call", "s", target=2),
        ],
        ours=_our_spawn,
        peers={"torch-cloudpickle": _torch_spawn},
    ),
]
