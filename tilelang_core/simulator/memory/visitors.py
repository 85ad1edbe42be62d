"""Every cluster's reads, or atomics, of one global memory since each cell was last written.

Two records of a cell, from different clusters, show that another cluster has been there. That settles it, unless
clusters can order their accesses with atomics. Then a running cluster's accesses are kept whole. Once it has ended,
those that the same releases cover are alike to everyone else, and become one *visit*. A cell holds only the number of
its latest visit, each visit names the one before, and cells with the same past share their visits.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from . import tables
from .clocks import Clocks
from .records import AccessLog, CellAccess, Conflict, matches


class Visitors:
    def __init__(self, marks: Any, can_order: bool) -> None:
        """`marks` is a table of zeros for every cell."""
        self._marks = marks
        #: For each cell, a record and its cluster; once or twice.
        self._samples: list[tuple[Any, Any]] = []
        self._running: dict[int, AccessLog] = {}
        self._latest = tables.zeros(len(marks), np.int32) if can_order else None
        #: The visit before, a record that stands for all of the visit's, and its cluster.
        self._visits: list[tuple[int, int, int]] = [(0, 0, 0)]

    def add(self, access: CellAccess) -> None:
        cells, records, number = access.cells, access.records, access.clocks.number
        if self._latest is not None:
            self._running.setdefault(number, AccessLog()).add(cells, records)
        for slot in range(2):
            if slot == len(self._samples):
                size = len(self._marks)
                self._samples.append((tables.zeros(size, np.int64), tables.zeros(size, np.int32)))
            kept, clusters = self._samples[slot]
            held = clusters[cells]
            if np.count_nonzero(vacant := held == 0):
                kept[cells[vacant]], clusters[cells[vacant]] = records[vacant], number
            if slot or not np.count_nonzero(taken := ~vacant & (held != number)):
                return
            cells, records = cells[taken], records[taken]

    def check(self, access: CellAccess, positions: Any) -> None:
        """Raise unless the access at these positions follows every other cluster's."""
        cells, number = access.cells[positions], access.clocks.number
        visited = np.zeros(len(cells), bool)
        for records, clusters in self._samples:
            held = clusters[cells]
            if np.count_nonzero(foreign := (held != 0) & (held != number)):
                access.require_after(positions[foreign], records[cells[foreign]], held[foreign])
                visited |= foreign
        if self._latest is None or not np.count_nonzero(visited):
            return
        positions, cells = positions[visited], cells[visited]
        others = {log: other for other, log in self._running.items() if other != number}
        for log, hit, met in matches(self._marks, cells, list(others)):
            access.require_after(positions[met], log.entries()[1][hit], np.full(len(met), others[log]))
        self._check_ended(access, positions, self._latest[cells])

    def _check_ended(self, access: CellAccess, positions: Any, latest: Any) -> None:
        for visit in np.unique(latest[latest != 0]).tolist():
            chosen, past = positions[latest == visit], []
            chosen = chosen[np.unique(access.rows[chosen], return_index=True)[1]]
            while visit:
                past.append(self._visits[visit])
                visit = past[-1][0]
            _, records, clusters = np.tile(np.array(past, np.int64).T, len(chosen))
            try:
                access.require_after(chosen.repeat(len(past)), records, clusters)
            except Conflict as conflict:
                conflict.agent = Conflict.SOME_THREAD
                raise

    def forget(self, cells: Any) -> None:
        """A write has followed every access of these cells, so what follows the write follows them."""
        for _, clusters in self._samples:
            clusters[cells] = 0
        if self._latest is not None:
            self._latest[cells] = 0

    def retire(self, clocks: Clocks) -> None:
        if self._latest is None or clocks.number not in self._running:
            return
        cells, records = self._running.pop(clocks.number).entries()
        distinct, which = np.unique(records, return_inverse=True)
        kinds = _alike(distinct, clocks)[which]
        order = np.argsort(kinds, kind="stable")
        for part in np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1):
            before, which = np.unique(self._latest[cells[part]], return_inverse=True)
            self._latest[cells[part]] = len(self._visits) + which
            self._visits += [(visit, int(records[part[0]]), clocks.number) for visit in before.tolist()]


def _alike(records: Any, clocks: Clocks) -> Any:
    """A number for each record, equal where they have one site and the same releases cover them."""
    times, agents = records >> 32, records & 0xFFFF
    kinds, fences = records >> 16 & 0xFFFF, clocks.fences.get("global")
    columns = [agents, np.where(agents < clocks.generic, agents + fences, agents)] if fences else [agents]
    for count, (vector, column) in enumerate(((each, column) for each in clocks.sent for column in columns), 1):
        kinds = kinds << 1 | ((column < len(vector)) & (vector.take(column, mode="clip") >= times))
        if count % 24 == 0:
            kinds = np.unique(kinds, return_inverse=True)[1]
    return kinds
