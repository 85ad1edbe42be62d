"""Macros: functions that are expanded where a kernel calls them."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from ... import ir
from ..ops.parameters import Ref
from ..program import limits
from ..program.builder import current
from ..program.diagnostics import check_keywords, describe, reject, reject_as
from ..syntax.frame import Frame
from ..syntax.parsing import Definition, check_function
from ..values.buffers import Buffer, Element, Region, Variable


class Macro:
    """A function that is expanded where it is called. Scalars are passed by value and buffers by reference."""

    def __init__(self, function: Any) -> None:
        self.definition = Definition(check_function(function, "@T.macro"))
        self._references = {
            name
            for name, written in function.__annotations__.items()
            if written is Ref or (type(written) is str and written.partition("[")[0].split(".")[-1] == "Ref")
        }
        functools.update_wrapper(self, function)

    def __get__(self, owner: Any, _: Any = None) -> Any:
        return self if owner is None else functools.partial(self, owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self.definition.function
        builder = current(f"the macro `{function.__name__}`")
        try:
            bound = self.definition.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise reject_as(TypeError, f"in the call of the macro `{function.__name__}`: {error}") from None
        bound.apply_defaults()
        if builder.macro_depth >= limits.MACRO_DEPTH:
            raise reject(f"macros are nested more than {limits.MACRO_DEPTH} deep", "end the recursion at compile time")
        frame = Frame(builder, function.__code__.co_filename)
        arguments = [frame.names.write(name, self._passed(frame, name, bound)) for name in bound.arguments]
        span, hints = ir.current_span.get(), builder.hints
        builder.macro_depth += 1
        result = self.definition.twin()(frame, *arguments)
        builder.macro_depth -= 1
        ir.current_span.set(span)
        builder.hints = hints
        return result

    def _passed(self, frame: Frame, name: str, bound: inspect.BoundArguments) -> Any:
        value = bound.arguments[name]
        if name not in self._references:
            return frame.capture(name, value)
        if isinstance(value, Region | Buffer):
            return value.fixed() if isinstance(value, Region) else value
        if not isinstance(value, Element):
            raise reject(f"the T.Ref parameter `{name}` got {describe(value)}", "pass a T.alloc_var or an element")
        place = Variable(value.buffer, value.fixed().indices)
        place.is_named = True
        return place


def macro(func: Any = None, **ignored: Any) -> Any:
    """Make a function part of the kernels that call it, so that it can use loops, branches and tile operations."""
    check_keywords("macro", ignored, ("hygienic",))
    return macro if func is None else Macro(func)


def meta_class(cls: type) -> type:
    """Make a macro of each method of a class, but for those with two underscores, such as `__init__`."""
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.endswith("__"):
            setattr(cls, name, Macro(method))
    return cls
