"""WGMMA: its descriptors, its commit groups, and the rules for the registers that it uses.

They are taken from "Matrix Fragments", "Shared Memory Matrix Layout" and "Matrix Descriptor Format" in the PTX ISA.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ... import ir
from ...errors import DataRace, OutOfBounds, SimulationError
from ...ir import dtypes, ops
from ..engine.arrays import Array
from ..engine.compiler import Compiler, handles
from ..engine.lanes import Action, Expression, Lanes, single, uniform
from ..engine.machine import ThreadBlock
from ..engine.operands import LaneOperand
from ..engine.statements import Compiled, as_code
from ..engine.survey import KernelSurvey, buffer_of, surveys
from ..memory.records import Actor
from ..sites import SourceSite, element
from .addresses import TileAddresses
from .matrices import gather, gemm_taint, multiply, operand_registers
from .mma import nvidia_a, nvidia_c
from .tiles import tile_gemm
from .tma import swizzled
from .warps import WARP_GROUP, require_whole

_SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}
_SWIZZLE_SPANS = {code: span for span, code in _SWIZZLE_CODES.items()}


@surveys(ops.WGMMA, ops.WGMMA_SP, ops.MATRIX_DESCRIPTOR)
def _survey(kernel: KernelSurvey, call: ir.Call) -> None:
    root = kernel.program.root
    if ir.op_of(call) is not ops.MATRIX_DESCRIPTOR:
        kernel.proxied.add(ops.WGMMA)
        operands = call.args if ir.op_of(call) is ops.WGMMA_SP else call.args[:3]
        kernel.watchers.update({root(each.source): _Registers for each in operands if type(each) is ir.Region})
    elif (matrix := root(buffer_of(call.args[0]))) not in set(kernel.matrices):
        kernel.matrices.append(matrix)


def _channels(lanes: Lanes) -> Any:
    """For each lane, the agent of its warp group's WGMMAs."""
    block, groups = lanes.block, lanes.threads // WARP_GROUP
    firsts = (block.first + group * WARP_GROUP for group in range(groups.max() + 1))
    return np.array([block.cluster.channel(("wgmma", first), first, WARP_GROUP) for first in firsts])[groups]


def _fences(block: ThreadBlock) -> Any:
    """When each thread last ran a `wgmma.fence`."""
    return np.zeros(block.threads, np.int32)


class _Registers:
    """A WGMMA's registers are its own until a wait, and other writes need a fence before it.

    For each cell of a local buffer, this keeps the time and site of its last use of each kind.
    """

    def __init__(self, cells: int) -> None:
        self._accumulated = np.zeros(cells, np.int64)
        self._multiplied = np.zeros(cells, np.int64)
        self._written = np.zeros(cells, np.int64)
        #: The time of the last WGMMA, and the threads that are known to have seen it finish.
        self._latest = 0
        self._clear: Any = None

    def access(self, lanes: Lanes, site: SourceSite, array: Array, index: Any, writes: bool) -> None:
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

    def issue(self, lanes: Lanes, site: SourceSite, array: Array, index: Any, accumulator: bool) -> None:
        """A WGMMA takes these registers. Those of one warp group may follow each other on one accumulator."""
        finished = self._finished(lanes)
        self._require(lanes, site, array, index, self._multiplied if accumulator else self._accumulated, finished)
        self._require(lanes, site, array, index, self._written, lanes.block.state(_fences)[lanes.threads])
        self._latest, self._clear = lanes.block.cluster.clocks.tick(), None
        (self._accumulated if accumulator else self._multiplied)[array.cells(index)] = self._latest << 32 | site.number

    def _finished(self, lanes: Lanes) -> Any:
        columns = _channels(lanes)
        return lanes.block.cluster.clocks.known[lanes.agents, columns]

    def _require(self, lanes: Lanes, site: SourceSite, array: Array, index: Any, uses: Any, ordered_until: Any) -> None:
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


