"""Matrix instructions. Which lane holds which element is taken from the vendors' tables, never from the compiler.

NVIDIA's are in the PTX ISA, under "Matrix Fragments" for `mma` and `wgmma`, "Shared Memory Matrix Layout" and "Matrix
Descriptor Format". AMD's are in the CDNA instruction set references, under "Matrix Fused Multiply-Add".
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from .. import ir
from ..errors import DataRace, OutOfBounds, SimulationError
from ..ir import dtypes, ops
from . import arithmetic, registers
from .compiler import Compiler, handles
from .lanes import Action, Expression, Lanes, single, uniform, worst
from .memory import Array
from .places import Place
from .records import Actor
from .registers import WARP_GROUP
from .tma import swizzled
from .warps import require_whole

_SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}
_SWIZZLE_SPANS = {code: span for span, code in _SWIZZLE_CODES.items()}


class Fragments:
    """A matrix spread over lanes: the row and the column of each element of each lane."""

    def __init__(self, rows: Any, columns: Any) -> None:
        self.lanes, self.length = rows.shape
        self.shape = int(rows.max()) + 1, int(columns.max()) + 1
        self._places = (rows * self.shape[1] + columns).reshape(-1)
        self._holders = np.argsort(self._places)

    def gather(self, values: Any) -> Any:
        """The matrix of each warp, from its lanes' elements."""
        return values.reshape(-1, len(self._places)).take(self._holders, axis=1).reshape(-1, *self.shape)

    def scatter(self, matrices: Any) -> Any:
        return matrices.reshape(-1, len(self._places)).take(self._places, axis=1).reshape(-1, self.length)


def _quads(threads: int, elements: int) -> tuple[Any, Any, Any]:
    """PTX's terms: the first row of a thread (its group of four, in its warp's 16 rows), its place in that group, and
    the number of the element."""
    thread, element = np.indices((threads, elements))
    return thread // 32 * 16 + thread % 32 // 4, thread % 4, element


