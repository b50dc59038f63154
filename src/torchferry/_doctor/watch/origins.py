"""Where in the user's code each loader was made. It is kept on the loader, so that it travels to a rank with it."""

import functools
import sys
from typing import Any

import torch.utils.data
from torch.utils.weak import WeakIdKeyDictionary

from torchferry._doctor.records import Stack
from torchferry._doctor.watch.notes import frames, is_users, looking_at, user_stack

_ORIGIN = "_torchferry_origin"
#: Subclasses' constructors, and Lightning's wrapper around them.
_CONSTRUCTORS = ("__init__", "wrapper")

_living = WeakIdKeyDictionary()


def origin_of(loader: Any) -> Stack:
    origin: Stack = vars(loader).get(_ORIGIN) or user_stack()
    return origin


def _find_origin(dataset: Any) -> Stack:
    """Accelerate and Lightning rebuild the user's loader around the same dataset. Theirs stands for that one."""
    maker = next(frame for frame in frames(sys._getframe(1)) if frame.f_code.co_name not in _CONSTRUCTORS)
    if not is_users(maker.f_code.co_filename):
        wrapped = getattr(dataset, "__dict__", {}).get("dataset") if _is_accelerates(dataset) else dataset
        for earlier in reversed(list(_living.keys())):
            if earlier.dataset is wrapped:
                return origin_of(earlier)
    return user_stack()


def _is_accelerates(dataset: Any) -> bool:
    return type(dataset).__module__.startswith("accelerate.")


def watch() -> None:
    loader_class: Any = torch.utils.data.DataLoader
    construct = loader_class.__init__

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        with looking_at("where a loader was made"):
            vars(self)[_ORIGIN] = _find_origin(self.dataset)
            _living[self] = None

    loader_class.__init__ = __init__
