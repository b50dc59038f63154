"""Short epochs whose workers are started anew each time, with the "spawn" start method."""

import statistics
import time
from typing import Any

import torch

from benchmarks.checksums import checksum
from benchmarks.loaders import WORKERS
from benchmarks.workload import Figure, Result, Setting, Workload

_BATCH_SIZE = 32
_BATCHES = 4
# Later epochs are repeated for this long: many of a fast loader's, one of a slow loader's.
_LATER_SECONDS = 1.0


def _epochs(loader_class: Any) -> Result:
    dataset = torch.utils.data.TensorDataset(torch.arange(_BATCHES * _BATCH_SIZE * 128).view(-1, 128))
    loader = loader_class(dataset, _BATCH_SIZE, num_workers=WORKERS, multiprocessing_context="spawn")
    seconds: list[float] = []
    checksums = set()
    while sum(seconds[1:]) < _LATER_SECONDS:
        start = time.perf_counter()
        batches = list(loader)
        seconds.append(time.perf_counter() - start)
        checksums.add(checksum(batches))
    return Result([statistics.median(seconds[1:]) * 1e3, seconds[0] * 1e3], checksum(sorted(checksums)))


def _ours(_: Setting) -> Result:
    import torchferry

    return _epochs(torchferry.DataLoader)


WORKLOADS = [
    Workload(
        "epochs",
        [
            Figure('A four-batch epoch after the first, "spawn", not persistent', "ms", target=30),
            Figure('Cold start: the first such epoch, "spawn"', "ms"),
        ],
        ours=_ours,
        peers={"torch": lambda _: _epochs(torch.utils.data.DataLoader)},
    )
]
