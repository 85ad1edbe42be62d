"""Runs the blocks of one launch: all or a sample, and one cluster at a time unless they wait for each other."""

from __future__ import annotations

import itertools
import math
import operator
import time
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from ... import ir
from ...errors import Deadlock, TileError
from ..memory import tables
from ..memory.storage import CellStorage
from ..results import LaunchRecord
from ..sites import SourceSite
from . import paths
from .lanes import Lanes
from .machine import Cluster, LaunchState, Run
from .paths import Code, ExecutionPath, Patience
from .survey import KernelSurvey

#: With `blocks="auto"`, every block runs if that takes about this many steps or fewer.
_AUTO_STEPS = 150_000
#: When sampling, a launch whose results a later one needs still runs whole if it takes about this many or fewer.
_NEEDED_STEPS = 500_000
#: Such a launch may take this much of the work that is left.
_NEEDED_SHARE = 0.75
#: What starting a block costs, in steps.
_STEPS_PER_BLOCK = 20
#: How many clusters may be started for the sake of those that poll memory.
_MOST_RESIDENT = 1024
#: How often loops may poll unchanged memory, with nothing else to run, before that counts as a deadlock.
_FUTILE_POLLS = 2000


class _Abandoned(Exception):
    pass


class _Resident(Cluster):
    """A cluster that has started, with the paths on which its threads are."""

    def __init__(self, launch: LaunchState, number: int) -> None:
        super().__init__(launch, number)
        self.paths: list[ExecutionPath] = []

    @property
    def is_at_grid_barrier(self) -> bool:
        return any(each.wait is not None and each.wait.for_grid for each in self.paths)


