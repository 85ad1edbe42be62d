"""A function given to `@tilelang.jit`: which style it is in, which of its arguments are compiled in, and its trace."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from ...errors import TileError
from ..captures.frozen import freeze
from ..captures.walk import Captures
from ..control.launch import SignatureKnown
from ..ops.parameters import NamedSize, TensorType, run_time_type
from ..program.builder import symbol
from ..program.diagnostics import describe, reject, reject_as
from ..syntax.parsing import Definition, check_function
from ..syntax.scopes import inner_code
from ..values.scalars import Value, constant
from .functions import PrimFunc, Trace


class _Absent:
    def __repr__(self) -> str:
        return "ABSENT"


ABSENT = _Absent()  #: In place of a run-time argument that a call left out.
_STAND_IN = 4096
_MOST_PLANS = 1024
_SURVEYS_KEPT = 8  #: For one set of arguments, so that a global may go back and forth between a few values.


@dataclass
class _Plan:
    """What the run-time arguments of an eager function mean, for one choice of its compile-time values."""

    run_time: list[str] = field(default_factory=list)
    #: For each `T.const` name, where it can be read: the parameter, the axis, whether as a stride, and the dtype.
    sizes: dict[str, list[tuple[str, int, bool, Any]]] = field(default_factory=dict)
    ranks: dict[str, int] = field(default_factory=dict)
    inspected: list[str] = field(default_factory=list)  #: Parameters whose own shape or dtype the function reads.


_NO_PLAN = _Plan()


class Key(NamedTuple):
    """Calls with equal keys trace alike, if `captures` accounts for the trace."""

    captures: Captures | None
    static: Hashable = ()  #: The compile-time values.
    sizes: Hashable = ()  #: What an eager function reads from its run-time arguments.


class _Sizes:
    """Answers a trace's questions about the call. Without `values`, the trace is there to fill in the plan."""

    def __init__(self, plan: _Plan, arguments: Mapping[str, Any], values: Mapping[str, Any] | None) -> None:
        self.plan, self.arguments, self.values = plan, arguments, values
        self.is_probing = values is None
        self.asked: set[str] = set()

    def value(self, name: str, dtype: str) -> Any:
        self.asked.add(name)
        given = constant(self.arguments.get(name))
        if self.values is None:
            self.plan.sizes.setdefault(name, [])
            size = NamedSize(_STAND_IN if given is None else given)
            size.name = name
            return size
        value = self.values.get(name, self.arguments.get(name, ABSENT) if name not in self.plan.run_time else ABSENT)
        if value is None:  # Only tensors that are None carry it, so the launch may not need it at all.
            return Value(symbol(name, dtype))
        if value is not ABSENT:
            return value
        if self.plan.sizes.get(name):
            raise reject(f"the size `{name}` has no value", f"pass `{self.plan.sizes[name][0][0]}`, or {name}=...")
        raise reject(
            f"the size `{name}` is not a whole entry of any parameter's shape or strides, so it cannot be read",
            f"use it alone as an entry, or pass {name}=...",
        )

    def argument(self, name: str) -> Any:
        tensor = self.arguments[name]
        if not hasattr(tensor, "shape"):
            raise reject(f"the shape and dtype of `{name}` come from its argument, which is {tensor}", "pass a tensor")
        if self.is_probing and name not in self.plan.inspected:
            self.plan.inspected.append(name)
        return tensor

    def is_none(self, name: str) -> bool:
        return self.arguments[name] is None

    def declared(self, name: str, kind: Any, is_last: bool) -> None:
        if not self.is_probing:
            return
        self.plan.run_time.append(name)
        if isinstance(kind, TensorType):
            self.plan.ranks[name] = len(kind.shape or ())
            for is_stride, entries in ((False, kind.shape), (True, kind.strides)):
                for axis, entry in enumerate(entries or ()):
                    if isinstance(entry, NamedSize):
                        self.plan.sizes[entry.name].append((name, axis, is_stride, kind.dtype))
        if is_last:
            raise SignatureKnown


