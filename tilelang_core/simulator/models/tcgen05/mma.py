"""tcgen05.mma and tcgen05.cp, which go by the bits of their descriptors."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .... import ir
from ....errors import OutOfBounds, SimulationError
from ....ir import dtypes, ops
from ...engine.compiler import Compiler, handles
from ...engine.lanes import Action, Expression, Lanes, single, worst
from ...engine.machine import ThreadBlock
from ...engine.operands import LaneOperand
from ...engine.survey import KernelSurvey, surveys
from ...memory.records import Actor
from ...sites import SourceSite
from ..matrices import gemm_taint, multiply
from ..tma import one_by_one, swizzled
from ..wgmma import canonical_layout
from .memory import LANES, WARP, AddressOperand, issuer, pair_of, regrouped

_SPANS = {0: 0, 2: 128, 4: 64, 6: 32}
_FLOAT4 = "float4_e2m1fn"
_NARROW = {0: "float8_e4m3fn", 1: "float8_e5m2", 5: _FLOAT4}
#: For each kind: K, the scales along it, and the types of a and b by their codes.
_KINDS: dict[str, tuple[int, int, dict[int, str]]] = {
    "f16": (16, 0, {0: "float16", 1: "bfloat16"}),
    "tf32": (8, 0, {2: "float32"}),
    "i8": (32, 0, {0: "uint8", 1: "int8"}),
    "f8f6f4": (32, 0, _NARROW),
    "mxf8f6f4": (32, 1, _NARROW),
    "mxf4": (64, 2, {1: _FLOAT4}),
    "mxf4nvf4": (64, 4, {1: _FLOAT4}),
}
_RESULTS = {0: "float16", 1: "float32", 2: "int32"}


@surveys(ops.TCGEN05_MMA, ops.TCGEN05_CP)
def _survey(kernel: KernelSurvey, call: ir.Call) -> None:
    kernel.proxied.add(ir.op_of(call))


@handles(ops.TCGEN05_DESCRIPTOR)
def _descriptor(compiler: Compiler, call: ir.Call) -> Expression:
    place = LaneOperand(compiler, call.args[0], "matrix descriptor", run=False).uncounted().aligned(16)
    fields = np.uint64(ir.attrs(call).fields % 2**64)

    def descriptor(lanes: Lanes) -> Any:
        array, index, _ = place.locate(lanes)
        return ((array.offset + index * place.bits // 8 & 0x3FFFF) >> 4).astype(np.uint64) | fields

    return descriptor


def scale_values(codes: Any, is_exponent: bool) -> Any:
    """What the bytes of scales stand for: UE8M0, or UE4M3."""
    if is_exponent:
        return np.where(codes == 255, np.nan, np.ldexp(1.0, codes.astype(np.int32) - 127))
    return (codes & 127).astype(np.uint8).view(dtypes.to_numpy("float8_e4m3fn")).astype(np.float64)


class _DescribedMatrix:
    """An operand in shared memory. A descriptor means the same bytes in each block of a pair."""

    def __init__(self, compiler: Compiler, node: ir.Call, action: str) -> None:
        tile = node.args[0].source
        self._descriptor, self._slot = compiler.defined(node, "is a matrix descriptor"), compiler.slot(tile)
        self.site = compiler.site(action, tile.name)

    def read(
        self, lanes: Lanes, block: ThreadBlock, actor: Actor, rows: int, depth: int, dtype: str, mn_major: bool = False
    ) -> tuple[Any, Any]:
        bits, site = single(self._descriptor(lanes)), self.site
        start, leading, stride = ((bits >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        if bits >> 46 & 0x7FFF != 1 or bits >> 61 not in _SPANS:
            raise site.error(SimulationError, f"{bits:#x} is no descriptor of a shared matrix")
        span, width = _SPANS[bits >> 61], max(dtypes.bits(dtype) // 8, 1)
        if mn_major and dtypes.bits(dtype) not in (8, 16):
            raise site.error(SimulationError, f"with this swizzle, an operand of {dtype} must be K-major")
        offsets = canonical_layout(rows, min(depth, 32), width, mn_major, span, leading, stride)
        array = lanes.values[self._slot].moved_to(block.arena)
        index = (swizzled(start + offsets, span) - array.offset) // width
        if dtype == _FLOAT4:  # 32 of them use the first 8 of each 16 bytes, and 64 use all.
            used = index if depth == 64 else index[:, np.arange(32) % 16 < 8]
            index = (2 * used[..., None] + np.arange(2)).reshape(rows, depth)
        if array.bits != dtypes.bits(dtype) or index.min() < 0 or index.max() >= array.size:
            raise site.error(OutOfBounds, f"the descriptor of the {site.action} leaves the elements of {array.name}")
        values, taint = array.read(lanes, site, index[None], actor)
        return values[0].view(dtypes.to_numpy(dtype)), None if taint is None else taint[0]


class _Decoded(NamedTuple):
    """An instruction descriptor."""

    m: int
    n: int
    dtypes: tuple[str, str, str]
    mn_major: tuple[bool, bool]
    scale_bytes: tuple[int, int]
    has_exponents: bool


def _decode(bits: int, kind: str, blocks: int, site: SourceSite) -> _Decoded:
    _, scales, types = _KINDS[kind]
    m, n, majors = (bits >> 24 & 31) << 4, (bits >> 17 & 63) << 3, (bool(bits >> 15 & 1), bool(bits >> 16 & 1))
    a, b, c = types.get(bits >> 7 & 7), types.get(bits >> 10 & 7), "float32" if scales else _RESULTS.get(bits >> 4 & 3)
    firsts, has_exponents = (bits >> 29 & 3, bits >> 4 & 3), bool(bits >> 23 & 1)
    shapes = {256: 32} if blocks == 2 else {128: 8} if scales else {64: 8, 128: 16}  # With the step of N.
    unknown = 0x8000604F if scales else 0xE080604F  # Sparsity, saturation, negation and what is reserved.
    is_valid = m in shapes and 0 < n <= 256 and n % shapes[m] == 0 and not bits & unknown
    if scales:
        is_valid &= not any(first % scales for first in firsts) and (has_exponents or scales == 4)
    if not (is_valid and a and b and c):
        raise site.error(SimulationError, f"{bits:#x} describes no {kind} GEMM of {blocks} blocks that is modelled")
    return _Decoded(m, n, (a, b, c), majors, firsts, has_exponents)


def _lanes_of(rows: int) -> Any:
    """The lane of each row of one block: the layouts A and D, and for 64 rows F."""
    row = np.arange(rows)[:, None]
    return row if rows == LANES else row // 16 * WARP + row % 16


@handles(ops.TCGEN05_MMA)
class _TensorCoreGemm:
    def __init__(self, compiler: Compiler, call: ir.Call) -> None:
        c, a, b, instruction, accumulate, *scales = call.args
        self._kind, self._paired = ir.attrs(call).form, ir.attrs(call).pair
        self._depth, self._scale_count, _ = _KINDS[self._kind]
        self._c, self._b = AddressOperand(compiler, c, "GEMM"), _DescribedMatrix(compiler, b, "GEMM's read")
        is_resident = ir.op_of(a) is ops.TCGEN05_ADDRESS
        self._a = (AddressOperand if is_resident else _DescribedMatrix)(compiler, a, "GEMM's read")
        self._scales = [AddressOperand(compiler, each, "GEMM's read") for each in scales]
        self._instruction = compiler.integer(instruction, "describes a GEMM")
        self._accumulate = compiler.integer(accumulate, "decides whether a product accumulates")

    def __call__(self, everyone: Lanes) -> None:
        for lanes in one_by_one(everyone):
            self._run(lanes)

    def _run(self, lanes: Lanes) -> None:
        site, actor = self._c.site, issuer(lanes)
        blocks = pair_of(lanes, self._paired, site)
        shape = _decode(self._instruction(lanes), self._kind, len(blocks), site)
        rows, columns, (_, b_dtype, c_dtype) = shape.m // len(blocks), shape.n // len(blocks), shape.dtypes
        halves = [self._b.read(lanes, each, actor, columns, self._depth, b_dtype, shape.mn_major[1]) for each in blocks]
        whole = np.concatenate([values for values, _ in halves])
        taints = [np.zeros(values.shape, np.int64) if taint is None else taint for values, taint in halves]
        whole_taint = np.concatenate(taints) if any(taint is not None for _, taint in halves) else None
        address, unit = single(self._c.value(lanes)), np.dtype(f"u{dtypes.bits(c_dtype) // 8}")
        if address >> 16 not in ((0,) if rows == LANES else (0, 16)):
            raise site.error(SimulationError, f"a GEMM of {rows} rows cannot start at lane {address >> 16}")
        for block in blocks:
            (a, a_taint), b, b_taint = self._left(lanes, block, actor, shape, rows), whole, whole_taint
            if self._scales:
                a, a_taint = self._scaled(lanes, block, actor, shape, 0, a, a_taint)
                b, b_taint = self._scaled(lanes, block, actor, shape, 1, b, b_taint)
            array, index = self._c.cells(block, address, _lanes_of(rows)[None], np.arange(shape.n)[None, None])
            c = c_taint = None
            if self._accumulate(lanes):  # The write is checked against all that this read would be.
                c = array.elements[index].astype(unit).view(dtypes.to_numpy(c_dtype))
                c_taint = array.taint(lanes, site, index, array.cells(index))
            values = multiply(a[None], b.T, c, c_dtype, tf32=self._kind == "tf32").view(unit).astype(np.uint32)
            taint = gemm_taint(a_taint, None if b_taint is None else b_taint.T, c_taint, values.shape)
            array.write(lanes, site, index, values, taint, actor)

    def _left(self, lanes: Lanes, block: ThreadBlock, actor: Actor, shape: _Decoded, rows: int) -> tuple[Any, Any]:
        dtype, site = shape.dtypes[0], self._a.site
        if isinstance(self._a, _DescribedMatrix):
            return self._a.read(lanes, block, actor, rows, self._depth, dtype, shape.mn_major[0])
        address = single(self._a.value(lanes))
        if shape.mn_major[0] or address >> 16 != single(self._c.value(lanes)) >> 16:
            raise site.error(SimulationError, "an operand in tensor memory must be K-major, in the result's lanes")
        array, index = self._a.cells(block, address, _lanes_of(rows)[None], np.arange(8)[None, None])
        words, taint = array.read(lanes, site, index, actor)
        return words[0].view(dtypes.to_numpy(dtype)), None if taint is None else regrouped(taint[0], self._depth)

    def _scaled(
        self, lanes: Lanes, block: ThreadBlock, actor: Actor, shape: _Decoded, side: int, values: Any, taint: Any
    ) -> tuple[Any, Any]:
        """Row r has its word in lane r % 32 and column r // 32, and again in each other quarter of the lanes."""
        place, row = self._scales[side], np.arange(len(values))
        down = np.arange(0, LANES, WARP)[:, None] + row % WARP
        array, index = place.cells(block, single(place.value(lanes)), down[None], (row // WARP)[None, None])
        words, unset = array.read(lanes, place.site, index, actor)
        if unset is None and np.count_nonzero(words[0] != words[0, 0]):
            message = f"the four quarters of the lanes hold different scales in {place.site.buffer}"
            raise place.site.error(SimulationError, message, "fill it with T.tcgen05_cp_warpx4")
        chosen = shape.scale_bytes[side] + np.arange(self._depth) * self._scale_count // self._depth
        scales = scale_values(words[0, 0][:, None] >> 8 * chosen & 255, shape.has_exponents)
        spoiled = None if unset is None else np.broadcast_to(unset[0].max(axis=0)[:, None], values.shape)
        return values.astype(np.float64) * scales, worst(taint, spoiled)


@handles(ops.TCGEN05_CP)
def _copy(compiler: Compiler, call: ir.Call) -> Action:
    """The shape .32x128b with .warpx4."""
    place, source = AddressOperand(compiler, call.args[0], "copy"), _DescribedMatrix(compiler, call.args[1], "copy")

    def copy(everyone: Lanes) -> None:
        for lanes in one_by_one(everyone):
            actor, address = issuer(lanes), single(place.value(lanes))
            for block in pair_of(lanes, ir.attrs(call).pair, place.site):
                read = source.read(lanes, block, actor, WARP, 4, "uint32")
                values, taint = (None if each is None else np.tile(each, (1, 4, 1)) for each in read)
                array, index = place.cells(block, address, _lanes_of(LANES)[None], np.arange(4)[None, None])
                array.write(lanes, place.site, index, values, taint, actor)

    return copy
