"""Makes `import tilelang` mean this package."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Sequence

from .errors import TileError

_ALIAS, _OURS = "tilelang", __name__.partition(".")[0]

#: Submodules of upstream's whose public names we keep in the parent itself.
_FOLDED = {
    "tilelang.autotuner": ("capture", "param", "tuner"),
    "tilelang.engine": ("lower",),
    "tilelang.jit": ("kernel",),
    "tilelang.language": ("eager", "utils"),
    "tilelang.layout": ("fragment", "layout", "swizzle"),
    "tilelang.profiler": ("bench",),
    "tilelang.transform": ("pass_config",),
}


def _real_name(name: str) -> str:
    inner = name.removeprefix(_ALIAS)
    return inner[1:] if inner.split(".")[1:2] == ["tvm"] else _OURS + inner


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers `tilelang.X` with the very module `tilelang_core.X`, so that no module is loaded twice."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != _ALIAS:
            return None
        real = _real_name(name)
        if real not in sys.modules and importlib.util.find_spec(real) is None:
            return None
        return importlib.machinery.ModuleSpec(name, self)

    def exec_module(self, module: types.ModuleType) -> None:
        name = module.__name__
        names = [name, *(f"{name}.{part}" for part in _FOLDED.get(name, ()))]
        sys.modules.update(dict.fromkeys(names, importlib.import_module(_real_name(name))))


def alias() -> None:
    """Make `import tilelang` and its submodules resolve to this package, for the rest of the process."""
    ours = sys.modules[_OURS]
    if sys.modules.setdefault(_ALIAS, ours) is not ours:
        raise TileError(
            f"another package named {_ALIAS} was imported from {getattr(sys.modules[_ALIAS], '__file__', None)}",
            fix="restart Python, and call alias() before anything imports it",
        )
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
