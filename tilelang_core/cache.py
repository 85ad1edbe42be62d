"""The names that scripts import from `tilelang.cache`."""

from .runtime.jit.cache import clear_cache
from .runtime.jit.kernel import compile as cached

__all__ = ["cached", "clear_cache"]
