"""What the loop does between two batches. A loop that calls backward trains; much that is wrong there is right in
evaluation."""

import functools
import sys
import types
from typing import Any

import torch

#: A mark is an object that is replaced at each call. torch.compile would guard on a counter, and compile again.
marks = types.SimpleNamespace(backward=None, join=None)


def _mark_calls(owner: Any, name: str, mark: str) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def marked(*args: Any, **kwargs: Any) -> Any:
        setattr(marks, mark, object())
        return original(*args, **kwargs)

    setattr(owner, name, marked)


def watch() -> None:
    _mark_calls(torch.autograd, "backward", "backward")
    if module := sys.modules.get("torch.distributed.algorithms.join"):  # Absent from builds without distributed.
        _mark_calls(module.Join, "__enter__", "join")
