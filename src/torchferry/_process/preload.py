"""The libraries that the fork server imports ahead, and the proof that it is still safe to fork."""

import contextlib
import importlib
import os
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from torchferry._errors import is_library_file

#: With this the server has only what `import torch` loads. Its compiler, for one, may ask CUDA as it is imported.
BARE = frozenset({"torchferry"})
#: Slow to import, and known to start nothing when imported. Other libraries are imported by each child.
CORE = BARE | {"torch", "numpy"}
HEAVY = CORE | {
    *("torchvision", "torchaudio", "torchmetrics", "torch_geometric", "timm", "lightning", "pytorch_lightning"),
    *("lightning_fabric", "transformers", "accelerate", "datasets", "pandas", "scipy", "sklearn", "sympy", "h5py"),
    *("PIL", "omegaconf", "hydra"),
}
#: Native threads whose libraries stop or restart them around a fork.
_FORK_SAFE_THREADS = ("jemalloc",)

#: Generators that libraries seeded from the system while they were imported.
_unseeded: list[random.Random] = []


def imported_here(packages: frozenset[str]) -> list[str]:
    """This process's modules from the given packages, unless a folder of the user's has that name."""
    present = {name for name in packages if is_library_file(getattr(sys.modules.get(name), "__file__", None) or "")}
    present |= CORE & packages
    return [
        name
        for name, module in sys.modules.copy().items()
        if name.partition(".")[0] in present and not name.endswith("__main__")
        if getattr(getattr(module, "__dict__", {}).get("__spec__"), "name", None) == name
    ]


@contextlib.contextmanager
def _watching(variables: set[str]) -> Iterator[None]:
    """Note the environment variables that are looked up by name, and the generators that are seeded."""
    environ, get, seed = type(os.environ), type(os.environ).__getitem__, random.Random.seed

    def noting_get(self: Any, name: Any) -> Any:
        if sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):  # Going through them all is not depending.
            variables.add(os.fsdecode(name))
        return get(self, name)

    def noting_seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None:
            _unseeded.append(self)
        seed(self, a, version)

    environ.__getitem__, random.Random.seed = noting_get, noting_seed  # type: ignore[method-assign]
    try:
        yield
    finally:
        environ.__getitem__, random.Random.seed = get, seed  # type: ignore[method-assign]


def import_all(names: Iterable[str], is_wanted: Callable[[], bool]) -> set[str]:
    """Return the environment variables that the imports read."""
    variables: set[str] = set()
    # With this, torch.cuda.is_available() answers without starting CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    with _watching(variables):
        for name in names:
            if name not in sys.modules and is_wanted():
                with contextlib.suppress(Exception):  # A child that needs it imports it, and meets the error itself.
                    importlib.import_module(name)
    return variables


def reseed() -> None:
    """Start from the system's entropy, as a fresh interpreter does. Python reseeds `random` itself after a fork."""
    import numpy
    import torch

    torch.default_generator.seed()
    numpy.random.seed()
    for generator in _unseeded:
        generator.seed()


def fork_hazard() -> str | None:
    """Why a fork of this process would not be like a fresh interpreter, if there is a reason."""
    from torchferry._torch_private import cuda_is_unsafe_to_fork

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if (pid := os.fork()) == 0:  # This also makes BLAS libraries stop the threads that they start on import.
            os._exit(cuda_is_unsafe_to_fork())
    if os.waitpid(pid, 0)[1]:
        return "an import started CUDA"
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            names.append((task / "comm").read_text().strip())
    if threading.active_count() > 1 or sum(not name.startswith(_FORK_SAFE_THREADS) for name in names) > 1:
        return "an import started threads"
    return None
