"""Tensors and arrays of one shape, stacked: straight into shared memory where `allocation` offers it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchferry._collate import allocation

# From this many dimensions on, torch.stack passes a channels-last layout on to its result.
_LAYOUT_DIMENSIONS = 4


def stack_tensors(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Stack dense tensors, with the promotion, gradients and subclasses of torch.stack."""
    listed = list(tensors)
    if allocation.shared_allocator is None:
        return torch.stack(listed)
    first = listed[0]
    if first.nbytes * len(listed) >= allocation.LARGE and all(_is_plain(each, first.dtype) for each in listed):
        return torch.stack(listed, out=allocation.shared_output((len(listed), *first.shape), first.dtype))
    return torch.stack(listed).contiguous()  # As batches from torch's workers are.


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
    shared = allocation.shared_output(shape, dtype)
    return torch.empty(shape, dtype=dtype, device="cpu") if shared is None else shared


@functools.cache
def tensor_dtype(dtype: np.dtype[Any]) -> Any:
    """Return torch's dtype for NumPy's, or None if it has none."""
    try:
        return torch.from_numpy(np.empty(0, dtype)).dtype
    except (TypeError, ValueError):
        return None
