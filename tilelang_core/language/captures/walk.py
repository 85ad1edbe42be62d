"""Everything outside itself that a function can read while it is traced, and a quick test that none of it has changed.

The survey starts from the function and its compile-time arguments, and follows every name that their code uses. A
value that it meets is one of four things: constant; Python code, which it reads in turn; state that it can watch; or
unknown. One unknown value makes the survey incomplete, and then only tracing again can tell what the program is. So
a kind of value that nobody thought of costs time, and never gives an old kernel.
"""

from __future__ import annotations

import abc
import collections
import copy
import dataclasses
import enum
import functools
import gc
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from ...errors import TileError
from ..syntax.macros import Macro
from . import libraries
from .frozen import ATOMS, MISSING, contents, freeze, is_compiled
from .guards import Guards, Place, cell_value
from .uses import Import, Item, Manner, Use, uses_of

_MOST_VALUES = 50_000
_MOST_STEPS = 5000
#: An incomplete survey still tells the autotuner when to search again, which is worth only a little work.
_STEPS_IN_VAIN = 60
_CACHED = type(functools.cache(len))
_METHODS = (FunctionType, classmethod, staticmethod)
_BOUND = (types.MethodType, types.MethodWrapperType, types.BuiltinFunctionType)
_TUPLE_FIELD = type(vars(Item)["key"])
_C_DESCRIPTORS = (
    types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType, types.MethodDescriptorType,
    types.ClassMethodDescriptorType, _TUPLE_FIELD,
)  # fmt: skip
_PLAIN_LOOKUPS = [kind.__getattribute__ for kind in (object, type, tuple, dict, list, types.SimpleNamespace)]
_TALLIES = (list, dict, set, collections.deque, collections.Counter, collections.defaultdict)
_LABELS = {"__annotations__", "__doc__", "__name__", "__qualname__"}  #: Of a function, outside its `__dict__`.
#: What Python, `dataclasses` and `enum` note about a class.
_BOOKKEEPING = {
    "__annotations__", "__dataclass_fields__", "__dataclass_params__", "__slotnames__", "__slots__",
    "_generate_next_value_", "_member_map_", "_member_names_", "_new_member_", "_unhashable_values_",
    "_value2member_map_", "_value_repr_",
}  # fmt: skip


class Captures:
    """A survey of one call of `function`, given some of its `arguments` by name.

    `wrapper` is what is called in its place, if anything is. `hidden` holds outer names that only its annotations use.
    """

    def __init__(
        self, function: FunctionType, arguments: Mapping[str, Any], hidden: Mapping[str, Any], wrapper: Any = None
    ) -> None:
        survey = _Survey()
        survey.start(function, arguments, hidden, wrapper)
        #: What the survey could not account for, and where it is used; None if the survey is complete.
        self.unknown = survey.unknown
        #: The addresses of the arguments that are watched, so that passing one of them again needs no other check.
        self.watched = {id(value) for value in arguments.values() if not isinstance(value, torch.Tensor)}
        #: Whether everything that the survey found is as it was.
        self.holds = survey.test(list(survey.guards))
        self._is_settled = survey.test(survey.settled)
        self._is_outdated = False

    def is_current(self) -> bool:
        return not self._is_outdated and self.holds()

    def accounts_for_trace(self) -> bool:
        """Whether a trace that has just ended will give the same program for as long as `holds`."""
        self._is_outdated = self._is_outdated or not self._is_settled()
        return self.unknown is None and self.is_current()


