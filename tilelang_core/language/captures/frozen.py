"""What an object holds, and keys that are equal only for values that trace alike."""

from __future__ import annotations

import collections
import enum
import functools
import types
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..values.scalars import Value

MISSING = object()
#: Values that hold nothing else and never change.
ATOMS = frozenset(
    {int, float, complex, bool, str, bytes, range, type(None), type(...), type(NotImplemented), object}
    | {torch.dtype, torch.device, torch.layout, torch.finfo, torch.iinfo, torch.Size, type(torch.__version__)}
)
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, types.MappingProxyType)
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, bytearray)
#: Classes written in C, all of whose state `contents` sees or is fixed.
_OPEN = {object, int, float, str, slice, types.SimpleNamespace, functools.partial, *_MAPPINGS, *_COLLECTIONS}
_COMPILED = (types.WrapperDescriptorType, types.MethodDescriptorType)
_DEEPEST = 8


class Identity:
    """Stands for an object by its address, and keeps it alive so that the address is not used again."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.target is self.target


def is_compiled(kind: type) -> bool:
    """Whether a class is written in C, so that its instances can hold what Python does not show."""
    is_static = not kind.__flags__ & (1 << 9)  # Py_TPFLAGS_HEAPTYPE
    own = vars(kind)
    wraps_c = any(isinstance(each, _COMPILED) and each.__objclass__ is kind for each in own.values())
    return is_static or wraps_c or getattr(own.get("__new__"), "__self__", None) is kind


class _Storage(NamedTuple):
    container: Any  #: The built-in class that holds the items, if one does.
    slots: tuple[Any, ...]
    has_dict: bool
    is_value: bool  #: An equal object is as good as the object itself.


@functools.lru_cache(maxsize=1024)
def _storage(kind: type) -> _Storage | None:
    compiled = [base for base in kind.__mro__ if is_compiled(base)]
    if not _OPEN.issuperset(compiled):
        return None
    slots = [
        each
        for base in kind.__mro__
        for name, each in vars(base).items()
        if type(each) is types.MemberDescriptorType and not name.endswith("__")
    ]
    container = compiled[0] if issubclass(kind, _MAPPINGS + _COLLECTIONS) else None
    is_value = kind.__eq__ is not object.__eq__ or kind is functools.partial  # type: ignore[comparison-overlap]
    return _Storage(
        container, tuple(slots), kind.__dictoffset__ != 0, is_value and not issubclass(kind, int | float | str)
    )


def contents(value: Any) -> list[Any] | None:
    """All that an object holds, found without running its own code; None if it can hold more than Python shows."""
    storage = _storage(type(value))  # type: ignore[arg-type]
    if storage is None:
        return None
    container, slots, has_dict, _ = storage
    found = []
    if container in _MAPPINGS:
        found = [*container.keys(value), *container.values(value)]
    elif container is not None:
        found = [*container.__iter__(value)]
    for slot in slots:
        try:
            found.append(slot.__get__(value))
        except AttributeError:
            found.append(MISSING)
    if has_dict:
        attributes = object.__getattribute__(value, "__dict__")
        found += len(attributes), *attributes, *attributes.values()
    return found


def freeze(value: Any, depth: int = 0) -> Hashable:
    """A key in which 1, 1.0 and True all differ.

    Containers and objects that compare by value go in by their contents, a tensor by all but its elements, and
    anything else by its identity. What the key leaves out is for `Captures` to watch.
    """
    kind: Any = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is float:
        return float, value.hex()
    if kind is complex or kind is torch.finfo or kind is torch.iinfo or kind is range:
        return kind, repr(value)
    if kind in ATOMS or isinstance(value, enum.Enum | np.dtype):
        return kind, value
    if isinstance(value, str) and kind.__module__.startswith("tilelang_core."):
        return kind, value
    if isinstance(value, Value):
        return Value, repr(value), value.held
    if isinstance(value, torch.Tensor):
        strides = value.stride() if value.layout is torch.strided else None
        return kind, value.shape, strides, value.dtype, value.device, value.requires_grad
    if isinstance(value, np.generic) or (kind is np.ndarray and not value.dtype.hasobject):
        return kind, value.dtype, value.shape, value.strides, value.tobytes()
    if kind is types.MethodType:
        return Identity(value.__func__), freeze(value.__self__, depth + 1)
    storage = _storage(kind)
    if storage is not None and storage.is_value and depth < _DEEPEST:
        return kind, *[freeze(item, depth + 1) for item in contents(value) or ()]
    return (kind, value) if storage is None and kind.__hash__ is not None else Identity(value)
