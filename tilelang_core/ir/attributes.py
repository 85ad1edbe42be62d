"""Typed records of the constants that a node carries. A misspelt or ill-typed one is a fault of the compiler."""

from __future__ import annotations

import difflib
import inspect
import numbers
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar

from . import nodes as n

#: A `Layout`. That class is a layer above this one, and makes itself known with `layout_class`.
AnyLayout = Annotated[Any, "a Layout"]
_layout: Any = None
_Class = TypeVar("_Class", bound=type)


def layout_class(cls: _Class) -> _Class:
    """Mark the class of `layout` attributes. TVM holds one as its `str`, and `cls.parse` reads that."""
    global _layout
    _layout = cls
    return cls


def _test(kind: Any) -> Callable[[Any], bool]:
    """Whether a value has this type. A list will do for a tuple."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind == AnyLayout:
        return lambda value: isinstance(value, _layout)
    if origin is Literal:
        return parts.__contains__
    if origin in (typing.Union, types.UnionType):
        tests = [_test(part) for part in parts]
        return lambda value: any(test(value) for test in tests)
    if origin is tuple:
        item = _test(parts[0])
        return lambda value: isinstance(value, tuple | list) and all(map(item, value))
    if kind is int:
        return lambda value: type(value) is int or (isinstance(value, numbers.Integral) and type(value) is not bool)
    return lambda value: kind is Any or isinstance(value, origin or kind)


def no_attribute(owner: str, name: str, declared: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, declared := list(declared), 1)
    advice = f"did you mean `{close[0]}`?" if close else f"it has {', '.join(declared) or 'none'}"
    return f"{owner} has no attribute `{name}`; {advice}"


class Attributes:
    """A subclass declares each attribute as a dataclass would. Giving None or False is the same as leaving one out."""

    declared: ClassVar[dict[str, Any]]
    _tests: ClassVar[dict[str, Callable[[Any], bool]]]
    _required: ClassVar[list[str]]

    def __init_subclass__(cls) -> None:
        hints = typing.get_type_hints(cls, include_extras=True)
        cls.declared = {name: kind for name, kind in hints.items() if name not in Attributes.__annotations__}
        assert not cls.declared.keys() & vars(Attributes), "an attribute would hide a method"
        cls._tests = {name: _test(kind) for name, kind in cls.declared.items()}
        cls._required = [name for name in cls.declared if not hasattr(cls, name)]

    def __init__(self, **values: Any) -> None:
        owner, held = type(self).__name__, vars(self)
        for name, value in values.items():
            if name not in self._tests:
                raise TypeError(no_attribute(owner, name, self.declared))
            if value is None or value is False:
                continue
            if not self._tests[name](value):
                kind = inspect.formatannotation(self.declared[name])
                raise TypeError(f"the attribute `{name}` of {owner} must be {kind}, but is {value!r}")
            held[name] = tuple(value) if type(value) is list else value
        if missing := [name for name in self._required if name not in held]:
            raise TypeError(f"{owner} needs the attribute `{missing[0]}`")

    @classmethod
    def from_stored(cls, stored: Any) -> Self:
        """The record of what a node holds, which was checked when the node was built."""
        record = object.__new__(cls)
        for name, value in stored.items() if stored is not None else ():
            vars(record)[str(name)] = _layout.parse(str(value)) if name == "layout" else n.plain(value)
        return record

    def stored(self) -> dict[str, Any]:
        """The attributes that were given, as plain data."""
        return {name: str(value) if name == "layout" else value for name, value in vars(self).items()}

    @property
    def given(self) -> Mapping[str, Any]:
        """The attributes that were given, to build another node with."""
        return types.MappingProxyType(vars(self))

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __bool__(self) -> bool:
        """Whether any was given."""
        return bool(vars(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.stored().items())})"

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"attributes never change; use `replace({name}=...)`")

    if not TYPE_CHECKING:  # A type checker would take any name for declared.

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(no_attribute(type(self).__name__, name, self.declared))
