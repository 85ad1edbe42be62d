"""The names that scripts import from `tilelang.cache`."""

from .runtime.cache import clear_cache
from .runtime.kernel import compile as cached

__all__ = ["cached", "clear_cache"]
