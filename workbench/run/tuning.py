"""`--tune`: tries every combination of the pairs."""

from __future__ import annotations

import itertools

from IPython.core.error import UsageError

from tilelang_core import JITKernel, autotuner

from ..errors import WrongResult
from . import reference
from .bench import Bench, Picks
from .simulating import Progress
from .timing import duration

_FAILURES_LISTED = 8


class PairSearch(autotuner.SearchLoop):
    """Only combinations with tensors of the same shapes compete. The others make a sweep over sizes."""

    def __init__(self, bench: Bench, target: str | None, progress: Progress) -> None:
        combinations = list(itertools.product(*(range(len(pair.choices)) for pair in bench.pairs)))
        super().__init__(combinations, reference.limits_of(bench.settings.knowing(bench.values(combinations[0]))))
        self.bench, self.target, self.progress = bench, target, progress
        self.is_interrupted = False
        self._noisy: set[Picks] = set()
        self._mistake: UsageError | None = None

    def run(self) -> None:
        """An interrupt ends the search, and keeps what was measured."""
        try:
            self.try_all()
        except KeyboardInterrupt:
            self.is_interrupted = True
        finally:
            self.agreements.clear()  # They hold results.

    def build(self, config: Picks) -> JITKernel:
        self.progress(f"Compiling {self.bench.written(config, True)}", self.done, len(self.configs))
        try:
            return self.bench.subject.compile(self.bench.values(config), self.target)
        except UsageError as mistake:
            self._mistake = self._mistake or mistake
            raise

    def recorded(self, outcome: object) -> None:
        if self._mistake is not None:
            raise self._mistake

    def problem_of(self, config: Picks, kernel: JITKernel) -> str:
        values = self.bench.values(config)
        names = [*(param.name for param in kernel.params), *kernel.sizes]
        at_run_time = [(name, repr(getattr(values[name], "shape", values[name]))) for name in names if name in values]
        return repr(([(param.dtype, param.shape) for param in kernel.params], at_run_time))

    def attempt(self, config: Picks, kernel: JITKernel, is_timed: bool) -> autotuner.Attempt:
        self.progress(f"Trying {self.bench.written(config, True)}", self.done, len(self.configs))
        outcome, call = self.bench.run(config, self.target, kernel, on_copies=True, is_timed=is_timed)
        if outcome.error is not None or call is None:
            return autotuner.Attempt(outcome.error and outcome.error.with_traceback(None))
        unchecked = (call.before, call.results) if outcome.reference is None and call.is_whole else None
        if (timing := outcome.timing) is None:
            return autotuner.Attempt(unchecked=unchecked)
        self._noisy.update([config] * timing.is_noisy)
        return autotuner.Attempt(None, timing.seconds * 1000, not timing.is_noisy, unchecked)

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
        return (self.winners[-1:] or self.untimed or list(self.failures) or self.configs)[0]

    def labelled_times(self) -> dict[str, float]:
        """Those of the last problem."""
        times = list(self.times.values())[-1] if self.times else {}
        return {self.bench.written(picks, True): seconds for picks, seconds in times.items()}

    def summary(self) -> list[str]:
        total = len(self.configs)
        count = f"{self.done} of {total} combinations before the interrupt" if self.done < total else None
        lines = [f"Tried {count or f'{total} combination' + 's' * (total > 1)}."]
        for picks, error in itertools.islice(self.failures.items(), _FAILURES_LISTED):
            reason = "the result is wrong" if isinstance(error, WrongResult) else getattr(error, "message", str(error))
            lines.append(f"  left out {self.bench.written(picks, total > 1)}: {reason.partition(chr(10))[0]}")
        if len(self.failures) > _FAILURES_LISTED:
            lines.append(f"  left out {len(self.failures) - _FAILURES_LISTED} more")
        if undecided := [complaint for complaint, is_decided in self.disputes if not is_decided]:
            lines.append(f"  their results differ, so add --ref to find the right ones: {undecided[0]}")
        if self.untimed and not self.times:
            lines.append("  fastest: unknown, since the simulator gives no times")
        recalled = f", {self.recalled} of the times remembered from earlier" if self.recalled else ""
        for picks, times in zip(self.winners, self.times.values(), strict=True):
            doubt = ", but the times were too noisy to be sure" if self._noisy & set(times) else ""
            lines.append(f"  fastest ({duration(times[picks])}{recalled}{doubt}): {self.line(picks)}")
        return lines

    def line(self, picks: Picks) -> str:
        """The line to paste."""
        return " ".join(["%%tile", *self.bench.settings.options.flags, self.bench.written(picks)])
