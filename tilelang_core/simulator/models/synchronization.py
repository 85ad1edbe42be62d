"""The operations that order or wait for other threads and for asynchronous work."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ... import ir
from ...errors import OutOfBounds, SimulationError
from ...ir import dtypes, ops
from ..engine.compiler import Compiler, handles
from ..engine.lanes import Action, Expression, Lanes, single, uniform
from ..engine.machine import Block
from ..engine.sites import Site, indexed
from ..engine.strands import Code, Strand
from . import registers
from .barriers import MBarrier
from .warps import lane_masks, require_whole

_PROXY_FENCES = {"proxy_async": ("shared", "global"), "proxy_shared": ("shared",), "proxy_global": ("global",)}


@handles(ops.SYNC_THREADS)
def _sync_threads(compiler: Compiler, call: ir.Call) -> Code | None:
    if compiler.in_parallel_loop:
        return None
    group, site = compiler.group, compiler.site("a barrier")
    members = np.arange(group[0], sum(group))
    return [lambda strand: strand.lanes.block.barriers.meet(strand, site, group, members)]


@handles(ops.SYNC_COUNT)
def _sync_count(compiler: Compiler, call: ir.Call) -> Expression:
    predicate = compiler.defined(call.args[0], "is counted at a barrier")
    mode, numpy_type = ir.attrs(call)["mode"], dtypes.to_numpy(ir.dtype_of(call))
    key, slot = ("count", compiler.group), compiler.slot()

    def cast_vote(strand: Strand) -> None:
        lanes = strand.lanes
        lanes.block.buffers.setdefault(key, []).append(lanes.spread(predicate(lanes)) != 0)
        lanes.values[slot] = _Ballot(lanes.block.buffers[key])

    def tally(strand: Strand) -> None:
        lanes = strand.lanes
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
    wait, site = bool(ir.attrs(call).get("wait")), compiler.site("a named barrier")

    def step(strand: Strand) -> None:
        barriers = strand.lanes.block.barriers
        for each, part in strand.split(uniform(number(strand.lanes))):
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

    def step(strand: Strand) -> None:
        lanes = strand.lanes
        block, masks, warps = lanes.block, uniform(mask(lanes)), lanes.threads // size
        if not masks.ndim and masks == everyone and lanes.count == size * (1 + np.count_nonzero(np.diff(warps))):
            if block.run.check_races:
                block.cluster.clocks.join_each(lanes.agents, size)
            return
        for warp, part in strand.split(warps):
            for bits, some in part.split(uniform(mask(part.lanes))):
                named = [warp * size + lane for lane in range(size) if bits >> lane & 1]
                members = np.array([thread for thread in named if thread < block.threads], np.intp)
                # Lanes that the mask leaves out take no part.
                if np.any(included := np.isin(some.lanes.threads, members)):
                    block.barriers.meet(some.fork(included), site, ("warp", warp, bits), members)

    return [step]


@handles(ops.SYNC_CLUSTER)
def _sync_cluster(compiler: Compiler, call: ir.Call) -> Code:
    only, site = ir.attrs(call).get("only"), compiler.site("the cluster's barrier")

    def step(strand: Strand) -> None:
        barrier = strand.lanes.block.cluster.barrier
        if only != "wait":
            barrier.arrive(strand.lanes, site)
        if only != "arrive":
            barrier.wait(strand, site)

    return [step]


@handles(ops.SYNC_GRID)
def _sync_grid(compiler: Compiler, call: ir.Call) -> Code:
    site = compiler.site("the grid's barrier")
    return [lambda strand: strand.lanes.block.cluster.launch.wait_for_grid(strand, site)]


@handles(ops.FENCE)
def _fence(compiler: Compiler, call: ir.Call) -> Action:
    kind = ir.attrs(call)["kind"]

    def fence(lanes: Lanes) -> None:
        block, clocks = lanes.block, lanes.block.cluster.clocks
        block.init_fences[lanes.threads] = clocks.now
        if kind in _PROXY_FENCES and block.run.check_races:
            clocks.fence_proxy(lanes.agents, _PROXY_FENCES[kind])
        elif kind == "device" and block.run.check_races:
            _fence_device(lanes)

    return fence


def _fence_device(lanes: Lanes) -> None:
    """Acquires what the threads' relaxed atomics have seen, and lets their later ones release what came before."""
    block, clocks, agents = lanes.block, lanes.block.cluster.clocks, np.unique(lanes.agents)
    seen, block.unacquired = block.unacquired, []
    for readers, message in seen:
        fenced = np.isin(readers, agents)
        if fenced.any():
            clocks.receive(readers[fenced], message)
        if not fenced.all():
            block.unacquired.append((readers[~fenced], message))
    block.fenced.update(dict.fromkeys(agents.tolist(), clocks.send(agents)))


