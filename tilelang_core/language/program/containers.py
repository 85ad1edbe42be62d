"""Python's own mutable state under device control flow: lists, dicts, objects, iterators and outer variables.

Python runs the body of a device loop or branch once, however often the device does. So whatever the body can reach is
recorded when it is first named there, and compared when the body ends. A change that anything could see is an error.
"""

from __future__ import annotations

import dis
import functools
import gc
import itertools
import operator
import sys
from array import array
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch

from ... import ir
from ...errors import TileError
from .diagnostics import reject

_LIBRARIES = sys.stdlib_module_names | {"tilelang_core", "torch", "numpy", "tvm", "tvm_ffi", "IPython", "ipykernel"}
_ITERATORS: tuple[Any, ...] = tuple(type(iter(each)) for each in ([0], (0,), range(1), "0", {0: 0}, {0}))
_ITERATORS += tuple(type(each) for each in (reversed([0]), reversed((0,)), iter({0: 0}.values()), iter({0: 0}.items())))
#: Iterators whose state lies in other iterators.
_ADAPTERS = (map, filter, zip, enumerate, itertools.chain, itertools.islice, itertools.accumulate)
#: Iterators that do not show their state.
_OPAQUE = tuple(
    kind
    for kind in vars(itertools).values()
    if isinstance(kind, type)
    and issubclass(kind, Iterator)
    and kind not in (*_ADAPTERS, itertools.count, itertools.repeat)
)
_PLAIN_OBJECTS = (SimpleNamespace, UserDict, UserList, ChainMap)
_DATA = (list, tuple, dict, set, deque, bytearray, array, np.ndarray, torch.Tensor, *_PLAIN_OBJECTS)
_CODE = (FunctionType, MethodType, BuiltinMethodType, functools.partial, type, ModuleType)
_HOLDERS: tuple[Any, ...] = (*_DATA, *_CODE, GeneratorType, itertools.count, *_ITERATORS, *_ADAPTERS, *_OPAQUE)
_ADDERS = ("append", "extend", "add")
_FIX = "keep it in a T.alloc_var or a T.alloc_local array, or unroll the loop with a Python list, as list(range(4))"
_WHOLE, _ABSENT, _ORDER = object(), object(), object()


def is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str | bytes | np.number) and bool(a == b))


def _is_users(thing: Any) -> bool:
    home = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    return str(home).partition(".")[0] not in _LIBRARIES


def _can_hold(kind: Any) -> bool:
    return issubclass(kind, _HOLDERS) or kind.__name__ == "Macro" or _is_users(kind)


@functools.lru_cache(maxsize=1024)
def _assigned(code: CodeType) -> frozenset[str]:
    return frozenset(
        step.argval for step in dis.get_instructions(code) if step.opname in ("STORE_DEREF", "STORE_GLOBAL")
    )


def _surroundings(function: FunctionType) -> dict[str, Any]:
    code, scope = function.__code__, function.__globals__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    found = {name: scope[name] for name in code.co_names if name in scope}
    return found | {name: cell.cell_contents for name, cell in cells if cell != CellType()}


def _members(owner: type | ModuleType) -> dict[str, Any]:
    """What the user's code put in a module, or in a class and its bases."""
    spaces = filter(_is_users, owner.__mro__[::-1] if isinstance(owner, type) else [owner])
    return {name: each for space in spaces for name, each in vars(space).items()}


