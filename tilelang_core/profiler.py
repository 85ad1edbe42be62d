"""Timing and checking kernels."""

from .runtime.checking.assert_close import torch_assert_close
from .runtime.checking.supply import TensorSupplyType, get_tensor_supply
from .runtime.timing.timer import do_bench
from .runtime.tuning.profiler import Profiler

__all__ = ["Profiler", "TensorSupplyType", "do_bench", "get_tensor_supply", "torch_assert_close"]
