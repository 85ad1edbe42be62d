"""What mma.sync and MFMA have in common: one warp multiplies operands that it holds in registers, and waits."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

from .. import ir
from ..hardware.gemm import GemmFamily, MatrixInstruction, Warps
from ..layout.algebra import REGISTER, Layout
from ..passes.analysis.gemm import Gemm
from ..passes.select.gemm_pins import GemmPins
from ..passes.thread.lowering.context import Lowering, unrolled


class WarpGemm(GemmFamily):
    """The one operation that it `spells` takes a, b and c."""

    lowers: ClassVar[tuple[ir.Op, ...]] = (ir.ops.GEMM,)
    swapped = False  #: The operation computes the transpose of b @ a, so its operands change places.

    def arrange(self, gemm: Gemm, instruction: MatrixInstruction, pins: GemmPins, facts: ir.Facts) -> Warps:
        return pins.split(gemm, instruction, self.warps, facts.group[1]) or (1, 1)

    def place(
        self, gemm: Gemm, instruction: MatrixInstruction, layouts: Sequence[Layout], pins: GemmPins, facts: ir.Facts
    ) -> Gemm:
        a, b = (
            pins.in_registers(operand, layout, dtype) if ir.scope_of(operand.buffer) == "fragment" else operand
            for operand, layout, dtype in zip((gemm.a, gemm.b), layouts, instruction.dtypes, strict=False)
        )
        for operand in (a, b):
            if ir.scope_of(operand.buffer) == "shared":
                pins.in_shared(operand)
        return dataclasses.replace(gemm, a=a, b=b, c=pins.accumulator(gemm, layouts[2], instruction.dtypes[2]))

    def lower(self, stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts) -> ir.Body:
        """One step of k, with every operand in registers."""
        gemm, target = Gemm.of(stmt), lowering.compilation.target
        if gemm is None or gemm.family(target) is not self:
            return None
        instruction = gemm.instruction(target)
        (m, n, _), (unit_m, unit_n, _), (down, across) = gemm.size, instruction.shape, gemm.warps
        rows, columns = m // (unit_m * down), n // (unit_n * across)
        (i, row), (j, column) = facts.counter("i", rows), facts.counter("j", columns)
        row, column = row * (unit_m * down), column * unit_n
        a, b, c = (
            lowering.run(operand.buffer, operand.index(first, second, facts), layout.extent(REGISTER))
            for operand, first, second, layout in (
                (gemm.a, row, 0, instruction.a),
                (gemm.b, column, 0, instruction.b),
                (gemm.c, row, column, instruction.c),
            )
        )
        more = self.more_operands(gemm, row, ir.Index.of(0), lowering, facts)
        call = self.spells[0].stmt(*((b, a) if self.swapped else (a, b)), c, *more, shape=instruction.shape)
        return unrolled(i, rows, unrolled(j, columns, call))
