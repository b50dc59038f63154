"""`wandb.log` in a child that has no run of its own logs to the parent's, as it does in a fork.

The child attaches only when it logs, so one that calls `wandb.init` is not disturbed, and none has to import wandb.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from torchferry._errors import repaired
from torchferry._transfer.registry import Stage, process_state_at

#: The run that the parent had when this process started.
_parents_run: str | None = None


def _own_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)


def is_parents(run: Any) -> bool:
    return run._attach_id is not None and (run._attach_id == _parents_run or run._init_pid != os.getpid())


def current_run() -> Any:
    """The run of this process, or else its parent's, attached to now. None if neither has one."""
    wandb: Any = sys.modules["wandb"]
    if wandb.run is None and _parents_run is not None:
        repaired("wandb", "a child logged to its parent's run")
        wandb._attach(_parents_run)
    elif wandb.run is not None:
        _ = wandb.run.id  # A run that a fork inherited attaches at its first public use.
    return wandb.run


def _log(*args: Any, **kwargs: Any) -> None:
    current_run().log(*args, **kwargs)


def _restore(attach_id: str) -> None:
    global _parents_run
    _parents_run = attach_id
    if "wandb" in sys.modules and _own_run() is None:
        vars(sys.modules["wandb"])["log"] = _log


@process_state_at(Stage.AFTER_OBJECTS)
def capture_run() -> Callable[[], object] | None:
    attach_id = getattr(_own_run(), "_attach_id", None) or _parents_run
    return functools.partial(_restore, attach_id) if attach_id else None
