"""The loop of every search, `autotune`'s and the workbench's: compile, run, check, time, and compare."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...errors import TileError
from ..checking.agreement import Agreement
from ..checking.tolerance import Limits
from ..jit.kernel import JITKernel
from ..launch import devices
from .guide import TIMINGS, Guide, standing
from .steps import compile_all
from .store import Winner, recall, remember, search_key
from .workshop import Builder, Forecast, Question, Workshop, cores

#: Fewer configurations than this are not worth starting processes for.
_WORTH_FORKING = 4
#: With no GPU, so many of a space's best are built, and so many of those may be run to find one that is right.
_RANKED, _RUN_UNTIMED = 10, 3
_FIRST_TRIED = 40
_MOST_INTEGERS = 1 << 16  # The largest tensor of indices or lengths that an estimate is given.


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
        self.batch = 2 * cores()
        #: If there are any, only the most promising of each are tried. Each says where some of the positions lie.
        self.spaces: Sequence[Mapping[int, Sequence[float]]] = ()
        self.forecasts: dict[int, Forecast] = {}
        #: For each space, or each problem, the positions that are best by their forecasts, if nothing could be timed.
        self.rankings: list[list[int]] = []
        self.is_remote = False  #: Candidates are timed on another machine.
        self._workshop = Workshop()
        self._builders: dict[int, Builder] = {}

    @property
    def total(self) -> int:
        """How many are expected to be tried."""
        return max(len(self.known), sum(min(TIMINGS, len(each)) for each in self.spaces) or len(self.configs))

    def build(self, config: Any) -> JITKernel:
        raise NotImplementedError

    def problem_of(self, config: Any, kernel: JITKernel) -> str:
        """Equal for candidates that get the same inputs."""
        raise NotImplementedError

    def attempt(self, config: Any, kernel: JITKernel, is_timed: bool) -> Attempt:
        raise NotImplementedError

    def bound_for(self, config: Any, kernel: JITKernel) -> Mapping[str, Any]:
        """A candidate's call, for its run-time sizes and its tensors of integers."""
        raise NotImplementedError

    def recorded(self, outcome: Outcome) -> None:
        """Called as each outcome becomes known."""

    def try_all(self, is_timed: bool = True) -> None:
        try:
            for position, attempt in self.tries(is_timed):
                self._record(position, attempt)
        finally:
            self._workshop.close()
            self._builders.clear()  # They refer back to this search, which may hold large tensors.
            self._settle()

    def tries(self, is_timed: bool) -> Iterator[tuple[int, Attempt]]:
        """The attempt at each position. Each has its entry in `problems`, and in `kernels` if it is unchecked."""
        for space in self.spaces:
            yield from self._promising(space, is_timed)
        for start in () if self.spaces else range(0, len(self.configs), self.batch):
            compiled = list(self._compiled(range(start, min(start + self.batch, len(self.configs)))))
            yield from self.attempts(compiled, is_timed)

    def rank_untimed(self) -> None:
        """Forecast the candidates that were right, but whose GPU is not here."""
        problems: dict[str, list[int]] = {}
        for position, outcome in () if self.spaces else self.known.items():
            if outcome.error is None and outcome.latency is None and self.kernels[position].target.is_gpu:
                problems.setdefault(self.problems[position], []).append(position)
        try:
            for positions in problems.values():
                found = self._forecast(positions, True, self._question(positions[0]))
                self.rankings.append(sorted(found, key=lambda position: standing(found[position])))
        finally:
            self._workshop.close()

    def guide(self, space: Mapping[int, Sequence[float]], is_whole: bool = False) -> Guide | None:
        """One that has surveyed a space, or all of it; or None if its first configurations do not compile."""
        first = next((at for each in list(space)[:_FIRST_TRIED] for at in list(self._compiled([each]))), None)
        if first is None:
            return None
        is_gpu = self.kernels[first].target.is_gpu
        guide = Guide(space, functools.partial(self._forecast, question=self._question(first)) if is_gpu else None)
        guide.survey(len(space) if is_whole else None)
        return guide

    def _promising(self, space: Mapping[int, Sequence[float]], is_timed: bool) -> Iterator[tuple[int, Attempt]]:
        if (guide := self.guide(space)) is None:
            return
        kernel = next(iter(self.kernels.values()))
        times: dict[int, float | None] = {}
        can_time = is_timed and (kernel.runnable or self.is_remote)
        if not can_time:
            self.rankings.append(guide.ranked(_RANKED))
        for position in guide.to_time(times) if can_time else self.rankings[-1][:_RUN_UNTIMED]:
            times[position] = None
            for _, attempt in self.attempts(list(self._compiled([position])), is_timed):
                times[position] = attempt.latency
                yield position, attempt
                if not can_time and attempt.error is None:
                    return

    def _question(self, position: int) -> Question:
        kernel = self.kernels[position]
        given = {}
        is_needed = kernel.sizes or any(each.read and "float" not in each.dtype for each in kernel.params)
        is_needed = is_needed or any(each.kind == "scalar" for each in kernel.params)
        for name, value in self.bound_for(self.configs[position], kernel).items() if is_needed else ():
            if not torch.is_tensor(value):
                given[name] = value
            elif value.dtype in (torch.bool, torch.uint8, torch.int32, torch.int64) and value.numel() <= _MOST_INTEGERS:
                given[name] = value.numpy(force=True)
        return Question(given, devices.device_info() if kernel.runnable and kernel.target.is_gpu else None)

    def _forecast(self, positions: Sequence[int], is_built: bool, question: Question) -> dict[int, Forecast]:
        """Of those that compile. Unless it `is_built`, a kernel only goes through the passes."""
        tasks, found = {}, {}
        for position in list(self._compiled(positions)) if is_built else positions:
            if is_built:
                kernel = self.kernels[position]
                resources = [kernel.resources.get(name) for name in kernel.block_sizes]
                if (earlier := self.forecasts.get(position)) and _guessed_right(earlier, kernel):
                    found[position] = self.forecasts[position] = earlier._replace(registers=resources[0].registers)
                else:
                    tasks[position] = self._workshop.start(kernel._request, question._replace(resources=resources))
            else:
                with contextlib.suppress(Exception):  # The function refuses these values.
                    request = self._workshop.request_of(self._builder(position))
                    tasks[position] = self._workshop.start(request, question)
        for position, task in tasks.items():
            with contextlib.suppress(TileError):
                found[position] = self.forecasts[position] = self._workshop.forecast(task)
        return found

    def _compiled(self, positions: Sequence[int]) -> Iterator[int]:
        """The first kernel says whether the target is a GPU, whose passes are worth other processes."""
        yield from (position for position in positions if position in self.kernels)
        missing = [position for position in positions if position not in self.kernels and position not in self.known]
        alone = missing[: not self.kernels and len(missing) > _WORTH_FORKING]
        for part in filter(None, (alone, missing[len(alone) :])):
            is_gpu = any(kernel.target.is_gpu for kernel in self.kernels.values())
            forks = is_gpu and (bool(self.spaces) or len(self.configs) > _WORTH_FORKING)
            yield from self._built(part, self._workshop if forks else None)

    def _builder(self, position: int) -> Builder:
        return self._builders.setdefault(position, functools.partial(self.build, self.configs[position]))

    def _built(self, positions: Sequence[int], workshop: Workshop | None) -> Iterator[int]:
        for position, kernel in zip(positions, compile_all(map(self._builder, positions), workshop), strict=True):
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


def _guessed_right(forecast: Forecast, kernel: JITKernel) -> bool:
    """Whether a built kernel has the occupancy that its forecast assumed, and neither of them spills."""
    if len(kernel.block_sizes) != 1 or len(kernel.resources) != 1:
        return False
    (used,), (fit,) = kernel.resources.values(), kernel.occupancy().values()
    return fit.blocks == forecast.resident and not (used.stack_bytes or forecast.spill_bytes)