def _read_size(tensor: Any, axis: int, is_stride: bool, dtype: Any) -> int:
    """One size or stride in elements. Torch counts four-bit elements by the byte."""
    if is_stride:
        size = tensor.stride(axis) if hasattr(tensor, "stride") else tensor.strides[axis] // tensor.itemsize
    else:
        size = tensor.shape[axis]
    if dtype is not None and dtype.element in ("int4", "uint4", "float4_e2m1fn") and dtype.lanes == 1:
        return int(size * (8 * tensor.itemsize // 4 if is_stride != (axis == len(tensor.shape) - 1) else 1))
    return int(size)


def _mentions(code: CodeType, *names: str) -> bool:
    is_here = any(name in code.co_names or name in code.co_freevars for name in names)
    return is_here or any(_mentions(inner, *names) for inner in inner_code(code))


class KernelSource:
    """Make one while the function is being decorated: annotations may need names from the frames around it."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self._definition = None
        if not isinstance(function, PrimFunc):
            self._definition = Definition(check_function(inspect.unwrap(function), "@tilelang.jit"))
        self._read_signature()

    def _read_signature(self) -> None:
        self.signature = inspect.Signature()
        if self._definition is not None:
            function, self.signature = self._definition.function, self._definition.signature
            self._edition = function.__code__, function.__defaults__, dict(function.__kwdefaults__ or {})
        for name in ("_run_time", "_compile_time"):
            vars(self).pop(name, None)
        parameters = self.signature.parameters.values()
        self._positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        self._more = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
        self._defaults = {p.name: ABSENT if p.default is p.empty else p.default for p in parameters}
        self._defaults.update({name: () for name in (self._rest, self._more) if name})
        self._plans: dict[Hashable, _Plan] = {}
        self._surveys: dict[Hashable, tuple[Captures, ...]] = {}

    def _notice_edits(self) -> None:
        """Reloading tools replace a function's code and defaults in place."""
        assert self._definition is not None
        function, (code, defaults, keywords) = self._definition.function, self._edition
        now = function.__kwdefaults__ or {}
        is_same = len(now) == len(keywords) and all(now.get(name) is value for name, value in keywords.items())
        if not (function.__code__ is code and function.__defaults__ is defaults and is_same):
            self._definition = copy.copy(self._definition)
            self._definition.signature = inspect.signature(function, follow_wrapped=False)
            self._read_signature()

    @functools.cached_property
    def _run_time(self) -> frozenset[str] | None:
        """The parameters that may be run-time arguments; None in the lazy style."""
        definition = self._definition
        if definition is None or _mentions(definition.function.__code__, "prim_func"):
            return None
        names = {name for name in self.signature.parameters if self._is_annotated(definition, name)}
        launches = _mentions(definition.function.__code__, "Kernel", "ClusterKernel")
        try:
            names |= definition.parsed.declared
        except TileError:
            if names or launches:
                raise
        # With no tensor to work on, a function whose parameters are only annotated with dtypes is a factory.
        has_memory = _mentions(definition.function.__code__, "empty", "make_tensor")
        is_kernel = launches or any(has_memory or not self._is_number(definition, name) for name in names)
        return frozenset(names) if is_kernel else None

    @staticmethod
    def _is_number(definition: Definition, name: str) -> bool:
        with contextlib.suppress(NameError, AttributeError):
            kind = run_time_type(definition.annotation(name))
            return isinstance(kind, str) and kind != "handle"
        return False

    @staticmethod
    def _is_annotated(definition: Definition, name: str) -> bool:
        try:
            return run_time_type(definition.annotation(name)) is not None
        except (NameError, AttributeError):  # Types imported only for checkers; a tensor's is reported when traced.
            return "Tensor(" in definition.function.__annotations__[name].replace("[", "(")

    @functools.cached_property
    def _compile_time(self) -> list[str]:
        return [name for name in self.signature.parameters if name not in (self._run_time or ())]

    def is_lazy(self, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> bool:
        """Whether the function makes a `T.prim_func`, rather than being the kernel itself."""
        return self._run_time is None

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Every parameter by name, followed by the keywords that name no parameter."""
        arguments = self._defaults.copy()
        arguments.update(zip(self._positional, args, strict=False))
        if len(args) > len(self._positional):
            if self._rest is None:
                raise self._misfit(f"takes {len(self._positional)} arguments, but got {len(args)}")
            arguments[self._rest] = tuple(args[len(self._positional) :])
        if kwargs:
            if not kwargs.keys().isdisjoint(self._positional[: len(args)]):
                raise self._misfit(f"got `{next(name for name in self._positional if name in kwargs)}` twice")
            arguments.update(kwargs)
        return arguments

    def _misfit(self, problem: str) -> TileError:
        listed = ", ".join(self.signature.parameters) or "none"
        return reject_as(TypeError, f"`{self.function.__name__}` {problem}", f"its parameters are {listed}")

    def _others(self, arguments: Mapping[str, Any]) -> list[str]:
        return sorted(arguments.keys() - self._defaults.keys()) if len(arguments) > len(self._defaults) else []

    def _given(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: arguments[name] for name in self._compile_time}
        for name, value in given.items():
            if value is ABSENT:
                raise self._misfit(f"needs a value for `{name}`")
            if self._run_time is not None and hasattr(value, "data_ptr"):
                raise reject(
                    f"`{name}` is given {describe(value)}, but is not annotated as a tensor",
                    f"add `{name}: T.Tensor(shape, dtype)` at the top of `{self.function.__name__}`",
                )
        if self._more:
            given[self._more] = {name: arguments[name] for name in self._others(arguments)}
        return given

    def _plan(self, captures: Captures, static: Hashable, arguments: Mapping[str, Any]) -> _Plan:
        plan = self._plans.get((captures, static))
        if plan is None:
            assert self._definition is not None
            plan = _Plan()
            if self._run_time:
                Trace(self._definition, self._given(arguments), _Sizes(plan, arguments, None)).run()
            plan.run_time.sort(key=list(self._defaults).index)
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            if captures.unknown is None:
                self._plans[captures, static] = plan
        return plan

    def _sizes(self, plan: _Plan, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The value of each `T.const` size: from a keyword, else from the first tensor that carries it."""
        values: dict[str, Any] = {}
        for name, places in plan.sizes.items():
            value = arguments.get(name)
            if isinstance(value, Value):
                values[name] = value
                continue
            value = ABSENT if value is None or constant(value) is None else int(value)
            for parameter, axis, is_stride, dtype in places if value is ABSENT else ():
                tensor = arguments[parameter]
                if tensor is None:
                    value = None
                elif tensor is not ABSENT:
                    if len(getattr(tensor, "shape", ())) != plan.ranks[parameter]:
                        raise self._wrong_rank(parameter, plan.ranks[parameter], tensor)
                    value = _read_size(tensor, axis, is_stride, dtype)
                    break
            values[name] = value
        return values

    def _wrong_rank(self, name: str, rank: int, tensor: Any) -> TileError:
        assert self._definition is not None
        return TileError(
            f"`{name}` must be a tensor of rank {rank}, but is {describe(tensor)}",
            self._definition.function.__code__.co_filename,
            self._definition.parsed.declared_at[name],
            fix=f"pass such a tensor, or correct the shape in the annotation of `{name}`",
        )

    def _captures(self, static: Hashable, arguments: Mapping[str, Any]) -> Captures:
        """The survey that holds now for these compile-time values."""
        earlier = self._surveys.get(static, ())
        for captures in earlier:
            if captures.is_current():
                return captures
        definition = self._definition
        assert definition is not None
        given = {name: arguments[name] for name in self._compile_time}
        if self._more:
            given[self._more] = {name: arguments[name] for name in self._others(arguments)}
        is_wrapped = self._run_time is None and self.function is not definition.function
        captures = Captures(definition.function, given, definition.hidden, self.function if is_wrapped else None)
        if len(self._surveys) >= _MOST_PLANS:
            self._surveys.clear()
        self._surveys[static] = (captures, *earlier[: _SURVEYS_KEPT - 1])
        return captures

    def _analyse(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Key, _Plan, dict[str, Any]]:
        """The key of a call, what its run-time arguments mean, and all its arguments by name."""
        self._notice_edits()
        arguments = self._bind(args, kwargs)
        others = self._others(arguments)
        static: Hashable = tuple([freeze(arguments[name]) for name in self._compile_time])
        if self._more or self._run_time is None:
            static = static, *[(name, freeze(arguments[name])) for name in others]
        captures = self._captures(static, arguments)
        if self._run_time is None:
            return Key(captures, static), _NO_PLAN, arguments
        static = static, *[arguments[name] is None for name in self._run_time]
        plan = self._plan(captures, static, arguments)
        sizes = (
            *map(freeze, self._sizes(plan, arguments).values()),
            *[(name, freeze(arguments[name])) for name in others if name not in plan.sizes],
            *[_description(arguments[name]) for name in plan.inspected],
        )
        return Key(captures, static, sizes), plan, arguments

    def split(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Key, list[Any]]:
        """The key of the kernel that a call needs, and its run-time arguments in order, without those left out."""
        if self._definition is None:
            return Key(None), []
        key, plan, arguments = self._analyse(args, kwargs)
        return key, [arguments[name] for name in plan.run_time if arguments[name] is not ABSENT]

    def constants(self, kwargs: Mapping[str, Any]) -> list[str]:
        """The names that `T.const` declares, given the compile-time values."""
        return [] if self._run_time is None else list(self._analyse((), kwargs)[1].sizes)

    def inspected(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
        """The parameters of an eager call whose own shape or dtype the function reads."""
        return self._analyse(args, kwargs)[1].inspected

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PrimFunc:
        if self._definition is None:
            return self.function
        self._notice_edits()
        arguments = self._bind(args, kwargs)
        given = self._given(arguments)
        if self._run_time is None:
            return self._call_factory(args, kwargs, arguments)
        plan = self._analyse(args, kwargs)[1]
        sizes = _Sizes(plan, arguments, self._sizes(plan, arguments))
        traced: PrimFunc = Trace(self._definition, given, sizes).run()
        if unknown := [name for name in self._others(arguments) if name not in sizes.asked and not self._more]:
            raise self._misfit(f"has no parameter or T.const size named `{unknown[0]}`")
        return traced

    def _call_factory(self, args: Sequence[Any], kwargs: Mapping[str, Any], arguments: Mapping[str, Any]) -> PrimFunc:
        if (unknown := self._others(arguments)) and not self._more:
            raise self._misfit(f"has no parameter named `{unknown[0]}`")
        made = self.function(*args, **kwargs)
        if not isinstance(made, PrimFunc):
            assert self._definition is not None
            code = self._definition.function.__code__
            raise TileError(
                f"`{code.co_name}` returns {describe(made)}, not a T.prim_func",
                code.co_filename,
                code.co_firstlineno,
                fix="return the inner function, or make this one the kernel by annotating its tensors",
            )
        return made


def _description(tensor: Any) -> Hashable:
    strides = tensor.stride() if hasattr(tensor, "stride") else None
    return tuple(getattr(tensor, "shape", ())), getattr(tensor, "dtype", None), strides
