"""Tensor memory: 128 lanes of 512 columns, its allocation, a warp's loads and stores, and the commits of a thread."""

from __future__ import annotations

from typing import Any

import numpy as np

from .... import ir
from ....errors import OutOfBounds, SimulationError
from ....ir import ops
from ...engine.arrays import Array
from ...engine.compiler import Compiler, handles
from ...engine.lanes import Action, Expression, Lanes, single, uniform
from ...engine.machine import ThreadBlock
from ...engine.operands import LaneOperand
from ...memory.races import AccessHistory
from ...memory.records import Actor
from ...memory.storage import CellStorage
from ...sites import SourceSite
from ..mbarriers import BarrierOperand, peer
from ..tma import one_by_one, receivers
from ..warps import require_whole

LANES, COLUMNS, WARP = 128, 512, 32


class BlockColumns:
    """A block's tensor memory. It is given the last columns, so that an address cannot do without their start."""

    def __init__(self, block: ThreadBlock) -> None:
        self.storage = CellStorage.undefined("tmem", LANES * COLUMNS * 4, 32)
        if block.run.check_races:
            self.storage.history = AccessHistory(self.storage.cells, "tmem")
        self.first = COLUMNS  #: The block has the columns from this one on.


def pair_of(lanes: Lanes, paired: bool, site: SourceSite) -> list[ThreadBlock]:
    """The blocks on which an instruction works."""
    return [peer(lanes, lanes.block.rank & ~1 | each, site) for each in (0, 1)] if paired else [lanes.block]


def agreed(lanes: Lanes, operand: Expression, site: SourceSite) -> int:
    if (value := uniform(operand(lanes))).ndim:
        raise site.error(SimulationError, f"{lanes.names} give the {site.action} different addresses")
    return int(value)


@handles(ops.TCGEN05_ADDRESS)
def _address(compiler: Compiler, call: ir.Call) -> Expression:
    return compiler.expression(ir.add(ir.add(call.args[0], ir.attrs(call).origin), call.args[1]))


