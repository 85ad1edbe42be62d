"""Keeps the other side's modules in step with the notebook's, so that a verdict is about the code that the user has.

Functions of a module travel by name. That is sound only if both sides have the same file, the other side has imported
that very text, and what the notebook has changed in the module is changed there too.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from ...errors import TileError

_OURS = ("tilelang_core", "workbench")
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype)
#: The digest of each module's file when this process was first seen to have imported it.
_imported: dict[str, bytes] = {}

Settings = Mapping[str, Mapping[str, Any]]


@functools.cache
def _is_watched(module: types.ModuleType) -> bool:
    """The user's own modules are, and those of an installed package that write kernels."""
    scope = vars(module)
    package, file = str(scope.get("__name__")).partition(".")[0], str(scope.get("__file__"))
    if package in (*_OURS, "__main__", "__mp_main__") or not file.endswith(".py"):
        return False
    used = (each.__name__ for each in list(scope.values()) if type(each) is types.ModuleType)
    return not file.startswith(_INSTALLED) or any(name.partition(".")[0] == "tilelang_core" for name in used)


def _sources() -> dict[str, bytes]:
    whole, found = cloudpickle.list_registry_pickle_by_value(), {}
    for name, module in list(sys.modules.items()):
        is_named = type(module) is types.ModuleType and not any(f"{name}.".startswith(f"{each}.") for each in whole)
        if is_named and _is_watched(module):
            with contextlib.suppress(OSError):
                found[name] = Path(vars(module)["__file__"]).read_bytes()
    return found


def digests() -> dict[str, bytes]:
    return {name: hashlib.sha256(source.replace(b"\r\n", b"\n")).digest() for name, source in _sources().items()}


def is_stale() -> bool:
    """Whether a file has changed since this process imported it."""
    return any(_imported.get(name, digest) != digest for name, digest in digests().items())


def note_imported() -> None:
    for name, digest in digests().items():
        _imported.setdefault(name, digest)


def require_same(theirs: Mapping[str, bytes]) -> None:
    if other := [name for name, digest in digests().items() if theirs.get(name, digest) != digest]:
        fix = "copy yours there, or send it along with cloudpickle.register_pickle_by_value(module)"
        raise TileError(f"the module {other[0]} differs from yours, so the result would be another code's", fix=fix)


@functools.lru_cache(1024)
def _constants(source: bytes) -> dict[str, types.CodeType]:
    """What a module assigns without a call. A value from a call may be a fact of the machine, such as its GPU."""
    found: dict[str, types.CodeType] = {}
    with contextlib.suppress(SyntaxError):
        for stmt in ast.parse(source).body:
            if isinstance(stmt, ast.Assign | ast.AnnAssign) and stmt.value:
                targets = stmt.targets if isinstance(stmt, ast.Assign) else [stmt.target]
                for target in targets:
                    found.update(_assigned(target, stmt.value))
    return found


def _assigned(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, types.CodeType]]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for pair in zip(target.elts, value.elts, strict=False):
            yield from _assigned(*pair)
    elif isinstance(target, ast.Name) and not any(isinstance(each, ast.Call) for each in ast.walk(value)):
        yield target.id, compile(ast.Expression(value), "<constant>", "eval")


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, set, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return isinstance(value, _PLAIN)


def changed() -> Settings:
    """The constants that no longer have their file's values, and the notebook's functions that were put in a module."""
    found: dict[str, dict[str, Any]] = {}
    for module, source in _sources().items():
        scope, constants = dict(vars(sys.modules[module])), _constants(source)
        for name, value in list(scope.items()):
            with contextlib.suppress(Exception):
                is_set = name in constants and _is_plain(value) and repr(value) != repr(eval(constants[name], scope))
                if is_set or (callable(value) and value.__module__ == "__main__"):
                    found.setdefault(module, {})[name] = value
    return found


@contextlib.contextmanager
def applied(settings: Settings) -> Iterator[set[str]]:
    """Sets them for a while, in the modules that are imported. Yields the names of the other modules."""
    scopes = {module: vars(sys.modules[module]) for module in settings if module in sys.modules}
    before = {module: {name: scope.get(name) for name in settings[module]} for module, scope in scopes.items()}
    try:
        for module, scope in scopes.items():
            scope.update(settings[module])
        yield settings.keys() - scopes.keys()
    finally:
        for module, scope in scopes.items():
            scope.update(before[module])
