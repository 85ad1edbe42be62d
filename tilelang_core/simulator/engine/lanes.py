"""Threads that run a statement together.

A value is a NumPy scalar when all the lanes agree, and otherwise an array with one entry for each lane. A value that
came from memory which nothing wrote is *tainted*. Expressions return only the value, and leave its taint in
`Lanes.taint` for the statement to collect, so that defined values cost nothing extra.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...errors import Deadlock, OutOfBounds, UninitializedRead
from ..memory.records import Actor
from ..sites import SourceSite, indexed
from .machine import WORK_PER_REPORT, ThreadBlock


class Values(dict[int, Any]):
    """The variables of some of a parent's lanes, fetched when first used."""

    __slots__ = ("parent", "pick")

    def __init__(self, parent: dict[int, Any], pick: Any) -> None:
        self.parent, self.pick = parent, pick

    def __missing__(self, slot: int) -> Any:
        value = self.parent[slot]
        self[slot] = value = value[self.pick] if value.ndim else value
        return value


class Lanes:
    """Some threads of one block, in rising order; in a parallel loop, some iterations and the thread of each."""

    __slots__ = ("agents", "block", "count", "iterations", "rows", "taint", "threads", "values")

    def __init__(
        self, block: ThreadBlock, threads: Any, values: dict[int, Any], agents: Any = None, iterations: bool = False
    ) -> None:
        self.block = block
        self.threads = threads
        self.values = values
        self.count = count = len(threads)
        #: Who answers for each lane's accesses: its thread's number within the cluster.
        self.agents = threads + block.first if agents is None else agents
        self.iterations = iterations
        self.taint: Any = None
        first = int(threads[0])
        #: `threads` as the cheapest index that selects them.
        self.rows = slice(first, first + count) if not iterations and threads[-1] - first < count else threads

    @property
    def names(self) -> str:
        return self.block.name_threads(self.threads)

    def name(self, lane: int) -> str:
        """The thread of a lane, unless the work is not yet divided among threads."""
        undivided = self.iterations and self.block.cluster.launch.survey.has_tiles
        return self.block.name if undivided else self.block.name_thread(self.threads[lane])

    def copier(self) -> Actor | None:
        """Who answers for these threads' own asynchronous copies."""
        clocks = self.block.cluster.clocks
        return Actor(self.agents, self.agents + clocks.threads, lasting=True) if clocks.copies else None

    def require_inside(self, site: SourceSite, indices: list[Any], shape: tuple[int, ...], fix: str) -> None:
        for index, size in zip(indices, shape, strict=True):
            if np.count_nonzero(outside := (index < 0) | (index >= size)):
                lane = int(outside.argmax())
                what = indexed(site.buffer, [self.spread(each)[lane] for each in indices])
                raise site.error(OutOfBounds, f"{what} is outside the shape {shape}, in {self.name(lane)}", fix)

    def count_steps(self, steps: int, site: SourceSite) -> None:
        """An iteration of a loop has ended."""
        cluster, limit = self.block.cluster, self.block.run.step_limit
        cluster.steps += steps
        if cluster.steps > limit * len(cluster.blocks):
            message = f"this loop is still running in {self.names} at the step limit of {limit:,} statements a block"
            error = site.error(Deadlock, message, "if the loop does end, pass a larger step_limit")
            error.is_certain = False
            raise error
        if (work := cluster.work) > cluster.next_report:
            cluster.next_report = work + WORK_PER_REPORT
            cluster.launch.report(site)

    def pick(self, positions: Any, iterations: bool = False) -> Lanes:
        """The lanes at these positions, which may repeat only as `iterations`."""
        values = Values(self.values, positions)
        return Lanes(self.block, self.threads[positions], values, self.agents[positions], iterations or self.iterations)

    def where(self, mask: Any) -> Lanes:
        return self.pick(mask.nonzero()[0])

    def first(self) -> Lanes:
        return self if self.count == 1 else self.pick(np.zeros(1, np.intp))

    def detach(self, mask: Any) -> Lanes:
        """Some of the lanes with variables of their own, to go a separate way."""
        values = {slot: value[mask] if value.ndim else value for slot, value in self.values.items()}
        return Lanes(self.block, self.threads[mask], values, self.agents[mask], self.iterations)

    def with_all_values(self) -> Lanes:
        """These lanes with every variable fetched, so that they can fork and merge."""
        slots, values = set(self.values), self.values
        while isinstance(values, Values):
            values = values.parent
            slots.update(values)
        return Lanes(
            self.block, self.threads, {slot: self.values[slot] for slot in slots}, self.agents, self.iterations
        )

    def spread(self, value: Any) -> Any:
        """A value as an array with an entry for each lane."""
        return value if value.ndim else np.full(self.count, value, value.dtype)

    def split(self, value: Any) -> Iterator[tuple[Any, Lanes]]:
        """Each distinct value, and the lanes that have it."""
        value = uniform(value)
        if not value.ndim:
            yield value, self
            return
        for each in np.unique(value):
            yield each, self.where(value == each)

    def add_taint(self, taint: Any) -> None:
        self.taint = taint if self.taint is None else np.maximum(self.taint, taint)

    def take_taint(self) -> Any:
        taint, self.taint = self.taint, None
        return taint

    def evaluate_where(self, mask: Any, expression: Expression) -> Any:
        """The value in the lanes of a mask, whose taint becomes ours."""
        some = self.where(mask)
        value = expression(some)
        if some.taint is not None:
            self.add_taint(widened(some.taint, mask, self.count))
        return value


