"""Cache keys for compile-time values, including those that a function takes from its globals and closure."""

from __future__ import annotations

import dataclasses
import dis
import enum
import functools
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from .values import Value

_MISSING = object()
_LIBRARIES = {"tilelang_core", "tilelang", "torch", "numpy", "tvm", *sys.stdlib_module_names}
_NUMBERS = (int, float, str, tuple, type(None), enum.Enum, torch.dtype)


class _Identity:
    """Stands for an object by its address, and keeps it alive so that the address is not used again."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.target is self.target


def freeze(value: Any, depth: int = 0) -> Hashable:
    """A key that is equal only for values that trace alike: 1, 1.0 and True all differ."""
    kind: Any = type(value)
    if kind is int or kind is str or value is None:
        return value
    if isinstance(value, float):
        return float, value.hex()
    if isinstance(value, str | bool | enum.Enum):
        return kind, value
    if isinstance(value, Value):
        return Value, repr(value), value.held
    if depth > 6:
        return _Identity(value)
    if isinstance(value, list | tuple):
        return kind, *(freeze(item, depth + 1) for item in value)
    if isinstance(value, dict):
        return dict, *((freeze(key, depth + 1), freeze(item, depth + 1)) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return frozenset(freeze(item, depth + 1) for item in value)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return kind, *(freeze(getattr(value, field.name), depth + 1) for field in dataclasses.fields(value))
    if isinstance(value, torch.Tensor):
        return _Identity(value), (0 if depth or value.is_inference() else value._version)
    own = (kind, value) if isinstance(value, Hashable) else _Identity(value)
    function = getattr(value, "__wrapped__", value) if callable(value) else None
    if isinstance(function, FunctionType) and depth == 0:
        return own, _captures_of(function).key()
    if hasattr(value, "__dict__") and not isinstance(value, ModuleType | type | FunctionType) and depth == 0:
        return own, *((name, freeze(item, 1)) for name, item in vars(value).items() if isinstance(item, _NUMBERS))
    return own


@functools.lru_cache(maxsize=64)
def _captures_of(function: FunctionType) -> Captures:
    return Captures(function)


def _paths(code: CodeType) -> Iterator[tuple[str, ...]]:
    """The outer names that some code loads, each with the attributes that it takes at once."""
    path: tuple[str, ...] = ()
    for step in dis.get_instructions(code):
        if path and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path += (step.argval,)
        elif step.opname != "EXTENDED_ARG":
            if path:
                yield path
            path = (step.argval,) if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME") else ()
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _paths(constant)


def _is_library(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return isinstance(name, str) and name.partition(".")[0] in _LIBRARIES


def _cell_reader(cell: Any) -> Callable[[], Any]:
    def read() -> Any:
        try:
            return cell.cell_contents
        except ValueError:
            return _MISSING

    return read


def _entry_reader(mapping: Any, name: str) -> Callable[[], Any]:
    return lambda: mapping.get(name, _MISSING)


def _is_fixed(value: Any) -> bool:
    return (
        all(map(_is_fixed, value))
        if isinstance(value, tuple)
        else not isinstance(value, list | dict | set | np.ndarray)
    )


class Captures:
    """Watches what a function, and the user's functions that it calls, read from outside themselves."""

    def __init__(self, function: FunctionType, also: frozenset[str] = frozenset()) -> None:
        self._function, self._also = function, also
        self._state = self._survey()
        self._excused: dict[Hashable, Hashable] = {}

    def key(self) -> Hashable:
        """Changes when one of the values does. It takes one comparison for each value while none has."""
        key = self._current()
        return self._excused.get(key, key) if self._excused else key

    def _current(self) -> Hashable:
        watched, mutable, key = self._state
        for read, value in watched:
            if read() is not value:
                watched, mutable, key = self._state = self._survey()
                break
        return (key, *map(freeze, mutable)) if mutable else key

    @contextmanager
    def excusing(self) -> Iterator[None]:
        """Keep the key through what a trace itself changes, such as a count of its calls or a table that it fills."""
        before = self.key()
        yield
        after = self._current()
        if after != before:
            self._excused = {after: before}

    def _survey(self) -> tuple[list[tuple[Callable[[], Any], Any]], list[Any], Hashable]:
        watched: list[tuple[Callable[[], Any], Any]] = []
        functions = [self._function]
        for function in functions:
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            extra = [(name,) for name in sorted(self._also)] if function is self._function else []
            for root, *attributes in dict.fromkeys([*_paths(function.__code__), *extra]):
                if root not in cells and root not in function.__globals__:
                    continue
                read = _cell_reader(cells[root]) if root in cells else _entry_reader(function.__globals__, root)
                value = read()
                while not (isinstance(value, ModuleType | FunctionType | type) and _is_library(value)):
                    watched.append((read, value))
                    owner = _owner(value, attributes[0]) if attributes else None
                    if owner is None:
                        break
                    read = _entry_reader(owner, attributes.pop(0))
                    value = read()
                called = getattr(value, "__wrapped__", value) if callable(value) else None
                if isinstance(called, FunctionType) and not _is_library(called) and called not in functions:
                    functions.append(called)
        values = [value for _, value in watched]
        fixed = [freeze(value, 1) if isinstance(value, (*_NUMBERS, Value)) else _Identity(value) for value in values]
        return watched, [value for value in values if not _is_fixed(value)], _Key(tuple(fixed))


def _owner(value: Any, attribute: str) -> Any:
    """The namespace that holds an attribute, found without running any of the user's code."""
    holders = value.__mro__ if isinstance(value, type) else (value, *type(value).__mro__)
    spaces = (getattr(holder, "__dict__", {}) for holder in holders)
    return next((space for space in spaces if attribute in space), None)


class _Key:
    """A tuple whose hash is computed once."""

    def __init__(self, items: tuple[Hashable, ...]) -> None:
        self.items, self._hash = items, hash(items)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and other.items == self.items
