"""The names that scripts import from `tilelang.transform`."""

import importlib
from typing import Any, TypeVar

from ..errors import TileError
from ..runtime.compiling.options import PassConfigKey

__all__ = ["PassConfigKey", "simplify_prim_func"]

_Factory = TypeVar("_Factory")


def simplify_prim_func(factory: _Factory) -> _Factory:
    """Gives the factory back: tracing has already folded constants and dropped compile-time branches."""
    return factory


def __getattr__(name: str) -> Any:
    """Upstream's passes can be imported, and say that they are absent when they are called."""
    if name == "PassContext":
        return importlib.import_module("tvm").transform.PassContext
    if not name[0].isupper():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def absent(*args: Any, **kwargs: Any) -> None:
        raise TileError(f"this compiler has no pass `{name}`", fix="`kernel.trace` shows its own passes")

    return absent
