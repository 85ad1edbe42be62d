"""Generating and comparing tensors."""

from typing import Any

import torch

from ..language import dtype
from ..runtime.checking.assert_close import torch_assert_close
from ..runtime.checking.supply import TensorSupplyType, get_tensor_supply

__all__ = ["TensorSupplyType", "get_tensor_supply", "is_float8_dtype", "map_torch_type", "torch_assert_close"]


def map_torch_type(name: Any) -> torch.dtype:
    return dtype(name).as_torch()


def is_float8_dtype(name: Any) -> bool:
    return "float8" in str(name)
