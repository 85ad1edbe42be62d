"""An instruction's accesses of memory, the records that they leave, and whether earlier records precede them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .clocks import Clocks

_LOG_LIMIT = 1 << 19


class Actor(NamedTuple):
    """Who makes an access. Each field is one number, or has an entry for each lane."""

    rows: Any  #: The thread whose knowledge orders it after other accesses.
    agents: Any  #: The thread or channel that it is recorded under.
    lasting: bool = False  #: It is asynchronous, so that a barrier does not end it.
    proxy: bool = False  #: It follows an ordinary access only through a proxy fence.


@dataclass
class Conflict(Exception):
    """The access at `position` meets an earlier one with nothing to order them."""

    SOME_THREAD = 0xFFFF  #: As the `agent` of another cluster, where it is not known which.

    position: int
    agent: int
    site: int
    cluster: int | None = None  #: Of the earlier access, if it is another.
    unfenced: bool = False  #: They are ordered, and only the proxy fence is missing.


class AccessLog:
    """Accesses of one kind to one buffer, as cells and records."""

    def __init__(self) -> None:
        self._parts: list[tuple[Any, Any]] = []
        self._size = 0
        self._limit = _LOG_LIMIT

    def add(self, cells: Any, records: Any) -> None:
        self._parts.append((cells, records))
        self._size += len(cells)
        if self._size > self._limit:
            self._keep_latest()

    def entries(self) -> tuple[Any, Any]:
        if len(self._parts) > 1:
            cells, records = zip(*self._parts, strict=True)
            self._parts = [(np.concatenate(cells), np.concatenate(records))]
        return self._parts[0]

    def replace(self, cells: Any, records: Any) -> None:
        self._parts, self._size = [(cells, records)], len(cells)

    def _keep_latest(self) -> None:
        """An agent's later access to a cell stands for its earlier ones."""
        cells, records = (column[::-1] for column in self.entries())
        kept = np.sort(np.unique(cells << 16 | records & 0xFFFF, return_index=True)[1])[::-1]
        self.replace(cells[kept], records[kept])
        self._limit = max(_LOG_LIMIT, 4 * self._size)


#: The logs of one cluster for one memory, by kind, whether lasting, and the buffer's first and last cell.
Logs = dict[tuple[str, bool, int, int], AccessLog]


class CellAccess:
    """One instruction's accesses, cell by cell. A record packs a time, a site and an agent into an integer."""

    __slots__ = ("actor", "cells", "clocks", "fences", "logs", "records", "rows", "span")

    def __init__(
        self, clocks: Clocks, logs: Logs, actor: Actor, scope: str, cells: Any, span: tuple[int, int], site: int
    ) -> None:
        #: If it needs proxy fences, the first of the clocks' columns for them.
        self.fences = clocks.fences.get(scope, 0) if actor.proxy else 0
        self.clocks, self.logs, self.actor, self.span = clocks, logs, actor, span
        self.cells = cells.reshape(-1)
        self.rows = _each(actor.rows, cells.size)
        agents = self.rows if actor.agents is actor.rows else _each(actor.agents, cells.size)
        self.records = agents + (clocks.tick() << 32 | (site & 0xFFFF) << 16)

    def log(self, kind: str, chosen: Any = slice(None)) -> None:
        key = (kind, self.actor.lasting, *self.span)
        if key not in self.logs:
            self.logs[key] = AccessLog()
        self.logs[key].add(self.cells[chosen], self.records[chosen])

    def overlapping(self, kinds: tuple[str, ...]) -> list[AccessLog]:
        first, last = self.span
        return [log for (kind, _, low, high), log in self.logs.items() if kind in kinds and low < last and first < high]

    def unordered(self, rows: Any, records: Any, clusters: Any = None) -> Any:
        """Which of these earlier accesses do not happen before the thread of the same position."""
        clocks, times, agents = self.clocks, records >> 32, records & 0xFFFF
        foreign = None if clusters is None else (clusters != clocks.number) & (clusters != 0)
        if foreign is None or not np.count_nonzero(foreign):
            return clocks.known[rows, agents] < times
        result = clocks.known[rows, np.where(foreign, 0, agents)] < times
        result[foreign] = ~clocks.knows_foreign(rows[foreign], clusters[foreign], agents[foreign], times[foreign])
        return result

    def unfenced(self, rows: Any, records: Any, clusters: Any = None) -> Any:
        """Which of these earlier accesses are ordinary ones, with no proxy fence on the way from them to here."""
        clocks, times, agents = self.clocks, records >> 32, records & 0xFFFF
        result = (agents < clocks.generic) & (times > 0)
        if not np.count_nonzero(result):
            return result
        at = result.nonzero()[0]
        rows, times, agents = rows[at], times[at], agents[at]
        late = clocks.known[rows, agents + self.fences] < times
        if clusters is not None and np.count_nonzero(foreign := clusters[at] != clocks.number):
            rows, clusters, agents, times = (each[foreign] for each in (rows, clusters[at], agents, times))
            there = clocks.knows_foreign(rows, clusters, agents + self.fences, times)
            late[foreign] = ~(there | clocks.knows_foreign(rows, clusters, agents, times, self.fences))
        result[at] = late
        return result

    def require_after(self, positions: Any, records: Any, clusters: Any = None) -> None:
        """Raise unless each earlier access is ordered before the one at its position, and fenced if it must be."""
        rows = self.rows[positions]
        self.refuse(self.unordered(rows, records, clusters), records, clusters, positions)
        if self.fences:
            self.refuse(self.unfenced(rows, records, clusters), records, clusters, positions, unfenced=True)

    def refuse(self, wrong: Any, records: Any, clusters: Any, positions: Any = None, unfenced: bool = False) -> None:
        """Raise for the first of the earlier accesses that is `wrong`, if any is."""
        if np.count_nonzero(wrong):
            at = int(wrong.argmax())
            cluster = None if clusters is None or clusters[at] == self.clocks.number else int(clusters[at])
            position = at if positions is None else int(positions[at])
            raise Conflict(position, int(records[at] & 0xFFFF), int(records[at] >> 16 & 0xFFFF), cluster, unfenced)


def matches(marks: Any, cells: Any, logs: list[AccessLog]) -> Iterator[tuple[AccessLog, Any, Any]]:
    """Each log that has some of these cells, which of its entries do, and for those a position among the cells.

    `marks` is a table of zeros for every cell of the memory.
    """
    marks[cells] = np.arange(1, len(cells) + 1)
    try:
        found = [(log, marks[log.entries()[0]]) for log in logs]
    finally:
        marks[cells] = 0
    for log, met in found:
        if np.count_nonzero(met):
            yield log, (hit := met != 0), met[hit] - 1


def _each(value: Any, size: int) -> Any:
    """A number, or one for each lane, repeated for each cell."""
    if not isinstance(value, np.ndarray):
        return np.full(size, value, np.int64)
    return value if len(value) == size else value.repeat(size // len(value))