Expression = Callable[[Lanes], Any]
Action = Callable[[Lanes], Any]


def merge(a: Lanes, b: Lanes) -> Lanes:
    """Two sets of lanes as one, with the variables that both have."""
    threads = np.concatenate([a.threads, b.threads])
    order = np.argsort(threads, kind="stable")
    values = {}
    for slot, value in a.values.items():
        other = b.values.get(slot)
        if other is None:
            continue
        if value is other or not isinstance(value, np.generic | np.ndarray) or _same_scalar(value, other):
            values[slot] = value
        else:
            values[slot] = np.concatenate([a.spread(value), b.spread(other)])[order]
    return Lanes(a.block, threads[order], values, np.concatenate([a.agents, b.agents])[order], a.iterations)


def _same_scalar(a: Any, b: Any) -> bool:
    return not a.ndim and not b.ndim and a.tobytes() == b.tobytes()


def uniform(value: Any) -> Any:
    """An integer value as a scalar, if the lanes agree."""
    return value[0] if value.ndim and not np.count_nonzero(value != value[0]) else value


def single(value: Any) -> int:
    """The first lane's integer."""
    return int(value[0] if value.ndim else value)


def worst(a: Any, b: Any) -> Any:
    """The union of two taints, either of which may be None."""
    return b if a is None else a if b is None else np.maximum(a, b)


def widened(taint: Any, mask: Any, shape: Any) -> Any:
    """The taint of the elements of a mask as that of them all, the others being defined."""
    if taint is None:
        return None
    whole = np.zeros(shape, np.int64)
    whole[mask] = taint
    return whole


def require_defined(lanes: Lanes, site: SourceSite, taint: Any, use: str) -> None:
    """Raise if a value is tainted. `use` says what happens to it, as in "decides a branch"."""
    if taint is None or not np.count_nonzero(taint):
        return
    at = int(np.argmax(taint.reshape(-1) > 0))
    origin, what = lanes.block.run.sites.origin(int(taint.reshape(-1)[at]))
    lane = at * lanes.count // taint.size
    message = f"{what} is read before anything has written it"
    fix = f"set {origin.buffer} first, for instance with T.clear, T.fill or T.copy"
    if origin.action == "shuffle":
        message = f"a shuffle reads {what}, which does not take part in it"
        fix = "let every lane that is read run the shuffle, and name it in the mask"
    message += f"; the value {use} at {site.seen_from(origin)}, in {lanes.name(lane)}"
    raise origin.error(UninitializedRead, message, fix, [site])
