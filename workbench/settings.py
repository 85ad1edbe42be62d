"""The flags of a cell, evaluated in the notebook's namespace."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from IPython.core.error import UsageError

from .options import Options, Pair, evaluate
from .tensors import is_array

_LONGEST_NAME = 48
_MOST_CHOICES = 1000
_LITERALS = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Peer:
    """A function that the kernel is compared with, for its result or its speed."""

    name: str
    function: Callable[..., Any]


class Settings:
    """Each value is found when it is first needed, by which time the body has defined what it may name."""

    def __init__(self, options: Options, namespace: dict[str, Any]) -> None:
        self.options, self._namespace = options, namespace

    def knowing(self, values: Mapping[str, Any]) -> Settings:
        """The settings of one run, whose expressions can also use these values. Tensors are left out: a reference
        must work on the copies that it is given."""
        known = {name: value for name, value in values.items() if not is_array(value)}
        return Settings(self.options, {**self._namespace, **known} if known else self._namespace)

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

    @functools.cached_property
    def flops(self) -> float | None:
        return self._number("--flops", self.options.flops)

    def value(self, text: str, what: str) -> Any:
        return evaluate(text, self._namespace, what)

    def expanded(self, pair: Pair) -> Pair:
        """The pair with the members of each `*iterable` as choices of their own."""
        choices = [each for choice in pair.choices for each in self._members(choice, pair.label)]
        if not choices:
            raise UsageError(f"{pair.label}={pair.choices[0]} gives no values.")
        return Pair(pair.names, tuple(dict.fromkeys(choices)))

    def _members(self, choice: str, what: str) -> list[str]:
        if not choice.startswith("*"):
            return [choice]
        text = choice[1:].lstrip()
        if not isinstance(members := self.value(text, what), Iterable):
            raise UsageError(f"{what}: {choice} needs a list or a range, but {text} is {members!r:.40}.")
        listed = list(itertools.islice(members, _MOST_CHOICES + 1))
        if len(listed) > _MOST_CHOICES:
            raise UsageError(f"{what}: {choice} gives more than {_MOST_CHOICES} values.")
        return [repr(each) if type(each) in _LITERALS else f"[*{text}][{at}]" for at, each in enumerate(listed)]

    def _peer(self, flag: str, text: str | None, description: str) -> Peer | None:
        if text is None:
            return None
        advice = "It needs a function, such as torch.add or lambda a, b: a + b"
        if not callable(function := evaluate(text, self._namespace, flag, advice)):
            raise UsageError(f"{flag} needs a function, but {text} is of type {type(function).__name__}.")
        return Peer(text if len(text) <= _LONGEST_NAME and "lambda" not in text else description, function)

    def _number(self, flag: str, text: str | None) -> Any:
        if text is None:
            return None
        number = self.value(text, flag)
        if not isinstance(number, numbers.Real) or not math.isfinite(number) or number < 0:
            raise UsageError(f"{flag} needs a number that is not negative, but {text} is {number!r:.40}.")
        return int(number) if isinstance(number, numbers.Integral) else float(number)