# mbarriers


class BarrierOperand:
    """One element of a barrier buffer, which may differ from lane to lane."""

    def __init__(self, compiler: Compiler, node: Any, action: str) -> None:
        starts = ir.starts(node) if type(node) is ir.Region else node.indices
        self._barriers, self._shape = compiler.barriers[node.source], ir.static_shape(node.source)
        self._indices = [compiler.defined(start, "chooses a barrier") for start in starts]
        self.site = compiler.site(action, node.source.name)

    def position(self, lanes: Lanes) -> Any:
        indices = [uniform(index(lanes)) for index in self._indices]
        flat: Any = np.intp(0)
        for index, size in zip(indices, self._shape, strict=True):
            if np.count_nonzero(outside := (index < 0) | (index >= size)):
                lane = int(outside.argmax())
                what = indexed(self.site.buffer, [lanes.spread(each)[lane] for each in indices])
                message = f"{what} is outside the shape {self._shape}, in {lanes.block.name_lane(lanes, lane)}"
                raise self.site.error(OutOfBounds, message, "keep the index inside the buffer")
            flat = flat * size + index
        return flat

    def get(self, lanes: Lanes, position: int, block: Block | None = None) -> MBarrier:
        """The barrier at a position, in the lanes' own block or another of the cluster."""
        return self._barriers(block or lanes.block)[position]

    def each(self, lanes: Lanes) -> Iterator[tuple[MBarrier, Lanes]]:
        for position, some in lanes.split(self.position(lanes)):
            yield self.get(some, int(position)), some


def peer(lanes: Lanes, rank: int, site: Site) -> Block:
    """A block of the cluster that is about to be accessed."""
    blocks = lanes.block.cluster.blocks
    if not 0 <= rank < len(blocks):
        raise site.error(OutOfBounds, f"the {site.action} is for block {rank} of a cluster of {len(blocks)}")
    if lanes.block.run.check_races and not blocks[rank].alive.any():
        message = f"the {site.action} by {lanes.block.name_threads(lanes.threads)} reaches {blocks[rank].name} after it"
        raise site.error(SimulationError, f"{message} has ended", "call T.cluster_sync() before a block ends")
    return blocks[rank]


@handles(ops.MBARRIER_INIT)
def _mbarrier_init(compiler: Compiler, call: ir.Call) -> Action:
    operand, count = BarrierOperand(compiler, call.args[0], "initialisation"), compiler.integer(call.args[1])

    def initialize(lanes: Lanes) -> None:
        for barrier, some in operand.each(lanes):
            barrier.initialize(count(some), operand.site, int(some.agents[0]))

    return initialize


@handles(ops.MBARRIER_ARRIVE)
def _mbarrier_arrive(compiler: Compiler, call: ir.Call) -> Action:
    operand = BarrierOperand(compiler, call.args[0], "arrival")
    rank = compiler.defined(call.args[1], "chooses a block") if len(call.args) > 1 else None
    site = operand.site

    def arrive(lanes: Lanes, block: Block) -> None:
        for position, some in lanes.split(operand.position(lanes)):
            barrier = operand.get(some, int(position), block)
            barrier.check_ready(some, site, remote=block is not lanes.block)
            barrier.arrive(some.agents, site)
            if block is not lanes.block:
                pending = block.cluster.clocks.now, site, "call T.cluster_sync() before a block ends"
                block.outstanding.update(dict.fromkeys(some.agents.tolist(), pending))

    def arrive_at(lanes: Lanes) -> None:
        assert rank is not None
        for each, some in lanes.split(rank(lanes)):
            arrive(some, peer(some, int(each), site))

    return arrive_at if rank else lambda lanes: arrive(lanes, lanes.block)


@handles(ops.MBARRIER_EXPECT)
def _mbarrier_expect(compiler: Compiler, call: ir.Call) -> Action:
    arrives = ir.attrs(call).get("arrive")
    operand = BarrierOperand(compiler, call.args[0], "arrival" if arrives else "expectation")
    size = compiler.defined(call.args[1], "is used as a count of bytes")

    def expect(lanes: Lanes) -> None:
        for barrier, some in operand.each(lanes):
            barrier.check_ready(some, operand.site)
            barrier.expect(int(some.spread(size(some)).sum()), operand.site)
            if arrives:
                barrier.arrive(some.agents, operand.site)

    return expect


