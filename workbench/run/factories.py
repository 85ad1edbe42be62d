"""Tells kernels from other values, and finds the functions that make kernels."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
import types
from collections.abc import Callable, Mapping
from typing import Any

import tilelang_core as tilelang
import tilelang_core.language as T

from ..errors import UsageError

_MARKS = {"prim_func", "jit"}
_MAKERS = frozenset({"prim_func", "get_tir", "tilelang"})
_DEEPEST = 3


class Factory:
    """A function that gives a kernel of any form: one with its `jit` inside, say, or a wrapper of another factory."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.__name__: str = getattr(_inside(function), "__name__", type(function).__name__)
        self.signature = inspect.signature(function)

    @property
    def required(self) -> list[str]:
        bare = (each for each in self.signature.parameters.values() if each.default is each.empty)
        return [each.name for each in bare if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]

    def make(self, keywords: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The kernel, and the values of its own parameters that are settled already."""
        function = self._function
        if isinstance(function, functools.partial) and isinstance(function.func, tilelang.JITImpl):
            positional = dict(zip(function.func.signature.parameters, function.args, strict=False))
            return function.func, {**positional, **function.keywords, **keywords}
        advice = "If it runs a kernel itself, call it in the body."
        if missing := [name for name in self.required if name not in keywords]:
            raise UsageError(
                f"{self.__name__} needs a value for {missing[0]}. Add {missing[0]}=... as a pair. {advice}"
            )
        made = function(**keywords)
        if (kernel := as_kernel(made)) is None:
            raise UsageError(
                f"{self.__name__} gave a value of type {type(made).__name__}, which is not a kernel. {advice}"
            )
        return kernel, {}


def as_kernel(value: Any) -> Any:
    """A jit function, one that is tuned, a traced or compiled program, or a function that returns one that it defines.

    Anything else gives None.
    """
    if _is_kernel(value):
        return value
    if isinstance(inside := _inside(value), tilelang.JITImpl):
        return Factory(value)
    marks = _marks_of_result(inside) if inspect.isfunction(inside) else set()
    if marks == {"prim_func"} and inside is value:
        return tilelang.jit(value)
    return Factory(value) if marks else None


def is_function(value: Any) -> bool:
    return inspect.isfunction(_inside(value))


def uses_kernels(value: Any, depth: int = _DEEPEST) -> bool:
    """Whether this is a function that may give a kernel, since it or one that it calls names one."""
    if not (depth and inspect.isfunction(function := _inside(value))):
        return False
    names = _names(function.__code__)
    scopes = [function.__globals__]
    scopes += [vars(each) for name in names if inspect.ismodule(each := function.__globals__.get(name))]
    used = [scope[name] for scope in scopes for name in names if name in scope]
    return bool(names & _MAKERS) or any(_is_kernel(_inside(each)) or uses_kernels(each, depth - 1) for each in used)


def _is_kernel(value: Any) -> bool:
    is_tuned = type(value).__module__.startswith(tilelang.__name__) and hasattr(value, "compile")
    return is_tuned or isinstance(value, tilelang.JITImpl | T.PrimFunc | tilelang.JITKernel)


def _inside(value: Any) -> Any:
    """What lies under caches, other decorators, `functools.partial` and bound methods."""
    while not _is_kernel(value) and callable(value):
        if isinstance(value, functools.partial):
            value = value.func
        elif inspect.ismethod(value):
            value = value.__func__
        elif (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            value = wrapped
        else:
            break
    return value


def _names(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names, inner))


def _marks_of_result(function: types.FunctionType) -> set[str]:
    """Which of `prim_func` and our `jit` stand above the functions that this one defines and returns."""
    if not _MARKS & set(function.__code__.co_names):
        return set()
    try:
        inside = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))))
    except (OSError, SyntaxError):
        return set()
    returned = {getattr(each.value, "id", None) for each in inside if isinstance(each, ast.Return)}
    results = (each for each in inside if isinstance(each, ast.FunctionDef) and each.name in returned)
    paths = (ast.unparse(mark).partition("(")[0].split(".") for each in results for mark in each.decorator_list)
    ours = (path for path in paths if _is_ours(function.__globals__.get(path[0], tilelang)))
    return _MARKS & {path[-1] for path in ours}


def _is_ours(value: Any) -> bool:
    home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return str(home).startswith("tilelang")
