"""`--tune` and `--sweep`: they try every combination of the pairs, or with `auto` the most promising."""

from __future__ import annotations

import contextlib
import io
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tilelang_core import JITKernel, autotuner, checking

from ..errors import UsageError, WrongResult, without_frames
from ..options.pairs import Pairs, Picks
from .auto import settle_pairs
from .bench import KernelBench
from .inputs import seeded
from .runs import BenchRun, RunPurpose
from .simulating import Progress
from .timing import duration

_FAILURES_LISTED, _RANKS_LISTED = 8, 10


class PairSearch(autotuner.SearchLoop):
    """Only combinations with tensors of the same shapes compete. The others make a sweep over sizes.

    `run` makes one run. Since that may be any Python, they go one by one, and their times are not remembered.
    """

    purpose = RunPurpose.CANDIDATE

    def __init__(self, pairs: Pairs, run: Callable[[Picks, RunPurpose], BenchRun], progress: Progress) -> None:
        super().__init__(pairs.combinations(), checking.Limits())
        self.pairs, self._run, self.progress = pairs, run, progress
        self.is_interrupted = False
        self._noisy: set[Picks] = set()
        self._idle: list[Picks] = []  # Those at which an operator launched no kernel.

    def run(self) -> None:
        """An interrupt ends the search, and keeps what was measured."""
        options = self.pairs.settings.options
        if options.tune and self.total > autotuner.MANY and not options.yes:
            raise UsageError(
                f"The pairs have {self.total:,} combinations, which may take {self.total / 120:.0f} minutes or more. "
                "Add --yes to try them all, or leave some values to the estimate, as in block_M=auto."
            )
        try:
            self.try_all()
            self.finish()
        except KeyboardInterrupt:
            self.is_interrupted = True
        finally:
            self.agreements.clear()  # They hold results.

    def finish(self) -> None:
        """Called once all have been tried."""

    def tries(self, is_timed: bool) -> Iterator[tuple[int, autotuner.Attempt]]:
        for position, picks in enumerate(self.configs):
            with self._trying(picks), contextlib.redirect_stdout(io.StringIO()):
                run = self._run(picks, self.purpose)
            self.problems[position] = run.problem
            if run.unchecked is not None:
                self.kernels[position] = run.unchecked.subject
            yield position, self._attempt(picks, run)

    def _trying(self, picks: Picks) -> contextlib.AbstractContextManager[None]:
        """Random tensors that the user's code makes are the same for every combination."""
        self.progress(f"Trying {self.pairs.described(picks)}", self.done, self.total)
        return seeded(0)

    def _attempt(self, picks: Picks, run: BenchRun) -> autotuner.Attempt:
        if run.failure:
            return autotuner.Attempt(without_frames(run.failure))
        self._idle += [picks] * (run.outcomes[-1].shares == [])
        unchecked = None
        if run.unchecked is not None and self.purpose is RunPurpose.CANDIDATE:
            unchecked, self.limits = (run.unchecked.before, run.unchecked.results), run.unchecked.limits
        if not run.timings:
            return autotuner.Attempt(unchecked=unchecked)
        is_noisy = any(timing.is_noisy for timing in run.timings)
        self._noisy.update([picks] * is_noisy)
        return autotuner.Attempt(None, 1000 * sum(timing.seconds for timing in run.timings), not is_noisy, unchecked)

    @property
    def done(self) -> int:
        return len(self.known)

    @property
    def times(self) -> dict[str, dict[Picks, float]]:
        """For each problem, the seconds of each combination."""
        times: dict[str, dict[Picks, float]] = {}
        for position, outcome in sorted(self.known.items()):
            if outcome.latency is not None:
                times.setdefault(self.problems[position], {})[outcome.config] = outcome.latency / 1000
        return times

    @property
    def failures(self) -> dict[Picks, Exception]:
        return {outcome.config: outcome.error for _, outcome in sorted(self.known.items()) if outcome.error}

    @property
    def untimed(self) -> list[Picks]:
        return [outcome.config for outcome in self.known.values() if outcome.latency is None and not outcome.error]

    @property
    def winners(self) -> list[Picks]:
        """The fastest combination for each problem."""
        return [min(times, key=times.__getitem__) for times in self.times.values()]

    def is_size(self, position: int) -> bool:
        """Whether this pair alone tells the problems apart, so that their winners lie along it."""
        values = [{picks[position] for picks in times} for times in self.times.values()]
        return all(len(each) == 1 for each in values) and len(set().union(*values)) == len(values) > 1

    @property
    def chosen(self) -> Picks:
        """What the cell goes on to show: the last problem's winner, or else something that ran or failed."""
        ranked = [self.configs[at] for each in self.rankings[-1:] for at in each if self.configs[at] in self.untimed]
        return (self.winners[-1:] or ranked or self.untimed or list(self.failures) or self.configs)[0]

    @property
    def fatal(self) -> dict[Picks, Exception]:
        """The failures that fail the cell: wrong results for a problem at which no combination is right."""
        known = [(self.problems.get(position), outcome) for position, outcome in sorted(self.known.items())]
        solved = {problem for problem, outcome in known if not outcome.error}
        unsolved = (outcome for problem, outcome in known if problem not in solved)
        return {each.config: each.error for each in unsolved if isinstance(each.error, WrongResult)}

    def labelled_times(self) -> dict[str, float]:
        """Those of the last problem."""
        times = list(self.times.values())[-1] if self.times else {}
        return {self.pairs.described(picks): seconds for picks, seconds in times.items()}

    def _tally(self, label: str) -> list[str]:
        total = len(self.configs)
        count = f"{self.done} of {total} combinations before the interrupt" if self.done < total else None
        lines = [f"Tried {count or f'{total} combination' + 's' * (total > 1)}."]
        if self.spaces:
            estimated = f"estimated {len(self.forecasts)} and " * bool(self.forecasts)
            cut = " before the interrupt" * self.is_interrupted
            lines = [f"Of {total:,} combination{'s' * (total > 1)} that may fit, {estimated}tried {self.done}{cut}."]
        for picks, error in itertools.islice(self.failures.items(), _FAILURES_LISTED):
            reason = "the result is wrong" if isinstance(error, WrongResult) else getattr(error, "message", str(error))
            which = self.pairs.described(picks) or self.pairs.written(picks)
            lines.append(f"  {label} {which}: {reason.partition(chr(10))[0]}")
        if len(self.failures) > _FAILURES_LISTED:
            lines.append(f"  {label} {len(self.failures) - _FAILURES_LISTED} more")
        if self._idle:
            lines.append(
                f"  launched no kernel of this compiler's at {'; '.join(map(self.pairs.described, self._idle))}"
            )
        return lines

    def summary(self) -> list[str]:
        lines = self._tally("left out")
        if undecided := [complaint for complaint, is_decided in self.disputes if not is_decided]:
            lines.append(f"  their results differ, so add --ref to find the right ones: {undecided[0]}")
        for ranking in filter(None, self.rankings):
            lines += self._table(ranking)
        if self.untimed and not self.times and not self.rankings:
            lines.append("  fastest: unknown, since the simulator gives no times")
        recalled = f", {self.recalled} of the times remembered from earlier" if self.recalled else ""
        for picks, times in zip(self.winners, self.times.values(), strict=True):
            doubt = ", but the times were too noisy to be sure" if self._noisy & set(times) else ""
            lines.append(f"  fastest ({duration(times[picks])}{recalled}{doubt}): {self.line(picks)}")
        return lines

    def _table(self, ranking: list[int]) -> list[str]:
        tried = [self.known[at] for at in ranking if at in self.known]
        if tried and all(outcome.error for outcome in tried):
            return ["  fastest: none, since every combination that was tried failed"]
        rows = [("estimate", "registers", "spills", "shared", "blocks/SM", "")]
        failed = self.failures
        for position in (ranking := [at for at in ranking if self.configs[at] not in failed])[:_RANKS_LISTED]:
            seconds, registers, shared, spills, resident, _ = self.forecasts[position]
            sizes = str(registers), f"{spills} B", f"{shared / 1024:.0f} KiB", str(resident)
            rows.append((duration(seconds), *sizes, self.pairs.described(self.configs[position])))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
        table = ["  " + "  ".join([*map(str.rjust, row, widths), row[-1]]).rstrip() for row in rows]
        best = [f"  fastest by the estimate, not measured: {self.line(self.configs[at])}" for at in ranking[:1]]
        return [*table, *best] if best else []

    def line(self, picks: Picks) -> str:
        """The line to paste."""
        return " ".join([*self.pairs.settings.options.flags, self.pairs.written(picks)])


