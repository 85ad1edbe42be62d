"""Which function a name in an annotation belongs to. Python keeps no record of that for an annotation that is text."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
import sys
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType
from typing import Any


def inner_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _encloses(outer: CodeType, code: CodeType) -> bool:
    return any(each is code or _encloses(each, code) for each in inner_code(outer))


def _place(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


@functools.lru_cache(maxsize=8)
def _compiled(text: str) -> CodeType | None:
    with contextlib.suppress(SyntaxError, ValueError):
        return compile(text, "", "exec", dont_inherit=True, flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    return None


def _path(outer: CodeType, code: CodeType) -> list[CodeType] | None:
    """The code objects from just around `code` out to `outer`."""
    for each in inner_code(outer):
        inside = [] if _place(each) == _place(code) else _path(each, code)
        if inside is not None:
            return [*inside, outer]
    return None


def _variables(code: CodeType) -> set[str]:
    return {*code.co_varnames, *code.co_cellvars} if code.co_flags & inspect.CO_OPTIMIZED else set()


def outer_variables(function: FunctionType, names: Iterable[str]) -> tuple[dict[str, Any], set[str]]:
    """Of the names that enclosing functions or classes bind: the values in running frames, and those that are lost."""
    code = function.__code__
    wanted = set(names) - set(code.co_freevars)
    if not wanted or "." not in code.co_qualname:
        return {}, set()
    running: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals is function.__globals__ and _encloses(frame.f_code, code):
            running.append(frame)
        frame = frame.f_back

    # Each function around this one is inside the outermost that is running, or else is found in the source.
    outermost = min((frame.f_code for frame in running), key=lambda each: each.co_qualname.count("."), default=None)
    if outermost is None or "<locals>" in outermost.co_qualname:
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        outermost = _compiled(text.lstrip("\ufeff"))
    path = None if outermost is None else _path(outermost, code)
    found: dict[str, Any] = {}
    lost: set[str] = set()
    for scope in [frame.f_code for frame in running] if path is None else path:
        frame = next((frame for frame in running if _place(frame.f_code) == _place(scope)), None)
        own = {} if frame is None or frame.f_locals is frame.f_globals else frame.f_locals
        found |= {name: own[name] for name in wanted if name in own}
        lost |= (wanted & _variables(scope)) - found.keys()
        wanted -= found.keys() | lost
    return found, lost
