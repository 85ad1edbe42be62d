"""The flags of a cell, evaluated in the notebook's namespace."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from IPython.core.error import UsageError

from .options import Options, evaluate

_LONGEST_NAME = 48


@dataclass(frozen=True)
class Peer:
    """A function that the kernel is compared with, for its result or its speed."""

    name: str
    function: Callable[..., Any]


class Settings:
    """Each value is found when it is first needed, by which time the body has defined what it may name."""

    def __init__(self, options: Options, namespace: dict[str, Any]) -> None:
        self.options, self._namespace = options, namespace

    @functools.cached_property
    def reference(self) -> Peer | None:
        return self._peer("--ref", self.options.ref, "the reference")

    @functools.cached_property
    def baseline(self) -> Peer | None:
        return self._peer("--vs", self.options.vs, "the baseline") or self.reference

    @functools.cached_property
    def rtol(self) -> float | None:
        return self._number("--rtol", self.options.rtol)

    @functools.cached_property
    def atol(self) -> float | None:
        return self._number("--atol", self.options.atol)

    @functools.cached_property
    def timeout(self) -> float | None:
        return self._number("--timeout", self.options.timeout)

    @functools.cached_property
    def seed(self) -> int:
        seed = self._number("--seed", self.options.seed) or 0
        if seed != int(seed):
            raise UsageError(f"--seed needs a whole number, not {seed}.")
        return int(seed)

    def flops(self, values: dict[str, Any]) -> float | None:
        """`--flops` can use the kernel's own sizes, as in `2*M*N*K`."""
        return self._number("--flops", self.options.flops, values)

    def value(self, text: str, what: str, values: dict[str, Any] | None = None) -> Any:
        """An expression of the line. It can also use the numbers among `values`."""
        known = {name: value for name, value in (values or {}).items() if isinstance(value, numbers.Real)}
        return evaluate(text, {**self._namespace, **known} if known else self._namespace, what)

    def _peer(self, flag: str, text: str | None, description: str) -> Peer | None:
        if text is None:
            return None
        if not callable(function := self.value(text, flag)):
            raise UsageError(f"{flag} needs a function, but {text} is of type {type(function).__name__}.")
        return Peer(text if len(text) <= _LONGEST_NAME and "lambda" not in text else description, function)

    def _number(self, flag: str, text: str | None, values: dict[str, Any] | None = None) -> Any:
        if text is None:
            return None
        number = self.value(text, flag, values)
        if not isinstance(number, numbers.Real) or not math.isfinite(number) or number < 0:
            raise UsageError(f"{flag} needs a number that is not negative, but {text} is {number!r:.40}.")
        return int(number) if isinstance(number, numbers.Integral) else float(number)
