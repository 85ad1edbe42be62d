"""What has been measured for each choice of the pairs: the rows of a table, and the charts of sweeps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..options.pairs import Pairs, Picks
from ..report import charts
from ..run.outcome import KernelOutcome
from ..run.runs import BenchRun
from ..run.timing import Timing
from ..run.tuning import PairSearch
from ..schema import ChartData


class _Point(NamedTuple):
    row: dict[str, Any]
    timing: Timing | None
    backward: Timing | None


class Measurements:
    def __init__(self, pairs: Pairs) -> None:
        self._pairs = pairs
        self._points: dict[tuple[str, Picks], _Point] = {}

    def add(self, target: str, picks: Picks | None, run: BenchRun) -> None:
        """`picks` is None for a run that the pairs did not decide."""
        if not run.outcomes:
            return
        last = run.outcomes[-1]
        timing, backward = (None, None) if run.failure else (last.timing, last.backward)
        passed = False if run.failure else last.passed
        figures: dict[str, Any] = {"target": last.target, "passed": passed, "seconds": None}
        figures |= _times(timing, "") | _times(backward, "backward ")
        if timing:
            is_noisy = timing.is_any_noisy or (backward is not None and backward.is_any_noisy)
            figures |= {"flops": timing.flops, "bytes": timing.bytes, "noisy": is_noisy}
        # A body that failed may not have defined the lists that the pairs range over.
        pairs = {} if picks is None or (run.failure and not run.values) else self._pairs.columns(picks, run.values)
        row = {**{name + "_" * (name in figures): value for name, value in pairs.items()}, **figures}
        self._points[target, picks or ()] = _Point(row, timing, backward)

    def rows(self) -> list[dict[str, Any]]:
        """All have the same columns. A figure that was not measured is None."""
        rows = [self._points[key].row for key in sorted(self._points)]
        columns = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
        return [{**columns, **row} for row in rows]

    def sweeps(self, target: str, now: Picks, last: KernelOutcome, search: PairSearch | None) -> Iterator[ChartData]:
        """A chart for each pair that has been measured at several values, with the others as they are `now`."""
        for position, pair in enumerate(self._pairs if len(self._points) > 1 else ()):
            along = [(*now[:position], index, *now[position + 1 :]) for index in range(len(pair.choices))]
            if search and search.is_size(position):
                along = search.winners
            points = {pair.captions[picks[position]]: self._points.get((target, picks)) for picks in along}
            forward = {value: point.timing for value, point in points.items() if point and point.timing}
            backward = {value: point.backward for value, point in points.items() if point and point.backward}
            if len(forward) > 1:
                yield charts.sweep(pair.label, forward, last.name, last.target)
            if len(backward) > 1:
                chart = charts.sweep(pair.label, backward, last.name, last.target)
                yield {**chart, "title": f"{chart['title']}, backward"}


def _times(timing: Timing | None, prefix: str) -> dict[str, Any]:
    if timing is None:
        return {}
    theirs = {f"{name} {prefix}seconds": times.median for name, times in timing.baselines.items()}
    return {f"{prefix}seconds": timing.seconds, **theirs}
