"""A DataLoader travels without its persistent workers, and starts its own if the receiver iterates over it."""

from typing import Any

from torch.utils.data import DataLoader

from torchferry import _torch_private as private
from torchferry._transfer.registry import rule


@rule(DataLoader)
def reduce_loader(loader: DataLoader[Any]) -> Any:
    if not vars(loader).get("persistent_workers"):
        return NotImplemented
    return object.__new__, (type(loader),), private.without_workers(loader)
