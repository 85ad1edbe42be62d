"""The rules for registers that a WGMMA uses: they are its own until a wait, and other writes need a fence before it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...errors import DataRace
from ..engine.lanes import Lanes
from ..engine.sites import Site, element
from ..memory.buffers import Array

WARP_GROUP = 128


def channels(lanes: Lanes) -> Any:
    """For each lane, the agent of its warp group's WGMMAs."""
    groups, clocks = lanes.threads // WARP_GROUP, lanes.block.cluster.clocks
    columns = [clocks.channel(("wgmma", lanes.block.first + group * WARP_GROUP)) for group in range(groups.max() + 1)]
    return np.array(columns)[groups]


class Registers:
    """For each cell of a local buffer, the time and site of its last use of each kind."""

    def __init__(self, cells: int) -> None:
        self._accumulated = np.zeros(cells, np.int64)
        self._multiplied = np.zeros(cells, np.int64)
        self._written = np.zeros(cells, np.int64)
        #: The time of the last WGMMA, and the threads that are known to have seen it finish.
        self._latest = 0
        self._clear: Any = None

    def access(self, lanes: Lanes, site: Site, array: Array, index: Any, writes: bool) -> None:
        """An ordinary read or write."""
        if self._latest and lanes.threads is not self._clear:
            finished = self._finished(lanes)
            if finished.min() >= self._latest:
                self._clear = lanes.threads
            else:
                self._require(lanes, site, array, index, self._accumulated, finished)
                if writes:
                    self._require(lanes, site, array, index, self._multiplied, finished)
        if writes:
            self._written[array.cells(index)] = lanes.block.cluster.clocks.tick() << 32 | site.number

    def issue(self, lanes: Lanes, site: Site, array: Array, index: Any, accumulator: bool) -> None:
        """A WGMMA takes these registers. Those of one warp group may follow each other on one accumulator."""
        finished = self._finished(lanes)
        self._require(lanes, site, array, index, self._multiplied if accumulator else self._accumulated, finished)
        self._require(lanes, site, array, index, self._written, lanes.block.wgmma_fences[lanes.threads])
        self._latest, self._clear = lanes.block.cluster.clocks.tick(), None
        (self._accumulated if accumulator else self._multiplied)[array.cells(index)] = self._latest << 32 | site.number

    def _finished(self, lanes: Lanes) -> Any:
        columns = channels(lanes)
        return lanes.block.cluster.clocks.known[lanes.agents, columns]

    def _require(self, lanes: Lanes, site: Site, array: Array, index: Any, uses: Any, ordered_until: Any) -> None:
        records = uses[array.cells(index)].reshape(lanes.count, -1)
        late = records >> 32 > ordered_until[:, None]
        if not np.count_nonzero(late):
            return
        at = int(late.argmax())
        other = lanes.block.run.sites[int(records.reshape(-1)[at] & 0xFFFFFFFF)]
        what = element(array.name, *array.position(lanes, index.reshape(-1)[at * index.size // late.size]))
        who = lanes.block.name_thread(lanes.threads[at // late.shape[1]])
        later, earlier = f"the {site.action} at line {site.lineno}", f"the {other.action} at {other.seen_from(site)}"
        if uses is self._written:
            problem, fix = f"{later} follows {earlier} with no wgmma fence between them", "fence before the product"
        else:
            problem, fix = f"{later} may overlap {earlier}, which is asynchronous", "call T.wait_wgmma first"
        raise site.error(DataRace, f"data race on the register {what} of {who}: {problem}", fix, [other])
