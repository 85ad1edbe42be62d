"""What a cell's names meant when it ran.

Its controls run it again later, when other cells may have given `ref`, or a helper that `ref` calls, a new meaning.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

_UNBOUND = object()
#: A control must not keep these alive once the user has let go of them.
_HEAVY = (torch.Tensor, np.ndarray, torch.nn.Module)
_MOST_MEMBERS = 1000


class Bindings:
    """The notebook's names that some text mentions, and those that the functions among them use in turn."""

    def __init__(self, namespace: dict[str, Any], text: str) -> None:
        self._namespace = namespace
        self._values: dict[str, Callable[[], Any]] = {}
        names, seen = re.findall(r"[^\W\d]\w*", text), set[int]()
        while names:
            if (name := names.pop()) not in self._values:
                value = namespace.get(name, _UNBOUND)
                self._values[name] = _held(value)
                names += _globals_used(value, namespace, seen)

    @contextlib.contextmanager
    def restored(self) -> Iterator[list[str]]:
        """Gives the names their old meanings for a while. Yields those that have a new one and no old one left."""
        namespace = self._namespace
        old = {name: value() for name, value in self._values.items()}
        new = {name: now for name in old if (now := namespace.get(name, _UNBOUND)) is not old[name]}
        try:
            for name in new:
                _bind(namespace, name, old[name])
            yield [name for name in new if old[name] is _UNBOUND]
        finally:
            for name, value in new.items():
                if namespace.get(name, _UNBOUND) is old[name]:
                    _bind(namespace, name, value)


@contextlib.contextmanager
def preserved(namespace: dict[str, Any], names: Iterable[str]) -> Iterator[None]:
    """Afterwards these names are as they were, bound or not."""
    old = {name: namespace.get(name, _UNBOUND) for name in names}
    try:
        yield
    finally:
        for name, value in old.items():
            _bind(namespace, name, value)


def _bind(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is _UNBOUND:
        namespace.pop(name, None)
    else:
        namespace[name] = value


def _members(value: Any) -> list[Any]:
    if type(value) not in (list, tuple, dict) or len(value) > _MOST_MEMBERS:
        return []
    return list(value.values() if isinstance(value, dict) else value)


def _held(value: Any) -> Callable[[], Any]:
    """A function that gives the value back, or `_UNBOUND` once a heavy part of it has been freed."""
    if isinstance(value, _HEAVY):
        reference = weakref.ref(value)
        return lambda: _UNBOUND if (alive := reference()) is None else alive
    if not any(isinstance(member, _HEAVY) for member in _members(value)):
        return lambda: value
    kind, keys, held = type(value), list(value) if isinstance(value, dict) else [], [*map(_held, _members(value))]

    def rebuilt() -> Any:
        members = [each() for each in held]
        if any(member is _UNBOUND for member in members):
            return _UNBOUND
        return kind(zip(keys, members, strict=True) if keys else members)

    return rebuilt


def _globals_used(value: Any, namespace: dict[str, Any], seen: set[int]) -> Iterator[str]:
    """The names that calling a value may look up in the notebook."""
    if id(value) in seen:
        return
    seen.add(id(value))
    parts = [*_members(value), inspect.getattr_static(value, "__wrapped__", None)]
    if isinstance(value, types.FunctionType):
        if value.__globals__ is namespace:
            yield from _names_in(value.__code__)
        parts += value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                parts.append(cell.cell_contents)
    elif isinstance(value, functools.partial):
        parts += [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.MethodType | staticmethod | classmethod):
        parts += [value.__func__, getattr(value, "__self__", None)]
    else:
        classes = (value if isinstance(value, type) else type(value)).__mro__
        parts += [part for each in classes if each.__module__ == namespace["__name__"] for part in vars(each).values()]
    for part in parts:
        if callable(part) or isinstance(part, classmethod):
            yield from _globals_used(part, namespace, seen)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
