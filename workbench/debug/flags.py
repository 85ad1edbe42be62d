"""Reads `--watch`, `--expect` and `--block`."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tilelang_core as tilelang
from tilelang_core import JITKernel
from tilelang_core.errors import TileError
from tilelang_core.language import PrimFunc

from ..errors import UsageError, user_line
from ..options.parsing import suggestion
from ..options.settings import Settings
from .blocks import WatchableCall


@dataclass(frozen=True)
class Wishes:
    """What the user asks to see."""

    names: tuple[str, ...]  #: Empty for all tiles.
    block: Any
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    #: Another version to compare with, and the key of the kernel that it is a version of.
    kernel: JITKernel | None = None
    subject: str | None = None

    @staticmethod
    def of(settings: Settings, calls: Sequence[WatchableCall]) -> Wishes:
        options, kernels = settings.options, [call.kernel for call in calls]
        known = list(dict.fromkeys(tile.name for kernel in kernels for tile in kernel.tiles))
        names = tuple(dict.fromkeys(re.findall(r"""[^\s,;'"()\[\]{}]+""", options.watch or "all")))
        if {"all", "*"}.difference(known).intersection(names):
            names = ()
        _refuse_unknown("--watch", names, known)
        try:
            expected = settings.value(_with_quotes(options.expect, known), "--expect") if options.expect else None
            block = settings.value(options.block, "--block") if options.block else None
        except UsageError as error:  # It would take the place of the report.
            raise TileError(str(error).removesuffix(".")) from None
        if isinstance(expected, Mapping) and expected:
            _refuse_unknown("--expect", expected, known)
            return Wishes(names, block, {name: _guarded(name, each) for name, each in expected.items()})
        if options.expect is None:
            return Wishes(names, block)
        other = _as_kernel(expected, calls[-1], known)
        subject = next((each for each in reversed(kernels) if each.name == other.name), kernels[-1])
        return Wishes(names, block, {}, other, subject.key)


def _with_quotes(text: str, known: list[str]) -> str:
    """`{acc: f}` means `{"acc": f}`."""
    tree = ast.parse(text, mode="eval").body
    if not isinstance(tree, ast.Dict):
        return text
    tree.keys = [ast.Constant(key.id) if isinstance(key, ast.Name) and key.id in known else key for key in tree.keys]
    return ast.unparse(tree)


def _refuse_unknown(flag: str, names: Collection[Any], known: list[str]) -> None:
    for name in names:
        if name not in known:
            hint = suggestion(str(name), known)
            message = f"{flag}: no tile called {name!r:.60} is written" + f".{hint}" * bool(hint)
            raise TileError(message, fix=f"choose among {', '.join(known)}" if known else None)


def _as_kernel(value: Any, call: WatchableCall, known: list[str]) -> JITKernel:
    """From a kernel, a result that `-o` kept, a `T.prim_func`, or a jit function that takes the same values."""
    value, last = getattr(value, "kernel", value), call.kernel
    if isinstance(value, tilelang.JITImpl):
        with tilelang.default_target(last.target):
            given = {**call.before, **(last.config or {})}
            value = value.compile(**{name: given[name] for name in value.signature.parameters if name in given})
    elif isinstance(value, PrimFunc):
        value = tilelang.compile(value, out_idx=list(last.out_idx) or None, target=last.target)
    if not isinstance(value, JITKernel):
        what = "a function with no tile's name" if callable(value) else f"{value!r:.40}"
        raise TileError(
            f"--expect needs functions by the names of tiles, or another version of the kernel, but it is given {what}",
            fix=f'write --expect {{"NAME": function}}, with any of {", ".join(known)}',
        )
    return value


def _guarded(name: str, function: Any) -> Any:
    """A slip in the user's function becomes an error that says what it was given."""

    @functools.wraps(function)
    def guarded(*args: Any, **keywords: Any) -> Any:
        try:
            return function(*args, **keywords)
        except Exception as error:
            indices = ", ".join(f"{key}={value}" for key, value in keywords.items() if type(value) is int)
            at = f" at {indices}" * bool(indices)
            message = f"the expectation for {name}{at} raised {type(error).__name__}: {error}"
            raise TileError(message, *user_line(error), fix="it is given its tensors on the CPU") from None

    return guarded if callable(function) else function
