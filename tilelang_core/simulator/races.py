"""Who accessed each cell of a memory and when, and which new accesses conflict with that.

A cell remembers its last write. Reads and atomics since then are kept in logs, because any number of threads may have
made them; a write checks the logs and removes what it supersedes. Global memory also remembers one read and one atomic
of each cell for the benefit of other clusters, whose logs are separate.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from . import tables
from .clocks import Clocks, Message

_LOG_LIMIT = 1 << 19


class Actor(NamedTuple):
    """Who makes an access. Each field is one number, or has an entry for each lane."""

    rows: Any  #: The thread whose knowledge orders it after other accesses.
    agents: Any  #: The thread or channel that it is recorded under.
    lasting: bool = False  #: It is asynchronous, so that a barrier does not end it.
    proxy: bool = False  #: It sees ordinary writes to shared memory only after a proxy fence.


@dataclass
class Conflict(Exception):
    """The access at `position` meets an earlier one with nothing to order them."""

    position: int
    agent: int
    site: int
    cluster: int | None = None  #: Of the earlier access, if it is another.
    unfenced: bool = False  #: They are ordered, and only the proxy fence is missing.


class Log:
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
Logs = dict[tuple[str, bool, int, int], Log]


class Access:
    """One instruction's accesses, cell by cell. A record packs a time, a site and an agent into an integer."""

    __slots__ = ("actor", "cells", "clocks", "logs", "records", "rows", "span")

    def __init__(self, clocks: Clocks, logs: Logs, actor: Actor, cells: Any, span: tuple[int, int], site: int) -> None:
        self.clocks, self.logs, self.actor, self.span = clocks, logs, actor, span
        self.cells = cells.reshape(-1)
        self.rows = _each(actor.rows, cells.size)
        agents = self.rows if actor.agents is actor.rows else _each(actor.agents, cells.size)
        self.records = agents + (clocks.tick() << 32 | (site & 0xFFFF) << 16)

    def log(self, kind: str, chosen: Any = slice(None)) -> None:
        key = (kind, self.actor.lasting, *self.span)
        if key not in self.logs:
            self.logs[key] = Log()
        self.logs[key].add(self.cells[chosen], self.records[chosen])

    def overlapping(self, kinds: tuple[str, ...]) -> list[Log]:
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


