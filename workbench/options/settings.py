"""The flags of a cell, evaluated in the notebook's namespace."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..errors import UsageError
from .parsing import Options, evaluate, free_names

_LONGEST_NAME = 48
_usual_executor: Any = None


def run_on(executor: Any) -> None:
    """From now on, cells and `inspect` run kernels through this executor, as with `--on`. None brings them back."""
    global _usual_executor
    _usual_executor = _checked(executor, "run_on")


def _checked(executor: Any, what: str) -> Any:
    is_client = hasattr(executor, "get_executor") and not isinstance(executor, type)
    if executor is None or isinstance(executor, Executor) or is_client:
        return executor
    advice = f" For an address, write distributed.Client({executor!r})." * isinstance(executor, str)
    raise UsageError(f"{what} needs a concurrent.futures.Executor or Dask's Client, not {executor!r:.60}.{advice}")


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


@dataclass(frozen=True)
class Peer:
    """A function that a flag names, such as the reference."""

    name: str
    function: Callable[..., Any]


class Settings:
    """Each value is found when it is first needed, by which time the body has defined what it may name.

    `titles` has what to call a function in place of its expression.
    """

    def __init__(self, options: Options, namespace: dict[str, Any], titles: Mapping[str, str] | None = None) -> None:
        self.options, self._namespace, self._titles = options, namespace, titles or {}
        self._pairs: Mapping[str, Any] = {}

    def knowing(self, values: Mapping[str, Any]) -> Settings:
        """The settings of one run, whose expressions can also use these values.

        A flag that names a tensor gets a copy, since it is evaluated after the kernel has changed the original.
        """
        known = {name: value for name, value in values.items() if not is_array(value)}
        for name in (values.keys() - known.keys()) & set().union(*map(free_names, self.options.expressions)):
            known[name] = values[name].detach().clone() if hasattr(values[name], "detach") else values[name].copy()
        settings = self.but()
        settings._namespace = {**self._namespace, **known} if known else self._namespace
        settings._pairs = {**self._pairs, **values}
        return settings

    def but(self, **options: Any) -> Settings:
        """These settings with some options changed, and nothing evaluated yet."""
        settings = Settings(dataclasses.replace(self.options, **options), self._namespace, self._titles)
        settings._pairs = self._pairs
        return settings

    def portable(self) -> Settings:
        """For a run on another machine: with no pairs to evaluate, and only the names that the flags use."""
        used, known = set().union(*map(free_names, self.options.expressions)), {**self._pairs, **self._namespace}
        options = dataclasses.replace(self.options, pairs=[], on=None)
        return Settings(options, {name: known[name] for name in used if name in known}, self._titles)

    @functools.cached_property
    def executor(self) -> Any:
        """None to run here."""
        if (text := self.options.on) is None:
            return _usual_executor
        return _checked(evaluate(text, self._namespace, "--on", "Make the executor in an earlier cell"), "--on")

    @functools.cached_property
    def reference(self) -> Peer | None:
        return self._peer("--ref", self.options.ref, "the reference")

    @functools.cached_property
    def baselines(self) -> list[Peer]:
        """No two have one name."""
        texts, peers = self.options.vs, dict[str, Peer]()
        for number, text in enumerate(texts, 1):
            if peer := self._peer("--vs", text, f"baseline {number}" if len(texts) > 1 else "the baseline"):
                name = f"{peer.name} ({number})" if peer.name in peers else peer.name
                peers[name] = Peer(name, peer.function)
        return list(peers.values() or filter(None, [self.reference]))

    @functools.cached_property
    def operator(self) -> Peer | None:
        return self._peer("--call", self.options.call, "the operator")

    @functools.cached_property
    def inputs(self) -> Peer | None:
        return self._peer("--inputs", self.options.inputs, "--inputs")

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

    def defines(self, name: str) -> bool:
        return name in self._namespace

    def value(self, text: str, what: str) -> Any:
        return evaluate(text, {**self._namespace, **self._pairs} if self._pairs else self._namespace, what)

    def _peer(self, flag: str, text: str | None, description: str) -> Peer | None:
        if text is None:
            return None
        advice = "It needs a function, such as torch.add or lambda a, b: a + b"
        if not callable(function := evaluate(text, self._namespace, flag, advice)):
            raise UsageError(f"{flag} needs a function, but {text} is of type {type(function).__name__}.")
        text = self._titles.get(text, text)
        return Peer(text if len(text) <= _LONGEST_NAME and "lambda" not in text else description, function)

    def _number(self, flag: str, text: str | None) -> Any:
        if text is None:
            return None
        number = evaluate(text, self._namespace, flag)
        number = number.item() if is_array(number) and not number.shape else number
        if not isinstance(number, numbers.Real) or not math.isfinite(number) or number < 0:
            raise UsageError(f"{flag} needs a number that is not negative, but {text} is {number!r:.40}.")
        return int(number) if isinstance(number, numbers.Integral) else float(number)
