"""What a loader and its workers say to each other. A worker answers every Task, in order, with one Reply."""

from typing import Any, NamedTuple

from torchferry._transfer.cargo import Layout


class Begin(NamedTuple):
    """An epoch starts."""

    #: Batches of the stream that an earlier worker in this place has already delivered.
    skip: int = 0
    #: Send a digest of the first batch, so that the workers' streams can be compared.
    compare: bool = False


class Alone(NamedTuple):
    """From here on this is worker 0 of 1."""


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


class FirstBatch(NamedTuple):
    #: The stream has called get_worker_info().
    looked: bool
    digest: bytes | None


class Reply(NamedTuple):
    #: A Packed, a Failure, or None at the end of a stream.
    outcome: Any
    #: Seconds in fetch, collate and transport.
    seconds: tuple[float, float, float]
    dropped_slabs: list[int]
    first: FirstBatch | None
