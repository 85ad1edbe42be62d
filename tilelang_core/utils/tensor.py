"""Generating and comparing tensors."""

from ..runtime.comparison import torch_assert_close
from ..runtime.supply import TensorSupplyType, get_tensor_supply

__all__ = ["TensorSupplyType", "get_tensor_supply", "torch_assert_close"]