@handles(ops.MATRIX_DESCRIPTOR)
def _matrix_descriptor(compiler: Compiler, call: ir.Call) -> Expression:
    options = ir.attrs(call)
    place = LaneOperand(compiler, call.args[0], "matrix descriptor", run=False).uncounted().aligned(16)
    leading, stride = options.leading, options.stride
    if (leading | stride) & ~0x3FFF0:
        raise place.site.error(SimulationError, f"a descriptor cannot hold the offsets {leading} and {stride}")
    fields = np.uint64(leading >> 4 << 16 | stride >> 4 << 32 | _SWIZZLE_CODES[options.swizzle] << 62)

    addresses = TileAddresses(compiler.program, buffer_of(call.args[0]))

    def descriptor(lanes: Lanes) -> Any:
        array, index, _ = place.locate(lanes)
        return ((array.offset + addresses.on_device(index * place.bits // 8) & 0x3FFFF) >> 4).astype(np.uint64) | fields

    return descriptor


@functools.lru_cache(maxsize=256)
def canonical_layout(rows: int, depth: int, width: int, mn_major: bool, span: int, leading: int, stride: int) -> Any:
    """The byte offset, before the swizzle, of each element of an operand of `rows` by `depth` (K)."""
    row, k = np.indices((rows, depth))
    line = span or 16
    if not mn_major:
        return row // 8 * stride + row % 8 * line + (k * width if span else k * width // 16 * leading + k * width % 16)
    across, along = (leading, stride) if span else (stride, leading)
    return row * width // line * across + row * width % line + k // 8 * along + k % 8 * line


class _SharedMatrix:
    """An operand of a WGMMA that a descriptor gives."""

    def __init__(self, compiler: Compiler, node: Any, rows: int, depth: int, dtype: str, mn_major: bool) -> None:
        assert compiler.kernel is not None
        self.descriptor = compiler.defined(node, "is used as a matrix descriptor")
        self._form = rows, depth, dtypes.bits(dtype) // 8, mn_major
        self._numpy_type, self._site = dtypes.to_numpy(dtype), compiler.site("WGMMA")
        buffers = compiler.kernel.matrices
        self._candidates = [
            (compiler.slot(buffer), compiler.site("WGMMA read", buffer.name), TileAddresses(compiler.program, buffer))
            for buffer in buffers
        ]
        if mn_major and dtypes.bits(dtype) != 16:
            raise self._site.error(SimulationError, f"a WGMMA operand of {dtype} must be K-major")

    def read(self, lanes: Lanes, descriptor: int, actor: Actor) -> tuple[Any, Any]:
        start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        span, width = _SWIZZLE_SPANS[descriptor >> 62], self._form[2]
        addresses = swizzled(start + canonical_layout(*self._form, span, leading, stride), span)
        array, site, tile = self._buffer_at(lanes, start)
        addresses = array.offset + tile.simulated(addresses - array.offset)
        if addresses.max() + width > len(array.storage.data) or addresses.min() < array.offset:
            raise site.error(OutOfBounds, f"the WGMMA's descriptor reaches outside {array.name} and shared memory")
        if array.numpy_type != self._numpy_type:
            array = array.view(array.name, self._numpy_type.name, [array.size * array.bits // (8 * width)])
        return array.read(lanes, site, (addresses - array.offset) // width, actor)

    def _buffer_at(self, lanes: Lanes, address: int) -> tuple[Array, Any, TileAddresses]:
        """Buffers may share their bytes, and then the one that was written last is meant."""
        arrays = [(lanes.block.buffers.get(slot), site, tile) for slot, site, tile in self._candidates]
        found = [
            (each, site, tile)
            for each, site, tile in arrays
            if each and 0 <= address - each.offset < each.size * each.bits / 8
        ]
        if not found:
            raise self._site.error(OutOfBounds, f"the WGMMA's descriptor points at byte {address}, which is no matrix")
        arena = lanes.block.arena
        return max(found, key=lambda pair: arena.state[8 * address // arena.cell_bits] == pair[0].tag)


@handles(ops.WGMMA)
class WarpGroupGemm:
    sparsity = 1  #: How many times as deep as `a` the product is.

    def __init__(self, compiler: Compiler, call: ir.Call) -> None:
        options, (a, b, c, accumulate) = ir.attrs(call), call.args[:4]
        m, n, k = options.shape
        a_dtype, b_dtype = options.a_dtype, options.b_dtype
        self._site = compiler.site("WGMMA")
        if m != 64 or n % 8 or not 8 <= n <= 256 or k * dtypes.bits(a_dtype) != 256 * self.sparsity:
            raise self._site.error(SimulationError, f"there is no WGMMA of shape {(m, n, k)} for {a_dtype}")
        self._a_table, self._c_table = nvidia_a(m, k // self.sparsity, dtypes.bits(a_dtype)), nvidia_c(m, n)
        self._a: LaneOperand | _SharedMatrix = (
            operand_registers(compiler, a, self._a_table, "WGMMA")
            if type(a) is ir.Region
            else _SharedMatrix(compiler, a, m, k // self.sparsity, a_dtype, options.a_mn_major)
        )
        self._b = _SharedMatrix(compiler, b, n, k, b_dtype, options.b_mn_major)
        self._c = operand_registers(compiler, c, self._c_table, "WGMMA")
        self._negates = options.negate_a != options.negate_b
        self._accumulate = compiler.defined(accumulate, "decides whether a product accumulates")

    def __call__(self, lanes: Lanes) -> None:
        require_whole(lanes, WARP_GROUP, self._site)
        for first in range(0, lanes.count, WARP_GROUP):
            self._run(lanes if lanes.count == WARP_GROUP else lanes.pick(np.arange(first, first + WARP_GROUP)))

    def _run(self, lanes: Lanes) -> None:
        block, clocks = lanes.block, lanes.block.cluster.clocks
        if block.run.check_races and not block.state(_fences)[lanes.rows].all():
            message = f"the first WGMMA of {block.name_threads(lanes.threads)} has no wgmma fence before it"
            raise self._site.error(DataRace, message, "fence before the product")
        channel = int(_channels(lanes)[0])
        actor = Actor(clocks.consensus(lanes.agents), channel, lasting=True, proxy=True)
        a, a_taint = self.left(lanes, actor)
        b, b_taint = self._b.read(lanes, self._agreed(lanes, self._b.descriptor), actor)
        array, index = self.take(lanes, self._c, accumulator=True)
        c = c_taint = None
        if self._agreed(lanes, self._accumulate):
            c, c_taint = gather(self._c_table, *array.read(lanes, self._c.site, index, actor))
        taint = gemm_taint(a_taint, None if b_taint is None else b_taint.T, c_taint, (1, *self._c_table.shape))
        values = self._c_table.scatter(multiply(-a if self._negates else a, b.T, c, self._c.dtype, tf32=True))
        block.cluster.charge(values.size + a.size + b.size)
        array.write(lanes, self._c.site, index, values, None if taint is None else self._c_table.scatter(taint), actor)

    def left(self, lanes: Lanes, actor: Actor) -> tuple[Any, Any]:
        if not isinstance(self._a, LaneOperand):
            return self._a.read(lanes, self._agreed(lanes, self._a.descriptor), actor)
        array, index = self.take(lanes, self._a, accumulator=False)
        return gather(self._a_table, *array.read(lanes, self._a.site, index, actor))

    def _agreed(self, lanes: Lanes, operand: Expression) -> int:
        value = uniform(operand(lanes))
        if value.ndim:
            message = f"{lanes.names} give a WGMMA different descriptors or flags"
            raise self._site.error(SimulationError, message)
        return single(value)

    def take(self, lanes: Lanes, place: LaneOperand, accumulator: bool) -> tuple[Array, Any]:
        array, index, _ = place.locate(lanes)
        if array.storage.watcher is not None:
            array.storage.watcher.issue(lanes, place.site, array, array.own(lanes, index), accumulator)
        return array, index


@handles(ops.WGMMA_COMMIT)
def _commit(compiler: Compiler, call: ir.Call) -> Action:
    return lambda lanes: lanes.block.cluster.commit("wgmma", lanes.agents)


@handles(ops.WGMMA_WAIT)
def _wait(compiler: Compiler, call: ir.Call) -> Action:
    pending = ir.attrs(call).pending

    def wait(lanes: Lanes) -> None:
        cluster = lanes.block.cluster
        cluster.clocks.observe(lanes.agents, _channels(lanes), cluster.groups["wgmma"].finished(lanes.agents, pending))

    return wait


@handles(ops.PIN_REGISTERS)
def _pin_registers(compiler: Compiler, call: ir.Call) -> None:
    """It speaks only to the device compiler."""


@handles(ops.WGMMA_FENCE)
def _wgmma_fence(compiler: Compiler, call: ir.Call) -> Action:
    def fence(lanes: Lanes) -> None:
        lanes.block.state(_fences)[lanes.threads] = lanes.block.cluster.clocks.tick()

    return fence


@handles(ops.GEMM, when=lambda call: ir.attrs(call).asynchronous)
def _asynchronous_tile_gemm(compiler: Compiler, call: ir.Call) -> Compiled:
    """Each is a commit group. Its wait may not have been placed yet."""

    def reader(lanes: Lanes) -> Actor:
        return Actor(lanes.agents, _channels(lanes), lasting=True)

    gemm = tile_gemm(compiler, call, reader if compiler.program.calls[ops.WGMMA_WAIT] else None)
    return [*as_code(gemm), *as_code(_commit(compiler, call))]
