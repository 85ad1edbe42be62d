"""Errors of the tracer: each names the user's line and carries none of the compiler's frames."""

from __future__ import annotations

import difflib
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterable
from types import FrameType, FunctionType, TracebackType
from typing import Any

from ... import ir
from ...errors import TileError

_PARTS = ("language", "ir", "scalars", "layout", "compat.formats")
_OURS = (*(f"tilelang_core.{part}" for part in _PARTS), "tvm", "tvm_ffi")
_LIBRARIES = ("contextlib", "inspect", "enum", "functools", "numpy")
_SLIPS = (NameError, TypeError, ValueError, ArithmeticError, LookupError, AttributeError)
LOST_NAME = (
    "with `from __future__ import annotations`, a name of an outer function that has already returned is lost "
    "unless the kernel's body uses it too"
)


def is_ours(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module in _OURS or module.startswith(tuple(f"{name}." for name in _OURS))


def user_line() -> tuple[str | None, int | None]:
    """The statement being traced, or else the line that called into the package."""
    span = ir.current_span.get()
    if span is not None:
        return ir.location(span)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (is_ours(frame) or _is_runtime(frame)):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else (None, None)


def _is_runtime(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("tilelang_core.runtime", "contextlib", "functools"))


def reject(message: str, fix: str | None = None, where: ir.Span | None = None) -> TileError:
    return TileError(message, *(ir.location(where) if where is not None else user_line()), fix=fix)


@functools.cache
def _also(kind: Any) -> type[TileError]:
    def reduce(error: TileError) -> tuple[Any, ...]:
        return TileError, (error.message, error.filename, error.lineno, error.fix)

    return type("TileError", (TileError, kind), {"__module__": TileError.__module__, "__reduce__": reduce})


def reject_as(kind: Any, message: str, fix: str | None = None) -> TileError:
    """An error that can also be caught as the exception that Python itself would raise."""
    return _also(kind)(message, *user_line(), fix=fix)


def describe(value: Any) -> str:
    """A value for a message: short, whatever it is."""
    if type(value).__module__.startswith("torch") and hasattr(value, "shape"):
        return f"a torch tensor of shape {tuple(value.shape)}"
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def presentable(error: Exception) -> Exception:
    """What to raise for an exception that ended a trace. Call it while the failing line is still current.

    What the user's code raises on purpose stays as it is. A slip such as a misspelt name gains the line and becomes a
    `TileError` too, and so does anything that a bad operand set off inside the tracer.
    """
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    theirs = [entry for entry in entries if not is_ours(entry.tb_frame) and not _is_library(entry.tb_frame)]
    if isinstance(error, RecursionError):
        error = reject("the kernel's helpers call each other too deeply", "give the recursion a compile-time end")
    elif not isinstance(error, TileError):
        last = entries[-1]
        if not theirs or last is not theirs[-1]:
            error = _from_inside(error)
        elif isinstance(error, _SLIPS) and type(error).__module__ == "builtins" and not _is_raise(last):
            fix = LOST_NAME if type(error) is NameError and "free variable" in str(error) else None
            error = reject_as(type(error), f"{type(error).__name__}: {error}", fix)
    traceback = None
    for entry in reversed(theirs[:20]):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return error.with_traceback(traceback)


def _is_library(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in _LIBRARIES or frame.f_code.co_filename.endswith((".pxi", ".cc", ".h"))


def _is_raise(entry: TracebackType) -> bool:
    return dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"


def _from_inside(error: Exception) -> TileError:
    detail = str(error).partition("\n")[0]
    plain = type(error).__module__ == "builtins" and "Check failed" not in detail and "ffi" not in detail
    return reject(
        "this statement has an operand of the wrong kind" + (f" ({detail})" if plain else ""),
        "compare its arguments with the language reference, docs/language.md",
    )


def check_keywords(name: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse the first keyword that `T.<name>` does not take."""
    for keyword in (each for each in given if each not in known):
        lowered = {each.lower(): each for each in known}
        close = difflib.get_close_matches(keyword.lower(), lowered, 1)
        fix = f"its keywords are {', '.join(known)}" if known else "pass its operands by position"
        fix = f"did you mean `{lowered[close[0]]}`?" if close else fix
        raise reject_as(TypeError, f"T.{name} has no keyword `{keyword}`", fix) from None


def suggesting(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError:
            params = inspect.signature(function).parameters.values()
            if not any(param.kind is param.VAR_KEYWORD for param in params):
                named = [p.name for p in params if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
                check_keywords(name, kwargs, [each for each in named if each != "self"])
            raise

    return checked


def suggest_keywords(namespace: dict[str, Any]) -> None:
    """Make the functions and classes of a module suggest the keyword that was meant."""
    for name, value in list(namespace.items()):
        if isinstance(value, FunctionType) and not name.endswith("__") and value.__name__ not in ("prim_func", "macro"):
            namespace[name] = suggesting(name, value)
        elif isinstance(value, type) and name == value.__name__ and "__init__" in vars(value):
            value.__init__ = suggesting(name, value.__init__)  # type: ignore[misc]


def named(name: str, doc: str | None, function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that another has made, with the name that errors and `help` are to show."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function
