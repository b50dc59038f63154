"""The patches of `run` and `install()`, and their way into other interpreters."""

import importlib
import os
import sys
from collections.abc import Callable, Mapping

#: On PYTHONPATH, this folder is the switch. Launchers forward PYTHON* variables, but would not forward one of ours.
SITE = os.path.join(os.path.dirname(__file__), "site")

#: Each is called once torch has been imported. Empty unless the doctor is watching.
listeners: list[Callable[[], None]] = []


def python_path(environment: Mapping[str, str]) -> str:
    """PYTHONPATH for interpreters that should run under torchferry."""
    entries = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    return os.pathsep.join([SITE, *(entry for entry in entries if entry != SITE)])


def on_torch_import() -> None:
    """Called by the sitecustomize hook. torch may be imported by one of our own modules, which is then half run."""
    patches = sys.modules.get(f"{__name__}.patches") or importlib.import_module(f"{__name__}.patches")
    if hasattr(patches, "apply"):  # If not, install() is on its way.
        patches.apply()
    for listener in listeners:
        listener()
