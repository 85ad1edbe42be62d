"""Sparse tensor cores: mma.sp and wgmma.sp, which take twice the depth of their dense forms in the same time.

The left operand holds the elements that are kept, and lies as a dense one does. The metadata goes to registers in
units of 16 bits, two to a thread for each instruction.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from .. import ir
from ..hardware.gemm import MatrixInstruction, Warps
from ..ir import dtypes, ops
from ..layout.algebra import REGISTER, Layout
from ..passes.analysis.gemm import Gemm, GemmOperand
from ..passes.analysis.sparsity import metadata_bits
from ..passes.select.gemm_pins import GemmPins
from ..passes.thread.lowering.context import Lowering
from ..targets.cfamily.syntax import TYPES, Code, call
from ..targets.cuda import ptx
from ..targets.cuda.dialect import CudaEmitter
from . import mma
from .warp_gemm import WarpGemm
from .wgmma import WGMMA, Wgmma

#: Four units of 16 rows, by how many of them one instruction takes. One that takes two uses half of the threads.
_METADATA = {2: Layout.parse("16x4: 2r1 8t4, 4t1"), 4: Layout.parse("16x4: 2t1 8t4, 2t2 2r1")}


class SparseMma(WarpGemm):
    name, feature, sparse = "mma.sp", "mma_sp", True
    spells = (ops.MMA_SP,)

    def place(
        self, gemm: Gemm, instruction: MatrixInstruction, layouts: Sequence[Layout], pins: GemmPins, facts: ir.Facts
    ) -> Gemm:
        return _with_metadata(super().place(gemm, instruction, layouts, pins, facts), instruction, pins, facts)

    def more_operands(self, gemm: Gemm, row: ir.Index, step: ir.Index, lowering: Lowering, facts: ir.Facts) -> Any:
        return _metadata_operands(gemm, row, step, lowering, facts)

    def op_mma_sp(self, node: ir.Call, emitter: CudaEmitter) -> Code:
        a, b, c = node.args[:3]
        left, right, result = mma.factor("a", a), mma.factor("b", b), mma.accumulator(c)
        sums, last = ptx.vector(0, len(result)), len(result) + len(left) + len(right)
        factors = f"{ptx.vector(len(result), len(left))}, {ptx.vector(len(result) + len(left), len(right))}"
        text = f"{ptx.mma_name(node).replace('mma.', 'mma.sp.')} {sums}, {factors}, {sums}, %{last}, SELECTOR;"
        a_dtype, b_dtype, c_dtype = map(ir.dtype_of, (a, b, c))
        parameters = f"const {TYPES[a_dtype]}* a, const {TYPES[b_dtype]}* b, {TYPES[c_dtype]}* c"
        name = mma.helper_name("mma_sp", node, a_dtype, b_dtype, c_dtype)
        return _spelled(name, parameters, text, result, [*left, *right], a_dtype, node, emitter)


class SparseWgmma(Wgmma):
    name, feature, sparse = "wgmma.sp", "wgmma_sp", True
    lowers, spells, header = (ops.GEMM,), (ops.WGMMA_SP,), None  # type: ignore[assignment]

    def arrange(self, gemm: Gemm, instruction: MatrixInstruction, pins: GemmPins, facts: ir.Facts) -> Warps | str:
        warps = super().arrange(gemm, instruction, pins, facts)
        if isinstance(warps, str) or not gemm.b.depth_last:
            return warps
        swizzle, depth = pins.shared_layout(gemm.b.buffer).swizzle, instruction.shape[2]
        start = facts.index(ir.starts(gemm.b.region)[-1])
        lines_up = swizzle and swizzle.unit * swizzle.ways >= depth and start.multiple % depth == 0
        return warps if lines_up else f"it reads 64 bytes of a row of `{gemm.b.buffer.name}`, which its swizzle splits"

    def place(
        self, gemm: Gemm, instruction: MatrixInstruction, layouts: Sequence[Layout], pins: GemmPins, facts: ir.Facts
    ) -> Gemm:
        return _with_metadata(super().place(gemm, instruction, layouts, pins, facts), instruction, pins, facts)

    def more_operands(self, gemm: Gemm, row: ir.Index, step: ir.Index, lowering: Lowering, facts: ir.Facts) -> Any:
        return _metadata_operands(gemm, row, step, lowering, facts)

    def op_wgmma_sp(self, node: ir.Call, emitter: CudaEmitter) -> Code:
        name, parameters, text, result, inputs = self.assembly(node, "sp", "%{}, SELECTOR")
        return _spelled(name, parameters, text, result, inputs, ir.attrs(node).a_dtype, node, emitter)


def _units(dtype: str) -> int:
    """Of each row, for one instruction."""
    return 4 if dtypes.bits(dtype) == 8 else 2


def _with_metadata(gemm: Gemm, instruction: MatrixInstruction, pins: GemmPins, facts: ir.Facts) -> Gemm:
    """The GEMM with its metadata in the registers from which the instruction takes it."""
    assert gemm.metadata
    (m, n, k), depth, dtype = gemm.size, instruction.shape[2], instruction.dtypes[0]
    units = k // depth * _units(dtype)
    with_units = dataclasses.replace(instruction, a=_METADATA[_units(dtype)])
    layout = with_units.tiled((m, n, -(-units // 4) * depth), gemm.warps, facts.group[1])[0]
    held = pins.compilation.scratch(f"{gemm.metadata.buffer.name}_operand", layout.shape, "uint16", "fragment")
    pins.pin(held, layout)
    i, j = ir.var("i"), ir.var("j")
    unit = metadata_bits(gemm.metadata, i, ir.floormod(j, units) if units % 4 else j, 16)
    if dtypes.bits(dtype) == 32:  # The instruction wants the places of both halves of the element that is kept.
        unit = ir.binary(ir.BitwiseOr, ir.mul(ir.binary(ir.BitwiseAnd, unit, 0x2222), 5), 0x4444)
    fill = ir.ParallelLoop((i, j), layout.shape, ir.store(held, [i, j], unit)).stmt()
    pins.copies += [ir.allocate(held, operand_copy=True), fill]
    return dataclasses.replace(gemm, metadata=GemmOperand(ir.region(held, [0, 0], [m, units]), True))


def _metadata_operands(gemm: Gemm, row: ir.Index, step: ir.Index, lowering: Lowering, facts: ir.Facts) -> list[Any]:
    """The registers of the metadata and the selector, for one instruction."""
    assert gemm.metadata
    index = gemm.metadata.index(row, step * _units(gemm.options.types[0]), facts)
    return [lowering.run(gemm.metadata.buffer, index, 2), (index[1] // 2 % 2).expr()]


def _spelled(
    name: str,
    parameters: str,
    text: str,
    result: list[str],
    inputs: list[str],
    dtype: str,
    node: ir.Call,
    emitter: CudaEmitter,
) -> Code:
    """The selector is a constant in the instruction, and one arm is left once the loop around it is unrolled."""
    inputs = [*inputs, *ptx.registers("metadata", "", 1)]
    first, second = (ptx.asm(text.replace("SELECTOR", each), result, inputs, memory=False) for each in "01")
    body = first if _units(dtype) == 4 else f"if (selector == 0) {first}\nelse {second}"
    helper = emitter.define(name, "void", f"{parameters}, const void* metadata, int selector", body)
    return call(helper, *emitter.arguments(node))


def _sparse(dense: Sequence[MatrixInstruction]) -> tuple[MatrixInstruction, ...]:
    kept = (each for each in dense if "float64" not in each.dtypes)
    return tuple(dataclasses.replace(each, b=each.b.repeated(1, 2, REGISTER)) for each in kept)


AMPERE, ADA = SparseMma(_sparse(mma.AMPERE.instructions)), SparseMma(_sparse(mma.ADA.instructions))
HOPPER = SparseWgmma(_sparse(WGMMA.instructions))
