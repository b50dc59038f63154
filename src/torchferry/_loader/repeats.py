"""Tell whether each worker is reading the same stream, from the first batch of each.

Losing a record is worse than repeating one, so only a stream that is plainly repeated is changed.
"""

import enum
import hashlib
import io
import pickle
import random
import types
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch

from torchferry import _torch_private as private
from torchferry._errors import repaired, warn_once
from torchferry._loader.protocol import FirstBatch

#: These ask only whether they are in a worker, to choose their memory.
_COLLATE_MODULES = ("torch.utils.data._utils.collate", "torch_geometric.data.collate")


class _ContentPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Equal content gives equal bytes, wherever the memory lies and whichever process made the class."""

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            dense = obj.detach().cpu().to_dense().resolve_conj().reshape(-1).clone()
            return str(obj.dtype), tuple(obj.shape), hashlib.blake2b(dense.view(torch.uint8).numpy()).digest()
        return obj.__qualname__ if isinstance(obj, type | types.FunctionType) else None


def content_digest(obj: Any) -> bytes | None:
    """None if the object cannot be compared."""
    try:
        _ContentPickler(file := io.BytesIO()).dump(obj)
    except Exception:
        return None
    return hashlib.blake2b(file.getbuffer(), digest_size=16).digest()


def _global_generators() -> list[bytes]:
    states = (random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state().numpy())
    return [pickle.dumps(state) for state in states]


class Observer:
    """In a worker: watches a stream while it makes its first batch."""

    def __init__(self) -> None:
        self._looked = False
        self._before: list[bytes] = []
        private.watch_worker_info(self._note_caller)

    def _note_caller(self, caller: types.FrameType) -> None:
        self._looked |= caller.f_globals.get("__name__") not in _COLLATE_MODULES

    def start(self) -> None:
        self._looked, self._before = False, _global_generators()

    def describe(self, samples: Any) -> FirstBatch:
        # A stream that drew from its worker's own seed may differ later, even if it begins alike.
        drawn = [after for before, after in zip(self._before, _global_generators(), strict=True) if after != before]
        return FirstBatch(self._looked, content_digest((samples, drawn)))


class Verdict(enum.Enum):
    #: It shards itself, or has nothing to deliver.
    FINE = enum.auto()
    SAME = enum.auto()
    DIFFERENT = enum.auto()


def judge(firsts: Sequence[FirstBatch | None], workers: int) -> Verdict | None:
    """None means that the next worker's first batch is needed too. A missing batch is an error or an empty stream."""
    if any(first is None or first.looked for first in firsts):
        return Verdict.FINE
    digests = {first.digest for first in firsts if first}
    if None in digests or len(digests) > 1:
        return Verdict.DIFFERENT
    return Verdict.SAME if len(firsts) == workers else None


def act_on(verdict: Verdict, stream: Any, workers: int, has_init: bool) -> bool:
    """Warn as the verdict deserves, and return whether to go on with one worker."""
    name = type(stream).__qualname__
    cure = "Give each worker its share in __iter__, as in: for path in torchferry.shard(self.paths)"
    if verdict is Verdict.SAME and not has_init:
        repaired("repeated stream", f"each worker was reading all of {name}; one worker read it once instead")
        warn_once(
            f"each of the {workers} workers was reading all of {name}, so every record would have come {workers} "
            f"times. One worker now reads it once. For parallel speed: {cure[0].lower()}{cure[1:]}"
        )
        return True
    if verdict is Verdict.SAME:
        warn_once(
            f"all {workers} workers began {name} with the same batch, so every record probably comes {workers} times. "
            f"Nothing was changed, since worker_init_fn may shard it. {cure}"
        )
    elif verdict is Verdict.DIFFERENT and not has_init:
        warn_once(
            f"{name} never calls get_worker_info(). If it shuffles a fixed set of records, each comes {workers} times, "
            f"once from each worker; if it draws fresh samples, all is well. Nothing was changed. {cure}"
        )
    return False
