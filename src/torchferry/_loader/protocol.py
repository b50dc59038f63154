"""What a loader and its workers say to each other. A worker answers every Task, in order, with one Reply."""

from typing import Any, NamedTuple

from torchferry._transfer.cargo import Layout


class Role(NamedTuple):
    """What a stream's readers are told once their first batches have been compared."""

    #: A reader that is not split from the other workers, or the other ranks, takes itself for the only one.
    splits_workers: bool = True
    splits_ranks: bool = True
    #: How many records to keep a tally of, to be compared at the end.
    tally: float = 0


class FirstBatch(NamedTuple):
    """What a stream did to make its first batch."""

    #: It called get_worker_info(), or `shard`.
    looked: bool
    sharded: bool
    #: Of the samples. None if they cannot be compared.
    digest: bytes | None
    #: Of the global generators that it drew from, afterwards.
    draws: bytes | None
    #: Of its plain attributes, after worker_init_fn.
    settings: bytes | None
    #: The states, beforehand, of the generators that it drew from and that a seed does not give.
    generators: dict[str, Any]


class Bookmark(NamedTuple):
    """How far one reader has got in a stream, and all that is needed to take another reader there."""

    batches: int = 0
    ended: bool = False
    #: The pickled state of a stream that has `state_dict`.
    snapshot: bytes | None = None
    digest: bytes | None = None
    generators: dict[str, Any] | None = None

    def after(self, notes: "Notes | None", ended: bool) -> "Bookmark":
        if ended or notes is None:  # No notes come from a reader that could not begin.
            return self._replace(ended=ended)
        start = notes.first or self
        return Bookmark(self.batches + 1, False, notes.snapshot, start.digest, start.generators)


class Begin(NamedTuple):
    """An epoch starts."""

    #: The same on all ranks under `distributed=True`.
    seed: int
    epoch: int = 0
    rank: int = 0
    ranks: int = 1
    distributed: bool = False
    reseed: bool = False
    #: Take the notes that bookmarks need.
    bookmarks: bool = False
    #: Go on from here, in this role.
    resume: Bookmark | None = None
    role: Role | None = None
    #: The snapshot at the last batch of the epoch before, which this reader did not read itself.
    previous: bytes | None = None


class Task(NamedTuple):
    number: int
    #: Pickled when they were drawn, since a sampler may reuse its list.
    indices: bytes
    #: Slabs that the consumer has done with, and those of which it still cannot rule out a reader.
    freed: list[int]
    retired: list[int]
    #: A worker died on this task, so this time keep its Python stack where it outlives the process.
    traced: bool


class NewSlab(NamedTuple):
    """Comes with the slab's descriptor, ahead of the first reply that uses it."""

    slab: int
    size: int


class Packed(NamedTuple):
    """A batch. Its body holds the graph and then the small blocks, in the message or in a slab."""

    body: bytes | int
    graph_size: int
    layout: Layout
    #: (slab or None for the body, offset, size) for each block.
    tensors: list[tuple[int | None, int, int]]
    arrays: list[tuple[int | None, int, int]]
    lent: list[int]


class Notes(NamedTuple):
    """Comes with each batch of a stream, and with its end."""

    first: FirstBatch | None
    snapshot: bytes | None
    offers: list[tuple[int, int, int]]
    #: The count and the summed digests of the records so far, and whether any two differed.
    tally: tuple[int, int, bool]


class Reply(NamedTuple):
    #: A Packed, a Failure, or None at the end of a stream.
    outcome: Any
    #: Seconds in fetch, collate and transport.
    seconds: tuple[float, float, float]
    dropped_slabs: list[int]
    notes: Notes | None
