"""Digests of what a contender produced."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy


def checksum(value: Any, running: int = 0) -> int:
    """Digest nested tensors, arrays, numbers and text in order. An array counts as the tensor with its contents."""
    if isinstance(value, Mapping):
        return checksum(sorted(value.items()), running)
    if isinstance(value, str):
        return zlib.crc32(value.encode(), running)
    if hasattr(value, "shape"):
        array = numpy.ascontiguousarray(numpy.asarray(value))
        return zlib.crc32(array, checksum(f"{array.dtype}{array.shape}", running))
    if isinstance(value, Iterable):
        for item in value:
            running = checksum(item, running)
        return running
    return checksum(repr(value), running)
