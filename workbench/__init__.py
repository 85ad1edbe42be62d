"""The notebook side of Tile Workbench: `%load_ext workbench` adds the `%%tile` cell magic.

`inspect` does the same from a script, and `diff` compares two results or kernels.

Only the names in `__all__` are public. The modules of this package are private.
"""

from __future__ import annotations

import importlib.metadata
from typing import TYPE_CHECKING, Any

from .schema import MIME_TYPE

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from .errors import UsageError, WrongResult
    from .inspection.function import inspect
    from .options.settings import run_on
    from .report.result import Result
    from .versions.difference import diff

__all__ = ["MIME_TYPE", "Result", "UsageError", "WrongResult", "diff", "inspect", "load_ipython_extension", "run_on"]

# These load on first use, so that `python -m workbench` need not wait for torch and TVM.
_HOMES = {
    "Result": "report.result",
    "UsageError": "errors",
    "WrongResult": "errors",
    "diff": "versions.difference",
    "inspect": "inspection.function",
    "run_on": "options.settings",
}


def _check_compiler() -> None:
    """An installed tilelang-core takes the place of our own copy, and pip does not know that we then depend on it."""
    try:
        theirs, ours = map(importlib.metadata.version, ("tilelang-core", "tile-workbench"))
    except importlib.metadata.PackageNotFoundError:
        return
    if theirs != ours:
        raise ImportError(f"tile-workbench {ours} cannot use tilelang-core {theirs}: install both at one version")


_check_compiler()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def load_ipython_extension(shell: InteractiveShell) -> None:
    """What `%load_ext workbench` calls."""
    from .cell.magic import install

    install(shell)
