"""Where batches are built: in a worker, large ones go straight into shared memory."""

import math
from collections.abc import Callable, Sequence

import torch

#: Below this many bytes, copying a tensor with its message is cheaper than lending a slab for it.
LARGE = 256 * 1024

#: Set in workers. Returns a flat tensor of (count, dtype) in shared memory.
shared_allocator: Callable[[int, torch.dtype], torch.Tensor] | None = None


def shared_output(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | None:
    """Return an uninitialised contiguous CPU tensor to pass as `out=`, or None where ordinary memory is best."""
    if shared_allocator is None or (count := math.prod(shape)) * dtype.itemsize < LARGE:
        return None
    return shared_allocator(count, dtype).resize_(tuple(shape))