def _entries(thing: Any) -> dict[Any, Any]:
    """What can change in an object itself."""
    if isinstance(thing, list | deque):
        return dict(enumerate(thing))
    if isinstance(thing, OrderedDict):
        return {**thing, **{(_ORDER, position): key for position, key in enumerate(thing)}}
    if isinstance(thing, dict | set):
        return dict(thing) if isinstance(thing, dict) else dict.fromkeys(thing)
    if isinstance(thing, FunctionType):
        if not _is_users(thing):
            return {}
        assigned = _assigned(thing.__code__)
        outer = {name: value for name, value in _surroundings(thing).items() if name in assigned} if assigned else {}
        return outer | {f".{name}": value for name, value in vars(thing).items()}
    if isinstance(thing, GeneratorType):
        return {"at": thing.gi_frame.f_lasti, **thing.gi_frame.f_locals} if thing.gi_frame else {}
    if isinstance(thing, np.ndarray | itertools.count):
        return {"": thing.flat[:65536].tobytes() if isinstance(thing, np.ndarray) else repr(thing)}
    if isinstance(thing, bytearray | array):
        return {"": bytes(thing)}
    if isinstance(thing, torch.Tensor):
        return {} if thing.is_inference() else {"": thing._version}
    if isinstance(thing, _ITERATORS):
        return {"": operator.length_hint(thing)}
    if isinstance(thing, type | ModuleType):
        return {name: each for name, each in _members(thing).items() if name[:2] != "__"}
    if not isinstance(thing, _PLAIN_OBJECTS) and not _is_users(type(thing)):
        return {}
    members = _members(type(thing)).items()
    slots = {name: getattr(thing, name, None) for name, each in members if isinstance(each, MemberDescriptorType)}
    return slots | dict(getattr(thing, "__dict__", {}))


def _parts(thing: Any) -> list[Any]:
    if isinstance(thing, FunctionType):
        held = [*_surroundings(thing).values(), *vars(thing).values(), thing.__defaults__, thing.__kwdefaults__]
        return held if _is_users(thing) else []
    if isinstance(thing, GeneratorType) and (frame := thing.gi_frame):
        return [*frame.f_locals.values(), *map(frame.f_globals.get, thing.gi_code.co_names)]
    if isinstance(thing, MethodType | BuiltinMethodType):
        return [thing.__self__, getattr(thing, "__func__", None)]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if type(thing).__name__ == "Macro":
        return [getattr(thing, "__wrapped__", None)]
    if isinstance(thing, _ADAPTERS):
        return [part for part in gc.get_referents(thing) if isinstance(part, Iterator | tuple)]
    if isinstance(thing, type | ModuleType):  # Its data. Its code would lead to whole packages, and their own tallies.
        return [each for each in _entries(thing).values() if isinstance(each, list | dict | set | deque | Iterator)]
    return [*thing] if isinstance(thing, tuple) else [*_entries(thing).values(), type(thing)]


def _reachable(root: Any) -> Iterator[tuple[Any, bool]]:
    """Each object that may hold state, and whether only a function leads to it."""
    found, seen = [(root, False)], {id(root)}
    for thing, is_private in found:
        yield thing, is_private
        for part in _parts(thing):
            if _can_hold(type(part)) and id(part) not in seen:
                seen.add(id(part))
                found.append((part, is_private or isinstance(thing, FunctionType)))


@dataclass
class _Record:
    """An object that is older than a block."""

    thing: Any
    name: str
    span: ir.Span | None
    entries: dict[Any, Any]
    #: Whether new entries are taken for a helper's cache or log, on which no result depends.
    may_grow: bool
    read: set[Any] = field(default_factory=set)  #: The keys read while they held what they did before the block.
    stored: set[Any] = field(default_factory=set)


@dataclass
class _Scope:
    word: str
    repeats: bool
    records: dict[int, _Record] = field(default_factory=dict)
    own: dict[int, Any] = field(default_factory=dict)  #: What was made inside.
    named: dict[int, Any] = field(default_factory=dict)


