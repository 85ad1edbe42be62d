"""The tensor memory accelerator, after the PTX ISA and the driver's rules for tensor maps.

A copy moves its data when it is issued. Its accesses are recorded as lasting until a wait observes them, so a program
that could tell the difference has a race, which is reported.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import ir
from ...errors import OutOfBounds, SimulationError
from ...ir import ops
from ..engine import arithmetic, declarations
from ..engine.arrays import Array
from ..engine.compiler import Compiler, handles
from ..engine.lanes import Action, Expression, Lanes, single, widened
from ..engine.machine import ThreadBlock
from ..engine.operands import BufferOperand, LaneOperand, chosen
from ..engine.statements import Compiled
from ..engine.survey import KernelSurvey, buffer_of, surveys
from ..memory.records import Actor
from ..sites import SourceSite
from . import atomics
from .addresses import TileAddresses
from .mbarriers import BarrierOperand, MBarrier, peer
from .tiles import Tile, paired, shared_out, survey_destination

_GRANULE = 16
_BOX_ALIGNMENT = 128


def swizzled(addresses: Any, span: int) -> Any:
    """The swizzle of `span` bytes: bits 7 and up of a shared address flip its 16-byte chunk within the span."""
    return addresses ^ (addresses >> 7 & span // _GRANULE - 1) << 4 if span else addresses


surveys(ops.BULK_COPY)(survey_destination)


def _instruction(call: ir.Call) -> ir.Call:
    """A program's own load or store of a box, without the operands that are there for the passes."""
    if ir.op_of(call) is ops.BOX_LOAD:
        barrier, handle, start, *corner = ir.args(call)[2:]
        return ops.TMA_LOAD(start, handle, barrier, 0, *corner)
    if ir.op_of(call) is ops.BOX_STORE:
        handle, start, *corner = ir.args(call)[2:]
        return ops.TMA_STORE(start, handle, *corner, combiner=ir.attrs(call).combiner)
    return call


@surveys(ops.TMA_LOAD, ops.TMA_STORE, ops.BULK_LOAD, ops.BULK_STORE, ops.BOX_LOAD, ops.BOX_STORE)
def _survey(kernel: KernelSurvey, call: ir.Call) -> None:
    kernel.proxied.add(ir.op_of(call))
    op, program = ir.op_of(call := _instruction(call)), kernel.program
    if op in (ops.BULK_LOAD, ops.BULK_STORE):
        kernel.copied |= program.globals(region.source for region in call.args[:2])
        return
    mapped = program.globals([buffer_of(program.definitions[call.args[1]].args[0])])
    kernel.copied |= mapped
    if op is ops.TMA_STORE:
        kernel.writes |= mapped
    if op is ops.TMA_LOAD or ir.attrs(call).combiner:
        kernel.reads |= mapped


class TensorMap:
    """A tiled tensor map. Sizes, strides in elements and the box are innermost first."""

    ndim = 0

    def __init__(self, array: Array, sizes: list[int], strides: list[int], box: list[int], swizzle: int) -> None:
        self.array, self.sizes, self.strides, self.box, self.swizzle = array, sizes, [1, *strides], box, swizzle
        self.bytes = math.prod(box) * array.bits // 8

    def faults(self) -> Iterator[str]:
        """What cuTensorMapEncodeTiled would refuse."""
        bits, inner = self.array.bits, self.box[0] * self.array.bits // 8
        if not 1 <= len(self.box) == len(self.sizes) <= 5:
            yield f"it has {len(self.sizes)} axes and its box {len(self.box)}"
        if self.array.address % _GRANULE:
            yield "its address is not a multiple of 16 bytes"
        if any(stride * bits % (8 * _GRANULE) or not 0 <= stride * bits < 2**43 for stride in self.strides[1:]):
            yield f"its strides of {self.strides[1:]} elements are not multiples of 16 bytes"
        if not all(1 <= size <= 256 for size in self.box) or inner % _GRANULE:
            yield f"its box {self.box} must be at most 256 along each axis, in rows of a multiple of 16 bytes"
        if self.swizzle not in (0, 32, 64, 128) or (self.swizzle and inner != self.swizzle):
            yield f"its rows of {inner} bytes do not match its swizzle of {self.swizzle} bytes"

    def elements(self, corner: list[int]) -> tuple[Any, Any]:
        """The offset of each element of a box, and whether it is inside the tensor."""
        index, inside = np.zeros(1, np.intp), np.ones(1, bool)
        for start, extent, size, stride in zip(corner, self.box, self.sizes, self.strides, strict=True):
            along = start + np.arange(extent)[:, None]
            index, inside = (along * stride + index).reshape(-1), ((along >= 0) & (along < size) & inside).reshape(-1)
        return index, inside


