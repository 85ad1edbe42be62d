"""Counts what the accesses of each source line cost: bank conflicts in shared memory, sectors in global memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..sites import SourceSite

_BANKS = 32
_WORD = 4
_SECTOR = 32
_PATTERNS_KEPT = 4096


@dataclass(frozen=True)
class LineTraffic:
    """The accesses of one source line to one buffer, over the blocks that ran. TMA and WGMMA are not counted."""

    filename: str | None
    lineno: int | None
    buffer: str
    scope: str  #: "shared" or "global"
    requests: int  #: Instructions, counted once for each warp.
    transactions: int  #: Passes through the 32 banks of shared memory, or 32-byte sectors of global memory.
    ideal: int  #: The transactions that the same bytes need when arranged best.
    ways: int  #: In shared memory, the most passes that one request took where one would do.

    @property
    def conflicts(self) -> int:
        """The passes lost to bank conflicts."""
        return self.transactions - self.ideal if self.scope == "shared" else 0

    @property
    def efficiency(self) -> float:
        return self.ideal / self.transactions


class Traffic:
    def __init__(self, warp_size: int) -> None:
        self._warp_size = warp_size
        self._totals: dict[tuple[Any, ...], list[int]] = {}
        self._patterns: dict[tuple[Any, ...], tuple[int, int, int, int]] = {}

    def count(self, site: SourceSite, scope: str, threads: Any, addresses: Any, width: int) -> None:
        """One instruction, in which each thread accesses `width` bytes."""
        # Moving every address by whole rows of banks changes nothing, so the few patterns of a kernel recur.
        addresses = addresses - (int(addresses[0]) & -_BANKS * _WORD)
        key = (scope, width, threads.tobytes(), addresses.tobytes())
        cost = self._patterns.get(key)
        if cost is None:
            if len(self._patterns) == _PATTERNS_KEPT:
                self._patterns.clear()
            measure = self._passes if scope == "shared" else self._sectors
            cost = self._patterns[key] = measure(threads, addresses - (int(addresses.min()) & -_BANKS * _WORD), width)
        total = self._totals.setdefault((site.filename, site.lineno, site.buffer, scope), [0, 0, 0, 1])
        total[:] = total[0] + cost[0], total[1] + cost[1], total[2] + cost[2], max(total[3], cost[3])

    def _passes(self, threads: Any, addresses: Any, width: int) -> tuple[int, int, int, int]:
        """The banks serve 128 bytes at a time, so wider accesses go a half or a quarter of a warp at a time."""
        width = max(width, _WORD)
        banks = _BANKS * _WORD // width
        words = np.unique(threads // banks << 40 | addresses // width)
        phases = words >> 40
        loads = np.bincount(phases * banks + words % banks, minlength=(phases[-1] + 1) * banks)
        passes = loads.reshape(-1, banks).max(axis=1)
        requests = len(np.unique(threads // self._warp_size))
        return requests, int(passes.sum()), int(np.count_nonzero(passes)), int(passes.max())

    def _sectors(self, threads: Any, addresses: Any, width: int) -> tuple[int, int, int, int]:
        warps = threads // self._warp_size << 44
        sectors = len(np.unique(warps | addresses // _SECTOR))
        distinct = np.bincount(np.unique(warps | addresses) >> 44)
        return int(np.count_nonzero(distinct)), sectors, int((-(-distinct * width // _SECTOR)).sum()), 1

    def lines(self) -> tuple[LineTraffic, ...]:
        lines = [LineTraffic(*key, *total) for key, total in self._totals.items()]  # type: ignore[call-arg]
        return tuple(sorted(lines, key=lambda line: (line.filename or "", line.lineno or 0, line.buffer)))
