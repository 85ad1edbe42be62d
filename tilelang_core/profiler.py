"""Timing and checking kernels."""

from .runtime.profiler import Profiler
from .runtime.supply import TensorSupplyType
from .runtime.timing import do_bench

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]
