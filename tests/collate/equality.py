"""Equality down to types, dtypes, key order and bits, for samples and batches."""

import dataclasses
import struct
import sys
from collections import deque
from collections.abc import Mapping

import numpy as np
import torch


def assert_same(got, wanted, where="value"):
    assert type(got) is type(wanted), f"{where}: {type(got)} is not {type(wanted)}"
    graphs = sys.modules.get("torch_geometric.data.data")
    if isinstance(wanted, torch.Tensor):
        assert _describe(got) == _describe(wanted), f"{where}: {got} is not {wanted}"
    elif isinstance(wanted, np.ndarray | np.generic) and wanted.dtype != object:
        assert (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes()), where
    elif isinstance(wanted, np.ndarray):
        assert_same(got.tolist(), wanted.tolist(), where)
    elif isinstance(wanted, float):
        assert struct.pack("d", got) == struct.pack("d", wanted), where
    elif graphs and isinstance(wanted, graphs.BaseData):
        assert vars(got).keys() == vars(wanted).keys(), where
        assert all(store._parent() is got for store in got.stores), where
        assert_same(_stores(got), _stores(wanted), where)
    elif isinstance(wanted, Mapping):
        assert_same(list(got), list(wanted), f"{where}.keys()")
        for key in wanted:
            assert_same(got[key], wanted[key], f"{where}[{key!r}]")
    elif isinstance(wanted, list | tuple | deque):
        assert len(got) == len(wanted), where
        for at, item in enumerate(wanted):
            assert_same(got[at], item, f"{where}[{at}]")
    elif dataclasses.is_dataclass(wanted):
        assert_same(_attributes(got), _attributes(wanted), where)
    else:
        assert got == wanted, f"{where}: {got!r} is not {wanted!r}"


def _describe(tensor):
    dense = tensor.detach().to_dense().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    bits = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).view(-1).view(torch.uint8).tolist()
    return tensor.dtype, tensor.shape, tensor.layout, tensor.requires_grad, bits


def _stores(graph):
    ignored = ("_parent", "_cached_attr")
    return [
        (type(store).__name__, {key: value for key, value in sorted(vars(store).items()) if key not in ignored})
        for store in graph.stores
    ]


def _attributes(instance):
    names = {field.name for field in dataclasses.fields(instance)} | set(getattr(instance, "__dict__", ()))
    return {name: getattr(instance, name) for name in sorted(names)}
