"""What is known about a loader over all its epochs. It is kept beside the loader, which may be torch's own."""

import dataclasses
import weakref
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary


@dataclasses.dataclass
class Stats:
    batches: int = 0
    wait_seconds: float = 0.0
    fetch_seconds: float = 0.0
    collate_seconds: float = 0.0
    transport_seconds: float = 0.0
    restarts: int = 0
    #: Its workers use CUDA, which a fork cannot.
    cannot_fork: bool = False
    #: Ways to read its stream that a whole epoch's tally has shown to be right.
    proven_roles: set[Any] = dataclasses.field(default_factory=set)
    pools: weakref.WeakSet[Any] = dataclasses.field(default_factory=weakref.WeakSet)

    def as_dict(self) -> dict[str, int | float]:
        names = ("batches", "wait_seconds", "fetch_seconds", "collate_seconds", "transport_seconds", "restarts")
        shared = sum(pool.shared_memory for pool in list(self.pools))
        return {name: getattr(self, name) for name in names} | {"shared_memory_bytes": shared}


_stats = WeakIdKeyDictionary()


def stats_of(loader: Any) -> Stats:
    stats: Stats = _stats.setdefault(loader, Stats())
    return stats