class _Survey(Guards):
    def __init__(self) -> None:
        super().__init__()
        self.settled: list[str] = []  #: Conditions that must hold just after the trace.
        self.unknown: str | None = None
        self._seen: dict[Any, Any] = {}
        self._work: collections.deque[tuple[str, Callable[[], None]]] = collections.deque()
        self._where = ""
        self._mentioned = {"keys"}  # `dict(x)` and `**x` call it without naming it.
        self._methods: list[tuple[str, Any]] = []  #: Of classes that were met. They run only if some code names them.

    def start(
        self, function: FunctionType, arguments: Mapping[str, Any], hidden: Mapping[str, Any], wrapper: Any
    ) -> None:
        # The call's key covers the facts of a tensor, which must not be kept alive.
        given = {name: Place("", value) for name, value in arguments.items()}
        given |= {name: self.fixed(value) for name, value in arguments.items() if not isinstance(value, torch.Tensor)}
        self.function(function, {**{name: self.fixed(value) for name, value in hidden.items()}, **given})
        for value in () if wrapper is None else (wrapper, *arguments.values()):
            self.meet(value)
        for count in range(_MOST_STEPS):
            if not self._work or (self.unknown and count > _STEPS_IN_VAIN):
                break
            self._where, step = self._work.popleft()
            try:
                step()
            except Exception as error:  # Objects can fail in any way when they are looked at.
                self.give_up(f"something that raised {type(error).__name__}")
            if not self._work:
                self._meet_named_methods()
        if self._work:
            self.give_up("more values than can be watched")
        for label in sorted(self._mentioned & _LABELS):
            for each in (each for each in self._seen.values() if type(each) is FunctionType):
                self.guard(f"{self.name(each)}.{label} == {self.name(copy.copy(getattr(each, label)))}")

    def give_up(self, what: str) -> None:
        self.unknown = self.unknown or f"{what}{self._where}"

    def later(self, key: Any, held: Any, step: Callable[[], None]) -> None:
        if key not in self._seen:
            self._seen[key] = held
            self._work.append((self._where, step))

    # Code, and the places that it names

    def function(self, function: FunctionType, given: Mapping[str, Place]) -> None:
        key = id(function), *((name, place.source) for name, place in given.items())
        self.later(key, function, lambda: self._read_code(function, given))

    def _read_code(self, function: FunctionType, given: Mapping[str, Place]) -> None:
        code, own = function.__code__, self.fixed(function)
        found = uses_of(function)
        self.guard(f"{own.source}.__code__ is {self.name(code)}")
        for attribute in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, attribute):
                self.guard(f"{own.source}.{attribute} is {self.name(defaults)}")
        for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
            if parameter.default is not parameter.empty and parameter.kind is parameter.KEYWORD_ONLY:
                self.pin(Place(f"{own.source}.__kwdefaults__[{name!r}]", parameter.default))
            if parameter.default is not parameter.empty and name not in given:
                self.meet(parameter.default)
        self._mentioned |= found.mentioned
        variables: dict[str, list[Place]] = collections.defaultdict(list)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            source = f"cell({self.name(cell)})" if cell_value(cell) is MISSING else f"{self.name(cell)}.cell_contents"
            variables[name].append(Place(source, cell_value(cell)))
        for name, place in given.items():
            variables[name].append(place)
        for each in found.imports:
            self._where = f" ({code.co_filename}:{each.line})"
            if (imported := self._imported(function, each)) and each.variable:
                variables[each.variable].append(imported)
            elif imported:
                self.read(imported)
        for name in sorted(found.mentioned & libraries.ESCAPES):
            self.give_up(f"`{name}`")
        if found.mentioned & {"super", "vars"}:  # They reach variables without naming them.
            for place in (place for places in variables.values() for place in places):
                self.read(place)
        for use in found.uses:
            self._where = f" ({code.co_filename}:{use.line})"
            places = variables.get(use.name, []) if use.scope != "global" else []
            is_local = use.name in code.co_varnames or use.name in code.co_cellvars or use.name in code.co_freevars
            if use.scope == "global" or (use.scope == "either" and not is_local):
                places = [*places, self._global(function, use.name)]
            for place in places:
                self.follow(place, use)

    def _global(self, function: FunctionType, name: str) -> Place:
        space, builtins = function.__globals__, function.__builtins__  # type: ignore[attr-defined]
        if name in space:
            return Place(f"{self.name(space)}[{name!r}]", space[name])
        self.guard(f"{name!r} not in {self.name(space)}")
        value = builtins.get(name, MISSING)
        is_standard = isinstance(value, type | types.BuiltinFunctionType) and libraries.home(value) == "builtins"
        return self.fixed(value) if is_standard else Place(f"{self.name(builtins)}.get({name!r}, M)", value)

    def _imported(self, function: FunctionType, statement: Import) -> Place | None:
        """If the trace itself loads the module, a guard fails, and the next survey sees the module."""
        try:
            package = function.__globals__.get("__package__")
            name = importlib.util.resolve_name("." * statement.level + statement.module, package)
        except ImportError:
            return None
        if name not in sys.modules:
            self.guard(f"{name!r} not in {self.name(sys.modules)}")
            return None
        module = Place(f"{self.name(sys.modules)}[{name!r}]", sys.modules[name])
        return module if statement.name is None else self.attribute(module, statement.name)

    def follow(self, place: Place, use: Use) -> None:
        for step in use.steps[:-1] if use.manner is Manner.WRITTEN else use.steps:
            onward = self.item(place, step.key) if isinstance(step, Item) else self.attribute(place, step)
            if onward is None:
                return
            place = onward
        if use.manner is Manner.TESTED:
            self.guard(f"{place.source or 'M'} is {'' if place.value is None else 'not '}None")
        elif use.manner is Manner.NAMED and isinstance(place.value, type):
            self.pin(place)
        elif use.manner is not Manner.WRITTEN or not self._is_plainly_written(place, use):
            self.read(place)

    def _is_plainly_written(self, place: Place, use: Use) -> bool:
        """Whether an assignment, such as one that counts the traces, runs no code of the user's."""
        kind: Any = type(place.value)
        if not use.steps or isinstance(use.steps[-1], Item):
            is_plain = kind in _TALLIES if use.steps else kind in (int, float)
        else:
            setters = [each.__setattr__ for each in (object, type, ModuleType, types.SimpleNamespace)]
            is_plain = kind.__setattr__ in setters and not hasattr(getattr(kind, use.steps[-1], None), "__set__")
        if is_plain and place.source:
            self.guard(f"type({place.source}) is {self.name(kind)}")
        return is_plain and bool(place.source)

    def item(self, place: Place, key: int | str) -> Place | None:
        """The place of `value[key]`; or None, once whatever that can read is accounted for."""
        value = place.value
        is_in_sequence = type(value) in (list, tuple) and isinstance(key, int) and -len(value) <= key < len(value)
        if is_in_sequence or (type(value) is dict and key in value):
            return Place(f"{place.source}[{key!r}]", value[key])
        self.read(place)
        return None

    def attribute(self, place: Place, name: str) -> Place | None:
        """The place of `value.name`; or None, once whatever that can read is accounted for."""
        source, owner = place
        kind: Any = type(owner)
        if isinstance(owner, ModuleType):
            return self._module_attribute(place, name)
        if isinstance(owner, torch.Tensor) and name in libraries.TENSOR_FACTS:
            if source:
                self.guard(f"freeze({source}) == {self.name(freeze(owner))}")
            return None
        if kind in _TALLIES and name in ("append", "add", "extend"):
            self.guard(f"type({source}) is {self.name(kind)}")
            return None
        if isinstance(owner, enum.EnumMeta) and name in owner.__members__:
            return Place(f"{source}.{name}", owner.__members__[name])
        is_python = isinstance(owner, type | FunctionType) or contents(owner) is not None
        is_plain = is_python and kind not in ATOMS and kind.__getattribute__ in _PLAIN_LOOKUPS
        if is_plain and not libraries.is_constant(owner):
            return self._own_attribute(place, name)
        self.read(place)
        return None

    def _module_attribute(self, place: Place, name: str) -> Place | None:
        source, module = place
        if libraries.is_library(module):
            try:
                value = getattr(module, name)
            except (AttributeError, TileError):
                self.guard(f"{name!r} not in vars({source})")
                return None
            if libraries.is_language(module) and libraries.is_language(value):
                self.pin(place)
                return self.fixed(value)
            return Place(f"{source}.{name}", value)
        if type(module) is not ModuleType:
            self.give_up(f"the module `{module.__name__}`")
        elif name in vars(module):
            return Place(f"{source}.{name}", vars(module)[name])
        self.guard(f"{name!r} not in vars({source})")
        self.read(Place(f"vars({source}).get('__getattr__')", vars(module).get("__getattr__")))
        return None

    def _own_attribute(self, place: Place, name: str) -> Place | None:
        source, owner = place
        kind, onward = type(owner), f"{source}.{name}"
        found: Any = inspect.getattr_static(owner, name, MISSING)
        is_class = isinstance(owner, type)
        is_own = not is_class and getattr(owner, "__dict__", {}).get(name, self) is found
        fallback = getattr(kind, "__getattr__", None)
        if found is MISSING and fallback is torch.nn.Module.__getattr__:
            if hasattr(owner, name):  # A parameter, a buffer or a module.
                return Place(onward, getattr(owner, name))
        elif found is MISSING and fallback is None:
            self.guard(f"not hasattr({source}, {name!r})")
            return None
        elif found is not MISSING and (is_own or not hasattr(type(found), "__get__")):
            return Place(onward, found)
        elif type(found) in (types.MemberDescriptorType, _TUPLE_FIELD) and hasattr(owner, name):
            return Place(onward, getattr(owner, name))
        elif type(found) is staticmethod:
            return Place(onward, found.__func__)
        elif type(found) is FunctionType and not is_class and libraries.only_reports(found):
            return None
        elif type(found) is FunctionType and not is_class:
            self.guard(f"{onward}.__func__ is {self.name(found)} and {onward}.__self__ is {source}")
            self.method(found, place)
            return None
        elif type(found) is classmethod and type(found.__func__) is FunctionType:
            self.guard(f"{onward}.__func__ is {self.name(found.__func__)}")
            self.method(found.__func__, place if is_class else Place(f"type({source})", kind))
            return None
        elif type(found) is property and not is_class and fallback in (None, torch.nn.Module.__getattr__):
            self.guard(f"type({source}).{name} is {self.name(found)}")
            self.method(found.fget, place)
            return None
        if is_class and libraries.is_library(owner) and found is not MISSING:
            self.meet(getattr(owner, name, None))
        self.read(place)
        return None

    def method(self, function: Any, owner: Place) -> None:
        # Past a few steps, as in a method that calls itself on `self.next`, the object is watched as a whole.
        is_plain = type(function) is FunctionType and not libraries.is_library(function) and not vars(function)
        if is_plain and function.__code__.co_argcount and owner.source.count(".") < 8:
            self.function(function, {function.__code__.co_varnames[0]: owner})
        else:
            self.meet(function)
            self.read(owner)

    def read(self, place: Place) -> None:
        if not isinstance(place.value, torch.Tensor):
            self.pin(place)
        self.meet(place.value)

    # Values with which the trace may do anything

    def meet(self, value: Any) -> None:
        if type(value) not in ATOMS:
            self.later(id(value), value, lambda: self._examine(value))

    def _examine(self, value: Any) -> None:
        kind = type(value)
        if kind in _BOUND and not isinstance(value.__self__, ModuleType | None):
            self.meet(value.__self__)
            self.meet(getattr(value, "__func__", None))
        elif isinstance(value, Macro):
            hidden = {name: self.fixed(each) for name, each in value.definition.hidden.items()}
            self.function(value.definition.function, hidden)
        elif kind is _CACHED:
            self._cached_function(value)
        elif kind in (property, classmethod, staticmethod):
            for part in ("fget", "fset", "fdel", "__func__"):
                self.meet(getattr(value, part, None))
        elif kind is functools.cached_property:
            self.meet(value.func)
        elif kind in _C_DESCRIPTORS:
            self.meet(getattr(value, "__objclass__", None))
        elif kind is np.ndarray and not value.dtype.hasobject and value.size < _MOST_VALUES:
            self.guard(f"freeze({self.name(value)}) == {self.name(freeze(value))}")
        elif isinstance(value, torch.Tensor):
            self.give_up("the elements of a tensor")
        elif libraries.is_library(value) and self._library_value(value):
            pass
        elif kind is FunctionType:
            self.function(value, {})
            self._namespace(value, vars(value))
        elif kind is ModuleType:
            self._namespace(value, {name: each for name, each in vars(value).items() if not name.startswith("__")})
            self.meet(vars(value).get("__getattr__"))
        elif isinstance(value, type):
            self._class(value)
        else:
            self._instance(value)

    def _library_value(self, value: Any) -> bool:
        """Account for something of a library's, unless it is an instance to be treated like any other."""
        if not libraries.is_code(value):
            if callable(value) and libraries.home(value).startswith("tilelang_core.runtime"):
                self.meet(getattr(value, "__wrapped__", value.__class__))  # A jit function.
                return hasattr(value, "__wrapped__")
            return libraries.is_constant(value)
        state = libraries.state_of(value)
        if state is None:
            self.give_up(f"`{getattr(value, '__qualname__', libraries.home(value))}` of {libraries.home(value)}")
        elif state is not libraries.no_state:
            now = state()
            self.guard(f"{self.name(state)}() == {self.name(dict(now) if isinstance(now, Mapping) else now)}")
        self._mentioned |= {getattr(value, "__name__", "")} & libraries.REFLECTION
        if isinstance(value, FunctionType) and libraries.is_wrapper(value):
            for cell in value.__closure__ or ():
                self.meet(cell_value(cell))
        return True

    def _cached_function(self, function: Any) -> None:
        """A result of `functools.lru_cache` stays what it was while its entry does. Only the collector shows them."""
        held = [each for each in gc.get_referents(function) if each is not vars(function)]
        table = [each for each in held if type(each) is dict][-1]
        entries = dict(table)
        self.guard(f"same([*map({self.name(table)}.get, {self.name(entries)})], {self.name([*entries.values()])})")
        self.settled.append(f"{self.name(function)}.cache_info().misses == {function.cache_info().misses}")
        is_bounded = function.cache_info().maxsize is not None
        for each in held if is_bounded else [function.__wrapped__, *entries.values()]:
            if each is not table and not (isinstance(each, type) and libraries.is_library(each)):
                self.meet(each)

    def _namespace(self, owner: Any, values: Mapping[str, Any]) -> None:
        space, source = vars(owner), f"{self.name(owner)}.__dict__"
        self.guard(f"{source} == {self.name(dict(space))}" if space else f"not {source}")
        for name, value in values.items():
            if not (callable(value) or isinstance(value, (str, property, *_METHODS, *_C_DESCRIPTORS)) or value is None):
                self.pin(Place(f"{source}[{name!r}]", value))  # Equality takes 1 for 1.0.
            self.meet(value)

    def _class(self, kind: type) -> None:
        if is_compiled(kind):
            self.give_up(f"the class `{kind.__name__}`")
            return
        values = {name: value for name, value in vars(kind).items() if name not in _BOOKKEEPING}
        if dataclasses.is_dataclass(kind):  # What it generates reads only the fields, and calls their factories.
            values = {name: value for name, value in values.items() if not libraries.is_generated(value)}
            for field in dataclasses.fields(kind):
                self.meet(None if field.default_factory is dataclasses.MISSING else field.default_factory)
                self.meet(None if field.default is dataclasses.MISSING else field.default)
        if isinstance(kind, abc.ABCMeta):  # `register` changes what `isinstance` says.
            self.guard(f"{self.name(abc.get_cache_token)}() == {abc.get_cache_token()}")
        if isinstance(kind, enum.EnumMeta):
            members: Mapping[str, Any] = kind.__members__
            values = {name: value for name, value in values.items() if name not in members}
            for member in members.values():
                self.meet(member)
        # A library's base class can call any method.
        if all(libraries.home(base) in ("builtins", "abc") or not libraries.is_library(base) for base in kind.__mro__):
            named = [name for name, value in values.items() if isinstance(value, _METHODS) and name[-2:] != "__"]
            self._methods += [(name, values.pop(name)) for name in named]
        self._mentioned.update(vars(kind).get("__match_args__", ()))
        self._namespace(kind, values)
        self.guard(f"{self.name(kind)}.__mro__ is {self.name(kind.__mro__)}")
        for other in (*kind.__bases__, type(kind)):
            self.meet(other)

    def _meet_named_methods(self) -> None:
        is_any = not self._mentioned.isdisjoint(libraries.REFLECTION)
        for name, method in self._methods:
            if is_any or name in self._mentioned:
                self.meet(method)

    def _instance(self, value: Any) -> None:
        held, kind, source = contents(value), type(value), self.name(value)
        if held is None or len(held) > _MOST_VALUES:
            self.give_up(f"{'an' if held is None else 'a large'} object of the class `{kind.__name__}`")
            return
        if isinstance(value, enum.Enum) and all(name.startswith("_") for name in vars(value)):
            pass
        elif kind is list:
            self.guard(f"same({source}, {self.name(held)})")
        elif kind not in (tuple, frozenset):
            self.guard(f"type({source}) is {self.name(kind)} and same(contents({source}), {self.name(held)})")
        for each in (*held, kind):
            self.meet(each)
