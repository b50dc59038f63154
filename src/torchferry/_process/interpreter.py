"""The command line of a fresh interpreter that is like this one."""

import multiprocessing.process
import multiprocessing.spawn
import os
import subprocess
import sys


def search_path() -> list[str]:
    return [os.fspath(entry) or multiprocessing.process.ORIGINAL_DIR for entry in sys.path]  # type: ignore[attr-defined]


def command(module: str, *numbers: int) -> list[str]:
    """Call `module.main(*numbers)`. The path goes in as arguments, so that no folder's name is read as code."""
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main(*{numbers})"
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [os.fsdecode(multiprocessing.spawn.get_executable()), *flags, "-c", code, *search_path()]
