"""Misspelt keywords of the language's functions, inside a kernel or not."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from types import FunctionType
from typing import Any

from .diagnostics import reject_as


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
