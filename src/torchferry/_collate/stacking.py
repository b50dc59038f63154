"""Tensors and arrays of one shape, stacked: straight into shared memory where `allocation` offers it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from torchferry._collate import allocation, bulk

# From this many dimensions on, torch.stack passes a channels-last layout on to its result.
_LAYOUT_DIMENSIONS = 4

# From this size on, the C library maps fresh pages for each batch, and faulting them in costs more than the copy.
# NumPy asks for huge pages there, and torch does not.
_HUGE = 32 * 2**20

_ALIGNMENT = 64  # Torch's own. The bits that a matrix product gives can depend on it.
_CPU = torch.device("cpu")


def stack_tensors(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Stack dense tensors, with the promotion, gradients and subclasses of torch.stack."""
    first, listed, in_worker = tensors[0], list(tensors), allocation.shared_allocator is not None
    size = first.nbytes * len(listed)
    if size >= allocation.LARGE and all(_is_plain(each, first.dtype) for each in listed):
        if _in_torchs_worker():
            shared: torch.Tensor = default_collate(listed)
            return shared
        if in_worker or (size >= _HUGE and (first.ndim < _LAYOUT_DIMENSIONS or first.is_contiguous())):
            batch = new_batch((len(listed), *first.shape), first.dtype)
            if bulk.pays(first.nbytes, len(listed)) and (addresses := bulk.tensor_addresses(listed)):
                bulk.fill(batch, addresses)
                return batch
            return torch.stack(listed, out=batch)
    batch = torch.stack(listed)
    return batch.contiguous() if in_worker else batch  # As batches from torch's workers are.


def _in_torchs_worker() -> bool:
    """There, torch's own stacking is what builds a batch in shared memory."""
    return allocation.shared_allocator is None and get_worker_info() is not None


def _is_plain(value: Any, dtype: torch.dtype) -> bool:
    """Whether `out=` would keep all that there is to this value."""
    if type(value) is not torch.Tensor or value.dtype is not dtype:
        return False
    return value.is_cpu and not value.requires_grad and not value.is_quantized


def stack_arrays(arrays: Sequence[Any]) -> torch.Tensor | None:
    """Stack arrays without making a tensor of each. None if they have to go as tensors."""
    first = arrays[0]
    dtype, shape = first.dtype, first.shape
    if tensor_dtype(dtype) is None or not shape or (len(shape) >= _LAYOUT_DIMENSIONS and not first.flags.c_contiguous):
        return None
    if first.nbytes * len(arrays) >= allocation.LARGE and _in_torchs_worker():
        return None
    for array in arrays:
        if type(array) not in (np.ndarray, np.memmap) or array.dtype != dtype or array.shape != shape:
            return None
    batch = new_batch((len(arrays), *shape), tensor_dtype(dtype))
    if bulk.pays(first.nbytes, len(arrays)) and (addresses := bulk.array_addresses(arrays)):
        bulk.fill(batch, addresses)
    else:
        np.concatenate(arrays, out=batch.numpy().reshape(len(arrays) * shape[0], *shape[1:]))
    return torch.as_tensor(batch)  # Obeys torch.set_default_device, as default_collate does.


def new_batch(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return an uninitialised CPU tensor, in shared memory if that is best."""
    if (shared := allocation.shared_output(shape, dtype)) is not None:
        return shared
    if (size := math.prod(shape) * dtype.itemsize) < _HUGE:
        return torch.empty(*shape, dtype=dtype, device=_CPU)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    storage = torch.from_numpy(memory[start : start + size]).untyped_storage()
    return torch.empty(0, dtype=dtype, device=_CPU).set_(storage).resize_(tuple(shape))


@functools.cache
def tensor_dtype(dtype: np.dtype[Any]) -> Any:
    """Return torch's dtype for NumPy's, or None if it has none."""
    try:
        return torch.from_numpy(np.empty(0, dtype)).dtype
    except (TypeError, ValueError):
        return None
