"""The fast path of a call to a `jit` function.

Working out which kernel a call needs costs more than launching it. But a kernel's launcher already checks shapes and
dtypes, so a call whose other values are those of a recent call can simply be offered to that call's kernel.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...language.captures.frozen import freeze
from ...language.captures.walk import Captures
from ...language.tracer.source import KernelSource
from ..launch import binding
from ..launch.codegen import MISS, PythonWriter
from .kernel import JITKernel

#: Does a call, given its arguments and keywords, or returns `MISS`.
Shortcut = Callable[[Sequence[Any], Mapping[str, Any]], Any]

_IMMUTABLE = (int, float, str, type(None), enum.Enum, torch.dtype)


def _locations(source: KernelSource, count: int, keywords: Sequence[str]) -> dict[str, str]:
    """Python source for each argument of a call, by the name of its parameter."""
    parameters = source.signature.parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    located = {names[index] if index < len(names) else f"*{index}": f"args[{index}]" for index in range(count)}
    return located | {name: f"kwargs[{name!r}]" for name in keywords}


def _same_values(
    writer: PythonWriter, source: KernelSource, captures: Captures, given: Mapping[str, Any], located: Mapping[str, str]
) -> list[str]:
    """Conditions under which the compile-time values, and what the function reads from outside, are as they are now."""
    checks = []
    for name, location in located.items():
        equal = f"freeze({location}) == {writer.constant('frozen', freeze(given[name]))}"
        is_fixed = isinstance(given[name], _IMMUTABLE) or id(given[name]) in captures.watched
        checks.append(f"({location} is {writer.constant('value', given[name])} or {equal})" if is_fixed else equal)
    for name, parameter in source.signature.parameters.items():
        if name not in given and not isinstance(parameter.default, (*_IMMUTABLE, type)):
            default = writer.constant("default", parameter.default)
            checks.append(f"freeze({default}) == {writer.constant('frozen', freeze(parameter.default))}")
    writer.scope.update(freeze=freeze, holds=captures.holds)
    return [*checks, "holds()"]


def shortcut(
    source: KernelSource, captures: Captures, kernel: JITKernel, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Shortcut | None:
    """A shortcut to `kernel`, which `source` chose for this call; or None if none would be safe."""
    is_lazy, parameters = source.is_lazy(args, kwargs), source.signature.parameters
    inputs = [param for param in kernel.params if not param.is_output and not is_lazy]
    # Where the function read a tensor's own shape, only a launcher that insists on that shape is a sufficient check.
    inspected = () if is_lazy else source.inspected(args, kwargs)
    fixed = {param.name for param in inputs if param.is_tensor and not binding.is_dynamic(param)}
    if not fixed.issuperset(inspected) or any(param.name not in parameters for param in inputs):
        return None
    writer, located = PythonWriter(), _locations(source, len(args), list(kwargs))
    given = dict(zip(located, [*args, *kwargs.values()], strict=True))
    checks = [f"len(args) == {len(args)}", f"len(kwargs) == {len(kwargs)}", *(f"{name!r} in kwargs" for name in kwargs)]
    passed = ""
    for param in inputs:
        location = located.pop(param.name, None)
        if location and (param.kind == "pointer" or not param.is_used):
            checks.append(f"{location} is {'' if given[param.name] is None else 'not '}None")
        passed += f"{location or writer.constant('default', parameters[param.name].default)}, "
    checks += _same_values(writer, source, captures, given, located)
    writer.scope.update(kernel=kernel, dispatcher=kernel._dispatcher, MISS=MISS)
    with writer.block("def shortcut(args, kwargs)"):
        with writer.block(f"if {' and '.join(checks)}"):
            writer.line("return kernel" if is_lazy else f"return dispatcher.attempt(({passed}))")
        writer.line("return MISS")
    return writer.function("shortcut")  # type: ignore[no-any-return]
