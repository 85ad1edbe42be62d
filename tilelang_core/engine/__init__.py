"""The names that scripts import from `tilelang.engine`."""

from ..runtime.jit.decorator import lower
from .callback import register_cuda_postproc_callback, register_hip_postproc_callback
from .param import KernelParam

__all__ = ["KernelParam", "lower", "register_cuda_postproc_callback", "register_hip_postproc_callback"]