class AddressOperand:
    """An address in tensor memory. Messages count lanes and columns from the first column of the tile that it names."""

    def __init__(self, compiler: Compiler, node: ir.Call, action: str) -> None:
        self.value = compiler.defined(node, "is an address in tensor memory")
        self.site, self._origin = compiler.site(action, ir.attrs(node).tile), ir.attrs(node).origin & 0xFFFF

    def cells(self, block: ThreadBlock, address: int, down: Any, across: Any) -> tuple[Array, Any]:
        """The words that lie so many lanes and columns on from an address."""
        memory, lanes, columns = block.state(BlockColumns), (address >> 16) + down, (address & 0xFFFF) + across
        if columns.min() < memory.first or columns.max() >= COLUMNS or lanes.min() < 0 or lanes.max() >= LANES:
            message = f"the {self.site.action} of {self.site.buffer} reaches tensor memory that {block.name} lacks"
            raise self.site.error(OutOfBounds, message)
        origin = memory.first + self._origin
        array = Array(self.site.buffer, "uint32", (LANES, COLUMNS), memory.storage, 4 * origin)
        block.cluster.charge(lanes.size * columns.size // max(min(lanes.size, columns.size), 1))
        return array, lanes * COLUMNS + columns - origin


def regrouped(taint: Any, count: int) -> Any:
    """The taint of the same bytes, as `count` elements along the last axis."""
    if taint is None or (had := taint.shape[-1]) == count:
        return taint
    return taint.repeat(count // had, axis=-1) if count > had else taint.reshape(*taint.shape[:-1], count, -1).max(-1)


@handles(ops.TCGEN05_ALLOC)
def _allocate(compiler: Compiler, call: ir.Call) -> Action:
    place, columns = LaneOperand(compiler, call.args[0], "allocation").uncounted(), ir.attrs(call).columns
    if columns not in (32, 64, 128, 256, 512):
        raise place.site.error(SimulationError, f"tensor memory is not handed out in {columns} columns")

    def allocate(lanes: Lanes) -> None:
        require_whole(lanes, WARP, place.site)
        memory = lanes.block.state(BlockColumns)
        if memory.first != COLUMNS or lanes.count != WARP:
            raise place.site.error(SimulationError, f"{lanes.block.name} allocates after it has given up the right to")
        memory.first -= columns
        place.write(lanes.first(), np.int32(memory.first), None)

    return allocate


@handles(ops.TCGEN05_FREE)
def _free(compiler: Compiler, call: ir.Call) -> Action:
    start, site = compiler.defined(call.args[0], "is freed"), compiler.site("release", "tensor memory")

    def free(lanes: Lanes) -> None:
        """Another block may overwrite the columns at once."""
        require_whole(lanes, WARP, site)
        memory = lanes.block.state(BlockColumns)
        if not agreed(lanes, start, site) == memory.first == COLUMNS - ir.attrs(call).columns:
            raise site.error(SimulationError, f"{lanes.block.name} frees other columns than it allocated")
        array = Array(site.buffer, "uint32", (LANES, COLUMNS), memory.storage, 4 * memory.first)
        index = np.add.outer(np.arange(LANES) * COLUMNS, np.arange(COLUMNS - memory.first))[None]
        array.write(lanes.first(), site, index, ~array.elements[index], None)
        memory.first = COLUMNS

    return free


def _warp_channel(lanes: Lanes, loads: bool) -> int:
    first = int(lanes.agents[0])
    return lanes.block.cluster.channel(("tcgen05.ld" if loads else "tcgen05.st", first), first, WARP)


def _warps(lanes: Lanes, site: SourceSite) -> list[Lanes]:
    require_whole(lanes, WARP, site)
    return [lanes.pick(np.arange(first, first + WARP)) for first in range(0, lanes.count, WARP)]


@handles(ops.TCGEN05_LD, ops.TCGEN05_ST)
def _transfer(compiler: Compiler, call: ir.Call) -> Action:
    """The shapes .32x32b and .16x32bx2."""
    loads, options = ir.op_of(call) is ops.TCGEN05_LD, ir.attrs(call)
    registers = LaneOperand(compiler, call.args[0], "write" if loads else "read").aligned(4)
    place = AddressOperand(compiler, call.args[1], "load" if loads else "store")
    site, count, numpy_type = place.site, registers.bytes // 4 * (1 + options.packed), registers.safe.dtype
    if registers.length * registers.bits not in [32 << power for power in range(8)]:
        raise site.error(SimulationError, f"no {site.action} of tensor memory moves {registers.bytes} bytes a thread")
    thread = np.arange(WARP)[:, None]
    down, across = (thread % 16, thread // 16 * options.split) if options.split else (thread, 0)
    across, unit = across + np.arange(count)[None], np.uint16 if options.packed else np.uint32

    def transfer(everyone: Lanes) -> None:
        for lanes in _warps(everyone, site):
            address, own = agreed(lanes, place.value, site), int(lanes.threads[0]) % LANES
            if (address >> 16) - own not in ((0, 16) if options.split else (0,)):
                message = f"{lanes.names} reach only lanes {own} to {own + WARP - 1} of tensor memory"
                raise site.error(OutOfBounds, f"{message}, and the {site.action} starts at lane {address >> 16}")
            array, index = place.cells(lanes.block, address, down, across)
            actor = Actor(lanes.agents, _warp_channel(lanes, loads), lasting=True)
            if loads:
                words, taint = array.read(lanes, site, index, actor)
                registers.write(lanes, words.astype(unit).view(numpy_type), regrouped(taint, registers.length))
            else:
                values, taint = registers.read(lanes)
                words = np.ascontiguousarray(values).view(unit).astype(np.uint32)
                array.write(lanes, site, index, words, regrouped(taint, count), actor)

    return transfer


@handles(ops.TCGEN05_WAIT)
def _wait(compiler: Compiler, call: ir.Call) -> Action:
    site, loads = compiler.site("wait"), len(call.args) > 0

    def wait(everyone: Lanes) -> None:
        clocks = everyone.block.cluster.clocks
        for lanes in _warps(everyone, site):
            clocks.observe(lanes.agents, _warp_channel(lanes, loads), clocks.now)

    return wait


@handles(ops.TCGEN05_FENCE)
def _fence(compiler: Compiler, call: ir.Call) -> None:
    """Here a barrier orders tensor memory by itself."""


def issuer(lanes: Lanes) -> Actor:
    """Who answers for a GEMM or a copy that a thread starts. Those of one thread run in the order of their issue."""
    agent, cluster = int(lanes.agents[0]), lanes.block.cluster
    channel = cluster.channel(("tcgen05", agent), agent)
    row = cluster.clocks.consensus(lanes.agents)
    cluster.clocks.known[row, channel] = np.iinfo(np.int32).max
    return Actor(row, channel, lasting=True, proxy=True)


def commit(lanes: Lanes, operand: BarrierOperand, blocks: list[ThreadBlock]) -> None:
    """The barrier of each block gets an arrival, which tells that all that one thread has started is finished."""
    channel, position = issuer(lanes).agents, single(operand.position(lanes))
    for block in blocks:
        barrier = operand.get(lanes, position, block)
        barrier.check_ready(lanes, operand.site, remote=block is not lanes.block)
        barrier.arrive(lanes.agents, operand.site, finished=channel)


@handles(ops.TCGEN05_COMMIT)
def _commit(compiler: Compiler, call: ir.Call) -> Action:
    operand = BarrierOperand(compiler, call.args[0], "arrival")
    mask = compiler.integer(call.args[1] if len(call.args) > 1 else ir.const(0), "chooses blocks")

    def each(everyone: Lanes) -> None:
        for lanes in one_by_one(everyone):
            commit(lanes, operand, receivers(lanes, mask(lanes), operand.site))

    return each
