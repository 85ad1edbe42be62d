"""The class of `JITKernel.params`."""

from ..runtime.launch.plan import KernelParam

__all__ = ["KernelParam"]
