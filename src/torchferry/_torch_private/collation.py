"""Torch's table of collate functions, which programs extend, and the functions that it starts with."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data._utils import collate as _stock

Rules = dict[Any, Callable[..., Any]]

TENSOR_RULE, ARRAY_RULE = _stock.collate_tensor_fn, _stock.collate_numpy_array_fn

STOCK_RULES: Rules = {
    Tensor: TENSOR_RULE,
    np.ndarray: ARRAY_RULE,
    (np.bool_, np.number, np.object_): _stock.collate_numpy_scalar_fn,
    float: _stock.collate_float_fn,
    int: _stock.collate_int_fn,
    str: _stock.collate_str_fn,
    bytes: _stock.collate_str_fn,
}


def current_rules() -> Rules:
    """Looked up at each use, since a program may replace the table."""
    return _stock.default_collate_fn_map
