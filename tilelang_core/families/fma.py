"""GEMMs by float32 multiply-adds, for the types that Turing's tensor cores do not take.

bfloat16 is converted to float32, which is exact; float16 would lose its range. The operands lie as for mma.sync, so the
same loads serve and one GEMM's result feeds the next in place. The lanes pass them round by shuffles.
"""

from __future__ import annotations

from pathlib import Path

from .. import ir
from ..hardware.gemm import MatrixInstruction
from ..hardware.target import Target
from ..ir import ops
from ..layout.algebra import REGISTER, Layout
from ..passes.analysis.gemm import Gemm, GemmOperand
from ..passes.thread.lowering.context import Lowering
from ..targets.cfamily.emitter import CEmitter
from ..targets.cfamily.syntax import Code, call
from .warp_gemm import WarpGemm


class Fma(WarpGemm):
    name, feature = "float32 FMA", "fma"
    spells = (ops.WARP_FMA,)
    header = Path(__file__).with_name("fma.cuh")
    advice = "; the conversion is exact, but float16 operands would be several times as fast"

    def rate(self, instruction: MatrixInstruction, target: Target, is_rationed: bool) -> float:
        return target.float_rate

    def lower(self, stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts) -> ir.Body:
        """One call does a warp's whole step of k, so that each operand is shuffled once."""
        gemm, target = Gemm.of(stmt), lowering.compilation.target
        if gemm is None or gemm.family(target) is not self:
            return None
        instruction = gemm.instruction(target)
        (m, n, _), (unit_m, unit_n, k), (down, across) = gemm.size, instruction.shape, gemm.warps
        rows, columns = m // (unit_m * down), n // (unit_n * across)

        def registers(operand: GemmOperand, layout: Layout, count: int, apart: int) -> tuple[ir.Region, int]:
            """From an operand's first tile to its last, and the pitch of the tiles."""
            first, last = (operand.index(ir.Index.of(row), 0, facts) for row in (0, (count - 1) * apart))
            span = (lowering.position(operand.buffer, last) - lowering.position(operand.buffer, first)).value
            assert span is not None
            return lowering.run(operand.buffer, first, span + layout.extent(REGISTER)), span // max(count - 1, 1)

        a, a_pitch = registers(gemm.a, instruction.a, rows, unit_m * down)
        b, b_pitch = registers(gemm.b, instruction.b, columns, unit_n)
        c = ir.whole(lowering.physical(gemm.c.buffer))
        return ops.WARP_FMA.stmt(a, b, c, shape=(rows * unit_m, columns * unit_n, k), pitches=(a_pitch, b_pitch))

    def op_warp_fma(self, node: ir.Call, emitter: CEmitter) -> Code:
        (m, n, _), (a_pitch, b_pitch) = ir.attrs(node).shape, ir.attrs(node).pitches
        return call(f"tl::warp_fma<{m // 16}, {n // 8}, {a_pitch}, {b_pitch}>", *emitter.arguments(node))


_ROWS, _COLUMNS = Layout.parse("16x8: 2r2 8t4, 4t1 2r1"), Layout.parse("8x8: 8t4, 4t1 2r1")
FMA = Fma(tuple(MatrixInstruction((x, x, "float32"), _ROWS, _COLUMNS, _ROWS) for x in ("bfloat16", "float32")))
