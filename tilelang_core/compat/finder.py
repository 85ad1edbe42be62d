"""Serves the modules of `paths.py`, and under the alias every module of ours as `tilelang.X` too."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from .paths import PATHS

ALIAS, OURS = "tilelang", __name__.partition(".")[0]


def _real_name(name: str) -> str:
    inner = name.partition(".")[2]
    return inner if inner.partition(".")[0] == "tvm" else f"{OURS}.{inner}"


def _children(path: str) -> list[str]:
    return [each.rpartition(".")[2] for each in PATHS if each.rpartition(".")[0] == path]


def _child(path: str, name: str) -> ModuleType:
    if f"{path}.{name}" not in PATHS:
        raise AttributeError(f"module '{OURS}.{path}' has no attribute {name!r}")
    return importlib.import_module(f"{OURS}.{path}.{name}")


def _gather(module: ModuleType, path: str, homes: dict[str, str]) -> None:
    gathered = {}
    vars(module)["__getattr__"] = functools.partial(_child, path)
    for home, names in homes.items():
        for name in names.split(", "):
            theirs, _, ours = name.partition(" as ")
            gathered[ours or theirs] = getattr(importlib.import_module(f"{OURS}.{home}"), theirs)
    vars(module).update(gathered, __all__=sorted(gathered))


class PathTableFinder:
    """A finder and its loader. Each name of a module gives the very same object, so that none is loaded twice."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package == ALIAS and sys.modules.get(ALIAS) is sys.modules[OURS]:
            exists = _real_name(name) in sys.modules or importlib.util.find_spec(_real_name(name)) is not None
        else:
            exists = package == OURS and inner in PATHS
        return ModuleSpec(name, self, is_package=bool(_children(inner))) if exists else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's usual module will do."""

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        package, _, path = name.partition(".")
        if package == ALIAS:
            module = importlib.import_module(_real_name(name))
        elif isinstance(source := PATHS[path], str):
            module = importlib.import_module(f"{OURS}.{source}")
        else:
            _gather(module, path, source)
        sys.modules[name] = module
        for child in _children(path) if path in PATHS else ():
            vars(module).setdefault("__path__", [])
            if PATHS[f"{path}.{child}"] == path:  # Left to Python, importing `engine.lower` would replace the function.
                sys.modules[f"{name}.{child}"] = module
                vars(module).setdefault(child, module)
