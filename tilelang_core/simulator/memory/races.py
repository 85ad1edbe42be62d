"""Who accessed each cell of a memory and when, and which new accesses conflict with that.

A cell remembers its last write. Reads and atomics since then are kept in logs, because any number of threads may have
made them; a write checks the logs and removes what it supersedes. Each cluster has logs of its own, and learns of the
others' reads and atomics from `Visitors`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from . import tables
from .clocks import Clocks, Message
from .records import AccessLog, CellAccess, Logs, matches
from .visitors import Visitors

#: For each kind of access, the logged kinds that it must follow.
_RIVALS = {"read": ("atomic",), "atomic": ("read",), "atomic load": (), "write": ("read", "atomic", "atomic load")}
#: The logs of accesses that a barrier has ordered, and that still wait for a proxy fence.
_UNFENCED = {kind: f"unfenced {kind}" for kind in _RIVALS["write"]}


class AccessHistory:
    """The accesses to one memory. Its methods raise `Conflict`."""

    def __init__(self, cells: int, scope: str, is_contended: bool = False, can_order: bool = False) -> None:
        """A memory `is_contended` if several clusters reach it. They `can_order` accesses if they acquire."""
        self._size, self._scope, self._can_order = cells, scope, can_order
        self._writes = tables.zeros(cells, np.int64)
        self._writers = tables.zeros(cells, np.int32) if is_contended else None
        self._visitors: dict[str, Visitors] = {}
        self._marks = tables.zeros(cells, np.int32)
        #: By kind, a record and a cluster for each cell whose access came unfenced through a barrier of the grid.
        self._carried: dict[str, tuple[Any, Any]] = {}
        #: For each cell that an atomic released, the number of its message.
        self._published: Any = None
        self._messages: list[Message] = [{}]

    def read(self, access: CellAccess, kind: str = "read") -> None:
        """A plain "read", an "atomic" update or an "atomic load". Only plain and atomic accesses conflict."""
        records, clusters, unordered = self._last_writes(access)
        if unordered is not None:
            self._excuse_twins(access, unordered)
            access.refuse(unordered, records, clusters)
        if access.fences:
            self._check_fenced(access, kind, records, clusters)
        self._follow(access, _RIVALS[kind], None, supersede=False)
        access.log(kind)
        if self._writers is not None:
            if kind not in self._visitors:
                self._visitors[kind] = Visitors(self._marks, self._can_order)
            self._visitors[kind].add(access)

    def write(self, access: CellAccess, unchanged: Callable[[], Any], bits: Callable[[], Any]) -> None:
        """A plain write. Unordered writes of equal bits are *twins*, which do not conflict.

        For each cell, `unchanged` gives whether it holds the new bits already, and `bits` the new bits.
        """
        records, clusters, twins = self._last_writes(access)
        if twins is None:
            self._follow(access, (*_RIVALS["write"], "twin"), None, supersede=True)
        else:
            access.refuse(twins & ~unchanged(), records, clusters)
            own = twins if clusters is None else twins & (clusters == access.clocks.number)
            access.log("twin", own)
            self._record(access, twins & ~own)
            self._follow(access, _RIVALS["write"], (~twins).nonzero()[0], supersede=True)
        if access.fences:
            self._check_fenced(access, "write", records if twins is None else records * ~twins, clusters)
        self._record(access, slice(None) if twins is None else ~twins)
        if twins is not None or np.count_nonzero(self._writes[access.cells] != access.records):
            self._check_simultaneous(access, bits)

    def pass_barrier(self, logs: Logs, clocks: Clocks) -> None:
        """All of a cluster's threads have met, so that their accesses can lack nothing but a proxy fence.

        Any thread's next fence will do for them all, and so one record for each cell is enough.
        """
        fences = clocks.fences.get(self._scope)
        for key in [key for key in logs if not key[1]]:
            log = logs.pop(key)
            if not fences or key[0] not in _UNFENCED:
                continue
            kept = logs.setdefault((_UNFENCED[key[0]], True, *key[2:]), AccessLog())
            kept.add(*log.entries())
            cells, records = kept.entries()
            late = clocks.known[0, (records & 0xFFFF) + fences] < records >> 32
            cells, records = cells[late], records[late]
            last = self._winners(cells) == np.arange(len(cells))
            kept.replace(cells[last], records[last])

    def carry_unfenced(self, earlier: AccessHistory, clusters: list[tuple[Logs, Clocks]]) -> None:
        """Of what came before a barrier of the grid, keep the ordinary accesses that no proxy fence has followed."""
        if not any(clocks.has_fenced_since_grid().any() for _, clocks in clusters):
            self._carried = earlier._carried

        def carry(kind: str, cells: Any, records: Any, clocks: Clocks) -> None:
            ordinary = records & 0xFFFF < clocks.generic
            cells, records = cells[ordinary], records[ordinary]
            late = clocks.known[0, (records & 0xFFFF) + clocks.fences["global"]] < records >> 32
            if kind not in self._carried:
                self._carried[kind] = tables.zeros(self._size, np.int64), tables.zeros(self._size, np.int32)
            self._carried[kind][0][cells[late]], self._carried[kind][1][cells[late]] = records[late], clocks.number

        written = earlier._writes.nonzero()[0]
        for logs, clocks in clusters:
            own = written if earlier._writers is None else written[earlier._writers[written] == clocks.number]
            carry("write", own, earlier._writes[own], clocks)
            for (kind, *_), log in logs.items():
                if kind in _UNFENCED.values():
                    carry(kind, *log.entries(), clocks)

    def retire(self, clocks: Clocks) -> None:
        """A cluster has ended."""
        for visitors in self._visitors.values():
            visitors.retire(clocks)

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

    def _last_writes(self, access: CellAccess) -> tuple[Any, Any, Any]:
        """The records of the last writes, their clusters, and which are unordered (None if none is)."""
        records = self._writes[access.cells]
        if not np.count_nonzero(records):
            return records, None, None
        clusters = None if self._writers is None else self._writers[access.cells]
        unordered = access.unordered(access.rows, records, clusters)
        return records, clusters, unordered if np.count_nonzero(unordered) else None

    def _record(self, access: CellAccess, chosen: Any) -> None:
        cells = access.cells[chosen]
        self._writes[cells] = access.records[chosen]
        if self._writers is not None:
            self._writers[cells] = access.clocks.number

    def _winners(self, cells: Any) -> Any:
        """For each of these cells, the last position at which it occurs."""
        self._marks[cells] = np.arange(len(cells))
        winners = self._marks[cells]
        self._marks[cells] = 0
        return winners

    def _check_simultaneous(self, access: CellAccess, bits: Callable[[], Any]) -> None:
        """Lanes of this instruction that write one cell."""
        winners = self._winners(access.cells)
        repeated = access.records[winners] != access.records
        if np.count_nonzero(repeated):
            new = bits()
            access.refuse(repeated & (new[winners] != new), access.records[winners], None)
            access.log("twin", repeated)

    def _follow(self, access: CellAccess, kinds: tuple[str, ...], chosen: Any, supersede: bool) -> None:
        """Check the access, or its `chosen` positions, against the earlier ones of these kinds."""
        if access.fences:
            kinds += tuple(_UNFENCED[kind] for kind in kinds if kind in _UNFENCED)
        logs, others = access.overlapping(kinds), [self._visitors[kind] for kind in kinds if kind in self._visitors]
        if not logs and not others:
            return
        positions = np.arange(len(access.cells)) if chosen is None else chosen
        cells = access.cells[positions]
        for log, hit, met in matches(self._marks, cells, logs):
            logged, records = log.entries()
            access.require_after(positions[met], records[hit])
            if supersede:
                log.replace(logged[~hit], records[~hit])
        for visitors in others:
            visitors.check(access, positions)
            if supersede:
                visitors.forget(cells)

    def _check_fenced(self, access: CellAccess, kind: str, writes: Any, writers: Any) -> None:
        """An asynchronous access against the last writes, and against what came before a barrier of the grid."""
        access.refuse(access.unfenced(access.rows, writes, writers), writes, writers, unfenced=True)
        for rival in ("write", *map(_UNFENCED.__getitem__, _RIVALS[kind])) if self._carried else ():
            if rival in self._carried:
                records, clusters = (column[access.cells] for column in self._carried[rival])
                late = (records != 0) & ~access.clocks.has_fenced_since_grid()[access.rows]
                access.refuse(late, records, clusters, unfenced=True)

    def _excuse_twins(self, access: CellAccess, unordered: Any) -> None:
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
