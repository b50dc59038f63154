"""Act on a module of another library once the program has imported it, without ever importing it ourselves."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

Action = Callable[[Any], None]


class _Loader(importlib.machinery.SourceFileLoader):
    action: Action

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self.action(module)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Action) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == self._name else None
        if spec is None or spec.origin is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return None
        loader = spec.loader = _Loader(name, spec.origin)
        loader.action = self._action
        return spec


def when_imported(name: str, action: Action) -> None:
    """Call `action` with a submodule of a package: now if it is there, and whenever its source has just been run."""
    sys.meta_path.insert(0, _Finder(name, action))
    if name in sys.modules:
        action(sys.modules[name])
