"""Timing and checking kernels."""

from .runtime.comparison import torch_assert_close
from .runtime.profiler import Profiler
from .runtime.supply import TensorSupplyType, get_tensor_supply
from .runtime.timing import do_bench

__all__ = ["Profiler", "TensorSupplyType", "do_bench", "get_tensor_supply", "torch_assert_close"]
