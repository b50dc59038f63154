"""Tell whether each worker is reading the same stream, from the first batch of each.

Losing a record is worse than repeating one, so only a stream that is plainly repeated is changed.
"""

import enum
from collections.abc import Sequence
from typing import Any

from torchferry._errors import repaired, warn_once
from torchferry._loader.protocol import FirstBatch


class Verdict(enum.Enum):
    #: It shards itself, or has nothing to deliver.
    FINE = enum.auto()
    SAME = enum.auto()
    DIFFERENT = enum.auto()


def judge(firsts: Sequence[FirstBatch | None], workers: int) -> Verdict | None:
    """None means that the next worker's first batch is needed too. A missing batch is an error or an empty stream."""
    if any(first is None or first.looked or first.sharded for first in firsts):
        return Verdict.FINE
    # A stream that drew from its worker's own seed may differ later, even if it begins alike.
    digests = {(first.digest, first.draws) for first in firsts if first}
    if len(digests) > 1 or any(digest is None for digest, _ in digests):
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
