"""The flags of a cell, evaluated in the notebook's namespace."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from IPython.core.error import UsageError

from .parsing import Options, Pair, evaluate, free_names

_LONGEST_NAME = 48
_MOST_CHOICES = 1000
_LITERALS = (bool, int, float, str, type(None))


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


@dataclass(frozen=True)
class Peer:
    """A function that the kernel is compared with, for its result or its speed."""

    name: str
    function: Callable[..., Any]


class Settings:
    """Each value is found when it is first needed, by which time the body has defined what it may name."""

    def __init__(self, options: Options, namespace: dict[str, Any]) -> None:
        self.options, self._namespace = options, namespace
        self._pairs: Mapping[str, Any] = {}

    def knowing(self, values: Mapping[str, Any]) -> Settings:
        """The settings of one run, whose expressions can also use these values.

        A flag that names a tensor gets a copy, since it is evaluated after the kernel has changed the original.
        """
        known = {name: value for name, value in values.items() if not is_array(value)}
        flags = filter(None, (self.options.ref, self.options.vs, self.options.flops))
        for name in (values.keys() - known.keys()) & set().union(*map(free_names, flags)):
            known[name] = values[name].detach().clone() if hasattr(values[name], "detach") else values[name].copy()
        settings = Settings(self.options, {**self._namespace, **known} if known else self._namespace)
        settings._pairs = {**self._pairs, **values}
        return settings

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
        return evaluate(text, {**self._namespace, **self._pairs} if self._pairs else self._namespace, what)

    def expanded(self, pair: Pair) -> Pair:
        """The pair with the members of each `*iterable` as choices of their own."""
        settings = self._before(pair)
        choices = [each for choice in pair.choices for each in settings._members(choice, pair.label)]
        if not choices:
            raise UsageError(f"{pair.label}={pair.choices[0]} gives no values.")
        return Pair(pair.names, tuple(dict.fromkeys(choices)))

    def _before(self, pair: Pair) -> Settings:
        """The settings with the earlier pairs that this one's iterables use."""
        used = set().union(*(free_names(choice) for choice in pair.choices if choice.startswith("*")))
        needed: list[Pair] = []
        for earlier in reversed(self.options.pairs[: self.options.pairs.index(pair)]):
            if used & set(earlier.names):
                if len(earlier.choices) > 1 or earlier.choices[0].startswith("*"):
                    raise UsageError(f"The values of {pair.label} cannot come from {earlier.label}, which has several.")
                needed.insert(0, earlier)
                used |= free_names(earlier.choices[0])
        settings = self
        for each in needed:
            settings = settings.knowing(dict.fromkeys(each.names, settings.value(each.choices[0], each.label)))
        return settings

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
        number = evaluate(text, self._namespace, flag)
        number = number.item() if is_array(number) and not number.shape else number
        if not isinstance(number, numbers.Real) or not math.isfinite(number) or number < 0:
            raise UsageError(f"{flag} needs a number that is not negative, but {text} is {number!r:.40}.")
        return int(number) if isinstance(number, numbers.Integral) else float(number)
