"""The names that scripts import from `tilelang.transform`."""

from typing import TypeVar

from .runtime.options import PassConfigKey

__all__ = ["PassConfigKey", "simplify_prim_func"]

_Factory = TypeVar("_Factory")


def simplify_prim_func(factory: _Factory) -> _Factory:
    """Gives the factory back: tracing has already folded constants and dropped compile-time branches."""
    return factory