def _key(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return key
    return operator.index(key) % max(len(container), 1) if isinstance(key, int | np.integer) else _WHOLE


class Containers:
    """Follows the device loops and branches of one trace."""

    def __init__(self) -> None:
        self._scopes: list[_Scope] = []
        #: For each object that a finished block changed: its record, the block's word, and the keys in doubt.
        self._doubtful: dict[int, tuple[_Record, str, set[Any]]] = {}
        self._checked: dict[int, Any] = {}  #: What has been read whole since a block last began or ended.

    def open(self, kind: str) -> None:
        self._checked.clear()
        self._scopes.append(_Scope("branch" if kind == "branch" else "loop", kind != "branch"))

    def made(self, value: Any) -> None:
        """A name is given this value. What the open blocks have not met by another name is their own."""
        for thing, _ in _reachable(value) if self._scopes and _can_hold(type(value)) else ():
            for scope in self._scopes:
                if id(thing) not in scope.records:
                    scope.own[id(thing)] = thing

    def named(self, name: str, value: Any) -> None:
        if not self._scopes or not _can_hold(type(value)) or id(value) in self._scopes[-1].named:
            return
        for thing, is_private in _reachable(value):
            may_grow = is_private or not (
                isinstance(thing, list | deque | set) or (thing is value and isinstance(thing, dict))
            )
            for scope in self._scopes:
                if id(thing) not in scope.own and id(thing) not in scope.records:
                    scope.records[id(thing)] = _Record(thing, name, ir.current_span.get(), _entries(thing), may_grow)
        for scope, record in self._records(value) if isinstance(value, _OPAQUE) else ():
            raise self._changed(scope, record, None)
        self._scopes[-1].named[id(value)] = value

    def _records(self, thing: Any) -> list[tuple[_Scope, _Record]]:
        return [(scope, scope.records[id(thing)]) for scope in self._scopes if id(thing) in scope.records]

    def _read(self, thing: Any, key: Any) -> None:
        if id(thing) in self._doubtful:
            record, word, keys = self._doubtful[id(thing)]
            if keys and (key is _WHOLE or key in keys or _WHOLE in keys):
                raise reject(
                    f"`{record.name}` is used after the block that changes it, a device {word}, but a Python "
                    f"{type(thing).__name__} exists only while tracing",
                    _FIX,
                )
        for _, record in self._records(thing):
            if key not in record.stored:
                record.read.add(key)

    def read_entry(self, container: Any, key: Any) -> None:
        if isinstance(container, list | dict | deque):
            self._read(container, _key(container, key))

    def read_whole(self, value: Any) -> None:
        if not (self._scopes or self._doubtful) or not _can_hold(type(value)):
            return
        if id(value) in self._checked or (isinstance(value, BuiltinMethodType) and value.__name__ in _ADDERS):
            return
        self._checked[id(value)] = value
        for thing, _ in _reachable(value):
            self._read(thing, _WHOLE)

    def store(self, container: list[Any] | dict[Any, Any], key: Any, value: Any) -> None:
        """Do `container[key] = value`."""
        slot, before = _key(container, key), _entries(container) if self._records(container) else {}
        container[key] = value
        if slot is _WHOLE:
            return
        if id(container) in self._doubtful:
            self._doubtful[id(container)][2].discard(slot)
        for scope, record in self._records(container) if not is_same(before.get(slot, _ABSENT), value) else ():
            if not scope.repeats or slot in record.read or (_WHOLE in record.read and slot not in record.stored):
                raise self._changed(scope, record, None)
            record.stored.add(slot)
            record.entries[slot] = value

    @staticmethod
    def _changed(scope: _Scope, record: _Record, where: ir.Span | None) -> TileError:
        thing = record.thing
        what = "an outer variable" if isinstance(thing, FunctionType) else f"a Python {type(thing).__name__}"
        loss = "the next iteration would not see it" if scope.repeats else "it would change whatever the condition"
        return reject(
            f"{what} is changed through `{record.name}` under a device {scope.word}, but exists only while tracing: "
            + loss,
            _FIX,
            where,
        )

    def close(self, ran_once: bool = False) -> None:
        """End a block. With `ran_once`, it turned out to be Python's own."""
        scope = self._scopes.pop()
        self._checked.clear()
        for record in () if ran_once else scope.records.values():
            entries, keys = _entries(record.thing), set(record.stored)
            if not all(is_same(entries.get(key, _ABSENT), value) for key, value in record.entries.items()):
                raise self._changed(scope, record, record.span)
            if len(entries) > len(record.entries) and not record.may_grow:
                if scope.repeats and record.read:
                    raise self._changed(scope, record, record.span)
                keys.add(_WHOLE)
            if keys:
                self._doubtful.setdefault(id(record.thing), (record, scope.word, set()))[2].update(keys)
