"""Chooses what to try next from what has been tried: a Gaussian process over the logarithms of times."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Belief(NamedTuple):
    doubt: float  #: How far a logarithm may lie from what was expected of it.
    reach: float  #: The doublings over which configurations stay alike.
    noise: float  #: What no neighbour tells.
    daring: float  #: How many standard deviations of hope a choice is given.


def most_promising(
    points: Mapping[int, Sequence[float]],
    expected: Mapping[int, float],
    found: Mapping[int, float],
    candidates: Sequence[int],
    count: int,
    belief: Belief,
) -> list[int]:
    """Those that may well be fastest. Each is chosen as if the earlier ones had turned out as expected."""
    order = [*found, *candidates]
    places = np.array([points[each] for each in order]) / belief.reach
    mean = np.array([expected.get(each, 0.0) for each in order])
    mean += np.mean([value - expected.get(each, 0.0) for each, value in found.items()] or 0)
    variance = np.full(len(order), belief.doubt**2)
    known = np.zeros((len(found) + count, len(order)))  # The rows of a Cholesky factor.
    chosen: list[int] = []
    for step in range(len(found) + min(count, len(candidates))):
        at = step
        if step >= len(found):
            hope = mean - belief.daring * np.sqrt(np.maximum(variance, 0))
            hope[[*range(len(found)), *chosen]] = np.inf
            chosen.append(at := int(hope.argmin()))
        distance = np.sqrt(3 * np.square(places - places[at]).sum(axis=1))
        alike = belief.doubt**2 * (1 + distance) * np.exp(-distance) - known[:step, at] @ known[:step]
        spread = np.sqrt(max(variance[at], 0) + belief.noise**2)
        known[step] = alike / spread
        if step < len(found):
            mean += known[step] * (found[order[at]] - mean[at]) / spread
        variance -= np.square(known[step])
    return [order[at] for at in chosen]
