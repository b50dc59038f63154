"""Patches Lightning's step that calls `prepare_data`, once the program has imported it under either of its names."""

import functools
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from typing import Any

_CONNECTORS = frozenset(
    f"{package}.trainer.connectors.data_connector" for package in ("lightning.pytorch", "pytorch_lightning")
)


def _patch(module: Any) -> None:
    connector_class = getattr(module, "_DataConnector", None)  # Lightning 1 has other names, and is left as it is.
    if connector_class is None:
        return
    original = connector_class.prepare_data

    @functools.wraps(original)
    def prepare_data(connector: Any) -> None:
        from torchferry._activation.prepared_data import shared_between_ranks

        with shared_between_ranks(connector.trainer, module.call):
            original(connector)

    connector_class.prepare_data = prepare_data


class _PatchingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        _patch(module)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _CONNECTORS else None
        if spec is None or spec.origin is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return None
        spec.loader = _PatchingLoader(name, spec.origin)
        return spec


def watch_lightning() -> None:
    sys.meta_path.insert(0, _Finder())
    for name in _CONNECTORS & sys.modules.keys():
        _patch(sys.modules[name])
