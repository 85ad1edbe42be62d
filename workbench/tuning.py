"""`--tune`: tries every combination of the pairs."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from IPython.core.error import UsageError

from tilelang_core import JITKernel
from tilelang_core.autotuner import Winner, compile_all, recall, remember, search_key
from tilelang_core.errors import TileError

from . import charts
from .bench import Bench, Picks
from .errors import WrongResult
from .render import duration

_FAILURES_LISTED = 8


@dataclass
class Search:
    """Only combinations with tensors of the same shapes compete. The others make a sweep over sizes."""

    bench: Bench
    target: str | None
    progress: Callable[[str, int, int], None]
    #: For each problem, the seconds of each combination.
    times: dict[Any, dict[Picks, float]] = field(default_factory=dict)
    failures: dict[Picks, Exception] = field(default_factory=dict)
    untimed: list[Picks] = field(default_factory=list)
    recalled: int = 0
    is_interrupted: bool = False

    @functools.cached_property
    def combinations(self) -> list[Picks]:
        return list(itertools.product(*(range(len(pair.choices)) for pair in self.bench.pairs)))

    @property
    def done(self) -> int:
        return sum(map(len, self.times.values())) + len(self.failures) + len(self.untimed)

    def run(self) -> None:
        """An interrupt ends the search, and keeps what was measured."""
        try:
            for picks, kernel in self._compiled():
                self.progress(f"Trying {self.bench.written(picks, True)}", self.done, len(self.combinations))
                if isinstance(kernel, TileError):
                    self.failures[picks] = kernel
                else:
                    self._measure(picks, kernel)
        except KeyboardInterrupt:
            self.is_interrupted = True

    def _compiled(self) -> Iterator[tuple[Picks, JITKernel | TileError]]:
        """A batch is compiled in parallel and then timed, since a compiler at work would disturb the timing."""
        size, mistakes = 2 * (os.cpu_count() or 1), []

        def build(picks: Picks) -> JITKernel:
            self.progress(f"Compiling {self.bench.written(picks, True)}", self.done, len(self.combinations))
            try:
                return self.bench.subject.compile(self.bench.values(picks), self.target)
            except UsageError as mistake:
                mistakes.append(mistake)
                raise

        for start in range(0, len(self.combinations), size):
            batch = self.combinations[start : start + size]
            kernels = list(compile_all(functools.partial(build, picks) for picks in batch))
            if mistakes:
                raise mistakes[0]
            yield from zip(batch, kernels, strict=True)

    def _measure(self, picks: Picks, kernel: JITKernel) -> None:
        """Each time is remembered by itself, so a search resumes after an interrupt and grows without starting over."""
        values = self.bench.values(picks)
        settings = self.bench.settings.knowing(values)
        names = [*(param.name for param in kernel.params), *kernel.sizes]
        at_run_time = [(name, repr(getattr(values[name], "shape", values[name]))) for name in names if name in values]
        problem = repr(([(param.dtype, param.shape) for param in kernel.params], at_run_time))
        check = settings.reference and settings.reference.function, settings.rtol, settings.atol
        key = search_key(kernel, [], problem, *check) if kernel.runnable else None
        if key and (known := recall(key)):
            self.times.setdefault(problem, {})[picks] = known.latency / 1000
            self.recalled += 1
            return
        outcome, _ = self.bench.run(picks, self.target, kernel, on_copies=True)
        if outcome.error is not None:
            self.failures[picks] = outcome.error.with_traceback(None)
        elif outcome.timing is None or key is None:
            self.untimed.append(picks)
        else:
            self.times.setdefault(problem, {})[picks] = outcome.timing.seconds
            remember(key, Winner(0, kernel.config or {}, kernel.key, outcome.timing.seconds * 1000))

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
        return (self.winners[-1:] or self.untimed or list(self.failures) or self.combinations)[0]

    def charts(self) -> list[charts.Chart]:
        times = list(self.times.values())[-1] if self.times else {}
        labelled = {self.bench.written(picks, True): seconds for picks, seconds in times.items()}
        return [charts.tuning(labelled)] if len(labelled) > 1 else []

    def summary(self) -> list[str]:
        total = len(self.combinations)
        count = f"{self.done} of {total} combinations before the interrupt" if self.done < total else None
        lines = [f"Tried {count or f'{total} combination' + 's' * (total > 1)}."]
        for picks, error in itertools.islice(self.failures.items(), _FAILURES_LISTED):
            reason = "the result is wrong" if isinstance(error, WrongResult) else getattr(error, "message", str(error))
            lines.append(f"  left out {self.bench.written(picks, total > 1)}: {reason.partition(chr(10))[0]}")
        if len(self.failures) > _FAILURES_LISTED:
            lines.append(f"  left out {len(self.failures) - _FAILURES_LISTED} more")
        if self.untimed and not self.times:
            lines.append("  fastest: unknown, since the simulator gives no times")
        recalled = f", {self.recalled} of the times remembered from earlier" if self.recalled else ""
        for picks, times in zip(self.winners, self.times.values(), strict=True):
            lines.append(f"  fastest ({duration(times[picks])}{recalled}): {self.line(picks)}")
        return lines

    def line(self, picks: Picks) -> str:
        """The line to paste."""
        return " ".join(["%%tile", *self.bench.settings.options.flags, self.bench.written(picks)])
