"""What goes through multiprocessing's queues and pipes under `run`.

Stock pickling is tried first, so the receiver needs no torchferry and small messages stay fast. Our own pickler is
imported only when that fails.
"""

import io
import os
from collections.abc import Callable

import torch

from torchferry import _platform
from torchferry import _torch_private as private
from torchferry._errors import TransferError, also_a
from torchferry._serialization import stock
from torchferry._serialization.pickle_context import Destination, InheritedDescriptor, SentDescriptor
from torchferry._serialization.reduction import Call, Reduced
from torchferry._serialization.stock_picklers import DryRun, NeedsRescue, StockPickler

#: After this many storages, the rest of the message is counted before any more are shared.
_COUNT_AFTER = 64
#: The last descriptors below the limit, which are not spent on received storages.
_SPARE_DESCRIPTORS = 32


class _MessagePickler(StockPickler):
    message: object
    storages: list[torch.UntypedStorage]

    def reduce_memory(self, obj: object) -> Reduced:
        if isinstance(obj, torch.UntypedStorage):
            if len(self.storages) == _COUNT_AFTER:
                (dry_run := DryRun(Destination.MESSAGE)).dump(self.message)
                if dry_run.has_too_many_storages(already_sent=_COUNT_AFTER):
                    raise NeedsRescue
            if not obj.is_shared():
                stock.shared_unasked.add(obj)
            self.storages.append(obj)
        return NotImplemented

    def undo(self) -> None:
        super().undo()
        for storage in self.storages:
            private.release_shared_file(storage)


def dump_message(obj: object, protocol: int | None = None) -> memoryview:
    pickler = _MessagePickler(file := io.BytesIO(), protocol)
    pickler.message, pickler.storages = obj, []
    try:
        pickler.dump(obj)
    except Exception as stock_error:
        pickler.undo()
        try:
            return dump_rescued(obj, protocol)
        except TransferError as error:
            if not isinstance(stock_error, NeedsRescue):
                raise also_a(error, stock_error) from stock_error
            # What stock pickling dumps must still go: the receiver may never load it, or have it after all.
            try:
                return stock.dumps(obj, protocol)
            except Exception as unchecked_error:
                raise also_a(error, unchecked_error) from unchecked_error
    return file.getbuffer()


def dump_rescued(obj: object, protocol: int | None = None) -> memoryview:
    """Pickle a message with our own pickler. Its tensors are shared live, as stock pickling shares them."""
    from torchferry._serialization.memory import out_of_band, sharing
    from torchferry._serialization.pickler import serialize_whole

    pickled = serialize_whole(obj, "message", Destination.MESSAGE, protocol)
    if not pickled.out_of_band.tensors:
        return memoryview(pickled.graph)
    blocks, _, layout = pickled.out_of_band.cut(trim=False)
    places, _ = sharing.share(blocks, (), pickled.context)
    return stock.dumps(Call(out_of_band.load_with_tensors, pickled.graph, layout.tensors, places), protocol)


def receive_storage(rebuild: Callable[..., object], cls: type, sent: SentDescriptor, size: int) -> object:
    """torch keeps a descriptor for each storage that arrives. When they run out, map the storage and keep none."""
    fd = sent.detach()
    # torch keeps a duplicate, which gets the lowest free number. `fd` may sit far below, where a thread closed a file.
    os.close(lowest_free := os.dup(fd))
    if lowest_free < _platform.descriptor_limit() - _SPARE_DESCRIPTORS:
        return rebuild(cls, InheritedDescriptor(fd), size)
    try:
        return torch.frombuffer(_platform.map_file(fd, size), dtype=torch.uint8).untyped_storage()
    finally:
        os.close(fd)


class _CopyPickler(StockPickler):
    def reduce_memory(self, obj: object) -> Reduced:
        if isinstance(obj, torch.Tensor | torch.UntypedStorage):
            raise NeedsRescue
        return NotImplemented


def dump_copy(obj: object, name: str) -> bytes:
    """Pickle for a live process that may read the bytes more than once, so tensors are copied and not shared."""
    pickler = _CopyPickler(file := io.BytesIO())
    try:
        pickler.dump(obj)
    except Exception:
        from torchferry._serialization.pickler import serialize_whole
        from torchferry._serialization.standalone import to_bytes

        pickler.undo()
        return to_bytes(serialize_whole(obj, name, Destination.MESSAGE))
    return file.getvalue()
