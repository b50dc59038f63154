"""Tensors and arrays of one shape, stacked: straight into shared memory where `allocation` offers it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchferry._collate import allocation

# From this many dimensions on, torch.stack passes a channels-last layout on to its result.
_LAYOUT_DIMENSIONS = 4

# From this size on, the C library maps fresh pages for each batch, and faulting them in costs more than the copy.
# NumPy asks for huge pages there, and torch does not.
_HUGE = 32 * 2**20

_ALIGNMENT = 64  # Torch's own. The bits that a matrix product gives can depend on it.
_CPU = torch.device("cpu")


def stack_tensors(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Stack dense tensors, with the promotion, gradients and subclasses of torch.stack."""
    first, in_worker = tensors[0], allocation.shared_allocator is not None
    if first.nbytes * len(tensors) >= (allocation.LARGE if in_worker else _HUGE):
        is_contiguous = in_worker or first.ndim < _LAYOUT_DIMENSIONS or first.is_contiguous()
        if is_contiguous and all(_is_plain(each, first.dtype) for each in tensors):
            return torch.stack(list(tensors), out=new_batch((len(tensors), *first.shape), first.dtype))
    batch = torch.stack(list(tensors))
    return batch.contiguous() if in_worker else batch  # As batches from torch's workers are.


def _is_plain(value: Any, dtype: torch.dtype) -> bool:
    """Whether `out=` would keep all that there is to this value."""
    if type(value) is not torch.Tensor or value.dtype is not dtype:
        return False
    return value.is_cpu and not value.requires_grad and not value.is_quantized


def stack_arrays(arrays: Sequence[Any]) -> torch.Tensor | None:
    """Stack arrays without making a tensor of each. None if they are not plain and alike."""
    first = arrays[0]
    dtype, shape = first.dtype, first.shape
    if tensor_dtype(dtype) is None or not shape or (len(shape) >= _LAYOUT_DIMENSIONS and not first.flags.c_contiguous):
        return None
    for array in arrays:
        if type(array) not in (np.ndarray, np.memmap) or array.dtype != dtype or array.shape != shape:
            return None
    batch = new_batch((len(arrays), *shape), tensor_dtype(dtype))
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
    return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, tuple(shape))


@functools.cache
def tensor_dtype(dtype: np.dtype[Any]) -> Any:
    """Return torch's dtype for NumPy's, or None if it has none."""
    try:
        return torch.from_numpy(np.empty(0, dtype)).dtype
    except (TypeError, ValueError):
        return None
