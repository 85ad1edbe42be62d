"""Bounds on how much of a program's work is done, and on how many elements of each tensor it touches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .work_points import Points, spread

_MOST_CELLS = 1 << 21


class Bounds(NamedTuple):
    least: float = 0
    most: float = 0

    def plus(self, other: Bounds) -> Bounds:
        return Bounds(self.least + other.least, self.most + other.most)


def total(points: Points, factors: Sequence[Any] = ()) -> Bounds:
    """The product of some sizes, summed over all executions."""
    points = points.nest([None] * len(factors), factors)
    count = float(points.weight.sum())
    return Bounds(count * points.least, count * points.most) if count else Bounds()


class Rows:
    """The accesses of a tensor that the data steers, so that a row that is met again does not count again.

    A row is one place along the steered axes, with all that lies along the others.
    """

    def __init__(self, shape: Sequence[int], row_size: float) -> None:
        self._shape, self._row_size = shape, row_size
        #: For each access: where its boxes start and end on each axis, and the elements touched in each of their rows.
        self._boxes: list[tuple[Any, Any, Any]] = []
        self._is_sampled = False

    def add(self, points: Points, starts: Sequence[Any], extents: Sequence[Any]) -> None:
        """Each point touches a box of rows, and as many elements of each as it weighs."""
        first, count = (
            np.array([np.broadcast_to(each, points.weight.shape) for each in side], np.int64)
            for side in (starts, extents)
        )
        first, last = np.maximum(first, 0), np.minimum(first + count, np.array(self._shape)[:, None]) - 1
        is_kept = (first <= last).all(axis=0) & (points.weight > 0)
        first, last = first[:, is_kept], last[:, is_kept]
        corners = [np.ravel_multi_index(tuple(corner), self._shape) for corner in (first, last)]
        _, kept, which = np.unique(corners[0] + 1j * corners[1], return_index=True, return_inverse=True)
        self._boxes.append((first[:, kept], last[:, kept] + 1, np.bincount(which, points.weight[is_kept], len(kept))))
        self._is_sampled |= points.is_sampled

    def touched(self) -> Bounds:
        """The edges of the boxes cut the tensor into cells, whose rows are alike. A sample gives only the least."""
        starts, ends, amounts = (np.concatenate(parts, axis=-1) for parts in zip(*self._boxes, strict=True))
        everything = float((amounts * (ends - starts).prod(axis=0)).sum())
        edges = [np.union1d(*sides) for sides in zip(starts, ends, strict=True)]
        starts, ends = (np.array(list(map(np.searchsorted, edges, side))) for side in (starts, ends))
        if (counts := (ends - starts).prod(axis=0)).sum() > _MOST_CELLS:
            return Bounds(0, everything)
        box, place = spread(counts)
        cells, volumes = np.zeros_like(box), np.ones_like(box)
        for start, end, edge in zip(starts, ends, edges, strict=True):
            place, step = np.divmod(place, (end - start)[box])
            cells, volumes = cells * len(edge) + start[box] + step, volumes * np.diff(edge)[start[box] + step]
        _, kept, which = np.unique(cells, return_index=True, return_inverse=True)
        distinct = float((np.minimum(np.bincount(which, amounts[box]), self._row_size) * volumes[kept]).sum())
        return Bounds(distinct, everything if self._is_sampled else distinct)


class Tally:
    """The amounts of each kind of work."""

    def __init__(self) -> None:
        self.sums: dict[Hashable, Bounds] = defaultdict(Bounds)
        self.rows: dict[Hashable, Rows] = {}

    def add(self, kind: Hashable, amount: Bounds) -> None:
        self.sums[kind] = self.sums[kind].plus(amount)

    def add_either(self, one: Tally, other: Tally) -> None:
        """The work of a branch that may go either way."""
        for kind in one.kinds | other.kinds:
            a, b = one.bounds(kind), other.bounds(kind)
            self.add(kind, Bounds(min(a.least, b.least), max(a.most, b.most)))

    @property
    def kinds(self) -> set[Any]:
        return {*self.sums, *self.rows}

    def bounds(self, kind: Hashable) -> Bounds:
        """Steered accesses may or may not meet the others."""
        summed, steered = self.sums[kind], self.rows[kind].touched() if kind in self.rows else Bounds()
        return Bounds(max(summed.least, steered.least), summed.most + steered.most)
