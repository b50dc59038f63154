"""What the watched processes write down. Times are on the monotonic clock, which a machine's processes share."""

import dataclasses
from dataclasses import field
from typing import NamedTuple

#: A forked interpreter copies some megabytes whatever its dataset, so less than this tells nothing.
NOTABLE_BYTES = 20 * 2**20

#: The user's frames as "file:line", innermost first.
Stack = tuple[str, ...]


@dataclasses.dataclass(eq=False)
class Record:
    pid: int


class Sampling(NamedTuple):
    """What a loader's samplers say of themselves."""

    #: The class of the sampler that is meant to shuffle, if there is one.
    shuffler: str = ""
    has_set_epoch: bool = False
    #: Which part of the data a library has given this rank.
    share: int | None = None
    #: Every index comes once a pass.
    is_whole: bool = False
    #: Samples that a DistributedSampler adds over all ranks.
    padding: int = 0
    steps: int | None = None


@dataclasses.dataclass(eq=False)
class Pass(Record):
    """A rank begins to go through a loader."""

    start: float
    rank: int
    world_size: int
    #: Where the loader was made, and where it is being iterated.
    origin: Stack
    loop: Stack
    dataset: str
    length: int | None
    is_stream: bool
    num_workers: int
    is_persistent: bool
    is_distributed: bool
    has_worker_init: bool
    sampling: Sampling
    #: A digest for each path into the dataset that loading reads. Only with ranks or persistent workers.
    state: dict[str, int] = field(default_factory=dict)
    #: The dataset has a container with an item for each sample.
    holds_samples: bool = False
    worker_pids: list[int] = field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Progress(Record):
    """How far the pass with this start has come. Rewritten at each batch."""

    start: float
    end: float
    batches: int = 0
    #: Workers that are still in use.
    workers: int = 0
    waiting: float = 0.0
    working: float = 0.0
    working_cpu: float = 0.0
    transport: float = 0.0
    #: The part of the waiting that went to ending the workers.
    closing: float = 0.0
    is_exhausted: bool = False
    is_cut: bool = False
    has_backward: bool = False
    has_grad: bool = False
    #: Unequal step counts have been provided for.
    may_be_uneven: bool = False


@dataclasses.dataclass(eq=False)
class Wait(Record):
    """The loop of the pass with this start waited for one batch."""

    start: float
    span: tuple[float, float]


@dataclasses.dataclass(eq=False)
class Draws:
    """A generator that is stored on a worker's dataset."""

    first_state: int
    #: Digests that two generators have in common if they follow one stream. Empty until it is drawn from.
    marks: set[int] = field(default_factory=set)


@dataclasses.dataclass(eq=False)
class Reading(Record):
    """A worker, or a rank without workers, begins its part of a pass."""

    start: float
    #: The start of the pass, when it is read in the rank itself.
    local_to: float | None
    state: dict[str, int] = field(default_factory=dict)
    #: The path and the bytes of the largest container of Python objects.
    heaviest: tuple[str, int] = ("", 0)
    seeds_itself: bool = False


@dataclasses.dataclass(eq=False)
class Effort(Record):
    """What the reading with this start has cost. Rewritten at each batch."""

    start: float
    batches: int = 0
    fetch: float = 0.0
    collate: float = 0.0
    cpu: float = 0.0
    #: Every sample so far has its digest in a Batch.
    is_fully_noted: bool = True
    knows_of_workers: bool = False
    memory: int = 0
    copied_memory: int = 0
    slowest: list[tuple[float, str]] = field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Insight(Record):
    """What changes seldom in the reading with this start."""

    start: float
    #: Milliseconds by "file:line".
    hot_lines: dict[str, int] = field(default_factory=dict)
    draws: dict[str, Draws] = field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class Batch(Record):
    """One of the first batches of the reading with this start. Either list may be empty."""

    start: float
    span: tuple[float, float]
    indices: list[int]
    digests: list[int]


@dataclasses.dataclass(eq=False)
class Repair(Record):
    kind: str
    detail: str
    location: str


@dataclasses.dataclass(eq=False)
class Gap(Record):
    """Something that the doctor could not look at."""

    text: str
