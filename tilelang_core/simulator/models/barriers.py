"""The barriers of a warp, a block, a cluster and the grid, and named barriers, after the PTX ISA."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ... import ir
from ...errors import SimulationError
from ...ir import dtypes, ops
from ..engine.compiler import Compiler, handles
from ..engine.lanes import Expression, Lanes, single, uniform
from ..engine.machine import Cluster, ThreadBlock
from ..engine.paths import Code, ExecutionPath, Wait
from ..memory.clocks import combine
from ..sites import SourceSite, name_threads
from .warps import lane_masks


@dataclass
class _Meeting:
    """A barrier that a known set of threads must reach, unless they have ended."""

    members: Any
    arrived: Any
    waiting: list[ExecutionPath] = field(default_factory=list)


@dataclass
class _Named:
    """A barrier that counts whole warps, whichever they are."""

    count: int
    site: SourceSite
    arrived: Any
    vector: Any = None
    waiting: list[ExecutionPath] = field(default_factory=list)


class BlockBarriers:
    """The barriers of one block that live outside its memory."""

    def __init__(self, block: ThreadBlock) -> None:
        self._block = block
        self._meetings: dict[Any, _Meeting] = {}
        self._named: dict[int, _Named] = {}
        block.on_exit.append(self.review)

    def meet(self, path: ExecutionPath, site: SourceSite, key: Any, members: Any) -> None:
        """Wait until all the `members` that are alive have come with the same key."""
        block, lanes = self._block, path.lanes
        if lanes.count == len(members):
            block.cluster.synchronize(lanes.agents)
            return
        meeting = self._meetings.setdefault(key, _Meeting(members, np.zeros(block.threads, bool)))
        meeting.arrived[lanes.threads] = True
        meeting.waiting.append(path)
        path.block(Wait(site, lambda: f"at {site.action}, which {name_threads(self._absent(meeting))} never reach"))
        self.review()

    def arrive(self, path: ExecutionPath, site: SourceSite, number: int, count: int, wait: bool) -> None:
        """bar.sync or bar.arrive, for at most one barrier's worth of threads."""
        block, lanes = self._block, path.lanes
        if not 0 <= number < 16 or count % block.run.warp_size or count <= 0:
            message = f"named barrier {number} is used with {count} threads"
            raise site.error(SimulationError, message, "use a number below 16, and a whole number of warps")
        if wait and lanes.count == count and number not in self._named:
            block.cluster.synchronize(lanes.agents)
            return
        barrier = self._named.setdefault(number, _Named(count, site, np.zeros(block.threads, np.int32)))
        if barrier.count != count:
            message = f"named barrier {number} is used for {count} threads here and {barrier.count} at the same time"
            raise site.error(SimulationError, f"{message} at {barrier.site.seen_from(site)}", others=[barrier.site])
        barrier.arrived[lanes.threads] += 1
        barrier.vector = combine(barrier.vector, block.cluster.clocks.release(lanes.agents))
        if wait:
            barrier.waiting.append(path)
            path.block(Wait(site, lambda: self._describe(number, barrier), rank=lambda: (1, 0)))
        self.review()

    def room(self, number: int, count: int) -> int:
        """How many more threads the current use of a named barrier takes."""
        return count - self._present(self._named[number]) if number in self._named else count

    def review(self) -> None:
        """Release the threads of each barrier that is complete."""
        cluster = self._block.cluster
        for key, meeting in list(self._meetings.items()):
            if not len(self._absent(meeting)):
                del self._meetings[key]
                cluster.synchronize(meeting.members + self._block.first)
                for path in meeting.waiting:
                    path.wait = None
        for number, barrier in list(self._named.items()):
            if self._present(barrier) >= barrier.count:
                del self._named[number]
                for path in barrier.waiting:
                    cluster.clocks.acquire(path.lanes.agents, barrier.vector)
                    path.wait = None

    def _absent(self, meeting: _Meeting) -> Any:
        return meeting.members[self._block.alive[meeting.members] & ~meeting.arrived[meeting.members]]

    def _present(self, barrier: _Named) -> int:
        """A warp counts in full once all its living lanes have arrived."""
        block, size = self._block, self._block.run.warp_size
        starts = np.arange(0, block.threads, size)
        most = np.maximum.reduceat(barrier.arrived, starts)
        least = np.minimum.reduceat(np.where(block.alive, barrier.arrived, most.max()), starts)
        return int(np.minimum(least, most).sum()) * size

    def _describe(self, number: int, barrier: _Named) -> str:
        arrived = name_threads(barrier.arrived.nonzero()[0])
        missing = barrier.count - self._present(barrier)
        return f"on named barrier {number}: {missing} of its {barrier.count} arrivals are missing ({arrived} arrived)"


