"""The kernel that a cell ends with, and compiling it with the pairs."""

from __future__ import annotations

import inspect
import itertools
import math
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core import JITKernel

from ..errors import UsageError
from ..options.parsing import FLAGS, suggestion
from ..options.settings import is_array
from .factories import Factory
from .outcome import shown


class Subject:
    """A jit function, a `T.prim_func`, a compiled kernel or a `Factory`.

    The pairs do not say which of them are compiled in, and which are tensors, scalars and sizes of the run.
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        self.name = source.name if isinstance(source, JITKernel | T.PrimFunc) else source.__name__
        #: What a factory gave last.
        self._made: Subject | None = None

    @property
    def is_function(self) -> bool:
        return not isinstance(self.source, JITKernel | T.PrimFunc)

    def named(self, arguments: Sequence[Any], values: Collection[str]) -> dict[str, Any]:
        """Those of the first `arguments` that are the function's own. The rest are for the kernel that it gives."""
        function = getattr(self.source, "jit_impl", self.source)
        parameters = [each for each in self._parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        pairs: Iterable[tuple[inspect.Parameter, Any]] = zip(parameters, arguments, strict=False)
        if not isinstance(function, tilelang.JITImpl) or function.is_lazy():
            pairs = itertools.takewhile(lambda pair: pair[0].name not in values and not is_array(pair[1]), pairs)
        return {parameter.name: value for parameter, value in pairs}

    def compile(self, values: Mapping[str, Any], target: str | None, spare: Collection[str] = ()) -> JITKernel:
        """A target that the cell names comes before the kernel's own. The `spare` values have a use elsewhere.

        `1e6` and `n / 2` are floats. If the function cannot take them as that, they are given as integers.
        """
        try:
            return self._compile(values, target, spare)
        except Exception:
            floats = {name for name, each in self._parameters.items() if isinstance(each.default, float)}
            whole = {name: int(value) for name, value in values.items() if _is_whole(value) and name not in floats}
            if not whole:
                raise
        return self._compile({**values, **whole}, target, spare)

    def _compile(self, values: Mapping[str, Any], target: str | None, taken: Collection[str]) -> JITKernel:
        """`taken` has the names that have a use already, as the parameters of the factories around this one do."""
        keywords = self._keywords(values, taken)
        known = [*taken, *keywords, *self._parameters]
        with tilelang.default_target(target):
            if isinstance(self.source, Factory):
                source, settled = self.source.make(keywords)
                made = self._made = Subject(source)
                return made._compile({**settled, **values}, target, known)
            if self.is_function:
                kernel = self.source.compile(**keywords)
            else:
                kernel = self.source if isinstance(self.source, JITKernel) else tilelang.compile(self.source)
        is_pinned = isinstance(self.source, JITKernel) or getattr(self.source, "target", None) not in (None, "auto")
        kernel = kernel.retarget(target) if target and is_pinned else kernel
        self._refuse_unknown(values, [*known, *(param.name for param in kernel.params), *kernel.sizes])
        return kernel

    @property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return self.source.signature.parameters if self.is_function else {}

    @property
    def declared(self) -> dict[str, Any]:
        """The defaults of the function's own parameters. One that is declared as text and has none gets ""."""
        texts = {name: "" for name, each in self._parameters.items() if each.annotation in (str, "str")}
        return texts | {name: each.default for name, each in self._parameters.items() if each.default is not each.empty}

    @property
    def defaults(self) -> dict[str, Any]:
        """The numbers that the function's own signature gives, for scalars that no pair does."""
        own = {name: each.default for name, each in self._parameters.items() if is_number(each.default)}
        return {**self._made.defaults, **own} if self._made else own

    def _keywords(self, values: Mapping[str, Any], taken: Collection[str]) -> dict[str, Any]:
        """The pairs that the function itself takes: its parameters and its `T.const` sizes."""
        if not self.is_function:
            return {}
        named = {name: value for name, value in values.items() if name in self._parameters}
        if any(each.kind is inspect.Parameter.VAR_KEYWORD for each in self._parameters.values()):
            others = {name: value for name, value in values.items() if name not in taken}
            return {**{name: value for name, value in others.items() if not is_array(value)}, **named}
        self._refuse_misspelt(values, [name for name, each in self._parameters.items() if each.default is each.empty])
        constants = [] if isinstance(self.source, Factory) else self.source.constants(**named)
        self._refuse_misspelt(values, constants)
        return {**{name: as_size(name, value) for name, value in values.items() if name in constants}, **named}

    def _refuse_misspelt(self, values: Mapping[str, Any], needed: Collection[str]) -> None:
        """A needed name in the wrong case would otherwise be reported only as missing."""
        missing = {name.lower(): name for name in needed if name not in values}
        for name in values:
            if name not in needed and name not in self._parameters and len(name) > 1 and name.lower() in missing:
                raise UsageError(f"{self.name} has no {name}. Did you mean {missing[name.lower()]}?")

    def _refuse_unknown(self, values: Mapping[str, Any], known: Collection[str]) -> None:
        if unknown := [name for name in values if name not in known]:
            listed = ", ".join(dict.fromkeys(known))
            hint = suggestion(unknown[0], FLAGS if f"--{unknown[0]}" in FLAGS else known)
            raise UsageError(f"{self.name} has no {unknown[0]}.{hint} It takes {listed}.")


def _is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53


def as_size(name: str, value: Any) -> int:
    """`1e6` and `n / 2` are floats, but may well be sizes."""
    if is_number(value) and math.isfinite(value) and value == int(value) and value >= 0:
        return int(value)
    hint = f" For several values write {name}=*{shown(value)}." if isinstance(value, list | tuple | range) else ""
    hint = " Leave out the quotes." if isinstance(value, str) else hint
    raise UsageError(f"The size {name} needs a whole number that is not negative, but it is {shown(value)}.{hint}")


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)