class LaunchScheduler(LaunchState):
    is_host = False

    def __init__(
        self,
        run: Run,
        kernel: ir.Kernel,
        survey: KernelSurvey,
        grid: list[int],
        site: SourceSite,
        code: Code,
        proxied: Collection[CellStorage] = (),
    ) -> None:
        super().__init__(run, kernel, survey, grid, proxied)
        self.kernel, self.site, self.code = kernel, site, code
        if any(size % each for size, each in zip(self.grid, self.cluster_shape, strict=True)):
            raise site.error(TileError, f"the grid {self.grid} is not a multiple of the cluster {self.cluster_shape}")
        self._planned = self._total
        self._finished: list[int] = []
        self._resident: list[_Resident] = []
        self._steps = self._work = 0
        self._allowance = math.inf  #: This launch's share of the run's work limit.

    def report(self, loop: SourceSite | None = None) -> None:
        if self.run.progress is not None:
            size = math.prod(self.cluster_shape)
            self.run.progress(len(self._finished) * size, self._planned * size)
        if self.survey.cooperative and len(self._finished) < self._total and self._too_costly():
            raise _Abandoned
        if loop and self.run.work_limit is not None and self._spent() > self._allowance:
            self.run.is_cut, self.run.stopped_at = True, self.run.stopped_at or loop
            raise _Abandoned

    def _spent(self) -> int:
        return self._work + sum(cluster.work for cluster in self._resident)

    def start(
        self,
        variables: list[tuple[int, Any]],
        values: dict[int, Any],
        read: set[Any],
        written: set[Any],
        needed: bool,
        later: int,
    ) -> None:
        """`variables` are the slots and types of the block and thread indices. `read` and `written` are storages, and
        what is written is `needed` if one of the `later` launches uses it."""
        is_watched = self.run.watcher is not None
        if self.run.work_limit is not None:
            share = 1 if is_watched else _NEEDED_SHARE if needed else 1 / (1 + later)
            self._allowance = (self.run.work_limit - self.run.work) * share
        self._variables, self._values, self._written = variables, values, written
        earlier = {storage: storage.written for storage in written if storage.written is not None}
        if self.run.blocks not in (None, "all") or self._may_stop:
            for storage in earlier:
                storage.written = tables.zeros(storage.cells, bool)
        self._forget_accesses()
        if not read & self.run.incomplete:
            try:
                self._schedule(self._watched() if is_watched else self._chosen(needed))
            except _Abandoned:
                self._abandon()
        self.run.work += self._spent()
        for storage in (*self.run.tensors, *written):
            storage.history = None
        if not is_watched:  # A watcher runs all the blocks whose results it needs.
            self._settle(earlier)
        blocks = (block for number in self._finished for block in self.blocks_of(number))
        name = self.options.name or "kernel"
        self.run.launches.append(LaunchRecord(name, self.grid, tuple(sorted(blocks, key=lambda block: block[::-1]))))

    @property
    def _may_stop(self) -> bool:
        return self.run.deadline is not None or self.run.work_limit is not None

    def _abandon(self) -> None:
        """What the blocks that are still running have written is not final."""
        if self.survey.cooperative:
            self._finished = []
        for storage, cells in self._unfinished:
            storage.written[cells] = False

    def _settle(self, earlier: dict[CellStorage, Any]) -> None:
        """Which elements hold their final value. A block that did not run might have written over those of an earlier
        launch, or added to those that atomics update."""
        complete = len(self._finished) == self._total
        for storage, written in earlier.items():
            if complete and written is not storage.written and storage in self.run.stored:
                storage.written |= written
            elif not complete and not self._finished:
                storage.written = tables.zeros(storage.cells, bool)
        if not complete:
            self.run.incomplete |= self._written
            for storage, cells in self.run.accumulating:
                storage.written[cells] = False
        self.run.stored |= self._written
        self.run.accumulating.clear()

    def _forget_accesses(self) -> None:
        """Everything so far happens before everything that follows. Memory that nobody writes cannot race."""
        if self.run.check_races:
            for storage in {*self._written, *(each for each in self.run.tensors if each.history is not None)}:
                earlier, storage.history = storage.history, self.new_history(storage)
                clusters = [(each.logs.pop(earlier, {}), each.clocks) for each in self._resident] if earlier else []
                if clusters and storage in self.proxied:
                    storage.history.carry_unfenced(earlier, clusters)

    # Which blocks run

    def _chosen(self, needed: bool) -> Iterator[int]:
        wanted = self.run.blocks
        if wanted in (None, "all") or self.survey.cooperative or not self._total:
            first: Any = range(self._total)
        elif wanted == "auto" and self.run.work_limit is not None:
            first = list(dict.fromkeys([0, *self._neighbours(), *self._sample(3)]))
        elif needed or not isinstance(wanted, list):
            first = self._sample(wanted if isinstance(wanted, int) else 3)
        else:
            first = list(dict.fromkeys(map(self._cluster_of, wanted)))
        self._planned = len(first)
        self.partial = self._planned < self._total or self._may_stop
        budget = _NEEDED_STEPS if needed else _AUTO_STEPS if wanted == "auto" else 0
        for number in itertools.chain(first, self._rest_if_within(budget, first)):
            if self._finished and self._is_late() and not self.survey.cooperative:
                return
            if self._spent() * (1 + 1 / max(len(self._finished), 1)) > self._allowance and not self._resident:
                self.run.is_cut = True
                raise _Abandoned
            yield number

    def _watched(self) -> Iterator[int]:
        wanted = self.run.watcher.blocks(self.kernel)
        if wanted is None or (wanted and self.survey.cooperative):
            numbers: Any = range(self._total)
        else:  # In a loop of launches, the grid may change.
            inside = (block for block in wanted if all(map(operator.lt, block, self.grid)))
            numbers = dict.fromkeys(map(self._cluster_of, inside))
        for number in numbers:
            if self._spent() > self._allowance:
                self.run.is_cut = True
                raise _Abandoned
            yield number

    def _rest_if_within(self, budget: int, sample: Any) -> Iterator[int]:
        is_allowed = self._work * self._total <= self._allowance * len(sample)
        if len(sample) < self._total and 0 < self._steps * self._total <= budget * len(sample) and is_allowed:
            self._planned, self.partial = self._total, self._may_stop
            yield from (number for number in range(self._total) if number not in sample)

    def _is_late(self) -> bool:
        return self.run.deadline is not None and time.perf_counter() > self.run.deadline

    def _too_costly(self) -> bool:
        """Blocks that wait for each other cannot be sampled, so such a launch can only be given up."""
        steps = self._steps + sum(cluster.cost for cluster in self._resident)
        return self._is_late() or (self.run.blocks == "auto" and steps > _NEEDED_STEPS)

    def _neighbours(self) -> list[int]:
        """The likeliest to race with the first. A persistent kernel's tiles have one axis, whose halves may pair up."""
        columns, rows, layers = self._clusters
        along = [step for step, size in ((columns * rows, layers), (columns, rows), (1, columns)) if size > 1]
        return along + [self._total // 2] * self.options.persistent

    def _sample(self, count: int) -> list[int]:
        """The first, the last, the edges (last along one axis, midway along the others), then an even spread."""
        sizes, count = self._clusters, min(max(-(-count // math.prod(self.cluster_shape)), min(count, 2)), self._total)
        middles = [size // 2 - (size == 2) for size in sizes]
        edges = [[*middles[:axis], size - 1, *middles[axis + 1 :]] for axis, size in enumerate(sizes) if size > 1]
        numbers = [0, self._total - 1, *(x + sizes[0] * (y + sizes[1] * z) for x, y, z in edges)]
        spread = np.linspace(0, self._total - 1, count).astype(int).tolist()
        return list(dict.fromkeys([*numbers, *spread]))[:count]

    def _cluster_of(self, block: Any) -> int:
        if isinstance(block, int | np.integer):
            row, x = divmod(int(block), self.grid[0])
            coordinates = [x, row % self.grid[1], row // self.grid[1]]
        else:
            coordinates = [*block, 0, 0][: max(len(block), 3)]
        if len(coordinates) != 3 or not all(0 <= at < size for at, size in zip(coordinates, self.grid, strict=True)):
            raise self.site.error(TileError, f"block {block} is not in the grid {self.grid}")
        x, y, z = (at // size for at, size in zip(coordinates, self.cluster_shape, strict=True))
        return x + self._clusters[0] * (y + self._clusters[1] * z)

    # In which order

    def _schedule(self, pending: Iterator[int]) -> None:
        """A cluster runs until it ends. One that waits for others stays resident while more are started."""
        futile, changes = 0, self.run.changes
        queue = deque(self._resident)
        while True:
            while queue:
                self._advance(queue.popleft())
            queue.extend(cluster for cluster in self._resident if self._wake(cluster, only_if_changed=True))
            if queue:
                continue
            crowded = len(self._resident) >= _MOST_RESIDENT and not any(
                each.is_at_grid_barrier for each in self._resident
            )
            if not crowded and (number := next(pending, None)) is not None:
                queue.append(self._begin(number))
            elif not self._resident:
                return
            elif (cluster := next(filter(self._lift_hold, self._resident), None)) is not None:
                queue.append(cluster)
            elif self._pass_grid_barrier():
                queue.extend(self._resident)
            else:
                futile, changes = futile + len(self._resident) if changes == self.run.changes else 0, self.run.changes
                queue.extend(each for each in self._resident if futile < _FUTILE_POLLS and self._wake(each))
                if not queue:
                    raise self._deadlock(self._resident)

    def _begin(self, number: int) -> _Resident:
        cluster = _Resident(self, number)
        threads = np.arange(self.threads)
        for block in cluster.blocks:
            values = dict(self._values)
            for (slot, numpy_type), value in zip(self._variables, (*block.coordinates, threads), strict=True):
                values[slot] = numpy_type.type(value)
            ExecutionPath(Lanes(block, threads, values), 0, cluster.paths)
        self._resident.append(cluster)
        return cluster

    def _advance(self, cluster: _Resident) -> None:
        """Run a cluster until it has ended or waits for another."""
        while True:
            paths.run_ready(self.code, cluster.paths)
            if not cluster.paths:
                return self._retire(cluster)
            polling = any(each.wait is not None and each.wait.polled is not None for each in cluster.paths)
            if self._wake(cluster, only_if_changed=True) or self._lift_hold(cluster, only_groups=polling):
                continue
            if polling or cluster.is_at_grid_barrier:
                return None
            raise self._deadlock([cluster])

    def _retire(self, cluster: _Resident) -> None:
        if cluster not in self._resident:
            return
        self._resident.remove(cluster)
        self._finished.append(cluster.number)
        self._steps += cluster.cost + len(self.code) + _STEPS_PER_BLOCK
        self._work += cluster.work + len(self.code) + _STEPS_PER_BLOCK
        self.run.steps += cluster.steps + len(self.code)
        for history in cluster.logs if len(self._finished) < self._total else ():
            history.retire(cluster.clocks)
        if not self._resident:
            self._unfinished.clear()
        cluster.release_memory()
        cluster.paths = []
        self.report()

    def _wake(self, cluster: _Resident, only_if_changed: bool = False) -> bool:
        """Let the loops that poll look again."""
        woken = False
        for path in cluster.paths:
            polled = path.wait.polled if path.wait is not None else None
            if polled is not None and not (only_if_changed and polled == self.run.changes):
                path.wait, woken = None, True
        return woken

    def _lift_hold(self, cluster: _Resident, only_groups: bool = False) -> bool:
        path = paths.least_patient(cluster.paths, self.run.warp_size)
        if path is None or (only_groups and path.hold is not None and path.hold.patience > Patience.GROUP):
            return False
        path.hold = None
        return True

    def _pass_grid_barrier(self) -> bool:
        waiting = [path for cluster in self._resident for path in cluster.paths]
        if self._finished or not all(path.wait is not None and path.wait.for_grid for path in waiting):
            return False
        for path in waiting:
            path.wait = None
        for cluster in self._resident:
            cluster.clocks.tick()
            cluster.synchronize(np.arange(cluster.clocks.threads))
        self._forget_accesses()
        for cluster in self._resident:
            cluster.clocks.passed_grid = cluster.clocks.now
        return True

    def _deadlock(self, clusters: list[_Resident]) -> Deadlock:
        waits = [(each.wait, each.lanes) for cluster in clusters for each in cluster.paths if each.wait is not None]
        waits.sort(key=lambda pair: (pair[0].polled is None, pair[0].rank()))
        site = waits[0][0].site
        lines = [
            f"{lanes.names} wait{'s' * (lanes.count == 1)} at {wait.site.seen_from(site)} " + wait.describe()
            for wait, lanes in waits[:8]
        ]
        message = "\n  ".join(["deadlock:", *lines, *[f"and {len(waits) - 8} more"] * (len(waits) > 8)])
        fix = "check that every wait has its arrivals and bytes, and that each parity follows the phase"
        others = [wait.site for wait, _ in waits if wait.site.lineno != site.lineno]
        return site.error(Deadlock, message.replace("\n  ", " ") if len(waits) == 1 else message, fix, others)