class ClusterBarrier:
    """barrier.cluster: every living thread of the cluster arrives once in each phase, and waits later."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._arrivals = np.zeros(cluster.clocks.threads, np.int32)
        self._phase = 0
        self._gathered: Any = None
        self._released: Any = None
        self._waiting: list[ExecutionPath] = []
        cluster.on_exit.append(self.review)

    def arrive(self, lanes: Lanes, site: SourceSite) -> None:
        if np.any(self._arrivals[lanes.agents] > self._phase):
            message = f"{lanes.names} arrive twice at the cluster's barrier without waiting"
            raise site.error(SimulationError, message)
        self._arrivals[lanes.agents] += 1
        self._gathered = combine(self._gathered, self._cluster.clocks.release(lanes.agents))
        self.review()

    def wait(self, path: ExecutionPath, site: SourceSite) -> None:
        if self._released is not None and self._arrivals[path.lanes.agents].max() <= self._phase:
            self._cluster.clocks.acquire(path.lanes.agents, self._released)
        else:
            self._waiting.append(path)
            path.block(Wait(site, self._describe))

    def review(self) -> None:
        if self._gathered is None or self._absent():
            return
        self._phase += 1
        self._released, self._gathered = self._gathered, None
        for path in self._waiting:
            self._cluster.clocks.acquire(path.lanes.agents, self._released)
            path.wait = None
        self._waiting = []

    def _absent(self) -> list[tuple[ThreadBlock, Any]]:
        late = (self._arrivals <= self._phase).reshape(len(self._cluster.blocks), -1)
        absent = [(block, (block.alive & late[block.rank]).nonzero()[0]) for block in self._cluster.blocks]
        return [(block, threads) for block, threads in absent if len(threads)]

    def _describe(self) -> str:
        absent = " and ".join(block.name_threads(threads) for block, threads in self._absent())
        return f"at the cluster's barrier, which {absent} never reach"


@handles(ops.SYNC_THREADS)
def _sync_threads(compiler: Compiler, call: ir.Call) -> Code | None:
    if compiler.in_parallel_loop:
        return None
    group, site = compiler.group, compiler.site("a barrier")
    members = np.arange(group[0], sum(group))
    return [lambda path: path.lanes.block.state(BlockBarriers).meet(path, site, group, members)]


@handles(ops.SYNC_COUNT)
def _sync_count(compiler: Compiler, call: ir.Call) -> Expression:
    predicate = compiler.defined(call.args[0], "is counted at a barrier")
    mode, numpy_type = ir.attrs(call).mode, dtypes.to_numpy(ir.dtype_of(call))
    key, slot = ("count", compiler.group), compiler.slot()

    def cast_vote(path: ExecutionPath) -> None:
        lanes = path.lanes
        lanes.block.buffers.setdefault(key, []).append(lanes.spread(predicate(lanes)) != 0)
        lanes.values[slot] = _Ballot(lanes.block.buffers[key])

    def tally(path: ExecutionPath) -> None:
        lanes = path.lanes
        ballot = lanes.values[slot].votes
        if lanes.block.buffers.get(key) is ballot:
            del lanes.block.buffers[key]
        votes = np.concatenate(ballot)
        lanes.values[slot] = numpy_type.type({"count": votes.sum(), "and": votes.all(), "or": votes.any()}[mode])

    compiler.prelude += [cast_vote, *(_sync_threads(compiler, call) or ()), tally]
    return lambda lanes: lanes.values[slot]


class _Ballot:
    """The votes at one use of a barrier, which the threads hold while they wait."""

    ndim = 0

    def __init__(self, votes: list[Any]) -> None:
        self.votes = votes


@handles(ops.NAMED_BARRIER)
def _named_barrier(compiler: Compiler, call: ir.Call) -> Code | None:
    number, count = (compiler.defined(operand, "chooses a barrier") for operand in call.args)
    wait, site = ir.attrs(call).wait, compiler.site("a named barrier")

    def step(path: ExecutionPath) -> None:
        barriers = path.lanes.block.state(BlockBarriers)
        for each, part in path.split(uniform(number(path.lanes))):
            size = single(count(part.lanes))
            while part.lanes.count > (room := barriers.room(each, size)) > 0:
                barriers.arrive(part.fork(np.arange(part.lanes.count) < room), site, each, size, wait)
            barriers.arrive(part, site, each, size, wait)

    return [step]


@handles(ops.SYNC_WARP)
def _sync_warp(compiler: Compiler, call: ir.Call) -> Code | None:
    if compiler.in_parallel_loop:
        return None
    size, site = compiler.run.warp_size, compiler.site("a warp's barrier")
    mask, everyone = lane_masks(compiler, call.args[0]), 2**size - 1

    def step(path: ExecutionPath) -> None:
        lanes = path.lanes
        block, masks, warps = lanes.block, uniform(mask(lanes)), lanes.threads // size
        if not masks.ndim and masks == everyone and lanes.count == size * (1 + np.count_nonzero(np.diff(warps))):
            if block.run.check_races:
                block.cluster.clocks.join_each(lanes.agents, size)
            return
        for warp, part in path.split(warps):
            for bits, some in part.split(uniform(mask(part.lanes))):
                named = [warp * size + lane for lane in range(size) if bits >> lane & 1]
                members = np.array([thread for thread in named if thread < block.threads], np.intp)
                # Lanes that the mask leaves out take no part.
                if np.any(included := np.isin(some.lanes.threads, members)):
                    block.state(BlockBarriers).meet(some.fork(included), site, ("warp", warp, bits), members)

    return [step]


@handles(ops.SYNC_CLUSTER)
def _sync_cluster(compiler: Compiler, call: ir.Call) -> Code:
    only, site = ir.attrs(call).only, compiler.site("the cluster's barrier")

    def step(path: ExecutionPath) -> None:
        barrier = path.lanes.block.cluster.state(ClusterBarrier)
        if only != "wait":
            barrier.arrive(path.lanes, site)
        if only != "arrive":
            barrier.wait(path, site)

    return [step]


@handles(ops.SYNC_GRID)
def _sync_grid(compiler: Compiler, call: ir.Call) -> Code:
    site = compiler.site("the grid's barrier")
    wait = Wait(site, lambda: "at T.sync_grid(), which the rest of the grid never reaches", for_grid=True)
    return [lambda path: path.block(wait)]
