"""What the loop does between two batches. Much that is wrong in training is right in evaluation."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

#: `backward` is a new object after each call. torch.compile would guard on a counter, and compile again.
marks = types.SimpleNamespace(backward=None, is_in_join=False)


def _mark_calls(owner: Any, name: str, mark: str, value: Callable[[], object]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def marked(*args: Any, **kwargs: Any) -> Any:
        setattr(marks, mark, value())
        return original(*args, **kwargs)

    setattr(owner, name, marked)


def watch() -> None:
    _mark_calls(torch.autograd, "backward", "backward", object)
    if module := sys.modules.get("torch.distributed.algorithms.join"):  # Absent from builds without distributed.
        _mark_calls(module.Join, "__enter__", "is_in_join", lambda: True)
        _mark_calls(module.Join, "__exit__", "is_in_join", lambda: False)
