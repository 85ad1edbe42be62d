"""The loop of every search, `autotune`'s and the workbench's: compile, run, check, time, and compare."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...errors import TileError
from ..checking.agreement import Agreement
from ..checking.tolerance import Limits
from ..jit.kernel import JITKernel
from .steps import compile_all
from .store import Winner, recall, remember, search_key


@dataclass(frozen=True)
class Outcome:
    """What became of one configuration: its latency in milliseconds, or why it was dropped."""

    config: Any
    latency: float | None = None
    error: Exception | None = None


@dataclass(frozen=True)
class Attempt:
    """One run of a candidate."""

    error: Exception | None = None
    latency: float | None = None
    is_steady: bool = True  #: The time is worth remembering.
    #: If no reference checked it: the call before and after the run, to compare with the other candidates'.
    unchecked: tuple[Mapping[str, Any], Mapping[str, Any]] | None = None


class SearchLoop:
    """A subclass says how to build and run a candidate, or else makes its own `tries`.

    After an interrupt the attributes hold what is known. Times are remembered one by one, so a search resumes.
    Checks never are: a reference may depend on anything.
    """

    def __init__(self, configs: Sequence[Any], limits: Limits) -> None:
        self.configs, self.limits = configs, limits
        #: By the position of the configuration, in the order in which they became known.
        self.known: dict[int, Outcome] = {}
        self.kernels: dict[int, Any] = {}
        self.problems: dict[int, str] = {}
        self.agreements: dict[str, Agreement] = {}
        self.recalled = 0
        #: For each problem whose candidates disagree: how, and whether those in the wrong could be told.
        self.disputes: list[tuple[str, bool]] = []
        #: So many are compiled together and then timed, since a compiler at work would disturb the timing.
        self.batch = 2 * (os.cpu_count() or 1)

    def build(self, config: Any) -> JITKernel:
        raise NotImplementedError

    def problem_of(self, config: Any, kernel: JITKernel) -> str:
        """Equal for candidates that get the same inputs."""
        raise NotImplementedError

    def attempt(self, config: Any, kernel: JITKernel, is_timed: bool) -> Attempt:
        raise NotImplementedError

    def recorded(self, outcome: Outcome) -> None:
        """Called as each outcome becomes known."""

    def try_all(self, is_timed: bool = True) -> None:
        try:
            for position, attempt in self.tries(is_timed):
                self._record(position, attempt)
        finally:
            self._settle()

    def tries(self, is_timed: bool) -> Iterator[tuple[int, Attempt]]:
        """The attempt at each position. Each has its entry in `problems`, and in `kernels` if it is unchecked."""
        for start in range(0, len(self.configs), self.batch):
            compiled = list(self._compiled(range(start, min(start + self.batch, len(self.configs)))))
            yield from self.attempts(compiled, is_timed)

    def _compiled(self, positions: range) -> Iterator[int]:
        builders = (functools.partial(self.build, self.configs[position]) for position in positions)
        for position, kernel in zip(positions, compile_all(builders), strict=True):
            try:
                if isinstance(kernel, TileError):
                    raise kernel
                self.problems[position] = self.problem_of(self.configs[position], kernel)
            except TileError as error:
                self._record(position, Attempt(error))
            else:
                self.kernels[position] = kernel
                yield position

    def attempts(self, positions: list[int], is_timed: bool) -> Iterator[tuple[int, Attempt]]:
        for position in positions:
            config, kernel = self.configs[position], self.kernels[position]
            key = search_key(kernel, [], self.problems[position]) if is_timed and kernel.runnable else None
            earlier = recall(key) if key else None
            attempt = self.attempt(config, kernel, is_timed and earlier is None)
            if earlier and attempt.error is None:
                attempt, self.recalled = replace(attempt, latency=earlier.latency), self.recalled + 1
            elif key and attempt.latency is not None and attempt.is_steady:
                remember(key, Winner(0, kernel.config or {}, kernel.key, attempt.latency))
            yield position, attempt

    def _record(self, position: int, attempt: Attempt) -> None:
        if attempt.unchecked is not None:
            agreement = self.agreements.setdefault(self.problems[position], Agreement(self.limits))
            agreement.add(position, self.kernels[position], *attempt.unchecked)
        self.known[position] = Outcome(self.configs[position], attempt.latency, attempt.error)
        self.recorded(self.known[position])

    def _settle(self) -> None:
        for agreement in self.agreements.values():
            if complaint := agreement.complaint:
                outvoted = agreement.outvoted()
                self.disputes.append((complaint, outvoted is not None))
                for position in outvoted or ():
                    error = TileError("its result differs from that of the other configurations")
                    self.known[position] = Outcome(self.configs[position], error=error)

    def fastest(self, problem: str | None = None) -> int | None:
        """The position of the winner, among all or for one problem."""
        timed = {at: each.latency for at, each in self.known.items() if each.latency is not None}
        return min((at for at in timed if problem in (None, self.problems[at])), key=timed.__getitem__, default=None)
