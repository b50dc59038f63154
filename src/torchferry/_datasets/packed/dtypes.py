"""The element types that arrays are stored with. A file can name no others, so never one that holds pointers."""

import functools
import re
from typing import Any

import numpy as np
import torch

# Torch's name: (the NumPy type that carries its bits, the safetensors type of its buffer).
_TENSOR_TYPES = {
    "bool": ("?", "BOOL"),
    "uint8": ("u1", "U8"),
    "int8": ("i1", "I8"),
    "uint16": ("<u2", "U16"),
    "int16": ("<i2", "I16"),
    "uint32": ("<u4", "U32"),
    "int32": ("<i4", "I32"),
    "uint64": ("<u8", "U64"),
    "int64": ("<i8", "I64"),
    "float16": ("<f2", "F16"),
    "float32": ("<f4", "F32"),
    "float64": ("<f8", "F64"),
    "complex64": ("<c8", "F32"),
    "complex128": ("<c16", "F64"),
    "bfloat16": ("<i2", "BF16"),
    "float8_e4m3fn": ("u1", "U8"),
    "float8_e4m3fnuz": ("u1", "U8"),
    "float8_e5m2": ("u1", "U8"),
    "float8_e5m2fnuz": ("u1", "U8"),
}

#: The tensor types that this version of torch has, and their names in a file.
TENSOR_NAMES: dict[torch.dtype, str] = {getattr(torch, name): name for name in _TENSOR_TYPES if hasattr(torch, name)}

# Long doubles are left out, as their bits differ between processors.
_ARRAY_TYPE = re.compile(r"[<>|](b1|[iu][1248]|f[248]|c8|c16|[mM]8(\[\w+\])?|[SU][1-9]\d*)")


def is_array_type(name: str) -> bool:
    return _ARRAY_TYPE.fullmatch(name) is not None


@functools.lru_cache(maxsize=256)
def array_type_name(dtype: np.dtype[Any]) -> str | None:
    return dtype.str if dtype.fields is None and is_array_type(dtype.str) else None


def carrier(name: str) -> np.dtype[Any]:
    """Return the NumPy type that holds the bits of a stored type."""
    return np.dtype(_TENSOR_TYPES[name][0] if name in _TENSOR_TYPES else name)


def buffer_type(name: str) -> str:
    """Return the safetensors type for values of a stored type."""
    if name in _TENSOR_TYPES:
        return _TENSOR_TYPES[name][1]
    return next((stored for bits, stored in _TENSOR_TYPES.values() if np.dtype(bits) == np.dtype(name)), "U8")
