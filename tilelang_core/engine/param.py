"""The class of `JITKernel.params`."""

from ..runtime.plan import KernelParam

__all__ = ["KernelParam"]
