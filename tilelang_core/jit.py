"""The names that scripts import from `tilelang.jit`."""

from .runtime.jit.decorator import JITImpl, jit, par_compile
from .runtime.jit.kernel import JITKernel, compile

__all__ = ["JITImpl", "JITKernel", "compile", "jit", "par_compile"]