class KernelSearch(PairSearch):
    """For one kernel on generated inputs, whose candidates can be compiled in parallel."""

    def __init__(self, bench: KernelBench, target: str | None, progress: Progress) -> None:
        spaces = settle_pairs(bench, target)
        super().__init__(bench.pairs, lambda picks, purpose: bench.run(picks, target, purpose), progress)
        if spaces:
            self.configs = [picks for space in spaces for picks in space]
            positions = {picks: position for position, picks in enumerate(self.configs)}
            self.spaces = [{positions[picks]: point for picks, point in space.items()} for space in spaces]
        self._bench, self._target = bench, target
        self.is_remote = bench.has_gpu_elsewhere(target)
        self._mistake: UsageError | None = None

    def tries(self, is_timed: bool) -> Iterator[tuple[int, autotuner.Attempt]]:
        return autotuner.SearchLoop.tries(self, is_timed)

    def build(self, config: Picks) -> JITKernel:
        self.progress(f"Compiling {self.pairs.described(config)}", self.done, self.total)
        try:
            return self._bench.compile(config, self._target)
        except UsageError as mistake:
            self._mistake = self._mistake or mistake
            raise

    def finish(self) -> None:
        self.rank_untimed()

    def bound_for(self, config: Picks, kernel: JITKernel) -> Mapping[str, Any]:
        with seeded(0):
            return self._bench.bound_for(config, kernel)

    def recorded(self, outcome: object) -> None:
        if self._mistake is not None:
            raise self._mistake

    def problem_of(self, config: Picks, kernel: JITKernel) -> str:
        return self._bench.problem_of(config, kernel)

    def attempt(self, config: Picks, kernel: JITKernel, is_timed: bool) -> autotuner.Attempt:
        with self._trying(config):
            run = self._bench.run(config, self._target, self.purpose, candidate=kernel, is_timed=is_timed)
        return self._attempt(config, run)


class Sweep(PairSearch):
    """Each combination is run in full, and none competes. The first that fails is the one to show."""

    purpose = RunPurpose.MEASURED

    @property
    def times(self) -> dict[str, dict[Picks, float]]:
        return {}

    @property
    def fatal(self) -> dict[Picks, Exception]:
        return self.failures

    @property
    def chosen(self) -> Picks:
        return self.configs[self.done - 1]

    def summary(self) -> list[str]:
        return self._tally("failed at")