class Im2colMap(TensorMap):
    """Its box is a column of pixels of an NHWC image, which wraps at the sides of the window's bounding box."""

    def __init__(self, window: tuple[int, ...], *tiled: Any) -> None:
        super().__init__(*tiled)
        self.window = window

    def faults(self) -> Iterator[str]:
        """What cuTensorMapEncodeIm2col would refuse, or more."""
        yield from super().faults()
        lower, upper, stride = self.window
        if len(self.sizes) != 4 or not (min(lower, upper) >= -128 and max(lower, upper) < 128 and 0 < stride <= 8):
            yield f"an image of {len(self.sizes)} axes cannot have the window {self.window}"

    def elements(self, corner: list[int]) -> tuple[Any, Any]:
        return column_of_pixels(self.sizes, self.strides, self.window, self.box[:2], corner)


def column_of_pixels(
    sizes: list[int], strides: list[int], window: tuple[int, ...], box: list[int], corner: list[int]
) -> tuple[Any, Any]:
    """The offset of each element that an im2col load takes, and whether it is inside the image."""
    (lower, upper, stride), (channel, x, y, image, *tap) = window, corner
    across, down = (len(range(lower, size + upper, stride)) for size in sizes[1:3])
    if not (x in range(lower, sizes[1] + upper, stride) and y in range(lower, sizes[2] + upper, stride)):
        raise ir.error(f"an im2col load starts at the pixel ({y}, {x}), which is outside the window's bounding box")
    pixel = ((image * down + (y - lower) // stride) * across + (x - lower) // stride + np.arange(box[1]))[:, None]
    steps = pixel % across, pixel // across % down
    places = [step * stride + lower + offset for step, offset in zip(steps, tap, strict=True)]
    axes = np.stack(np.broadcast_arrays(channel + np.arange(box[0]), *places, pixel // (across * down)), -1)
    return (axes @ strides).reshape(-1), ((axes >= 0) & (axes < sizes)).all(-1).reshape(-1)


@handles(ops.TENSOR_MAP)
def _tensor_map(compiler: Compiler, call: ir.Call) -> Expression:
    slot, options = compiler.slot(buffer_of(call.args[0])), ir.attrs(call)
    numbers = declarations.sizes(compiler, call.args[1:])
    box, swizzle, site = list(options.box), options.swizzle, compiler.site("map")

    def encode(lanes: Lanes) -> Any:
        array, values = lanes.values[slot], numbers(lanes)
        if array.storage is None:
            return array
        rank = (len(values) + 1) // 2
        tiled = array, values[:rank], values[rank:], box, swizzle
        tensor_map = Im2colMap(options.window, *tiled) if options.window else TensorMap(*tiled)
        for fault in tensor_map.faults() if array.size else ():
            raise site.error(SimulationError, f"the driver would refuse the tensor map of {array.name}: {fault}")
        return tensor_map

    return encode


@handles(ops.PREFETCH_TENSOR_MAP)
def _prefetch(compiler: Compiler, call: ir.Call) -> None:
    """It changes only the speed."""


def one_by_one(lanes: Lanes) -> Iterator[Lanes]:
    return iter([lanes]) if lanes.count == 1 else (lanes.pick(np.array([lane])) for lane in range(lanes.count))


def receivers(lanes: Lanes, mask: int, site: SourceSite) -> list[ThreadBlock]:
    """The blocks of a multicast mask; with none, the lanes' own."""
    return [peer(lanes, rank, site) for rank in range(mask.bit_length()) if mask >> rank & 1] or [lanes.block]


def loader(lanes: Lanes, barrier: MBarrier) -> Actor:
    agent = int(lanes.agents[0])
    return Actor(agent, barrier.channel(agent), lasting=True, proxy=True)


def signalled(lanes: Lanes, mask: int, pair: bool, site: SourceSite) -> list[ThreadBlock]:
    """The blocks on whose barriers a load completes."""
    return [peer(lanes, lanes.block.rank & ~1, site)] if pair else receivers(lanes, mask, site)


def land(
    lanes: Lanes, operand: BufferOperand, index: Any, values: Any, taint: Any, barrier: MBarrier, size: int, pair: bool
) -> None:
    """A load arrives in the shared memory of the barrier's block, or in a `pair` of the block that started it."""
    block, actor = lanes.block if pair else barrier.block, loader(lanes, barrier)
    barrier.check_ready(lanes, operand.site, remote=True)
    array = operand.array(lanes) if block is lanes.block else operand.array(lanes).moved_to(block.arena)
    array.write(lanes, operand.site, index, values, taint, actor)
    block.outstanding[actor.agents] = block.cluster.clocks.now, operand.site, "wait on the load's barrier"
    barrier.land(size)


def storers(lanes: Lanes) -> tuple[Actor, Actor]:
    """Who answers for a bulk store's read of shared memory, and who for its write, which ends later."""
    agent, cluster = int(lanes.agents[0]), lanes.block.cluster
    reader = Actor(agent, cluster.channel(("bulk read", agent), agent), lasting=True, proxy=True)
    return reader, Actor(agent, cluster.channel(("bulk write", agent), agent), lasting=True, proxy=True)


def leave_reading(lanes: Lanes, reader: Actor, site: SourceSite) -> None:
    fix = "commit the store and wait until it has read its source, with T.tma_store_wait()"
    lanes.block.outstanding[reader.agents] = lanes.block.cluster.clocks.now, site, fix


class _Box:
    """The operands that tensor loads and stores have in common."""

    def __init__(self, compiler: Compiler, tile: ir.Region, handle: Any, corner: list[Any], action: str) -> None:
        self.tile = LaneOperand(compiler, tile, action, run=False).uncounted().aligned(_BOX_ALIGNMENT)
        self._map, self._corner = compiler.expression(handle), declarations.sizes(compiler, corner)
        self._sites, self._location, self._stores = compiler.run.sites, compiler.location, action == "TMA store"
        self._addresses = TileAddresses(compiler.program, tile.source)

    def locate(self, lanes: Lanes) -> tuple[TensorMap, SourceSite, Any, Any, Any]:
        """The map, the site of the global access, the shared bytes, the global index, and which of those are inside."""
        tensor_map, corner, site = self._map(lanes), self._corner(lanes), self.tile.site
        if not isinstance(tensor_map, TensorMap):
            raise site.error(SimulationError, f"the {site.action} is of a tensor that is {tensor_map.reason}")
        if len(corner) != len(tensor_map.sizes) + 2 * isinstance(tensor_map, Im2colMap):
            raise site.error(SimulationError, f"the {site.action} has the wrong mode or rank for its tensor map")
        array, start, _ = self.tile.locate(lanes)
        bits = tensor_map.array.bits
        start = int(self._addresses.on_device(single(start) * array.bits // 8)) * 8 // array.bits
        if corner[0] * bits % (8 * _GRANULE) or (self._stores and min(corner) < 0):
            rule = "a multiple of 16 bytes into a row" + ", and not before the tensor" * self._stores
            raise site.error(
                SimulationError, f"the {site.action} starts at {corner[::-1]}, but a box must start {rule}"
            )
        if start * array.bits + 8 * tensor_map.bytes > array.size * array.bits:
            message = (
                f"the {site.action} of {tensor_map.bytes} bytes from element {start} passes the end of {array.name}"
            )
            raise site.error(OutOfBounds, message)
        addresses = array.offset + (start * array.bits + np.arange(math.prod(tensor_map.box)) * bits) // 8
        offsets = self._addresses.simulated(swizzled(addresses, tensor_map.swizzle) - array.offset)
        index, inside = tensor_map.elements(corner)
        if inside.any() and index[inside].max() >= tensor_map.array.size:
            raise site.error(OutOfBounds, f"the tensor map reaches past the end of {tensor_map.array.name}")
        lanes.block.cluster.charge(index.size)
        other = self._sites.get(*self._location, site.action, tensor_map.array.name)
        return tensor_map, other, offsets, index, inside

    def cells(self, offsets: Any, width: int) -> Any:
        """The tile's elements that hold those of the tensor, which have `width` bytes and lie at these bytes."""
        own = self.tile.bits // 8
        if own > width:
            return offsets[:: own // width] // own
        return (offsets[:, None] // own + np.arange(width // own)).reshape(-1)

    def regrouped(self, taint: Any, count: int) -> Any:
        """A taint or a mask, for the same bytes as `count` elements."""
        if taint is None or len(taint) == count:
            return taint
        return taint.repeat(count // len(taint)) if count > len(taint) else taint.reshape(count, -1).max(axis=1)


@handles(ops.TMA_LOAD, ops.BOX_LOAD)
def _tma_load(compiler: Compiler, call: ir.Call) -> Action:
    tile, handle, barrier, blocks, *corner = _instruction(call).args
    box, mask = _Box(compiler, tile, handle, corner, "TMA load"), compiler.integer(blocks, "chooses blocks")
    operand, pair = BarrierOperand(compiler, barrier, "TMA load"), bool(ir.any_attr(call, "pair"))

    def load(everyone: Lanes) -> None:
        for lanes in one_by_one(everyone):
            tensor_map, site, shared, index, inside = box.locate(lanes)
            position = single(operand.position(lanes))
            barriers = [operand.get(lanes, position, block) for block in signalled(lanes, mask(lanes), pair, site)]
            values, taints = np.zeros(len(index), tensor_map.array.numpy_type), None
            if inside.any():
                values[inside], taint = tensor_map.array.read(lanes, site, index[inside], loader(lanes, barriers[0]))
                taints = widened(taint, inside, len(index))
            shared = box.cells(shared, values.itemsize)
            taints = box.regrouped(taints, len(shared))
            for each in barriers:
                land(lanes, box.tile, shared, values.view(box.tile.safe.dtype), taints, each, tensor_map.bytes, pair)

    return load


@handles(ops.TMA_STORE, ops.BOX_STORE)
def _tma_store(compiler: Compiler, call: ir.Call) -> Action:
    tile, handle, *corner = _instruction(call).args
    box, combiner = _Box(compiler, tile, handle, corner, "TMA store"), ir.attrs(call).combiner

    def store(everyone: Lanes) -> None:
        for lanes in one_by_one(everyone):
            tensor_map, site, shared, index, inside = box.locate(lanes)
            reader, writer = storers(lanes)
            if inside.any():
                width = tensor_map.array.bits // 8
                cells = box.cells(shared, width)
                wanted = box.regrouped(inside, len(cells))
                values, taint = box.tile.array(lanes).read(lanes, box.tile.site, cells[wanted], reader)
                leave_reading(lanes, reader, box.tile.site)
                read = box.regrouped(wanted, len(inside))  # A wider element of the tile may reach past the tensor.
                values = values.view(tensor_map.array.numpy_type)[inside[read]]
                taint = chosen(box.regrouped(taint, int(read.sum())), inside[read])
                deliver(lanes, site, tensor_map.array, index[inside], values, taint, combiner, writer)

    return store


def deliver(
    lanes: Lanes,
    site: SourceSite,
    array: Array,
    index: Any,
    values: Any,
    taint: Any,
    combiner: str | None,
    writer: Actor,
) -> None:
    """A bulk store or reduction arrives in global memory."""
    if combiner:
        atomics.update(lanes, site, array, index, values, taint, arithmetic.combiner(combiner), actor=writer)
    else:
        array.write(lanes, site, index, values, taint, writer)


def _runs(compiler: Compiler, call: ir.Call, action: str) -> list[LaneOperand]:
    return [LaneOperand(compiler, region, action).uncounted().aligned(_GRANULE) for region in call.args[:2]]


def _run_bytes(place: LaneOperand, values: Any) -> int:
    size = values.size * place.bits // 8
    if size % _GRANULE:
        raise place.site.error(
            SimulationError, f"the {place.site.action} of {size} bytes is not a multiple of 16 bytes"
        )
    return size


@handles(ops.BULK_LOAD)
def _bulk_load(compiler: Compiler, call: ir.Call) -> Action:
    (target, source), operand = _runs(compiler, call, "bulk load"), BarrierOperand(compiler, call.args[2], "bulk load")

    def load(everyone: Lanes) -> None:
        for lanes in one_by_one(everyone):
            barrier = operand.get(lanes, single(operand.position(lanes)))
            values, taint = source.read(lanes, loader(lanes, barrier))
            land(lanes, target, target.locate(lanes)[1], values, taint, barrier, _run_bytes(source, values), False)

    return load


@handles(ops.BULK_STORE)
def _bulk_store(compiler: Compiler, call: ir.Call) -> Action:
    (target, source), combiner = _runs(compiler, call, "bulk store"), ir.attrs(call).combiner

    def store(everyone: Lanes) -> None:
        for lanes in one_by_one(everyone):
            reader, writer = storers(lanes)
            values, taint = source.read(lanes, reader)
            leave_reading(lanes, reader, source.site)
            _run_bytes(source, values)
            array, index, inside = target.locate(lanes)
            inside = np.ones(index.shape, bool) if inside is None else inside
            if inside.any():
                deliver(
                    lanes, target.site, array, index[inside], values[inside], chosen(taint, inside), combiner, writer
                )

    return store


class _Pixels(Tile):
    """The source of a bulk copy that has a window."""

    def __init__(self, compiler: Compiler, call: ir.Call) -> None:
        image = call.args[0]
        super().__init__(compiler, image, "TMA load", clips=True)
        self._corner = declarations.sizes(compiler, [*ir.starts(image)[::-1], *call.args[3:]])
        self._window, self._box = ir.attrs(call).window, [extent.value for extent in ir.extents(image)[:1:-1]]

    def locate(self, lanes: Lanes) -> tuple[Any, Any]:
        array = self.array(lanes)
        sizes, strides = list(array.shape[::-1]), list(array.strides[::-1])
        index, inside = column_of_pixels(sizes, strides, self._window, self._box, self._corner(lanes))
        return index[None], inside[None]


@handles(ops.BULK_COPY)
def _tma_copy(compiler: Compiler, call: ir.Call) -> Compiled:
    """The copy of a whole tile, before it is cut into boxes."""
    options, loads = ir.attrs(call), ir.scope_of(call.args[0].source) == "global"
    source, target = (Tile(compiler, each, "TMA load" if loads else "TMA store", clips=True) for each in call.args[:2])
    source = _Pixels(compiler, call) if options.window else source
    operand = BarrierOperand(compiler, call.args[2], "TMA load") if loads else None
    cast = arithmetic.caster(source.dtype, target.dtype)
    # A wait for the store may not have been placed yet.
    waited = bool(compiler.program.calls[ops.BULK_WAIT])

    def load(lanes: Lanes) -> None:
        assert operand is not None
        position = single(operand.position(lanes))
        blocks = signalled(lanes, options.cluster_mask, options.pair, source.site)
        barriers = [operand.get(lanes, position, block) for block in blocks]
        values, taint = source.read(lanes, loader(lanes, barriers[0]))
        index, inside = target.locate(lanes)
        size = math.prod(index.shape) * target.bits // 8
        inside = np.ones(index.shape, bool) if inside is None else inside
        values, taint = chosen(paired(cast(values), index), inside), chosen(paired(taint, index), inside)
        for barrier in barriers:
            barrier.check_ready(lanes, operand.site)
            if not options.expected:
                barrier.expect(size, operand.site)
            land(lanes, target, index[inside], values, taint, barrier, size, options.pair)

    def store(lanes: Lanes) -> None:
        reader, writer = storers(lanes)
        values, taint = source.read(lanes, reader if waited else None)
        index, inside = target.locate(lanes)
        inside = np.ones(index.shape, bool) if inside is None else inside
        if inside.any():
            values, taint = chosen(paired(cast(values), index), inside), chosen(paired(taint, index), inside)
            array, writer = target.array(lanes), writer if waited else Actor(reader.rows, reader.rows)
            deliver(lanes, target.site, array, index[inside], values, taint, options.combiner, writer)
        lanes.block.cluster.commit("bulk", lanes.agents)

    if compiler.in_parallel_loop:
        return lambda lanes: [(load if loads else store)(lane) for lane in one_by_one(lanes)]
    return shared_out(compiler, [source, target], load if loads else store)


@handles(ops.BULK_COMMIT)
def _commit(compiler: Compiler, call: ir.Call) -> Action:
    return lambda lanes: lanes.block.cluster.commit("bulk", lanes.agents)


@handles(ops.BULK_WAIT)
def _bulk_wait(compiler: Compiler, call: ir.Call) -> Action:
    pending = ir.attrs(call).pending
    kinds = ("bulk read",) if ir.attrs(call).read else ("bulk read", "bulk write")

    def wait(lanes: Lanes) -> None:
        clocks, times = lanes.block.cluster.clocks, lanes.block.cluster.groups["bulk"].finished(lanes.agents, pending)
        for agent, time in zip(lanes.agents[times > 0].tolist(), times[times > 0], strict=True):
            for kind in kinds:
                if clocks.has_channel((kind, agent)):
                    clocks.observe(agent, clocks.channel((kind, agent)), time)

    return wait