@handles(ops.MBARRIER_WAIT)
def _mbarrier_wait(compiler: Compiler, call: ir.Call) -> Code:
    operand, parity = BarrierOperand(compiler, call.args[0], "wait"), compiler.defined(call.args[1], "is a parity")

    def step(strand: Strand) -> None:
        for choice, part in strand.split(operand.position(strand.lanes) * 2 + uniform(parity(strand.lanes) & 1)):
            barrier = operand.get(part.lanes, choice >> 1)
            barrier.check_ready(part.lanes, operand.site)
            barrier.wait(part, operand.site, choice & 1)

    return [step]


@handles(ops.CP_ASYNC_ARRIVE)
def _cp_async_arrive(compiler: Compiler, call: ir.Call) -> Action:
    operand = BarrierOperand(compiler, call.args[0], "arrival")

    def arrive(lanes: Lanes) -> None:
        for barrier, some in operand.each(lanes):
            barrier.check_ready(some, operand.site)
            barrier.arrive(some.agents, operand.site, copies=True)

    return arrive


# Commit groups


def commit(lanes: Lanes, kind: str) -> None:
    cluster = lanes.block.cluster
    cluster.groups[kind].commit(lanes.agents, cluster.clocks.now)


def _finished(call: ir.Call, kind: str) -> Callable[[Lanes], Any]:
    pending = int(ir.attrs(call).get("pending", 0))
    return lambda lanes: lanes.block.cluster.groups[kind].finished(lanes.agents, pending)


@handles(ops.CP_ASYNC_COMMIT, ops.BULK_COMMIT, ops.WGMMA_COMMIT)
def _commit(compiler: Compiler, call: ir.Call) -> Action:
    kind = call.op.name.removeprefix("tl.").removesuffix("_commit")
    return lambda lanes: commit(lanes, kind)


@handles(ops.CP_ASYNC_WAIT)
def _cp_async_wait(compiler: Compiler, call: ir.Call) -> Action:
    finished = _finished(call, "cp_async")

    def wait(lanes: Lanes) -> None:
        clocks = lanes.block.cluster.clocks
        clocks.observe(lanes.agents, lanes.agents + clocks.threads, finished(lanes))

    return wait


@handles(ops.BULK_WAIT)
def _bulk_wait(compiler: Compiler, call: ir.Call) -> Action:
    finished = _finished(call, "bulk")
    kinds = ("bulk read",) if ir.attrs(call).get("read") else ("bulk read", "bulk write")

    def wait(lanes: Lanes) -> None:
        clocks, times = lanes.block.cluster.clocks, finished(lanes)
        for agent, time in zip(lanes.agents[times > 0].tolist(), times[times > 0], strict=True):
            for kind in kinds:
                if clocks.has_channel((kind, agent)):
                    clocks.observe(agent, clocks.channel((kind, agent)), time)

    return wait


@handles(ops.WGMMA_WAIT)
def _wgmma_wait(compiler: Compiler, call: ir.Call) -> Action:
    finished = _finished(call, "wgmma")
    return lambda lanes: lanes.block.cluster.clocks.observe(lanes.agents, registers.channels(lanes), finished(lanes))


@handles(ops.WGMMA_FENCE)
def _wgmma_fence(compiler: Compiler, call: ir.Call) -> Action:
    def fence(lanes: Lanes) -> None:
        lanes.block.wgmma_fences[lanes.threads] = lanes.block.cluster.clocks.tick()

    return fence


@handles(ops.SET_MAX_REGISTERS)
def _set_max_registers(compiler: Compiler, call: ir.Call) -> Code:
    count, site = int(ir.attrs(call)["count"]), compiler.site("setmaxnreg")

    def step(strand: Strand) -> None:
        block = strand.lanes.block
        if count % 8 or not 24 <= count <= 256:
            raise site.error(SimulationError, f"a thread cannot have {count} registers", "use 24, 32, ... or 256")
        require_whole(strand.lanes, registers.WARP_GROUP, site)
        block.barriers.set_registers(strand, site, count, int(block.cluster.launch.options.get("min_blocks", 1)))

    return [step]
