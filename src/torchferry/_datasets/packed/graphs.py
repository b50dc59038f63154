"""PyG graphs as plain values: their stores' attributes, and their class's answers on how to batch them.

The answers (`num_nodes`, `__cat_dim__`, `__inc__`) are asked once, while packing, so that a batch needs no call a
graph. They form one int64 vector: for each store its node count, then for each of its attributes
[cat dim, rank of the increment, *its shape, *its values]. An empty vector leaves the batching to PyG.
"""

import functools
import hashlib
import operator
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from torchferry._datasets.packed.buffers import Rows

#: In the vector: a store with no `batch`, a cat dim of None, and an attribute that is batched as a list.
NO_NODES, NEW_AXIS, NO_INCREMENT = -1, -128, -1

_RULES = ("__inc__", "__cat_dim__", "num_nodes")
_STORE_STATE = {"_mapping", "_parent", "_key", "_cached_attr"}


@functools.cache
def library() -> Any:
    import torch_geometric.data

    return torch_geometric.data


def is_plain_graph_class(cls: type) -> bool:
    if "torch_geometric.data" not in sys.modules:
        return False
    return issubclass(cls, (library().Data, library().HeteroData)) and not issubclass(cls, library().Batch)


@functools.lru_cache(maxsize=256)  # These are abstract base classes, for which issubclass is slow.
def _is_heterogeneous(cls: type) -> bool:
    return issubclass(cls, library().HeteroData)


@functools.cache
def _blank_state(heterogeneous: bool) -> dict[str, Any]:
    return dict(vars(library().HeteroData() if heterogeneous else library().Data()))


def _holds_only_attributes(graph: Any) -> bool:
    blank, state = _blank_state(_is_heterogeneous(graph.__class__)), vars(graph)
    if state.keys() != blank.keys():
        return False
    has_stock_helpers = all(state[key] is value for key, value in blank.items() if isinstance(value, type))
    return has_stock_helpers and all(vars(store).keys() <= _STORE_STATE for store in graph.stores)


def is_blank(graph: Any) -> bool:
    return _holds_only_attributes(graph) and [len(store) for store in graph.stores] == [0]


def take_apart(graph: Any) -> tuple[dict[Any, dict[str, Any]], Rows] | None:
    """Return ({store key: attributes}, answers), or None if the graph holds more than that."""
    if not _holds_only_attributes(graph):
        return None
    return {store._key: store._mapping for store in graph.stores}, answers_of(graph)


def rebuild(cls: type, state: tuple[dict[Any, dict[str, Any]], Rows]) -> Any:
    return new_graph(cls, state[0])


def new_graph(cls: type, stores: dict[Any, dict[str, Any]]) -> Any:
    """Build a graph around these attribute dicts, without its class's __init__."""
    heterogeneous, storage = _is_heterogeneous(cls), library().storage
    graph: Any = object.__new__(cls)
    state, parent = vars(graph), weakref.ref(graph)
    state.update(_blank_state(heterogeneous))

    def new_store(kind: type, key: Any) -> Any:
        store: Any = object.__new__(kind)
        vars(store).update(_mapping=stores[key], _parent=parent)
        if key is not None:
            vars(store)["_key"] = key
        return store

    if heterogeneous:
        state["_global_store"] = new_store(storage.BaseStorage, None)
        state["_node_store_dict"] = {key: new_store(storage.NodeStorage, key) for key in stores if isinstance(key, str)}
        state["_edge_store_dict"] = {key: new_store(storage.EdgeStorage, key) for key in stores if type(key) is tuple}
    else:
        state["_store"] = new_store(storage.GlobalStorage, None)
    return graph


def answers_of(graph: Any) -> Rows:
    try:
        return np.array(list(_answers(graph)), np.int64)
    except Exception:  # The graph is still a good sample. PyG raises the error if it is ever batched.
        return np.empty(0, np.int64)


def _answers(graph: Any) -> Iterator[int]:
    for store in graph.stores:
        if type(key := store._key) is tuple and not {key[0], key[-1]} <= graph._node_store_dict.keys():
            raise KeyError(key)  # Asking for its increments would add the missing node type to the user's graph.
        has_batch = isinstance(store, library().storage.NodeStorage) and store.can_infer_num_nodes
        yield operator.index(store.num_nodes or 0) if has_batch else NO_NODES
        for name, value in store._mapping.items():
            if type(value) not in (torch.Tensor, int, float, bool) or name in ("num_nodes", "ptr"):
                yield from (0, NO_INCREMENT)
                continue
            dim = graph.__cat_dim__(name, value, store) if type(value) is torch.Tensor else 0
            yield NEW_AXIS if dim is None else operator.index(dim)
            gains_axis = type(value) is torch.Tensor and (dim is None or value.ndim == 0)  # Before PyG asks.
            increment = graph.__inc__(name, value.unsqueeze(0) if gains_axis else value, store)
            if type(increment) is int or isinstance(increment, np.int64):
                yield from (0, int(increment))
            elif increment.dtype is torch.int64:
                yield from (increment.ndim, *increment.shape, *increment.flatten().tolist())
            else:
                raise TypeError(increment.dtype)


def rules_signature(cls: type) -> str:
    """Digest the code that a subclass adds to the batching rules, and its methods that this code names."""
    own = [base for base in cls.__mro__[:-1] if not base.__module__.startswith(("torch_geometric.", "abc", "typing"))]
    names, parts = list(_RULES), []
    for name in names:  # Grows while it is walked.
        for member in (vars(base).get(name) for base in own):
            function = member.fget if isinstance(member, property) else member
            if isinstance(function, types.FunctionType):
                parts.append((name, _stable(function.__code__)))
                names += [used for used in function.__code__.co_names if used not in names]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16] if parts else ""


def _stable(constant: object) -> object:
    if isinstance(constant, types.CodeType):
        return constant.co_code, constant.co_names, [_stable(each) for each in constant.co_consts]
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
