"""The doctor: what its watching costs, and whether its advice keeps its promise.

Each contender starts this module as a program, under `doctor` or under `run`.
"""

import dataclasses
import functools
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.checksums import checksum
from benchmarks.workload import Figure, Result, Setting, Workload, load_family

_SLOW_SAMPLES, _SAMPLE_SECONDS, _STEP_SECONDS = 256, 0.02, 0.02


class _Slow:
    def __len__(self) -> int:
        return _SLOW_SAMPLES

    def __getitem__(self, index: int) -> int:
        time.sleep(_SAMPLE_SECONDS)
        return index


def _slow_epoch(workers: int) -> Result:
    list(torch.utils.data.DataLoader([0]))  # The loader is imported off the clock.
    start, batches = time.perf_counter(), []
    for batch in torch.utils.data.DataLoader(_Slow(), 4, num_workers=workers):
        batches.append(batch)
        time.sleep(_STEP_SECONDS)
    return Result([(time.perf_counter() - start) / len(batches) * 1e3], checksum(batches))


def _start(command: list[str], setting: Setting, *job: Any) -> Result:
    path = setting.folder / "inner.json"
    program = ["-m", __name__, str(path), str(setting.scale), *map(str, job)]
    subprocess.run([sys.executable, "-m", "torchferry", *command, *program], check=True)
    return Result(**json.loads(path.read_text()))


def _consult(setting: Setting) -> None:
    result = _start(["doctor", "--json", str(setting.folder / "report.json")], setting, "slow", 0)
    (setting.folder / "before.json").write_text(json.dumps(dataclasses.asdict(result)))


def _advice(setting: Setting) -> Any:
    return json.loads((setting.folder / "report.json").read_text())["loaders"][-1]


def _before(setting: Setting) -> Result:
    return Result(**json.loads((setting.folder / "before.json").read_text()))


def _promised(setting: Setting) -> Result:
    before = _before(setting)
    return Result([before.values[0] / _advice(setting)["expected_speedup"]], before.checksum)


def _followed(setting: Setting) -> Result:
    return _start(["run"], setting, "slow", _advice(setting)["recommended_num_workers"])


def _python_work(command: str, setting: Setting) -> Result:
    return _start([command], setting, "python")


WORKLOADS = [
    Workload(
        "doctor",
        [Figure("Under the doctor: about 1 ms of Python work a sample", "ms a batch", target=0.953)],
        ours=functools.partial(_python_work, "doctor"),
        peers={"run": functools.partial(_python_work, "run")},
    ),
    Workload(
        "advice",
        [Figure("With the doctor's num_workers: 20 ms a sample, 20 ms a step", "ms a batch", target=0.8)],
        ours=_followed,
        peers={"promised": _promised},
        references={"before": _before},
        prepare=_consult,
    ),
]


def _main(path: str, scale: str, job: str, workers: str = "0") -> None:
    setting = Setting(float(scale), Path(path).parent)
    result = _slow_epoch(int(workers)) if job == "slow" else load_family("batches")["python"].ours(setting)
    Path(path).write_text(json.dumps(dataclasses.asdict(result)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