class History:
    """The accesses to one memory. Its methods raise `Conflict`."""

    def __init__(self, cells: int, is_global: bool) -> None:
        self._size = cells
        self._writes = tables.zeros(cells, np.int64)
        self._writers = tables.zeros(cells, np.int32) if is_global else None
        self._others: dict[str, tuple[Any, Any]] = {}
        self._marks = tables.zeros(cells, np.int32)
        #: For each cell that an atomic released, the number of its message.
        self._published: Any = None
        self._messages: list[Message] = [{}]

    def read(self, access: Access, kind: str = "read") -> None:
        """A plain "read", an "atomic" update or an "atomic load". Only plain and atomic accesses conflict."""
        records, clusters, unordered = self._last_writes(access)
        if unordered is not None:
            self._excuse_twins(access, unordered)
            _raise_first(access, unordered, records, clusters)
        if access.actor.proxy and self._writers is None:
            _check_fenced(access, records)
        if kind == "atomic load":
            return
        rival = "atomic" if kind == "read" else "read"
        if logs := access.overlapping((rival,)):
            self._scan(access, logs, np.arange(len(access.cells)), supersede=False)
        access.log(kind)
        if self._writers is not None:
            self._check_others(access, rival, slice(None))
            self._tell_others(access, kind)

    def write(self, access: Access, unchanged: Callable[[], Any], bits: Callable[[], Any]) -> None:
        """A plain write. Unordered writes of equal bits are *twins*, which do not conflict.

        For each cell, `unchanged` gives whether it holds the new bits already, and `bits` the new bits.
        """
        cells = access.cells
        fresh = positions = np.arange(len(cells))
        records, clusters, twins = self._last_writes(access)
        if twins is not None:
            _raise_first(access, twins & ~unchanged(), records, clusters)
            fresh = positions[~twins]
            own = twins if clusters is None else twins & (clusters == access.clocks.number)
            access.log("twin", own)
            self._record(access, twins & ~own)
        if logs := access.overlapping(("read", "atomic", "twin") if twins is None else ("read", "atomic")):
            self._scan(access, logs, fresh, supersede=True)
        for kind in self._others:
            self._check_others(access, kind, fresh)
            self._others[kind][1][cells[fresh]] = 0
        self._record(access, slice(None) if twins is None else fresh)
        if twins is not None or np.count_nonzero(self._writes[cells] != access.records):
            self._check_simultaneous(access, positions, bits)

    def publish(
        self, cells: Any, message: Message | None, extend: Callable[[Message, Message], Message] | None
    ) -> None:
        """Attach a release to cells, in place of what they carry or, with `extend`, in addition."""
        if self._published is None:
            if message is None:
                return
            self._published = tables.zeros(self._size, np.int32)
        if message is None:
            if extend is None:
                self._published[cells] = 0
            return
        old = self._published[cells]
        for number in np.unique(old).tolist():
            self._messages.append(extend(self._messages[number], message) if extend else message)
            self._published[cells[old == number]] = len(self._messages) - 1

    def published(self, cells: Any) -> list[tuple[Any, Message]]:
        """Each message that these cells carry, and which of them carry it."""
        if self._published is None:
            return []
        numbers = self._published[cells]
        return [(numbers == number, self._messages[number]) for number in np.unique(numbers).tolist() if number]

    def _last_writes(self, access: Access) -> tuple[Any, Any, Any]:
        """The records of the last writes, their clusters, and which are unordered (None if none is)."""
        records = self._writes[access.cells]
        if not np.count_nonzero(records):
            return records, None, None
        clusters = None if self._writers is None else self._writers[access.cells]
        unordered = access.unordered(access.rows, records, clusters)
        return records, clusters, unordered if np.count_nonzero(unordered) else None

    def _record(self, access: Access, chosen: Any) -> None:
        cells = access.cells[chosen]
        self._writes[cells] = access.records[chosen]
        if self._writers is not None:
            self._writers[cells] = access.clocks.number

    def _check_simultaneous(self, access: Access, positions: Any, bits: Callable[[], Any]) -> None:
        """Lanes of this instruction that write one cell."""
        self._marks[access.cells] = positions
        winners = self._marks[access.cells]
        self._marks[access.cells] = 0
        repeated = access.records[winners] != access.records
        if np.count_nonzero(repeated):
            new = bits()
            _raise_first(access, repeated & (new[winners] != new), access.records[winners], None)
            access.log("twin", repeated)

    def _scan(self, access: Access, logs: list[Log], positions: Any, supersede: bool) -> None:
        cells = access.cells[positions]
        self._marks[cells] = positions + 1
        try:
            for log in logs:
                logged, records = log.entries()
                marks = self._marks[logged]
                if not np.count_nonzero(marks):
                    continue
                hit = marks != 0
                met = marks[hit] - 1
                _raise_first(access, access.unordered(access.rows[met], records[hit]), records[hit], None, met)
                if supersede:
                    log.replace(logged[~hit], records[~hit])
        finally:
            self._marks[cells] = 0

    def _excuse_twins(self, access: Access, unordered: Any) -> None:
        """A read needs to follow only one of the writes that stored the same bits."""
        for log in access.overlapping(("twin",)):
            logged, records = log.entries()
            order = np.argsort(logged, kind="stable")
            logged, records = logged[order], records[order]
            positions = unordered.nonzero()[0]
            start, stop = (np.searchsorted(logged, access.cells[positions], side) for side in ("left", "right"))
            while len(positions := positions[more := start < stop]):
                start, stop = start[more], stop[more]
                current = records[start] >> 32 >= self._writes[access.cells[positions]] >> 32
                unordered[positions] &= access.unordered(access.rows[positions], records[start]) | ~current
                start = np.where(unordered[positions], start + 1, stop)

    def _check_others(self, access: Access, kind: str, chosen: Any) -> None:
        if kind not in self._others:
            return
        records, clusters = (column[access.cells[chosen]] for column in self._others[kind])
        foreign = (clusters != 0) & (clusters != access.clocks.number)
        if np.count_nonzero(foreign):
            positions = np.arange(len(access.cells))[chosen][foreign]
            records, clusters = records[foreign], clusters[foreign]
            unordered = access.unordered(access.rows[positions], records, clusters)
            _raise_first(access, unordered, records, clusters, positions)

    def _tell_others(self, access: Access, kind: str) -> None:
        if kind not in self._others:
            self._others[kind] = tables.zeros(self._size, np.int64), tables.zeros(self._size, np.int32)
        records, clusters = self._others[kind]
        vacant = clusters[access.cells] == 0
        records[access.cells[vacant]] = access.records[vacant]
        clusters[access.cells[vacant]] = access.clocks.number


def _each(value: Any, size: int) -> Any:
    """A number, or one for each lane, repeated for each cell."""
    if not isinstance(value, np.ndarray):
        return np.full(size, value, np.int64)
    return value if len(value) == size else value.repeat(size // len(value))


def _raise_first(access: Access, wrong: Any, records: Any, clusters: Any, positions: Any = None) -> None:
    if np.count_nonzero(wrong):
        at = int(wrong.argmax())
        cluster = None if clusters is None or clusters[at] == access.clocks.number else int(clusters[at])
        position = at if positions is None else int(positions[at])
        raise Conflict(position, int(records[at] & 0xFFFF), int(records[at] >> 16 & 0xFFFF), cluster)


def _check_fenced(access: Access, records: Any) -> None:
    clocks, agents = access.clocks, records & 0xFFFF
    ordinary = (agents < clocks.generic).nonzero()[0]
    if len(ordinary):
        unfenced = clocks.known[access.rows[ordinary], agents[ordinary] + clocks.generic] < records[ordinary] >> 32
        if np.count_nonzero(unfenced):
            at = int(ordinary[unfenced.argmax()])
            raise Conflict(at, int(agents[at]), int(records[at] >> 16 & 0xFFFF), unfenced=True)
