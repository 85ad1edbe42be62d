"""Fits the estimate's constants to measured times."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilelang_core.runtime.estimating.cards import Card, Constants
from tilelang_core.runtime.estimating.launches import LaunchModel
from tilelang_core.runtime.estimating.model import seconds_of

_STEP = 0.06
#: Errors beyond this count by their size and not by its square, so a few outliers do not pull the rest.
_OUTLYING = 0.05
#: How firmly each constant is held to where it started.
_STIFFNESS = 0.05


class Measured(NamedTuple):
    models: Sequence[tuple[LaunchModel, float]]
    seconds: float


def errors(measured: Sequence[Measured], card: Card) -> np.ndarray:
    """The logarithm of each estimate over its measured time."""
    found = []
    for models, seconds in measured:
        for model, _ in models:
            model.card = dataclasses.replace(model.card, constants=card.constants)
        found.append(seconds_of(card, [(model.play(), times) for model, times in models]) / seconds)
    return np.log(found)


def fit(measured: Sequence[Measured], card: Card, rounds: int = 4, names: Sequence[str] = ()) -> Constants:
    """Damped Gauss-Newton steps in the logarithms of some constants, by default all."""
    names = names or list(vars(card.constants))
    start = np.log([getattr(card.constants, name) for name in names])

    def constants(point: np.ndarray) -> Constants:
        rounded = (float(f"{each:.3g}") for each in np.exp(point))
        return dataclasses.replace(card.constants, **dict(zip(names, rounded, strict=True)))

    def at(point: np.ndarray, some: Sequence[int] = range(len(measured))) -> np.ndarray:
        return errors([measured[each] for each in some], dataclasses.replace(card, constants=constants(point)))

    point, now, slopes = start, at(start), np.ones((len(measured), len(names)))
    for turn in range(rounds):
        step = _STEP * (-1) ** turn
        for column, axis in zip(slopes.T, np.eye(len(names)), strict=True):
            moving = np.flatnonzero(column)  # A time that a constant did not change is not asked again.
            column[moving] = (at(point + step * axis, moving) - now[moving]) / step
        for damping in (0.1, 1, 10):
            weighted = slopes.T / np.maximum(1, np.abs(now) / _OUTLYING)
            curvature = weighted @ slopes + (_STIFFNESS + damping) * np.eye(len(names))
            moved = point - np.linalg.solve(curvature, weighted @ now + _STIFFNESS * (point - start)).clip(-0.7, 0.7)
            if np.abs(then := at(moved)).mean() < np.abs(now).mean():
                point, now = moved, then
                break
        print(f"round {turn + 1}: median error {np.median(np.abs(now)):.3f}, mean {np.abs(now).mean():.3f}", flush=True)
    return constants(point)
