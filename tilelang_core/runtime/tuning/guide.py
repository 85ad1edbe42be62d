"""The order of a search over a space that is too large to time: estimate many, build some, and time a few."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from .surrogate import Belief, most_promising
from .workshop import Forecast, cores

#: The most configurations that are timed for one problem.
TIMINGS = 12
#: So many are built, and then so many of them timed. The next round learns from those.
_BUILT, _TIMED = 10, 4
_ESTIMATED_TOGETHER = 16
#: Of the estimates between configurations, and of the true times around their estimates.
_ESTIMATES, _TIMES = Belief(0.4, 2.5, 0.05, 1.5), Belief(0.1, 2, 0.02, 1)
_HOPELESS = math.log(2.5)  # Times that are this much over the best all count the same.
_TIE = 0.02  # A kernel that spills ranks ahead of one that does not only if its estimate is better by this share.


class Guide:
    """`points` says where each configuration lies, by its position in the search.

    `estimate` gives the forecasts of those that fit, and with True builds them first. It is None on the CPU.
    """

    def __init__(
        self,
        points: Mapping[int, Sequence[float]],
        estimate: Callable[[Sequence[int], bool], Mapping[int, Forecast]] | None,
    ) -> None:
        self._points, self._estimate = points, estimate
        self._forecasts: dict[int, Forecast] = {}
        self._built: set[int] = set()

    def survey(self, most: int | None = None) -> None:
        """Estimate so many, by default as many as the cores allow, going where the estimates so far are best."""
        left, budget = list(self._points), most or min(128, max(64, 8 * cores()))
        while self._estimate and left and (len(self._points) - len(left) < budget or not self._forecasts):
            batch = left[:budget]
            if len(self._points) > budget:
                batch = most_promising(
                    self._points, {}, _capped(self._logarithms()), left, _ESTIMATED_TOGETHER, _ESTIMATES
                )
            self._forecasts.update(self._estimate(batch, False))
            left = [each for each in left if each not in batch]

    def ranked(self, count: int) -> list[int]:
        """The best by their estimates, once they are built."""
        while missing := [each for each in self._distinct()[:count] if each not in self._built]:
            self._build(missing)
        return self._distinct()[:count]

    def to_time(self, times: Mapping[int, float | None]) -> Iterator[int]:
        """Each that it gives must be in `times` before the next is asked for, with None if it failed."""
        tried: list[int] = []

        def choose(among: Sequence[int], count: int) -> list[int]:
            found = {each: math.log(time) for each in tried if (time := times[each])}
            belief = _TIMES if self._estimate else _ESTIMATES
            belief = belief._replace(daring=belief.daring * (1 - len(found) / TIMINGS))
            left = [each for each in among if each not in tried]
            return most_promising(self._points, self._logarithms(), found, left, count, belief) if left else []

        def is_done() -> bool:
            return sum(times[each] is not None for each in tried) >= TIMINGS or len(tried) >= 3 * TIMINGS

        while not is_done() and (batch := choose(self._distinct(), _BUILT)):
            self._build([each for each in batch if each not in self._built])
            for _ in range(_TIMED):
                for position in (
                    [] if is_done() else choose([each for each in self._distinct() if each in self._built], 1)
                ):
                    tried.append(position)
                    yield position

    def _build(self, positions: Sequence[int]) -> None:
        self._built.update(positions)
        if self._estimate:
            self._forecasts = {each: known for each, known in self._forecasts.items() if each not in positions}
            self._forecasts.update(self._estimate(positions, True))

    def _logarithms(self) -> dict[int, float]:
        return {each: math.log(forecast.seconds) for each, forecast in self._forecasts.items()}

    def _distinct(self) -> list[int]:
        """Fastest first, and one of each kernel."""
        if not self._estimate:
            return list(self._points)
        first = {forecast.code: each for each, forecast in sorted(self._forecasts.items(), reverse=True)}
        return sorted(first.values(), key=lambda each: (standing(self._forecasts[each]), each))


def standing(forecast: Forecast) -> float:
    """What a ranking sorts by."""
    return forecast.seconds * (1 + _TIE * bool(forecast.spill_bytes))


def _capped(logarithms: Mapping[int, float]) -> dict[int, float]:
    most = min(logarithms.values(), default=0) + _HOPELESS
    return {each: min(value, most) for each, value in logarithms.items()}
