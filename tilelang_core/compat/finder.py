"""Serves the modules of `paths.py`, and makes `import tilelang` mean this package."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from ..errors import TileError
from .paths import PATHS

_ALIAS, _OURS = "tilelang", __name__.partition(".")[0]


def _real_name(name: str) -> str:
    inner = name.partition(".")[2]
    return inner if inner.partition(".")[0] == "tvm" else f"{_OURS}.{inner}"


def _children(path: str) -> list[str]:
    return [each.rpartition(".")[2] for each in PATHS if each.rpartition(".")[0] == path]


def _child(path: str, name: str) -> ModuleType:
    if f"{path}.{name}" not in PATHS:
        raise AttributeError(f"module '{_OURS}.{path}' has no attribute {name!r}")
    return importlib.import_module(f"{_OURS}.{path}.{name}")


def _gather(module: ModuleType, path: str, homes: dict[str, str]) -> None:
    gathered = {}
    vars(module)["__getattr__"] = functools.partial(_child, path)
    for home, names in homes.items():
        for name in names.split(", "):
            theirs, _, ours = name.partition(" as ")
            gathered[ours or theirs] = getattr(importlib.import_module(f"{_OURS}.{home}"), theirs)
    vars(module).update(gathered, __all__=sorted(gathered))


class PathTableFinder:
    """A finder and its loader. Each name of a module gives the very same object, so that none is loaded twice."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package == _ALIAS and sys.modules.get(_ALIAS) is sys.modules[_OURS]:
            exists = _real_name(name) in sys.modules or importlib.util.find_spec(_real_name(name)) is not None
        else:
            exists = package == _OURS and inner in PATHS
        return ModuleSpec(name, self, is_package=bool(_children(inner))) if exists else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's usual module will do."""

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        package, _, path = name.partition(".")
        if package == _ALIAS:
            module = importlib.import_module(_real_name(name))
        elif isinstance(source := PATHS[path], str):
            module = importlib.import_module(f"{_OURS}.{source}")
        else:
            _gather(module, path, source)
        sys.modules[name] = module
        for child in _children(path) if path in PATHS else ():
            vars(module).setdefault("__path__", [])
            if PATHS[f"{path}.{child}"] == path:  # Left to Python, importing `engine.lower` would replace the function.
                sys.modules[f"{name}.{child}"] = module
                vars(module).setdefault(child, module)


def alias() -> None:
    """Make `import tilelang` and its submodules resolve to this package, for the rest of the process."""
    ours = sys.modules[_OURS]
    if sys.modules.setdefault(_ALIAS, ours) is not ours:
        raise TileError(
            f"another package named {_ALIAS} was imported from {getattr(sys.modules[_ALIAS], '__file__', None)}",
            fix="restart Python, and call alias() before anything imports it",
        )