@functools.cache
def nvidia_a(m: int, k: int, bits: int) -> Fragments:
    threads, packed = max(2 * m, 32), max(32 // bits, 1)
    group, place, element = _quads(threads, m * k // threads)
    register, halves = element // packed, min(m // 8, 2)
    return Fragments(group + 8 * (register % halves), packed * (place + 4 * (register // halves)) + element % packed)


@functools.cache
def nvidia_b(k: int, bits: int) -> Fragments:
    packed = max(32 // bits, 1)
    group, place, element = _quads(32, k // 4)
    return Fragments(packed * (place + 4 * (element // packed)) + element % packed, group)


@functools.cache
def nvidia_c(m: int, n: int) -> Fragments:
    threads = max(2 * m, 32)
    group, place, element = _quads(threads, m * n // threads)
    return Fragments(group + 8 * (element // 2 % 2), 8 * (element // 4) + 2 * place + element % 2)


@functools.cache
def amd_operands(size: int, k: int, bits: int) -> tuple[Fragments, Fragments, Fragments]:
    """A, B and C of a square MFMA. A lane has one row of A, or one column of B and C."""
    lane, element = np.indices((64, size * k // 64))
    depth = lane // size * element.shape[1] + element
    a, b = Fragments(lane % size, depth), Fragments(depth, lane % size)
    lane, element = np.indices((64, size * size // 64))
    if bits == 64:
        return a, b, Fragments(4 * element + lane // size, lane % size)
    return a, b, Fragments(4 * (64 // size * (element // 4) + lane // size) + element % 4, lane % size)


def multiply(a: Any, b: Any, c: Any, dtype: str, tf32: bool) -> Any:
    """a @ b + c as `dtype`; c may be None. Products are exact, and are summed in at least the accumulator's width."""
    if tf32:
        a, b = (arithmetic.to_tf32(each) if each.dtype == np.float32 else each for each in (a, b))
    if dtypes.is_float(dtype):
        working = arithmetic.working_type(dtype)
        product = a.astype(working) @ b.astype(working)
    elif max(a.dtype.itemsize, b.dtype.itemsize) == 1:
        working, product = "int64", (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)
    else:
        working, product = "int64", a.astype(np.int64) @ b.astype(np.int64)
    return arithmetic.caster(working, dtype)(product if c is None else product + c.astype(working))


def product_taint(a: Any, b: Any, c: Any, shape: tuple[int, ...]) -> Any:
    """An undefined element of A spoils its row of the result, and one of B its column."""
    rows = None if a is None else a.max(axis=-1, keepdims=True)
    taint = worst(worst(rows, None if b is None else b.max(axis=-2, keepdims=True)), c)
    return None if taint is None else np.broadcast_to(taint, shape)


def _registers(compiler: Compiler, region: ir.Region, fragments: Fragments, action: str) -> Place:
    place = compiler.place(region, action)
    if place.length != fragments.length:
        message = f"the {action} takes {fragments.length} elements of {place.name} from each thread, not {place.length}"
        raise place.site.error(SimulationError, message)
    return place


def _gather(fragments: Fragments, values: Any, taint: Any) -> tuple[Any, Any]:
    return fragments.gather(values), None if taint is None else fragments.gather(taint)


@handles(ops.MMA, ops.MFMA)
def _warp_product(compiler: Compiler, call: ir.Call) -> Action:
    m, n, k = (int(size) for size in ir.attrs(call)["shape"])
    a_bits, b_bits, c_bits = (dtypes.bits(ir.dtype_of(region)) for region in call.args)
    nvidia = ir.op_of(call) is ops.MMA
    tables = (nvidia_a(m, k, a_bits), nvidia_b(k, b_bits), nvidia_c(m, n)) if nvidia else amd_operands(m, k, c_bits)
    action = "MMA" if nvidia else "MFMA"
    places = [_registers(compiler, *each, action) for each in zip(call.args, tables, strict=True)]
    result, table = places[2], tables[2]

    def product(lanes: Lanes) -> None:
        require_whole(lanes, table.lanes, result.site)
        operands = [_gather(each, *place.read(lanes)) for place, each in zip(places, tables, strict=True)]
        (a, a_taint), (b, b_taint), (c, c_taint) = operands
        taint = product_taint(a_taint, b_taint, c_taint, c.shape)
        values = table.scatter(multiply(a, b, c, result.dtype, tf32=nvidia))
        result.write(lanes, values, None if taint is None else table.scatter(taint))

    return product


@handles(ops.MATRIX_DESCRIPTOR)
def _matrix_descriptor(compiler: Compiler, call: ir.Call) -> Expression:
    options, place = (
        ir.attrs(call),
        compiler.place(call.args[0], "matrix descriptor", run=False).uncounted().aligned(16),
    )
    leading, stride = (int(options.get(name, 0)) for name in ("leading", "stride"))
    if (leading | stride) & ~0x3FFF0:
        raise place.site.error(SimulationError, f"a descriptor cannot hold the offsets {leading} and {stride}")
    fields = np.uint64(leading >> 4 << 16 | stride >> 4 << 32 | _SWIZZLE_CODES[int(options.get("swizzle", 0))] << 62)

    def descriptor(lanes: Lanes) -> Any:
        array, index, _ = place.locate(lanes)
        return ((array.offset + index * place.bits // 8 & 0x3FFFF) >> 4).astype(np.uint64) | fields

    return descriptor


@functools.lru_cache(maxsize=256)
def _canonical_layout(rows: int, depth: int, width: int, mn_major: bool, span: int, leading: int, stride: int) -> Any:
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
        self._candidates = [(compiler.slot(buffer), compiler.site("WGMMA read", buffer.name)) for buffer in buffers]
        if mn_major and dtypes.bits(dtype) != 16:
            raise self._site.error(SimulationError, f"a WGMMA operand of {dtype} must be K-major")

    def read(self, lanes: Lanes, descriptor: int, actor: Actor) -> tuple[Any, Any]:
        start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        span, width = _SWIZZLE_SPANS[descriptor >> 62], self._form[2]
        addresses = swizzled(start + _canonical_layout(*self._form, span, leading, stride), span)
        array, site = self._buffer_at(lanes, start)
        if addresses.max() + width > len(array.storage.data) or addresses.min() < array.offset:
            raise site.error(OutOfBounds, f"the WGMMA's descriptor reaches outside {array.name} and shared memory")
        if array.numpy_type != self._numpy_type:
            array = array.view(array.name, self._numpy_type.name, [array.size * array.bits // (8 * width)])
        return array.read(lanes, site, (addresses - array.offset) // width, actor)

    def _buffer_at(self, lanes: Lanes, address: int) -> tuple[Array, Any]:
        """Buffers may share their bytes, and then the one that was written last is meant."""
        arrays = [(lanes.block.buffers.get(slot), site) for slot, site in self._candidates]
        found = [
            (each, site) for each, site in arrays if each and 0 <= address - each.offset < each.size * each.bits / 8
        ]
        if not found:
            raise self._site.error(OutOfBounds, f"the WGMMA's descriptor points at byte {address}, which is no matrix")
        arena = lanes.block.arena
        return max(found, key=lambda pair: arena.state[8 * address // arena.cell_bits] == pair[0].tag)


class _WarpGroupProduct:
    def __init__(self, compiler: Compiler, call: ir.Call) -> None:
        options, (a, b, c, accumulate) = ir.attrs(call), call.args
        m, n, k = (int(size) for size in options["shape"])
        a_dtype, b_dtype = options["a_dtype"], options["b_dtype"]
        self._site = compiler.site("WGMMA")
        if m != 64 or n % 8 or not 8 <= n <= 256 or k * dtypes.bits(a_dtype) != 256:
            raise self._site.error(SimulationError, f"there is no WGMMA of shape {(m, n, k)} for {a_dtype}")
        self._a_table, self._c_table = nvidia_a(m, k, dtypes.bits(a_dtype)), nvidia_c(m, n)
        self._a: Place | _SharedMatrix = (
            _registers(compiler, a, self._a_table, "WGMMA")
            if type(a) is ir.Region
            else _SharedMatrix(compiler, a, m, k, a_dtype, bool(options.get("a_mn_major")))
        )
        self._b = _SharedMatrix(compiler, b, n, k, b_dtype, bool(options.get("b_mn_major")))
        self._c = _registers(compiler, c, self._c_table, "WGMMA")
        self._accumulate = compiler.defined(accumulate, "decides whether a product accumulates")

    def __call__(self, lanes: Lanes) -> None:
        require_whole(lanes, WARP_GROUP, self._site)
        for first in range(0, lanes.count, WARP_GROUP):
            self._run(lanes if lanes.count == WARP_GROUP else lanes.pick(np.arange(first, first + WARP_GROUP)))

    def _run(self, lanes: Lanes) -> None:
        block, clocks = lanes.block, lanes.block.cluster.clocks
        if block.run.check_races and not block.wgmma_fences[lanes.rows].all():
            message = f"the first WGMMA of {block.name_threads(lanes.threads)} has no wgmma fence before it"
            raise self._site.error(DataRace, message, "fence before the product")
        channel = int(registers.channels(lanes)[0])
        actor = Actor(clocks.consensus(lanes.agents), channel, lasting=True, proxy=True)
        if isinstance(self._a, Place):
            array, index = self._take(lanes, self._a, accumulator=False)
            a, a_taint = _gather(self._a_table, *array.read(lanes, self._a.site, index, actor))
        else:
            a, a_taint = self._a.read(lanes, self._agreed(lanes, self._a.descriptor), actor)
        b, b_taint = self._b.read(lanes, self._agreed(lanes, self._b.descriptor), actor)
        array, index = self._take(lanes, self._c, accumulator=True)
        c = c_taint = None
        if self._agreed(lanes, self._accumulate):
            c, c_taint = _gather(self._c_table, *array.read(lanes, self._c.site, index, actor))
        taint = product_taint(a_taint, None if b_taint is None else b_taint.T, c_taint, (1, *self._c_table.shape))
        values = self._c_table.scatter(multiply(a, b.T, c, self._c.dtype, tf32=True))
        block.cluster.charge(values.size + a.size + b.size)
        array.write(lanes, self._c.site, index, values, None if taint is None else self._c_table.scatter(taint), actor)

    def _agreed(self, lanes: Lanes, operand: Expression) -> int:
        value = uniform(operand(lanes))
        if value.ndim:
            message = f"{lanes.block.name_threads(lanes.threads)} give a WGMMA different descriptors or flags"
            raise self._site.error(SimulationError, message)
        return single(value)

    def _take(self, lanes: Lanes, place: Place, accumulator: bool) -> tuple[Array, Any]:
        array, index, _ = place.locate(lanes)
        if array.storage.registers is not None:
            array.storage.registers.issue(lanes, place.site, array, array.own(lanes, index), accumulator)
        return array, index


@handles(ops.WGMMA)
def _wgmma(compiler: Compiler, call: ir.Call) -> Action:
    return _WarpGroupProduct(compiler, call)
